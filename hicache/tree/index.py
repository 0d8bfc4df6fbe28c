"""The tree with no bytes: it hands out blocks, and tells a worker what to move."""

import time
from bisect import bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Self

import torch

from hicache.errors import InputError, RankError
from hicache.layout import ComponentLayout, Layout
from hicache.orders import Link
from hicache.spec import FullAttention, ModelSpec, Paged, SlidingWindow, require_count
from hicache.tree import hashes
from hicache.tree._native import Kind, Tree, WritePolicy
from hicache.tree.admission import POLL_S, Admission, Claim
from hicache.tree.events import Event, take_events
from hicache.tree.hints import Hints
from hicache.tree.hit import TIERS
from hicache.tree.lease import Lease
from hicache.tree.patience import Patience
from hicache.tree.ranks import Ranks
from hicache.tree.step import Step, Stepper
from hicache.tree.tables import Tables
from hicache.tree.tokens import Tokens, count_tokens
from hicache.tree.traffic import Traffic

_MEMORIES = TIERS[:2]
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
        if write_policy not in WritePolicy.__members__:
            raise InputError(
                f"write_policy is {write_policy!r}; use one of {', '.join(WritePolicy.__members__)}"
            )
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
        patience = Patience(prefetch_policy, layout.spec)
        tables = Tables(
            layout,
            self.device,
            blocks=device_blocks,
            batch=max_running,
            tokens=max_step_tokens,
            length=self.max_tokens,
        )
        shapes = [_shape(part, page_size) for part in layout.components.values()]
        self._tree = Tree(
            names=list(layout.components),
            components=shapes,
            page_size=page_size,
            device_blocks=device_blocks,
            host_blocks=host_blocks,
            eviction_policy=str(eviction_policy),
            write_policy=WritePolicy.__members__[write_policy],
            has_store=link.has_store,
            order_blocks=_ORDER_BYTES // layout.block_bytes,
            interval=max(-(-_INTERVAL_TOKENS // page_size), *(_INTERVAL_WINDOWS * s[2] for s in shapes)),
            max_length=self.max_tokens,
            layerwise=layerwise,
            events=listener is not None,
            tables=tables.arrays,
            chain=partial(hashes.chain, page_size),
        )
        self._traffic = Traffic(self._tree, link, spec.identity)
        now, time_prefill = (ranks.now, ranks.time_prefill) if ranks else (clock, patience.prefill.add)
        if ranks:
            ranks.follow(self._tree, patience.prefill)
        self._admission = Admission(self._tree, self._traffic, layout, patience, now, layerwise, stall_s)
        self._hints = Hints(self._tree)
        self._stepper = Stepper(self._admission, tables, clock, time_prefill)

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
        """Match a prompt, pin what hits, and start loading it."""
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
        admission = self._admission
        self._hints.expire(now_s := admission.clock())
        hint = 0 if session is None else self._hints.use_session(session)
        outputs = -1 if output_tokens is None else min(output_tokens, _LARGEST_INT)
        may_wait = follow or admission.asks_store
        id, found = self._tree.open(tokens, marks, limit, hint, priority, outputs, now_s, may_wait)
        claim = Claim(id, limit, length)
        if found:
            admission.run(claim, found)
            self._traffic.send()
        else:
            admission.admit(claim, follow)
        return Lease(self._admission, claim)

    def peek(
        self,
        tokens: Tokens,
        *,
        salt: str | None = None,
        adapter: str | None = None,
        media: Mapping[int, str] | None = None,
    ) -> int:
        """The length of the longest prefix that memory can serve. It changes nothing."""
        _, marks = self._check_prompt(tokens, salt, adapter, media)
        return self._tree.peek(tokens, marks) * self.page_size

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
            self._admission.prefetch(self._tree.open_prefetch(tokens, marks, limit), limit)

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
        lease = self._tree.open_prefetch(tokens, marks, min(length, self.max_tokens) // self.page_size)
        self._tree.save(lease)
        self._tree.close(lease, self._admission.clock())
        self._traffic.send()
        return self._traffic.barrier()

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
        self._tick()
        self._hints.pin(tokens, marks, ttl_s)

    def close_session(self, session: str) -> bool:
        """Evict first what only this session used. Returns whether it was open."""
        self._traffic.require_open()
        return self._hints.close_session(session)

    def prepare(
        self,
        leases: Sequence[Lease],
        counts: Sequence[int],
        *,
        pad_to: int = 0,
        tentative: Sequence[Lease] = (),
    ) -> Step:
        """Reserve room for `counts` more tokens of each lease, all or nothing, and fill the step's tables."""
        self._traffic.require_open()
        return self._stepper.prepare(leases, counts, pad_to, tentative)

    def poll(self, timeout_s: float = 0.0) -> None:
        """Apply the transfers that have ended. With a timeout, first wait that long for one."""
        self._traffic.require_open()
        self._admission.poll(timeout_s)
        self._tick()
        if self._listener and (events := take_events(self._tree)):
            self._listener(events)

    def flush(self, timeout_s: float = 10.0) -> bool:
        """Wait for the transfers in flight, and return whether all of them ended."""
        self.poll()
        clock = self._admission.clock
        deadline = clock() + timeout_s
        while self._traffic.in_flight and clock() < deadline:
            self.poll(POLL_S)
        return not self._traffic.in_flight

    def evict(self, tiers: Iterable[str], timeout_s: float = 10.0) -> None:
        """Let pending writes land, then empty tiers of all that no lease holds. Lower tiers keep theirs."""
        tiers = [tiers] if isinstance(tiers, str) else list(tiers)
        for tier in tiers:
            if tier not in _MEMORIES:
                raise InputError(f"cannot evict {tier!r}; name 'device' or 'host', or call clear()")
        self.poll()
        deadline = self._admission.clock() + timeout_s
        for number, tier in enumerate(_MEMORIES):
            if tier in tiers:
                self.flush(deadline - self._admission.clock())
                self._tree.evict(number)
        self.flush(deadline - self._admission.clock())

    def clear(self) -> None:
        """Forget everything, and delete this model's pages from the store as best it can."""
        self._traffic.require_open()
        self._admission.clear(store=True)

    def set_identity(self, identity: str) -> None:
        """Go on with other weights. No page of the old ones hits again, not even one in flight."""
        self._traffic.require_open()
        if identity != self.spec.identity:
            self.spec = ModelSpec(identity, self.spec.components)
            self._admission.clear(store=False)
            self._traffic.identity = identity

    @property
    def closed(self) -> bool:
        return self._traffic.closed

    @property
    def free_tokens(self) -> int:
        """How many more tokens the device tier could take, by evicting all that no lease holds."""
        if not self._page_blocks:
            return self.max_tokens
        blocks = self._tree.counts(0)
        return (blocks["capacity"] - blocks["held"]) // self._page_blocks * self.page_size

    def stats(self) -> dict[str, Any]:
        self._traffic.require_open()
        block_bytes = self._layout.block_bytes
        nodes, leases, writing, skipped = self._tree.totals()
        stats: dict[str, Any] = self._admission.totals.stats(self.page_size) | {
            "page_size": self.page_size,
            "token_bytes": self._layout.spec.token_bytes,
            "leases": leases,
            "nodes": nodes,
            **self._hints.stats(),
            "orders_in_flight": len(self._traffic.in_flight),
            "write_queue_bytes": writing * block_bytes,
            "skipped_write_bytes": skipped * block_bytes,
        }
        for number, tier in enumerate(_MEMORIES):
            blocks = self._tree.counts(number)
            stats[tier] = {f"{use}_bytes": count * block_bytes for use, count in blocks.items()}
            pages = blocks["capacity"] // self._page_blocks if self._page_blocks else 0
            stats[tier]["capacity_tokens"] = pages * self.page_size
        return stats

    def audit(self) -> None:
        """Count every block, pin and row again, and raise `AssertionError` if one is amiss. For tests."""
        self._traffic.require_open()
        self._tree.audit()

    def close(self, timeout_s: float = 10.0) -> None:
        """Close every lease, and wait a bounded time for what is still to be written."""
        if self._traffic.closed:
            return
        try:
            for claim in list(self._admission.claims.values()):
                Lease(self._admission, claim).close()
            with suppress(RankError):
                self.evict(["device"] if self._writes_back else [], timeout_s)
        finally:
            self._traffic.closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _tick(self) -> None:
        now_s = self._admission.clock()
        self._tree.set_time(now_s)
        self._hints.expire(now_s)

    def _too_long(self, length: int) -> InputError:
        way_out = "shorten it" + (", or raise device_size" if self.max_tokens < _LONGEST_TOKENS else "")
        return InputError(f"the prompt has {length} tokens, and at most {self.max_tokens} fit; {way_out}")

    def _check_prompt(
        self, tokens: Tokens, salt: str | None, adapter: str | None, media: Mapping[int, str] | None
    ) -> tuple[int, dict[int, bytes]]:
        self._traffic.require_open()
        length = count_tokens(tokens)
        if salt is None and adapter is None and media is None:
            return length, {}
        return length, hashes.marks(salt, adapter, media, length, self.page_size)


def _shape(part: ComponentLayout, page_size: int) -> tuple[Kind, int, int]:
    if isinstance(part.component, SlidingWindow):
        return Kind.WINDOW, part.blocks, part.component.pages(page_size)
    return Kind.FULL if isinstance(part.component, FullAttention) else Kind.RECURRENT, part.blocks, 0


def _longest_sequence(layout: Layout, device_blocks: int) -> int:
    """The most tokens that one lease can reach, a page at a time, and come back to from a lower tier."""
    shapes = [_shape(part, layout.page_size) for part in layout.components.values()]

    def blocks(pages: int) -> int:
        held = {Kind.FULL: pages, Kind.RECURRENT: 1}
        return sum(size * held.get(kind, min(pages, window + 1)) for kind, size, window in shapes)

    pages = bisect_right(range(1, -(-_LONGEST_TOKENS // layout.page_size) + 1), device_blocks, key=blocks)
    if not pages:
        raise InputError(
            f"the device tier has {device_blocks} blocks of {layout.block_bytes} bytes, and one page with "
            f"its state takes {blocks(1)}; raise device_size"
        )
    return pages * layout.page_size
