"""Executes a plan with plain torch, which needs neither CuPy nor page-locked memory.

Pages pass through a buffer on the device. On the host's side, each run of adjacent bytes is one copy, across
segments and pages. On the device's, each segment is one gather or scatter of all the pages.
"""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from hicache.tiers.memory.plans import BYTES, SOURCE, TARGET, Plan, Table
from hicache.uploads import upload

_BUFFER_BYTES = 64 << 20


@dataclass
class _Span:
    """Adjacent segments, on one side of a plan."""

    address: int
    stride: int
    column: int
    offset: int
    """In a row of the buffer."""
    size: int


class TorchCopier:
    def __init__(self, host: Sequence[Tensor], device: Sequence[Tensor], edges: Sequence[int] = ()) -> None:
        """No copy crosses one of the `edges`, the addresses at which page-locked chunks meet."""
        self._device, self._edges = device[0].device if device else torch.device("cpu"), edges
        storages = {t.untyped_storage().data_ptr(): t.untyped_storage() for t in (*host, *device)}
        self._starts = sorted(storages)
        self._on_host = {tensor.untyped_storage().data_ptr() for tensor in host}
        with torch.inference_mode(False):
            self._bytes = [
                torch.empty(0, dtype=torch.uint8, device=storages[start].device).set_(storages[start])
                for start in self._starts
            ]

    def copy(self, plan: Plan, stream: torch.cuda.Stream, over_pcie: bool = True) -> None:
        table, width = plan.segments.table, plan.segments.nbytes
        sources, targets = self._spans(table, SOURCE), self._spans(table, TARGET)
        pages = max(1, _BUFFER_BYTES // width)
        with torch.cuda.stream(stream):
            for first in range(0, len(plan.index), pages):
                index = plan.index[first : first + pages]
                columns = upload(index.T, self._device).view(-1, len(index))
                buffer = torch.zeros(len(index), width, dtype=torch.uint8, device=self._device)
                for span in sources:
                    self._move(span, index, columns, buffer, into_buffer=True)
                for span in targets:
                    self._move(span, index, columns, buffer, into_buffer=False)

    def _spans(self, table: Table, side: int) -> list[_Span]:
        """None for a source of zeros."""
        spans: list[_Span] = []
        offset = 0
        for address, stride, column, size in table[:, [side, side + 1, side + 2, BYTES]].tolist():
            last = spans[-1] if spans else None
            follows = last and (last.address + last.size, last.stride, last.column) == (
                address,
                stride,
                column,
            )
            if last and follows and self._allocation(address) == self._allocation(last.address):
                last.size += size
            elif address:
                spans.append(_Span(address, stride, column, offset, size))
            offset += size
        return spans

    def _move(self, span: _Span, index: Table, columns: Tensor, buffer: Tensor, *, into_buffer: bool) -> None:
        at = self._allocation(span.address)
        offset = span.address - self._starts[at]
        count = (len(self._bytes[at]) - offset - span.size) // span.stride + 1
        blocks = self._bytes[at].as_strided((count, span.size), (span.stride, 1), offset)
        rows = buffer[:, span.offset : span.offset + span.size]
        if self._starts[at] in self._on_host:
            joins = span.size == span.stride == buffer.shape[1]
            for row, block, length in self._runs(span, index[:, span.column], joins):
                here, there = rows[row : row + length], blocks[block : block + length]
                (here if into_buffer else there).copy_(there if into_buffer else here, non_blocking=True)
        elif into_buffer:
            rows.copy_(blocks[columns[span.column]])
        else:
            blocks[columns[span.column]] = rows

    def _runs(self, span: _Span, blocks: Table, joins: bool) -> Iterator[tuple[int, int, int]]:
        """Each run's first row of the buffer, its first block, and its length."""
        chunks = np.searchsorted(self._edges, span.address + blocks * span.stride, "right")
        goes_on = (np.diff(blocks) == 1) & (np.diff(chunks) == 0) & joins
        rows = np.flatnonzero(np.append(True, ~goes_on))
        return zip(
            rows.tolist(), blocks[rows].tolist(), np.diff(rows, append=len(blocks)).tolist(), strict=True
        )

    def _allocation(self, address: int) -> int:
        return bisect_right(self._starts, address) - 1
