"""Reads vLLM's configuration: our options, its KV groups as components, and all that its bytes depend on."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from vllm import __version__
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import KVCacheConfig

from hicache import InputError
from hicache.identity import Stamps, stamps
from hicache.plugins import require_known, weights_identity

WHERE = "kv_connector_extra_config"
log = init_logger("vllm.hicache")  # vLLM shows only the logs under its own name.

Kind = Literal["full", "window", "recurrent"]
_KINDS: dict[type, Kind] = {
    FullAttentionManager: "full",
    SlidingWindowManager: "window",
    MambaManager: "recurrent",
}
# The others need the time of a forward, a tier below the top one, or a scheduler that can wait.
_POLICIES = {
    "prefetch_policy": ("timeout", "wait_complete"),
    "write_policy": ("write_through", "write_through_selective"),
}
_DRAFTS_WITHOUT_KV = ("ngram", "ngram_gpu", "suffix")
_MODEL_SETTINGS = (
    "dtype",
    "quantization",
    "quantization_config",
    "model_impl",
    "runner_type",
    "disable_sliding_window",
    "max_model_len",  # Some rotary embeddings switch by it.
)
_MEDIA_SETTINGS = (
    "mm_processor_kwargs",
    "media_io_kwargs",
    "video_pruning_rate",
    "video_pruning_method",
    "mm_encoder_attn_dtype",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    host_size: int | str
    store: str | list[str] = "none"
    identity: str | None = None
    write_policy: str = "write_through"
    prefetch_policy: str = "timeout"
    eviction_policy: str | None = None

    @property
    def stores(self) -> list[str]:
        """The chain. Each worker checks it as it opens it."""
        stores = self.store if isinstance(self.store, list) else [self.store]
        return [] if stores == ["none"] else stores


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


def read_options(config: VllmConfig) -> Options:
    """Our options, once it is clear that we can serve this engine."""
    transfer, parallel, drafts = config.kv_transfer_config, config.parallel_config, config.speculative_config
    given = transfer.kv_connector_extra_config
    require_known(given, [field.name for field in fields(Options)], WHERE)
    if "host_size" not in given:
        raise InputError(f'{WHERE} has no host_size; give each worker\'s host memory, such as "64GiB"')
    options = Options(**given)
    for name, served in _POLICIES.items():
        if (policy := getattr(options, name)) not in served:
            raise InputError(f"{name} is {policy!r}; in vLLM, use {' or '.join(served)}")
    if transfer.kv_role != "kv_both":
        raise InputError(f"kv_role is {transfer.kv_role!r}; hicache both saves and loads, so use 'kv_both'")
    for name in ("decode_context_parallel_size", "prefill_context_parallel_size"):
        if getattr(parallel, name) > 1:
            raise InputError(f"{name} is {getattr(parallel, name)}; hicache serves only 1")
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
    return options


def read_parts(cache: KVCacheConfig) -> tuple[int, list[Part]]:
    """The page size, and the parts."""
    page_size = math.lcm(*(group.block_size for group in cache.kv_cache_groups))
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
        stride = page_size // group.block_size
        reach = max(1, -(-group.sliding_window_reach // page_size)) if kind == "window" else 1
        offsets = [stride - 1] if kind == "recurrent" else range(stride)
        parts += [Part(f"{number}.{offset}", kind, number, stride, offset, reach) for offset in offsets]
    return page_size, parts


def read_identity(config: VllmConfig, options: Options) -> str:
    """A digest of the weights and of every setting that changes what they compute."""
    model = config.model_config
    if config.load_config.load_format == "dummy" and options.identity is None:
        raise InputError(
            f'load_format is "dummy", so no files vouch for the weights; set "identity" in {WHERE}'
        )
    weights = weights_identity(
        model.model_weights or model.model,
        revision=model.revision,
        given=options.identity,
        where=WHERE,
        download_dir=config.load_config.download_dir,
    )
    settings: dict[str, Any] = {name: getattr(model, name, None) for name in _MODEL_SETTINGS}
    settings |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS}
    settings["lora_dtype"] = config.lora_config and config.lora_config.lora_dtype
    facts = ["vllm", __version__, weights, settings, config.cache_config.cache_dtype]
    text = json.dumps([*facts, _without_paths(model.hf_config.to_dict())], sort_keys=True, default=repr)
    return hashlib.sha256(text.encode()).hexdigest()


class Adapters:
    """vLLM knows an adapter by name and path, and may keep or reload it whatever happens to its files."""

    def __init__(self) -> None:
        self._known: dict[str, tuple[Stamps, str]] = {}

    def identity(self, path: str) -> str | None:
        """A digest of the adapter, or `None` unless its files are as they were when the engine started."""
        with suppress(ValueError, OSError, RuntimeError):
            files = stamps(Path(path).expanduser())
            if path not in self._known:
                self._known[path] = files, weights_identity(path, revision=None, given=None, where=WHERE)
            first_files, identity = self._known[path]
            if files == first_files:
                return identity
        log.warning_once(
            "hicache: the adapter %r changed after the start, or is not on disk; not caching it", path
        )
        return None


def _without_paths(value: object) -> object:
    """A model's config, the same wherever its files are."""
    if not isinstance(value, dict):
        return value
    return {str(name): _without_paths(item) for name, item in value.items() if name != "_name_or_path"}
