"""The executor of a CPU device: a few threads per lane, and copies in native code.

Threads are daemons, so a frozen store cannot stop an exit. They start with the worker, since starting one
takes locks, and the calls that follow must be safe to interrupt.
"""

import logging
import math
import os
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import Any

import torch

from hicache.tiers import _native
from hicache.tiers.memory.executor import Event, Job, Lane, Stream
from hicache.tiers.memory.plans import Plan

_log = logging.getLogger("hicache")

_INLINE_BYTES = 1 << 20  # Copying this much takes about as long as waking a thread.
_COPY_THREADS = max(1, min(4, len(os.sched_getaffinity(0)) // 2))


class _Bell:
    """A condition without a shared lock, which Ctrl-C could leave held. Each waiter sleeps on its own."""

    def __init__(self) -> None:
        self._waiters: dict[threading.Lock, None] = {}

    def ring(self) -> None:
        with suppress(KeyError):
            while True:
                self._waiters.popitem()[0].release()

    def wait_until(self, done: Callable[[], bool], timeout_s: float = math.inf) -> bool:
        deadline_s = time.monotonic() + timeout_s
        while not done():
            if (left_s := deadline_s - time.monotonic()) <= 0:
                return False
            waiter = threading.Lock()
            waiter.acquire()
            self._waiters[waiter] = None
            if not done():
                waiter.acquire(timeout=min(left_s, threading.TIMEOUT_MAX))
            self._waiters.pop(waiter, None)
        return True


class ThreadExecutor:
    stage_bytes = 64 << 20  # Each stage takes the GIL again, which can cost 5 ms.
    sums_copies = True

    def __init__(self) -> None:
        self._job_ended = _Bell()
        self._queues: dict[Lane, SimpleQueue[Job | None]] = {}
        self._widths: dict[Lane, int] = {}
        self._streams: dict[str, Stream] = {
            **dict.fromkeys(("model", "read", "write"), _CallersStream()),
            "load": _LaneStream(partial(self.start, "load"), self._job_ended),
            "backup": _LaneStream(partial(self.start, "backup"), self._job_ended),
        }

    def attach(
        self, host: torch.Tensor, device: Sequence[torch.Tensor], pool: torch.Tensor | None = None
    ) -> bool:
        """Native copies need only addresses."""
        return True

    def open(self, lanes: Mapping[Lane, int]) -> None:
        for lane, width in lanes.items():
            self._widths[lane], self._queues[lane] = width, SimpleQueue()
            for _ in range(width):
                threading.Thread(
                    target=self._serve, args=(lane,), name=f"hicache-{lane}", daemon=True
                ).start()

    def stream(self, name: str) -> Stream:
        return self._streams[name]

    def start(self, lane: Lane, job: Job) -> None:
        self._queues[lane].put(job)

    def wait_until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        return self._job_ended.wait_until(done, timeout_s)

    def now(self) -> float:
        return time.monotonic()

    def stats(self) -> dict[str, Any]:
        return {"copy_path": "native", "pinned": False}

    def close(self) -> None:
        for lane, queue in self._queues.items():
            for _ in range(self._widths[lane]):
                queue.put(None)

    def _serve(self, lane: Lane) -> None:
        while (job := self._queues[lane].get()) is not None:
            try:
                _run(job)
            except BaseException:
                _log.exception("a job on the %s lane failed", lane)
            self._job_ended.ring()


def _run(job: Job) -> None:
    error: Exception | None = None
    while True:
        try:
            event = job.throw(error) if error else next(job)
        except StopIteration:
            return
        error = None
        if event is not None:
            try:
                event.synchronize()
            except Exception as raised:
                error = raised


class _Event:
    """Passed from the start, unless it is given the bell that will ring when it has."""

    def __init__(self, bell: _Bell | None = None) -> None:
        self.bell = bell
        self.time_s = time.monotonic()
        self.error: Exception | None = None

    def query(self) -> bool:
        return self.bell is None

    def synchronize(self) -> None:
        _wait_for(self)
        if self.error:
            raise RuntimeError("a copy has failed") from self.error

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event.time_s - self.time_s) * 1000


def _wait_for(event: Event) -> None:
    assert isinstance(event, _Event)
    if bell := event.bell:
        bell.wait_until(event.query)


def _copy(plan: Plan, threads: int) -> None:
    if plan.sums is None:
        _native.copy_plan(plan.segments.table, plan.index, threads)
    else:
        _native.copy_and_sum(plan.segments.table, plan.index, plan.sums, threads)


class _CallersStream:
    """Works at once, in the calling thread, whose cache may still hold the bytes."""

    def copy(self, plan: Plan) -> None:
        _copy(plan, _COPY_THREADS)

    def record(self) -> Event:
        return _Event()

    def wait(self, event: Event) -> None:
        _wait_for(event)


class _LaneStream:
    """Works in its lane's one thread, but does small things at once while that is idle."""

    def __init__(self, start: Callable[[Job], None], job_ended: _Bell) -> None:
        self._start = start
        self._job_ended = job_ended
        self._last_queued: object = None
        self._last_done: object = None
        self._error: Exception | None = None

    def copy(self, plan: Plan) -> None:
        if self._is_idle() and plan.nbytes <= _INLINE_BYTES:
            _copy(plan, 1)
        else:
            self._queue(lambda: _copy(plan, _COPY_THREADS))

    def record(self) -> Event:
        if self._is_idle() and not self._error:
            return _Event()
        event = _Event(self._job_ended)

        def reach() -> None:
            event.time_s = time.monotonic()
            event.error, self._error = self._error, None
            event.bell = None

        self._queue(reach)
        return event

    def wait(self, event: Event) -> None:
        if not event.query():
            self._queue(lambda: _wait_for(event))

    def _is_idle(self) -> bool:
        return self._last_done is self._last_queued

    def _queue(self, work: Callable[[], None]) -> None:
        def job() -> Job:
            try:
                work()
            except Exception as error:
                self._error = error
            self._last_done = work
            yield from ()

        self._last_queued = work
        self._start(job())
