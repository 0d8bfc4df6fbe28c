"""The scheduler's side: an `Index` whose top tier is the workers' host tier, and a lease for each request.

A hit is offered to vLLM only once it is in host memory, so no fault of a store ever reaches vLLM. A request
that cannot be followed, for want of room or of its blocks, goes on without the cache.
"""

import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.v1.core.block_pool import BlockPool
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from hicache import (
    CacheFullError,
    FullAttention,
    Index,
    Lease,
    ModelSpec,
    PolicyKeeper,
    RecurrentState,
    SlidingWindow,
)
from hicache.plugins.vllm.config import Adapters, Options, log
from hicache.plugins.vllm.groups import Part, read_parts
from hicache.plugins.vllm.in_flight import OrdersInFlight
from hicache.plugins.vllm.messages import Completions, Orders, Pool

_MOST_PREFETCHES = 256
_TOP_PRIORITY = 2**31 - 1
_NO_ERRORS = (None, "missing", "cancelled")


@dataclass(eq=False)
class Track:
    """What we know of one of vLLM's requests."""

    request: Request
    adapter: str | None
    lease: Lease | None = None
    tried: int = 0
    """How far a save was attempted."""
    counted: bool = False


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        options: Options,
        blocks: BlockPool,
        pools: Sequence[Pool],
        identity: str,
    ) -> None:
        self.pools = pools
        self.counts: Counter[str] = Counter()
        self.in_flight = OrdersInFlight(blocks, len(pools), bool(options.stores))
        self._blocks = blocks
        self._page_size, self._parts = read_parts(cache, config)
        self._recurrent = any(part.kind == "recurrent" for part in self._parts)
        self._adapters = Adapters()
        self._tracks: dict[str, Track] = {}
        self._ending: list[Track] = []
        pool = min(pools, key=lambda pool: pool.blocks)
        components = {part.name: _stand_in(part, self._page_size, pool) for part in self._parts}
        policy: dict[str, Any] = (
            {"eviction_policy": options.eviction_policy} if options.eviction_policy else {}
        )
        self.index = Index(
            ModelSpec(identity, components),
            self.in_flight.mailbox,
            device_blocks=pool.blocks,
            page_size=self._page_size,
            write_policy=options.write_policy,
            prefetch_policy=options.prefetch_policy,
            max_running=2 * (config.scheduler_config.max_num_seqs + _MOST_PREFETCHES),
            max_step_tokens=config.model_config.max_model_len,
            stall_s=0,
            **policy,
        )
        self.keeper = PolicyKeeper(self.index, options.stores)
        self._capacity_tokens = self.index.free_tokens
        self._chunk_tokens = self._floor(config.scheduler_config.max_num_batched_tokens) + self._page_size
        log.info("hicache: %d host blocks per worker, pages of %d tokens", pool.blocks, self._page_size)
        if self.index.max_tokens < self._floor(config.model_config.max_model_len):
            log.warning(
                "hicache: host_size is %r, so only the first %d tokens of a sequence are kept, of up to %d; "
                "raise it to keep them all",
                *(options.host_size, self.index.max_tokens, config.model_config.max_model_len),
            )

    def arrive(self, request: Request) -> None:
        """Start the prefetch, unless the queue would then crowd the running requests out of the host tier."""
        # Token ids do not name embeddings, and a streaming session takes tokens back.
        if request.prompt_embeds is not None or request.resumable:
            return
        adapter = request.lora_request and self._adapters.identity(request.lora_request.lora_path)
        if request.lora_request and not adapter:
            return
        track = self._tracks[request.request_id] = Track(request, adapter)
        roomy = self.index.free_tokens - request.num_tokens >= self._capacity_tokens // 2
        if (
            roomy
            and len(self._tracks) <= self.index.max_running // 2
            and not request.skip_reading_external_kv
        ):
            self._open(track, request.num_tokens - 1)

    def match(self, request: Request, computed: int) -> int | None:
        """How many tokens after `computed` are ready to load, or `None` while the store is being read."""
        track = self._tracks.get(request.request_id)
        limit = self._floor(request.num_tokens - 1)
        if not track or request.skip_reading_external_kv or computed >= limit:
            return 0
        lease = track.lease or self._open(track, limit)
        lease.resume()
        if lease.blocked or lease.ready:
            lease = self._catch_up(track, limit)
        if lease.ready and not all(lease.blocks(part.name) for part in self._parts) and lease.length:
            # A lease does not hold its snapshot, and this one's has been evicted since.
            lease.suspend()
            lease.resume()
        if not lease.ready:
            return 0 if lease.blocked else None
        return lease.length - computed if computed < lease.length <= limit else 0

    def admit(self, request: Request, tables: Sequence[list[int]], tokens: int) -> None:
        """Load the last `tokens` of the hit into the blocks that vLLM has now allocated."""
        track = self._tracks.get(request.request_id)
        if not track or not track.lease or not track.lease.ready:
            return
        lease, end = track.lease, track.lease.length // self._page_size
        if not track.counted:
            track.counted = True
            self.counts.update({f"hit_tokens.{tier}": n for tier, n in self.tiers(request, tokens).items()})
            if lease.hit.miss_reason:
                self.counts[f"misses.{lease.hit.miss_reason}"] += 1
        elif tokens:
            self.counts["resumed_tokens"] += tokens
        for part in self._parts if tokens else ():
            host = lease.blocks(part.name)[-(tokens // self._page_size) :]
            device = [tables[part.group][part.position(page)] for page in range(end - len(host), end)]
            if any(device):
                self.in_flight.load(request.request_id, part.name, *_present(device, host))

    def tiers(self, request: Request, tokens: int) -> dict[str, int]:
        """Where the last `tokens` of a hit came from."""
        lease = self._tracks[request.request_id].lease
        stored = min(tokens, lease.hit.by_tier["store"]) if lease else 0
        return {"host": tokens - stored, "store": stored}

    def step(self, output: SchedulerOutput) -> Orders:
        """Order the saves of all that this step completes."""
        for name in output.preempted_req_ids or ():
            track = self._tracks.get(name)
            if track and track.lease and track.request.status == RequestStatus.PREEMPTED:
                track.lease.suspend()
                track.tried = 0
        state = output.kv_connector_block_state
        if self._recurrent:
            for name, offers in state.boundary_state_offloads.items():
                for end in sorted({end for _, _, end in offers if end == self._floor(end)}):
                    if (track := self._tracks.get(name)) and end > track.tried:
                        self._save(track, end, state.get_block_ids(name))
        else:
            for name, scheduled in output.num_scheduled_tokens.items():
                if track := self._tracks.get(name):
                    # Beyond the known tokens lie drafts, which may yet be rejected.
                    request = track.request
                    end = self._floor(min(request.num_computed_tokens + scheduled, request.num_tokens))
                    if end > track.tried:
                        self._save(track, end, state.get_block_ids(name))
        while self._ending:
            track = self._ending.pop()
            end = self._floor(track.request.num_computed_tokens - track.request.num_in_flight_tokens)
            if end > track.tried:
                self._save(track, end, None)
            _close(track)
        self.index.poll()
        return replace(self.in_flight.take(), idle=not output.total_num_scheduled_tokens)

    def report(self, news: Completions, failed: set[str]) -> None:
        self.counts.update(f"errors.{done.fault}" for done in news.items if done.fault not in _NO_ERRORS)
        self.in_flight.report(news.items)
        if news.weights_changed:
            log.warning("hicache: the weights changed with no reset of the connector, so it resets itself")
            self.forget(new_identity=True)
        elif news.backup_failed:
            log.error("hicache: a copy from the device failed, so the host tier is emptied")
            self.forget(new_identity=False)
        for name in failed & self._tracks.keys():
            _close(self._tracks.pop(name))
        self.index.poll()

    def finish(self, request: Request) -> None:
        if track := self._tracks.pop(request.request_id, None):
            if self._recurrent and request.num_output_tokens:
                # vLLM names the state at the end of a reply only as it frees the request.
                self._ending.append(track)
            else:
                _close(track)

    def forget(self, *, new_identity: bool) -> None:
        """Empty the host tier. With a new identity, the store's pages are given up for good too.

        That is for weights that may have changed in memory: no files vouch for what they compute.
        """
        identity = self.index.spec.identity
        self.index.set_identity(str(uuid.uuid4()))
        if not new_identity:
            self.index.set_identity(identity)
        for track in [*self._tracks.values(), *self._ending]:
            _close(track)
        self._tracks, self._ending = {}, []
        self.in_flight.mark_forgotten(new_identity=new_identity)

    def _floor(self, tokens: int) -> int:
        return tokens - tokens % self._page_size

    def _prompt(self, track: Track, tokens: int) -> dict[str, Any]:
        request = track.request
        length = min(tokens, self.index.max_tokens)
        media = {item.mm_position.offset: item.identifier for item in request.mm_features or ()}
        return {
            "tokens": request.all_token_ids[:length],
            "salt": request.cache_salt,
            "adapter": track.adapter,
            "media": {position: digest for position, digest in media.items() if position < length},
        }

    def _open(self, track: Track, limit: int) -> Lease:
        _close(track)
        priority = max(-_TOP_PRIORITY, min(_TOP_PRIORITY, -track.request.priority))  # vLLM's lowest is first.
        prompt = self._prompt(track, track.request.num_tokens)
        track.lease = self.index.lease(**prompt, max_hit=limit, priority=priority)
        return track.lease

    def _catch_up(self, track: Track, limit: int) -> Lease:
        """A lease on all that the host tier has by now. It waits for no store."""
        lease = track.lease
        # A boundary beyond the limit says nothing of those before it, which may lack their state.
        resident = self.index.peek(**self._prompt(track, limit))
        return lease if lease and lease.ready and lease.length >= resident else self._open(track, resident)

    def _save(self, track: Track, end: int, tables: Sequence[list[int]] | None) -> None:
        lease, request = track.lease, track.request
        if not (lease and lease.ready and lease.length == track.tried > 0):
            lease = self._catch_up(track, end)
        track.tried = end
        if not lease.ready:
            return
        if self._recurrent:
            if self._extend(lease, request, end, tables):
                # vLLM has chosen this boundary. Left alone, the lease would roll its snapshot on to the next.
                lease.suspend()
                lease.resume()
            return
        # In chunks, since a step takes blocks for all its window pages, and vLLM's own hit may be long.
        while self._extend(
            lease, request, min(end, lease.length + min(self._chunk_tokens, self.index.free_tokens)), tables
        ):
            pass

    def _extend(self, lease: Lease, request: Request, end: int, tables: Sequence[list[int]] | None) -> bool:
        """Back up the pages from the lease's end to `end`, and return whether that was possible."""
        start = lease.length
        if not start < end <= self.index.max_tokens:
            return False
        pages = range(start // self._page_size, end // self._page_size)
        sources = {part.name: self._sources(request, part, pages, tables) for part in self._parts}
        for part in self._parts:
            if all(blocks := sources[part.name]):
                continue
            if self._recurrent or part.kind == "full":
                return False
            # vLLM's own hit ran past ours, and it holds only the last window of that.
            last_gone = pages.stop - 1 - blocks[::-1].index(0)
            lease.keep_from((last_gone + 1 + part.reach) * self._page_size)
        try:
            step = self.index.prepare([lease], [end - start])
        except CacheFullError:
            return False
        for part in self._parts:
            if part.kind != "recurrent" and any(device := sources[part.name]):
                self.in_flight.back_up(part.name, *_present(device, lease.blocks(part.name)[-len(device) :]))
        step.commit([request.all_token_ids[start:end]])
        self.in_flight.gather(sources)
        self.counts["saved_tokens"] += end - start
        return True

    def _sources(
        self, request: Request, part: Part, pages: range, tables: Sequence[list[int]] | None
    ) -> list[int]:
        """vLLM's blocks for the pages that the index may keep, with 0 for one that is gone."""
        if self._recurrent and part.kind != "full":
            pages = pages[-part.reach :]
        if tables and part.kind != "recurrent":
            return [tables[part.group][part.position(page)] for page in pages]
        # A state's place in the table proves nothing about the tokens that it has seen. Its hash does.
        hashes_each = self._page_size // part.stride // self._blocks.hash_block_size
        hashes = (request.block_hashes[(part.position(page) + 1) * hashes_each - 1] for page in pages)
        found = (self._blocks.get_cached_block(block_hash, [part.group]) for block_hash in hashes)
        return [blocks[0].block_id if blocks else 0 for blocks in found]


def _close(track: Track) -> None:
    if track.lease:
        track.lease.close()
    track.lease = None


def _present(device: list[int], host: list[int]) -> tuple[list[int], list[int]]:
    """Both lists, without the pages that vLLM has no block for."""
    return list(compress(device, device)), list(compress(host, device))


def _stand_in(part: Part, page_size: int, pool: Pool) -> FullAttention | SlidingWindow | RecurrentState:
    """A component that takes one block to a page or snapshot, as the workers' does."""
    if part.kind == "recurrent":
        return RecurrentState(layers=1, tensors={"state": ((1,), torch.uint8)})
    tensors = {"token": ((-(-pool.block_bytes // page_size),), torch.uint8)}
    if part.kind == "full":
        return FullAttention(layers=1, tensors=tensors)
    return SlidingWindow(window=part.reach * page_size + 1, layers=1, tensors=tensors)
