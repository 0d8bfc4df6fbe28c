"""Which of vLLM's models we serve, and their KV groups as components."""

import math
from dataclasses import dataclass
from typing import Literal

from vllm.config import VllmConfig
from vllm.v1.core.kv_cache_utils import resolve_dcp_kv_block_size
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from hicache import InputError

Kind = Literal["full", "window", "recurrent"]
_KINDS: dict[type, Kind] = {
    FullAttentionManager: "full",
    SlidingWindowManager: "window",
    MambaManager: "recurrent",
}
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")


@dataclass(frozen=True)
class Part:
    """A component, of which a page is one of vLLM's blocks. A group of smaller blocks is several parts."""

    name: str
    kind: Kind
    group: int
    stride: int
    """The group's blocks to a page."""
    offset: int
    reach: int
    """Unless it is full attention, the pages before a boundary that the next token reads."""

    def position(self, page: int) -> int:
        """Where this part's page stands in the group's block table."""
        return page * self.stride + self.offset


def require_served(config: VllmConfig) -> None:
    """Refuse an engine whose KV we could not vouch for."""
    drafts = config.speculative_config
    if config.cache_config.use_replayssm:
        raise InputError(
            "use_replayssm keeps state outside vLLM's blocks, where hicache cannot see it; drop it"
        )
    if config.aux_output_config.enabled:
        raise InputError("auxiliary outputs, such as routed experts, are not kept by hicache; turn them off")
    if drafts and drafts.method not in _DRAFTS_WITHOUT_KV:
        raise InputError(
            f"the speculative method is {drafts.method!r}, whose KV hicache cannot vouch for; "
            f"use {', '.join(_DRAFTS_WITHOUT_KV)} or none"
        )


def read_parts(cache: KVCacheConfig, config: VllmConfig | None = None) -> tuple[int, list[Part]]:
    """The page size, and the parts."""
    # Under decode context parallelism, each rank's block has its share of a longer run of tokens.
    shards = config.parallel_config.decode_context_parallel_size if config else 1
    spans = [resolve_dcp_kv_block_size(group, shards) for group in cache.kv_cache_groups]
    page_size = math.lcm(*spans)
    parts = []
    for number, group in enumerate(cache.kv_cache_groups):
        kind = _KINDS.get(group.manager_cls)
        if not kind or not group.layer_names or number not in cache.prefix_cacheable_group_ids:
            raise InputError(
                f"KV group {number} is a {group.manager_cls.__name__} of {len(group.layer_names)} layers; "
                "hicache serves full attention, sliding windows and Mamba state, with layers of each on "
                "every pipeline stage, so start this model without it"
            )
        if kind == "recurrent" and not group.manager_config.params.enable_prefix_caching:
            raise InputError("vLLM keeps no snapshots of this model's state; add --enable-prefix-caching")
        stride = page_size // spans[number]
        reach = max(1, -(-group.sliding_window_reach // page_size)) if kind == "window" else 1
        offsets = [stride - 1] if kind == "recurrent" else range(stride)
        parts += [Part(f"{number}.{offset}", kind, number, stride, offset, reach) for offset in offsets]
    return page_size, parts
