"""Where the worker's jobs and copies run. The worker itself starts no thread and reads no clock.

A stream runs copies in order, and only events order one stream against another, as in CUDA. A job is a
generator on a lane: it yields an event to wait for it, and None before each call to the store. So an executor
without threads can stop, resume and interleave all of the worker's work.
"""

from collections.abc import Callable, Generator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias

import torch

from hicache.tiers.memory.plans import Plan

Lane: TypeAlias = str
"""A queue of jobs, which begin in the order given. "load" and "backup" are always there."""


class Event(Protocol):
    """A point in a stream, shaped like `torch.cuda.Event`."""

    def query(self) -> bool: ...

    def synchronize(self) -> None:
        """Wait for it. Raise if a copy has failed since the stream's last event."""

    def elapsed_time(self, end_event: Any) -> float:
        """Milliseconds from here to a later event. Both have passed."""


def has_passed(event: Event) -> bool:
    """Whether `synchronize` would return or raise at once. A device that has failed raises even here."""
    try:
        return event.query()
    except RuntimeError:
        return True


Job: TypeAlias = Generator[Event | None, None, None]


class Stream(Protocol):
    """Any call may return before its work is done."""

    def copy(self, plan: Plan) -> None: ...

    def record(self) -> Event:
        """An event that passes once all that was queued here has ended."""

    def wait(self, event: Event) -> None:
        """Hold back all that is queued here from now on, until the event has passed or failed."""


class Executor(Protocol):
    """An exception may stop the worker's caller inside any method here, and must leave no lock held."""

    stage_bytes: int
    """The least that is worth an event of its own, when a load is cut by layers."""
    sums_copies: bool
    """Whether it takes plans that have `sums`."""

    def attach(
        self, host: torch.Tensor, device: Sequence[torch.Tensor], pool: torch.Tensor | None = None
    ) -> bool:
        """Learn all the memory that plans will name. Return whether they may name the pool. Called first."""

    def open(self, lanes: Mapping[Lane, int]) -> None:
        """Make the lanes ready, each for so many jobs at a time. Called second."""

    def stream(self, name: Literal["model", "load", "backup", "read", "write"]) -> Stream:
        """The model's stream is the one that forwards run in. Only jobs use "read" and "write"."""

    def start(self, lane: Lane, job: Job) -> None:
        """Queue a job. If an event that it waits for fails, throw the error into it."""

    def wait_until(self, done: Callable[[], bool], timeout_s: float) -> bool:
        """Let jobs run until `done`, which can only change when a job ends. Return whether it did."""

    def now(self) -> float:
        """Seconds on a monotonic clock."""

    def stats(self) -> dict[str, Any]:
        """At least `copy_path` and `pinned`."""

    def close(self) -> None:
        """Let go of the memory and the threads. No order is open. Safe twice."""
