"""A transformers model, run on a cache's buffers. All contact with transformers' internals is here.

Attention goes through a registered function, and the stock recurrent mixers borrow rows of state. What a
model keeps is learnt by watching one forward, not from its config, which families read in different ways.
"""

import copy
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from hicache import FullAttention, InputError, RecurrentState, SlidingWindow
from hicache.engine.execution.batch import Batch

_CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}
_UNLIMITED_CONTEXT = 1 << 20


@dataclass
class _Trace:
    """What attention was asked to do in one forward."""

    rules: list[tuple[Tensor, Callable[..., Tensor]]] = field(default_factory=list)
    """Each mask, and the function of query and key positions that it stands for."""
    layers: dict[int, tuple[Tensor, Tensor, Callable[..., Tensor]]] = field(default_factory=dict)
    """Keys, values and rule."""


@dataclass
class _Forward:
    network: "Network"
    batch: Batch
    hidden: Tensor | None = None


# Not every family hands keyword arguments down to its mixers, and several threads may share a model.
_trace: ContextVar[_Trace] = ContextVar("trace")
_forward: ContextVar[_Forward] = ContextVar("forward")


class Network:
    """Takes over `module`, whose own forward no longer works. Raises `InputError` if it cannot."""

    def __init__(self, module: Any) -> None:
        self._module = module
        self.context_length = _context_length(module.config.get_text_config())
        self.components: dict[str, FullAttention | SlidingWindow | RecurrentState] = {}
        self._attention: dict[
            int, tuple[str, int, int | None]
        ] = {}  # Component, layer with the keys, window.
        self.has_experts = any(type(m).__name__.endswith("Experts") for m in module.modules())

        for part in module.modules():
            if isinstance(part, transformers.PreTrainedModel):
                # It searches the tokens for padding, which waits for the device.
                part.warn_if_padding_and_no_attention_mask = lambda *_: None  # type: ignore[method-assign]
        # On the meta device there are shapes but no values, so nothing can be checked or routed by value.
        self._has_values = module.device.type != "meta"
        if self.has_experts and not self._has_values:
            module.set_experts_implementation("batched_mm")
        module.set_attn_implementation("hicache_trace")
        trace, states = self._watch(2)
        far, _ = self._watch(self.context_length - 1)
        for layer, (keys, *_) in trace.layers.items() if self._has_values else ():
            if not torch.allclose(keys[:, :, :2], far.layers[layer][0][:, :, :2], rtol=1e-2, atol=1e-3):
                raise InputError("its rotary settings switch with the length, so cached keys would go stale")
        self._describe_attention(trace)
        self._adopt_mixers(states)
        if not self.components:
            raise InputError("its attention does not go through transformers' attention interface")
        module.set_attn_implementation("hicache")
        module.get_decoder().register_forward_hook(_keep_hidden)

    @torch.inference_mode()
    def __call__(self, tokens: Tensor, batch: Batch, keep: Tensor | None = None) -> Tensor:
        """Logits of the packed `tokens`, or of those at the indices `keep`. It never waits for the device.

        With `keep`, a row is NaN if any token of its sequence in this step came out so.
        """
        forward = _Forward(self, batch)
        reset = _forward.set(forward)
        experts = (
            self._module.config._experts_implementation if batch.capturing and self.has_experts else None
        )
        try:
            if experts:
                self._module.set_experts_implementation("batched_mm")
            logits: Tensor = self._module(
                input_ids=tokens[None],
                position_ids=batch.step.positions[None],
                use_cache=False,
                logits_to_keep=0 if keep is None else keep,
            ).logits[0]
        finally:
            _forward.reset(reset)
            if experts:
                self._module.set_experts_implementation(experts)
        if keep is None:
            return logits
        assert forward.hidden is not None
        offsets = batch.step.offsets.long()
        faults = nn.functional.pad((~forward.hidden.isfinite().all(-1)).cumsum(0), (1, 0))[offsets].diff()
        return logits.masked_fill_(
            faults[torch.searchsorted(offsets, keep, right=True) - 1, None] > 0, torch.nan
        )

    def attend(
        self, batch: Batch, layer: int, query: Tensor, key: Tensor, value: Tensor, options: Mapping[str, Any]
    ) -> Tensor:
        """Write one layer's new keys and values, and attend. Tensors are [1, heads, tokens, dim]."""
        component, source, window = self._attention[layer]
        pools = batch.buffers[component][source]
        if component not in batch.memo:
            batch.memo[component] = batch.step.tables(component)
        table = batch.memo[component][source]
        if source == layer:
            batch.step.wait_layer(layer)
            if (where := ("slots", id(table))) not in batch.memo:
                page_size = pools["k"].shape[1]
                batch.memo[where] = table.slots // page_size, table.slots % page_size
            pools["k"].index_put_(batch.memo[where], key[0].transpose(0, 1))
            pools["v"].index_put_(batch.memo[where], value[0].transpose(0, 1))
        return batch.attention(
            query[0].transpose(0, 1),
            pools["k"],
            pools["v"],
            table,
            batch,
            scale=options.get("scaling") or query.shape[-1] ** -0.5,
            window=window,
            softcap=options.get("softcap"),
            sinks=options.get("s_aux"),
        )[None]

    @torch.inference_mode()
    def _watch(self, last_position: int) -> tuple[_Trace, Any]:
        """Run three tokens. Returns what attention saw, and transformers' own cache."""
        trace = _Trace()
        reset = _trace.set(trace)
        try:
            output = self._module(
                input_ids=torch.tensor([[3, 4, 5]], device=self._module.device),
                position_ids=torch.tensor([[0, 1, last_position]], device=self._module.device),
                use_cache=True,
                logits_to_keep=torch.tensor([2], device=self._module.device),
            )
        finally:
            _trace.reset(reset)
        return trace, next((output[name] for name in _CACHE_NAMES if name in output), None)

    def _describe_attention(self, trace: _Trace) -> None:
        device = self._module.device if self._has_values else torch.device("cpu")
        window_of = functools.cache(lambda rule: _window(rule, self.context_length, device))
        kinds: dict[Any, list[int]] = {}
        for layer, (key, value, rule) in sorted(trace.layers.items()):
            # Some layers read an earlier layer's keys and keep none of their own.
            source = min(i for i, (k, v, r) in trace.layers.items() if k is key and v is value and r is rule)
            shapes = tuple(((t.shape[1], t.shape[3]), t.dtype) for t in (key, value))
            kinds.setdefault((window_of(rule), shapes), []).append(layer)
            self._attention[layer] = ("", source, window_of(rule))
        for (window, shapes), layers in kinds.items():
            name = self._new_name("window" if window else "kv")
            for layer in layers:
                self._attention[layer] = (name, *self._attention[layer][1:])
            owners = [layer for layer in layers if self._attention[layer][1] == layer]
            tensors = dict(zip("kv", shapes, strict=True))
            self.components[name] = (
                SlidingWindow(window=window, layers=owners, tensors=tensors)
                if window
                else FullAttention(layers=owners, tensors=tensors)
            )

    def _adopt_mixers(self, cache: Any) -> None:
        mixers = {
            m.layer_idx: m
            for m in self._module.modules()
            if hasattr(m, "layer_idx") and any(isinstance(child, nn.Conv1d) for child in m.children())
        }
        kinds: dict[Any, list[int]] = {}
        for layer, kept in enumerate(getattr(cache, "layers", ())):
            states = {
                f"{kind}.{index}": state
                for kind in ("conv_states", "recurrent_states")
                for index, state in getattr(kept, kind, {}).items()
                if state is not None
            }
            if not states:
                continue
            if layer not in mixers:
                raise InputError(f"layer {layer} keeps recurrent state in a module of an unknown kind")
            shapes = tuple((name, (tuple(state.shape[1:]), state.dtype)) for name, state in states.items())
            if shapes not in kinds and self._has_values:
                _require_continuation(_Mixer(mixers[layer], cache, ""), states, self._module)
            kinds.setdefault(shapes, []).append(layer)
        for shapes, layers in kinds.items():
            name = self._new_name("state")
            self.components[name] = RecurrentState(layers=layers, tensors=dict(shapes))
            for layer in layers:
                mixers[layer].forward = _Mixer(mixers[layer], cache, name)

    def _new_name(self, kind: str) -> str:
        taken = sum(name.startswith(kind) for name in self.components)
        return f"{kind}{taken + 1}" if taken else kind


class _Mixer:
    """Stands in for a recurrent layer's forward, and lends the stock one each sequence's state."""

    def __init__(self, module: Any, cache: Any, component: str) -> None:
        self._stock = module.forward
        self._layer: int = module.layer_idx
        self._cache = cache
        self._argument = next(p for p in inspect.signature(module.forward).parameters if p in _CACHE_NAMES)
        self._component = component

    def __call__(self, hidden_states: Tensor, *_: Any, **__: Any) -> Tensor:
        batch = _forward.get().batch
        batch.step.wait_layer(self._layer)
        pools = batch.buffers[self._component][self._layer]
        results, sequence, token = [], 0, 0
        for count, run in itertools.groupby(batch.counts):
            sequences = len(list(run))
            rows = batch.step.rows[sequence : sequence + sequences]
            hidden = hidden_states[0, token : token + sequences * count].unflatten(0, (sequences, count))
            result, states = self.advance(
                hidden, {n: pool.index_select(0, rows) for n, pool in pools.items()}
            )
            for name, state in states.items():
                pools[name].index_copy_(0, rows, state)
            results.append(result.flatten(0, 1))
            sequence, token = sequence + sequences, token + sequences * count
        return torch.cat(results)[None]

    def advance(self, hidden: Tensor, states: Mapping[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        """Run [sequences, tokens, width] on from `states`. Returns the output and the new states."""
        cache, kept = copy.copy(self._cache), copy.copy(self._cache.layers[self._layer])
        cache.layers = [kept] * len(cache.layers)
        kept.conv_states, kept.recurrent_states = dict(kept.conv_states), dict(kept.recurrent_states)
        places = {name: (getattr(kept, name.split(".")[0]), int(name.split(".")[1])) for name in states}
        for name, (holder, index) in places.items():
            holder[index] = states[name]
        result = self._stock(hidden, **{self._argument: cache})
        return result, {name: holder[index] for name, (holder, index) in places.items()}


@torch.inference_mode()
def _require_continuation(mixer: _Mixer, states: Mapping[str, Tensor], module: Any) -> None:
    """Exact at any dtype, where a comparison of logits would drown in rounding."""
    width = module.config.get_text_config().hidden_size
    hidden = torch.arange(2 * width, device=module.device).sin().view(1, 2, width).to(module.dtype)
    results = [
        mixer.advance(hidden, {n: torch.full_like(state, n == filled) for n, state in states.items()})[0]
        for filled in (None, *states)
    ]
    if any(torch.equal(results[0], result) for result in results[1:]):
        raise InputError("its recurrent layers drop their state when they continue by several tokens")


def _context_length(config: Any) -> int:
    """The longest sequence, which ends before any length at which the rotary settings would switch."""
    length = getattr(config, "max_position_embeddings", None) or _UNLIMITED_CONTEXT
    rope = getattr(config, "rope_parameters", None) or {}
    for settings in (rope, *(value for value in rope.values() if isinstance(value, dict))):
        if settings.get("rope_type") == "longrope" or "long_mscale" in settings:
            length = min(length, settings["original_max_position_embeddings"])
    return int(length)


def _window(rule: Callable[..., Tensor], context_length: int, device: torch.device) -> int | None:
    """How far back a mask's rule lets a token read, or None for all the way."""
    keys = torch.arange(context_length, device=device)
    queries = keys[[-1, -2, context_length // 2, 0], None]
    allowed = rule(keys[0], keys[0], queries, keys)
    window = int(allowed[0].sum())
    if not torch.equal(allowed, (keys <= queries) & (keys > queries - window)):
        raise InputError(
            "its attention is chunked or looks ahead; only causal attention and windows are supported"
        )
    return window if window < context_length else None


def _watch_mask(*_: Any, mask_function: Callable[..., Tensor], **__: Any) -> Tensor:
    mask = torch.zeros(1, 1, 3, 3)
    _trace.get().rules.append((mask, mask_function))
    return mask


def _watch_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    trace = _trace.get()
    rule = next((rule for mask, rule in trace.rules if mask is attention_mask), None)
    unknown = sorted(
        {name for name, option in options.items() if isinstance(option, Tensor)} - _KNOWN_TENSORS
    )
    if rule is None or unknown:
        raise InputError(
            f"its attention takes {', '.join(unknown) or 'a mask of its own'}, which is not supported"
        )
    if module.layer_idx in trace.layers or key.shape[2] != query.shape[2]:
        raise InputError(f"layer {module.layer_idx} attends to more than one key per token")
    trace.layers[module.layer_idx] = key, value, rule
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


def _attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    forward = _forward.get()
    return forward.network.attend(forward.batch, module.layer_idx, query, key, value, options), None


def _keep_hidden(_module: nn.Module, _arguments: Any, output: Any) -> None:
    _forward.get().hidden = output[0][0]


transformers.AttentionInterface.register("hicache", _attention)
transformers.AttentionInterface.register("hicache_trace", _watch_attention)
transformers.AttentionMaskInterface.register("hicache_trace", _watch_mask)
