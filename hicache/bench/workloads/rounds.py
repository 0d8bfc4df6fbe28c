"""Plays a workload against a target, round by round, and measures what comes back."""

import random
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from hicache.bench.workloads.chats import Tokens, Turn, UnlimitedCache, Workload


@dataclass(frozen=True)
class Reply:
    turn: Turn
    tokens: Sequence[int]
    ttft_s: float
    hit_tokens: int | None
    """None if the target does not say."""
    by_tier: Mapping[str, int]


class Target(Protocol):
    """Keeps at most `concurrency` requests open, and times a first token from the moment of sending.

    Each uses a fresh salt, so that nothing hits from an earlier run.
    """

    def send(self, turns: Sequence[Turn], workload: Workload) -> Iterator[Reply]:
        """Send one round, and yield each reply as it ends. Replies are greedy."""


@dataclass(frozen=True)
class Round:
    prompt_tokens: int
    hit_tokens: int | None
    ceiling_tokens: int


@dataclass(frozen=True)
class Run:
    name: str
    rounds: list[Round]
    by_tier: Mapping[str, int]
    ttfts_s: list[float]
    elapsed_s: float
    outputs: dict[tuple[int, int], list[int]]
    """Each reply, by round and client."""

    def summary(self, baseline: "Run | None") -> dict[str, Any]:
        hit_rate, ceiling = _rates(self.rounds)
        last_hit_rate, last_ceiling = _rates(self.rounds[-1:])
        prompt_tokens = sum(r.prompt_tokens for r in self.rounds)
        return {
            "name": self.name,
            "hit_rate": hit_rate,
            "ceiling": ceiling,
            "last_round_hit_rate": last_hit_rate,
            "last_round_ceiling": last_ceiling,
            "hit_tokens": dict(self.by_tier),
            "prompt_tokens": prompt_tokens,
            "ttft_p50_s": float(np.percentile(self.ttfts_s, 50)),
            "ttft_p99_s": float(np.percentile(self.ttfts_s, 99)),
            "input_tokens_per_s": prompt_tokens / self.elapsed_s,
            "outputs_match": self.outputs == baseline.outputs if baseline else None,
            "hit_rate_by_round": [_rates([r])[0] for r in self.rounds],
        }


def play(name: str, workload: Workload, target: Target, page_size: int, advance: Callable[[], None]) -> Run:
    unlimited = UnlimitedCache(page_size)
    histories: dict[int, Tokens] = {}
    rounds, ttfts_s, outputs, elapsed_s = [], [], {}, 0.0
    by_tier: Counter[str] = Counter()
    for number in range(workload.rounds):
        turns = workload.turns(number, histories)
        # Clients that came back in one fixed order would be the worst case for LRU, and no real traffic.
        random.Random(number).shuffle(turns)
        replies, start = [], time.perf_counter()
        for reply in target.send(turns, workload):
            replies.append(reply)
            advance()
        elapsed_s += time.perf_counter() - start
        ceiling_tokens = sum(unlimited.add(turn.prompt) for turn in turns)
        for reply in replies:
            history = np.concatenate([reply.turn.prompt, np.asarray(reply.tokens, np.int32)])
            histories[reply.turn.client] = history
            # The last token was sampled but never computed.
            unlimited.add(history[:-1])
            outputs[number, reply.turn.client] = list(reply.tokens)
            ttfts_s.append(reply.ttft_s)
            by_tier.update(reply.by_tier)
        hits = [reply.hit_tokens for reply in replies if reply.hit_tokens is not None]
        rounds.append(Round(sum(len(t.prompt) for t in turns), sum(hits) if hits else None, ceiling_tokens))
    return Run(name, rounds, by_tier, ttfts_s, elapsed_s, outputs)


def _rates(rounds: Sequence[Round]) -> tuple[float | None, float]:
    """The hit rate and its ceiling. Some servers report hits only when there are any."""
    total = sum(r.prompt_tokens for r in rounds)
    hits = [r.hit_tokens for r in rounds if r.hit_tokens is not None]
    return sum(hits) / total if hits else None, sum(r.ceiling_tokens for r in rounds) / total
