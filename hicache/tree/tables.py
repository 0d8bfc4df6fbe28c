"""The memory of a step's tables. It is made once, so that a CUDA graph can keep reading it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hicache.layout import Layout
from hicache.spec import Paged, SlidingWindow

_T = TypeVar("_T")
_U = TypeVar("_U")


@dataclass(frozen=True)
class _Paged(Generic[_T]):
    pages: _T  # [groups, batch, width]
    slots: _T  # [groups, tokens]
    starts: _T  # [batch]


@dataclass(frozen=True)
class _Tables(Generic[_T]):
    positions: _T  # [tokens]
    offsets: _T  # [batch + 1]
    lengths: _T  # [batch]
    rows: _T  # [batch]
    paged: dict[str, _Paged[_T]]

    def map(self, convert: Callable[[_T], _U]) -> "_Tables[_U]":
        paged = {name: _Paged(*map(convert, (p.pages, p.slots, p.starts))) for name, p in self.paged.items()}
        positions, offsets, lengths, rows = map(
            convert, (self.positions, self.offsets, self.lengths, self.rows)
        )
        return _Tables(positions, offsets, lengths, rows, paged)


Arrays: TypeAlias = _Tables[NDArray[Any]]


class Tables:
    """The tree fills `arrays`, and the model reads `tensors`. On a CPU they are the same memory."""

    def __init__(
        self, layout: Layout, device: torch.device, *, blocks: int, batch: int, tokens: int, length: int
    ) -> None:
        paged = {}
        self.groups: dict[str, dict[int, int]] = {}
        for name, part in layout.components.items():
            if not isinstance(part.component, Paged):
                continue
            width = min(blocks // part.blocks, -(-length // layout.page_size))
            if isinstance(part.component, SlidingWindow):
                width = min(width, part.component.pages(layout.page_size) + tokens // layout.page_size + 2)
            paged[name] = _Paged[NDArray[Any]](
                np.zeros((part.blocks, batch, width), np.int32),
                np.zeros((part.blocks, tokens), np.int64),
                np.zeros(batch, np.int32),
            )
            self.groups[name] = {field.layer: field.group for field in part.fields}
        self.arrays: Arrays = _Tables(
            positions=np.zeros(tokens, np.int64),
            offsets=np.zeros(batch + 1, np.int32),
            lengths=np.zeros(batch, np.int32),
            rows=np.zeros(batch, np.int64),
            paged=paged,
        )
        self._names = list(layout.components)
        self._filled = self.arrays.map(torch.from_numpy)
        self.mirrored = device.type != "cpu"
        self.tensors = self._filled
        if self.mirrored:
            self.tensors = self._filled.map(lambda tensor: torch.zeros_like(tensor, device=device))

    def upload(self, batch: int, tokens: int, widths: Sequence[int]) -> None:
        """Copy what a step changed to the device, without waiting for it."""
        source, target = self._filled, self.tensors
        pairs = [
            (source.positions[:tokens], target.positions[:tokens]),
            (source.offsets[: batch + 1], target.offsets[: batch + 1]),
            (source.lengths[:batch], target.lengths[:batch]),
            (source.rows[:batch], target.rows[:batch]),
        ]
        for name, width in zip(self._names, widths, strict=True):
            if name in source.paged:
                of, to = source.paged[name], target.paged[name]
                pairs += [
                    (of.pages[:, :batch, :width], to.pages[:, :batch, :width]),
                    (of.slots[:, :tokens], to.slots[:, :tokens]),
                    (of.starts[:batch], to.starts[:batch]),
                ]
        for values, place in pairs:
            # torch keeps this pinned copy until it has been read, so the next step can fill the arrays.
            staged = torch.empty(values.shape, dtype=values.dtype, pin_memory=place.is_cuda).copy_(values)
            place.copy_(staged, non_blocking=True)
