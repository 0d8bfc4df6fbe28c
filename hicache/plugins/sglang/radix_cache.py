"""SGLang's own radix cache, which evicts first what hicache's policy would have evicted.

SGLang keeps its tree, its locks and its copies. Only the order of its leaves is ours, so no hit can be wrong.
"""

import dataclasses
from typing import Any, NamedTuple

from sglang.srt.mem_cache.registry import create_unified_radix_cache
from sglang.srt.mem_cache.unified_cache.unified_tree_core import get_and_increase_time_counter
from sglang.srt.mem_cache.unified_radix_cache import UnifiedRadixCache
from sglang.srt.runtime_context import get_memory

from hicache import InputError
from hicache.plugins.sglang.shadow import Prefix, Shadow

_SMALLEST_PAGE = 16
_LEAST_NODES = 64


def create_radix_cache(context: Any) -> Any:
    _require_served(context)
    # Its tree in Rust takes no strategy from outside.
    params = dataclasses.replace(context.params, tree_core_backend="python")
    cache = create_unified_radix_cache(dataclasses.replace(context, params=params), cache_class=RadixCache)
    cache.follow_policy()
    return cache


def _require_served(context: Any) -> None:
    memory, flag = get_memory(), "--radix-cache-backend hicache"
    if context.params.page_size < _SMALLEST_PAGE:
        raise InputError(
            f"--page-size is {context.params.page_size}, and {flag} needs at least {_SMALLEST_PAGE}; give 64"
        )
    if (policy := context.params.eviction_policy) != "lru":
        raise InputError(f"--radix-eviction-policy is {policy}, and {flag} is a policy too; drop one")
    if context.is_hybrid_swa and context.full_tokens_per_layer == 0:
        raise InputError(f"this model has no full attention, which is all that {flag} orders; drop it")
    for name in ("disable_radix_cache", "enable_lmcache", "enable_flexkv"):
        if getattr(memory, name):
            raise InputError(f"--{name.replace('_', '-')} does not go with {flag}; drop one")


class RadixCache(UnifiedRadixCache):
    _shadow: Shadow | None = None

    def follow_policy(self) -> None:
        """Call it once the host tier is attached."""
        tokens = self.token_to_kv_pool_allocator.size_full if self.supports_swa() else None
        tokens = tokens or self.token_to_kv_pool_allocator.size
        if self.cache_controller is not None and get_memory().hicache_host_memory_mode != "buffer_only":
            host_tokens = self.cache_controller.mem_pool_host.size
            # Under write-through, the host has a copy of what the device has.
            tokens = tokens + host_tokens if self.is_write_back else max(tokens, host_tokens)
        pages, running = tokens // self.page_size, self.req_to_token_pool.size
        self._node_tokens = max(1, pages // _LEAST_NODES) * self.page_size
        self._loading: list[Any] = []
        self._shadow = Shadow(pages, self.page_size, running, get_and_increase_time_counter)
        self.tree_core.eviction_strategy = DroppedFirst(self._shadow)

    def init_load_back(self, params: Any) -> Any:
        """Loading evicts, so the policy hears of the request first."""
        if self._begin(params.req):
            self._loading.append(params.req)
        return super().init_load_back(params)

    def maybe_hand_to_session(self, req: Any) -> None:
        """SGLang calls this for each request that it has given room."""
        while self._loading:
            # One that got no room after all may be aborted while it waits, and we would not hear of that.
            if (loading := self._loading.pop()).kv.req_pool_idx is None:
                self._end(loading)
        self._begin(req)
        super().maybe_hand_to_session(req)

    def claim_kv_row(self, req: Any) -> Any:
        """And this for each that gives its room back."""
        self._end(req)
        return super().claim_kv_row(req)

    def checkpoint_into_tree(self, req: Any, *, up_to: int, **options: Any) -> None:
        super().checkpoint_into_tree(req, up_to=up_to, **options)
        # The other kinds of state lie at a node's end, and its head is worth nothing without them.
        if req.finished() and req.last_node is not None and len(self.tree_components) == 1:
            self._split_path(self.tree_core.node_by_id(req.last_node))

    def _split_path(self, node: Any) -> None:
        """SGLang evicts whole nodes, and the policy trims tails. So no node stays long."""
        while node.parent is not None:
            if (head_tokens := len(node.key) - self._node_tokens) > 0:
                _, action = self.tree_core._split_node(node.key, node, head_tokens)
                self._apply_cache_actions([action] if action else [])
            node = node.parent

    def reset(self) -> None:
        super().reset()
        if self._shadow:
            self._shadow.clear()

    def _begin(self, req: Any) -> bool:
        if not self._shadow or req is None or self._shadow.is_running(req):
            return False
        self._shadow.begin(req, _root(req), req.full_untruncated_fill_ids)
        return True

    def _end(self, req: Any) -> None:
        if self._shadow and self._shadow.is_running(req):
            self._shadow.end(req, _root(req), (req.origin_input_ids + req.output_ids)[:-1])


def _root(keyed: Any) -> Prefix:
    """Of a request or a node's key."""
    return Prefix.empty(keyed.extra_key, keyed.cache_salt or None)


class _Ends(NamedTuple):
    """What is noted on a node. A split shortens a node from its head, so its `prefix` stays true."""

    tokens: int
    head: int
    tail: int
    prefix: Prefix


class DroppedFirst:
    """An `EvictionStrategy`: first the nodes that the shadow has dropped, then those it has cut short."""

    def __init__(self, shadow: Shadow) -> None:
        self._shadow = shadow

    def get_priority(self, node: Any) -> tuple[bool, bool, float]:
        ends = getattr(node, "hicache_ends", None)
        if ends is None or ends.tokens != len(node.key):
            ends = self._note_ends(node)
        # A node that is younger than the verdict on its pages was read from the store for a waiting request.
        since, has_dropped = node.creation_time, self._shadow.has_dropped
        return not has_dropped(ends.tail, since), not has_dropped(ends.head, since), node.last_access_time

    def _note_ends(self, last: Any) -> _Ends:
        path = [last]
        while (parent := path[-1].parent).parent is not None and not hasattr(parent, "hicache_ends"):
            path.append(parent)
        prefix = _root(last.key) if parent.parent is None else parent.hicache_ends.prefix
        for node in reversed(path):
            pages, prefix = self._shadow.fingerprints(prefix, node.key.token_ids[: len(node.key)])
            node.hicache_ends = ends = _Ends(len(node.key), int(pages[0]), int(pages[-1]), prefix)
        return ends
