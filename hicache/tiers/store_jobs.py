"""The orders that reach a store, each as one job on its lane.

A job ends its order only when the store's call has returned and its copies have ended, whatever failed or was
cancelled. Pages move in batches, so that a cancel is soon obeyed and the store overlaps with the device.
A GPU's pages pass through host memory. A CPU's go straight to and from a store that takes any spans.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

from hicache.layout import Layout
from hicache.orders import HASH_BYTES, Clear, Lookup, Read, Touch, Write
from hicache.tiers.ledger import Ledger, Ticket
from hicache.tiers.lookup import find_boundary
from hicache.tiers.memory.arenas import Memory
from hicache.tiers.memory.executor import LANE_WIDTHS, Event, Executor, Job, Lane, Stream
from hicache.tiers.memory.plans import Plan
from hicache.tiers.stores import Store
from hicache.tiers.stores.page_store import PageStore, Result, Scope

StoreOrder: TypeAlias = Lookup | Read | Write | Touch | Clear
_Batch: TypeAlias = tuple[list[bytes], list[int], Sequence[int]]
"""Hashes, device blocks and host blocks."""

_log = logging.getLogger("hicache")

_SLOTS = LANE_WIDTHS["read"] + LANE_WIDTHS["write"]
_LANES: dict[type, Lane] = {Lookup: "lookup", Read: "read", Write: "write", Touch: "write", Clear: "write"}

BATCH_BYTES = 8 << 20
"""Pages that are copied to or from the device go in batches that stay in the CPU's cache."""


def staging_blocks(layout: Layout) -> int:
    """Host blocks for the jobs that were given none: to each, two batches or else one whole snapshot."""
    return _SLOTS * max(
        2 * BATCH_BYTES // layout.block_bytes, *(p.blocks for p in layout.components.values())
    )


class StoreJobs:
    def __init__(
        self, store: str | Store, memory: Memory, first_staging: int, executor: Executor, ledger: Ledger
    ) -> None:
        self._memory = memory
        self._layout = memory.layout
        self._executor = executor
        self._ledger = ledger
        size = staging_blocks(self._layout) // _SLOTS
        self._slots = [range(first_staging + i * size, first_staging + (i + 1) * size) for i in range(_SLOTS)]
        self._descriptors = {
            name: self._layout.spec.descriptor(name, self._layout.page_size)
            for name in self._layout.components
        }
        self._store = PageStore(store, clock=executor.now)
        self._store.register(memory.host.data_ptr(), memory.host.numel())
        self._unstaged = set(
            filter(memory.suits_a_store, self._descriptors if self._store._takes_any_spans else ())
        )

    def start(self, order: StoreOrder, computed: Event | None, backed_up: Event | None) -> None:
        """`computed` ends the model's work ahead of this order, and `backed_up` the backups."""
        ticket = self._ledger.add(Ticket(order.id, _LANES[type(order)]))
        self._executor.start(ticket.lane, self._job(ticket, order, computed, backed_up))

    def stats(self) -> dict[str, Any]:
        return self._store.stats()

    def close(self) -> None:
        self._store.close()

    def _job(self, ticket: Ticket, order: StoreOrder, computed: Event | None, backed_up: Event | None) -> Job:
        if not self._ledger.begin(ticket):
            return
        began_s = self._executor.now()
        try:
            if isinstance(order, Write) and order.host and backed_up:
                yield backed_up
                began_s = self._executor.now()
            if isinstance(order, Lookup):
                yield from self._look_up(ticket, order)
            elif isinstance(order, Read | Write):
                yield from self._move(ticket, order, computed)
            else:
                yield None
                if isinstance(order, Touch):
                    result = self._store.touch(self._scope(order, order.component), _split(order.hashes))
                else:
                    result = self._store.clear(order.identity)
                ticket.pages, ticket.fault = result.pages, result.fault
        except Exception:
            self._fail(ticket)
        ticket.busy_s = self._executor.now() - began_s
        self._ledger.finish(ticket)

    def _look_up(self, ticket: Ticket, order: Lookup) -> Job:
        hashes = _split(order.hashes)

        def probe(name: str, pages: list[int]) -> Generator[None, None, Sequence[bool]]:
            """After a fault the search goes on, with what is resident or already found."""
            if not _goes_on(ticket):
                return [False] * len(pages)
            yield None
            result = self._store.contains(self._scope(order, name), [hashes[page] for page in pages])
            ticket.fault = result.fault
            return result.present

        spec, page_size = self._layout.spec, self._layout.page_size
        ticket.pages, ticket.seen = yield from find_boundary(order, spec, page_size, probe)

    def _move(self, ticket: Ticket, order: Read | Write, computed: Event | None) -> Job:
        if not order.host and order.component in self._unstaged:
            yield from self._move_unstaged(ticket, order, computed)
            return
        stream = self._executor.stream("read" if isinstance(order, Read) else "write")
        if computed and order.device:
            stream.wait(computed)
        slot = self._slots.pop()
        try:
            if isinstance(order, Read):
                yield from self._read(ticket, order, stream, slot)
            else:
                yield from self._write(ticket, order, stream, slot)
        finally:
            self._slots.append(slot)

    def _move_unstaged(self, ticket: Ticket, order: Read | Write, computed: Event | None) -> Job:
        name, scope = order.component, self._scope(order, order.component)
        if computed:
            yield computed
        for hashes, device, _ in self._batches(order, 4 * BATCH_BYTES):
            if not _goes_on(ticket):
                return
            yield None
            spans = self._memory.spans(name, "device", device)
            if isinstance(order, Write):
                result = self._store.write(scope, hashes, spans, overwrite=order.overwrite)
            elif (result := self._store.read(scope, hashes, spans)).fault:
                # Damaged bytes may be NaN, which would spoil attention even from behind a mask.
                failed = device[result.pages * self._layout.components[name].blocks :]
                index, stream = self._memory.index(name, ("device", failed)), self._executor.stream("read")
                stream.copy(Plan(self._memory.segments(name, "device", None), index))
                yield stream.record()
            self._advance(ticket, name, result)

    def _read(self, ticket: Ticket, order: Read, stream: Stream, slot: range) -> Job:
        name, scope = order.component, self._scope(order, order.component)
        blocks = self._layout.components[name].blocks
        emptied: dict[int, Event] = {}
        try:
            for hashes, device, host in self._staged_batches(order, slot):
                if host[0] in emptied:
                    yield emptied[host[0]]
                if not _goes_on(ticket):
                    break
                yield None
                result = self._store.read(scope, hashes, self._memory.spans(name, "host", host))
                if device and (good := result.pages * blocks):
                    stream.copy(self._memory.plan(name, "device", device[:good], "host", host[:good]))
                    if not order.host:
                        emptied[host[0]] = stream.record()
                self._advance(ticket, name, result)
        except Exception:
            self._fail(ticket)  # And go on, since earlier batches may still be on their way.
        if order.device:
            yield stream.record()

    def _write(self, ticket: Ticket, order: Write, stream: Stream, slot: range) -> Job:
        name, scope = order.component, self._scope(order, order.component)
        for hashes, device, host in self._staged_batches(order, slot):
            if not _goes_on(ticket):
                return
            if device:
                stream.copy(self._memory.plan(name, "host", host, "device", device))
                yield stream.record()
            yield None
            result = self._store.write(
                scope, hashes, self._memory.spans(name, "host", host), overwrite=order.overwrite
            )
            self._advance(ticket, name, result)

    def _batches(self, order: Read | Write, batch_bytes: int) -> Iterator[_Batch]:
        blocks = self._layout.components[order.component].blocks
        pages = max(1, batch_bytes // (blocks * self._layout.block_bytes))
        hashes = _split(order.hashes)
        for first in range(0, len(hashes), pages):
            cut = slice(first * blocks, (first + pages) * blocks)
            yield hashes[first : first + pages], order.device[cut], order.host[cut]

    def _staged_batches(self, order: Read | Write, slot: range) -> Iterator[_Batch]:
        """Batches that were given no host blocks take turns in the slot."""
        at = width = 0
        for hashes, device, host in self._batches(order, BATCH_BYTES if order.device else 4 * BATCH_BYTES):
            width = width or len(device)  # A short last batch begins where a whole one would.
            if at + width > len(slot):
                at = 0
            yield hashes, device, host or slot[at : at + len(device)]
            at += len(device)

    def _scope(self, order: StoreOrder, name: str) -> Scope:
        return Scope(order.identity, self._descriptors[name])

    def _fail(self, ticket: Ticket) -> None:
        _log.exception("an order on the %s lane failed", ticket.lane)
        self._ledger.count_error(ticket.lane)
        ticket.pages, ticket.fault = 0, "down"

    def _advance(self, ticket: Ticket, name: str, result: Result) -> None:
        ticket.pages += result.pages
        ticket.moved_bytes += result.pages * self._layout.components[name].nbytes
        ticket.fault = result.fault


def _goes_on(ticket: Ticket) -> bool:
    if ticket.cancelled and not ticket.fault:
        ticket.fault = "cancelled"
    return not ticket.fault


def _split(hashes: bytes) -> list[bytes]:
    return [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)]
