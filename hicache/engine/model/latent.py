"""Multi-head latent attention (MLA), run on its latent.

transformers expands a token's latent into a key and a value for every head. That map is linear, so it can go
on the other side: its key half is applied to the query, and its value half to the result. Attention then
reads the latent itself, as one head that all queries share, beside the small rotary part of the key.
"""

from typing import Any

import torch
from torch import Tensor, nn

from hicache import InputError
from hicache.engine.model import forward

ROPE, LATENT = "rope", "latent"
"""The names of a component's tensors, which stand where keys and values do."""


def check_form(mla: object) -> None:
    if mla not in ("latent", "expanded"):
        raise InputError(f"mla is {mla!r}; use latent or expanded")


def tensors(rope_dim: int, rank: int, dtype: torch.dtype) -> dict[str, Any]:
    """What a token keeps in each layer, for the engine and for plans alike."""
    return {name: ((width,), dtype) for name, width in ((ROPE, rope_dim), (LATENT, rank)) if width}


def adopt(layer: Any) -> None:
    """From now on, this attention module passes on its rotary key and its latent as they are."""
    layer.expand_kv = _leave_compressed
    read_weights(layer)


@torch.no_grad()
def read_weights(module: nn.Module) -> None:
    """Keep a dense copy of each quantized expansion. Call it again when the weights have changed."""
    layers: list[Any] = [m for m in module.modules() if vars(m).get("expand_kv") is _leave_compressed]
    for layer in layers:
        expansion, like = layer.kv_b_proj, layer.kv_a_layernorm.weight
        weight = getattr(expansion, "weight", None)
        if type(expansion) is nn.Linear and type(weight) is nn.Parameter and weight.dtype == like.dtype:
            layer.dense_expansion = None
            continue
        dense = expansion(torch.eye(len(like), dtype=like.dtype, device=like.device)).T
        if getattr(layer, "dense_expansion", None) is None:
            layer.dense_expansion = dense.contiguous()
        else:
            layer.dense_expansion.copy_(dense)  # A CUDA graph knows its address.


def attend(layer: Any, query: Tensor, rope: Tensor, latent: Tensor) -> Tensor:
    """The tensors are [tokens, heads or 1, dim]. The result is [tokens, heads, v_dim]."""
    heads, rank, plain_dim = query.shape[1], latent.shape[2], query.shape[2] - rope.shape[2]
    weight = layer.kv_b_proj.weight if layer.dense_expansion is None else layer.dense_expansion
    expansion = weight.view(heads, -1, rank)
    absorbed = torch.bmm(query[..., :plain_dim].transpose(0, 1), expansion[:, :plain_dim]).transpose(0, 1)
    query = torch.cat([query[..., plain_dim:], absorbed], -1)
    mix = forward.on_cache("attention", layer, [query, rope, latent], [heads, rank])
    return torch.bmm(mix.transpose(0, 1), expansion[:, plain_dim:].mT).transpose(0, 1)


def _leave_compressed(latent: Tensor, rope: Tensor) -> tuple[Tensor, Tensor]:
    return rope, latent
