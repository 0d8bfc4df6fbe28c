"""Runs a trace through the real index, on the trace's clock, with tiers that move no bytes.

Requests run one at a time, and every transfer ends at once. Only full pages are computed, and a prompt
may hit to its last one. Each server has an index of its own, and all share one store.
"""

import inspect
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Generator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, TypeAlias

import numpy as np

from hicache import Index, ModelSpec
from hicache.bench.planning.routing import Routing, route
from hicache.bench.traces.reading import Arrival, Trace
from hicache.layout import Layout
from hicache.orders import HASH_BYTES, Backup, Completion, Load, Lookup, Order, Read, Touch, Write
from hicache.tiers.jobs.lookup import find_boundary

DEFAULT_POLICY: str = inspect.signature(Index).parameters["eviction_policy"].default

_LANES = ("load", "backup", "read", "write")
_PEAK_S = 60
_STEP_TOKENS = 1 << 16
_Key: TypeAlias = tuple[str, bytes]


@dataclass(frozen=True)
class Tiers:
    device_blocks: int
    host_blocks: int = 0
    store_blocks: int = 0
    servers: int = 1
    """Each has a device tier and a host tier of these sizes."""

    @property
    def total_blocks(self) -> int:
        return self.servers * (self.device_blocks + self.host_blocks) + self.store_blocks


@dataclass(frozen=True)
class Outcome:
    hit_tokens: dict[str, int]
    prompt_tokens_by_server: list[int]
    cut_requests: int
    """Those that did not fit on the device, and kept only their first pages."""
    bytes_per_s: dict[str, dict[str, float]] | None
    """By lane, for all servers, the `mean` and the `peak` of any minute. None if the trace takes no time."""
    overflowed: dict[str, bool]
    """Whether a host tier and the store ever evicted."""


def simulate(
    trace: Trace,
    spec: ModelSpec,
    tiers: Tiers,
    *,
    routing: Routing = "cache_aware",
    sessions: bool = False,
    **policies: Any,
) -> Outcome:
    """With `sessions`, each request names its session, which is closed after its last one."""
    shared = _Shared(tiers.store_blocks)
    layout = Layout(spec, trace.page_size)
    last = {arrival.session: arrival for arrival in trace.arrivals}
    names = {session: str(number) for number, session in enumerate(last) if sessions and session is not None}
    cut_requests = 0
    with ExitStack() as stack:
        indexes = [
            stack.enter_context(
                Index(
                    spec,
                    _InstantLink(layout, shared),
                    device_blocks=tiers.device_blocks,
                    host_blocks=tiers.host_blocks,
                    page_size=trace.page_size,
                    max_running=1,
                    max_step_tokens=_STEP_TOKENS,
                    clock=lambda: shared.now_s,
                    **policies,
                )
            )
            for _ in range(tiers.servers)
        ]
        for arrival, server in zip(trace.arrivals, route(trace, tiers.servers, routing), strict=True):
            shared.now_s = arrival.time_s - trace.arrivals[0].time_s
            index, session = indexes[server], names.get(arrival.session)
            _serve(index, arrival, session)
            if session and last[arrival.session] is arrival:
                for each in indexes:
                    each.close_session(session)
            index.flush()
            cut_requests += len(arrival.pages) * trace.page_size > index.max_tokens
        for index in indexes:
            index.audit()
        stats, duration_s = [index.stats() for index in indexes], trace.duration_s
    return Outcome(
        {tier: sum(each["hit_tokens"][tier] for each in stats) for tier in stats[0]["hit_tokens"]},
        [each["prompt_tokens"] for each in stats],
        cut_requests,
        {lane: _rates(shared.moved[lane], duration_s) for lane in _LANES} if duration_s else None,
        {"host": any(each["host"]["evicted_bytes"] for each in stats), "store": shared.store_overflowed},
    )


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


class _Shared:
    """The clock, the counts of bytes, and a store that is a list of keys, under LRU as the real ones are."""

    def __init__(self, store_blocks: int) -> None:
        self.now_s = 0.0
        self.moved: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self.store_blocks = self._free_blocks = store_blocks
        self.stored: OrderedDict[_Key, int] = OrderedDict()
        self.store_overflowed = False

    def store(self, new: list[_Key], page_blocks: int) -> None:
        self.stored.update(dict.fromkeys(new, page_blocks))
        self._free_blocks -= len(new) * page_blocks
        while self._free_blocks < 0:
            self._free_blocks += self.stored.popitem(last=False)[1]
            self.store_overflowed = True


class _InstantLink:
    """Completes each order as it is given."""

    def __init__(self, layout: Layout, shared: _Shared) -> None:
        self.has_store = shared.store_blocks > 0
        self._layout, self._shared, self._stored = layout, shared, shared.stored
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
        def probe(name: str, pages: range) -> Generator[None, None, Sequence[bool]]:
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
        self._shared.store(new, page_blocks)
        return Completion(order.id, len(keys))

    def _count(self, lane: str, component: str, pages: int) -> None:
        minute = self._shared.now_s // _PEAK_S
        self._shared.moved[lane][minute] += pages * self._layout.components[component].nbytes


def _keys(order: Read | Write | Touch) -> list[_Key]:
    hashes = order.hashes
    return [(order.component, hashes[at : at + HASH_BYTES]) for at in range(0, len(hashes), HASH_BYTES)]
