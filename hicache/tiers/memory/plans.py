"""A copy as plain numbers, the same for every layout and every executor.

A `Place` says where each byte of a page's stored form lies in one memory. Laying two places over each other
gives segments, which never change. A `Plan` adds the blocks of one transfer. Addresses are taken on trust
from here on, so block numbers must have been checked.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from numpy.typing import NDArray

Table: TypeAlias = NDArray[np.int64]

TARGET, TARGET_STRIDE, TARGET_COLUMN, SOURCE, SOURCE_STRIDE, SOURCE_COLUMN, BYTES = range(7)
"""The columns of `Segments.table`. copy.cpp and copy.cu read them in this order."""

_LARGEST_PITCH = 2**31 - 1


@dataclass(frozen=True, eq=False)
class Place:
    """Runs of contiguous bytes, each (offset in the stored form, bytes, address, stride, column).

    A page is named by `columns` blocks. A run lies at `address + blocks[column] * stride`.
    """

    runs: Table
    columns: int

    @classmethod
    def in_blocks(cls, block_runs: Table, used_bytes: Sequence[int]) -> "Place":
        """The place of bytes that fill several blocks, given the runs of one block."""
        runs, offset = [], 0
        for column, used in enumerate(used_bytes):
            part = block_runs[block_runs[:, 0] < used].copy()
            part[:, 1] = np.minimum(part[:, 1], used - part[:, 0])
            part[:, 0] += offset
            part[:, 4] = column
            runs.append(part)
            offset += used
        return cls(np.concatenate(runs), len(used_bytes))


def tensor_runs(tensor: torch.Tensor, offset: int = 0, column: int = 0) -> Table:
    """The runs of `tensor[block]`, whatever its strides, for bytes that begin at `offset`."""
    itemsize = tensor.element_size()
    dimensions = [(n, step * itemsize) for n, step in zip(tensor.shape, tensor.stride(), strict=True)][1:]
    run_bytes = itemsize
    while dimensions and (dimensions[-1][0] == 1 or dimensions[-1][1] == run_bytes):
        run_bytes *= dimensions.pop()[0]
    addresses = np.array([tensor.data_ptr()], np.int64)
    for count, step in dimensions:
        addresses = (addresses[:, None] + np.arange(count) * step).ravel()
    offsets = offset + np.arange(len(addresses)) * run_bytes
    return np.stack(
        np.broadcast_arrays(offsets, run_bytes, addresses, tensor.stride(0) * itemsize, column), 1
    )


@dataclass(frozen=True, eq=False)
class Segments:
    """What to copy of each page. The source address 0 stands for zeros."""

    table: Table
    nbytes: int

    @classmethod
    def between(cls, target: Place, source: Place | None, start: int, end: int) -> "Segments":
        """Bytes `start` to `end` of the stored form, where both places have them. No source means zeros."""
        places = (target, source or target)
        edges = [e for p in places for e in (p.runs[:, 0], p.runs[:, 0] + p.runs[:, 1])]
        cuts = np.unique(np.clip(np.concatenate(edges), start, end))
        at = cuts[:-1]
        table = np.empty((len(at), 7), np.int64)
        table[:, BYTES] = np.diff(cuts)
        in_both = np.ones(len(at), bool)
        for side, place in zip((TARGET, SOURCE), places, strict=True):
            runs = place.runs[np.searchsorted(place.runs[:, 0], at, "right") - 1]
            table[:, side : side + 3] = runs[:, 2:]
            table[:, side] += at - runs[:, 0]
            in_both &= at < runs[:, 0] + runs[:, 1]
        table = table[in_both]
        if source is None:
            table[:, SOURCE : SOURCE + 3] = 0
        else:
            table[:, SOURCE_COLUMN] += target.columns
        return cls(table, int(table[:, BYTES].sum()))

    @cached_property
    def least_bytes(self) -> int:
        """Of a segment."""
        return int(self.table[:, BYTES].min())

    @cached_property
    def has_source(self) -> bool:
        return bool(self.table[:, SOURCE].all())

    def tiles(self, most_bytes: int) -> Table:
        """The same table, with long segments cut up, so that a kernel can share them out evenly."""
        counts = -(-self.table[:, BYTES] // most_bytes)
        tiles = np.repeat(self.table, counts, axis=0)
        skipped = (np.arange(len(tiles)) - np.repeat(np.cumsum(counts) - counts, counts)) * most_bytes
        tiles[:, TARGET] += skipped
        tiles[:, SOURCE] += np.where(tiles[:, SOURCE] != 0, skipped, 0)
        tiles[:, BYTES] = np.minimum(tiles[:, BYTES] - skipped, most_bytes)
        return tiles


@dataclass(frozen=True, eq=False)
class Plan:
    """Copy every segment for every row of `index`, which holds a page's target blocks, then its source's."""

    segments: Segments
    index: Table
    sums: NDArray[np.uint32] | None = None
    """Each page's CRC-32C so far, which the copy continues. Only for an executor that `sums_copies`."""

    @property
    def nbytes(self) -> int:
        return self.segments.nbytes * len(self.index)

    def addresses(self, side: int) -> Table:
        """`[pages, segments]`: where each piece lies, on the side `TARGET` or `SOURCE`."""
        address, stride, column = self.segments.table[:, side : side + 3].T
        result: Table = address + self.index[:, column] * stride
        return result

    def runs(self) -> "Runs":
        """They also suit any other segments of the same places."""
        index = self.index[np.argsort(self.index[:, 0])]
        steps = np.diff(index, axis=0, prepend=0)
        step = np.partition(steps, middle := (len(steps) - 1) // 2, axis=0)[middle]
        strides = self.segments.table[:, [TARGET_STRIDE, SOURCE_STRIDE]]
        if step.min() < 1 or step.max() * strides.max() > _LARGEST_PITCH:
            step = np.ones_like(step)
        starts = np.flatnonzero(np.append(True, (steps[1:] != step).any(axis=1)))
        return Runs(index[starts], np.diff(starts, append=len(index)), step.tolist())


class Rectangle(NamedTuple):
    """The arguments of a 2-D copy."""

    target: int
    target_pitch: int
    source: int
    source_pitch: int
    width: int
    height: int


@dataclass(frozen=True)
class Runs:
    """A plan's pages, joined for as long as their blocks rise by the usual step on both sides."""

    firsts: Table
    lengths: Table
    step: list[int]
    """For each column of the index."""

    def rectangles(self, segments: Segments) -> list[Rectangle]:
        # A pool's blocks are shorter than its pages. CUDA wants a whole width even between no two rows.
        return [
            Rectangle(
                to + first[to_column] * to_stride,
                max(width, self.step[to_column] * to_stride),
                of + first[of_column] * of_stride,
                max(width, self.step[of_column] * of_stride),
                width,
                height,
            )
            for first, height in zip(self.firsts.tolist(), self.lengths.tolist(), strict=True)
            for to, to_stride, to_column, of, of_stride, of_column, width in segments.table.tolist()
        ]
