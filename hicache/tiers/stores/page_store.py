"""Pages over a store: keys, checksums and the circuit breaker. docs/format.md gives the stored form.

Safe from several threads. A store's fault is a result, never an exception. A page counts as read only if
its checksum holds, and once a call has returned, its spans are never touched again.
"""

import hashlib
import re
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Self, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from hicache.errors import ClosedError, InputError
from hicache.orders import Fault
from hicache.tiers.stores.breaker import Breaker, StoreDownError
from hicache.tiers.stores.envelope import CheckingStore, Trailers
from hicache.tiers.stores.protocol import BATCH_KEYS, Spans, Store, object_bytes
from hicache.tiers.stores.url import open_store, redact

T = TypeVar("T")

FORMAT = 1
_BATCH_BYTES = 32 << 20
_COUNTERS = ("read_pages", "read_bytes", "written_pages", "written_bytes", "corrupt_pages", "dropped_pages")


@dataclass(frozen=True)
class Scope:
    """Whose pages these are. The same prefix hash in another scope is another page."""

    identity: str
    descriptor: bytes
    """All that decides what the bytes mean, such as `ModelSpec.descriptor`."""
    namespace: str = "hicache"
    """Who made the prefix hashes. An engine that brings its own gives its name."""

    def keys(self, hashes: Sequence[bytes]) -> list[str]:
        fields = (_encode(self.identity), self.descriptor, _encode(self.namespace))
        head = b"".join(len(field).to_bytes(8, "little") + field for field in fields)
        prefix, seed = _prefix(self.identity), hashlib.sha256(head).digest()
        return [prefix + hashlib.sha256(seed + prefix_hash).hexdigest() for prefix_hash in hashes]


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
        self._breaker = Breaker(redact(store) if isinstance(store, str) else type(store).__name__, clock)
        self._lock = threading.Lock()
        self._counts = Counter(dict.fromkeys(_COUNTERS, 0))
        self._pools: list[int] = []
        self._closed = False

    def register(self, address: int, size_bytes: int) -> None:
        """Announce a pool that lives until `close`, so that a store can use it without copies."""
        self._store.register(address, size_bytes)
        self._pools.append(address)

    def contains(self, scope: Scope, hashes: Sequence[bytes]) -> Result:
        return _found(*self._ask(self._store.contains, scope.keys(hashes)))

    def touch(self, scope: Scope, hashes: Sequence[bytes]) -> Result:
        """Renew a chain from its tail to its head, so that a full store loses the tail first."""
        present, fault = self._ask(self._store.touch, scope.keys(hashes)[::-1])
        return _found(present[::-1], fault)

    def read(self, scope: Scope, hashes: Sequence[bytes], spans: ArrayLike) -> Result:
        """Fill pages up to the first that fails; those after it hold anything. Corrupt ones are deleted."""
        return self._move(self._read, scope.keys(hashes), spans)

    def write(
        self, scope: Scope, hashes: Sequence[bytes], spans: ArrayLike, *, overwrite: bool = False
    ) -> Result:
        """Store pages up to the first that fails. Those already stored are skipped, unless `overwrite`."""
        result = self._move(partial(self._write, overwrite=overwrite), scope.keys(hashes), spans)
        self._count(dropped_pages=len(hashes) - result.pages)
        return result

    def clear(self, identity: str) -> Result:
        """Delete an identity's pages, in every scope."""
        try:
            self._call(self._store.clear, _prefix(identity), may_be_long=True)
        except StoreDownError:
            return Result(0, "down")
        return Result(0)

    def stats(self) -> dict[str, int]:
        with self._lock:
            counts = dict(self._counts)
        return self._store.stats() | counts | {"errors": self._breaker.errors, "up": self._breaker.up}

    def close(self) -> None:
        self._closed = True
        if self._owned:
            self._store.close()
        while self._pools:
            self._store.unregister(self._pools.pop())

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
            self._counts.update(amounts)

    def _ask(self, method: Callable[..., list[bool]], keys: list[str]) -> tuple[list[bool], Fault | None]:
        present: list[bool] = []
        try:
            for batch in _batches(keys, BATCH_KEYS):
                present += self._call(method, keys[batch])
        except StoreDownError:
            return present + [False] * (len(keys) - len(present)), "down"
        return present, None

    def _move(self, move: Callable[[list[str], Spans], Result], keys: list[str], given: ArrayLike) -> Result:
        if not keys:
            return Result(0)
        spans = _checked(given, len(keys))
        for batch in _batches(keys, max(1, min(BATCH_KEYS, _BATCH_BYTES // object_bytes(spans)))):
            try:
                result = move(keys[batch], spans[batch])
            except StoreDownError:
                result = Result(0, "down")
            if result.fault:
                return Result(batch.start + result.pages, result.fault)
        return Result(len(keys))

    def _read(self, keys: list[str], spans: Spans) -> Result:
        page_bytes = object_bytes(spans)
        sizes = self._call(self._checked.read, keys, spans)
        good = [size == page_bytes for size in sizes]
        corrupt = [
            key for key, size, ok in zip(keys, sizes, good, strict=True) if size is not None and not ok
        ]
        pages = _leading(good)
        self._count(read_pages=pages, read_bytes=pages * page_bytes, corrupt_pages=len(corrupt))
        if corrupt:
            with suppress(StoreDownError):
                self._call(self._store.delete, corrupt)
        if pages == len(keys):
            return Result(pages)
        return Result(pages, "missing" if sizes[pages] is None else "corrupt")

    def _write(self, keys: list[str], spans: Spans, overwrite: bool) -> Result:
        if overwrite:
            self._call(self._store.delete, keys)
        stored = np.array([False] * len(keys) if overwrite else self._call(self._store.contains, keys), bool)
        if (absent := np.flatnonzero(~stored)).size:
            keys, spans = [keys[i] for i in absent], spans[absent]
            stored[absent] = self._call(self._checked.write, keys, spans)
            written = int(stored[absent].sum())
            self._count(written_pages=written, written_bytes=written * object_bytes(spans))
        return Result(_leading(stored.tolist()), None if stored.all() else "dropped")


def _encode(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _prefix(identity: str) -> str:
    """Readable, and free of whatever a store might take for a pattern, a path or a hash tag."""
    readable = re.sub(r"[^A-Za-z0-9_-]", "_", identity[:24])
    return f"hicache:{FORMAT}:{readable}-{hashlib.sha256(_encode(identity)).hexdigest()[:16]}:"


def _batches(keys: list[str], size: int) -> Iterator[slice]:
    """Consecutive batches, none of which holds a key twice."""
    start = 0
    while batch := keys[start : start + size]:
        while len(set(batch)) < len(batch):
            del batch[len(set(batch)) :]
        yield slice(start, start + len(batch))
        start += len(batch)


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


def _leading(flags: Sequence[bool]) -> int:
    return next((i for i, flag in enumerate(flags) if not flag), len(flags))


def _found(present: list[bool], fault: Fault | None) -> Result:
    return Result(_leading(present), fault, tuple(present))
