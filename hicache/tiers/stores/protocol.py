"""What a store must do. It moves bytes under keys, and knows nothing of pages, models or checksums."""

import ctypes
import os
import select
import socket
from abc import abstractmethod
from collections.abc import Sequence
from typing import Protocol, TypeAlias, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

Spans: TypeAlias = NDArray[np.int64]
"""`[objects, spans, 2]`: the address and length of each piece of each object."""

BATCH_KEYS = 256
TIMEOUT_S = 1.0
THREADS = min(8, len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1)


@runtime_checkable
class Store(Protocol):
    """A map from keys to objects, which may forget any of them at any time.

    The caller guarantees: a call has 1 to `BATCH_KEYS` keys, all different. A key is ASCII without spaces,
    up to 200 characters, and its prefix ends at its last colon. The objects of one call are equally long.

    The store owes: calls are safe from several threads. One that makes no progress for about `TIMEOUT_S`
    raises, any exception means "down", and later calls recover unaided. Once a call has returned or
    raised, its spans are never touched again.

    A codec needs more, which a class promises with the attribute `takes_unequal_sizes = True`. The objects
    of a `write` may then differ in length. A `read` puts an object that is shorter than its spans at their
    start, and may leave anything in the rest of them.

    To delete a tenant, and for `hicache-store`, a class needs one more method: `list_keys(prefix)` yields the
    keys that begin with this text. It may take long, and other calls go on meanwhile, `delete` among them.
    It must yield each key that is stored throughout.
    """

    @abstractmethod
    def contains(self, keys: Sequence[str]) -> list[bool]:
        """Whether each key is stored."""

    @abstractmethod
    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        """Return each object's size, or None if it is missing. Fill the spans of those that fit exactly."""

    @abstractmethod
    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        """Return whether there was room for each, favouring the first. A stored key may keep its object."""

    @abstractmethod
    def touch(self, keys: Sequence[str]) -> list[bool]:
        """Renew each key in turn, so that the last one is evicted last. Return whether each is stored."""

    @abstractmethod
    def delete(self, keys: Sequence[str]) -> None:
        """Forget these keys, stored or not."""

    @abstractmethod
    def clear(self, prefix: str) -> None:
        """Forget all keys with this prefix, which includes its last colon."""

    def takes_any_spans(self) -> bool:
        """Whether spans outside registered memory cost no more. Then a CPU's pages are not staged."""
        return False

    def register(self, address: int, size_bytes: int) -> None:
        """Take note of memory that many spans will lie in, and that lives until `unregister` or `close`."""
        return

    def unregister(self, address: int) -> None:
        """Let go of registered memory, in which no call is running. Never raises."""
        return

    def stats(self) -> dict[str, int]:
        """Sizes and counters of the store's own. Never waits, never raises."""
        return {}

    def close(self) -> None:
        """Free everything, in bounded time. Safe twice, and while other threads are in calls."""
        return


def views(spans: Spans) -> list[memoryview]:
    """One object's spans, `[spans, 2]`, as writable views of bytes."""
    return [_MEMORY[address : address + size] for address, size in spans.tolist()]


def object_bytes(spans: Spans) -> int:
    lengths: list[int] = spans[0, :, 1].tolist()
    return sum(lengths)


def longest_bytes(spans: Spans) -> int:
    return int(spans[:, :, 1].sum(axis=1).max())


def first_bytes(spans: Spans, sizes: ArrayLike) -> Spans:
    """The spans, cut off after so many bytes of each object."""
    cut, lengths = spans.copy(), spans[:, :, 1]
    left = np.reshape(sizes, (-1, 1)) - (lengths.cumsum(axis=1) - lengths)
    cut[:, :, 1] = np.minimum(lengths, np.maximum(0, left))
    return cut


def has_hung_up(idle: socket.socket) -> bool:
    poller = select.poll()
    poller.register(idle, select.POLLIN)
    return bool(poller.poll(0))


# Slicing one view of the whole address space costs a tenth of making a ctypes array for each span.
_MEMORY = memoryview((ctypes.c_char * (1 << 62)).from_address(0)).cast("B")
