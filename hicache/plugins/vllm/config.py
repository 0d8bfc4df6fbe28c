"""Reads vLLM's configuration: our options, and all that its bytes depend on."""

import hashlib
import json
from contextlib import suppress
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from vllm import __version__
from vllm.config import VllmConfig
from vllm.logger import init_logger

from hicache import InputError
from hicache.identity import Stamps, stamps
from hicache.plugins import require_known, weights_identity
from hicache.plugins.vllm.groups import require_served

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


def read_options(config: VllmConfig) -> Options:
    """Our options, once it is clear that we can serve this engine."""
    transfer = config.kv_transfer_config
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
    require_served(config)
    return options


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
