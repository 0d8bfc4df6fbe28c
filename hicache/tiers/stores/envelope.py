"""Where checksums are made and checked: in a store that overlaps them with its I/O, or around any other."""

from collections.abc import Sequence
from itertools import compress

import numpy as np

from hicache.tiers import _native
from hicache.tiers.stores.protocol import Spans, Store, object_bytes

_TRAILER_BYTES = 4
_SLICE_BYTES = 8 << 20  # Small enough to be summed while it is still in the CPU's cache.
_MANY_SPANS = 16
_SHORT_SPAN_BYTES = 64 << 10


class CheckingStore(Store):
    """Keeps the CRC-32C of each key and object, and reports an object that fails it as of size 0."""


class Parcel:
    """One call's objects, each followed by its checksum. They move a few rows at a time.

    An object of many short spans is joined into one as it is summed, which costs less than the spans would.
    So the spans given out for some rows are good only until those of the next.
    """

    def __init__(self, keys: Sequence[str], spans: Spans, slice_bytes: int) -> None:
        self.object_bytes = size = object_bytes(spans)
        self._keys, self._spans = keys, spans
        self._step = min(len(keys), max(1, slice_bytes // size))
        self._sums = np.zeros(len(keys), "<u4")
        self._joins = spans.shape[1] >= max(_MANY_SPANS, size / _SHORT_SPAN_BYTES) and size <= _SLICE_BYTES
        self._buffer = np.empty((self._step, size if self._joins else 0), np.uint8)
        self._places = (self._buffer.ctypes.data + size * np.arange(self._step)).tolist()

    def slices(self, rows: list[int]) -> list[list[int]]:
        return [rows[at : at + self._step] for at in range(0, len(rows), self._step)]

    def room(self, rows: list[int]) -> Spans:
        """Where a slice's objects go, with their checksums."""
        room = np.empty((len(rows), 2 if self._joins else self._spans.shape[1] + 1, 2), np.int64)
        if self._joins:
            room[:, 0] = [(place, self.object_bytes) for place in self._places[: len(rows)]]
        else:
            room[:, :-1] = self._spans[rows]
        first = self._sums.ctypes.data
        room[:, -1] = [(first + row * _TRAILER_BYTES, _TRAILER_BYTES) for row in rows]
        return room

    def sealed(self, rows: list[int]) -> Spans:
        """A slice, ready to be written."""
        objects = [self._keys[row] for row in rows], self._spans[rows]
        places = self._places[: len(rows)]
        self._sums[rows] = _native.gather(*objects, places) if self._joins else _native.checksums(*objects)
        return self.room(rows)

    def check(self, rows: list[int], found: Sequence[int | None]) -> list[int | None]:
        """Deliver a slice that was read into its room. Return sizes as a `CheckingStore` does."""
        fits = [size == self.object_bytes + _TRAILER_BYTES for size in found]
        filled, places = list(compress(rows, fits)), list(compress(self._places, fits))
        objects = [self._keys[row] for row in filled], self._spans[filled]
        sums = _native.scatter(*objects, places) if self._joins else _native.checksums(*objects)
        bad = set(compress(filled, sums != self._sums[filled]))
        return [
            None if size is None else 0 if row in bad else max(0, size - _TRAILER_BYTES)
            for row, size in zip(rows, found, strict=True)
        ]


class Trailers:
    """Reads and writes like a `CheckingStore`, over one that is not."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        parcel, sizes = Parcel(keys, spans, _SLICE_BYTES), []
        for rows in parcel.slices(list(range(len(keys)))):
            sizes += parcel.check(rows, self._store.read([keys[row] for row in rows], parcel.room(rows)))
        return sizes

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        parcel, written = Parcel(keys, spans, _SLICE_BYTES), []
        for rows in parcel.slices(list(range(len(keys)))):
            written += self._store.write([keys[row] for row in rows], parcel.sealed(rows))
        return written
