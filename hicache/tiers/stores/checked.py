"""Where checksums are made and checked: inside a store that copies the bytes anyway, or around any other."""

import threading
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hicache.tiers import _native
from hicache.tiers.stores.protocol import Spans, Store, object_bytes

T = TypeVar("T")

_TRAILER_BYTES = 4
_SLICE_BYTES = 4 << 20  # Small enough to be summed while it is still in the CPU's cache.


class CheckingStore(Store):
    """Keeps the CRC-32C of each key and object, and reports an object that fails it as of size 0."""


class Trailers:
    """Reads and writes like a `CheckingStore`, over one that is not: each object ends with its checksum."""

    def __init__(self, store: Store) -> None:
        self._store = store

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        return _overlapped(self._read, keys, spans)

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        return _overlapped(self._write, keys, spans)

    def _read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        size, stored = object_bytes(spans), np.zeros(len(keys), "<u4")
        sizes = self._store.read(keys, _with_trailers(spans, stored))
        matches = _native.checksums(keys, spans, 1) == stored
        return [
            None if found is None else size if match and found == size + _TRAILER_BYTES else 0
            for found, match in zip(sizes, matches, strict=True)
        ]

    def _write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        sums = _native.checksums(keys, spans, 1).astype("<u4")
        return self._store.write(keys, _with_trailers(spans, sums))


def _overlapped(
    move: Callable[[Sequence[str], Spans], list[T]], keys: Sequence[str], spans: Spans
) -> list[T]:
    """Move two slices at a time, so that the store never waits for a sum. Ends only when both have."""
    step = max(1, _SLICE_BYTES // object_bytes(spans))
    if len(keys) <= step:
        return move(keys, spans)
    starts = iter(range(0, len(keys), step))
    results: dict[int, list[T]] = {}
    errors: list[BaseException] = []
    helped = threading.Event()

    def work(done: threading.Event | None = None) -> None:
        try:
            while not errors and (at := next(starts, None)) is not None:
                results[at] = move(keys[at : at + step], spans[at : at + step])
        except BaseException as error:
            errors.append(error)
        if done:
            done.set()

    try:
        threading.Thread(target=work, args=(helped,), name="hicache-slice", daemon=True).start()
    except RuntimeError:  # Out of threads, or the program is ending.
        helped.set()
    work()
    while not helped.is_set():
        try:
            helped.wait()
        except KeyboardInterrupt as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return [result for at in sorted(results) for result in results[at]]


def _with_trailers(spans: Spans, sums: NDArray[np.uint32]) -> Spans:
    objects = np.empty((len(spans), spans.shape[1] + 1, 2), np.int64)
    objects[:, :-1] = spans
    objects[:, -1, 0] = sums.ctypes.data + _TRAILER_BYTES * np.arange(len(sums))
    objects[:, -1, 1] = _TRAILER_BYTES
    return objects
