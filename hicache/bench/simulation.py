"""Runs a trace through the real index, on the trace's clock, with tiers that move no bytes.

Requests run one at a time, and every transfer ends at once. Only full pages are computed, and a prompt
may hit to its last one.
"""

import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Generator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

import numpy as np

from hicache import Index, ModelSpec
from hicache.bench.traces import Arrival, Trace
from hicache.layout import Layout
from hicache.orders import HASH_BYTES, Backup, Completion, Load, Lookup, Order, Read, Touch, Write
from hicache.tiers.lookup import find_boundary

DEFAULT_POLICY: str = inspect.signature(Index).parameters["eviction_policy"].default

_LANES = ("load", "backup", "read", "write")
_PEAK_S = 60
_STEP_TOKENS = 1 << 16


@dataclass(frozen=True)
class Tiers:
    device_blocks: int
    host_blocks: int = 0
    store_blocks: int = 0


@dataclass(frozen=True)
class Outcome:
    hit_tokens: dict[str, int]
    cut_requests: int
    """Those that did not fit on the device, and kept only their first pages."""
    bytes_per_s: dict[str, dict[str, float]] | None
    """By lane, the `mean` and the `peak` of any minute. None if the trace takes no time."""
    overflowed: dict[str, bool]
    """Whether the host tier and the store ever evicted."""


def simulate(
    trace: Trace, spec: ModelSpec, tiers: Tiers, *, sessions: bool = False, **policies: Any
) -> Outcome:
    """With `sessions`, each request names its session, which is closed after its last one."""
    link = _InstantLink(Layout(spec, trace.page_size), tiers.store_blocks)
    last = {arrival.session: arrival for arrival in trace.arrivals}
    names = {session: str(number) for number, session in enumerate(last) if sessions and session is not None}
    cut_requests = 0
    with Index(
        spec,
        link,
        device_blocks=tiers.device_blocks,
        host_blocks=tiers.host_blocks,
        page_size=trace.page_size,
        max_running=1,
        max_step_tokens=_STEP_TOKENS,
        clock=lambda: link.now_s,
        **policies,
    ) as index:
        for arrival in trace.arrivals:
            link.now_s = arrival.time_s - trace.arrivals[0].time_s
            session = names.get(arrival.session)
            _serve(index, arrival, session)
            if session and last[arrival.session] is arrival:
                index.close_session(session)
            index.flush()
            cut_requests += len(arrival.pages) * trace.page_size > index.max_tokens
        index.audit()
        stats, duration_s = index.stats(), trace.duration_s
        rates = {lane: _rates(link.moved[lane], duration_s) for lane in _LANES} if duration_s else None
        overflowed = {"host": stats["host"]["evicted_bytes"] > 0, "store": link.store_overflowed}
        return Outcome(stats["hit_tokens"], cut_requests, rates, overflowed)


def _serve(index: Index, arrival: Arrival, session: str | None) -> None:
    pages = arrival.pages[: index.max_tokens // index.page_size]
    prompt_tokens, end = min(arrival.input_tokens, index.max_tokens), len(pages) * index.page_size
    # Every token of a page is the page's number. The last row stands for the prompt's partial page.
    rows = np.empty((len(pages) + 1, index.page_size), np.int32)
    rows[:-1], rows[-1] = pages[:, None], 0
    tokens = rows.ravel()
    with index.lease(
        tokens[:prompt_tokens], max_hit=prompt_tokens, session=session, output_tokens=arrival.output_tokens
    ) as lease:
        lease.wait()
        while (start := lease.length) < end:
            stop = min(end, start + _STEP_TOKENS, lease.next_boundary or end)
            index.prepare([lease], [stop - start]).commit([tokens[start:stop]])


def _rates(bytes_by_minute: Counter[float], duration_s: float) -> dict[str, float]:
    mean = bytes_by_minute.total() / duration_s
    return {"mean": mean, "peak": max(mean, max(bytes_by_minute.values(), default=0) / _PEAK_S)}


class _InstantLink:
    """Completes each order as it is given. Its store is a list of keys, under LRU as the real ones are."""

    def __init__(self, layout: Layout, store_blocks: int) -> None:
        self.has_store = store_blocks > 0
        self.now_s = 0.0
        self.moved: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self.store_overflowed = False
        self._layout = layout
        self._free_blocks = store_blocks
        self._stored: OrderedDict[tuple[str, bytes], int] = OrderedDict()
        self._done: list[Completion] = []

    def submit(self, orders: Sequence[Order]) -> None:
        for order in orders:
            if isinstance(order, Load | Backup):
                pages = len(order.device) // self._layout.components[order.component].blocks
                self._count("load" if isinstance(order, Load) else "backup", order.component, pages)
                self._done.append(Completion(order.id, pages))
            elif isinstance(order, Lookup):
                self._done.append(self._look_up(order))
            elif isinstance(order, Read | Touch):
                self._done.append(self._renew(order))
            elif isinstance(order, Write):
                self._done.append(self._write(order))

    def completions(self, timeout_s: float = 0.0) -> list[Completion]:
        done, self._done = self._done, []
        return done

    def wait_layer(self, layer: int) -> None:
        """Loads have always ended."""

    def _look_up(self, order: Lookup) -> Completion:
        def probe(name: str, pages: list[int]) -> Generator[None, None, Sequence[bool]]:
            yield
            return [
                (name, order.hashes[p * HASH_BYTES : (p + 1) * HASH_BYTES]) in self._stored for p in pages
            ]

        search = find_boundary(order, self._layout.spec, self._layout.page_size, probe)
        try:
            while True:
                next(search)
        except StopIteration as found:
            return Completion(order.id, pages=found.value[0], seen=found.value[1])

    def _renew(self, order: Read | Touch) -> Completion:
        keys = _keys(order)
        present = list(takewhile(self._stored.__contains__, keys))
        for key in filter(self._stored.__contains__, reversed(keys)):
            self._stored.move_to_end(key)
        if isinstance(order, Touch):
            return Completion(order.id, len(present))
        self._count("read", order.component, len(present))
        return Completion(order.id, len(present), "missing" if len(present) < len(keys) else None)

    def _write(self, order: Write) -> Completion:
        keys, page_blocks = _keys(order), self._layout.components[order.component].blocks
        new = [key for key in keys if key not in self._stored]
        self._count("write", order.component, len(new))
        self._stored.update(dict.fromkeys(new, page_blocks))
        self._free_blocks -= len(new) * page_blocks
        while self._free_blocks < 0:
            self._free_blocks += self._stored.popitem(last=False)[1]
            self.store_overflowed = True
        return Completion(order.id, len(keys))

    def _count(self, lane: str, component: str, pages: int) -> None:
        self.moved[lane][self.now_s // _PEAK_S] += pages * self._layout.components[component].nbytes


def _keys(order: Read | Write | Touch) -> list[tuple[str, bytes]]:
    hashes = order.hashes
    return [(order.component, hashes[at : at + HASH_BYTES]) for at in range(0, len(hashes), HASH_BYTES)]
