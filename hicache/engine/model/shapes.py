"""What a model would keep, and its tokenizer, with no weights downloaded or read."""

from pathlib import Path
from typing import Any

import torch

from hicache import InputError, ModelSpec

_DTYPES = ("float32", "bfloat16", "float16")


def describe_model(name: str, dtype: str = "auto") -> ModelSpec:
    """The components that `load_model` would find. The dtype "auto" is the checkpoint's, as on a GPU."""
    if dtype not in ("auto", *_DTYPES):
        raise InputError(f"dtype is {dtype!r}; use auto, {', '.join(_DTYPES)}")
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


def load_tokenizer(name: str) -> Any:
    return _load("AutoTokenizer", name, "tokenizer")


def _load(loader: str, name: str, what: str) -> Any:
    """The hub is only asked for what has not been downloaded."""
    path = Path(name).expanduser()
    if not path.exists() and name.startswith(("/", ".", "~")):
        raise InputError(f"model {name!r} does not exist; give a folder with config.json, or a hub name")
    import transformers

    for local in (True, False):
        try:
            return getattr(transformers, loader).from_pretrained(
                path if path.exists() else name, local_files_only=local, trust_remote_code=False
            )
        except Exception as error:
            reason = str(error).strip().partition("\n")[0]
    raise InputError(f"model {name!r} has no {what} that can be read: {reason}")
