"""The identity of a model in memory, which may have been trained, merged or cast since it was loaded."""

import hashlib
import json
from typing import Any

import torch
import transformers

from hicache import InputError

_SAMPLES = 16
_ADAPTER_FIELDS = ("active_adapters", "disable_adapters", "merged_adapters", "scaling")


class Identity:
    """`given` stands for the weights as they are now, and saves hashing them. Later ones are hashed."""

    def __init__(self, model: Any, given: str | None) -> None:
        if given is not None and (not isinstance(given, str) or not given.strip()):
            raise InputError(f"identity is {given!r}; give a name that changes whenever the weights do")
        self._model = model
        tensors = self._tensors()
        self._stamp = _stamp(tensors)
        self._weights = given or _digest(tensors)

    def current(self) -> str:
        tensors = self._tensors()
        if (stamp := _stamp(tensors)) != self._stamp:
            self._weights, self._stamp = _digest(tensors), stamp
        config = self._model.config
        settings = json.loads(config.to_json_string(use_diff=False))
        settings.pop("_name_or_path", None)
        facts = [self._weights, self._model.dtype, type(self._model).__name__, settings]
        # Some attention functions leave out a model's soft cap or sinks.
        facts += [config._attn_implementation, transformers.__version__]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()

    def adapter(self) -> str | None:
        """Which of PEFT's adapters are in force, and how strongly. Their weights are among the model's."""
        states = [
            [name, *(getattr(module, field, None) for field in _ADAPTER_FIELDS)]
            for name, module in self._model.named_modules()
            if hasattr(type(module), "active_adapters") and hasattr(type(module), "disable_adapters")
            if not isinstance(module, transformers.PreTrainedModel)
        ]
        return hashlib.sha256(repr(states).encode()).hexdigest() if states else None

    def _tensors(self) -> dict[str, torch.Tensor]:
        state = self._model.state_dict(keep_vars=True)
        return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _readable(tensor: torch.Tensor) -> bool:
    """Offloaded weights hold no bytes, and quantized ones may hide theirs in a subclass."""
    return not tensor.is_meta and type(tensor.data) is torch.Tensor


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.contiguous().view(-1).view(torch.uint8)


def _stamp(tensors: dict[str, torch.Tensor]) -> list[object]:
    """Cheap enough for every call. Writes through `.data` leave the version alone, hence the samples."""
    stamp: list[object] = []
    samples: dict[torch.device, list[torch.Tensor]] = {}
    for name, tensor in tensors.items():
        stamp.append((name, tensor.shape, tensor.dtype, 0 if tensor.is_inference() else tensor._version))
        if _readable(tensor) and tensor.numel():
            step = max(1, (tensor.numel() - 1) // _SAMPLES)
            sample = tensor.data.reshape(-1)[::step].clone(memory_format=torch.contiguous_format)
            samples.setdefault(tensor.device, []).append(_bytes(sample))
            stamp.append(tensor.data_ptr())
    return stamp + [torch.cat(parts).cpu().numpy().tobytes() for parts in samples.values()]


def _digest(tensors: dict[str, torch.Tensor]) -> str:
    digest = hashlib.sha256()
    for name, tensor in tensors.items():
        if not _readable(tensor):
            raise InputError(
                f"weight {name} is offloaded or packed, and cannot be hashed; "
                "give PrefixCache an identity= that changes whenever the weights do"
            )
        digest.update(f"{name} {tuple(tensor.shape)} {tensor.dtype};".encode())
        digest.update(_bytes(tensor.data).cpu().numpy().data)
    return digest.hexdigest()
