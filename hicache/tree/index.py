"""The tree with no bytes: it hands out blocks, and tells a worker what to move."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch

from hicache.errors import InputError, RankError
from hicache.layout import ComponentLayout, Layout
from hicache.orders import Link
from hicache.spec import FullAttention, ModelSpec, Paged, SlidingWindow, require_count
from hicache.tree import hints
from hicache.tree._native import Core, Kind, Settings, Shape, Tier
from hicache.tree.dispatcher import BUSY_LEASES, POLL_S, Dispatcher, runs_copies
from hicache.tree.events import Event, to_events
from hicache.tree.hit import misses_by_reason, tokens_by_tier
from hicache.tree.lease import Lease
from hicache.tree.marks import page_marks
from hicache.tree.ranks import Ranks
from hicache.tree.step import Step, Stepper
from hicache.tree.tables import Tables
from hicache.tree.tokens import Tokens, count_tokens

_MEMORIES = (Tier.device, Tier.host)
_USES = ("capacity", "free", "cached", "in_flight", "held", "evicted")
_LONGEST_TOKENS = 1 << 20  # Bounds the width of page tables.
_LARGEST_INT = 2**31 - 1
_ORDER_BYTES = 32 << 20
_INTERVAL_TOKENS = 8192
_INTERVAL_WINDOWS = 8


class Index:
    """Leases and steps over blocks that `link` moves. One thread uses it at a time. See docs/api.md."""

    def __init__(
        self,
        spec: ModelSpec,
        link: Link,
        *,
        device_blocks: int,
        host_blocks: int = 0,
        page_size: int = 16,
        device: str | torch.device = "cpu",
        write_policy: str = "write_through",
        prefetch_policy: str = "auto",
        eviction_policy: str = "learned",
        max_running: int = 256,
        max_step_tokens: int = 65536,
        layerwise: bool = False,
        stall_s: float = 2.0,
        listener: Callable[[list[Event]], None] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        require_count("device_blocks", device_blocks)
        require_count("host_blocks", host_blocks, 0)
        require_count("max_running", max_running)
        require_count("max_step_tokens", max_step_tokens)
        ranks = link if isinstance(link, Ranks) else None
        layout = ranks.layout if ranks else Layout(spec, page_size)
        if listener and not any(isinstance(c, FullAttention) for c in layout.spec.components.values()):
            raise InputError(
                "events follow pages of full attention, and this model has none; ask for no events"
            )
        self._listener = listener
        self.spec = spec
        self.page_size = page_size
        self.device = torch.device(device)
        self.max_running = max_running
        self.max_step_tokens = max_step_tokens
        self.max_tokens = _longest_sequence(layout, device_blocks)
        self._layout = layout
        self._page_blocks = sum(
            p.blocks for p in layout.components.values() if isinstance(p.component, Paged)
        )
        self._prefetches = link.has_store and host_blocks > 0
        self._writes_back = write_policy == "write_back" and link.has_store
        self._has_chain: bool = getattr(link, "_has_chain", False)
        tables = Tables(
            layout,
            self.device,
            blocks=device_blocks,
            batch=max_running,
            tokens=max_step_tokens,
            length=self.max_tokens,
        )
        shapes = [_shape(part, page_size) for part in layout.components.values()]
        settings = Settings(
            identity=_encode(spec.identity),
            components=shapes,
            page_size=page_size,
            device_blocks=device_blocks,
            host_blocks=host_blocks,
            max_length=self.max_tokens,
            eviction_policy=str(eviction_policy),
            write_policy=str(write_policy),
            prefetch_policy=str(prefetch_policy),
            has_store=link.has_store,
            store_is_pool=getattr(link, "_store_is_pool", False),
            order_blocks=_ORDER_BYTES // layout.block_bytes,
            interval_pages=max(
                -(-_INTERVAL_TOKENS // page_size), *(_INTERVAL_WINDOWS * shape.window for shape in shapes)
            ),
            layerwise=layerwise,
            borrows=bool(layerwise) and getattr(link, "_lends", False),
            makes_events=listener is not None,
            lists_table_changes=tables.mirrored,
            clock_stops=ranks is not None,
            busy_leases=BUSY_LEASES if runs_copies(link) else 0,
            most_sessions=hints.MOST_SESSIONS,
            most_pins=hints.MOST_PINS,
            session_idle_s=hints.IDLE_S,
        )
        self._core = core = Core(settings, tuple(layout.components), tables.arrays)
        now, time_prefill = (ranks.now, ranks.time_prefill) if ranks else (clock, core.time_prefill)
        if ranks:
            ranks.follow(core)
        self._dispatcher = Dispatcher(core, link, now, stall_s)
        self._stepper = Stepper(self._dispatcher, tables, layerwise, clock, time_prefill)

    def lease(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
        max_hit: int | None = None,
        follow: bool = False,
        session: str | None = None,
        priority: int = 0,
        output_tokens: int | None = None,
    ) -> Lease:
        """Match a prompt, hold what hits, and start loading it."""
        length, marks = self._check_prompt(tokens, salt, adapter, media)
        if length > self.max_tokens:
            raise self._too_long(length)
        if max_hit is None:
            limit = (length - 1) // self.page_size if length else 0
        else:
            require_count("max_hit", max_hit, 0)
            limit = min(max_hit, length) // self.page_size
        if type(priority) is not int or not -_LARGEST_INT <= priority <= _LARGEST_INT:
            raise InputError(f"priority is {priority!r}; give a whole number within ±{_LARGEST_INT}")
        if output_tokens is not None:
            require_count("output_tokens", output_tokens, 0)
            output_tokens = min(output_tokens, _LARGEST_INT)
        key = None if session is None else hints.session_key(session)
        dispatcher = self._dispatcher
        lease = Lease(dispatcher, self._layout)
        try:
            self._core.open(
                lease._record,
                tokens,
                marks,
                limit,
                bool(follow),
                key,
                priority,
                output_tokens,
                dispatcher.clock(),
            )
            dispatcher.send()
            return lease
        except BaseException:
            lease.close()
            raise

    def peek(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
        held: bool = False,
    ) -> int:
        """The length of the longest prefix that memory can serve. It changes nothing.

        With `held`, of the longest whose full-attention pages open leases hold. That takes no more room.
        """
        _, marks = self._check_prompt(tokens, salt, adapter, media)
        return self._core.peek(tokens, marks, bool(held))

    def prefetch(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
    ) -> None:
        """Start reading a prompt that is about to come from the store into the host tier."""
        length, marks = self._check_prompt(tokens, salt, adapter, media)
        if self._prefetches:
            limit = max(0, min(length, self.max_tokens) - 1) // self.page_size
            self._core.prefetch(tokens, marks, limit, self._dispatcher.clock())
            self._dispatcher.send()

    def save(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
    ) -> Callable[[], bool]:
        """Write what memory has of a prefix to the store now, whatever the write policy.

        Returns a function that tells, between polls, whether those writes have ended. They may have failed.
        """
        length, marks = self._check_prompt(tokens, salt, adapter, media)
        limit = min(length, self.max_tokens) // self.page_size
        self._core.save(tokens, marks, limit, self._dispatcher.clock())
        self._dispatcher.send()
        return partial(next, _until_stored(self._dispatcher, self._has_chain), True)

    def pin(
        self,
        tokens: Tokens,
        ttl_s: float,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
    ) -> None:
        """Evict a prefix last, for a time. It covers pages that are cached now, and those computed later."""
        length, marks = self._check_prompt(tokens, salt, adapter, media)
        if length > self.max_tokens:
            raise self._too_long(length)
        hints.check_ttl(ttl_s)
        self._core.pin(tokens, marks, ttl_s, self._dispatcher.clock())

    def close_session(self, session: str) -> bool:
        """Evict first what only this session used. Returns whether it was open."""
        self._dispatcher.require_open()
        return self._core.close_session(hints.session_key(session))

    def prepare(
        self,
        leases: Sequence[Lease],
        counts: Sequence[int],
        *,
        pad_to: int = 0,
        tentative: Sequence[Lease] = (),
    ) -> Step:
        """Reserve room for `counts` more tokens of each lease, all or nothing, and fill the step's tables."""
        self._dispatcher.require_open()
        return self._stepper.prepare(leases, counts, pad_to, tentative)

    def poll(self, timeout_s: float = 0.0) -> None:
        """Apply the transfers that have ended. With a timeout, first wait that long for one."""
        self._dispatcher.require_open()
        self._dispatcher.poll(timeout_s)
        if self._listener and (events := to_events(self._core.events())):
            self._core.events_taken()
            self._listener(events)

    def flush(self, timeout_s: float = 10.0) -> bool:
        """Wait for the transfers in flight, and return whether all of them ended.

        With a timeout, it also waits until a chain has passed the written pages on to all of its stores.
        """
        self._dispatcher.require_open()
        self._core.hurry_orders()
        self.poll()
        clock = self._dispatcher.clock
        deadline_s = clock() + timeout_s
        while self._core.orders_in_flight and clock() < deadline_s:
            self.poll(POLL_S)
        if self._core.orders_in_flight or not (self._has_chain and timeout_s > 0):
            return not self._core.orders_in_flight
        drain = self._core.drain()
        while not (is_drained := self._core.stored_through(drain)) and clock() < deadline_s:
            self.poll(POLL_S)
        self._core.cancel(drain)
        self._dispatcher.send()
        return is_drained

    def evict(self, tiers: Iterable[str], timeout_s: float = 10.0) -> None:
        """Let pending writes land, then empty tiers of all that no lease holds. Lower tiers keep theirs."""
        tiers = [tiers] if isinstance(tiers, str) else list(tiers)
        for name in tiers:
            if name not in [tier.name for tier in _MEMORIES]:
                raise InputError(f"cannot evict {name!r}; name 'device' or 'host', or call clear()")
        self.poll()
        clock = self._dispatcher.clock
        deadline_s = clock() + timeout_s
        self._core.renew_now()  # A renewal finds what the store has lost, while memory can still replace it.
        if "device" in tiers:
            self._core.restore_copies()
        for tier in _MEMORIES:
            if tier.name in tiers:
                self.flush(deadline_s - clock())
                self._core.evict(tier)
        self.flush(deadline_s - clock())

    def clear(self) -> None:
        """Forget everything, and delete this model's pages from the store as best it can."""
        self._dispatcher.require_open()
        self._core.clear()
        self._dispatcher.send()

    def set_identity(self, identity: str) -> None:
        """Go on with other weights. No page of the old ones hits again, not even one in flight."""
        self._dispatcher.require_open()
        spec = self.spec if identity == self.spec.identity else ModelSpec(identity, self.spec.components)
        self._core.set_identity(_encode(identity))
        self.spec = spec
        self._dispatcher.send()

    @property
    def closed(self) -> bool:
        return self._dispatcher.closed

    @property
    def free_tokens(self) -> int:
        """How many more tokens the device tier could take, by evicting all that no lease holds."""
        if not self._page_blocks:
            return self.max_tokens
        blocks = self._core.tier_counts(Tier.device)
        return (blocks.capacity - blocks.held) // self._page_blocks * self.page_size

    def stats(self) -> dict[str, Any]:
        self._dispatcher.require_open()
        block_bytes, counts = self._layout.block_bytes, self._core.counts()
        stats: dict[str, Any] = {
            "requests": counts.requests,
            "prompt_tokens": counts.prompt_tokens,
            "hit_tokens": tokens_by_tier(counts.hit_pages, self.page_size),
            "misses": misses_by_reason(counts.misses),
            "page_size": self.page_size,
            "token_bytes": self._layout.spec.token_bytes,
            "leases": counts.leases,
            "nodes": counts.nodes,
            "sessions": counts.sessions,
            "pins": counts.pins,
            "orders_in_flight": self._core.orders_in_flight,
            "write_queue_bytes": counts.writing_blocks * block_bytes,
            "skipped_write_bytes": counts.skipped_write_blocks * block_bytes,
            "recopied_bytes": counts.recopied_blocks * block_bytes,
        }
        for tier in _MEMORIES:
            blocks = self._core.tier_counts(tier)
            pages = blocks.capacity // self._page_blocks if self._page_blocks else 0
            stats[tier.name] = {f"{use}_bytes": getattr(blocks, use) * block_bytes for use in _USES}
            stats[tier.name]["capacity_tokens"] = pages * self.page_size
        return stats

    def audit(self) -> None:
        """Count every block, hold and row again, and raise `AssertionError` if one is amiss. For tests."""
        self._dispatcher.require_open()
        self._core.audit()

    def close(self, timeout_s: float = 10.0) -> None:
        """Close every lease, and wait a bounded time for what is still to be written."""
        if self._dispatcher.closed:
            return
        try:
            self._core.close_all(self._dispatcher.clock())
            with suppress(RankError):
                self.evict(["device"] if self._writes_back or self._core.owes_store else [], timeout_s)
        finally:
            self._dispatcher.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _too_long(self, length: int) -> InputError:
        way_out = "shorten it" + (", or raise device_size" if self.max_tokens < _LONGEST_TOKENS else "")
        return InputError(f"the prompt has {length} tokens, and at most {self.max_tokens} fit; {way_out}")

    def _check_prompt(
        self, tokens: Tokens, salt: str | None, adapter: str | None, media: Mapping[int, str] | None
    ) -> tuple[int, dict[int, bytes]]:
        self._dispatcher.require_open()
        length = count_tokens(tokens)
        if salt is None and adapter is None and media is None:
            return length, {}
        return length, page_marks(salt, adapter, media, length, self.page_size)


def _encode(identity: str) -> bytes:
    return identity.encode("utf-8", "surrogatepass")


def _until_stored(dispatcher: Dispatcher, has_chain: bool) -> Iterator[bool]:
    """Yields False for as long as the writes that have been ordered are in flight."""
    core = dispatcher.core
    for turn in range(2 + has_chain):  # A touch that finds a gap orders one more write.
        if turn == 2:
            core.drain()
            dispatcher.send()
        last = core.last_order
        while not core.stored_through(last):
            yield False


def _shape(part: ComponentLayout, page_size: int) -> Shape:
    if isinstance(part.component, SlidingWindow):
        return Shape(Kind.WINDOW, part.blocks, part.nbytes, part.component.pages(page_size))
    kind = Kind.FULL if isinstance(part.component, FullAttention) else Kind.RECURRENT
    return Shape(kind, part.blocks, part.nbytes, 0)


def _longest_sequence(layout: Layout, device_blocks: int) -> int:
    """The most tokens that one lease can reach, a page at a time, and come back to from a lower tier."""
    shapes = [_shape(part, layout.page_size) for part in layout.components.values()]

    def blocks(pages: int) -> int:
        held = {Kind.FULL: pages, Kind.RECURRENT: 1}
        return sum(shape.blocks * held.get(shape.kind, min(pages, shape.window + 1)) for shape in shapes)

    pages = bisect_right(range(1, -(-_LONGEST_TOKENS // layout.page_size) + 1), device_blocks, key=blocks)
    if not pages:
        raise InputError(
            f"the device tier has {device_blocks} blocks of {layout.block_bytes} bytes, and one page with "
            f"its state takes {blocks(1)}; raise device_size"
        )
    return pages * layout.page_size
