"""A link to workers in other processes, for an engine that carries orders and completions itself."""

from collections.abc import Iterable, Sequence

from hicache.orders import Completion, Order
from hicache.spec import require_count


class Mailbox:
    """Holds orders until they are taken. An order is complete once every rank has reported it."""

    def __init__(self, *, ranks: int = 1, has_store: bool = False) -> None:
        require_count("ranks", ranks)
        self.has_store = has_store
        self._ranks = ranks
        self._orders: list[Order] = []
        self._reported: dict[int, tuple[int, Completion]] = {}
        self._complete: list[Completion] = []

    def take(self) -> list[Order]:
        """The orders issued since the last call. Give them to every rank before its next forward."""
        orders, self._orders = self._orders, []
        return orders

    def report(self, completions: Iterable[Completion]) -> None:
        """Pass on what one rank's worker has completed."""
        for completion in completions:
            count, so_far = self._reported.pop(completion.order, (0, completion))
            merged = so_far.merge(completion)
            if count + 1 == self._ranks:
                self._complete.append(merged)
            else:
                self._reported[completion.order] = count + 1, merged

    def submit(self, orders: Sequence[Order]) -> None:
        self._orders += orders

    def completions(self, timeout_s: float = 0.0) -> list[Completion]:
        complete, self._complete = self._complete, []
        return complete

    def wait_layer(self, layer: int) -> None:
        """The model runs where the workers are, and waits on them."""
