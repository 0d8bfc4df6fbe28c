"""Copies one sequence's state out of a lease's pages, and into them."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch

from hicache import HiCache, Lease, RecurrentState, SlidingWindow
from hicache.plugins.transformers.layers import Tensors


def read(cache: HiCache, lease: Lease) -> Tensors:
    """A copy of all that the model needs to go on from the lease's length."""
    length, page_size = lease.length, cache.page_size
    step = cache.prepare([lease], [1], tentative=[lease])  # Only for its tables.
    tensors: Tensors = {}
    for name, component, layer, buffers in _buffers(cache):
        if isinstance(component, RecurrentState):
            tensors |= {(layer, key): buffer[step.rows] for key, buffer in buffers.items()}
        else:
            table = step.tables(name)[layer]
            pages = table.pages[0, : (length - int(table.starts[0])) // page_size]
            wanted = component.window - 1 if isinstance(component, SlidingWindow) else length
            tensors |= {
                (layer, key): buffer[pages].flatten(0, 1)[-wanted:] for key, buffer in buffers.items()
            }
    step.commit([[]])
    return tensors


def write(cache: HiCache, lease: Lease, tokens: Sequence[int], tensors: Tensors) -> bool:
    """Commit `tokens`, and return whether they were fit to keep.

    Keys and values begin at the lease's length. Recurrent state is that after the last of the tokens.
    """
    page_size, most = cache.page_size, cache.max_step_tokens
    if lease.next_boundary is not None and len(tokens) > most:
        return False  # The state at the end of the first step is not known.
    if not torch.stack([tensor.isfinite().all().to(cache.device) for tensor in tensors.values()]).all():
        return False
    for start in range(0, len(tokens), most):
        end = min(len(tokens), start + most)
        step = cache.prepare([lease], [end - start])
        for name, component, layer, buffers in _buffers(cache):
            for key, buffer in buffers.items():
                if isinstance(component, RecurrentState):
                    buffer[step.rows] = tensors[layer, key].to(buffer.device)
                else:
                    slots = step.tables(name)[layer].slots
                    new = tensors[layer, key][start:end].to(buffer.device)
                    buffer[slots // page_size, slots % page_size] = new
        step.commit([tokens[start:end]])
    return True


def _buffers(cache: HiCache) -> Iterator[tuple[str, Any, int, Any]]:
    for name, component in cache.spec.components.items():
        for layer, buffers in cache.buffers(name).items():
            yield name, component, layer, buffers
