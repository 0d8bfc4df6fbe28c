"""Reads an adapter as peft saves it, and refuses by name whatever is more than plain LoRA."""

import hashlib
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import safetensors.torch
import torch
from torch import Tensor

from hicache import InputError
from hicache.engine.adapters.targets import Targets, short_name

CONFIG, WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_KEY = re.compile(r"(?:base_model\.model\.)?(.+)\.lora_([AB])\.weight")
# Any other setting must be off, since a later peft may bring one that changes the forward.
_UNDERSTOOD = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "runtime_config", "ensure_weight_tying"),
    *("eva_config", "corda_config", "loftq_config", "lora_ga_config"),
}
# The other ways to begin training also change the base model's weights.
_PLAIN_BEGINNINGS = (True, False, "gaussian", "eva", "orthogonal")
_MERGE = "merge it into the model, and serve that"


class Pair(NamedTuple):
    """It adds `scale * up @ down` to one layer's weight."""

    down: Tensor
    up: Tensor
    scale: float


def read_pairs(folder: Path, targets: Targets) -> dict[int, Pair]:
    """By the target's number, in rising order."""
    config = _read_config(folder / CONFIG)
    halves: dict[str, dict[str, Tensor]] = {}
    for key, tensor in _read_weights(folder / WEIGHTS).items():
        match = _KEY.fullmatch(key)
        if match and match[1].endswith(".kv_b_proj") and short_name(match[1]) not in targets.numbers:
            raise InputError("it changes kv_b_proj, which attention on the latent skips; use --mla expanded")
        if not match or short_name(match[1]) not in targets.numbers:
            raise InputError(
                f"it has {key[:200]!r}, but only the LoRA weights of linear layers that every token passes "
                f"through can be served; check that it was made for this model, or {_MERGE}"
            )
        halves.setdefault(match[1], {})[match[2]] = tensor
    if not halves:
        raise InputError(f"its {WEIGHTS} has no weights; save it again")
    pairs = {}
    for name, half in halves.items():
        number = targets.numbers[short_name(name)]
        target, rank = targets.layers[number], _setting(config, "r", "rank_pattern", name)
        for letter, shape in (("A", (rank, target.inputs)), ("B", (target.outputs, rank))):
            _check_tensor(f"{name}.lora_{letter}", half.get(letter), shape)
        alpha = _setting(config, "lora_alpha", "alpha_pattern", name)
        pairs[number] = Pair(half["A"], half["B"], alpha / (rank**0.5 if config.get("use_rslora") else rank))
    return dict(sorted(pairs.items()))


def digest_of(pairs: dict[int, Pair], targets: Targets) -> str:
    """Of all that changes the forward. The adapter's name, and how its files are written, do not count."""
    result = hashlib.sha256()
    for number, (down, up, scale) in pairs.items():
        for tensor in (down, up):
            result.update(
                json.dumps([targets.layers[number].name, scale, str(tensor.dtype), *tensor.shape]).encode()
            )
            result.update(tensor.view(torch.uint8).numpy().data)
    return result.hexdigest()


def _read_config(file: Path) -> dict[str, Any]:
    try:
        config = json.loads(file.read_bytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"its {CONFIG} is not JSON ({error}); save it again") from None
    if not isinstance(config, dict):
        raise InputError(f"its {CONFIG} is not a JSON object; save it again")
    if config.get("peft_type") != "LORA":
        raise InputError(
            f"its peft_type is {config.get('peft_type')!r:.80}, and only LORA is served; {_MERGE}"
        )
    if (beginning := config.get("init_lora_weights", True)) not in _PLAIN_BEGINNINGS:
        raise InputError(
            f"its init_lora_weights is {beginning!r:.80}, which changes the base weights too; "
            "save it with path_initial_model_for_weight_conversion"
        )
    if not isinstance(config.get("use_rslora"), bool | None):
        raise InputError(f"its use_rslora is {config['use_rslora']!r:.80}; give true or false")
    for name, value in config.items():
        if name not in _UNDERSTOOD and value and (name, value) != ("bias", "none"):
            raise InputError(
                f"it sets {name!r:.80} to {value!r:.80}, and only plain LoRA is served; {_MERGE}"
            )
    return config


def _read_weights(file: Path) -> dict[str, Tensor]:
    # A mapped file that is cut short while it is read would end the process.
    try:
        return safetensors.torch.load(file.read_bytes())
    except (safetensors.SafetensorError, KeyError, ValueError) as error:
        raise InputError(
            f"its {WEIGHTS} cannot be read ({error}); copy it again, or wait until it is whole"
        ) from None


def _setting(config: dict[str, Any], name: str, patterns: str, layer: str) -> Any:
    """A layer's own value, by the first pattern that matches the end of its name, or else the adapter's."""
    try:
        own = (v for p, v in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({p})$", layer))
        value: Any = next(own, config.get(name))
    except (AttributeError, re.error):
        raise InputError(f"its {patterns} must map regular expressions to numbers; save it again") from None
    if type(value) not in (int, float) or not abs(value) < 2**31 or (name == "r" and value < 1):
        raise InputError(f"its {name} is {value!r:.80}; give the number that it was trained with")
    return value


def _check_tensor(name: str, tensor: Tensor | None, shape: tuple[int, int]) -> None:
    if tensor is None:
        raise InputError(f"it lacks {name}; save it again")
    if tensor.shape != shape:
        raise InputError(
            f"its {name} is {list(tensor.shape)}, but this model and its r need {list(shape)}; "
            "check that it was made for this model"
        )
    if not tensor.is_floating_point() or tensor.itemsize < 2:
        raise InputError(f"its {name} is {tensor.dtype}; save it in float32, bfloat16 or float16")
    if not math.isfinite(tensor.sum(dtype=torch.float32)):
        raise InputError(f"its {name} is not finite; take an earlier checkpoint")
