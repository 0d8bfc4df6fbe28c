"""The layers of a model that an adapter may change.

They are learnt by watching one forward: a linear layer qualifies if it is called on every token once, in
order. So one whose weights are read directly, or that sees only some tokens, is never silently left as it is.
"""

import re
import weakref
from collections import Counter
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from hicache import HiCache, ModelSpec
from hicache.engine.execution.runner import Runner
from hicache.engine.model.loading import Model

# These differ between a model's text-only and multimodal classes, and between versions of transformers.
_WRAPPERS = re.compile(r"((base_model|model|language_model|transformer|backbone)\.)*")
_PROBE_COUNTS = (2, 3)
_PROBE_PAGE_SIZE = 4


class Target(NamedTuple):
    name: str
    module: nn.Module
    inputs: int
    outputs: int


class Targets:
    """Use `targets_of`, so that all the adapters of a model number its layers alike."""

    def __init__(self, model: Model) -> None:
        self.dtype = model.dtype
        self._network = weakref.ref(model.network)
        module = model.network._module
        # An image's encoder runs apart from the steps, and so sees none of their tokens.
        linear = [
            Target(short_name(name), part, *widths)
            for name, part in module.named_modules()
            if (widths := _widths(part))
            and part is not module.get_output_embeddings()
            and ".experts." not in name
        ]
        rows = _rows_seen(model, [target.module for target in linear])
        self.layers = [target for target in linear if rows[target.module] == sum(_PROBE_COUNTS)]
        self.numbers = {target.name: number for number, target in enumerate(self.layers)}

    def are_of(self, model: Model) -> bool:
        return self._network() is model.network


_known: weakref.WeakKeyDictionary[Any, Targets] = weakref.WeakKeyDictionary()


def targets_of(model: Model) -> Targets:
    if model.network not in _known:
        _known.setdefault(model.network, Targets(model))
    return _known[model.network]


def short_name(name: str) -> str:
    """A module's name from the decoder down, such as layers.0.self_attn.q_proj."""
    return _WRAPPERS.sub("", name, count=1)


def _widths(module: Any) -> tuple[int, int] | None:
    if isinstance(module, nn.Linear):
        return module.in_features, module.out_features
    if type(module).__name__ == "Conv1D":  # GPT-2's linear layer.
        return module.nx, module.nf
    return None


def _rows_seen(model: Model, modules: list[nn.Module]) -> Counter[nn.Module]:
    rows = Counter[nn.Module]()

    def count(module: nn.Module, _inputs: Any, output: Tensor) -> None:
        rows[module] += output.shape[:-1].numel()

    spec = ModelSpec("probe", model.network.components)
    size_bytes = 4 * _PROBE_PAGE_SIZE * spec.token_bytes + 8 * spec.state_bytes + (1 << 20)
    sizes: dict[str, Any] = {"device_size": size_bytes, "host_size": 0, "max_running": 2}
    with (
        HiCache(spec, device=model.device, page_size=_PROBE_PAGE_SIZE, **sizes) as cache,
        ExitStack() as hooks,
    ):
        for module in modules:
            hooks.enter_context(module.register_forward_hook(count))
        batch = Runner(model.network, cache, tuned=False).tuning.path.made_up_batch(_PROBE_COUNTS)
        model.network(torch.zeros_like(batch.step.positions), batch)
    return rows
