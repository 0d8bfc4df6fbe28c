"""Stands in for a model's `generate`. A call that cannot be served exactly goes to the stock one."""

import functools
import logging
import threading
from collections import Counter
from collections.abc import Mapping
from typing import Any, Self

import torch
import transformers

from hicache import CacheFullError, HiCache, Hit, InputError, ModelSpec
from hicache.plugins.transformers.identity import Identity, Version, adapted_layers, is_chosen_by_hooks
from hicache.plugins.transformers.layers import Layers
from hicache.plugins.transformers.patch import Patch
from hicache.plugins.transformers.turn import Turn

# The model's device is left to transformers' own cache. Prefill happens outside our steps, so the policy
# "auto" would have no rate to go by.
_DEFAULTS = {"device": "cpu", "host_size": 0, "max_running": 1, "prefetch_policy": "wait_complete"}
_HARMLESS_ARGUMENTS = (
    *("attention_mask", "generation_config", "input_ids", "inputs", "logits_processor"),
    *("prefix_allowed_tokens_fn", "stopping_criteria", "streamer", "tokenizer"),
)
_UNSERVED_SETTINGS = (
    *("assistant_early_exit", "constraints", "dola_layers", "force_words_ids", "is_assistant"),
    *("output_attentions", "output_hidden_states", "penalty_alpha", "prefill_chunk_size"),
    *("prompt_lookup_num_tokens", "token_healing", "use_mtp"),
)

logger = logging.getLogger("hicache")


class PrefixCache:
    """Gives `model.generate` prefix reuse until `close()`. `options` are those of `HiCache`."""

    def __init__(self, model: Any, *, identity: str | None = None, **options: Any) -> None:
        self._model = model
        if not isinstance(model, transformers.PreTrainedModel) or not model.can_generate():
            raise InputError(
                f"model is a {type(model).__name__}; give a transformers model that can generate "
                "(of a PEFT model, its get_base_model())"
            )
        if "generate" in vars(model):
            raise InputError("this model's generate is already replaced; close its PrefixCache first")
        if model.training:
            raise InputError("this model is in training mode; call its eval() first")
        self._stock = self._model.generate
        try:
            self._layers = Layers(model)
        except InputError as error:
            raise InputError(f"{type(model).__name__} cannot reuse prefixes: {error}") from None
        self._dtype = model.dtype
        self._identity = Identity(model, identity)
        spec = ModelSpec(self._identity.name(Version(model)), self._layers.components)
        # A hit is copied out whole, so every layer must have arrived.
        self.cache = HiCache(spec, **{**_DEFAULTS, **options, "layerwise": False})
        self.last_hit: Hit | None = None
        """That of the latest call, or `None` if it went past the cache."""
        self._bypassed = Counter[str]()
        self._lock = threading.RLock()  # A call's own streamer may ask for stats(), or close().
        self._serving = False

        @functools.wraps(self._stock)
        def generate(*arguments: Any, cache_salt: str | None = None, **keywords: Any) -> Any:
            return self._generate(arguments, keywords, cache_salt)

        self._patch = Patch(model, generate)

    def stats(self) -> dict[str, Any]:
        """Those of `HiCache`, and under "bypassed" the calls that went past it, by reason."""
        with self._lock:
            return self.cache.stats() | {"bypassed": dict(self._bypassed)}

    def close(self) -> None:
        """Give the model its own `generate` back, and let pending writes land."""
        with self._lock:
            self._patch.remove()
            if not self.cache.closed:
                self.cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _generate(self, arguments: tuple[Any, ...], keywords: dict[str, Any], salt: str | None) -> Any:
        prompt = arguments[0] if arguments else keywords.get("input_ids", keywords.get("inputs"))
        settings = self._settings(keywords)
        reason = "positional arguments" if arguments[1:] else self._obstacle(prompt, keywords, settings)
        if reason is None and self._lock.acquire(blocking=False):
            nested = self._serving
            try:
                if not nested and not self.cache.closed:
                    self._serving = True
                    return self._serve(prompt, arguments, keywords, settings, salt)
            finally:
                self._serving = nested
                self._lock.release()
        reason = reason or "another call under way"
        if reason not in self._bypassed:
            logger.warning("hicache lets calls of generate with %s go past the cache", reason)
        self._bypassed[reason] += 1
        self.last_hit = None
        return self._stock(*arguments, **keywords)

    def _serve(
        self, prompt: Any, arguments: Any, keywords: dict[str, Any], settings: Any, salt: str | None
    ) -> Any:
        version = Version(self._model)
        self.cache.set_identity(self._identity.name(version))
        limit = min(self.cache.max_tokens, _rotary_limit(self._model.config))
        tokens = prompt[0, :limit].cpu()
        with self.cache.lease(tokens, salt=salt, adapter=version.adapter) as lease:
            try:
                lease.wait()
                turn = Turn(self.cache, self._layers, lease, version, limit)
            except CacheFullError:
                self.last_hit = None
                return self._stock(*arguments, **keywords)
            self.last_hit = hit = lease.hit
            logger.info("hicache reused %d of %d tokens: %s", hit.tokens, prompt.shape[1], hit.by_tier)
            keywords = keywords | {self._layers.argument: turn.kept}
            if keywords.get("attention_mask") is None:
                keywords["attention_mask"] = torch.ones_like(prompt)
            if settings.get("cache_implementation"):
                keywords["cache_implementation"] = None
            width = max(settings.get("num_beams") or 1, settings.get("num_return_sequences") or 1)
            with turn.recording(self._model):
                turn.prefill(prompt.to(self._model.device), whole=width > 1)
                if width == 1:
                    return self._stock(*arguments, **keywords)
            # Every beam or sample begins with a copy of the prompt's state.
            turn.kept.reorder_cache(torch.zeros(width, dtype=torch.int64))
            return self._stock(*arguments, **keywords)

    def _settings(self, keywords: Mapping[str, Any]) -> dict[str, Any]:
        settings: dict[str, Any] = {}
        for config in (self._model.generation_config, keywords.get("generation_config")):
            fields = vars(config) if config is not None else {}
            settings |= {name: v for name, v in fields.items() if v is not None or name not in settings}
        return settings | {name: value for name, value in keywords.items() if name in settings}

    def _obstacle(self, prompt: Any, keywords: Mapping[str, Any], settings: Mapping[str, Any]) -> str | None:
        """What makes a call's state depend on more than its tokens, or needs more than a plain cache."""
        for name, value in keywords.items():
            if value is not None and name not in _HARMLESS_ARGUMENTS and not _is_setting(name):
                return name
        for name in _UNSERVED_SETTINGS:
            if settings.get(name):
                return name
        if settings.get("use_cache") is False:
            return "use_cache=False"
        if settings.get("cache_implementation") not in (None, "dynamic", "hybrid"):
            return "cache_implementation"
        if not isinstance(prompt, torch.Tensor) or prompt.ndim != 2 or not prompt.numel():
            return "no tokens"
        if len(prompt) > 1:
            return "a batch"
        if _is_padded(prompt, keywords.get("attention_mask"), settings):
            return "padding"
        if self._model.training or torch.is_autocast_enabled(self._model.device.type):
            return "training mode or autocast"
        if self._model.dtype != self._dtype:
            return "a model cast to another dtype"
        if self._layers.have_changed():
            return "a model whose layers have changed"
        if _has_foreign_inputs(self._model):
            return "inputs that a wrapper prepares"
        if is_chosen_by_hooks(adapted_layers(self._model)):
            return "adapters chosen for one call"
        if prompt.shape[1] > _rotary_limit(self._model.config):
            return "a prompt so long that the rotary settings switch"
        return "a closed PrefixCache" if self.cache.closed else None


@functools.cache
def _is_setting(name: str) -> bool:
    return hasattr(transformers.GenerationConfig(), name)


def _has_foreign_inputs(model: Any) -> bool:
    """PEFT's prompt and prefix tuning put tokens of their own before the prompt, by replacing this method."""
    method = model.prepare_inputs_for_generation
    return getattr(method, "__func__", None) is not type(model).prepare_inputs_for_generation


def _is_padded(prompt: Any, mask: Any, settings: Mapping[str, Any]) -> bool:
    if mask is not None:
        return bool(mask.shape != prompt.shape or not mask.all())
    # transformers then takes the padding token for padding, unless it also ends a sequence.
    pad, ends = settings.get("pad_token_id"), settings.get("eos_token_id")
    if pad is None or (ends is not None and pad in torch.as_tensor(ends)):
        return False
    return pad in prompt


def _rotary_limit(config: Any) -> int:
    """Beyond this length, some rotary embeddings give all earlier tokens other keys."""
    config = config.get_text_config(decoder=True)
    rope = getattr(config, "rope_parameters", None) or {}
    limits = [2**31]
    for kind in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if kind.get("rope_type") == "dynamic":
            limits.append(config.max_position_embeddings - 1)  # Only below it do they switch back.
        elif kind.get("rope_type") == "longrope" or "long_mscale" in kind:
            limits.append(kind["original_max_position_embeddings"])
    return int(min(limits))
