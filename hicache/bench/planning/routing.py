"""Which server each request of a trace goes to, under two policies of sglang-router 0.3.2 with its defaults.

That router knows only what it has sent where, and how many requests each server has open. A trace does not
say when a request ended, so here it is open for a time in proportion to its lengths, whatever it hit.
"""

import heapq
from collections.abc import Iterator
from typing import Literal, TypeAlias

import numpy as np

from hicache.bench.traces.times import busy_s
from hicache.bench.traces.trace import Trace

Routing: TypeAlias = Literal["cache_aware", "round_robin"]

_CACHE_THRESHOLD = 0.3
_BALANCE_ABS_THRESHOLD = 64
_BALANCE_REL_THRESHOLD = 1.5


def route(trace: Trace, servers: int, routing: Routing) -> list[int]:
    if routing == "round_robin" or servers == 1:
        return [number % servers for number in range(len(trace.arrivals))]
    return list(_cache_aware(trace, servers))


def _cache_aware(trace: Trace, servers: int) -> Iterator[int]:
    """To where the longest known prefix last went, if it is long and loads are even, or to the idlest."""
    last_server = np.full(trace.distinct_pages, -1)
    loads = [0] * servers
    ends: list[tuple[float, int]] = []
    for arrival in trace.arrivals:
        while ends and ends[0][0] <= arrival.time_s:
            loads[heapq.heappop(ends)[1]] -= 1
        prompt = arrival.pages[: arrival.input_tokens // trace.page_size]
        known = int(np.count_nonzero(last_server[prompt] >= 0))
        least, most = min(loads), max(loads)
        uneven = most - least > _BALANCE_ABS_THRESHOLD and most > least * _BALANCE_REL_THRESHOLD
        if known * trace.page_size > _CACHE_THRESHOLD * arrival.input_tokens and not uneven:
            server = int(last_server[prompt[known - 1]])
        else:
            server = loads.index(least)
        last_server[prompt] = server
        loads[server] += 1
        open_s = busy_s(arrival.input_tokens, arrival.output_tokens)
        heapq.heappush(ends, (arrival.time_s + open_s, server))
        yield server
