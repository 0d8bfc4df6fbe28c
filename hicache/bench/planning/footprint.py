"""What a token takes in the whole model, and on each GPU under tensor parallelism, as in SGLang and vLLM."""

import math
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Self

import torch

from hicache import FullAttention, InputError, ModelSpec
from hicache.bench.planning.flags import Flags
from hicache.engine.model.latent import LATENT
from hicache.engine.model.shapes import describe_for_planning
from hicache.engine.options import Options
from hicache.sizes import format_bytes, parse_bytes
from hicache.spec import Component, Paged

_MOST_TOKEN_BYTES = 1 << 26
_STAND_IN_BYTES = 16


@dataclass(frozen=True)
class Footprint:
    whole: ModelSpec
    """Each byte once, as a store keeps it."""
    on_gpu: ModelSpec
    tp: int
    name: str | None
    """None if nothing says how large a token is. Sizes are then in tokens."""

    @classmethod
    def of(cls, options: Options, flags: Flags) -> Self:
        changes_bytes = (options.kv_dtype, options.mla) != (Options.kv_dtype, Options.mla)
        if flags.token_bytes is not None:
            if changes_bytes:
                raise InputError(
                    "--token-bytes is what the cache holds, in its own form; leave --kv-dtype out, and --mla"
                )
            if not 0 < (size := parse_bytes("--token-bytes", flags.token_bytes)) <= _MOST_TOKEN_BYTES:
                most = format_bytes(_MOST_TOKEN_BYTES)
                raise InputError(f"--token-bytes is {flags.token_bytes!r}; give 1 byte to {most}")
            name = options.model or "The model"
            return cls(_plain(size), _plain(-(-size // flags.tp)), flags.tp, name)
        if not options.model:
            if flags.tp > 1 or changes_bytes:
                raise InputError(
                    "--mla, --tp and --kv-dtype change only bytes; give --model, or --token-bytes"
                )
            return cls(_plain(_STAND_IN_BYTES), _plain(_STAND_IN_BYTES), 1, None)
        whole = describe_for_planning(options.model, options.dtype, options.kv_dtype, options.mla).components
        on_gpu = {name: _shard(part, flags.tp) for name, part in whole.items()}
        return cls(ModelSpec(options.model, whole), ModelSpec(options.model, on_gpu), flags.tp, options.model)

    @property
    def stored_share(self) -> Fraction:
        """A store's bytes for each byte on one GPU. It is less than `tp` where GPUs hold the same heads."""
        if self.whole.token_bytes:
            return Fraction(self.whole.token_bytes, self.on_gpu.token_bytes)
        return Fraction(self.whole.state_bytes, self.on_gpu.state_bytes)

    def describe(self) -> str:
        text = f"{self.name} keeps {_bytes_of(self.whole)}"
        if any(LATENT in part.tensors for part in self.whole.components.values()):
            text += ", as MLA's latent"
        if self.tp == 1:
            return text
        text += f". Each of {self.tp} GPUs holds {_bytes_of(self.on_gpu)}"
        if (copies := self.tp / self.stored_share) > 1.01:
            text += f", so device and host memory have {float(copies):.3g} copies, and a store has one"
        return text


def _plain(token_bytes: int) -> ModelSpec:
    return ModelSpec("bytes", {"kv": FullAttention(layers=1, tensors={"kv": ((token_bytes,), torch.uint8)})})


def _shard(part: Component, tp: int) -> Component:
    """A GPU has its share of the heads, and at least one. A latent has no heads, so each has all of it."""
    tensors = dict(part.tensors)
    for name, (shape, dtype) in part.tensors.items() if tp > 1 else ():
        if not isinstance(part, Paged):
            tensors[name] = (-(-math.prod(shape) // tp),), dtype
        elif len(shape) == 2:
            heads, width = shape
            if heads % tp and tp % heads:
                raise InputError(
                    f"--tp is {tp}, but the model has {heads} KV heads; give a divisor or a multiple of that"
                )
            tensors[name] = (max(1, heads // tp), width), dtype
    return replace(part, tensors=tensors)


def _bytes_of(spec: ModelSpec) -> str:
    state = f" and {format_bytes(spec.state_bytes)} a snapshot" if spec.state_bytes else ""
    return f"{spec.token_bytes:,} bytes a token{state}"
