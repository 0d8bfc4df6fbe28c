"""The executor of a CUDA device: page-locked memory, a stream for each direction, and a self-check.

Threads only wait for events and call the store. If locking or the kernel fails, a warning gives the cause and
copies go through plain torch.
"""

import logging
import sys
from collections.abc import Sequence
from typing import Any

import torch

from hicache.tiers.memory.executor import Event, Lane
from hicache.tiers.memory.gpu.copier import Copier, TunedCopier
from hicache.tiers.memory.gpu.locking import PageLocked
from hicache.tiers.memory.gpu.plain import TorchCopier
from hicache.tiers.memory.plans import Plan
from hicache.tiers.memory.threads import ThreadExecutor

_log = logging.getLogger("hicache")


class CudaExecutor(ThreadExecutor):
    stage_bytes = 8 << 20  # Takes longer to cross PCIe than to launch.
    sums_copies = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._page_locked: list[PageLocked] = []
        self._stats: dict[str, Any] = {}

    def attach(
        self, host: torch.Tensor, device: Sequence[torch.Tensor], pool: torch.Tensor | None = None
    ) -> bool:
        tier = self._lock("the host tier", host, holds_zeros=True)
        self._stats = {
            "copy_path": "torch",
            "pinned": not tier.holes,
            "fallback_cause": None,
            "batch_piece_bytes": None,
        }
        copier = self._choose_copier(
            tier, TorchCopier([host] if pool is None else [host, pool], device, tier.edges)
        )
        self._streams = {"model": _Stream(self._device, copier, None)}
        for name in ("load", "backup", "read", "write"):
            # First in line for their few SMs, or they would wait behind each of the model's kernels.
            self._streams[name] = _Stream(self._device, copier, torch.cuda.Stream(self._device, priority=-1))
        if pool is None:
            return False
        # A page of a pool may lie across any two of its blocks, so it is locked whole.
        if refusal := self._lock("the pool", pool.view(-1), holds_zeros=False).refusal:
            way_out = "keep it on tmpfs, or lower its size"
            _log.warning(
                "the pool's pages pass through host memory, which is slower (%s; %s)", refusal, way_out
            )
        return not refusal

    def stats(self) -> dict[str, Any]:
        return dict(self._stats)

    def close(self) -> None:
        super().close()
        while self._page_locked:
            self._page_locked[-1].unlock()
            self._page_locked.pop()
        self._streams = {}

    def _lock(self, name: str, memory: torch.Tensor, *, holds_zeros: bool) -> PageLocked:
        self._page_locked.append(PageLocked(name, memory, self._device))
        self._page_locked[-1].lock(holds_zeros=holds_zeros)
        return self._page_locked[-1]

    def _choose_copier(self, tier: PageLocked, plain: TorchCopier) -> Copier:
        try:
            if not tier.locked:
                raise RuntimeError(f"{tier.refusal}; lower host_size")
            tuned = TunedCopier(self._device, tier, plain)
        except Exception as error:
            cause = self._stats["fallback_cause"] = f"{type(error).__name__}: {error}"
            hint = (
                " In hicache's folder, run pip install '.[cuda]'." if isinstance(error, ImportError) else ""
            )
            _log.warning("GPU copies use plain torch, which is slower (%s).%s", cause, hint)
            self.stage_bytes = sys.maxsize  # Whole blocks, so that runs of them are one transfer.
            return plain
        if tier.refusal:
            _log.warning("%s, so the pages there are copied more slowly; lower host_size", tier.refusal)
        self._stats |= {"copy_path": "kernel", "batch_piece_bytes": tuned.batch_piece_bytes}
        return tuned

    def _serve(self, lane: Lane) -> None:
        torch.cuda.set_device(self._device)  # Or this thread would make a context on the first GPU.
        super()._serve(lane)


class _Stream:
    """With no stream of its own it is the model's: whichever is current at each call."""

    def __init__(self, device: torch.device, copier: Copier, own: torch.cuda.Stream | None) -> None:
        self._device = device
        self._copier = copier
        self._own = own

    def copy(self, plan: Plan) -> None:
        self._copier.copy(plan, self._current(), over_pcie=self._own is not None)

    def record(self) -> Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # A waiting thread sleeps, not spins.
        event.record(self._current())
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        self._current().wait_event(event)

    def _current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device) if self._own is None else self._own
