"""Jump-forward: text that the grammar forces joins the reply without being decoded.

Both ends of it are seams. On the left, the reply's last tokens are spelled anew with the forced text, as the
tokenizer will spell them in the next turn's prompt. On the right, the last forced token could be the start of
a longer one, so it is only a hint, which the next step checks like a draft. The first token that goes beyond
it is spelled anew too. All this depends on the reply alone, not on how it was cut into steps.
"""

from collections.abc import Sequence
from typing import Any

from hicache.engine.scheduling.job import Job

# The last tokens of a reply that may be spelled anew. They are not given out until more have come.
_SEAM_TOKENS = 4
# How a text is split depends on what comes before it.
_CONTEXT_TOKENS = 8


def jump(job: Job, tokenizer: Any) -> None:
    """Append what is forced now. If the tokenizer cannot spell it exactly, it is left to the sampler."""
    assert job.matcher and job.request.grammar
    hint, job.hint = job.hint, None
    if job.finish_reason:
        return
    pieces, forced = job.request.grammar.pieces, job.matcher.forced()
    if len(job.tokens) > job.final and not pieces[job.tokens[-1]]:
        job.final = len(job.tokens)  # A special token has no text from which it could be spelled anew.
    found = _respell(job, forced, pieces, tokenizer) if forced or job.at_seam else None
    job.at_seam = bool(forced) or job.tokens[-1] == hint
    replaced = found and _replace(job, *found)
    if replaced and not job.finish_reason and len(pieces[job.tokens[-1]]) <= len(forced.encode()):
        job.hint = job.tokens[-1]
        job.take_back(len(job.tokens) - 1)
    job.final = max(job.final, len(job.tokens) - _SEAM_TOKENS)


def _respell(job: Job, forced: str, pieces: Sequence[bytes], tokenizer: Any) -> tuple[int, list[int]] | None:
    """The earliest place that may still change, and the tokens from there to the end of the forced text."""

    def spell(tokens: Sequence[int]) -> bytes:
        return b"".join([pieces[token] for token in tokens])

    recent = job.tokens[max(0, job.final - _CONTEXT_TOKENS) :]
    # A tokenizer begins anew after a special token.
    since = max((i for i, token in enumerate(recent) if not pieces[token]), default=0)
    context = spell(recent[since:]).decode(errors="replace")
    for text in (context + forced, forced):
        tokens = tokenizer.encode(text, add_special_tokens=False, verbose=False)
        tails, size = {}, 0  # Where each tail of the tokens begins, by its size in bytes.
        for i in reversed(range(len(tokens))):
            if tokens[i] >= len(pieces) or not pieces[tokens[i]]:
                break  # The text holds the name of a special token, which the model may even lack.
            size += len(pieces[tokens[i]])
            tails[size] = i
        for start in range(job.final, len(job.tokens) + 1):
            wanted = spell(job.tokens[start:]) + forced.encode()
            if len(wanted) in tails and spell(new := tokens[tails[len(wanted)] :]) == wanted:
                return start, new
    return None


def _replace(job: Job, start: int, new: list[int]) -> bool:
    """Put `new` in place of the tokens from `start`, unless the grammar refuses one, such as a stop."""
    while new and job.tokens[start : start + 1] == new[:1]:
        start, new = start + 1, new[1:]
    old = job.tokens[start:]
    job.take_back(start)
    if all(job.finish_reason or job.append(token) for token in new):
        job.stale |= start < job.computed
        return True
    job.take_back(start)
    for token in old:
        job.append(token)
    return False
