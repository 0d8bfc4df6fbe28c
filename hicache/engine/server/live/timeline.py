"""The server's counters over the last day, and what they gained in some span of it."""

from collections import deque
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, NamedTuple, TypeAlias

SAMPLE_S = 5.0
SPANS_S = (300, 3600, 86400)
_BARS = 60
_COARSE_S = 120.0

Counters: TypeAlias = Mapping[str, Mapping[Any, float]]
"""Groups of counts that only rise."""


class _Sample(NamedTuple):
    time_s: float
    counters: Counters


def read_counters(stats: Mapping[str, Any], first_tokens: Mapping[float, float]) -> Counters:
    """`first_tokens` has, for each bound in seconds, how many first tokens came within it."""
    estimate = stats["estimate"]
    return {
        "asked": {
            "requests": stats["requests"],
            "tokens": stats["prompt_tokens"],
            "ended_tokens": estimate["prompt_tokens"],
        },
        "hit": stats["hit_tokens"],
        "lost": stats["lost_tokens"],
        "estimate": estimate["hit_tokens"],
        "memory_estimate": estimate["memory_hit_tokens"],
        "first_tokens": first_tokens,
    }


class Timeline:
    """Every sample of the last hour, and one in two minutes before that."""

    def __init__(self, now_s: float) -> None:
        self._fine = deque([_Sample(now_s, {})], maxlen=int(SPANS_S[1] / SAMPLE_S) + 2)
        self._coarse = deque(self._fine, maxlen=int(SPANS_S[2] / _COARSE_S) + 2)

    def add(self, now_s: float, counters: Counters) -> None:
        self._fine.append(sample := _Sample(now_s, counters))
        if now_s - self._coarse[-1].time_s >= _COARSE_S:
            self._coarse.append(sample)

    def view(self, span_s: int, now_s: float, counters: Counters) -> dict[str, Any]:
        """The span that ends now, as a whole and in bars. Bars keep their edges from one view to the next."""
        bar_s = span_s / _BARS
        last_bar = int(now_s // bar_s)
        edges: dict[int, _Sample] = {}
        for sample in self._fine if span_s <= SPANS_S[1] else self._coarse:
            if (place := int(sample.time_s // bar_s) - last_bar + _BARS - 1) >= 0:
                edges.setdefault(place, sample)
        edges[_BARS] = _Sample(now_s, counters)
        bars: list[dict[str, Any] | None] = [None] * _BARS
        for (place, start), (_, end) in pairwise(edges.items()):
            bars[place] = _traffic(_gain(start.counters, end.counters))

        whole = _gain(next(iter(edges.values())).counters, counters)
        ended = whole["asked"]["ended_tokens"]
        return {
            "span_s": span_s,
            **_traffic(whole),
            "bars": bars,
            "lost_tokens": whole["lost"],
            "lost_share": _shares(whole["lost"], ended),
            "estimate": _shares(whole["estimate"], ended),
            "memory_estimate": _shares(whole["memory_estimate"], ended),
        }


def _gain(before: Counters, after: Counters) -> Counters:
    """A hit whose load has failed is taken back, so a count can fall a little."""
    return {
        group: {key: max(0, count - before.get(group, {}).get(key, 0)) for key, count in counts.items()}
        for group, counts in after.items()
    }


def _traffic(gain: Counters) -> dict[str, Any]:
    within = sorted(gain["first_tokens"].items())
    return {
        "requests": gain["asked"]["requests"],
        "prompt_tokens": gain["asked"]["tokens"],
        "hit_rate": _shares(gain["hit"], gain["asked"]["tokens"]),
        "first_token_s": {"median": _quantile(0.5, within), "p95": _quantile(0.95, within)},
    }


def _shares(counts: Mapping[str, float], total: float) -> dict[str, float] | None:
    return {key: count / total for key, count in counts.items()} if total else None


def _quantile(share: float, within: Sequence[tuple[float, float]]) -> float | None:
    """As Prometheus does: in a straight line within a bucket, and no higher than the last finite bound."""
    if not (rank := share * within[-1][1]):
        return None
    for (low_s, before), (high_s, count) in pairwise([(0.0, 0.0), *within[:-1]]):
        if count >= rank:
            return low_s + (high_s - low_s) * (rank - before) / (count - before)
    return within[-2][0]
