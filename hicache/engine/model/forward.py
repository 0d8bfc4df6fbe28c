"""The forward that is running, and the one door through which its layers reach the cache.

All that depends on a step's sequences lies behind `on_cache`. The rest of a forward treats every token alike,
so it can be compiled, and captured for a number of tokens.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias, cast

import torch
from torch import Tensor

from hicache.engine.execution.batch import Batch, Work

Kind: TypeAlias = Literal["attention", "mixer", "delta rule"]


@dataclass
class Forward:
    works: Mapping[tuple[Kind, int], Work]
    """By kind and layer."""
    batch: Batch
    layer: int = 0
    """The compiled layer that is running. Its code does not know, so that like layers share it."""
    hidden: Tensor | None = None


# Not every family hands keyword arguments down to its mixers, and several threads may share a model.
_forward: ContextVar[Forward] = ContextVar("forward")
current = _forward.get


@contextmanager
def running(works: Mapping[tuple[Kind, int], Work], batch: Batch) -> Iterator[Forward]:
    forward = Forward(works, batch)
    reset = _forward.set(forward)
    try:
        yield forward
    finally:
        _forward.reset(reset)


def on_cache(kind: Kind, module: Any, inputs: list[Tensor], token_shape: list[int]) -> Tensor:
    """Do a module's work on the cache. The inputs and the result have a row for each token."""
    if torch.compiler.is_compiling():
        return cast(Tensor, _on_cache_when_compiled(kind, inputs, token_shape))
    return _work(kind, module.layer_idx, inputs, token_shape)


def _work(kind: Kind, layer: int, inputs: list[Tensor], token_shape: list[int]) -> Tensor:
    forward = _forward.get()
    work, batch = forward.works[kind, layer], forward.batch
    return batch.defer(work, inputs, token_shape) if batch.defer else work(batch, *inputs)


@torch.library.custom_op("hicache::on_cache", mutates_args=())
def _on_cache_when_compiled(kind: str, inputs: list[Tensor], token_shape: list[int]) -> Tensor:
    return _work(cast(Kind, kind), _forward.get().layer, inputs, token_shape).contiguous()


@_on_cache_when_compiled.register_fake
def _shape_of_result(kind: str, inputs: list[Tensor], token_shape: list[int]) -> Tensor:
    return inputs[0].new_empty(inputs[0].shape[0], *token_shape)
