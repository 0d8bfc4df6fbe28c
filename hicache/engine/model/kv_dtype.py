"""The dtype of keys and values, where it is not the model's. Both the engine and plans size by it."""

from dataclasses import replace
from typing import Any

import torch

from hicache import InputError, RecurrentState
from hicache.engine.execution.batch import FP8

_NAMES = {
    "auto": None,
    **dict.fromkeys(("fp8", "fp8_e4m3"), FP8),
    "fp8_e5m2": torch.float8_e5m2,
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    "float32": torch.float32,
}


def wants_fp8(kv_dtype: object) -> bool:
    """The engine takes fewer names than a plan does."""
    if kv_dtype not in ("auto", "fp8", "fp8_e4m3"):
        raise InputError(f"kv_dtype is {kv_dtype!r}; use fp8, which is e4m3, or auto for the model's dtype")
    return kv_dtype != "auto"


def named_dtype(kv_dtype: str) -> torch.dtype | None:
    """Any that SGLang or vLLM takes. None stands for the model's own."""
    if kv_dtype not in _NAMES:
        raise InputError(f"kv_dtype is {kv_dtype!r}; use auto, fp8, bfloat16, float16 or float32")
    return _NAMES[kv_dtype]


def in_dtype(part: Any, dtype: torch.dtype) -> Any:
    """A component with its pages in `dtype`. Recurrent state stays, and so does what is quantized already."""
    if isinstance(part, RecurrentState):
        return part
    tensors = {name: (s, dtype if old.is_floating_point else old) for name, (s, old) in part.tensors.items()}
    return replace(part, tensors=tensors)
