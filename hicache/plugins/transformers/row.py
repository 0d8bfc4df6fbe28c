"""One prompt of a batch, without its padding: what has been computed of it, and how much of that is kept.

Its lease is suspended except while pages are copied. So a batch of any size needs one of `max_running`
places, and room for one row at a time.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

from hicache import CacheFullError, HiCache, Hit, Lease
from hicache.plugins.transformers import pages
from hicache.plugins.transformers.layers import PAGED, Tensors, joined


class Row:
    """`tensors` is the state after `done` tokens. Only as many as fit in the cache are kept."""

    def __init__(self, cache: HiCache, prompt: Tensor, salt: str | None, adapter: str | None) -> None:
        self._cache, self._salt, self._adapter = cache, salt, adapter
        self.prompt = prompt
        self.hit = Hit(0, {"device": 0, "host": 0, "store": 0})
        self.tensors: Tensors = {}
        self.done = 0
        self._last_edge = min(len(prompt) - 1, cache.max_tokens) // cache.page_size * cache.page_size
        self._lease: Lease | None = None  # It is `None` again once nothing more can be kept.
        self._kept: list[int] = []
        self._unkept: list[int] = []

    @property
    def keeps(self) -> bool:
        return self._lease is not None

    def open(self, others: Sequence["Row"]) -> list["Row"]:
        """Read the hit, and return those of `others` that would compute this row's next page too."""
        lease = self._enter(follow=False)
        try:
            lease.resume()
            lease.wait()
            self.tensors = pages.read(self._cache, lease) if lease.length else {}
        except CacheFullError:
            self.drop()
            return []
        self.hit, self.done = lease.hit, lease.length
        self._kept = self.prompt[: self.done].tolist()
        followers = [row for row in others if self._shares(row, self.done + self._cache.page_size)]
        # Their prompts show the tree where they part from this one, so it keeps windows and state there.
        for row in followers:
            row._enter(follow=True).suspend()
        lease.suspend()
        return followers

    def next_stop(self) -> int | None:
        """The next place in the prompt at which recurrent state is to be kept."""
        if self._lease is None or self.done >= self._last_edge:
            return None
        page_size = self._cache.page_size
        step = max(1, self._cache.max_step_tokens // page_size) * page_size
        return min(self._lease.next_boundary or self._last_edge, self._last_edge, self.done + step)

    def append(self, tokens: Sequence[int], tensors: Tensors) -> None:
        """Take the keys and values of more tokens, and the recurrent state after them."""
        self.tensors = joined(self.tensors, tensors)
        self.done += len(tokens)
        self._unkept += tokens

    def trim(self) -> None:
        """Forget all but what may still be written, once the model's own cache has a copy."""
        may_grow = self.keeps and self.done < self._cache.max_tokens
        self.tensors = {place: t.clone() for place, t in self._unwritten().items()} if may_grow else {}

    def save(self) -> None:
        """Commit the pages that have been filled."""
        lease, page_size = self._lease, self._cache.page_size
        end = min(self.done, self._cache.max_tokens) // page_size * page_size
        count = end - len(self._kept)
        # Recurrent state is that of the last token, so it can be kept only on a boundary.
        if lease is None or not count or (lease.next_boundary is not None and end != self.done):
            return
        with contextlib.suppress(CacheFullError):
            lease.resume()
            lease.wait()
            # Other rows may have pushed the earlier pages out meanwhile.
            is_whole = lease.length == len(self._kept)
            if is_whole and pages.write(self._cache, lease, self._unkept[:count], self._unwritten()):
                self._kept += self._unkept[:count]
                del self._unkept[:count]
                lease.suspend()
                return
        self.drop()

    def finish(self) -> None:
        """Only a lease that ends while it runs teaches the eviction policy, and renews its stored pages."""
        if self._lease is not None:
            # That is not worth loading the row again.
            in_memory = self._cache.peek([*self._kept, 0], salt=self._salt, adapter=self._adapter)
            if in_memory == len(self._kept):
                with contextlib.suppress(CacheFullError):
                    self._lease.resume()
                    self._lease.wait()
        self.drop()

    def drop(self) -> None:
        if self._lease is not None:
            self._lease.close()
            self._lease = None

    def _enter(self, *, follow: bool) -> Lease:
        if self._lease is None:
            tokens = self.prompt[: self._cache.max_tokens]
            self._lease = self._cache.lease(tokens, salt=self._salt, adapter=self._adapter, follow=follow)
        return self._lease

    def _shares(self, other: "Row", length: int) -> bool:
        if self._salt != other._salt or length > min(self._last_edge, other._last_edge):
            return False
        return torch.equal(self.prompt[:length], other.prompt[:length])

    def _unwritten(self) -> Tensors:
        count = len(self._unkept)
        return {place: t[len(t) - count :] if place[1] in PAGED else t for place, t in self.tensors.items()}
