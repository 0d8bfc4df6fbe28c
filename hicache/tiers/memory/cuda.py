"""The executor of a CUDA device: page-locked memory, a stream for each direction, and a self-check.

Threads only wait for events and call the store. If locking or the kernel fails, a warning gives the cause and
copies go through plain torch.
"""

import logging
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch

from hicache.tiers.memory.copiers import Copier, KernelCopier, TorchCopier
from hicache.tiers.memory.executor import Event, Lane
from hicache.tiers.memory.plans import Plan
from hicache.tiers.memory.self_check import self_check
from hicache.tiers.memory.threads import ThreadExecutor

_log = logging.getLogger("hicache")

_PORTABLE_AND_MAPPED = 3


class CudaExecutor(ThreadExecutor):
    stage_bytes = 8 << 20  # Takes longer to cross PCIe than to launch.
    sums_copies = False

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device
        self._page_locked: dict[str, torch.Tensor] = {}
        self._fallback: str | None = None

    def attach(
        self, host: torch.Tensor, device: Sequence[torch.Tensor], pool: torch.Tensor | None = None
    ) -> bool:
        copier: Copier
        try:
            self._lock_pages("the host tier", host, "lower host_size")
            copier = KernelCopier(self._device, host)
            self_check(copier, self._device, host)
        except Exception as error:
            self._fallback = f"{type(error).__name__}: {error}"
            hint = (
                " In hicache's folder, run pip install '.[cuda]'." if isinstance(error, ImportError) else ""
            )
            _log.warning("GPU copies use plain torch, which is slower (%s).%s", self._fallback, hint)
            copier = TorchCopier([host, *device] if pool is None else [host, *device, pool])
            self.stage_bytes = sys.maxsize  # Whole blocks, each one transfer.
        self._streams = {"model": _Stream(self._device, copier, None)}
        for name in ("load", "backup", "read", "write"):
            # First in line for their few SMs, or they would wait behind each of the model's kernels.
            self._streams[name] = _Stream(self._device, copier, torch.cuda.Stream(self._device, priority=-1))
        if pool is not None:
            try:
                self._lock_pages("the pool", pool, "keep it on tmpfs, or lower its size")
            except RuntimeError as error:
                _log.warning("the pool's pages pass through host memory, which is slower (%s)", error)
        return "the pool" in self._page_locked

    def stats(self) -> dict[str, Any]:
        return {
            "copy_path": "torch" if self._fallback else "kernel",
            "pinned": "the host tier" in self._page_locked,
            "fallback_cause": self._fallback,
        }

    def close(self) -> None:
        super().close()
        while self._page_locked:
            _, memory = self._page_locked.popitem()
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())
        self._streams = {}

    def _lock_pages(self, name: str, host: torch.Tensor, way_out: str) -> None:
        """In place, since torch's own allocator would round the size up to a power of two."""

        def register() -> None:
            torch.cuda.set_device(self._device)
            status = torch.cuda.cudart().cudaHostRegister(host.data_ptr(), host.numel(), _PORTABLE_AND_MAPPED)
            if int(status):
                raise RuntimeError(f"{name} cannot be page-locked: CUDA error {int(status)}; {way_out}")

        # CUDA keeps a failure as its thread's last error, and torch would raise it at the next launch.
        with ThreadPoolExecutor(1) as thread:
            thread.submit(register).result()
        self._page_locked[name] = host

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
        with torch.cuda.stream(self._current()):
            self._copier.copy(plan, over_pcie=self._own is not None)

    def record(self) -> Event:
        event = torch.cuda.Event(enable_timing=True, blocking=True)  # A waiting thread sleeps, not spins.
        event.record(self._current())
        return event

    def wait(self, event: Event) -> None:
        assert isinstance(event, torch.cuda.Event)
        self._current().wait_event(event)

    def _current(self) -> torch.cuda.Stream:
        return torch.cuda.current_stream(self._device) if self._own is None else self._own
