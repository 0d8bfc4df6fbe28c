"""A stand-in for a model, whose pages are a few bytes a token. Long workloads then run on the real tiers.

Each token's rows hold a digest of its prefix, salted by component and layer. Every byte of a hit is checked
before the request goes on.
"""

import secrets
import time
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from hicache import (
    CacheFullError,
    FullAttention,
    HiCache,
    HiCacheError,
    InputError,
    Lease,
    ModelSpec,
    RecurrentState,
    SlidingWindow,
)
from hicache.bench.workloads.chats import Tokens, Turn, Workload
from hicache.bench.workloads.rounds import Reply

_DIGEST = {"digest": ((), torch.int32)}
_COMPONENTS = {
    "full": FullAttention(layers=[0, 1], tensors=_DIGEST),
    "window": SlidingWindow(window=1024, layers=[2, 3], tensors=_DIGEST),
    "state": RecurrentState(layers=[4, 5], tensors={"digest": ((256,), torch.int32)}),
}
_CHUNK_TOKENS = 2048


class SyntheticModel:
    """Has what a workload needs of `hicache.engine.Model`."""

    device = torch.device("cpu")
    dtype = torch.int32
    tokenizer = None
    vocab_size = 1 << 15
    context_length = 1 << 20

    def __init__(self, kinds: str) -> None:
        names = {kind.strip().lower() for kind in kinds.split(",")}
        if not names <= _COMPONENTS.keys():
            raise InputError(f"--synthetic is {kinds!r}; join some of {', '.join(_COMPONENTS)} with commas")
        components = {name: component for name, component in _COMPONENTS.items() if name in names}
        self.name = f"synthetic pages ({', '.join(components)})"
        self.spec = ModelSpec("synthetic", components)

    def open_cache(self, **options: Any) -> HiCache:
        # These pages cost nothing to compute, so the policy "auto" would rightly never wait for a store.
        return HiCache(self.spec, **{"prefetch_policy": "wait_complete", **options})


class SyntheticTarget:
    """Serves one request at a time. A reply follows from its whole prompt."""

    def __init__(self, model: SyntheticModel, cache: HiCache, *, reuse: bool) -> None:
        self._model, self._cache = model, cache
        self._salt, self._max_hit = secrets.token_hex(8), None if reuse else 0
        self._weights = (
            np.random.default_rng(0).integers(1 << 31, size=model.context_length, dtype=np.int32) | 1
        )
        self._layers = [
            (name, layer, tensors["digest"].numpy(), zlib.crc32(f"{name} {layer}".encode()) >> 1)
            for name in model.spec.components
            for layer, tensors in cache.buffers(name).items()
        ]

    def send(self, turns: Sequence[Turn], workload: Workload) -> Iterator[Reply]:
        for turn in turns:
            sent, digests = time.perf_counter(), self._digests(turn.prompt)
            reply = np.random.default_rng(abs(int(digests[-1]))).integers(
                self._model.vocab_size, size=workload.output_len, dtype=np.int32
            )
            tokens = np.concatenate([turn.prompt, reply])
            digests = np.concatenate([digests, self._digests(reply, len(digests)) + digests[-1]])
            with self._cache.lease(turn.prompt, salt=self._salt, max_hit=self._max_hit) as lease:
                lease.wait()
                self._compute(lease, tokens[: len(turn.prompt)], digests)
                ttft_s = time.perf_counter() - sent
                self._compute(lease, tokens[:-1], digests)  # The last token is sampled, but never computed.
            # A model computes more slowly than a store writes. This one would overrun the write queue.
            self._cache.flush()
            yield Reply(turn, reply.tolist(), ttft_s, lease.hit.tokens, lease.hit.by_tier)

    def _digests(self, tokens: Tokens, start: int = 0) -> NDArray[np.int32]:
        return np.cumsum((tokens + 1) * self._weights[start : start + len(tokens)], dtype=np.int32)

    def _compute(self, lease: Lease, tokens: Tokens, digests: NDArray[np.int32]) -> None:
        size = self._cache.page_size
        while (start := lease.length) < len(tokens):
            end = min(len(tokens), start + _CHUNK_TOKENS, lease.next_boundary or len(tokens))
            try:
                step = self._cache.prepare([lease], [end - start])
            except CacheFullError:
                end = min(end, start + size)  # A window then slides, and frees pages as it goes.
                step = self._cache.prepare([lease], [end - start])
            resumes = 0 < start == lease.hit.tokens
            for name, layer, pool, salt in self._layers:
                if name == "state":
                    row = pool[int(step.rows[0])]
                    sound = not resumes or (row == digests[start - 1] ^ salt).all()
                    row[:] = digests[end - 1] ^ salt
                else:
                    table = step.tables(name)[layer]
                    first = int(table.starts[0])
                    pages = table.pages.numpy()[0, : (start - first) // size]
                    sound = not resumes or np.array_equal(pool[pages].ravel(), digests[first:start] ^ salt)
                    pool[np.divmod(table.slots.numpy(), size)] = digests[start:end] ^ salt
                if not sound:
                    raise HiCacheError(f"a hit had wrong bytes in {name}, layer {layer}: {lease.hit}")
            step.commit([tokens[start:end]])
            self._cache.poll()
