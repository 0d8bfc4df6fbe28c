"""The disk store: one page file and one index, under one cap for all processes and models.

Page I/O runs outside every lock, so a reader may see extents that were evicted and reused under it. It then
finds that the index has changed, and reports the object missing. The checksum covers all else. It is kept
in the index, so that a page of a round size takes no extent more.
"""

import errno
import logging
import os
import struct
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from urllib.parse import unquote
from weakref import WeakValueDictionary

import lmdb
import psutil

from hicache.errors import ClosedError, InputError
from hicache.sizes import parse_bytes
from hicache.tiers import _native
from hicache.tiers.stores.disk.folder import Folder
from hicache.tiers.stores.disk.index import DiskIndex, index_key, rounded
from hicache.tiers.stores.envelope import CheckingStore
from hicache.tiers.stores.protocol import BATCH_KEYS, THREADS, TIMEOUT_S, Spans, object_bytes
from hicache.tiers.stores.url import parse_seconds, read_options

_SMALLEST_BYTES = 1 << 20
_WRITE_THREADS = min(2, THREADS)  # The kernel lets one write to a file, while the other gathers and sums.
_DAMAGE = (
    lmdb.BadTxnError,
    lmdb.CorruptedError,
    lmdb.PageNotFoundError,
    lmdb.PanicError,
    lmdb.InvalidError,
    struct.error,
)
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)

_log = logging.getLogger("hicache")


class _Handle:
    """A process's one opening of a folder, which all its stores share: LMDB allows no second."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.folder: Folder | None = None
        self.users = 0
        self.tickets: set[bytes] = set()
        """Reservations that a thread is still filling."""

    def __del__(self) -> None:
        self.abandon()

    def abandon(self) -> None:
        if self.folder:
            self.folder.abandon()
        self.folder = None


_handles: WeakValueDictionary[Path, _Handle] = WeakValueDictionary()
_handles_lock = threading.Lock()
_held_for_fork: list[_Handle] = []
_serials = count()


def _before_fork() -> None:
    _handles_lock.acquire()
    _held_for_fork.extend(_handles.values())
    for handle in _held_for_fork:
        handle.lock.acquire()


def _after_fork(in_child: bool) -> None:
    while _held_for_fork:
        handle = _held_for_fork.pop()
        if in_child:
            handle.abandon()
        handle.lock.release()
    _handles_lock.release()


os.register_at_fork(
    before=_before_fork, after_in_parent=lambda: _after_fork(False), after_in_child=lambda: _after_fork(True)
)


class DiskStore(CheckingStore):
    """`disk:///PATH?size=100GiB&write_budget=1TB&timeout_s=1`"""

    def __init__(self, url: str) -> None:
        options = read_options(url, ("size", "write_budget", "timeout_s"))
        self._path = _parse_path(url)
        self._size_bytes = parse_bytes("store option size", options["size"]) if "size" in options else None
        if self._size_bytes is not None and not _SMALLEST_BYTES <= self._size_bytes <= 1 << 50:
            raise InputError(f"store option size is {options['size']!r}; give from 1MiB to 1024TiB")
        budget = options.get("write_budget", "1TB")
        self._budget_bytes = 1 << 62 if budget == "none" else parse_bytes("store option write_budget", budget)
        self._timeout_s = parse_seconds("timeout_s", options.get("timeout_s", str(TIMEOUT_S)))
        self._were_read: dict[bytes, None] = {}
        self._over_budget = 0
        self._closed = False
        with _handles_lock:
            self._handle = handle = _handles.setdefault(self._path, _Handle())
        with handle.lock:
            try:
                handle.folder = handle.folder or Folder(self._path, self._size_bytes)
            except (OSError, lmdb.Error) as error:
                if not isinstance(error, lmdb.DiskError | TimeoutError) and _errno(error) not in _NO_ROOM:
                    raise InputError(
                        f"cannot keep a store in {self._path}: {error}; give a folder that you can write to"
                    ) from None
                _log.warning("the store in %s cannot be opened yet: %s", self._path, error)
            handle.users += 1
            if handle.folder and self._size_bytes not in (None, size_bytes := handle.folder.index.size_bytes):
                _log.warning(
                    "the store in %s is in use, and keeps its size of %d bytes", self._path, size_bytes
                )

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._opened() as folder:
            return folder.index.contains(map(index_key, keys))

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        names, size = [index_key(key) for key in keys], object_bytes(spans)
        with self._opened() as folder:
            version, places = folder.index.version(), folder.index.find(names)
            fd = os.dup(folder.pages)  # The store may be closed during the read.
        try:
            ranges = [place[2] if place and place[0] == size else [] for place in places]
            results = _native.read_objects(fd, keys, spans, ranges, THREADS)
        finally:
            os.close(fd)
        with self._opened() as folder:
            still = places if folder.index.version() == version else folder.index.find(names)
            # Renewed with the next change of the index, heads last.
            self._were_read = dict.fromkeys([*self._were_read, *reversed(names)][-4 * BATCH_KEYS :])
        sizes: list[int | None] = []
        for place, now, result in zip(places, still, results, strict=True):
            if place is None or place != now:
                sizes.append(None)
            else:  # One that cannot be read has size 0 too, so that it is deleted and written anew.
                sizes.append(0 if place[0] == size and result != (0, place[1]) else place[0])
        return sizes

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        size, tickets = object_bytes(spans), self._handle.tickets
        ticket, fd = b"", None
        try:
            with self._changing() as (folder, index):
                ticket, fd = f"{folder.owner} {next(_serials)}".encode(), os.dup(folder.pages)
                tickets.add(ticket)
                index.reclaim(lambda ticket: _is_live(ticket, folder, tickets))
                allowed = min(len(keys), index.affordable(self._budget_bytes, time.time()) // rounded(size))
                self._over_budget += len(keys) - allowed
                places = index.reserve(ticket, allowed, size, lambda *range: _grow(folder, *range))
            taken = len(places)
            results = _native.write_objects(fd, keys[:taken], spans[:taken], places, _WRITE_THREADS)
            objects = [
                (None if error else index_key(key), checksum, place)
                for key, (error, checksum), place in zip(keys, results, places, strict=False)
            ]
            with self._changing() as (_, index):
                index.publish(ticket, size, reversed(objects))
        finally:
            tickets.discard(ticket)
            if fd is not None:
                os.close(fd)
        if failure := next((error for error, _ in results if error and error not in _NO_ROOM), 0):
            raise OSError(failure, os.strerror(failure), str(self._path))
        return [not error for error, _ in results] + [False] * (len(keys) - taken)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        with self._changing() as (_, index):
            return index.renew(map(index_key, keys))

    def delete(self, keys: Sequence[str]) -> None:
        with self._changing() as (_, index):
            index.delete(map(index_key, keys))

    def clear(self, prefix: str) -> None:
        while True:
            with self._changing() as (_, index):
                index.delete(names := index.with_prefix(prefix, BATCH_KEYS))
            if len(names) < BATCH_KEYS:
                return
            time.sleep(0.001)  # Lets others take the lock.

    def takes_any_spans(self) -> bool:
        return True

    def stats(self) -> dict[str, int]:
        stats = {"over_budget_pages": self._over_budget}
        if folder := self._handle.folder:
            stats |= {
                "capacity_bytes": folder.index.capacity_bytes,
                "used_bytes": folder.index.totals.used_bytes,
            }
        return stats

    def audit(self) -> dict[str, int]:
        """Check the index, and return the bytes that are in objects, free and reserved. For tests."""
        with self._opened() as folder:
            return folder.index.audit()

    def close(self) -> None:
        if self._were_read:
            with suppress(OSError, ClosedError, InputError, lmdb.Error), self._changing():
                pass
        with suppress(TimeoutError), self._locked() as handle:
            if not self._closed:
                self._closed = True
                handle.users -= 1
                if not handle.users and handle.folder:
                    handle.folder.close(self._timeout_s)
                    handle.folder = None

    @contextmanager
    def _locked(self) -> Iterator[_Handle]:
        if not self._handle.lock.acquire(timeout=2 * self._timeout_s):
            raise TimeoutError(f"the index in {self._path} has been busy for {2 * self._timeout_s:g} s")
        try:
            yield self._handle
        finally:
            self._handle.lock.release()

    @contextmanager
    def _opened(self) -> Iterator[Folder]:
        """The folder, opened anew after a fork, damage, or its deletion."""
        with self._locked() as handle:
            if self._closed:
                raise ClosedError("this store is closed; open a new one")
            if handle.folder and handle.folder.is_deleted():
                handle.abandon()
            handle.folder = folder = handle.folder or Folder(self._path, self._size_bytes, self._timeout_s)
            try:
                yield folder
            except _DAMAGE:
                folder.mark_damaged()
                handle.abandon()
                raise

    @contextmanager
    def _changing(self) -> Iterator[tuple[Folder, DiskIndex]]:
        with self._opened() as folder, folder.locked(self._timeout_s), folder.index.changing():
            folder.index.renew(self._were_read)
            self._were_read = {}
            yield folder, folder.index


def _parse_path(url: str) -> Path:
    text = unquote(url.partition("://")[2].partition("?")[0])
    if not text.startswith(("/", "~", ".")) or "\0" in text:
        raise InputError(
            f"store {url!r} names no folder; write disk:///absolute/path, disk://~/path or disk://./path"
        )
    try:
        return Path(text).expanduser().resolve()
    except (RuntimeError, OSError) as error:
        raise InputError(f"store {url!r} names no folder: {error}") from None


def _errno(error: Exception) -> int | None:
    return error.errno if isinstance(error, OSError) else None


def _is_live(ticket: bytes, folder: Folder, own_tickets: set[bytes]) -> bool:
    owner = ticket.decode().partition(" ")[0]
    return ticket in own_tickets or (owner != folder.owner and folder.is_alive(owner))


def _grow(folder: Folder, offset: int, length: int) -> bool:
    """Allocate more of the page file, unless the disk is nearly full: then the store evicts instead."""
    disk = psutil.disk_usage(str(folder.path))
    if disk.free - length < min(1 << 30, disk.total // 20):
        return False
    try:
        if hasattr(os, "posix_fallocate"):
            os.posix_fallocate(folder.pages, offset, length)
    except OSError as error:
        if error.errno in _NO_ROOM:
            return False
        raise
    return True
