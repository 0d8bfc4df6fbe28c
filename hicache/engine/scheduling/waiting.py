"""Which waiting request goes next: the longest cached prefix, within bounds that let nobody starve.

Each client has a virtual token counter (VTC) of the work done for it. Only clients within `LEAD_TOKENS` of
the least served waiting one may go. A client that starts to wait is lifted to that level, so idling earns
nothing. Among those who may go, the oldest request is passed over at most `MOST_PASSES` times in a row.
"""

import heapq
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from hicache.engine.scheduling.job import Job

LEAD_TOKENS = 2048
MOST_PASSES = 32
# The oldest requests that may go are compared, and no more, which bounds the cost of a step.
_CANDIDATES = 128


@dataclass
class _Client:
    served: int = 0
    open: int = 0
    waiting: dict[int, Job] = field(default_factory=dict)


class WaitingLine:
    """With `fair` off, it is first come, first served. A client is forgotten with its last open request."""

    def __init__(self, *, fair: bool) -> None:
        self._fair = fair
        self._clients: dict[str, _Client] = {}
        self._waiting: dict[str, _Client] = {}
        self._jobs: dict[int, Job] = {}
        self._level = 0  # What the client that went last had been served: the level while nobody waits.
        self._oldest: Job | None = None
        self._passed = 0

    def __len__(self) -> int:
        return len(self._jobs)

    def __iter__(self) -> Iterator[Job]:
        return iter(self._jobs.values())

    def add(self, job: Job) -> None:
        client = self._clients.setdefault(job.request.client, _Client())
        if not client.waiting:
            level = min((other.served for other in self._waiting.values()), default=self._level)
            client.served = max(client.served, level)
            self._waiting[job.request.client] = client
        client.open += 1
        client.waiting[job.id] = self._jobs[job.id] = job

    def first(self, cached: Callable[[Job], int]) -> Job:
        """The job whose turn it is. `cached` gives a job's cached tokens."""
        if not self._fair:
            return next(iter(self._jobs.values()))
        limit = min(client.served for client in self._waiting.values()) + LEAD_TOKENS
        lines = [client.waiting for client in self._waiting.values() if client.served <= limit]
        ids = self._jobs if len(lines) == len(self._waiting) else heapq.merge(*lines)
        jobs = [
            self._jobs[id] for id in itertools.islice(ids, 1 if self._passed >= MOST_PASSES else _CANDIDATES)
        ]
        self._oldest = jobs[0]
        return max(jobs, key=cached)

    def take(self, job: Job) -> None:
        """Let a job go: as a rule, the one from `first`."""
        self._passed = self._passed + 1 if self._fair and job is not self._oldest else 0
        self._level = self._clients[job.request.client].served
        self._leave(job)

    def join(self, job: Job) -> None:
        """Count a job that needs no turn: a branch of one that has had it, or one in the background."""
        self._clients.setdefault(job.request.client, _Client()).open += 1

    def charge(self, job: Job, tokens: int) -> None:
        self._clients[job.request.client].served += tokens

    def forget(self, job: Job) -> None:
        """The job has ended, whether it was still waiting or not."""
        if job.id in self._jobs:
            self._leave(job)
        client = self._clients[job.request.client]
        client.open -= 1
        if not client.open:
            del self._clients[job.request.client]

    def _leave(self, job: Job) -> None:
        client = self._clients[job.request.client]
        del client.waiting[job.id], self._jobs[job.id]
        if not client.waiting:
            del self._waiting[job.request.client]
