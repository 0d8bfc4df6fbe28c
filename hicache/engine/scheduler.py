"""Decides what each step computes: admission, chunks, and preemption.

A job is waiting (no lease), running (a lease, which may still be loading) or preempted (a suspended lease).
Preempted jobs return before any waiting one starts, and the youngest running job is the one to be preempted,
so the oldest always makes progress.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from hicache import CacheFullError, HiCache, Lease, Step
from hicache.engine.job import Job
from hicache.engine.waiting import WaitingLine

# Room set aside at admission for each reply. Longer replies may cause a preemption.
_REPLY_TOKENS = 64
# Every token of a scored prompt has a row of logits, as wide as the vocabulary.
_SCORED_TOKENS = 256
# What a generated token costs its client, in prompt tokens.
_REPLY_WEIGHT = 2


class Chunk(NamedTuple):
    """The tokens from `start` to `end` of a job."""

    job: Job
    lease: Lease
    start: int
    end: int


class Scheduler:
    def __init__(self, cache: HiCache, *, reuse: bool, fair: bool, max_batch: int, step_tokens: int) -> None:
        self._cache = cache
        self._reuse = reuse
        self._step_tokens = min(step_tokens, cache.max_step_tokens)
        self._max_batch = min(max_batch, cache.max_running, self._step_tokens)
        self.waiting = WaitingLine(fair=fair)
        self.running: dict[Job, Lease] = {}
        self.preempted: dict[Job, Lease] = {}
        self.preemptions = 0

    def add(self, job: Job) -> None:
        if self._may_hit(job):
            self._cache.prefetch(job.prompt, salt=job.request.salt)
        self.waiting.add(job)

    def remove(self, job: Job) -> None:
        self.waiting.forget(job)
        self.running.pop(job, None)
        self.preempted.pop(job, None)
        if job.lease is not None:
            job.lease.close()

    def preempt(self, job: Job) -> None:
        """Give up a job's device memory. Its pages stay cached, and move to the host as room is needed."""
        lease = self.running.pop(job)
        lease.suspend()
        self.preempted[job] = lease
        self.preemptions += 1

    def schedule(self, pad_to: Callable[[list[int]], int]) -> tuple[Step, list[Chunk]] | None:
        """Reserve the next step, if any job is ready. Raises `CacheFullError` if a lone job cannot go on."""
        self._admit()
        budget = self._step_tokens
        while chunks := self._cut(budget):
            counts = [chunk.end - chunk.start for chunk in chunks]
            try:
                leases = [chunk.lease for chunk in chunks]
                return self._cache.prepare(leases, counts, pad_to=pad_to(counts)), chunks
            except CacheFullError:
                if max(counts) > 1:
                    budget = (sum(counts) + counts.count(1)) // 2
                elif len(self.running) > 1:
                    self.preempt(next(reversed(self.running)))
                else:
                    raise
        return None

    def charge_reply(self, job: Job, tokens: int) -> None:
        self.waiting.charge(job, _REPLY_WEIGHT * tokens)

    def _may_hit(self, job: Job) -> bool:
        return self._reuse and not job.scoring

    def _admit(self) -> None:
        """Start jobs as late as possible: when this step has tokens to spare and their prompts have room."""
        if not self.waiting and not self.preempted:
            return
        ready = {job: lease for job, lease in self.running.items() if lease.ready}
        batch, loading = len(ready), len(self.running) - len(ready)
        if batch >= self._max_batch:
            return
        budget = self._step_tokens - sum(len(job.tokens) - lease.length for job, lease in ready.items())
        promised = sum(_room(job) - lease.length for job, lease in self.running.items())
        cached = functools.cache(
            lambda job: self._cache.peek(job.prompt, salt=job.request.salt) if self._may_hit(job) else 0
        )
        while (self.preempted or self.waiting) and budget > 0 and max(batch, loading) < self._max_batch:
            job = min(self.preempted, key=lambda j: j.id) if self.preempted else self.waiting.first(cached)
            if self.running and promised + _room(job) > self._cache.free_tokens:
                return
            if job in self.preempted:
                lease = self.preempted.pop(job)
                lease.resume()
            else:
                reuse = self._may_hit(job)
                lease = job.lease = self._cache.lease(
                    job.prompt, salt=job.request.salt, max_hit=None if reuse else 0, follow=reuse
                )
                self.waiting.take(job)
                job.charged = max(1, len(job.prompt) - cached(job))
                self.waiting.charge(job, job.charged)
            self.running[job] = lease
            promised += _room(job) - lease.length
            if lease.ready:
                batch, budget = batch + 1, budget - (len(job.tokens) - lease.length)
            else:
                loading += 1

    def _cut(self, budget: int) -> list[Chunk]:
        """A token for each job that decodes, and the rest of the budget for prompts, oldest first."""
        ready = [(job, lease) for job, lease in self.running.items() if lease.ready][: self._max_batch]
        ready = [(job, lease) for job, lease in ready if job.suspect][:1] or ready
        chunks, prompts = [], []
        for job, lease in ready:
            if job.charged:
                self.waiting.charge(job, len(job.prompt) - lease.hit.tokens - job.charged)
                job.charged = 0
            start = lease.length
            if start + 1 == len(job.tokens):
                chunks.append(Chunk(job, lease, start, start + 1))
            else:
                prompts.append((job, lease, start))
        budget -= len(chunks)
        scored = _SCORED_TOKENS
        for job, lease, start in prompts:
            end = min(len(job.tokens), start + budget, lease.next_boundary or len(job.tokens))
            if job.scoring:
                end = min(end, start + scored)
                scored -= end - start
            if end > start:
                chunks.append(Chunk(job, lease, start, end))
                budget -= end - start
        return chunks


def _room(job: Job) -> int:
    return min(job.max_length, len(job.tokens) + _REPLY_TOKENS)
