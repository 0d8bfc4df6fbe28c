"""Watches one forward of a transformers model, to learn what its attention is asked to do."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
import transformers
from torch import Tensor

from hicache import InputError

CACHE_NAMES = ("cache", "cache_params", "past_key_values")
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}


class Expansion(NamedTuple):
    """How a layer with MLA made its keys and values. The tensors are [1, 1 or heads, tokens, dim]."""

    module: Any
    rope: Tensor
    latent: Tensor
    key: Tensor
    value: Tensor


class Call(NamedTuple):
    """What one layer gave its attention."""

    key: Tensor
    value: Tensor
    rule: Callable[..., Tensor]
    scale: float
    softcap: float | None
    sinks: Tensor | None
    expansion: Expansion | None
    """Set if the key and the value came straight from a latent."""


@dataclass
class Trace:
    rules: list[tuple[Tensor, Callable[..., Tensor]]] = field(default_factory=list)
    """Each mask, and the function of query and key positions that it stands for."""
    layers: dict[int, Call] = field(default_factory=dict)
    expansions: list[Expansion] = field(default_factory=list)
    cache: Any = None
    """transformers' own, as the forward left it."""


_trace: ContextVar[Trace] = ContextVar("trace")


@torch.inference_mode()
def watch(module: Any, last_position: int) -> Trace:
    """Run three tokens, of which the last stands at this position."""
    module.set_attn_implementation("hicache_trace")
    trace = Trace()
    reset = _trace.set(trace)
    expanding = [part for part in module.modules() if _can_keep_a_latent(part)]
    for part in expanding:
        part.expand_kv = functools.partial(_watch_expansion, part)
    try:
        output = module(
            input_ids=torch.tensor([[3, 4, 5]], device=module.device),
            position_ids=torch.tensor([[0, 1, last_position]], device=module.device),
            use_cache=True,
            logits_to_keep=torch.tensor([2], device=module.device),
        )
    finally:
        _trace.reset(reset)
        for part in expanding:
            del part.expand_kv
    trace.cache = next((output[name] for name in CACHE_NAMES if name in output), None)
    return trace


def window_of(rule: Callable[..., Tensor], context_length: int, device: torch.device) -> int | None:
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


def _can_keep_a_latent(part: Any) -> bool:
    has_parts = all(hasattr(part, name) for name in ("expand_kv", "kv_a_layernorm", "kv_b_proj"))
    return has_parts and getattr(part.kv_b_proj, "bias", None) is None


def _watch_expansion(module: Any, latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    key, value = type(module).expand_kv(module, latent, rope)
    if latent.shape[:-1] == rope.shape[:-1] == (1, 1, key.shape[2]) and rope.numel():
        _trace.get().expansions.append(Expansion(module, rope, latent, key, value))
    return key, value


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
    scale = options.get("scaling") or query.shape[-1] ** -0.5
    expansion = next((made for made in trace.expansions if made.key is key and made.value is value), None)
    trace.layers[module.layer_idx] = Call(
        key, value, rule, scale, options.get("softcap"), options.get("s_aux"), expansion
    )
    return value.new_zeros(1, query.shape[2], query.shape[1], value.shape[3]), None


transformers.AttentionInterface.register("hicache_trace", _watch_attention)
transformers.AttentionMaskInterface.register("hicache_trace", _watch_mask)
