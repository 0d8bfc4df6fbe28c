"""Carries the tree's orders to the tiers, and their completions back."""

from collections.abc import Callable, Iterator
from functools import partial

from hicache.errors import ClosedError
from hicache.orders import (
    Backup,
    Cancel,
    Clone,
    Completion,
    Link,
    Load,
    Order,
    Restore,
    Snapshot,
    Touch,
    Write,
)
from hicache.tree._native import Tree

_UNANSWERED = (Cancel, Snapshot, Restore, Clone)


class Traffic:
    def __init__(self, tree: Tree, link: Link, identity: str) -> None:
        self.link = link
        self.identity = identity
        self.in_flight: dict[int, Order] = {}
        self.closed = False
        self._tree = tree

    def require_open(self) -> None:
        if self.closed:
            raise ClosedError("this cache is closed; make a new one")

    @property
    def copying(self) -> bool:
        """Whether a copy between memories is in flight. Unlike a store's work, it is sure to end."""
        return any(isinstance(order, Load | Backup) for order in self.in_flight.values())

    def barrier(self) -> Callable[[], bool]:
        """A function that tells whether the writes ordered so far have ended."""

        def answers() -> Iterator[bool]:
            for _ in range(2):  # A touch that finds a gap orders one more write.
                ids = [id for id, order in self.in_flight.items() if isinstance(order, Write | Touch)]
                while any(id in self.in_flight for id in ids):
                    yield False

        return partial(next, answers(), True)

    def send(self) -> None:
        if orders := self._tree.take_orders(self.identity):
            for order in orders:
                if not isinstance(order, _UNANSWERED):
                    self.in_flight[order.id] = order
            self.link.submit(orders)

    def receive(self, timeout_s: float) -> Iterator[tuple[Order, Completion, int]]:
        """Apply each completion to the tree, and yield it with its order and the page where success ends."""
        for done in self.link.completions(timeout_s):
            good_end = self._tree.complete(done.order, done.pages, done.fault is not None)
            yield self.in_flight.pop(done.order), done, good_end
