"""transformers' own cache, described as components and filled from their bytes.

All contact with the fields of its layers is here. What a model keeps is learnt from one forward.
"""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import torch
import transformers
from torch import Tensor

from hicache import FullAttention, InputError, RecurrentState, SlidingWindow

CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_KNOWN_LAYERS = (
    *("DummyLayer", "DynamicLayer", "DynamicSlidingWindowLayer", "LinearAttentionLayer"),
    *("LinearAttentionAndFullAttentionLayer", "LinearAttentionAndSlidingWindowAttentionLayer"),
)
_STATES = ("conv_states", "recurrent_states")
_PROBE_TOKENS = 12


class Layers:
    """Raises `InputError` for a model that would go on wrongly from a restored cache."""

    def __init__(self, model: Any) -> None:
        self._model = model
        parameters = inspect.signature(model.forward).parameters
        self._forward_options = {"logits_to_keep": 1} if "logits_to_keep" in parameters else {}
        self.argument = next((name for name in CACHE_NAMES if name in parameters), "")
        if not self.argument or model.config.is_encoder_decoder:
            raise InputError("it is not a decoder with a cache")
        if any(hasattr(module, "rope_deltas") for module in model.modules()):
            raise InputError("it keeps positions outside its cache; load it with AutoModelForCausalLM")
        tokens = torch.arange(3, 3 + _PROBE_TOKENS, device=model.device)[None]
        with torch.no_grad():
            self._template = model(tokens[:, : _PROBE_TOKENS // 2], use_cache=True)[self.argument]
        kinds = {type(layer).__name__ for layer in getattr(self._template, "layers", ())}
        if type(self._template) is not transformers.DynamicCache or kinds - set(_KNOWN_LAYERS):
            raise InputError(f"its cache is a {type(self._template).__name__} of {', '.join(sorted(kinds))}")
        self.components = _describe(self._template)
        self._outline = _outline(self.empty())
        self._require_continuation(tokens)

    def have_changed(self) -> bool:
        """Whether the model has since lost or gained a layer, or got another window."""
        return _outline(self.empty()) != self._outline

    def empty(self) -> Any:
        return transformers.DynamicCache(config=self._model.config.get_text_config(decoder=True))

    def restored(self, length: int, tensors: Mapping[int, Mapping[str, Tensor]]) -> Any:
        """A cache of `length` tokens. Keys and values come as `[tokens, heads, dim]`, and are copied."""
        cache = copy.deepcopy(self._template)
        for index, layer in enumerate(cache.layers):
            for name, tensor in tensors.get(index, {}).items():
                if name in ("keys", "values"):
                    setattr(layer, name, tensor.transpose(0, 1)[None].to(getattr(layer, name).device))
                else:
                    states(layer)[name].copy_(tensor)
            if getattr(layer, "cumulative_length", 0):
                layer.cumulative_length = length
            if getattr(layer, "cumulative_length_linear", 0):
                layer.cumulative_length_linear.fill_(length)
        return cache

    @torch.no_grad()
    def advance(self, cache: Any, tokens: Tensor, start: int) -> Tensor:
        """Compute `tokens[:, start:]` into a cache that holds those before, and return the last logits."""
        inputs = {"input_ids": tokens[:, start:], self.argument: cache, **self._forward_options}
        positions = torch.arange(start, tokens.shape[1], device=tokens.device)[None]
        logits: Tensor = self._model(**inputs, position_ids=positions, use_cache=True).logits
        return logits[0, -1].float()

    def _require_continuation(self, tokens: Tensor) -> None:
        def logits_after(change: Callable[[str, Tensor], object]) -> Tensor:
            cache = copy.deepcopy(self._template)
            for layer in cache.layers:
                for name, state in states(layer).items():
                    change(name, state)
            return self.advance(cache, tokens, _PROBE_TOKENS // 2)

        whole, continued = self.advance(self.empty(), tokens, 0), logits_after(lambda *_: None)
        # In 16 bits, rounding hides a lost state from this comparison, but not from the next.
        if not (continued - whole).norm() <= whole.norm() * (1e-2 if self._model.dtype.itemsize > 2 else 0.3):
            raise InputError("it gives other logits when it continues from its own cache")
        for kind in {name for layer in self._template.layers for name in states(layer)}:
            changed = logits_after(lambda name, state, kind=kind: state.add_(name == kind))  # type: ignore[misc]
            if torch.equal(changed, continued):
                raise InputError(f"it drops its {kind} when it continues by several tokens")


def states(layer: Any) -> dict[str, Tensor]:
    """A layer's recurrent state, as `[1, *shape]` tensors that it updates in place."""
    return {
        f"{kind}.{index}": state
        for kind in _STATES
        for index, state in getattr(layer, kind, {}).items()
        if state is not None
    }


def _outline(cache: Any) -> list[tuple[type, int | None]]:
    return [(type(layer), getattr(layer, "sliding_window", None)) for layer in cache.layers]


def _describe(cache: Any) -> dict[str, FullAttention | SlidingWindow | RecurrentState]:
    kinds: dict[tuple[str, int, tuple[Any, ...]], list[int]] = {}
    for index, layer in enumerate(cache.layers):
        if getattr(layer, "keys", None) is not None:
            pair = {"keys": layer.keys, "values": layer.values}
            shapes = tuple((name, ((t.shape[1], t.shape[3]), t.dtype)) for name, t in pair.items())
            window = layer.sliding_window if layer.is_sliding else 0
            kinds.setdefault(("window" if window else "kv", window, shapes), []).append(index)
        if state := tuple((name, (tuple(t.shape[1:]), t.dtype)) for name, t in states(layer).items()):
            kinds.setdefault(("state", 0, state), []).append(index)
    components: dict[str, FullAttention | SlidingWindow | RecurrentState] = {}
    for (kind, window, tensors), layers in kinds.items():
        fields: dict[str, Any] = {"layers": layers, "tensors": dict(tensors)}
        components[f"{kind}{layers[0]}"] = (
            SlidingWindow(window=window, **fields)
            if window
            else (FullAttention if kind == "kv" else RecurrentState)(**fields)
        )
    return components
