"""What a step's logits do to its jobs: scores for known tokens, and new tokens for replies.

A draft is checked by sampling as if there were none. The next row of logits is used only if the reply has
come out as the tokens that were fed to the model, so no draft can change a reply or its distribution.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from hicache import InputError
from hicache.engine.decoding.jump import jump
from hicache.engine.decoding.sampler import mask, sample, score
from hicache.engine.scheduling.job import Job
from hicache.engine.scheduling.scheduler import Chunk

# A job, its chunk, and the row of logits of the chunk's last known token.
_Turn: TypeAlias = tuple[Job, Chunk, int]


def advance(chunks: Sequence[Chunk], logits: Tensor, tokenizer: Any) -> list[Job]:
    """Returns the jobs that failed or have computed all their tokens. Cuts each chunk to what stands."""
    finite = logits.amax(-1).isfinite().tolist()
    faulty = not all(finite)
    reached: list[Job] = []
    turns: list[_Turn] = []
    end = 0
    for chunk in chunks:
        job, first, end = chunk.job, end, end + chunk.rows
        job.suspect = False
        if faulty and not all(finite[first:end]):
            chunk.kept = 0
            if chunk.guesses:
                job.suspect = True  # The draft may be to blame.
            else:
                where = f"tokens {chunk.start} to {chunk.end - 1}"
                job.fail(FloatingPointError(f"the model's output is not finite in {where}"))
                reached.append(job)
            continue
        if job.targets:
            _score(job, logits[first:end], chunk.end)
        if chunk.end < len(job.tokens):
            continue
        reached.append(job)
        for branch in job.branches or (job,):
            if branch.targets:
                _score(branch, logits[end - 1 : end], chunk.end)
            elif not branch.finish_reason and len(branch.tokens) == chunk.end:
                turns.append((branch, chunk, end - 1 - chunk.guesses))
    changing = [chunk for job, chunk, _ in turns if job is chunk.job and (chunk.guesses or job.jumps)]
    while turns:
        turns = _extend(turns, logits, tokenizer)
    for chunk in changing:
        pairs = enumerate(zip(chunk.tokens, chunk.job.tokens[chunk.start :], strict=False))
        whole = min(len(chunk.tokens), len(chunk.job.tokens) - chunk.start)
        chunk.kept = 0 if chunk.job.stale else next((i for i, (a, b) in pairs if a != b), whole)
    return reached


def _score(job: Job, logits: Tensor, end: int) -> None:
    """`logits` are those of the last positions before `end`."""
    done = end - len(logits) - job.scored_from
    if done < 0:
        return
    request = job.request
    of_prompt = request.choices is None or bool(job.branches)
    targets = job.targets[done : done + len(logits)]
    alternatives = request.prompt_logprobs if of_prompt else request.logprobs
    job.scores[done:] = score(logits[: len(targets)], targets, alternatives or 0)
    if len(job.scores) == len(job.targets):
        job.targets = []
        if of_prompt:
            job.prompt_logprobs = job.scores
        else:
            job.logprobs = job.scores


def _extend(turns: list[_Turn], logits: Tensor, tokenizer: Any) -> list[_Turn]:
    """Sample a token for each job. Returns those that are still on their drafts."""
    jobs = [job for job, _, _ in turns]
    rows = [row + len(job.tokens) - chunk.end for job, chunk, row in turns]
    picked = sample(mask(logits if rows == list(range(len(logits))) else logits[rows], jobs), jobs)
    again = []
    for turn, row, token in zip(turns, rows, picked, strict=True):
        job, chunk, _ = turn
        if job.error:
            continue
        if job.request.logprobs is not None:
            job.logprobs += score(logits[row : row + 1], [token], job.request.logprobs)
        job.drawn += 1
        if not job.append(token):
            job.fail(InputError("grammar allows no token that the model can give here; loosen it"))
        elif job.jumps:
            jump(job, tokenizer)
        if chunk.guesses and not (job.finish_reason or job.stale):
            reply = job.tokens[chunk.start :]
            if reply == chunk.tokens[: len(reply)]:
                again.append(turn)
    return again
