"""Gives each plan to the copy engine or to the kernel. A short timing at start helps to choose."""

import time
from typing import Protocol

import numpy as np
import torch

from hicache.tiers.memory.gpu.copy_engine import CopyEngine
from hicache.tiers.memory.gpu.kernel import KernelCopier
from hicache.tiers.memory.gpu.locking import PageLocked
from hicache.tiers.memory.gpu.plain import TorchCopier
from hicache.tiers.memory.gpu.self_check import Copy, check_zeroing, plan_rows, self_check
from hicache.tiers.memory.plans import Plan

_PIECE_BYTES = (32 << 10, 128 << 10, 512 << 10, 2 << 20)
_TIMED_BYTES = 32 << 20
_TIMINGS = 3
# A batch leaves the SMs to the model, so it may be a little slower. Ordering it holds the scheduler's thread.
_MOST_SLOWDOWN, _MOST_ORDERING = 1.1, 0.25


class Copier(Protocol):
    def copy(self, plan: Plan, stream: torch.cuda.Stream, over_pcie: bool) -> None:
        """Queue the plan on the stream."""


class TunedCopier:
    """It never waits for the device. Raises if a path fails its check."""

    def __init__(self, device: torch.device, tier: PageLocked, plain: TorchCopier) -> None:
        self._tier, self._plain = tier, plain
        self._kernel, self._engine = KernelCopier(device), CopyEngine(device, tier.edges)
        for chunk in tier.locked:
            self._kernel.require_reach(chunk.data_ptr())
        paths: dict[str, Copy] = {
            "the copy kernel": self._kernel.copy,
            "a 2-D copy": self._copy_as_rectangles,
        }
        if self._engine.has_batches:
            paths["a batch of copies"] = self._engine.copy_batch
        self_check(paths, device, tier)
        check_zeroing(self._kernel.copy, device)
        self.batch_piece_bytes = self._time_batches(device) if self._engine.has_batches else None
        """The least size of a piece at which scattered pages go by the copy engine, if they ever do."""

    def copy(self, plan: Plan, stream: torch.cuda.Stream, over_pcie: bool) -> None:
        if over_pcie and self._tier.holes and (slow := self._tier.in_holes(plan)).any():
            self._plain.copy(Plan(plan.segments, plan.index[slow]), stream)
            if slow.all():
                return
            plan = Plan(plan.segments, plan.index[~slow])
        if not (over_pcie and plan.segments.has_source):
            self._kernel.copy(plan, stream, over_pcie)
        elif rectangles := self._engine.find_rectangles(plan, stream):
            self._engine.copy_rectangles(rectangles, stream)
        elif self.batch_piece_bytes and plan.segments.nbytes >= self.batch_piece_bytes * len(
            plan.segments.table
        ):
            self._engine.copy_batch(plan, stream)
        else:
            self._kernel.copy(plan, stream)

    def _copy_as_rectangles(self, plan: Plan, stream: torch.cuda.Stream) -> None:
        self._engine.copy_rectangles(plan.runs().rectangles(plan.segments), stream)

    def _time_batches(self, device: torch.device) -> int | None:
        stream, rng = torch.cuda.Stream(device), np.random.default_rng(0)
        host = torch.ones(_TIMED_BYTES, dtype=torch.uint8).pin_memory()
        with torch.cuda.stream(stream):
            target = torch.empty_like(host, device=device)
        for size in _PIECE_BYTES:
            index = np.stack([rng.permutation(_TIMED_BYTES // size) for _ in range(2)], 1)
            plan = plan_rows(target.view(-1, size), host.view(-1, size), index)
            _, kernel_s = _time(self._kernel.copy, plan, stream)
            ordering_s, batch_s = _time(self._engine.copy_batch, plan, stream)
            if batch_s <= _MOST_SLOWDOWN * kernel_s and ordering_s <= _MOST_ORDERING * batch_s:
                return size
        return None


def _time(copy: Copy, plan: Plan, stream: torch.cuda.Stream) -> tuple[float, float]:
    """The least seconds that it took to order the copy, and to finish it."""
    turns = []
    for _ in range(_TIMINGS):
        began_s = time.perf_counter()
        copy(plan, stream)
        ordered_s = time.perf_counter()
        stream.synchronize()
        turns.append((ordered_s - began_s, time.perf_counter() - began_s))
    return min(ordering for ordering, _ in turns), min(whole for _, whole in turns)
