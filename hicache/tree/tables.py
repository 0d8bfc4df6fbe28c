"""The memory of a step's tables. It is made once, so that a CUDA graph can keep reading it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeAlias, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from hicache.layout import Layout
from hicache.spec import Paged, SlidingWindow
from hicache.uploads import upload

_T = TypeVar("_T")
_U = TypeVar("_U")

_ALIGNMENT = 16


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
        self.mirrored = device.type != "cpu"
        self.tensors = self.arrays.map(torch.from_numpy)
        if self.mirrored:
            self._mirror(device)
        self.extent = [0, 0]  # The latest step's batch and tokens.
        self.by_layer: dict[str, dict[int, PageTable]] = {}
        for name, tensors in self.tensors.paged.items():
            part = layout.components[name]
            groups = [PageTable(tensors, group, self.extent) for group in range(part.blocks)]
            self.by_layer[name] = {field.layer: groups[field.group] for field in part.fields}

    def upload(self, batch: int, tokens: int, changes: Callable[[int], NDArray[np.int64]]) -> None:
        """Send what a step changed to the device, as one buffer, without waiting for it.

        `changes` gives, for the number of a component, the flat indices of its changed page-table entries.
        """
        places = self._places
        spans = [
            places.positions[:tokens],
            places.offsets[: batch + 1],
            places.lengths[:batch],
            places.rows[:batch],
        ]
        for number, name in enumerate(self._names):
            if paged := places.paged.get(name):
                spans += [
                    paged.slots[:, :tokens],
                    paged.starts[:batch],
                    changes(number)[:, None] + paged.pages,
                ]
        changed = np.concatenate([span.ravel() for span in spans])
        pairs = np.stack([changed.astype(np.int32), self._words[changed]], 1)
        sent = upload(pairs.view(np.int64), self._device_words.device).view(torch.int32).view(-1, 2)
        self._device_words.index_put_((sent[:, 0],), sent[:, 1])

    def _mirror(self, device: torch.device) -> None:
        """Lay all the tables in one run of 32-bit words, here and on the device."""
        sizes: list[int] = []
        self.arrays.map(lambda array: sizes.append(-(-array.nbytes // _ALIGNMENT) * _ALIGNMENT // 4))
        self._words = np.zeros(sum(sizes), np.int32)
        self._device_words = torch.zeros(sum(sizes), dtype=torch.int32, device=device)
        firsts = itertools.accumulate(sizes, initial=0)
        laid = self.arrays.map(lambda array: _Laid(next(firsts), array))
        self.tensors = laid.map(lambda table: table.view_of(self._device_words))
        self.arrays = laid.map(lambda table: table.view_of(torch.from_numpy(self._words)).numpy())
        self._places = laid.map(_Laid.places)


@dataclass(frozen=True)
class _Laid:
    """Where a table lies among the words."""

    first: int
    like: NDArray[Any]

    def view_of(self, words: torch.Tensor) -> torch.Tensor:
        own = words[self.first : self.first + self.like.nbytes // 4]
        return own.view(torch.from_numpy(self.like).dtype).view(self.like.shape)

    def places(self) -> NDArray[np.int64]:
        """The numbers of each entry's words, along a new last axis. Of a page table, only its first's."""
        if self.like.ndim == 3:
            return np.array([self.first])
        return self.first + np.arange(self.like.nbytes // 4).reshape(*self.like.shape, -1)
