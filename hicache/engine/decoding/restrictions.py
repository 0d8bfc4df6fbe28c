"""What a request forbids besides its grammar: tokens outside a list, words, and too long a thought.

Each follows from the reply so far, so a draft that is taken back leaves nothing to undo.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from hicache import upload
from hicache.engine.request import ThoughtLimit
from hicache.engine.scheduling.job import Job

# A thought begins within so many tokens of a reply, or not at all.
_OPENING_TOKENS = 8


def restrict(logits: Tensor, jobs: Sequence[Job]) -> Tensor:
    """The logits without what each job's request forbids. Its grammar has been applied."""
    restricted = [(row, job) for row, job in enumerate(jobs) if job.restricted]
    if not restricted:
        return logits
    logits = logits.clone()
    for row, job in restricted:
        if allowed := _allowed(job, logits[row]):
            tokens = upload(list(allowed), logits.device)
            logits[row] = torch.full_like(logits[row], -torch.inf).index_copy(0, tokens, logits[row, tokens])
        elif job.request.bad_words and (banned := _banned(job)):
            logits[row].index_fill_(0, upload(banned, logits.device), -torch.inf)
    return logits


def _allowed(job: Job, logits: Tensor) -> Sequence[int] | None:
    request = job.request
    if request.thought_limit and (closing := _closing_token(job, request.thought_limit)) is not None:
        # A grammar ends no thought inside a character.
        return [closing] if logits[closing].isfinite() else None
    if request.allowed_token_ids is None:
        return None
    return sorted(set(request.allowed_token_ids).difference(_banned(job))) or request.allowed_token_ids


def _banned(job: Job) -> list[int]:
    """The tokens that would complete a bad word."""
    tokens, start = job.tokens, len(job.prompt)
    return [
        last for *head, last in job.request.bad_words if tokens[max(start, len(tokens) - len(head)) :] == head
    ]


def _closing_token(job: Job, limit: ThoughtLimit) -> int | None:
    """The token that ends the thought, if that is open and has used up its limit."""
    start, opening = len(job.prompt), list(limit.opening)
    head = job.tokens[start : start + _OPENING_TOKENS]
    if len(job.tokens) - start < limit.tokens:
        return None
    if not any(head[i : i + len(opening)] == opening for i in range(len(head) + 1)):
        return None
    try:
        job.tokens.index(limit.closing, start)
    except ValueError:
        return limit.closing
    return None
