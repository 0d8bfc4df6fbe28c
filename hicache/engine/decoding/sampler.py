"""From logits to tokens and log-probabilities. A row's result never depends on the rest of its batch."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hicache import InputError
from hicache.engine.request import Logprob
from hicache.engine.scheduling.job import Job

_GREEDY_BELOW = 1e-5


def mask(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """The logits without what each job's grammar forbids. A job whose grammar raises has failed."""
    matchers = [(i, job.matcher) for i, job in enumerate(jobs) if job.matcher and not job.finish_reason]
    masked = logits.to(torch.float32, copy=True) if matchers else logits
    for i, matcher in matchers:
        try:
            matcher.mask(masked[i])
        except InputError as error:
            jobs[i].fail(error)
    return masked


def sample(logits: Tensor, jobs: Sequence[Job]) -> list[int]:
    """A token for each job, from its row of logits. Neither argument is changed."""
    penalized = [
        i
        for i, job in enumerate(jobs)
        if job.request.presence_penalty
        or job.request.frequency_penalty
        or job.request.repetition_penalty != 1
    ]
    if penalized:
        logits = logits.to(torch.float32, copy=True)
        for i in penalized:
            _penalize(logits[i], jobs[i])
    tokens = logits.argmax(-1)
    if drawn := [i for i, job in enumerate(jobs) if job.request.temperature >= _GREEDY_BELOW]:
        tokens[drawn] = _draw(logits[drawn].float(), [jobs[i] for i in drawn])
    return tokens.tolist()


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    """Each token's log-probability in its row, with the likeliest `alternatives`."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, torch.tensor(tokens, dtype=torch.long, device=logits.device)[:, None])
    best, ids = logprobs.topk(min(alternatives, logits.shape[-1]))
    rows = zip(tokens, chosen[:, 0].tolist(), ids.tolist(), best.tolist(), strict=True)
    return [Logprob(token, logprob, dict(zip(*top, strict=True))) for token, logprob, *top in rows]


def _penalize(logits: Tensor, job: Job) -> None:
    request, tokens = job.request, job.tokens
    if request.repetition_penalty != 1:
        seen = torch.tensor(list(set(tokens)), device=logits.device)
        old = logits[seen]
        logits[seen] = torch.where(
            old > 0, old / request.repetition_penalty, old * request.repetition_penalty
        )
    if reply := tokens[len(job.prompt) :]:
        used, uses = (part.to(logits.device) for part in torch.tensor(reply).unique(return_counts=True))
        logits[used] -= request.presence_penalty + request.frequency_penalty * uses


def _draw(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    vocab_size = logits.shape[-1]
    settings = [(j.request.temperature, j.request.top_k or vocab_size, j.request.top_p, j.draw) for j in jobs]
    temperature, top_k, top_p, draw = torch.tensor(settings, dtype=torch.float64, device=logits.device).T[
        ..., None
    ]
    weights = (logits / temperature.float()).softmax(-1)
    if cut := [i for i, (_, k, p, _) in enumerate(settings) if k < vocab_size or p < 1]:
        width = min(vocab_size, max(settings[i][1] for i in cut))
        part = weights[cut]
        ranked = part.topk(width).values
        mass = (ranked * (torch.arange(width, device=logits.device) < top_k[cut])).cumsum(
            -1, dtype=torch.float64
        )
        last = (mass < top_p[cut] * mass[:, -1:]).sum(-1, keepdim=True)
        weights[cut] = part * (part >= ranked.gather(1, last))
    mass = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(mass, draw * mass[:, -1:], right=True)[:, 0].clamp(max=vocab_size - 1)
