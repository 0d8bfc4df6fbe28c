"""Decides what each step computes: admission, chunks, and preemption.

A job is waiting (no lease), running (a lease, which may still be loading) or preempted (a suspended lease).
Preempted jobs return before any waiting one starts, and the youngest running job is the one to be preempted,
so the oldest always makes progress.
"""

from collections.abc import Callable
from dataclasses import dataclass

from hicache import CacheFullError, HiCache, Lease, Step
from hicache.engine.job import Job
from hicache.engine.waiting import WaitingLine

# Room set aside at admission for each reply. Longer replies may cause a preemption.
_REPLY_TOKENS = 64
# Every token of a scored prompt has a row of logits, as wide as the vocabulary.
_SCORED_TOKENS = 256
# What a generated token costs its client, in prompt tokens.
_REPLY_WEIGHT = 2
# Waiting jobs are matched anew after a chunk that adds much to the cache, and else every few steps.
_REMATCH_TOKENS = 64
_REMATCH_STEPS = 32


@dataclass(slots=True)
class Chunk:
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
        self._loading: dict[Job, Lease] = {}  # Those of `running` that were not ready when last seen.
        self._matches: dict[Job, int] = {}
        self._match_age = 0

    def add(self, job: Job) -> None:
        job.reserve = min(_REPLY_TOKENS, job.max_length - len(job.tokens))
        if self._may_hit(job):
            self._cache.prefetch(job.prompt, salt=job.request.salt)
        self.waiting.add(job)

    def remove(self, job: Job) -> None:
        self.waiting.forget(job)
        self.running.pop(job, None)
        self.preempted.pop(job, None)
        self._loading.pop(job, None)
        self._matches.pop(job, None)
        if job.lease is not None:
            job.lease.close()

    def preempt(self, job: Job) -> None:
        """Give up a job's device memory. Its pages stay cached, and move to the host as room is needed."""
        lease = self.running.pop(job)
        self._loading.pop(job, None)
        lease.suspend()
        self.preempted[job] = lease
        self.preemptions += 1

    def schedule(self, pad_to: Callable[[list[int]], int]) -> tuple[Step, list[Chunk]] | None:
        """Reserve the next step, if any job is ready. Raises `CacheFullError` if a lone job cannot go on."""
        self._settle()
        self._admit()
        budget = self._step_tokens
        while chunks := self._cut(budget):
            counts = [chunk.end - chunk.start for chunk in chunks]
            try:
                leases = [chunk.lease for chunk in chunks]
                step = self._cache.prepare(leases, counts, pad_to=pad_to(counts))
            except CacheFullError:
                if max(counts) > 1:
                    budget = (sum(counts) + counts.count(1)) // 2
                elif len(self.running) > 1:
                    self.preempt(next(reversed(self.running)))
                else:
                    raise
            else:
                self._match_age += 1
                if self._match_age >= _REMATCH_STEPS or max(counts) >= _REMATCH_TOKENS:
                    self._matches, self._match_age = {}, 0
                self.waiting.charge([c.job for c in chunks if c.end == len(c.job.tokens)], _REPLY_WEIGHT)
                return step, chunks
        return None

    def _may_hit(self, job: Job) -> bool:
        return self._reuse and not job.scoring

    def _cached(self, job: Job) -> int:
        if job not in self._matches:
            self._matches[job] = (
                self._cache.peek(job.prompt, salt=job.request.salt) if self._may_hit(job) else 0
            )
        return self._matches[job]

    def _settle(self) -> None:
        """Take note of the leases that have become ready."""
        for job, lease in list(self._loading.items()):
            if lease.ready:
                del self._loading[job]
                job.computed = lease.length
                if job.charged:
                    self.waiting.charge([job], len(job.prompt) - lease.hit.tokens - job.charged)
                    job.charged = 0

    def _admit(self) -> None:
        """Start jobs as late as possible: when this step has tokens to spare and their prompts have room."""
        running, loading = self.running, self._loading
        if not (self.waiting or self.preempted) or len(running) - len(loading) >= self._max_batch:
            return
        owed = sum([len(job.tokens) - job.computed for job in running])
        budget = self._step_tokens - owed + sum(len(job.tokens) - job.computed for job in loading)
        promised = owed + sum([job.reserve for job in running])
        while (self.preempted or self.waiting) and budget > 0:
            if max(len(running) - len(loading), len(loading)) >= self._max_batch:
                return
            job = (
                min(self.preempted, key=lambda j: j.id)
                if self.preempted
                else self.waiting.first(self._cached)
            )
            if running and promised + len(job.tokens) + job.reserve > self._cache.free_tokens:
                return
            if job in self.preempted:
                lease = self.preempted.pop(job)
                lease.resume()
            else:
                reuse, request = self._may_hit(job), job.request
                lease = job.lease = self._cache.lease(
                    job.prompt,
                    salt=request.salt,
                    max_hit=None if reuse else 0,
                    follow=reuse,
                    session=request.session,
                    priority=request.priority,
                )
                self.waiting.take(job)
                job.charged = max(1, len(job.prompt) - self._cached(job))
                self.waiting.charge([job], job.charged)
            running[job] = loading[job] = lease
            job.computed = lease.length
            promised += len(job.tokens) - job.computed + job.reserve
            if lease.ready:
                self._settle()
                budget -= len(job.tokens) - job.computed

    def _cut(self, budget: int) -> list[Chunk]:
        """A token for each job that decodes, and the rest of the budget for prompts, oldest first."""
        chunks: list[Chunk] = []
        prompts = []
        for job, lease in self.running.items():
            if job in self._loading:
                continue
            if job.suspect:
                chunks, prompts = [], [(job, lease)]
                break
            if job.computed + 1 == len(job.tokens):
                chunks.append(Chunk(job, lease, job.computed, job.computed + 1))
            else:
                prompts.append((job, lease))
        del chunks[self._max_batch :]
        budget -= len(chunks)
        scored = _SCORED_TOKENS
        for job, lease in prompts[: self._max_batch - len(chunks)]:
            start = job.computed
            end = min(len(job.tokens), start + budget, lease.next_boundary or len(job.tokens))
            if job.scoring:
                end = min(end, start + scored)
                scored -= end - start
            if end > start:
                chunks.append(Chunk(job, lease, start, end))
                budget -= end - start
        return chunks
