"""What a model would keep, and its tokenizer, with no weights downloaded or read."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from hicache import FullAttention, InputError, ModelSpec, RecurrentState

LATENT = "latent"

_DTYPES = ("float32", "bfloat16", "float16")
# A config with one of these has layers that keep no latent.
_SIGNS_OF_A_HYBRID = (
    "linear_attn_config",
    "layers_block_type",
    "full_attention_interval",
    "layer_group_size",
)
_INDEX_GROUP, _SCALE_BYTES = 128, 4


def describe_model(name: str, dtype: str = "auto") -> ModelSpec:
    """The components that `load_model` would find. The dtype "auto" is the checkpoint's, as on a GPU."""
    _check_dtype(dtype)
    config = _load("AutoConfig", name, "config")
    import transformers

    from hicache.engine.model.network import Network

    chosen = getattr(torch, dtype) if dtype != "auto" else config.dtype or config.get_text_config().dtype
    try:
        with torch.device("meta"):
            module = transformers.AutoModelForCausalLM.from_config(
                config, dtype=chosen or torch.float32, trust_remote_code=False
            )
        return ModelSpec(name, Network(module.eval()).components)
    except Exception as error:  # transformers raises errors of every type for a model that it cannot run.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"model {name!r} ({config.model_type}) is not supported: {reason}") from error


def describe_with_latent(name: str, dtype: str = "auto") -> ModelSpec:
    """The same, but with what SGLang and vLLM keep of MLA: one latent a layer, in place of keys and values.

    Its size is read from the config's own fields, so a model that needs remote code is described too.
    """
    _check_dtype(dtype)
    try:
        fields, _ = _load("PreTrainedConfig", name, "config", "get_config_dict")
        fields |= fields.get("text_config") or {}
        if not fields.get("kv_lora_rank"):
            return describe_model(name, dtype)
        kinds = set(fields.get("layer_types") or ())
        if len(kinds) > 1 or any(fields.get(sign) for sign in _SIGNS_OF_A_HYBRID) or "num_layers" in fields:
            components = dict(describe_model(name, dtype).components)
        else:
            components = {
                "kv": FullAttention(layers=fields.get("num_hidden_layers"), tensors=_latent(fields, dtype))
            }
        for key, part in components.items():
            if not isinstance(part, RecurrentState):
                components[key] = replace(part, tensors=_latent(fields, dtype))
        return ModelSpec(name, components)
    except InputError as error:
        raise InputError(f"{str(error).rstrip('.')}. --token-bytes can stand in for a config") from None


def _latent(fields: dict[str, Any], dtype: str) -> dict[str, Any]:
    chosen = fields.get("dtype") or fields.get("torch_dtype") if dtype == "auto" else dtype
    try:
        width = fields["kv_lora_rank"] + (fields.get("qk_rope_head_dim") or 0)
        tensors = {LATENT: ((width,), getattr(torch, chosen if chosen in _DTYPES else "bfloat16"))}
        if index := fields.get("index_head_dim"):
            # Sparse attention keeps a key to choose tokens by, in fp8 with a scale for each group.
            tensors["index"] = (index + index // _INDEX_GROUP * _SCALE_BYTES,), torch.uint8
    except TypeError:
        raise InputError("the config's sizes of the latent are not numbers") from None
    return tensors


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name, "tokenizer")


def _check_dtype(dtype: str) -> None:
    if dtype not in ("auto", *_DTYPES):
        raise InputError(f"dtype is {dtype!r}; use auto, {', '.join(_DTYPES)}")


def _load(loader: str, name: str, what: str, method: str = "from_pretrained") -> Any:
    """The hub is only asked for what has not been downloaded."""
    path = Path(name).expanduser()
    if not path.exists() and name.startswith(("/", ".", "~")):
        raise InputError(f"model {name!r} does not exist; give a folder with config.json, or a hub name")
    import transformers

    for local in (True, False):
        try:
            return getattr(getattr(transformers, loader), method)(
                path if path.exists() else name, local_files_only=local, trust_remote_code=False
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
    raise InputError(f"model {name!r} has no {what} that can be read: {reason}")
