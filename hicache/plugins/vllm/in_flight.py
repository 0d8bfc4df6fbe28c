"""Carries the index's orders, and our own copies, from the scheduler to the workers.

The index's top tier is the workers' host tier, so its orders change tiers here. Our copies have negative
ids, which the index never uses. vLLM's blocks stay held until every rank has backed them up, whatever
becomes of their request: that is the fence for preemptions and aborts.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import count

from vllm.v1.core.block_pool import BlockPool

from hicache import Mailbox
from hicache.orders import Backup, Cancel, Completion, Load, Order, Read, Restore, Snapshot, Write
from hicache.plugins.vllm.messages import Forgotten, Orders


class OrdersInFlight:
    def __init__(self, blocks: BlockPool, ranks: int, has_store: bool) -> None:
        self.mailbox = Mailbox(ranks=ranks, has_store=has_store)
        self._backups: dict[int, list[int]] = {}
        self._blocks = blocks
        self._ranks = ranks
        self._copies = Mailbox(ranks=ranks)
        self._ids = count(-1, -1)
        self._next = Orders([], [], {})
        self._due = 0

    @property
    def open_orders(self) -> int:
        self.gather({})
        return -(-self._due // self._ranks)

    def alone_holds_a_block(self) -> bool:
        """Whether vLLM gets a block back when the backups end."""
        return any(self._blocks.blocks[b].ref_cnt == 1 for blocks in self._backups.values() for b in blocks)

    def gather(self, sources: Mapping[str, list[int]]) -> None:
        """Queue the index's new orders. A snapshot is backed up from its component's block in `sources`."""
        for order in self.mailbox.take():
            if isinstance(order, Snapshot):
                self.back_up(order.component, sources[order.component], order.device)
            elif isinstance(order, Read | Write):
                self._queue(replace(order, device=[], host=order.device))
            elif not isinstance(order, Restore):
                self._queue(order)

    def load(self, request: str, component: str, device: list[int], host: list[int]) -> None:
        self.gather({})
        self._queue(order := Load(next(self._ids), component, device, host))
        self._next.loads.setdefault(request, set()).add(order.id)

    def back_up(self, component: str, device: list[int], host: list[int]) -> None:
        """Queue a backup, ahead of the orders that are not gathered yet."""
        self._queue(order := Backup(next(self._ids), component, device, host))
        self._hold(device)
        self._backups[order.id] = device

    @contextlib.contextmanager
    def blocks_lent(self) -> Iterator[None]:
        """vLLM resets its cache only if all blocks are free. They are held again before it can reuse one."""
        for blocks in self._backups.values():
            self._release(blocks)
        try:
            yield
        finally:
            for blocks in self._backups.values():
                self._hold(blocks)

    def mark_forgotten(self, *, new_identity: bool) -> None:
        self.gather({})
        (self._next.after or self._next.before).append(Forgotten(new_identity))

    def take(self) -> Orders:
        self.gather({})
        orders, self._next = self._next, Orders([], [], {})
        return orders

    def report(self, completions: Sequence[Completion]) -> None:
        """Pass on what the workers completed."""
        self._due -= len(completions)
        self.mailbox.report(done for done in completions if done.order >= 0)
        self._copies.report(done for done in completions if done.order < 0)
        for done in self._copies.completions():
            self._release(self._backups.pop(done.order, []))

    def abandon(self) -> None:
        """The workers that had the open orders are gone."""
        while self._backups:
            self._release(self._backups.popitem()[1])

    def _hold(self, blocks: list[int]) -> None:
        self._blocks.touch([self._blocks.blocks[block] for block in blocks])

    def _release(self, blocks: list[int]) -> None:
        self._blocks.free_blocks(self._blocks.blocks[block] for block in reversed(blocks))

    def _queue(self, order: Order) -> None:
        orders = self._next
        (orders.after if orders.after or isinstance(order, Backup) else orders.before).append(order)
        self._due += 0 if isinstance(order, Cancel) else self._ranks
