"""Rotary embeddings that would need the host in each forward, as tables on the device."""

import functools
from typing import Any

import torch
from torch import Tensor

# It makes its frequencies on the CPU each time, and reads the largest position.
_NEEDS_THE_HOST = ("PhimoeRotaryEmbedding",)


@torch.inference_mode()
def tabulate_on_the_device(module: Any, context_length: int) -> None:
    for part in module.modules():
        if type(part).__name__ in _NEEDS_THE_HOST:
            like = torch.empty(0, dtype=module.dtype, device=module.device)
            cos, sin = part(like, torch.arange(context_length, device=module.device)[None])
            part.forward = functools.partial(_look_up, cos[0], sin[0])


def _look_up(cos: Tensor, sin: Tensor, _hidden: Tensor, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    return cos[position_ids], sin[position_ids]
