"""Where checksums are made and checked: inside a store that copies the bytes anyway, or around any other."""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import compress
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from hicache.tiers import _native
from hicache.tiers.stores.protocol import Spans, Store, object_bytes

T = TypeVar("T")

_TRAILER_BYTES = 4
_SLICE_BYTES = 4 << 20  # Small enough to be summed while it is still in the CPU's cache.
_MANY_SPANS = 16
_SHORT_SPAN_BYTES = 64 << 10


class CheckingStore(Store):
    """Keeps the CRC-32C of each key and object, and reports an object that fails it as of size 0."""


class Trailers:
    """Reads and writes over any other store. Each object ends with its checksum, and a bad one has size 0."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._buffers: list[NDArray[np.uint8]] = []

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        return _overlapped(self._read, keys, spans)

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        return _overlapped(self._write, keys, spans)

    def _read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        size, stored = object_bytes(spans), np.zeros(len(keys), "<u4")
        with self._joined(spans) as joined:
            found = self._store.read(keys, _with_trailers(joined, stored))
            fit = [i for i, each in enumerate(found) if each == size + _TRAILER_BYTES]
            filled = [keys[i] for i in fit], spans[fit]
            if joined is spans:
                sums = _native.checksums(*filled)
            else:
                sums = _native.scatter(*filled, joined[fit, 0, 0].tolist())
        good = set(compress(fit, sums == stored[fit]))
        return [None if each is None else size if i in good else 0 for i, each in enumerate(found)]

    def _write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        with self._joined(spans) as joined:
            if joined is spans:
                sums = _native.checksums(keys, spans)
            else:
                sums = _native.gather(keys, spans, joined[:, 0, 0].tolist())
            sums = sums.astype("<u4")
            return self._store.write(keys, _with_trailers(joined, sums))

    @contextmanager
    def _joined(self, spans: Spans) -> Iterator[Spans]:
        """Room for each object in one piece, if a copy costs less than its spans would. Else the spans."""
        size = object_bytes(spans)
        if spans.shape[1] < max(_MANY_SPANS, size / _SHORT_SPAN_BYTES) or size > _SLICE_BYTES:
            yield spans
            return
        try:
            buffer = self._buffers.pop()
        except IndexError:
            buffer = np.empty(_SLICE_BYTES, np.uint8)
        try:
            yield np.array([[[buffer.ctypes.data + i * size, size]] for i in range(len(spans))], np.int64)
        finally:
            self._buffers.append(buffer)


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
