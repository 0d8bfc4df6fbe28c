"""Reads a folder's weights into a transformers model: at the start, and again for each new version."""

import copy
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hicache import InputError
from hicache.engine.model.quantization import CHOICES, choose_scheme


class Reader:
    """It keeps the first folder's config, and reads every folder under that one."""

    def __init__(
        self,
        loader: Any,
        config: Any,
        device: torch.device,
        dtype: str | torch.dtype,
        quantization: str | None,
    ) -> None:
        self.config = config
        self._loader, self._device, self._dtype = loader, device, dtype
        known = (
            config.dtype if dtype == "auto" else getattr(torch, dtype) if isinstance(dtype, str) else dtype
        )
        stored = getattr(_quantized_part(config), "quantization_config", None)
        self.scheme = choose_scheme(stored, quantization, device, known)

    def identity_of(self, files_digest: str) -> str:
        return f"{files_digest}/{self.scheme.tag}" if self.scheme and self.scheme.tag else files_digest

    def read(self, folder: Path) -> Any:
        """A model on the CPU, unless it is kept quantized. Its weights may be mapped from their files."""
        config, scheme = copy.deepcopy(self.config), self.scheme
        options: dict[str, Any] = {}
        if scheme and scheme.settings:
            _quantized_part(config).quantization_config |= scheme.settings
        if scheme and scheme.quantizer:
            options["quantization_config"] = copy.deepcopy(scheme.quantizer)
        if scheme and scheme.is_kept:
            options["device_map"] = {"": self._device}  # Weights are packed for their device's kernels.
        module, report = self._loader.from_pretrained(
            folder,
            config=config,
            dtype=self._dtype,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
        if missing := sorted(report["missing_keys"]):
            raise InputError(f"its files lack {len(missing)} weights, such as {missing[0]}")
        # Without their scales, quantized weights would pass for plain ones.
        layers = dict(module.named_modules())
        unused = [key.rpartition(".") for key in sorted(report["unexpected_keys"])]
        if unread := ["".join(key) for key in unused if key[0] in layers and "weight_scale" in key[2]]:
            raise InputError(
                f"it has scales that its quantization_config does not explain, such as {unread[0]}"
            )
        if (
            scheme
            and scheme.name in CHOICES
            and not any(map(is_traceable_wrapper_subclass, module.parameters()))
        ):
            raise InputError(f"{scheme.name} fits none of its layers; leave out quantization")
        self._dtype = module.dtype
        return module.eval().requires_grad_(False)


class Source(NamedTuple):
    """What it takes to give a loaded model other weights."""

    reader: Reader
    module: Any
    tensors: dict[str, Tensor]
    """By their stock names, as they were before the engine took the module over."""


def plain_tensors(module: nn.Module) -> dict[str, Tensor]:
    """What holds a model's bytes, each once. A torchao weight gives its integers and its scales."""
    found: dict[str, Tensor] = {}

    def add(name: str, tensor: Tensor) -> None:
        if is_traceable_wrapper_subclass(tensor):
            for part in tensor.__tensor_flatten__()[0]:
                add(f"{name}.{part}", getattr(tensor, part))
        else:
            found[name] = tensor

    for name, tensor in (*module.named_parameters(), *module.named_buffers()):
        add(name, tensor)
    return found


def _quantized_part(config: Any) -> Any:
    return config if getattr(config, "quantization_config", None) else config.get_text_config(decoder=True)
