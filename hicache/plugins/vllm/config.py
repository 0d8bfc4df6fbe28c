"""Reads vLLM's configuration: our options, and all that its bytes depend on."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from vllm import __version__
from vllm.config import KVTransferConfig, LoadConfig, ModelConfig, VllmConfig
from vllm.logger import init_logger

from hicache import InputError
from hicache.identity import Stamps, stamps
from hicache.plugins import require_known, start_weights_identity, weights_identity
from hicache.plugins.vllm.groups import drafts_keep_kv, require_served
from hicache.sizes import parse_bytes

WHERE = "kv_connector_extra_config"
log = init_logger("vllm.hicache")  # vLLM shows only the logs under its own name.

# The others need the time of a forward, a tier below the top one, or a scheduler that can wait.
_POLICIES = {
    "prefetch_policy": ("timeout", "wait_complete"),
    "write_policy": ("write_through", "write_through_selective"),
}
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
# These say where a draft's files are, or how its work is divided. Any other setting may change its KV.
_DRAFT_PLACES = (
    "draft_load_config",
    "draft_model_config",
    "draft_parallel_config",
    "draft_tensor_parallel_size",
    "model",
    "revision",
    "target_model_config",
    "target_parallel_config",
)


@dataclass(frozen=True, kw_only=True)
class Options:
    host_size: int | str = "auto"
    store: str | list[str] = "none"
    identity: str | None = None
    write_policy: str = "write_through"
    prefetch_policy: str = "timeout"
    eviction_policy: str | None = None
    reuse_across_tp: bool = False

    @property
    def stores(self) -> list[str]:
        """The chain. Each worker checks its URLs as it opens it."""
        stores = self.store if isinstance(self.store, list) else [self.store]
        return [] if stores == ["none"] else stores

    @property
    def begins_with_pool(self) -> bool:
        return any(url.strip().lower().startswith("shm://") for url in self.stores[:1])


def parse_options(transfer: KVTransferConfig) -> Options:
    """Our options. This needs no model, so it can refuse before the weights are loaded."""
    given = transfer.kv_connector_extra_config
    require_known(given, [field.name for field in fields(Options)], WHERE)
    options = Options(**{name: value for name, value in given.items() if value is not None})
    if options.host_size != "auto":
        parse_bytes("host_size", options.host_size)
    if not all(isinstance(url, str) for url in options.stores):
        # The value is not shown, since it may hold a password.
        raise InputError('store is neither a URL nor a list of URLs; give one, such as "disk://~/kv-cache"')
    for name, served in _POLICIES.items():
        if (policy := getattr(options, name)) not in served:
            raise InputError(f"{name} is {policy!r}; in vLLM, use {' or '.join(served)}")
    for name in ("identity", "eviction_policy"):
        if (value := getattr(options, name)) is not None and not (isinstance(value, str) and value.strip()):
            raise InputError(f"{name} is {value!r}; give a name, or leave it out")
    if not isinstance(options.reuse_across_tp, bool):
        raise InputError(f"reuse_across_tp is {options.reuse_across_tp!r}; give true or false")
    if options.reuse_across_tp and not options.stores:
        raise InputError(
            "reuse_across_tp is true, and only a store can carry pages to another engine; give one"
        )
    if transfer.kv_role != "kv_both":
        raise InputError(f"kv_role is {transfer.kv_role!r}; hicache both saves and loads, so use 'kv_both'")
    return options


def read_options(config: VllmConfig) -> Options:
    """Our options, once it is clear that we can serve this engine."""
    options = parse_options(config.kv_transfer_config)
    require_served(config)
    return options


def start_identity(config: VllmConfig, options: Options) -> Callable[[], str]:
    """Raise what is wrong from the start, and hash the weights in the background.

    The result waits for that. It returns a digest of the weights and of all that changes what they compute.
    """
    model, drafts = config.model_config, config.speculative_config
    facts = [
        _settings(model, config),
        config.cache_config.cache_dtype,
        _without_paths(model.hf_config.to_dict()),
    ]
    weights = _start_weights(model, config.load_config, options.identity)
    draft_weights = None
    if drafts_keep_kv(config):
        settings = {f.name: getattr(drafts, f.name) for f in fields(drafts) if f.name not in _DRAFT_PLACES}
        facts += [settings, config.num_hash_lookahead_tokens]
        if draft := drafts.draft_model_config:
            facts += [_settings(draft, config), _without_paths(draft.hf_config.to_dict())]
        # An MTP head is in the target's own files.
        if draft and (draft.model, draft.revision) != (model.model, model.revision):
            given = options.identity and f"{draft.model} at {draft.revision}"
            draft_weights = _start_weights(draft, drafts.draft_load_config or config.load_config, given)

    def identity() -> str:
        more = [draft_weights.result()] if draft_weights else []
        text = json.dumps(
            ["vllm", __version__, weights.result(), *facts, *more], sort_keys=True, default=repr
        )
        return hashlib.sha256(text.encode()).hexdigest()

    return identity


def _start_weights(model: ModelConfig, load: LoadConfig, given: str | None) -> Future[str]:
    if load.load_format == "dummy" and given is None:
        raise InputError(
            f'load_format is "dummy", so no files vouch for the weights; set "identity" in {WHERE}'
        )
    return start_weights_identity(
        model.model_weights or model.model,
        revision=model.revision,
        given=given,
        where=WHERE,
        download_dir=load.download_dir,
    )


def _settings(model: ModelConfig, config: VllmConfig) -> dict[str, Any]:
    settings: dict[str, Any] = {name: getattr(model, name, None) for name in _MODEL_SETTINGS}
    settings |= {name: getattr(model.multimodal_config, name, None) for name in _MEDIA_SETTINGS}
    return settings | {"lora_dtype": config.lora_config and config.lora_config.lora_dtype}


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
