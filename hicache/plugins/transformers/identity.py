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
        tensors = _tensors(model)
        self._stamp = _stamp(tensors)
        self._weights = given or _digest(tensors)

    def name(self, version: "Version") -> str:
        """The name of the model's pages. It is right only for as long as `version` holds."""
        if version.stamp != self._stamp:
            weights = _digest(_tensors(self._model))
            # Weights that changed while they were hashed may change back, so that digest is not kept.
            if version.holds(thorough=True):
                self._weights, self._stamp = weights, version.stamp
        else:
            weights = self._weights
        facts = [weights, *version.settings]
        return hashlib.sha256(json.dumps(facts, sort_keys=True, default=str).encode()).hexdigest()


class Version:
    """A model as it is at the start of a call, to which each of the call's forwards is held."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._modules = list(model.modules())
        self._adapted = adapted_layers(model)
        self._glance = self._look()
        self.stamp, self.settings = _stamp(_tensors(model)), _settings(model)
        self.adapter = _adapter(self._adapted)

    def holds(self, *, thorough: bool) -> bool:
        """The quick look is for every forward, since a change may be undone before the page is full.

        The thorough one is for every commit. It also sees settings, and writes through `.data`.
        """
        if self._look() != self._glance:
            return False
        model = self._model
        return not thorough or (_stamp(_tensors(model)) == self.stamp and _settings(model) == self.settings)

    def _look(self) -> list[object]:
        look: list[object] = [_adapter(self._adapted), is_chosen_by_hooks(self._adapted)]
        for module in self._modules:
            look += (module.training, *module._modules.values())
            for weight in module._parameters.values():
                if weight is not None:
                    look += (_version(weight), weight.data_ptr() if _readable(weight) else 0)
        return look


def adapted_layers(model: Any) -> dict[str, Any]:
    """The layers that PEFT has given adapters."""
    return {
        name: module
        for name, module in model.named_modules()
        if hasattr(type(module), "active_adapters") and hasattr(type(module), "disable_adapters")
        if not isinstance(module, transformers.PreTrainedModel)
    }


def is_chosen_by_hooks(adapted: dict[str, Any]) -> bool:
    """PEFT passes a call's `adapter_names`, and the offsets of aLoRA, to its layers through hooks."""
    return any(layer._forward_pre_hooks for layer in adapted.values())


def _adapter(adapted: dict[str, Any]) -> str | None:
    """Which of PEFT's adapters are in force, and how strongly. Their weights are among the model's."""
    states = [
        [name, *(getattr(layer, field, None) for field in _ADAPTER_FIELDS)] for name, layer in adapted.items()
    ]
    return hashlib.sha256(repr(states).encode()).hexdigest() if states else None


def _settings(model: Any) -> list[object]:
    config = json.loads(model.config.to_json_string(use_diff=False))
    config.pop("_name_or_path", None)
    # Some attention functions leave out a model's soft cap or sinks.
    attention = model.config._attn_implementation
    return [model.dtype, type(model).__name__, config, attention, transformers.__version__]


def _tensors(model: Any) -> dict[str, torch.Tensor]:
    state = model.state_dict(keep_vars=True)
    return {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}


def _version(tensor: torch.Tensor) -> int:
    """How often it was written in place."""
    return 0 if tensor.is_inference() else tensor._version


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
        stamp.append((name, tensor.shape, tensor.dtype, _version(tensor)))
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
