"""The worker's open orders. Whichever thread ends one, it gets exactly one completion.

An order is queued, then running, then gone. Cancelling ends a queued order, and only marks a running one.
"""

import threading
from collections import Counter, deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from hicache.orders import Completion, Fault
from hicache.tiers.memory.executor import LANE_WIDTHS, Lane


@dataclass(slots=True)
class Ticket:
    """An open order, and how far it has come."""

    id: int
    lane: Lane
    running: bool = False
    cancelled: bool = False
    pages: int = 0
    seen: int = 0
    fault: Fault | None = None
    moved_bytes: int = 0
    busy_s: float = 0.0


class Ledger:
    def __init__(self) -> None:
        self.open: dict[int, Ticket] = {}
        self.done: deque[Completion] = deque()
        self._lock = threading.RLock()
        self._totals: Counter[tuple[str, str]] = Counter()
        self._busy_s = dict.fromkeys(LANE_WIDTHS, 0.0)
        self._when_empty: Callable[[], None] | None = None

    def add(self, ticket: Ticket) -> Ticket:
        with self._lock:
            self.open[ticket.id] = ticket
        return ticket

    def begin(self, ticket: Ticket) -> bool:
        """Whether the order may run. If not, it was cancelled and has had its completion."""
        with self._lock:
            ticket.running = not ticket.cancelled
        return ticket.running

    def cancel(self, order: int) -> None:
        with self._lock:
            if ticket := self.open.get(order):
                ticket.cancelled = True
                if not ticket.running:
                    ticket.fault = "cancelled"
                    self.finish(ticket)

    def finish(self, ticket: Ticket) -> None:
        with self._lock:
            del self.open[ticket.id]
            self._totals[ticket.lane, "orders"] += 1
            self._totals[ticket.lane, "bytes"] += ticket.moved_bytes
            self._busy_s[ticket.lane] += ticket.busy_s
            self.done.append(Completion(ticket.id, ticket.pages, ticket.fault, ticket.seen, ticket.busy_s))
            last = None if self.open else self._when_empty
        if last:
            last()

    def count_error(self, lane: Lane) -> None:
        with self._lock:
            self._totals[lane, "errors"] += 1

    def wind_up(self, when_empty: Callable[[], None]) -> None:
        """Cancel all, and call back once nothing is open: now, or in the thread that ends the last order."""
        with self._lock:
            for order in list(self.open):
                self.cancel(order)
            if self.open:
                self._when_empty = when_empty
                return
        when_empty()

    def stats(self) -> dict[str, Any]:
        with self._lock:
            depths = Counter(ticket.lane for ticket in self.open.values())
            lanes: dict[str, Any] = {
                lane: {
                    "open": depths[lane],
                    **{name: self._totals[lane, name] for name in ("orders", "errors", "bytes")},
                    "busy_s": busy_s,
                    "bytes_per_s": self._totals[lane, "bytes"] / busy_s if busy_s else 0.0,
                }
                for lane, busy_s in self._busy_s.items()
            }
        return {"errors": sum(lane["errors"] for lane in lanes.values()), **lanes}
