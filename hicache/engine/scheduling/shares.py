"""Shares the batch and the device tier between clients whose requests have already started.

The waiting line is fair about who starts next, but long replies can leave no room for anyone to start. So a
job that is kept out for a whole round goes before all others, if another client runs at least two jobs more
than its own. That client's youngest job makes room, which is never the oldest job of all.
"""

from collections import Counter
from collections.abc import Iterable, Reversible, Sequence

from hicache.engine.scheduling.job import Job

ROUND_STEPS = 64


class Shares:
    def __init__(self) -> None:
        self.overdue: dict[Job, None] = {}
        """The jobs that go before all others, in order."""
        self._kept_out: set[Job] = set()
        self._steps = 0

    def count_step(self) -> bool:
        """Whether a round has ended."""
        self._steps += 1
        return self._steps % ROUND_STEPS == 0

    def review(self, running: Iterable[Job], outside: list[Job]) -> None:
        """At the end of a round, decide which of the jobs that do not run are overdue."""
        counts = Counter(job.request.client for job in running)
        self.overdue = {}
        most = counts.most_common(1)
        for job in outside:
            if job in self._kept_out and most and counts[job.request.client] + 2 <= most[0][1]:
                self.overdue[job] = None
                counts[job.request.client] += 1
                counts[most[0][0]] -= 1
                most = counts.most_common(1)
        self._kept_out = set(outside)

    def forget(self, job: Job) -> None:
        """It has started or ended."""
        self.overdue.pop(job, None)
        self._kept_out.discard(job)


def first_to_yield(running: Reversible[Job]) -> Job:
    """The youngest job of the client that runs the most."""
    counts = Counter(job.request.client for job in reversed(running))
    return max(reversed(running), key=lambda job: counts[job.request.client])


def yields_to(job: Job, running: Sequence[Job]) -> Job | None:
    """The running job that should make room for this one, if any."""
    if not running:
        return None
    other, clients = first_to_yield(running), [each.request.client for each in running]
    return other if clients.count(job.request.client) + 2 <= clients.count(other.request.client) else None
