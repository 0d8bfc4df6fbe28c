"""Page-locks host memory where it lies, since torch's allocator rounds a size up to a power of two.

Drivers refuse very large ranges, so a tier is locked in chunks of whole blocks. A refused chunk leaves
a hole, and only the pages in holes take the slow path.
"""

import logging
import math
import mmap
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from numpy.typing import NDArray

from hicache.sizes import format_bytes
from hicache.tiers.memory.plans import SOURCE, TARGET, Plan

CHUNK_BYTES = 8 << 30
_PORTABLE_AND_MAPPED = 3
_TOUCH_BYTES = 256 << 20
_TOUCH_THREADS = min(8, len(os.sched_getaffinity(0)))

_log = logging.getLogger("hicache")


class PageLocked:
    """The rows of `memory` are its blocks, and a flat one is locked whole."""

    def __init__(self, name: str, memory: torch.Tensor, device: torch.device) -> None:
        self._name, self._memory, self._device = name, memory, device
        unit = math.lcm(memory.shape[-1], mmap.PAGESIZE)  # Two chunks may not share a page of memory.
        self._chunks = memory.view(-1).split(max(1, CHUNK_BYTES // unit) * unit)
        self.edges = [chunk.data_ptr() for chunk in self._chunks[1:]]
        self.locked: list[torch.Tensor] = []
        self.holes: list[torch.Tensor] = []
        self.refusal: str | None = None

    def lock(self, *, holds_zeros: bool) -> None:
        # CUDA keeps a failure as its thread's last error, and torch would raise it at the next launch.
        with ThreadPoolExecutor(1) as driver, ThreadPoolExecutor(_TOUCH_THREADS) as touchers:
            for chunk in self._chunks:
                if holds_zeros:  # The driver would bring the memory in on one thread.
                    list(touchers.map(_touch, chunk.split(_TOUCH_BYTES)))
                driver.submit(self._lock_chunk, chunk).result()
                if self.edges:
                    done = format_bytes(sum(map(len, self.locked)))
                    _log.info(
                        "page-locked %s of %s's %s", done, self._name, format_bytes(self._memory.numel())
                    )

    def in_holes(self, plan: Plan) -> NDArray[np.bool_]:
        """For each page of the plan, whether any of it lies in a hole."""
        addresses = np.hstack([plan.addresses(TARGET), plan.addresses(SOURCE)])
        bounds = [hole.data_ptr() + offset for hole in self.holes for offset in (0, len(hole))]
        return np.asarray((np.searchsorted(bounds, addresses, "right") % 2).any(axis=1))

    def unlock(self) -> None:
        while self.locked:
            with torch.cuda.device(self._device):
                torch.cuda.cudart().cudaHostUnregister(self.locked.pop().data_ptr())

    def _lock_chunk(self, chunk: torch.Tensor) -> None:
        torch.cuda.set_device(self._device)
        status = int(torch.cuda.cudart().cudaHostRegister(chunk.data_ptr(), len(chunk), _PORTABLE_AND_MAPPED))
        (self.holes if status else self.locked).append(chunk)
        if status:
            size = format_bytes(sum(map(len, self.holes)))
            self.refusal = f"{size} of {self._name} cannot be page-locked: CUDA error {status}"


def _touch(memory: torch.Tensor) -> None:
    memory.numpy()[:: mmap.PAGESIZE] = 0
