"""What each way of copying must show at start, before any page is trusted to it."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from hicache.tiers.memory.gpu.locking import PageLocked
from hicache.tiers.memory.plans import Place, Plan, Segments, tensor_runs

Copy: TypeAlias = Callable[[Plan, torch.cuda.Stream], None]

_ROW_BYTES = 9001
_WINDOW_BYTES = 64 << 10


def self_check(paths: Mapping[str, Copy], device: torch.device, tier: PageLocked) -> None:
    """Raise unless each path moves the right bytes. The host tier must hold zeros, and is left so."""
    stream = torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        for name, copy in paths.items():
            if not _moves_any_alignment(copy, stream, device):
                raise RuntimeError(f"{name} moved other bytes than plain torch")
            if not all(_reaches_both_ends(copy, stream, device, chunk) for chunk in tier.locked):
                raise RuntimeError(f"{name} sees other bytes in the host tier than the CPU does")


def check_zeroing(copy: Copy, device: torch.device) -> None:
    """Raise unless a plan with no source clears its rows, and no other bytes."""
    expected, stream = _random_bytes(3, _ROW_BYTES), torch.cuda.Stream(device)
    with torch.cuda.stream(stream):
        gpu = expected.to(device, copy=True)
        copy(plan_rows(gpu[:, 3:], None, [[2], [0]]), stream)
        expected[[2, 0], 3:] = 0
        if not torch.equal(gpu.cpu(), expected):
            raise RuntimeError("the copy kernel cleared other bytes than plain torch")


def plan_rows(target: Tensor, source: Tensor | None, index: ArrayLike) -> Plan:
    """Each entry of `index` is a row of the target, and one of the source unless that is zeros."""
    places = Place(tensor_runs(target), 1), None if source is None else Place(tensor_runs(source), 1)
    return Plan(Segments.between(*places, 0, target.shape[1]), np.array(index, np.int64))


def _moves_any_alignment(copy: Copy, stream: torch.cuda.Stream, device: torch.device) -> bool:
    before = _random_bytes(2, 32, _ROW_BYTES + 23)
    host, gpu, (expected_host, expected_gpu) = before[0].pin_memory(), before[1].to(device, copy=True), before
    for row, shift in zip(range(0, 30, 6), (0, 8, 4, 2, 1), strict=True):
        here, there = slice(0, _ROW_BYTES), slice(shift, shift + _ROW_BYTES)
        loaded, saved = [row, row + 1, row + 3], [row + 2, row + 4]
        copy(plan_rows(gpu[:, there], host[:, here], [[to, to + 1] for to in loaded]), stream)
        expected_gpu[loaded, there] = expected_host[[to + 1 for to in loaded], here]
        copy(plan_rows(host[:, here], gpu[:, there], [[to, 31] for to in saved]), stream)
        expected_host[saved, here] = expected_gpu[31, there]
    stream.synchronize()
    return torch.equal(host, expected_host) and torch.equal(gpu.cpu(), expected_gpu)


def _reaches_both_ends(copy: Copy, stream: torch.cuda.Stream, device: torch.device, chunk: Tensor) -> bool:
    """The tier is registered in place, so the driver maps it otherwise than memory that it allocated."""
    for window in (chunk[:_WINDOW_BYTES].view(1, -1), chunk[-_WINDOW_BYTES:].view(1, -1)):
        loaded, saved = _random_bytes(2, *window.shape)
        arrived, leaving = torch.zeros_like(loaded, device=device), saved.to(device)
        try:
            window.copy_(loaded)
            copy(plan_rows(arrived, window, [[0, 0]]), stream)
            copy(plan_rows(window, leaving, [[0, 0]]), stream)
            stream.synchronize()
            if not (torch.equal(arrived.cpu(), loaded) and torch.equal(window, saved)):
                return False
        finally:
            window.zero_()
    return True


def _random_bytes(*shape: int) -> Tensor:
    return torch.randint(256, shape, dtype=torch.uint8, device="cpu", generator=torch.Generator())
