"""The engine's loop: schedule, run, sample, commit.

Only tokens that were computed with finite results are committed. A request that fails ends alone: when a
whole step raises, each of its jobs is tried again by itself.
"""

import itertools
import logging
from collections.abc import Iterable
from typing import Any, Literal, Self

import numpy as np
import torch
from numpy.typing import NDArray

from hicache import CacheFullError, ClosedError, HiCache, InputError, Step
from hicache.engine.job import Job
from hicache.engine.model import Model
from hicache.engine.request import Output, Request
from hicache.engine.runner import Runner
from hicache.engine.sampler import sample, score
from hicache.engine.scheduler import Chunk, Scheduler

_IDLE_WAIT_S = 0.005

logger = logging.getLogger(__name__)


class Engine:
    """Continuous batching of one model on one cache, which the caller owns. One thread uses it at a time."""

    def __init__(
        self,
        model: Model,
        cache: HiCache,
        *,
        reuse: bool = True,
        order: Literal["prefix", "arrival"] = "prefix",
        max_batch: int = 256,
        step_tokens: int = 2048,
    ) -> None:
        if order not in ("prefix", "arrival"):
            raise InputError(f"order is {order!r}; use prefix or arrival")
        for name, value in (("max_batch", max_batch), ("step_tokens", step_tokens)):
            if type(value) is not int or value < 1:
                raise InputError(f"{name} is {value!r}; it must be a whole number, 1 or more")
        if cache.spec != model.spec:
            raise InputError("the cache was made for another model; make one with model.open_cache()")
        self.model = model
        self.cache = cache
        self.max_length = min(model.context_length, cache.max_tokens)
        self.runner = Runner(model.network, cache, max_batch=max_batch, step_tokens=step_tokens)
        self._scheduler = Scheduler(
            cache, reuse=reuse, fair=order == "prefix", max_batch=max_batch, step_tokens=step_tokens
        )
        self._jobs: dict[int, Job] = {}
        self._ids = itertools.count()
        self._counts = dict.fromkeys(("steps", "computed_tokens", "generated_tokens", "failures"), 0)
        self._stuck = False
        self._closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def busy(self) -> bool:
        return bool(self._jobs)

    def check(self, request: Request) -> None:
        """Raise `InputError` if the request can never run. Safe from any thread."""
        self._checked_prompt(request)

    def add(self, request: Request) -> int:
        """Queue a request, start prefetching its prompt, and return its id."""
        if self._closed:
            raise ClosedError("the engine is closed; make a new one")
        prompt = self._checked_prompt(request)
        length = self.max_length if request.max_tokens is None else len(prompt) + request.max_tokens
        stops = frozenset(request.stop_token_ids).union(
            () if request.ignore_eos else self.model.eos_token_ids
        )
        job = Job(next(self._ids), request, prompt, length, stops)
        self._scheduler.add(job)
        self._jobs[job.id] = job
        return job.id

    def abort(self, id: int) -> None:
        """End a request without further output. An id that has ended is ignored."""
        if job := self._jobs.pop(id, None):
            self._scheduler.remove(job)

    def step(self) -> list[Output]:
        """Run one batch, and return the news of each request that has any."""
        self.cache.poll()
        try:
            plan = self._scheduler.schedule(self.runner.pad_to)
            if plan is None:
                self._wait()
                return []
        except CacheFullError as error:
            # Transfers may have held the room. If it is still lacking after they have ended, others do.
            stuck, self._stuck = self._stuck, self.cache.flush(_IDLE_WAIT_S)
            if not (stuck and self._stuck):
                return []
            self._stuck = False
            return [self._fail(next(iter(self._scheduler.running)), error)]
        self._stuck = False
        step, chunks = plan
        tokens = [chunk.job.tokens[chunk.start : chunk.end] for chunk in chunks]
        try:
            outputs = self._compute(step, chunks, tokens)
        except torch.AcceleratorError:
            raise  # The device is lost to this process, whichever request runs next.
        except Exception as error:
            step.commit([[] for _ in chunks])
            return self._isolate([chunk.job for chunk in chunks], error)
        step.commit(
            [[] if output and output.error else new for output, new in zip(outputs, tokens, strict=True)]
        )
        for chunk in chunks:
            chunk.job.computed = chunk.end
        self._counts["steps"] += 1
        self._counts["computed_tokens"] += sum(map(len, tokens))
        return [self._deliver(output) for output in outputs if output]

    def generate(self, requests: Iterable[Request]) -> list[Output]:
        """Run the requests to their end, and return one whole output each."""
        if self.busy:
            raise InputError("generate needs an idle engine; use add and step beside other requests")
        results: dict[int, Output] = {}
        try:
            for request in requests:
                id = self.add(request)
                results[id] = Output(id, None)
            while self.busy:
                for news in self.step():
                    whole = results[news.id]
                    whole.tokens += news.tokens
                    whole.logprobs += news.logprobs
                    whole.prompt_logprobs += news.prompt_logprobs
                    whole.hit, whole.finish_reason, whole.error = news.hit, news.finish_reason, news.error
        finally:
            for id in results:
                self.abort(id)
        return list(results.values())

    def stats(self) -> dict[str, Any]:
        scheduler = self._scheduler
        return {
            "waiting": len(scheduler.waiting) + len(scheduler.preempted),
            "running": len(scheduler.running),
            "preemptions": scheduler.preemptions,
            **self._counts,
            **self.runner.paths,
        }

    def close(self) -> None:
        """Abort every open request. The cache stays open."""
        self._closed = True
        for id in list(self._jobs):
            self.abort(id)

    def _checked_prompt(self, request: Request) -> NDArray[np.int32]:
        prompt = _token_ids("prompt", request.prompt, self.model.vocab_size)
        _token_ids("stop_token_ids", request.stop_token_ids, self.model.vocab_size)
        if not len(prompt):
            raise InputError("prompt is empty; give at least one token")
        reply = 1 if request.max_tokens is None else request.max_tokens
        if len(prompt) + reply <= self.max_length:
            return prompt
        limit = f"the model's context of {self.max_length} tokens"
        if self.max_length < self.model.context_length:
            limit = f"the {self.max_length} tokens that the device tier holds (raise device_size)"
        if len(prompt) + min(reply, 1) > self.max_length:
            raise InputError(f"prompt has {len(prompt)} tokens, which leaves no room in {limit}; shorten it")
        raise InputError(
            f"max_tokens is {reply}, but after a prompt of {len(prompt)} tokens only "
            f"{self.max_length - len(prompt)} fit in {limit}; ask for fewer"
        )

    def _wait(self) -> None:
        """No job is ready. If no transfer can change that, the oldest gets its room now or never."""
        if not self._scheduler.running:
            return
        self.cache.poll(_IDLE_WAIT_S)
        leases = self._scheduler.running.values()
        if self.cache.flush(0) and not any(lease.ready for lease in leases):
            next(iter(leases)).wait()

    @torch.inference_mode()
    def _compute(self, step: Step, chunks: list[Chunk], tokens: list[list[int]]) -> list[Output | None]:
        """Each chunk's news, if any. Nothing that it changes keeps the step from being repeated."""
        rows = [chunk.end - chunk.start if chunk.job.scoring else 1 for chunk in chunks]
        logits = self.runner.forward(step, tokens, [chunk.end for chunk in chunks], rows)
        ends = list(itertools.accumulate(rows))
        last = logits if len(logits) == len(chunks) else logits[[end - 1 for end in ends]]
        finite = last.amax(-1).isfinite().tolist()
        outputs: list[Output | None] = [None] * len(chunks)
        replies: dict[int, Output] = {}
        for i, chunk in enumerate(chunks):
            job, lease, start, end = chunk.job, chunk.lease, chunk.start, chunk.end
            job.suspect = False
            if not finite[i]:
                error = FloatingPointError(f"the model's output is not finite in tokens {start} to {end - 1}")
                outputs[i] = Output(job.id, lease.hit, error=error)
                continue
            if job.scoring:
                targets = job.tokens[start + 1 : end + 1]
                scored = logits[ends[i] - rows[i] :][: len(targets)]
                job.prompt_logprobs[start:] = score(scored, targets, job.request.prompt_logprobs or 0)
            if end == len(job.tokens):
                outputs[i] = output = Output(job.id, lease.hit)
                if end < job.max_length:
                    replies[i] = output
        if replies:
            jobs = [chunks[i].job for i in replies]
            picked = sample(last if len(replies) == len(last) else last[list(replies)], jobs)
            for (i, output), job, token in zip(replies.items(), jobs, picked, strict=True):
                output.tokens.append(token)
                if job.request.logprobs is not None:
                    output.logprobs = score(last[i : i + 1], [token], job.request.logprobs)
        return outputs

    def _deliver(self, output: Output) -> Output:
        job = self._jobs[output.id]
        if output.error:
            return self._fail(job, output.error)
        if job.scoring:
            output.prompt_logprobs, job.prompt_logprobs, job.scoring = job.prompt_logprobs, [], False
        output.finish_reason = job.append(output.tokens[0]) if output.tokens else "length"
        self._counts["generated_tokens"] += len(output.tokens)
        if output.finish_reason:
            self.abort(job.id)
        return output

    def _isolate(self, jobs: list[Job], error: Exception) -> list[Output]:
        if len(jobs) == 1:
            return [self._fail(jobs[0], error)]
        logger.warning("A step of %d requests raised %s; trying each alone", len(jobs), type(error).__name__)
        for job in jobs:
            job.suspect = True
            if self.model.spec.state_bytes:
                self._scheduler.preempt(job)  # Its recurrent state may be halfway through the step.
        return []

    def _fail(self, job: Job, error: Exception) -> Output:
        logger.error("Request %d failed", job.id, exc_info=error)
        hit = job.lease.hit if job.lease is not None and job.lease.ready else None
        self._counts["failures"] += 1
        self.abort(job.id)
        return Output(job.id, hit, finish_reason="error", error=error)


def _token_ids(name: str, tokens: Any, vocab_size: int) -> NDArray[np.int32]:
    """A checked copy, which the caller cannot change later."""
    try:
        ids = np.asarray(tokens.cpu() if isinstance(tokens, torch.Tensor) else tokens)
    except (TypeError, ValueError):
        ids = np.asarray(None)
    if ids.ndim != 1 or (len(ids) and ids.dtype.kind not in "iu"):
        raise InputError(f"{name} must be a flat list of token ids, from 0 to {vocab_size - 1}")
    if len(ids) and not 0 <= ids.min() <= ids.max() < vocab_size:
        at = np.flatnonzero((ids < 0) | (ids >= vocab_size))[0]
        raise InputError(f"{name} has {ids[at]} at index {at}; token ids run from 0 to {vocab_size - 1}")
    return ids.astype(np.int32)
