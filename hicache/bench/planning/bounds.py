"""The most that any cache could hit of a trace. Neither bound shares code with the real index."""

import heapq
from collections import Counter

import numpy as np

from hicache.bench.traces.trace import Trace


def ceiling_tokens(trace: Trace) -> int:
    """The hits of a cache that never evicts."""
    seen, hits = np.zeros(trace.distinct_pages, bool), 0
    for arrival in trace.arrivals:
        hits += int(np.count_nonzero(seen[arrival.pages[: arrival.max_hit // trace.page_size]]))
        seen[arrival.pages] = True
    return hits * trace.page_size


def belady_tokens(trace: Trace, capacity_pages: int) -> int:
    """The hits of a cache that knows the future, and evicts the page that is needed last.

    A page is never needed sooner than the one before it, so the pages kept for a request are a prefix of it.
    It is therefore enough to count, for each request to come, the pages that wait for it.
    """
    never = len(trace.arrivals)
    next_use = np.full(trace.distinct_pages, never)
    handed_on = []
    for number, arrival in reversed(list(enumerate(trace.arrivals))):
        pages, asked = arrival.pages[:capacity_pages], arrival.max_hit // trace.page_size
        takers, counts = np.unique(next_use[pages], return_counts=True)
        handed_on.append((len(pages), zip(takers.tolist(), counts.tolist(), strict=True)))
        next_use[pages[:asked]], next_use[pages[asked:]] = number, never

    waiting: Counter[int] = Counter()
    latest: list[int] = []  # A heap of the requests in `waiting`, negated.
    held = hits = 0
    for number, (needed, shares) in enumerate(reversed(handed_on)):
        hits += waiting[number]
        held -= waiting.pop(number, 0)
        while (excess := held + needed - capacity_pages) > 0:
            dropped = min(excess, waiting[-latest[0]])
            waiting[-latest[0]] -= dropped
            held -= dropped
            if dropped < excess:
                heapq.heappop(latest)
        for taker, count in shares:
            if taker != never:
                waiting[taker] += count
                held += count
                heapq.heappush(latest, -taker)
    return hits * trace.page_size
