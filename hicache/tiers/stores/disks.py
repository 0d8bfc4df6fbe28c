"""Several disks as one store. Each folder is a whole disk store, and their parts of a call run in parallel.

A new key goes to its *home*: the disk, of those that are up, that wins a draw seeded by the key and by each
folder's id (rendezvous hashing). A hit ends at its first lost page, so a key is also found away from home.
That keeps what was stored before a disk was added, or while one was down.

A call to a hung disk cannot be cancelled, only left behind. So a disk is called from threads of its own and
sees only their buffers, and a job that was abandoned copies nothing to or from the caller's spans.
"""

import fcntl
import hashlib
import logging
import math
import mmap
import os
import secrets
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, cast
from urllib.parse import unquote
from weakref import WeakSet

import numpy as np
from numpy.typing import NDArray

from hicache.errors import ClosedError, InputError
from hicache.tiers import _native
from hicache.tiers.stores.disk.store import DiskStore
from hicache.tiers.stores.envelope import CheckingStore
from hicache.tiers.stores.keys import Keys
from hicache.tiers.stores.protocol import TIMEOUT_S, Spans, object_bytes
from hicache.tiers.stores.url import parse_seconds, read_options

_ID_FILE = "member"
_CALL_BYTES_EACH = 32 << 20  # A call waits for the disk with the most pages, and many pages spread evenly.
_SLICE_BYTES = 4 << 20  # Small enough to be copied while it is still in the CPU's cache.
_READERS = 2  # One copies its slice while the other waits for the disk.
_HUNG_S = 2.0  # Besides the time for which a disk may wait for locks.
_SLOWEST_BYTES_PER_S = 16 << 20
_OPENING_S = 30.0
_CLEARING_S = 120.0
_FIRST_PAUSE_S = 0.5
_LONGEST_PAUSE_S = 32.0
_IDLE_THREAD_S = 30.0

_log = logging.getLogger("hicache")


class DisksStore(CheckingStore):
    """`disks:///PATH,/PATH?size=100GiB&write_budget=1TB&timeout_s=1`. The options are for each disk."""

    _batch_keys = DiskStore._batch_keys
    _read_jobs = 2  # Each keeps every disk busy, and has a staging area as large as a call.
    _skips_stored = True

    def __init__(self, url: str) -> None:
        options = read_options(url, ("size", "write_budget", "timeout_s"))
        self._hung_s = _HUNG_S + 2 * parse_seconds("timeout_s", options.get("timeout_s", str(TIMEOUT_S)))
        paths, _, query = url.partition("://")[2].partition("?")
        for path in paths.split(","):
            if not unquote(path).startswith(("/", "~", ".")):
                raise InputError(
                    f"store {url!r} lists {path!r}, which names no folder; write disks:///mnt/a,/mnt/b, "
                    "and a comma within a path as %2C"
                )
        self._disks = [_Disk(path, query) for path in paths.split(",")]
        self._batch_bytes = _CALL_BYTES_EACH * len(self._disks)
        self._over_budget = 0
        self._closed = False
        try:
            for job in _run([_Job(disk, partial(self._join, disk), _OPENING_S) for disk in self._disks]):
                if isinstance(job.error, InputError):
                    raise job.error
                if job.error:
                    job.disk.go_down(job.error)
        except BaseException:
            self.close()
            raise

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return self._on_any(lambda store: store.contains(keys))

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        keys, disks = Keys.of(keys), self._up()
        sizes, rows = np.full(len(keys), None), np.arange(len(keys))

        def read_from(disks: list[_Disk], places: NDArray[np.intp], rows: NDArray[np.intp]) -> None:
            jobs = []
            for at, disk in enumerate(disks):
                slices = _slices(rows[places == at], spans)
                for turn in range(min(_READERS, len(slices))):
                    jobs.append(self._job(disk, partial(_read, keys, spans, slices[turn::_READERS]), spans))
            for job in self._succeeding(jobs):
                for done, found in job.result:
                    sizes[done] = found

        read_from(disks, _homes(disks, keys), rows)
        if len(missing := rows[np.equal(sizes, cast(Any, None))]):
            disks, places = self._holders(keys[missing])
            read_from(disks, places, missing)
        if len(missing) or len(_slices(rows, spans)) > 1:
            self._renew(keys)
        return list(sizes)

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        return [answer is not False for answer in self._write_absent(keys, spans)]

    def _write_absent(self, keys: Sequence[str], spans: Spans) -> list[bool | None]:
        keys, over_budget = Keys.of(keys), self._summed()["over_budget_pages"]
        answers, rows = np.full(len(keys), False, object), np.arange(len(keys))
        disks, holders = self._holders(keys)
        places = np.where(holders < 0, _homes(disks, keys), holders)
        is_in_pieces = len(_slices(rows, spans)) > 1
        while True:
            parts = {disk: rows[places == at] for at, disk in enumerate(disks)}
            jobs = [
                self._job(disk, partial(_write, keys, spans, part), spans)
                for disk, part in parts.items()
                if len(part)
            ]
            for job in self._succeeding(jobs):
                answers[parts[job.disk][: len(job.result)]] = job.result
            # One gap would spoil the pages after it, so what a disk did not take is offered to the others.
            refused = np.equal(answers, False)
            disks = [disk for disk, part in parts.items() if disk.is_up and not refused[part].any()]
            if not (len(rows := np.flatnonzero(refused)) and disks):
                break
            places, is_in_pieces = _homes(disks, keys[rows]), True
        if len(rows):
            self._up()  # With no disk left, this is a fault and no lack of room.
            self._over_budget += min(len(rows), max(0, self._summed()["over_budget_pages"] - over_budget))
        if is_in_pieces:
            self._renew(keys)
        return list(answers)

    def touch(self, keys: Sequence[str]) -> list[bool]:
        return self._on_any(lambda store: store.touch(keys))

    def delete(self, keys: Sequence[str]) -> None:
        self._ask_all(lambda store: store.delete(keys))

    def clear(self, prefix: str) -> None:
        """A disk that is down is tried too, since its pages would come back with it."""
        self._require_open()

        def clear(job: _Job) -> None:
            job.disk.opened().clear(prefix)

        # A write that was left behind may still land, after the clear.
        hung = [disk for disk in self._disks if not disk.has_settled(TIMEOUT_S)]
        jobs = _run([_Job(disk, clear, _CLEARING_S) for disk in self._disks if disk not in hung])
        failures = [f"{disk.name} (it hangs)" for disk in hung]
        failures += [f"{job.disk.name} ({job.error!r})" for job in jobs if job.error]
        if failures:
            raise OSError(f"cannot clear {', '.join(failures)}; clear again when every disk is back")

    def _stored_bytes(self, size_bytes: int) -> int:
        stores = (disk.store for disk in self._disks if disk.is_up and disk.store)
        return max((store._stored_bytes(size_bytes) for store in stores), default=size_bytes)

    def takes_any_spans(self) -> bool:
        return True

    def stats(self) -> dict[str, int]:
        up = sum(disk.is_up for disk in self._disks)
        # A page that several disks turned away counts once.
        ours = {"over_budget_pages": self._over_budget, "disks": len(self._disks), "disks_up": up}
        return dict(self._summed()) | ours

    def close(self) -> None:
        self._closed = True
        _run([_Job(disk, lambda job: job.disk.close(), self._hung_s) for disk in self._disks])
        for disk in self._disks:
            disk.threads.close()

    def _join(self, disk: "_Disk", _: "_Job") -> None:
        """Bring a disk up, if it answers. This runs in one of its threads."""
        disk.examine()
        for other in self._disks:
            if other is not disk and other.seed == disk.seed:
                disk.seed = None  # Or it would keep the other from coming back.
                raise InputError(
                    f"the disks {' and '.join(sorted([disk.name, other.name]))} are the same folder; list "
                    f"it once, or if one is a copy of the other, delete the file {_ID_FILE!r} in it"
                )
        disk.come_up()

    def _up(self) -> list["_Disk"]:
        """The disks that are up. The others are tried again in the background, where no call waits."""
        self._require_open()
        for disk in self._disks:
            if not disk.is_up:
                disk.retry(partial(self._join, disk))
        if not (disks := [disk for disk in self._disks if disk.is_up]):
            raise OSError(f"every disk is down: {', '.join(disk.name for disk in self._disks)}")
        return disks

    def _require_open(self) -> None:
        if self._closed:
            raise ClosedError("this store is closed; open a new one")

    def _job(self, disk: "_Disk", work: Callable[["_Job"], Any], spans: Spans) -> "_Job":
        return _Job(disk, work, self._hung_s + max(_SLICE_BYTES, object_bytes(spans)) / _SLOWEST_BYTES_PER_S)

    def _succeeding(self, jobs: list["_Job"]) -> list["_Job"]:
        """Run jobs, and return those that succeed. The others' disks are down."""
        _run(jobs)
        self._require_open()
        for job in jobs:
            if job.error:
                job.disk.go_down(job.error)
        return [job for job in jobs if not job.error]

    def _ask_all(self, ask: Callable[[DiskStore], Any]) -> list["_Job"]:
        jobs = [_Job(disk, lambda job: ask(job.disk.opened()), self._hung_s) for disk in self._up()]
        if not (answered := self._succeeding(jobs)):
            raise OSError(f"every disk is down; the last failed with {jobs[-1].error!r}")
        return answered

    def _on_any(self, ask: Callable[[DiskStore], list[bool]]) -> list[bool]:
        return cast(list[bool], _flags(self._ask_all(ask)).any(axis=0).tolist())

    def _holders(self, keys: Keys) -> tuple[list["_Disk"], NDArray[np.intp]]:
        """The disks that answer, and for each key the index of one that has it, or -1."""
        jobs = self._ask_all(lambda store: store.contains(keys))
        held = _flags(jobs)
        return [job.disk for job in jobs], np.where(held.any(axis=0), held.argmax(axis=0), -1)

    def _renew(self, keys: Keys) -> None:
        """A disk keeps a chain's head longest only within one call to it, so pieces are put in order."""
        self.touch(keys[::-1])

    def _summed(self) -> Counter[str]:
        total: Counter[str] = Counter()
        for disk in self._disks:
            if disk.is_up and disk.store:
                total.update(disk.store.stats())
        return total


class _Disk:
    """It is *up* from when it has answered until a job fails or hangs. Each change logs one line."""

    def __init__(self, path: str, query: str) -> None:
        self.name = unquote(path)
        self.store: DiskStore | None = None
        self.seed: int | None = None
        self.capacity_bytes = 1
        self.is_up = False
        self._url = f"disk://{path}?{query}"
        self._was_down = self._closed = False
        self._pause_s = _FIRST_PAUSE_S
        self._retry_at = self._up_since = -math.inf
        self.start_in_this_process()
        _disks.add(self)

    def start_in_this_process(self) -> None:
        self.threads = _Threads()
        self.unwatched: set[_Job] = set()
        """Jobs that nobody waits for. The disk is not tried again while one of them runs."""
        self._opening = threading.Lock()
        self._lock = threading.Lock()

    def opened(self) -> DiskStore:
        with self._opening:
            if not self.store:
                self.store = DiskStore(self._url)
                if self._closed:
                    self.store.close()
            return self.store

    def examine(self) -> None:
        """Raise unless the disk answers. The id is kept in the folder, so it is the same under any path."""
        store = self.opened()
        store.contains(["hicache:probe"])
        with os.fdopen(os.open(store._path / _ID_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+b", 0) as file:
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

    def retry(self, join: Callable[["_Job"], None]) -> None:
        with self._lock:
            if time.monotonic() >= self._retry_at and self.has_settled(0):
                self._retry_at = time.monotonic() + self._pause_s
                job = _Job(self, join, math.inf)
                job.start()
                self.unwatched.add(job)

    def has_settled(self, timeout_s: float) -> bool:
        self.unwatched -= {job for job in self.unwatched.copy() if job.has_ended(timeout_s)}
        return not self.unwatched

    def close(self) -> None:
        self._closed = True
        if self.store:
            self.store.close()


class _Job:
    """Work for one disk, which hangs if it goes for `limit_s` without ending or moving a slice."""

    def __init__(self, disk: _Disk, work: Callable[["_Job"], Any], limit_s: float) -> None:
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


class _Threads:
    """As many as there are jobs at once. They are daemons, since a hung disk may not keep the process."""

    def __init__(self) -> None:
        self._idle: list[SimpleQueue[Any]] = []
        self._closed = False

    def run(self, work: Callable[[], None], announce_end: Callable[[], None]) -> None:
        try:
            inbox = self._idle.pop()
        except IndexError:
            inbox = SimpleQueue()
            threading.Thread(target=self._serve, args=[inbox], name="hicache-disks", daemon=True).start()
        inbox.put((work, announce_end))

    def close(self) -> None:
        self._closed = True
        with suppress(IndexError):
            while True:
                self._idle.pop().put(None)

    def _serve(self, inbox: SimpleQueue[Any]) -> None:
        while True:
            try:
                task = inbox.get(timeout=_IDLE_THREAD_S)
            except Empty:
                with suppress(ValueError):  # It has just been taken, and its job is on the way.
                    self._idle.remove(inbox)
                    return
                continue
            if not task:
                return
            work, announce_end = task
            work()
            self._idle.append(inbox)  # Before the end is known, or the caller's next job would start another.
            announce_end()
            if self._closed:
                self.close()


def _run(jobs: list[_Job]) -> list[_Job]:
    try:
        for job in jobs:
            job.start()
        for job in jobs:
            job.wait()
    except BaseException:
        for job in jobs:
            job.abandon()
        raise
    return jobs


def _flags(jobs: list[_Job]) -> NDArray[np.bool_]:
    return np.array([np.frombuffer(bytes(job.result), bool) for job in jobs])


def _homes(disks: list[_Disk], keys: Keys) -> NDArray[np.intp]:
    """For each key, the index of its disk. Shares follow capacities, so that all disks keep pages as long."""
    # The checksum of a key with no object is a hash of the key, which SplitMix64's mixing makes a draw.
    hashes = _native.checksums(keys, np.zeros((len(keys), 1, 2), np.int64))
    draws = np.array([[disk.seed] for disk in disks], np.uint64) ^ hashes.astype(np.uint64)
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        draws = (draws ^ (draws >> np.uint64(shift))) * np.uint64(factor)
    uniform = ((draws >> np.uint64(12)) + 0.5) / 2.0**52
    homes: NDArray[np.intp] = (np.log(uniform) / [[disk.capacity_bytes] for disk in disks]).argmax(axis=0)
    return homes


def _slices(rows: NDArray[np.intp], spans: Spans) -> list[NDArray[np.intp]]:
    step = max(1, _SLICE_BYTES // object_bytes(spans))
    return [rows[at : at + step] for at in range(0, len(rows), step)]


def _read(
    keys: Keys, spans: Spans, slices: list[NDArray[np.intp]], job: _Job
) -> list[tuple[NDArray[np.intp], list[int | None]]]:
    size_bytes, results = object_bytes(spans), []
    for rows in slices:
        room = _room(len(rows), size_bytes)
        sizes = job.disk.opened().read(keys[rows], room)
        fits = np.flatnonzero(np.array(sizes, float) == size_bytes)  # None becomes NaN.
        with job.using_spans():
            _native.scatter(keys[rows[fits]], spans[rows[fits]], room[fits, 0, 0])
        results.append((rows, sizes))
    return results


def _write(keys: Keys, spans: Spans, part: NDArray[np.intp], job: _Job) -> list[bool | None]:
    """Answers for the first rows of the part. More than the disk holds would push those out again."""
    store, size_bytes = job.disk.opened(), object_bytes(spans)
    answers: list[bool | None] = []
    for rows in _slices(part[: job.disk.capacity_bytes // store._stored_bytes(size_bytes)], spans):
        room = _room(len(rows), size_bytes)
        with job.using_spans():
            _native.gather(keys[rows], spans[rows], room[:, 0, 0].copy())
        answers += store._write_absent(keys[rows], room)
    return answers


def _room(count: int, size_bytes: int) -> Spans:
    """Spans in this thread's buffer. It starts at a page's border, which suits `O_DIRECT`."""
    if len(getattr(_of_thread, "buffer", ())) < count * size_bytes:
        memory = mmap.mmap(-1, max(_SLICE_BYTES, size_bytes), mmap.MAP_PRIVATE)
        _of_thread.buffer = np.frombuffer(memory, np.uint8)
    room = np.full((count, 1, 2), size_bytes)
    room[:, 0, 0] = _of_thread.buffer.ctypes.data + size_bytes * np.arange(count)
    return room


_of_thread = threading.local()
_disks: WeakSet[_Disk] = WeakSet()


def _after_fork() -> None:
    """The child has none of the parent's threads, and so none of its jobs."""
    for disk in _disks:
        disk.start_in_this_process()


os.register_at_fork(after_in_child=_after_fork)
