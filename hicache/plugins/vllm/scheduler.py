"""The scheduler's side: an index of the workers' host tier, and a lease for each request.

A hit is offered to vLLM only once it is in host memory, so no fault of a store ever reaches vLLM. A request
that cannot be followed, for want of room or of its blocks, goes on without the cache.

All of this runs on the scheduler's thread. So a prompt is saved as it is computed, but a reply only every
few pages and at its end, and a step in which nothing is due does next to nothing.
"""

import uuid
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import Any, NamedTuple

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_manager import KVCacheManager
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.kv_cache_interface import KVCacheConfig
from vllm.v1.request import Request, RequestStatus

from hicache import HostIndex, PolicyKeeper
from hicache.plugins.vllm.config import Adapters, Options, log
from hicache.plugins.vllm.events import Announcer
from hicache.plugins.vllm.groups import read_parts, saves_only_prompts
from hicache.plugins.vllm.hints import Retention
from hicache.plugins.vllm.in_flight import OrdersInFlight
from hicache.plugins.vllm.messages import Completions, Orders, Pool
from hicache.plugins.vllm.naming import Naming
from hicache.plugins.vllm.saves import Saver, Tables
from hicache.plugins.vllm.tracks import Prompts, Track

_MOST_PREFETCHES = 256
_MOST_UNSAVED_TOKENS = 256  # Of a reply. A preemption loses them.
_NO_ERRORS = (None, "missing", "cancelled")


class _Ending(NamedTuple):
    """A request that vLLM has finished, whose last pages the next step saves."""

    track: Track
    end: int
    tables: Tables | None
    hold: int


class SchedulerSide:
    def __init__(
        self,
        config: VllmConfig,
        cache: KVCacheConfig,
        options: Options,
        manager: KVCacheManager,
        pools: Sequence[Pool],
        identity: Naming | str | None,
    ) -> None:
        """Without an identity, no store is used."""
        self.pools = pools
        self.counts: Counter[str] = Counter()
        self.in_flight = OrdersInFlight(manager.block_pool, len(pools), bool(options.stores))
        self._manager = manager
        self._stores = options.stores
        self._page_size, self._parts = read_parts(cache, config)
        self._recurrent = any(part.kind == "recurrent" for part in self._parts)
        self._only_prompts = saves_only_prompts(cache)
        self._lookahead = config.num_hash_lookahead_tokens
        # A save comes before vLLM frees a window's block, even if a step accepts all of its drafts.
        unsaved = self._floor(int(min(_MOST_UNSAVED_TOKENS, *(part.stays for part in self._parts))))
        self._save_every = max(self._page_size, unsaved) - 1 - config.num_speculative_tokens
        self.announcer = self._make_announcer(config)
        self.index = self._make_index(config, options)
        self._capacity_tokens = self.index.free_tokens
        self._prompts = Prompts(self.index, self._lookahead)
        step_tokens = config.scheduler_config.max_num_batched_tokens
        self._saver = Saver(self.index, self.in_flight, manager.block_pool, self._parts, step_tokens)
        self._retention = Retention(self.index)
        self._adapters = Adapters()
        self._tracks: dict[str, Track] = {}
        self._admitted: dict[str, Track] = {}
        self._endings: list[_Ending] = []
        self._keeper: PolicyKeeper | None = None
        self._naming = identity if isinstance(identity, Naming) else None
        if isinstance(identity, str):
            self._start_storing(identity)
        self._adopt_name()

    @property
    def identity(self) -> Naming | str | None:
        """What the side that follows this one goes on with."""
        return self._naming or self.index.identity

    @property
    def has_work(self) -> bool:
        self.in_flight.gather()
        return bool(self._endings or self.in_flight.open_orders)

    def arrive(self, request: Request) -> None:
        """Start the prefetch, unless the queue would then crowd the running requests out of the host tier."""
        # Token ids do not name embeddings, and a streaming session takes tokens back.
        if request.prompt_embeds is not None or request.resumable:
            return
        adapter = request.lora_request and self._adapters.identity(request.lora_request.lora_path)
        if request.lora_request and not adapter:
            return
        self._adopt_name()
        track = self._tracks[request.request_id] = Track(request, adapter)
        if request.kv_hints:
            self._retention.arrive(request)
        if (
            (limit := self._limit(request))
            and self.index.free_tokens - request.num_tokens >= self._capacity_tokens // 2
            and len(self._tracks) <= self.index.max_running // 2
        ):
            self._prompts.open(track, limit)

    def match(self, request: Request, computed: int) -> int | None:
        """How many tokens after `computed` are ready to load, or `None` while the store is being read."""
        track = self._tracks.get(request.request_id)
        if not track or computed >= (limit := self._limit(request)):
            return 0
        if self._endings and not self._recurrent:
            self._save_endings()  # This may be the next turn of one of them.
        if not (lease := track.lease):
            lease = self._prompts.open(track, limit)
        else:
            lease.resume()
            if lease.ready or lease.blocked:
                lease = self._prompts.catch_up(track, limit)
        if self._recurrent and lease.ready and lease.length and not self._has_snapshots(track):
            # A lease does not hold its snapshot, and this one's has been evicted since.
            lease.suspend()
            lease.resume()
        if not lease.ready:
            return 0 if lease.blocked else None
        return lease.length - computed if computed < lease.length <= limit else 0

    def admit(self, request: Request, tables: Tables, tokens: int) -> None:
        """Load the last `tokens` of the hit into the blocks that vLLM has now allocated."""
        if not (track := self._tracks.get(request.request_id)):
            return
        self._admitted[request.request_id] = track
        track.due, track.has_run = 0, False
        if not (lease := track.lease) or not lease.ready:
            return
        if not track.counted:
            track.counted = True
            self._count_hit(track, tokens)
        elif tokens:
            self.counts["resumed_tokens"] += tokens
        if not tokens:
            return
        end = lease.length
        for part in self._parts:
            host = lease.blocks(part.name)[-(tokens // self._page_size) :]
            blocks = self._saver.blocks(part, tables, end - len(host) * self._page_size, end)
            device = [block.block_id for block in blocks]
            if not all(device):  # vLLM has no block for the pages of a window that it does not read.
                device, host = list(compress(device, device)), list(compress(host, device))
            if device:
                self.in_flight.load(request.request_id, part.name, device, host)

    def tiers(self, request: Request, tokens: int) -> dict[str, int]:
        """Where the last `tokens` of a hit came from."""
        lease = self._tracks[request.request_id].lease
        stored = min(tokens, lease.hit.by_tier["store"]) if lease else 0
        return {"host": tokens - stored, "store": stored}

    def step(self, output: SchedulerOutput) -> Orders:
        """Order the saves that are due, of all that this step completes."""
        for name in output.preempted_req_ids or ():
            self._note_preemption(name)
        if self._endings:
            self._save_endings()
        if self._recurrent:
            self._save_offered(output)
        else:
            for track in [t for t in self._admitted.values() if t.request.num_computed_tokens >= t.due]:
                self._save_computed(track, output.num_scheduled_tokens)
        idle = not output.total_num_scheduled_tokens
        if self._naming:
            self._adopt_name()
        if idle or len(self._tracks) > len(self._admitted):
            self.index.poll()  # A queued request's lease may have a deadline, or wait for room.
        orders = self.in_flight.take(idle=idle)
        if self.announcer:
            self.announcer.note_orders(orders)
        return orders

    def report(self, news: Completions, failed: set[str]) -> None:
        for done in news.items:
            if done.fault not in _NO_ERRORS:
                self.counts[f"errors.{done.fault}"] += 1
        self.in_flight.report(news.items)
        if self.announcer:
            self.announcer.note_completions(news.items)
        if news.weights_changed:
            log.warning("hicache: the weights changed with no reset of the connector, so it resets itself")
            self.forget(new_identity=True)
        elif news.backup_failed:
            log.error("hicache: a copy from the device failed, so the host tier is emptied")
            self.forget(new_identity=False)
        for name in failed:
            if track := self._tracks.pop(name, None):
                self._admitted.pop(name, None)
                self._retention.take(track.request)
                track.close()
        self.index.poll()

    def finish(self, request: Request) -> None:
        """The copies wait for the next step, so that they can be dropped if the device sleeps first."""
        if not (track := self._tracks.pop(request.request_id, None)):
            return
        self._admitted.pop(request.request_id, None)
        end = self._savable(request, request.num_computed_tokens - request.num_in_flight_tokens)
        if end > track.tried and self._recurrent and request.num_output_tokens:
            # vLLM names the state at the end of a reply only as it frees the request.
            self._endings.append(_Ending(track, end, None, self.in_flight.hold([])))
        elif end > track.tried and track.has_run:
            tables = [list(table) for table in self._manager.get_blocks(request.request_id).blocks]
            blocks = [b for part in self._parts for b in self._saver.blocks(part, tables, track.saved, end)]
            self._endings.append(_Ending(track, end, tables, self.in_flight.hold(blocks)))
        else:
            self._end(track)

    def drop_endings(self) -> None:
        """The device no longer has what finished requests left unsaved."""
        while self._endings:
            ending = self._endings.pop()
            self.in_flight.release(ending.hold)
            self._end(ending.track)

    def forget(self, *, new_identity: bool) -> None:
        """Empty the host tier. With a new identity, the store's pages are given up for good too.

        That is for weights that may have changed in memory: no files vouch for what they compute.
        """
        if new_identity:
            self._naming = None
            self.index.set_identity(str(uuid.uuid4()))
        else:
            self.index.forget()
        for track in [*self._tracks.values(), *(ending.track for ending in self._endings)]:
            self._retention.take(track.request)
            track.close()
        self._tracks, self._admitted = {}, {}
        self.drop_endings()
        self.in_flight.mark_forgotten(new_identity=new_identity)
        self.index.poll()
        if self.announcer and new_identity:
            self.announcer.start_over(tell=True)

    def close(self) -> None:
        if self._keeper:
            self._keeper.close()

    def _make_index(self, config: VllmConfig, options: Options) -> HostIndex:
        pool = min(self.pools, key=lambda pool: pool.blocks)
        policy: dict[str, Any] = (
            {"eviction_policy": options.eviction_policy} if options.eviction_policy else {}
        )
        index = HostIndex(
            None,
            {p.name: p.reach * self._page_size + 1 if p.kind == "window" else p.kind for p in self._parts},
            self.in_flight.mailbox,
            host_blocks=pool.blocks,
            block_bytes=pool.block_bytes,
            page_size=self._page_size,
            lookahead=self._lookahead,
            write_policy=options.write_policy,
            prefetch_policy=options.prefetch_policy,
            max_running=2 * (config.scheduler_config.max_num_seqs + _MOST_PREFETCHES),
            listener=self.announcer.listen if self.announcer else None,
            **policy,
        )
        log.info("hicache: %d host blocks per worker, pages of %d tokens", pool.blocks, self._page_size)
        if index.max_tokens < self._floor(config.model_config.max_model_len):
            log.warning(
                "hicache: host_size is %r, so only the first %d tokens of a sequence are kept, of up to %d; "
                "raise it to keep them all",
                *(options.host_size, index.max_tokens, config.model_config.max_model_len),
            )
        return index

    def _make_announcer(self, config: VllmConfig) -> Announcer | None:
        if not (config.kv_events_config and config.kv_events_config.enable_kv_cache_events):
            return None
        if not (full := next((part for part in self._parts if part.kind == "full"), None)):
            log.warning("hicache: KV events follow full attention, and this model has none, so it sends none")
            return None
        return Announcer(self._manager, full, self._page_size, len(self.pools), bool(self._stores))

    def _adopt_name(self) -> None:
        if self._naming and self._naming.has_ended:
            identity, self._naming = self._naming.result(), None
            if identity:
                self._start_storing(identity)

    def _start_storing(self, identity: str) -> None:
        self.index.start_storing(identity)
        self._keeper = PolicyKeeper(self.index, self._stores)

    def _floor(self, tokens: int) -> int:
        return tokens - tokens % self._page_size

    def _savable(self, request: Request, computed: int) -> int:
        """Where the pages with a key end. Beyond the known tokens lie drafts, which may yet be rejected."""
        known = request.num_prompt_tokens if self._only_prompts else request.num_tokens
        return self._floor(max(0, min(computed, known - self._lookahead)))

    def _limit(self, request: Request) -> int:
        """The longest hit that a request can take."""
        return 0 if request.skip_reading_external_kv else self._savable(request, request.num_tokens - 1)

    def _has_snapshots(self, track: Track) -> bool:
        return all(track.lease and track.lease.blocks(p.name) for p in self._parts if p.kind == "recurrent")

    def _count_hit(self, track: Track, tokens: int) -> None:
        assert track.lease
        hit = track.lease.hit
        stored = min(tokens, hit.by_tier["store"])
        self.counts["hit_tokens.host"] += tokens - stored
        self.counts["hit_tokens.store"] += stored
        if hit.miss_reason:
            self.counts[f"misses.{hit.miss_reason}"] += 1
        self._announce(track, 0, hit.by_tier["store"])

    def _announce(self, track: Track, start: int, stored: int = 0) -> None:
        if self.announcer and track.lease and track.lease.ready:
            self.index.poll()  # What has left the host tier comes first, since it may be back among these.
            pages = self.index.hashes(track.lease, start)
            self.announcer.announce(track.request, start // self._page_size, pages, stored // self._page_size)

    def _note_preemption(self, name: str) -> None:
        track = self._tracks.get(name)
        if track and track.request.status == RequestStatus.PREEMPTED:
            self._admitted.pop(name, None)
            track.tried, track.has_run = 0, False
            if track.lease:
                track.lease.suspend()

    def _save_computed(self, track: Track, scheduled: dict[str, int]) -> None:
        request = track.request
        if request.status != RequestStatus.RUNNING:
            return
        track.has_run = True
        computed = request.num_computed_tokens + scheduled.get(request.request_id, 0)
        if (end := self._savable(request, computed)) > track.tried:
            self._save(track, end, self._manager.get_blocks(request.request_id).blocks)
        if computed >= request.num_tokens:
            track.due = (computed if self._only_prompts else track.tried) + self._save_every

    def _save_offered(self, output: SchedulerOutput) -> None:
        """Recurrent state can be saved only where vLLM has taken a snapshot."""
        for name, offers in output.kv_connector_block_state.boundary_state_offloads.items():
            for end in sorted({end for _, _, end in offers}):
                track = self._tracks.get(name)
                if track and track.tried < end == self._savable(track.request, end):
                    self._save(track, end, self._manager.get_blocks(name).blocks)

    def _save_endings(self) -> None:
        endings, self._endings = self._endings, []
        for track, end, tables, hold in endings:
            # A block that is found by its hash may be one that this step fills.
            self._save(track, end, tables, is_computed=tables is not None)
            self.in_flight.release(hold)
            self._end(track)

    def _save(self, track: Track, end: int, tables: Tables | None, *, is_computed: bool = False) -> None:
        lease, request = track.lease, track.request
        # Other requests may have saved what vLLM's own hit has beyond ours, or what an earlier try did not.
        if not lease or not lease.ready or lease.length < (track.tried or request.num_computed_tokens):
            lease = self._prompts.catch_up(track, end)
        track.tried = end
        if lease.ready:
            start = lease.length
            self.counts["saved_tokens"] += self._saver.save(
                lease, request, end, tables, is_computed=is_computed
            )
            self._announce(track, start)

    def _end(self, track: Track) -> None:
        if (pins := self._retention.take(track.request)) and track.saved:
            self._retention.pin(pins, self._prompts.of(track, track.saved))
        if track.lease:
            track.lease.close(output_tokens=track.request.num_output_tokens)
