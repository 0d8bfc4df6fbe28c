"""The memory of a step's tables. It is made once, so that a CUDA graph can keep reading it."""

from collections.abc import Callable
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


class PageTable:
    """Where one group of layers keeps the tokens of the latest step."""

    __slots__ = ("_by_batch", "_extent", "_group", "_paged")

    def __init__(self, paged: _Paged[torch.Tensor], group: int, extent: list[int]) -> None:
        self._paged, self._group, self._extent = paged, group, extent
        self._by_batch: dict[int, torch.Tensor] = {}  # Making a view costs a good part of a step.

    @property
    def pages(self) -> torch.Tensor:
        """`[batch, width]`: blocks, from the page at `starts` on, padded with the null block."""
        batch = self._extent[0]
        if batch not in self._by_batch:
            self._by_batch[batch] = self._paged.pages[self._group, :batch]
        return self._by_batch[batch]

    @property
    def slots(self) -> torch.Tensor:
        """`[tokens]`: where to write each token, as `block * page_size + offset`."""
        return self._paged.slots[self._group, : self._extent[1]]

    @property
    def starts(self) -> torch.Tensor:
        """`[batch]`: the position of the first token in `pages`."""
        return self._paged.starts[: self._extent[0]]


class Tables:
    """The core fills `arrays`, and the model reads `tensors`. On a CPU they are the same memory."""

    def __init__(
        self, layout: Layout, device: torch.device, *, blocks: int, batch: int, tokens: int, length: int
    ) -> None:
        paged = {}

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
        self.extent = [0, 0]  # The latest step's batch and tokens.
        self.by_layer: dict[str, dict[int, PageTable]] = {}
        for name, tensors in self.tensors.paged.items():
            part = layout.components[name]
            groups = [PageTable(tensors, group, self.extent) for group in range(part.blocks)]
            self.by_layer[name] = {field.layer: groups[field.group] for field in part.fields}

    def upload(self, batch: int, tokens: int, changes: Callable[[int], NDArray[np.int64]]) -> None:
        """Copy what a step changed to the device, without waiting for it.

        `changes` gives, for the number of a component, the flat indices of its changed page-table entries.
        """
        source, target = self._filled, self.tensors
        pairs = [
            (source.positions[:tokens], target.positions[:tokens]),
            (source.offsets[: batch + 1], target.offsets[: batch + 1]),
            (source.lengths[:batch], target.lengths[:batch]),
            (source.rows[:batch], target.rows[:batch]),
        ]
        for number, name in enumerate(self._names):
            if name not in source.paged:
                continue
            of, to = source.paged[name], target.paged[name]
            pairs += [(of.slots[:, :tokens], to.slots[:, :tokens]), (of.starts[:batch], to.starts[:batch])]
            if (indices := changes(number)).size:
                entries = np.stack([indices, self.arrays.paged[name].pages.take(indices)])
                places, blocks = _stage(torch.from_numpy(entries), to.pages).to(
                    to.pages.device, non_blocking=True
                )
                to.pages.view(-1).scatter_(0, places, blocks.int())
        for values, place in pairs:
            place.copy_(_stage(values, place), non_blocking=True)


def _stage(values: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
    """torch keeps this page-locked copy until it has been read, so the next step can fill the arrays."""
    return torch.empty(values.shape, dtype=values.dtype, pin_memory=target.is_cuda).copy_(values)
