"""Decides how quantized weights are loaded: kept small where the device has kernels, and else expanded.

transformers' quantizers do the work. They pass over settings that they do not know, and then give wrong
answers, so this names what may reach them.
"""

import importlib.metadata
import importlib.util
from dataclasses import dataclass, field
from typing import Any

import torch

from hicache import InputError

CHOICES = ("int8", "int4")
_INT4_GROUP = 64  # The largest that divides the widths of nearly all models.
_FIRST_GPU_WITH_FP8 = (8, 9)


@dataclass(frozen=True)
class Scheme:
    name: str
    is_kept: bool
    """Whether the weights stay small. Otherwise they are expanded to the model's dtype at load."""
    tag: str = ""
    """Joins the identity, since the same files give other bytes under another scheme."""
    settings: dict[str, Any] = field(default_factory=dict)
    """They join the checkpoint's own `quantization_config`."""
    quantizer: Any = None
    """transformers' config, for a checkpoint that is quantized as it loads."""


def choose_scheme(
    stored: dict[str, Any] | None, wanted: str | None, device: torch.device, dtype: torch.dtype
) -> Scheme | None:
    """`stored` is the checkpoint's `quantization_config`, and `wanted` is one of `CHOICES`."""
    if not stored:
        return _at_load(wanted, device, dtype) if wanted else None
    method = "bitsandbytes" if "load_in_4bit" in stored else stored.get("quant_method")
    if wanted:
        raise InputError(f"it is quantized already, with {method}; leave out quantization ({wanted})")
    if method in ("fp8", "mxfp8"):
        _require("accelerate", method)
        # transformers takes these kernels from the hub, through that package.
        if method == "fp8" and _multiplies_fp8(device, dtype) and importlib.util.find_spec("kernels"):
            return Scheme(method, is_kept=True, tag=method)
        return Scheme(method, is_kept=False, settings={"dequantize": True})
    if method == "mxfp4":
        return Scheme(method, is_kept=False, settings={"dequantize": True})
    if method == "compressed-tensors":
        return _compressed_tensors(stored, device, dtype)
    if method == "torchao":
        _require("torchao", method)
        if "Activation" in str(stored.get("quant_type")):
            raise InputError(
                "its torchao scheme quantizes activations, which can make a page depend on its batch; "
                "use a checkpoint that quantizes only weights"
            )
        return Scheme(method, is_kept=True, tag=method)
    raise InputError(
        f"it is quantized with {method!r}, which is not supported; use a checkpoint in fp8, mxfp4, "
        f"compressed-tensors or torchao, or a plain one with quantization {' or '.join(CHOICES)}"
    )


def _at_load(name: str, device: torch.device, dtype: torch.dtype) -> Scheme:
    _require("torchao", name)
    import transformers
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig
    from torchao.quantization import Int4WeightOnlyConfig, Int8WeightOnlyConfig

    # Left to itself, torchao changes the compiler's settings and float32's precision for the whole process.
    alone = {"set_inductor_config": False}
    if name == "int8":
        form = Int8WeightOnlyConfig(version=2, **alone)
    elif device.type == "cpu":
        form = PrototypeInt4WeightOnlyConfig(_INT4_GROUP, **alone)
    elif dtype == torch.bfloat16:
        form = Int4WeightOnlyConfig(_INT4_GROUP, int4_packing_format="tile_packed_to_4d", **alone)
    else:
        raise InputError(f"int4 has no kernel for {dtype} on a GPU; set dtype to bfloat16")
    # Another version may round the weights in another way.
    tag = f"{name} {type(form).__name__} {importlib.metadata.version('torchao')}"
    return Scheme(name, is_kept=True, tag=tag, quantizer=transformers.TorchAoConfig(form))


def _compressed_tensors(stored: dict[str, Any], device: torch.device, dtype: torch.dtype) -> Scheme:
    name = "compressed-tensors"
    _require("compressed_tensors", name)
    groups = [group for group in (stored.get("config_groups") or {}).values() if isinstance(group, dict)]
    weights = [group["weights"] for group in groups if group.get("weights")]
    unsupported = {
        "rotates activations (transform_config)": stored.get("transform_config"),
        "stores sparse weights": (stored.get("sparsity_config") or {}).get("format", "dense") != "dense",
        "reorders columns (actorder)": any(
            each.get("actorder") in ("group", "dynamic", True) for each in weights
        ),
        "mixes several kinds of weights": any(each != weights[0] for each in weights),
    }
    for what, is_so in unsupported.items():
        if is_so:
            raise InputError(
                f"its {name} scheme {what}, which is not supported; use a checkpoint without that"
            )
    # The cache decides how keys and values are kept.
    settings = {"kv_cache_scheme": None}
    is_fp8_by_row = weights and (weights[0].get("type"), weights[0].get("num_bits")) == ("float", 8)
    if (
        is_fp8_by_row
        and weights[0].get("strategy") in ("tensor", "channel")
        and _multiplies_fp8(device, dtype)
    ):
        return Scheme(
            name, is_kept=True, tag=f"{name} fp8", settings=settings | {"use_optimized_inference": True}
        )
    return Scheme(name, is_kept=False, tag=f"{name} expanded", settings=settings | {"dequantize": True})


def _multiplies_fp8(device: torch.device, dtype: torch.dtype) -> bool:
    return (
        device.type == "cuda"
        and dtype == torch.bfloat16
        and torch.cuda.get_device_capability(device) >= _FIRST_GPU_WITH_FP8
    )


def _require(package: str, scheme: str) -> None:
    if not importlib.util.find_spec(package):
        raise InputError(f"{scheme} weights need {package}; run pip install 'hicache[quantization]'")
