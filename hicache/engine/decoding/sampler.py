"""From logits to tokens and log-probabilities. A row's result never depends on the rest of its batch.

The device's work does not grow with the number of rows, and `sample` waits for it once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hicache import InputError, upload
from hicache.engine.decoding.cutoff import least_weights
from hicache.engine.request import Logprob
from hicache.engine.scheduling.job import Job

_GREEDY_BELOW = 1e-5


def take_rows(logits: Tensor, rows: list[int]) -> Tensor:
    return logits if rows == list(range(len(logits))) else logits[upload(rows, logits.device)]


def mask(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """The logits without what each job's grammar forbids. A job whose grammar raises has failed."""
    matchers = [(i, job.matcher) for i, job in enumerate(jobs) if job.matcher and not job.finish_reason]
    if not matchers:
        return logits
    vocab_size = logits.shape[1]
    forbidden = np.zeros((len(jobs), -(-vocab_size // 8) * 8), np.bool_)
    for i, matcher in matchers:
        try:
            np.logical_not(matcher.allowed(), out=forbidden[i, :vocab_size])
        except InputError as error:
            jobs[i].fail(error)
    return logits.float().masked_fill(_send(forbidden, torch.bool, logits.device)[:, :vocab_size], -torch.inf)


def sample(logits: Tensor, jobs: Sequence[Job]) -> list[int]:
    """A token for each job, from its row of logits. Neither argument is changed.

    A row that is not finite gives any token.
    """
    logits = _penalize(logits, jobs)
    tokens = logits.argmax(-1)
    if drawn := [i for i, job in enumerate(jobs) if job.request.temperature >= _GREEDY_BELOW]:
        picked = _draw(take_rows(logits, drawn).float(), [jobs[i] for i in drawn])
        tokens[upload(drawn, logits.device)] = picked
    return tokens.tolist()


def score(logits: Tensor, tokens: Sequence[int], alternatives: int) -> list[Logprob]:
    """Each token's log-probability in its row, with the likeliest `alternatives`."""
    logprobs = logits.float().log_softmax(-1)
    chosen = logprobs.gather(1, upload(tokens, logits.device)[:, None])
    best, ids = logprobs.topk(min(alternatives, logits.shape[-1]))
    rows = zip(tokens, chosen[:, 0].tolist(), ids.tolist(), best.tolist(), strict=True)
    return [Logprob(token, logprob, dict(zip(*top, strict=True))) for token, logprob, *top in rows]


def _penalize(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """Each penalty or bias is a list of places among all the logits, and an amount for each."""
    repeated, added = [], []
    for row, job in enumerate(jobs):
        request, first = job.request, row * logits.shape[1]
        if request.repetition_penalty != 1:
            seen = np.fromiter(set(job.tokens), np.int64)
            repeated.append([first + seen, np.full(len(seen), request.repetition_penalty)])
        if (request.presence_penalty or request.frequency_penalty) and len(job.tokens) > len(job.prompt):
            tokens, uses = np.unique(job.tokens[len(job.prompt) :], return_counts=True)
            each = np.float32(request.frequency_penalty) * uses.astype(np.float32)
            added.append([first + tokens, -(np.float32(request.presence_penalty) + each)])
        if biases := request.logit_bias:
            added.append([first + np.array(list(biases)), np.array(list(biases.values()))])
        if request.min_tokens > len(job.tokens) - len(job.prompt):
            # A config may name an end token that the model has no logit for.
            stops = np.array([token for token in job.stops if token < logits.shape[1]], np.int64)
            added.append([first + stops, np.full(len(stops), -np.inf)])
    if not (repeated or added):
        return logits
    flat = logits.to(torch.float32, copy=True, memory_format=torch.contiguous_format).view(-1)
    if repeated:
        places, factors = _send(np.hstack(repeated, dtype=np.float64), torch.float64, flat.device)
        old, factors = flat[places.long()], factors.float()
        flat[places.long()] = torch.where(old > 0, old / factors, old * factors)
    if added:
        places, amounts = np.hstack(added, dtype=np.float64)
        # A token may be listed several times, and a device would add those up in any order.
        places, entries = np.unique(places, return_inverse=True)
        sent = _send(np.stack([places, np.bincount(entries, amounts)]), torch.float64, flat.device)
        flat[sent[0].long()] += sent[1].float()
    return flat.view(logits.shape)


def _draw(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    vocab_size, device = logits.shape[-1], logits.device
    top_ks = [min(job.request.top_k or vocab_size, vocab_size) for job in jobs]
    settings = [
        (j.request.temperature, k, j.request.top_p, j.draw) for j, k in zip(jobs, top_ks, strict=True)
    ]
    temperature, top_k, top_p, draw = _send(np.array(settings, np.float64), torch.float64, device).T[
        ..., None
    ]
    weights = (logits / temperature.float()).softmax(-1)
    if any(job.request.min_p for job in jobs):
        min_p = _send(np.array([[job.request.min_p] for job in jobs], np.float64), torch.float64, device)
        weights *= weights >= min_p.float() * weights.amax(-1, keepdim=True)
    if cut := [i for i, (_, k, p, _) in enumerate(settings) if k < vocab_size or p < 1]:
        rows = upload(cut, device)
        part = weights[rows]
        least = least_weights(part, top_k[rows].long(), top_p[rows], [top_ks[i] for i in cut])
        weights[rows] = part * (part >= least)
    mass = weights.cumsum(-1, dtype=torch.float64)
    return torch.searchsorted(mass, draw * mass[:, -1:], right=True)[:, 0].clamp(max=vocab_size - 1)


def _send(array: NDArray[Any], dtype: torch.dtype, device: torch.device) -> Tensor:
    """Upload an array whose rows are whole multiples of eight bytes."""
    return upload(array.view(np.int64), device).view(dtype).view(array.shape)
