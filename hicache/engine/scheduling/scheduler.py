"""Decides what each step computes: admission, chunks, and preemption.

A job is waiting (no lease), running (a lease, which may still be loading) or preempted (a suspended lease, or
none if it could not fork or its tokens changed). Preempted jobs return before any waiting one starts, and the
youngest running job is the one to be preempted, so the oldest always makes progress. `shares` changes that
order where one client would keep the others out. Background jobs run one at a time, while no other job waits.
A running job also holds its adapter, and is loading until that has arrived too.
"""

from collections.abc import Callable, Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from hicache import CacheFullError, HiCache, Lease, LoadError, Step
from hicache.engine.model.images.image import outside_images, overlapping
from hicache.engine.scheduling.job import Job
from hicache.engine.scheduling.room import Room
from hicache.engine.scheduling.shares import Shares, first_to_yield, yields_to
from hicache.engine.scheduling.waiting import WaitingLine

if TYPE_CHECKING:
    from hicache.engine.adapters.pager import Pager

# Room set aside at admission for each reply. Longer replies may cause a preemption.
_REPLY_TOKENS = 64
# Every token of a scored prompt has a row of logits, as wide as the vocabulary.
_SCORED_TOKENS = 256
# The most that a background job adds to a step that others wait for.
_BACKGROUND_TOKENS = 256
# What a generated token costs its client, in prompt tokens.
_REPLY_WEIGHT = 2
# Waiting jobs are matched anew after a chunk that adds much to the cache, and else every few steps.
_REMATCH_TOKENS = 64
_REMATCH_STEPS = 32


Source: TypeAlias = Literal["jump", "ngram", "model"]


class Chunk:
    """The tokens from `start` to `end` of a job, and then a draft of `guesses` more."""

    __slots__ = ("end", "guesses", "job", "kept", "lease", "rows", "source", "start", "tokens")

    def __init__(self, job: Job, lease: Lease, end: int) -> None:
        self.job, self.lease = job, lease
        self.start, self.end = job.computed, end
        self.tokens = job.tokens[self.start : end]
        self.rows = 1
        """How many of its last tokens need logits."""
        self.kept = len(self.tokens)
        """How many of its tokens are to be committed."""
        self.guesses = 0
        self.source: Source | None = None

    @property
    def has_images(self) -> bool:
        images = self.job.request.images
        return bool(images and any(overlapping(images, self.start, self.end)))

    def lengthen(self, draft: list[int], source: Source) -> None:
        self.tokens += draft
        self.rows += len(draft)
        self.guesses, self.source = len(draft), source


class Scheduler:
    def __init__(self, cache: HiCache, *, reuse: bool, fair: bool, max_batch: int, step_tokens: int) -> None:
        self._cache = cache
        self._reuse, self._fair = reuse, fair
        self._shares = Shares()
        self._recurrent = bool(cache.spec.state_bytes)
        self._step_tokens = min(step_tokens, cache.max_step_tokens)
        self._max_batch = min(max_batch, cache.max_running, self._step_tokens)
        self._room = Room(cache, self._step_tokens)
        self.adapters: Pager | None = None
        """Made for the first job that has an adapter."""
        self.waiting = WaitingLine(fair=fair)
        self.running: dict[Job, Lease] = {}
        self.preempted: dict[Job, None] = {}
        self.background: dict[Job, None] = {}
        """All that are open. Only the first may be running, and none counts as waiting or preempted."""
        self.preemptions = 0
        self._loading: dict[Job, Lease] = {}  # Those of `running` that were not ready when last seen.
        self._matches: dict[Job, int] = {}
        self._match_age = 0

    @property
    def awaits_the_cache(self) -> bool:
        """Whether a transfer that has ended could let a job start."""
        return bool(self.waiting or self.preempted or self._loading)

    def add(self, job: Job) -> None:
        if job.request.adapter and not self.adapters:
            from hicache.engine.adapters.pager import Pager

            self.adapters = Pager(self._cache, job.request.adapter._targets)
        _reserve(job)
        if self._may_hit(job):
            self._cache.prefetch(job.prompt, **job.request._pages)
        if job.request.background:
            self.background[job] = None
            self.waiting.join(job)
        else:
            self.waiting.add(job)

    def remove(self, job: Job) -> None:
        self.waiting.forget(job)
        self.background.pop(job, None)
        self._shares.forget(job)
        self.running.pop(job, None)
        self.preempted.pop(job, None)
        self._loading.pop(job, None)
        self._matches.pop(job, None)
        if job.lease is not None:
            job.lease.close()
        if self.adapters:
            self.adapters.release(job)

    def branch(self, stem: Job, branches: Sequence[Job]) -> None:
        """Hand a computed prompt over. A branch with no room to fork will find the prompt in the cache."""
        lease = self.running.pop(stem)
        stem.lease, full = None, False
        for job in branches:
            _reserve(job)
            self.waiting.join(job)
            try:
                if job is branches[0]:
                    job.lease = lease
                elif not full and len(self.running) < self._max_batch:
                    job.lease = lease.fork()
            except CacheFullError:
                full = True
            if job.lease is None:
                self.preempted[job] = None
            else:
                self.running[job], job.computed = job.lease, stem.computed
                if self.adapters:
                    self.adapters.hold(job)

    def schedule(
        self, pad_to: Callable[[list[int]], int], propose: Callable[[list[Chunk], int], None] | None
    ) -> tuple[Step, list[Chunk]] | None:
        """Reserve the next step, if any job is ready. Raises `CacheFullError` if a lone job cannot go on."""
        if self.adapters:
            self.adapters.begin_schedule()
        self._settle()
        if self._fair and self._shares.count_step():
            self._review_shares()
        if self.background:
            self._run_in_background(next(iter(self.background)))
        self._admit()
        if self.adapters:
            self._page_adapters(self.adapters)
        budget = self._step_tokens
        while chunks := self._cut(budget):
            if propose:
                propose(chunks, budget - sum([len(chunk.tokens) for chunk in chunks]))
            counts = [len(chunk.tokens) for chunk in chunks]
            tentative = [chunk.lease for chunk in chunks if chunk.guesses] if propose else []
            if (padded := pad_to(counts)) and any(c.has_images or c.job.request.adapter for c in chunks):
                padded = 0
            try:
                leases = [chunk.lease for chunk in chunks]
                step = self._cache.prepare(leases, counts, pad_to=padded, tentative=tentative)
            except LoadError as error:
                self._start_over(error.leases)
            except CacheFullError:
                if self.adapters and self.adapters.give_way():
                    continue
                if tentative:
                    propose = None
                elif max(counts) > 1 and sum(counts) <= budget:  # Only an image goes past the budget.
                    budget = (sum(counts) + counts.count(1)) // 2
                elif len(self.running) > 1:
                    self._preempt(
                        first_to_yield(self.running) if self._fair else next(reversed(self.running))
                    )
                else:
                    raise
            else:
                self._match_age += 1
                if self._match_age >= _REMATCH_STEPS or max(counts) >= _REMATCH_TOKENS:
                    self._matches, self._match_age = {}, 0
                return step, chunks
        return None

    def look_ahead(self, chunks: list[Chunk]) -> None:
        """While these chunks are computed, start the next step's jobs, and so their loads.

        It neither polls nor preempts, so no block that the open step uses can change hands.
        """
        under_way = sum([chunk.end - chunk.start - (chunk.end == len(chunk.job.tokens)) for chunk in chunks])
        with self._cache.merging_loads():
            self._start_jobs(under_way)

    def commit(self, step: Step, chunks: list[Chunk]) -> None:
        """Commit what stands of each chunk, and bring each lease back in line with its job."""
        try:
            step.commit([c.tokens if c.kept == len(c.tokens) else c.tokens[: c.kept] for c in chunks])
        except LoadError as error:
            self._start_over(error.leases)
        for chunk in chunks:
            if (job := chunk.job) not in self.running:  # It lost a load, or was aborted during the step.
                continue
            if job.stale:
                self._suspend(job)
                chunk.lease.close()
                job.lease, job.stale = None, False
            elif not self._recurrent or chunk.kept == len(chunk.tokens):
                job.computed += chunk.kept
            elif not chunk.guesses:
                self._suspend(job)  # Its state has run ahead. After a draft, the cache has restored it.

    def charge(self, job: Job, reply_tokens: int) -> None:
        self.waiting.charge(job, _REPLY_WEIGHT * reply_tokens)

    def _preempt(self, job: Job) -> None:
        self._suspend(job)
        self.preemptions += 1

    def _suspend(self, job: Job) -> None:
        """Give up a job's device memory. Its pages stay cached, and move to the host as room is needed."""
        self.running.pop(job).suspend()
        if self.adapters:
            self.adapters.release(job)
        self._loading.pop(job, None)
        if not job.request.background:
            self.preempted[job] = None

    def _run_in_background(self, job: Job) -> None:
        """Start it, or have it give way. So it is the youngest that runs, and the last to get tokens."""
        if self.waiting or self.preempted:
            if job in self.running:
                self._suspend(job)
        elif job not in self.running and self._has_room_for(job):
            self._run(job, self._resume(job) if job.hit or job.lease else self._start(job))

    def _has_room_for(self, job: Job) -> bool:
        wanted = self._room_to_start(job) + sum(map(self._room.to_grow, self.running))
        return not self.running or (len(self.running) < self._max_batch and wanted <= self._cache.free_tokens)

    def _room_to_start(self, job: Job) -> float:
        room = self._room.to_start(job, self._may_hit(job))
        return room + self.adapters.room_to_start(job, len(self.running)) if self.adapters else room

    def _page_adapters(self, adapters: "Pager") -> None:
        """Move on the running jobs' adapters, and then the next jobs'."""
        adapters.advance()
        self._settle()
        adapters.load_ahead(
            chain(self.preempted, self.waiting),
            len(self.running),
            lambda: self._cache.free_tokens - sum(map(self._room.to_grow, self.running)),
        )
        if not self.running or len(self.running) > len(self._loading):
            return
        # A job and its adapter are two leases, so jobs that are all loading can hold each other's room.
        oldest, *others = self.running
        if not (self.running[oldest].blocked or adapters.lacks_room(oldest)):
            adapters.wait()
        elif not adapters.give_way():
            if not others:
                raise CacheFullError("the device tier has no room for this request; raise device_size")
            for job in others:
                self._preempt(job)

    def _start_over(self, failed: Sequence[Lease]) -> None:
        """These leases lost pages that they had hit, so their jobs come back as preempted ones do."""
        for job in [job for job, lease in self.running.items() if lease in failed]:
            self._suspend(job)
            if job.hit and job.given == len(job.prompt):
                job.charged, job.hit = len(job.prompt) - job.hit.tokens, None

    def _may_hit(self, job: Job) -> bool:
        return self._reuse and not job.targets

    def _cached(self, job: Job) -> int:
        if job not in self._matches:
            self._matches[job] = (
                self._cache.peek(job.prompt, **job.request._pages) if self._may_hit(job) else 0
            )
        return self._matches[job]

    def _settle(self) -> None:
        """Take note of the leases that have become ready."""
        for job, lease in list(self._loading.items()):
            lease.resume()  # It may have become ready and then lost a load, all since it was last seen.
            if lease.ready and (not self.adapters or self.adapters.is_ready(job)):
                del self._loading[job]
                job.computed = lease.length
                if job.hit is None:
                    job.hit = lease.hit
                    self.waiting.charge(job, len(job.prompt) - lease.hit.tokens - job.charged)

    def _ready(self) -> list[Job]:
        return [job for job in self.running if job not in self._loading]

    def _review_shares(self) -> None:
        # Jobs that started while others were loading can overfill the batch, which leaves out the youngest.
        for job in self._ready()[self._max_batch :]:
            if job in self.running and (other := yields_to(job, self._ready())):
                self._preempt(other)
        self._shares.review(self.running, [*self.preempted, *self.waiting])

    def _make_room(self, job: Job) -> bool:
        """Preempt another client's job for an overdue one, and return whether there was one."""
        other = yields_to(job, self._ready())
        if other:
            self._preempt(other)
        return other is not None

    def _admit(self) -> None:
        if self.waiting or self.preempted:
            with self._cache.merging_loads():
                while (lacking := self._start_jobs()) and self._make_room(lacking):
                    pass

    def _start_jobs(self, under_way: int = 0) -> Job | None:
        """Start jobs as late as possible: when this step has tokens to spare and their prompts have room.

        Tokens that are `under_way` will be done by then. Returns the first overdue job, if it lacks room.
        """
        running, loading, overdue = self.running, self._loading, self._shares.overdue
        if not (self.waiting or self.preempted) or len(running) - len(loading) >= self._max_batch:
            return next(iter(overdue), None)
        owed = sum([len(job.tokens) - job.computed for job in running]) - under_way
        budget = self._step_tokens - owed + sum(len(job.tokens) - job.computed for job in loading)
        promised = sum([self._room.to_grow(job) for job in running])
        while (self.preempted or self.waiting) and budget > 0:
            if len(loading) >= self._max_batch:
                return None
            if len(running) - len(loading) >= self._max_batch:
                return next(iter(overdue), None)
            if overdue:
                job = next(iter(overdue))
            elif self.preempted:
                job = min(self.preempted, key=lambda j: j.id)
            else:
                job = self.waiting.first(self._cached)
            if running and promised + self._room_to_start(job) > self._cache.free_tokens:
                return next(iter(overdue), None)
            self._shares.forget(job)
            self._run(job, self._resume(job) if job in self.preempted else self._start(job))
            promised += self._room.to_grow(job)
            if job not in loading:
                budget -= len(job.tokens) - job.computed
        return None

    def _run(self, job: Job, lease: Lease) -> None:
        job.lease = self.running[job] = self._loading[job] = lease
        job.computed = lease.length
        if self.adapters:
            self.adapters.hold(job)
        if lease.ready:
            self._settle()

    def _start(self, job: Job) -> Lease:
        reuse = self._may_hit(job)
        lease = self._lease(job, job.prompt, max_hit=None if reuse else 0, follow=reuse)
        if not job.request.background:
            self.waiting.take(job)
        job.charged = max(1, len(job.prompt) - self._cached(job))
        self.waiting.charge(job, job.charged)
        return lease

    def _resume(self, job: Job) -> Lease:
        self.preempted.pop(job, None)
        if job.lease is None:
            return self._lease(job, job.tokens, max_hit=len(job.prompt) if job.targets else None)
        job.lease.resume()
        return job.lease

    def _lease(self, job: Job, tokens: Any, **options: Any) -> Lease:
        request = job.request
        return self._cache.lease(
            tokens, session=request.session, priority=request.priority, **request._pages, **options
        )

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
                chunks.append(Chunk(job, lease, job.computed + 1))
            else:
                prompts.append((job, lease))
        del chunks[self._max_batch :]
        budget -= len(chunks)
        scored = _SCORED_TOKENS
        decodes = len(chunks)
        for job, lease in prompts[: self._max_batch - decodes]:
            start = job.computed
            end = min(len(job.tokens), start + budget, lease.next_boundary or len(job.tokens))
            if chunks and job.request.background:
                end = min(end, start + _BACKGROUND_TOKENS)
            if job.targets:
                end = min(end, start + scored)
                scored -= end - start
            if job.request.images and end > start:
                # An image that attends both ways cannot be cut, so the first prompt takes one at any budget.
                end = outside_images(job.request.images, start, end, may_grow=len(chunks) == decodes)
                del chunks[self._cache.max_step_tokens - (end - start) :]
            if end > start:
                chunks.append(Chunk(job, lease, end))
                if job.targets:
                    chunks[-1].rows = max(1, end - max(start, job.scored_from))
                budget -= end - start
        return chunks


def _reserve(job: Job) -> None:
    job.reserve = min(_REPLY_TOKENS, job.max_length - len(job.tokens))
