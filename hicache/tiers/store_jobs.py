"""The orders that reach a store, each as one job on its lane.

A job ends its order only when the store's call has returned and its copies have ended, whatever failed or was
cancelled. Pages move in batches, so that a cancel is soon obeyed and the store overlaps with the device.
"""

import logging
from collections.abc import Generator, Iterator, Sequence
from typing import Any, TypeAlias

import numpy as np

from hicache.layout import Layout
from hicache.orders import HASH_BYTES, Clear, Lookup, Read, Touch, Write
from hicache.tiers.executor import LANE_WIDTHS, Event, Executor, Job, Lane, Stream
from hicache.tiers.ledger import Ledger, Ticket
from hicache.tiers.lookup import find_boundary
from hicache.tiers.memory import Memory
from hicache.tiers.page_store import PageStore, Result, Scope
from hicache.tiers.stores import Spans, Store

StoreOrder: TypeAlias = Lookup | Read | Write | Touch | Clear

_log = logging.getLogger("hicache")

_SLOTS = LANE_WIDTHS["read"] + LANE_WIDTHS["write"]
_LANES: dict[type, Lane] = {Lookup: "lookup", Read: "read", Write: "write", Touch: "write", Clear: "write"}

BATCH_BYTES = 8 << 20
"""Pages on their way to or from the device go in batches that stay in the CPU's cache."""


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

    def _read(self, ticket: Ticket, order: Read, stream: Stream, slot: range) -> Job:
        name, scope = order.component, self._scope(order, order.component)
        blocks = self._layout.components[name].blocks
        emptied: dict[int, Event] = {}
        try:
            for hashes, device, host in self._batches(order, slot):
                if host[0] in emptied:
                    yield emptied[host[0]]
                if not _goes_on(ticket):
                    break
                yield None
                result = self._store.read(scope, hashes, self._spans(name, host))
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
        for hashes, device, host in self._batches(order, slot):
            if not _goes_on(ticket):
                return
            if device:
                stream.copy(self._memory.plan(name, "host", host, "device", device))
                yield stream.record()
            yield None
            result = self._store.write(scope, hashes, self._spans(name, host), overwrite=order.overwrite)
            self._advance(ticket, name, result)

    def _batches(
        self, order: Read | Write, slot: range
    ) -> Iterator[tuple[list[bytes], list[int], Sequence[int]]]:
        """Each batch's hashes, device blocks and host blocks. Staged batches take turns in the slot."""
        blocks = self._layout.components[order.component].blocks
        batch_bytes = BATCH_BYTES if order.device else 4 * BATCH_BYTES
        pages = max(1, batch_bytes // (blocks * self._layout.block_bytes))
        hashes = _split(order.hashes)
        for turn, first in enumerate(range(0, len(hashes), pages)):
            batch = hashes[first : first + pages]
            cut = slice(first * blocks, (first + len(batch)) * blocks)
            if order.host:
                yield batch, order.device[cut], order.host[cut]
            else:
                at = turn % (len(slot) // (pages * blocks)) * pages * blocks
                yield batch, order.device[cut], slot[at : at + len(batch) * blocks]

    def _spans(self, name: str, host: Sequence[int]) -> Spans:
        used = self._layout.components[name].used_bytes
        spans = np.empty((len(host) // len(used), len(used), 2), np.int64)
        offsets = np.array(host, np.int64).reshape(-1, len(used)) * self._layout.block_bytes
        spans[:, :, 0] = self._memory.host.data_ptr() + offsets
        spans[:, :, 1] = used
        return spans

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
