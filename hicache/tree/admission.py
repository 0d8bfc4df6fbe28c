"""Brings a lease from its opening to its hit.

    following -> seated at what memory has -> lookup -> seated at what the store has -> reads -> running

A lease with nothing to wait for is settled as it opens. Otherwise,
`_advance` takes a lease as far as it can go, from wherever it is, and is called again whenever what it waits
for may have changed. With no room to be seated, it holds nothing and tries again at each poll. A fault or a
timeout only lowers its target, so every lease comes to an end.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal

from hicache.layout import Layout
from hicache.orders import Clear, Completion, Fault, Lookup, Read
from hicache.spec import FullAttention
from hicache.tree._native import Tree
from hicache.tree.hit import Found, MissReason, Totals, miss_reason
from hicache.tree.patience import Patience
from hicache.tree.ranks import Ranks
from hicache.tree.traffic import Traffic

ROOM_NOW, ROOM_LATER, ROOM_NONE = range(3)
POLL_S = 0.02

_MOST_LOOKUPS = 3
_MOST_PREFETCHES = 1024
_WRITE_GRACE_S = 0.5  # How long a slow store may hold device blocks that a lease needs.
_TROUBLES: dict[Fault, MissReason] = {"missing": "evicted", "corrupt": "corrupt", "down": "store_down"}


@dataclass(slots=True, eq=False)
class Search:
    """One attempt to get a lease its pages. Positions are in pages."""

    limit: int
    """The store is asked for nothing beyond this."""
    room: int = ROOM_NOW
    since: float = math.inf
    """When it began to wait for transfers to make room."""
    deadline: float = math.inf
    asked_at: float = math.inf
    """When the deadline was set."""
    leader: "tuple[Claim, int] | None" = None
    ask: bool = True
    lookups: int = 0
    lookup: int = 0
    found: int = 0
    reads: set[int] = field(default_factory=set)
    trouble: MissReason | None = None


@dataclass(slots=True, eq=False)
class Claim:
    """The index's side of a lease."""

    id: int
    limit: int
    prompt_tokens: int
    stage: Literal["waiting", "loading", "running", "suspended", "closed"] = "waiting"
    found: Found | None = None
    miss_reason: MissReason | None = None
    void: bool = False


class Admission:
    def __init__(
        self,
        tree: Tree,
        traffic: Traffic,
        layout: Layout,
        patience: Patience,
        clock: Callable[[], float],
        layerwise: bool,
        stall_s: float,
    ) -> None:
        self.tree = tree
        self.traffic = traffic
        self.clock = clock
        self.claims: dict[int, Claim] = {}
        self.totals = Totals()
        self._layout = layout
        self.page_size = layout.page_size
        self._hybrid = not all(isinstance(c, FullAttention) for c in layout.spec.components.values())
        self._has_store = traffic.link.has_store
        self.asks_store = self._has_store and patience.waits
        self._patience = patience
        self._layerwise = layerwise
        self._stall_s = stall_s
        self._clock_stops = isinstance(traffic.link, Ranks)
        self._searches: dict[Claim, Search] = {}
        self._loading: list[Claim] = []
        self._prefetches: dict[int, int] = {}  # Lookup to lease.
        self._clears = 0

    def admit(self, claim: Claim, follow: bool = False) -> None:
        claim.stage = "waiting"
        search = Search(claim.limit, ask=self.asks_store and not claim.void)
        if follow:
            search.leader = self._find_leader(claim)
        self.claims[claim.id] = claim
        self._searches[claim] = search
        self._advance(claim, search)
        self.traffic.send()

    def run(self, claim: Claim, found: Found, trouble: MissReason | None = None) -> None:
        """Take note of a lease that the tree has settled. Only its first hit counts."""
        self.claims[claim.id] = claim
        claim.stage = "running"
        if claim.found is None:
            claim.found, claim.miss_reason = found, miss_reason(found, trouble)
            self.totals.count(found, claim.miss_reason, claim.prompt_tokens)

    def withdraw(self, claim: Claim) -> None:
        """Stop working for a lease that is being suspended or closed."""
        if search := self._searches.pop(claim, None):
            self._stop_waiting(search)

    def prefetch(self, lease: int, limit: int) -> None:
        """Take over a lease that only names a prompt, and close it once its reads are ordered."""
        resident = self.tree.resident(lease)
        if resident < limit and not self._clears and len(self._prefetches) < _MOST_PREFETCHES:
            self._prefetches[self.tree.lookup(lease, resident, limit)] = lease
        else:
            self.tree.close(lease, self.clock())
        self.traffic.send()

    def clear(self, store: bool) -> None:
        self.traffic.send()
        self.tree.clear()
        if store and self._has_store:
            self.tree.clear_store()
            self._clears += 1
        for claim in self.claims.values():
            claim.void = True
        for claim, search in list(self._searches.items()):
            search.leader = None
            self._give_up(claim, search, None)
        for lease in self._prefetches.values():
            self.tree.close(lease, self.clock())
        self._prefetches.clear()
        self.traffic.send()

    def poll(self, timeout_s: float, seat_waiting: bool = True) -> None:
        before = self.clock()
        for search in self._searches.values():
            timeout_s = min(timeout_s, max(0.0, search.deadline - before))
        woken: set[Claim] = set()
        for order, done, good_end in self.traffic.receive(timeout_s):
            if isinstance(order, Lookup):
                self._looked_up(done, good_end, woken)
            elif isinstance(order, Read):
                self._read(order, done, good_end, woken)
            elif isinstance(order, Clear):
                self._clears -= 1
        now = self.clock()
        for claim, search in list(self._searches.items()):
            if self._clock_stops and search.asked_at == before:
                # Ranks learn the time only in a poll, and the last may have been long before this wait began.
                search.deadline += now - before
            if claim in woken or (seat_waiting and (search.leader or search.room != ROOM_NOW)):
                self._advance(claim, search)
            if claim.stage == "waiting" and now >= search.deadline:
                self._give_up(claim, search, "store_slow")
        for claim in self._loading:
            if claim.stage == "loading" and self.tree.loaded(claim.id):
                claim.stage = "running"
        self._loading = [claim for claim in self._loading if claim.stage == "loading"]
        self.traffic.send()

    def blocked(self, claim: Claim) -> bool:
        return claim in self._searches and self._searches[claim].room == ROOM_NONE

    def wait(self, claim: Claim) -> bool:
        """Poll until the lease is running. Return False if it cannot be seated."""
        if search := self._searches.get(claim):
            search.leader = None
            self._advance(claim, search)
            self.traffic.send()
        while claim.stage != "running":
            if self.blocked(claim):
                return False
            self.poll(POLL_S)
        return True

    def make_room(self, attempt: Callable[[], int]) -> bool:
        """Repeat an attempt that has returned ROOM_LATER, for a bounded time, while transfers end."""
        began, room = math.inf, ROOM_LATER  # It counts from the first poll, which brings ranks the time.
        while room == ROOM_LATER:
            waited_s = max(0.0, self.clock() - began)
            if waited_s >= min(_WRITE_GRACE_S, self._stall_s):
                self.tree.cancel_device_writes()
            self.traffic.send()
            if waited_s >= self._stall_s and not (self._stall_s and self.traffic.copying):
                break
            self.poll(POLL_S, seat_waiting=False)
            began, room = min(began, self.clock()), attempt()
        return room == ROOM_NOW

    def _find_leader(self, claim: Claim) -> tuple[Claim, int] | None:
        """The earlier lease that is about to compute most of this one's prompt, and how much."""
        best, leader = self.tree.resident(claim.id), None
        for other in self.claims.values():
            if (done := self.tree.length(other.id) // self.page_size) <= other.limit:
                common = min(claim.limit, self.tree.common(claim.id, other.id))
                if other.stage != "suspended" and common > max(best, done):
                    best, leader = common, (other, common)
        return leader

    def _advance(self, claim: Claim, search: Search) -> None:
        if search.leader:
            leader, common = search.leader
            active = leader.stage not in ("suspended", "closed")
            if active and self.tree.length(leader.id) < common * self.page_size:
                return
            search.leader = None
        resident = self.tree.resident(claim.id)
        search.room, reads = self.tree.seat(claim.id, max(resident, search.found))
        self._await_reads(search, set(reads))
        if search.room != ROOM_NOW:
            self._wait_for_room(search)
            return
        search.since = math.inf
        if search.ask and resident < search.limit and not self._clears:
            search.lookup = self.tree.lookup(claim.id, resident, search.limit)
            search.lookups += 1
        search.ask = False
        if not search.lookup and not reads:
            self._settle(claim, search)
        elif search.deadline == math.inf:
            pages = (search.found or search.limit) - resident
            search.asked_at = self.clock()
            search.deadline = search.asked_at + self._patience.budget_s(pages * self.page_size)

    def _wait_for_room(self, search: Search) -> None:
        now = self.clock()
        search.deadline = math.inf
        search.since = min(search.since, now) if search.room == ROOM_LATER else math.inf
        if now - search.since >= _WRITE_GRACE_S:
            self.tree.cancel_device_writes()

    def _await_reads(self, search: Search, reads: set[int]) -> None:
        dropped, search.reads = search.reads - reads, reads
        for read in sorted(dropped):
            if not any(read in other.reads for other in self._searches.values()):
                self.tree.cancel(read)

    def _stop_waiting(self, search: Search) -> None:
        self._await_reads(search, set())
        if search.lookup:
            self.tree.cancel(search.lookup)
        search.lookup, search.found, search.ask, search.deadline = 0, 0, False, math.inf

    def _give_up(self, claim: Claim, search: Search, trouble: MissReason | None) -> None:
        """Go on with the last complete boundary."""
        self._stop_waiting(search)
        search.trouble = search.trouble or trouble
        self._advance(claim, search)

    def _looked_up(self, done: Completion, found: int, woken: set[Claim]) -> None:
        if lease := self._prefetches.pop(done.order, None):
            if done.pages:
                self.tree.prefetch(lease, found)
            self.tree.close(lease, self.clock())
            return
        for claim, search in self._searches.items():
            if search.lookup != done.order:
                continue
            woken.add(claim)
            search.lookup, search.deadline = 0, math.inf
            if done.fault:
                search.trouble = _TROUBLES.get(done.fault)
            elif self._hybrid and done.seen > done.pages:
                # Another request went this far, and then another way.
                self.tree.keep_branch(claim.id, found - done.pages + done.seen)
                search.trouble = search.trouble or "state_missing"
            if not done.pages:
                continue
            if self._patience.worth_reading(done.pages * self.page_size):
                search.found = found
            else:
                search.trouble = "store_slow"
                self.tree.prefetch(claim.id, found)  # Keeps the measured rate up to date.

    def _read(self, order: Read, done: Completion, good_end: int, woken: set[Claim]) -> None:
        if done.pages:
            self._patience.read.add(done.pages * self._layout.components[order.component].nbytes, done.busy_s)
        for claim, search in self._searches.items():
            if done.order not in search.reads:
                continue
            woken.add(claim)
            if done.fault not in _TROUBLES:
                continue
            search.trouble = _TROUBLES[done.fault]
            if done.fault == "corrupt":
                self.tree.distrust_store(claim.id)
            search.limit = min(search.limit, good_end)
            if done.fault == "down":
                search.found = 0
            elif self._hybrid:
                # Only the store knows which earlier boundary has all its state.
                search.found, search.ask = 0, search.lookups < _MOST_LOOKUPS
            else:
                search.found = min(search.found, good_end)

    def _settle(self, claim: Claim, search: Search) -> None:
        del self._searches[claim]
        self.run(claim, self.tree.settle(claim.id), search.trouble)
        if not (self._layerwise or self.tree.loaded(claim.id)):
            claim.stage = "loading"
            self._loading.append(claim)
