"""One of the disks, and the jobs that it is given.

A call to a hung disk cannot be cancelled, only left behind. So a disk is called from threads of its own and
sees only their buffers, and a job that was abandoned copies nothing to or from the caller's spans.
"""

import fcntl
import hashlib
import logging
import math
import os
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from urllib.parse import unquote
from weakref import WeakSet

from hicache.tiers.stores.disk.store import DiskStore
from hicache.tiers.stores.disks.threads import Threads

ID_FILE = "member"
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 32.0

_log = logging.getLogger("hicache")


class Disk:
    """It is *up* from when it has answered until a job fails or hangs. Each change logs one line."""

    def __init__(self, path: str, query: str, as_it_is: bool) -> None:
        self.name = unquote(path)
        self.store: DiskStore | None = None
        self.seed: int | None = None
        self.capacity_bytes = 1
        self.is_up = False
        self._url = f"disk://{path}?{query}"
        self._as_it_is = as_it_is
        self._was_down = self._closed = False
        self._pause_s = _FIRST_PAUSE_S
        self._retry_at = self._up_since = -math.inf
        self.start_in_this_process()
        _disks.add(self)

    def start_in_this_process(self) -> None:
        self.threads = Threads()
        self.unwatched: set[Job] = set()
        """Jobs that nobody waits for. The disk is not tried again while one of them runs."""
        self._opening = threading.Lock()
        self._lock = threading.Lock()

    def opened(self) -> DiskStore:
        with self._opening:
            if not self.store:
                self.store = DiskStore(self._url, as_it_is=self._as_it_is)
                if self._closed:
                    self.store.close()
            return self.store

    def examine(self) -> None:
        """Raise unless the disk answers. The id is kept in the folder, so it is the same under any path."""
        store = self.opened()
        store.contains(["hicache:probe"])
        with os.fdopen(os.open(store._path / ID_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            try:
                if not (text := file.read(256)):
                    file.write(text := f"{secrets.token_hex(16)}\n".encode())
                    os.fsync(file.fileno())
            finally:
                fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.
        self.capacity_bytes = store.stats()["capacity_bytes"]
        self.seed = int.from_bytes(hashlib.sha256(text).digest()[:8])

    def come_up(self) -> None:
        with self._lock:
            if self._was_down:
                _log.warning("the disk %s is up again", self.name)
            self.is_up, self._up_since = True, time.monotonic()

    def go_down(self, error: BaseException) -> None:
        with self._lock:
            if self._was_down and not self.is_up:
                return
            # A failing disk may answer lookups from memory, and so come up only to fail again.
            relapsed = time.monotonic() - self._up_since < _LONGEST_PAUSE_S and self._was_down
            self._pause_s = min(2 * self._pause_s, _LONGEST_PAUSE_S) if relapsed else _FIRST_PAUSE_S
            self.is_up, self._was_down, self._retry_at = False, True, time.monotonic() + self._pause_s
            _log.warning("the disk %s is down, and its share goes to the others: %r", self.name, error)

    def retry(self, join: Callable[["Job"], None]) -> None:
        with self._lock:
            if time.monotonic() >= self._retry_at and self.has_settled(0):
                self._retry_at = time.monotonic() + self._pause_s
                job = Job(self, join, math.inf)
                job.start()
                self.unwatched.add(job)

    def has_settled(self, timeout_s: float) -> bool:
        self.unwatched -= {job for job in self.unwatched.copy() if job.has_ended(timeout_s)}
        return not self.unwatched

    def close(self) -> None:
        self._closed = True
        if self.store:
            self.store.close()


class Job:
    """Work for one disk, which hangs if it goes for `limit_s` without ending or moving a slice."""

    def __init__(self, disk: Disk, work: Callable[["Job"], Any], limit_s: float) -> None:
        self.disk = disk
        self.result: Any = None
        self.error: BaseException | None = None
        self._work, self._limit_s = work, limit_s
        self._progress_at = time.monotonic()
        self._is_started = self._is_abandoned = False
        self._ended = threading.Event()
        self._copying = threading.Lock()

    def start(self) -> None:
        self.disk.threads.run(self._run, self._ended.set)
        self._is_started = True

    def has_ended(self, timeout_s: float) -> bool:
        return self._ended.wait(timeout_s)

    def wait(self) -> None:
        while not self.has_ended(max(0, self._progress_at + self._limit_s - time.monotonic())):
            if time.monotonic() >= self._progress_at + self._limit_s:
                self.abandon()
                self.error = TimeoutError(f"it has not answered in {self._limit_s:.0f} s")
                return

    def abandon(self) -> None:
        """From its return, the job touches the caller's spans no more."""
        with self._copying:
            self._is_abandoned = True
        if self._is_started and not self._ended.is_set():
            self.disk.unwatched.add(self)

    @contextmanager
    def using_spans(self) -> Iterator[None]:
        with self._copying:
            if self._is_abandoned:
                raise TimeoutError("the call has ended without this disk")
            yield
        self._progress_at = time.monotonic()

    def _run(self) -> None:
        try:
            self.result = self._work(self)
        except BaseException as error:
            self.error = error


_disks: WeakSet[Disk] = WeakSet()


def _after_fork() -> None:
    """The child has none of the parent's threads, and so none of its jobs."""
    for disk in _disks:
        disk.start_in_this_process()


os.register_at_fork(after_in_child=_after_fork)
