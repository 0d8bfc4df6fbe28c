"""Compiles a model's layers, which fuses their norms, rotary embeddings, activations and residuals.

Like layers share one compiled program, for any number of tokens, so the time to compile does not grow with
the model's depth. A batch that does not ask for it still runs the stock layers.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from hicache.engine.model import forward

_MOST_PROGRAMS = 64  # In a process: one for each kind of layer of each model, and one more for a lone token.


def wrap_layers(module: Any) -> None:
    """Safe twice."""
    decoder = module.get_decoder()
    layers = max((part for part in decoder.children() if isinstance(part, nn.ModuleList)), key=len)
    for number, layer in enumerate(layers):
        layer.forward = functools.partial(_run_layer, number, layer)


def _run_layer(number: int, layer: nn.Module, hidden: Tensor, *arguments: Any, **options: Any) -> Any:
    running = forward.current()
    if not running.batch.fused:
        return _stock(layer, hidden, *arguments, **options)
    running.layer = number
    for value in tree_leaves((hidden, arguments, options)):
        if isinstance(value, Tensor) and value.shape[:2] == hidden.shape[:2]:
            torch._dynamo.maybe_mark_dynamic(value, 1)
    with torch._dynamo.config.patch(recompile_limit=_MOST_PROGRAMS):
        return _compiled()(layer, hidden, *arguments, **options)


def _stock(layer: nn.Module, *arguments: Any, **options: Any) -> Any:
    return type(layer).forward(layer, *arguments, **options)


@functools.cache
def _compiled() -> Callable[..., Any]:
    options: dict[str, Any] = {
        "compile_threads": 1,  # A few small kernels compile sooner than a pool of processes starts.
        "force_pointwise_cat": True,  # Or the two halves of a rotary embedding may take a launch each.
    }
    return torch.compile(_stock, fullgraph=True, options=options)
