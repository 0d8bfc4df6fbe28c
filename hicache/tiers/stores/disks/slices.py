"""Moves one disk's part of a call through a buffer, a slice at a time."""

import mmap
import threading

import numpy as np
from numpy.typing import NDArray

from hicache.tiers import _native
from hicache.tiers.stores.disks.disk import Job
from hicache.tiers.stores.keys import Keys
from hicache.tiers.stores.protocol import Spans, first_bytes, longest_bytes, object_bytes

SLICE_BYTES = 4 << 20  # Small enough to be copied while it is still in the CPU's cache.

_of_thread = threading.local()


def cut_into_slices(rows: NDArray[np.intp], spans: Spans) -> list[NDArray[np.intp]]:
    step = max(1, SLICE_BYTES // longest_bytes(spans))
    return [rows[at : at + step] for at in range(0, len(rows), step)]


def read_slices(
    keys: Keys, spans: Spans, slices: list[NDArray[np.intp]], renews: bool, job: Job
) -> list[tuple[NDArray[np.intp], list[int | None]]]:
    size_bytes, results = object_bytes(spans), []
    for rows in slices:
        room = _room(len(rows), size_bytes)
        store = job.disk.opened()
        sizes = (store.read if renews else store._peek)(keys[rows], room)
        found = np.array(sizes, float)  # None becomes NaN.
        fits = np.flatnonzero(found <= size_bytes)
        with job.using_spans():
            _native.scatter(keys[rows[fits]], first_bytes(spans[rows[fits]], found[fits]), room[fits, 0, 0])
        results.append((rows, sizes))
    return results


def write_slices(keys: Keys, spans: Spans, part: NDArray[np.intp], job: Job) -> list[bool | None]:
    """Answers for the first rows of the part. More than the disk holds would push those out again."""
    store, size_bytes = job.disk.opened(), longest_bytes(spans)
    answers: list[bool | None] = []
    for rows in cut_into_slices(part[: job.disk.capacity_bytes // store._stored_bytes(size_bytes)], spans):
        room = _room(len(rows), size_bytes)
        room[:, 0, 1] = spans[rows, :, 1].sum(axis=1)
        with job.using_spans():
            _native.gather(keys[rows], spans[rows], room[:, 0, 0].copy())
        answers += store._write_absent(keys[rows], room)
    return answers


def _room(count: int, size_bytes: int) -> Spans:
    """Spans in this thread's buffer. It starts at a page's border, which suits `O_DIRECT`."""
    if len(getattr(_of_thread, "buffer", ())) < count * size_bytes:
        memory = mmap.mmap(-1, max(SLICE_BYTES, size_bytes), mmap.MAP_PRIVATE)
        _of_thread.buffer = np.frombuffer(memory, np.uint8)
    room = np.full((count, 1, 2), size_bytes)
    room[:, 0, 0] = _of_thread.buffer.ctypes.data + size_bytes * np.arange(count)
    return room
