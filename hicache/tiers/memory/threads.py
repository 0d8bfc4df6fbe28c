"""The executor of a CPU device: a few threads per lane, and copies in native code.

Threads are daemons and start on demand, so an idle lane costs nothing and a frozen store cannot stop an exit.
"""

import logging
import os
import threading
import time
from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

import torch

from hicache.tiers import _native
from hicache.tiers.memory.executor import LANE_WIDTHS, Event, Job, Lane, Stream
from hicache.tiers.memory.plans import Plan

_log = logging.getLogger("hicache")

_INLINE_BYTES = 1 << 20  # Copying this much takes about as long as waking a thread.
_WRITE_DELAY_S = 0.02  # How long a batch of writes gives way to reads. Bounded, so writes never starve.
_COPY_THREADS = max(1, min(4, len(os.sched_getaffinity(0)) // 2))


class ThreadExecutor:
    stage_bytes = 64 << 20  # Each stage takes the GIL again, which can cost 5 ms.

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._queues: dict[Lane, SimpleQueue[Job | None]] = {lane: SimpleQueue() for lane in LANE_WIDTHS}
        self._threads = dict.fromkeys(LANE_WIDTHS, 0)
        self.jobs = dict.fromkeys(LANE_WIDTHS, 0)
        self._streams: dict[str, Stream] = {
            **dict.fromkeys(("model", "read", "write"), _CallersStream()),
            "load": _LaneStream(self, "load"),
            "backup": _LaneStream(self, "backup"),
        }

    def attach(self, host: torch.Tensor, device: Sequence[torch.Tensor]) -> None:
        """Native copies need only addresses."""

    def stream(self, name: str) -> Stream:
        return self._streams[name]

    def start(self, lane: Lane, job: Job) -> None:
        with self._changed:
            if self._threads[lane] < min(self.jobs[lane] + 1, LANE_WIDTHS[lane]):
                threading.Thread(
                    target=self._serve, args=(lane,), name=f"hicache-{lane}", daemon=True
                ).start()
                self._threads[lane] += 1
            self.jobs[lane] += 1
        self._queues[lane].put(job)

    def wait_until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        with self._changed:
            return self._changed.wait_for(done, min(timeout_s, threading.TIMEOUT_MAX))

    def now(self) -> float:
        return time.monotonic()

    def stats(self) -> dict[str, Any]:
        return {"copy_path": "native", "pinned": False}

    def close(self) -> None:
        for lane, count in self._threads.items():
            for _ in range(count):
                self._queues[lane].put(None)

    def _serve(self, lane: Lane) -> None:
        while (job := self._queues[lane].get()) is not None:
            try:
                self._run(lane, job)
            except Exception:
                _log.exception("a job on the %s lane failed", lane)
            with self._changed:
                self.jobs[lane] -= 1
                self._changed.notify_all()

    def _run(self, lane: Lane, job: Job) -> None:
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
            elif lane == "write":
                self.wait_until(lambda: not self.jobs["read"], _WRITE_DELAY_S)


class _Event:
    """Passed from the start, unless it is given a gate."""

    def __init__(self, gate: threading.Event | None = None) -> None:
        self._gate = gate
        self.time_s = time.monotonic()

    def query(self) -> bool:
        return self._gate is None or self._gate.is_set()

    def synchronize(self) -> None:
        if self._gate:
            self._gate.wait()

    def elapsed_time(self, end_event: "_Event") -> float:
        return (end_event.time_s - self.time_s) * 1000


class _CallersStream:
    """Works at once, in the calling thread, whose cache may still hold the bytes."""

    def copy(self, plan: Plan) -> None:
        _native.copy_plan(plan.segments.table, plan.index, _COPY_THREADS)

    def record(self) -> Event:
        return _Event()

    def wait(self, event: Event) -> None:
        event.synchronize()


class _LaneStream:
    """Works in its lane's one thread, but does small things at once while that is idle."""

    def __init__(self, executor: ThreadExecutor, lane: Lane) -> None:
        self._executor = executor
        self._lane = lane

    def copy(self, plan: Plan) -> None:
        if self._executor.jobs[self._lane] or plan.nbytes > _INLINE_BYTES:
            self._queue(lambda: _native.copy_plan(plan.segments.table, plan.index, _COPY_THREADS))
        else:
            _native.copy_plan(plan.segments.table, plan.index, 1)

    def record(self) -> Event:
        if not self._executor.jobs[self._lane]:
            return _Event()
        gate = threading.Event()
        event = _Event(gate)

        def reach() -> None:
            event.time_s = time.monotonic()
            gate.set()

        self._queue(reach)
        return event

    def wait(self, event: Event) -> None:
        if not event.query():
            self._queue(event.synchronize)

    def _queue(self, work: Callable[[], None]) -> None:
        def job() -> Job:
            work()
            yield from ()

        self._executor.start(self._lane, job())
