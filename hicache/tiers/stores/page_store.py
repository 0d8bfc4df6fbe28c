"""Pages over a store: keys, checksums and the circuit breaker. docs/format.md gives the stored form.

Safe from several threads. A store's fault is a result, never an exception. A page counts as read only if
its checksum holds, and once a call has returned, its spans are never touched again.
"""

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hicache.errors import ClosedError, InputError
from hicache.orders import Fault
from hicache.spec import require_count
from hicache.tiers.stores.admission import WriteHealth, budget_is_low, longest_chain
from hicache.tiers.stores.breaker import Breaker, StoreDownError
from hicache.tiers.stores.envelope import CheckingStore, Trailers
from hicache.tiers.stores.keys import Hashes, Keys, Scope, key_prefix
from hicache.tiers.stores.protocol import Spans, Store, object_bytes
from hicache.tiers.stores.url import open_store, redact

__all__ = ["PageStore", "Result", "Scope"]

T = TypeVar("T")

_BATCH_BYTES = 32 << 20
_COUNTERS = ("read_pages", "read_bytes", "written_pages", "written_bytes", "corrupt_pages", "dropped_pages")


@dataclass(frozen=True)
class Result:
    """The first `pages` pages succeeded, and `fault` says why no more did. A gap is no fault in a lookup."""

    pages: int
    fault: Fault | None = None
    present: tuple[bool, ...] = ()
    """From `contains` and `touch`: for each page, whether it is known to be stored."""


class PageStore:
    """`hashes` are prefix hashes in the order of their chain. `spans` is `[pages, spans, 2]`: the address
    and length of each piece of each page, in host memory. All pages of a call are equally long.
    """

    def __init__(self, store: str | Store, *, clock: Callable[[], float] = time.monotonic) -> None:
        """Open a URL, or borrow a store, which `close` then leaves open."""
        if not isinstance(store, str | Store):
            raise InputError(
                f"store is a {type(store).__name__}; give a URL such as disk:///path, or a Store"
            )
        self._owned = isinstance(store, str)
        self._store = open_store(store) if isinstance(store, str) else store
        self._checked = self._store if isinstance(self._store, CheckingStore) else Trailers(self._store)
        self._takes_any_spans = self._store.takes_any_spans()
        name = redact(store) if isinstance(store, str) else type(store).__name__
        self._breaker = Breaker(name, clock)
        self._health = WriteHealth(name, clock)
        self._over_budget_seen = 0
        self._held_back = 0
        self._lock = threading.Lock()
        self._counts = dict.fromkeys(_COUNTERS, 0)
        self._pools: list[int] = []
        self._closed = False

    def register(self, address: int, size_bytes: int) -> None:
        """Announce a pool that lives until `close`, so that a store can use it without copies."""
        self._store.register(address, size_bytes)
        self._pools.append(address)

    def contains(self, scope: Scope, hashes: Hashes) -> Result:
        return _found(*self._ask(self._checked.contains, scope._keys(hashes)))

    def touch(self, scope: Scope, hashes: Hashes) -> Result:
        """Renew a chain from its tail to its head, so that a full store loses the tail first."""
        present, fault = self._ask(self._checked.touch, scope._keys(hashes)[::-1])
        return _found(present[::-1], fault)

    def read(self, scope: Scope, hashes: Hashes, spans: ArrayLike) -> Result:
        """Fill pages up to the first that fails; those after it hold anything. Corrupt ones are deleted."""
        if not (keys := scope._keys(hashes)):
            return Result(0)
        table = _checked(spans, len(keys))
        for batch in self._batches(keys, table):
            try:
                result = self._read(keys[batch], table[batch])
            except StoreDownError:
                result = Result(0, "down")
            if result.fault:
                return Result(batch.start + result.pages, result.fault)
        return Result(len(keys))

    def write(
        self, scope: Scope, hashes: Hashes, spans: ArrayLike, *, overwrite: bool = False, start: int = 0
    ) -> Result:
        """Store pages up to the first that fails. Those already stored are skipped, unless `overwrite`.

        `start` pages of the chain precede these. A store takes no more of one chain than it can hold.
        """
        require_count("start", start, 0)
        if not len(hashes):
            return Result(0)
        table = _checked(spans, len(hashes))
        [count] = self._admit([(start, len(hashes))], [object_bytes(table)])
        if not count:
            return Result(0, "dropped")
        [result] = self._write_chains(scope, hashes[:count], table[:count], [count], overwrite)
        return result if result.fault or count == len(hashes) else Result(count, "dropped")

    def clear(self, identity: str) -> Result:
        """Delete an identity's pages, in every scope."""
        try:
            self._call(self._checked.clear, key_prefix(identity), may_be_long=True)
        except StoreDownError:
            return Result(0, "down")
        return Result(0)

    def stats(self) -> dict[str, int]:
        stats = self._stats_of_store()
        if self._held_back:
            stats["over_budget_pages"] = stats.get("over_budget_pages", 0) + self._held_back
        up = self._breaker.up
        taking_writes = up and self._health.taking_writes and not self._checked._refusal
        return (
            stats | self._counts | {"errors": self._breaker.errors, "up": up, "taking_writes": taking_writes}
        )

    def close(self) -> None:
        self._closed = True
        if self._owned:
            self._store.close()
        while self._pools:
            self._store.unregister(self._pools[-1])
            self._pools.pop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _call(self, method: Callable[..., T], *arguments: object, may_be_long: bool = False) -> T:
        if self._closed:
            raise ClosedError("this PageStore is closed; open a new one")
        return self._breaker.call(method, *arguments, may_be_long=may_be_long)

    def _count(self, **amounts: int) -> None:
        with self._lock:
            for name, amount in amounts.items():
                self._counts[name] += amount

    def _ask(self, method: Callable[..., list[bool]], keys: Keys) -> tuple[list[bool], Fault | None]:
        present: list[bool] = []
        try:
            for batch in keys.batches(self._checked._batch_keys):
                present += self._call(method, keys[batch])
        except StoreDownError:
            return present + [False] * (len(keys) - len(present)), "down"
        return present, None

    def _stats_of_store(self) -> dict[str, int]:
        try:
            return dict(self._store.stats())
        except Exception:
            return {}

    def _batches(self, keys: Keys, spans: Spans) -> Iterator[slice]:
        return keys.batches(max(1, min(self._checked._batch_keys, _BATCH_BYTES // object_bytes(spans))))

    def _admit(
        self,
        chains: Sequence[tuple[int, int]],
        sizes: Sequence[int],
        spare_bytes: int = 0,
        ration: Callable[[list[int]], list[int]] = list,
    ) -> list[int]:
        """How many pages to write of each (start, pages). While the budget is low, `ration` cuts that down.

        A prefix has an object of each of `sizes` for every page, and needs `spare_bytes` besides.
        """
        stats = self._stats_of_store()
        longest = longest_chain(stats, sum(map(self._checked._stored_bytes, sizes)), spare_bytes)
        counts = [int(max(0, min(pages, longest - start))) for start, pages in chains]
        if budget_is_low(stats):
            fitting, counts = sum(counts), ration(counts)
            if held_back := fitting - sum(counts):
                self._held_back += held_back
                self._health.over_budget()
        if dropped := sum(pages for _, pages in chains) - sum(counts):
            self._count(dropped_pages=dropped)
        return counts

    def _write_chains(
        self, scope: Scope, hashes: Hashes, spans: Spans, lengths: Sequence[int], overwrite: bool
    ) -> list[Result]:
        """Write several chains, of these lengths, in shared calls. Each stops at its own first failure."""
        keys = scope._keys(hashes)
        answers: list[bool | None] = []
        fault: Fault = "dropped"
        reached = len(keys)
        for batch in self._batches(keys, spans):
            try:
                answers += self._write(keys[batch], spans[batch], overwrite)
            except StoreDownError:
                fault, reached = "down", batch.start
                break
            if False in answers[max(batch.start, len(keys) - lengths[-1]) :]:
                break
        if len(answers) == len(keys) and False not in answers:
            return list(map(Result, lengths))
        results = []
        for first, length in zip(accumulate(lengths, initial=0), lengths, strict=False):
            pages = _leading(answers[first : first + length])
            failure = fault if first + pages >= reached else "dropped"
            results.append(Result(pages, None if pages == length else failure))
        self._count(dropped_pages=len(keys) - sum(result.pages for result in results))
        return results

    def _read(self, keys: Keys, spans: Spans) -> Result:
        page_bytes = object_bytes(spans)
        sizes = self._call(self._checked.read, keys, spans)
        if sizes.count(page_bytes) == len(keys):
            self._count(read_pages=len(keys), read_bytes=len(keys) * page_bytes)
            return Result(len(keys))
        found = np.array(sizes, float)  # None becomes NaN.
        pages = int(np.argmax(found != page_bytes))
        corrupt = np.flatnonzero((found != page_bytes) & ~np.isnan(found))
        self._count(read_pages=pages, read_bytes=pages * page_bytes, corrupt_pages=len(corrupt))
        if len(corrupt):
            with suppress(StoreDownError):
                self._call(self._checked.delete, keys[corrupt])
        return Result(pages, "missing" if sizes[pages] is None else "corrupt")

    def _write(self, keys: Keys, spans: Spans, overwrite: bool) -> Sequence[bool | None]:
        """For each page, whether it was taken, or None if it was stored already."""
        answers: Sequence[bool | None]
        if overwrite:
            self._call(self._checked.delete, keys)
            answers = self._call(self._checked.write, keys, spans)
        elif self._checked._skips_stored:
            answers = self._call(self._checked._write_absent, keys, spans)
        else:
            absent = np.flatnonzero(~np.array(self._call(self._checked.contains, keys), bool))
            table = np.full(len(keys), None)
            if len(absent):
                table[absent] = self._call(self._checked.write, keys[absent], spans[absent])
            answers = table.tolist()
        written = answers.count(True)
        self._count(written_pages=written, written_bytes=written * object_bytes(spans))
        self._note_health(bool(written), False in answers)
        return answers

    def _note_health(self, took_some: bool, dropped_some: bool) -> None:
        over_budget = self._stats_of_store().get("over_budget_pages", 0) if dropped_some else 0
        if refusal := self._checked._refusal:
            self._health.refused(refusal)
        elif over_budget > self._over_budget_seen:
            self._over_budget_seen = over_budget
            self._health.over_budget()
        elif took_some:
            self._health.accepted()
        elif dropped_some:
            self._health.refused(None)


def _checked(given: ArrayLike, pages: int) -> Spans:
    wanted = f"give {pages} equally long pages as [pages, spans, 2]: addresses and lengths above 0"
    try:
        spans = np.ascontiguousarray(given, np.int64)
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"spans is no array of integers; {wanted}") from None
    if spans.ndim != 3 or spans.shape[::2] != (pages, 2) or not spans.size:
        raise InputError(f"spans has the shape {list(spans.shape)}; {wanted}")
    sizes = spans[:, :, 1].sum(axis=1)
    if spans.min() <= 0 or sizes.min() != sizes.max():
        raise InputError(
            f"spans holds {spans.min()}, in pages of {sizes.min()} to {sizes.max()} bytes; {wanted}"
        )
    return spans


def _leading(flags: Sequence[bool | None]) -> int:
    return flags.index(False) if False in flags else len(flags)


def _found(present: list[bool], fault: Fault | None) -> Result:
    return Result(_leading(present), fault, tuple(present))
