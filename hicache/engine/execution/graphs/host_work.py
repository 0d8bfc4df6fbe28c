"""Finds the operations that a CUDA graph cannot hold, before a capture fails on one."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode


class RefuseHostWork(TorchDispatchMode):
    """Raises at an operation of this thread that reads a tensor on the host, or takes data from there."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composites such as `item` and `to` arrive whole.
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if _needs_host(func, args, kwargs, result):
            raise RuntimeError(f"its forward needs the host, in {func}")
        return result


def _needs_host(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    name = func.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        by_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return by_mask and (name == "index" or args[2].numel() > 1)  # One value is a masked fill.
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "lift_fresh":
        return bool(result.ndim or not result.is_cpu)  # A tensor from a list. A bare number is harmless.
    if name in ("_to_copy", "copy_"):
        return bool(result.device != args[name == "copy_"].device)
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
