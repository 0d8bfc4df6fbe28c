"""An index that serves an engine's requests with no bytes, to learn which pages our policy would give up.

A page is named by a fingerprint of its prefix. Equal fingerprints of unequal prefixes can only misplace an
eviction. Time is the count of requests, so all ranks of an engine come to the same answers.
"""

import contextlib
import zlib
from collections import deque
from collections.abc import Callable, Hashable
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray

from hicache import CacheFullError, Event, FullAttention, Index, Lease, Mailbox, ModelSpec

_SPEC = ModelSpec("shadow", {"kv": FullAttention(layers=1, tensors={"kv": ((16,), torch.uint8)})})
_REQUEST_S = 0.1
_STEP_TOKENS = 1 << 16
_ODD = np.uint64(0x9E3779B97F4A7C15)


class Prefix(NamedTuple):
    """All that the fingerprints of later pages need to know of earlier ones."""

    pages: int
    total: int

    @classmethod
    def empty(cls, *namespace: str | None) -> "Prefix":
        return cls(0, zlib.crc32(ascii(namespace).encode()) << 32)


class Shadow:
    """`stamp` reads the engine's own clock."""

    def __init__(self, pages: int, page_size: int, running: int, stamp: Callable[[], float]) -> None:
        self._pages, self._page_size, self._stamp, self._requests = pages, page_size, stamp, 0
        self._weights = np.cumprod(np.full(page_size, _ODD))
        self._index = Index(
            _SPEC,
            Mailbox(),
            device_blocks=pages,
            page_size=page_size,
            max_running=running,
            max_step_tokens=_STEP_TOKENS,
            listener=self._note,
            clock=lambda: self._requests * _REQUEST_S,
        )
        self._leases: dict[Hashable, Lease] = {}
        self._kept: dict[bytes, int] = {}
        # The engine soon evicts what was dropped, so only the last two capacities' worth are remembered.
        self._dropped: deque[dict[int, float]] = deque([{}, {}], maxlen=2)

    def fingerprints(self, before: Prefix, tokens: ArrayLike) -> tuple[NDArray[np.int32], Prefix]:
        """One for each full page of `tokens`, and the prefix that ends with those pages."""
        values = np.asarray(tokens, np.int64).view(np.uint64)
        count = len(values) // self._page_size
        pages = values[: count * self._page_size].reshape(count, self._page_size) @ self._weights
        pages += np.arange(before.pages, before.pages + count, dtype=np.uint64)
        pages ^= pages >> np.uint64(32)
        totals = np.cumsum(pages * _ODD) + np.uint64(before.total)
        after = Prefix(before.pages + count, int(totals[-1])) if count else before
        return (totals >> np.uint64(33)).astype(np.int32), after

    def is_running(self, request: Hashable) -> bool:
        return request in self._leases

    def begin(self, request: Hashable, before: Prefix, prompt: ArrayLike) -> None:
        """Make room for a prompt, and hold it until `end`."""
        self._requests += 1
        tokens = self._stand_ins(before, prompt)
        lease = self._leases[request] = self._index.lease(tokens, max_hit=len(tokens))
        self._extend(lease, tokens[: len(tokens) - len(tokens) % self._page_size])

    def end(self, request: Hashable, before: Prefix, sequence: ArrayLike) -> None:
        """`sequence` is the prompt and the reply, whose length tells the policy much."""
        with self._leases.pop(request) as lease:
            self._extend(lease, self._stand_ins(before, sequence))

    def has_dropped(self, page: int, since: float) -> bool:
        """Whether the policy has given a page up after this time."""
        older, newer = self._dropped
        return newer.get(page, older.get(page, since)) > since

    def clear(self) -> None:
        """Forget the pages, and keep what was learned."""
        while self._leases:
            self._leases.popitem()[1].close()
        self._index.evict("device")

    def _stand_ins(self, before: Prefix, tokens: ArrayLike) -> NDArray[np.int32]:
        """Every token of a page is the page's fingerprint, which the index's events then give back."""
        values = np.asarray(tokens)[: self._index.max_tokens]
        pages = np.append(self.fingerprints(before, values)[0], np.int32(0))
        return np.repeat(pages, self._page_size)[: len(values)]

    def _extend(self, lease: Lease, tokens: NDArray[np.int32]) -> None:
        with contextlib.suppress(CacheFullError):  # The pages that do not fit are left to the engine's LRU.
            while lease.ready and len(step := tokens[lease.length :][:_STEP_TOKENS]):
                self._index.prepare([lease], [len(step)]).commit([step])
        self._index.poll()

    def _note(self, events: list[Event]) -> None:
        for event in events:
            if event.kind == "stored":
                pages = event.tokens[:: self._page_size]
                self._kept.update(zip(event.hashes, pages, strict=True))
                for dropped in self._dropped:
                    list(map(dropped.pop, pages, repeat(None)))
            else:
                if len(self._dropped[-1]) > self._pages:
                    self._dropped.append({})
                self._dropped[-1].update(zip(map(self._kept.pop, event.hashes), repeat(self._stamp())))
