"""Jump-forward: text that the grammar forces joins the reply without being decoded.

Both ends of it are seams. On the left, the reply's last tokens are spelled anew with the forced text,
as the tokenizer will spell them in the next turn's prompt. On the right, the last forced token could be the
start of a longer one, so it is only a hint: the next step checks it like a draft, at no cost in steps.
"""

from collections.abc import Sequence
from typing import Any

from hicache.engine.job import Job

# How a text is split depends on what comes before it.
_CONTEXT_TOKENS = 8


def jump(job: Job, tokenizer: Any) -> None:
    """Append what is forced now. If the tokenizer cannot spell it exactly, it is left to the sampler."""
    assert job.matcher and job.request.grammar
    job.hint = None
    if job.finish_reason or not (forced := job.matcher.forced()):
        return
    pieces = job.request.grammar.pieces
    if not (found := _respell(job, forced, pieces, tokenizer)):
        return
    start, new = found
    while start < len(job.tokens) and job.tokens[start] == new[0]:
        start, new = start + 1, new[1:]
    old = job.tokens[start:]
    job.take_back(start)
    if not all(job.finish_reason or job.append(token) for token in new):
        job.take_back(start)
        for token in old:
            job.append(token)
        return
    job.stale |= start < job.computed
    if not job.finish_reason and len(pieces[new[-1]]) <= len(forced.encode()):
        job.take_back(len(job.tokens) - 1)
        job.hint = new[-1]


def _respell(job: Job, forced: str, pieces: Sequence[bytes], tokenizer: Any) -> tuple[int, list[int]] | None:
    """The earliest place that may still change, and the tokens from there to the end of the forced text."""

    def spell(tokens: Sequence[int]) -> bytes:
        return b"".join([pieces[token] for token in tokens])

    context = spell(job.tokens[max(0, job.given - _CONTEXT_TOKENS) :]).decode(errors="replace")
    for text in (context + forced, forced):
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tails, size = {}, 0  # Where each tail of the tokens begins, by its size in bytes.
        for i in reversed(range(len(tokens))):
            size += len(pieces[tokens[i]])
            tails[size] = i
        for start in range(job.given, len(job.tokens) + 1):
            wanted = spell(job.tokens[start:]) + forced.encode()
            if len(wanted) in tails and spell(new := tokens[tails[len(wanted)] :]) == wanted:
                return start, new
    return None
