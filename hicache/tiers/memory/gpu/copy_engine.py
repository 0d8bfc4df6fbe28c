"""Executes plans between host and device on the GPU's copy engine, which takes no SM from the model.

Runs of evenly spaced blocks go as 2-D copies. Scattered pages go as one batch, where the driver has those.
"""

import ctypes
from bisect import bisect_right
from collections.abc import Callable, Sequence
from importlib import import_module

import numpy as np
import torch

from hicache.tiers.memory.plans import BYTES, SOURCE, TARGET, Plan, Rectangle, Runs, Table

_RECTANGLE_BYTES = 4 << 20  # Meant to take far longer to cross PCIe than to order. No GPU has timed it.
_WIDE_BYTES = 16 << 10
# CUmemcpyAttributes: sources are read in the stream's order, no hints, and overlap with kernels is wanted.
_ATTRIBUTES = np.array([1, 0, 0, 0, 0, 1], np.int32)
_FIRST_COPY = np.zeros(1, np.int64)


def find_batch_call() -> Callable[..., int] | None:
    """The driver's `cuMemcpyBatchAsync` as CUDA 13 has it. It takes arrays as they lie in memory."""
    call = getattr(ctypes.CDLL("libcuda.so.1"), "cuMemcpyBatchAsync_v2", None)
    if call:
        pointer, size = ctypes.c_void_p, ctypes.c_size_t
        call.argtypes = [pointer, pointer, pointer, size, pointer, pointer, size, pointer]
    return call


class CopyEngine:
    def __init__(self, device: torch.device, edges: Sequence[int]) -> None:
        """No copy may cross one of the `edges`, the addresses at which page-locked chunks meet."""
        self._cuda = import_module("cupy").cuda
        self._device, self._edges = device, edges
        self._batch_call = find_batch_call()
        self._runs: dict[int, tuple[Table, Runs]] = {}

    @property
    def has_batches(self) -> bool:
        return self._batch_call is not None

    def find_rectangles(self, plan: Plan, stream: torch.cuda.Stream) -> list[Rectangle]:
        """The plan as 2-D copies, or none unless they are few and wide."""
        most = plan.nbytes // _RECTANGLE_BYTES // len(plan.segments.table)
        if not most or plan.segments.least_bytes < _WIDE_BYTES:
            return []
        last = self._runs.get(stream.cuda_stream)
        if last is None or last[0] is not plan.index:  # The stages of a load share theirs.
            last = self._runs[stream.cuda_stream] = plan.index, plan.runs()
        if len(last[1].firsts) > most:
            return []
        rectangles = last[1].rectangles(plan.segments)
        return [] if self._edges and any(map(self._crosses_an_edge, rectangles)) else rectangles

    def copy_rectangles(self, rectangles: Sequence[Rectangle], stream: torch.cuda.Stream) -> None:
        runtime = self._cuda.runtime
        with self._cuda.Device(self._device.index):
            for rectangle in rectangles:
                runtime.memcpy2DAsync(*rectangle, runtime.memcpyDefault, stream.cuda_stream)

    def copy_batch(self, plan: Plan, stream: torch.cuda.Stream) -> None:
        """No piece crosses an edge, since chunks are whole blocks."""
        assert self._batch_call
        targets, sources = (np.ascontiguousarray(plan.addresses(side)) for side in (TARGET, SOURCE))
        sizes = np.tile(plan.segments.table[:, BYTES], len(plan.index))
        with self._cuda.Device(self._device.index):
            status = self._batch_call(
                *(targets.ctypes.data, sources.ctypes.data, sizes.ctypes.data, len(sizes)),
                *(_ATTRIBUTES.ctypes.data, _FIRST_COPY.ctypes.data, 1, stream.cuda_stream),
            )
        if status:
            raise RuntimeError(f"cuMemcpyBatchAsync failed with CUDA error {status}")

    def _crosses_an_edge(self, rectangle: Rectangle) -> bool:
        target, target_pitch, source, source_pitch, width, height = rectangle
        return any(
            bisect_right(self._edges, start)
            != bisect_right(self._edges, start + (height - 1) * pitch + width - 1)
            for start, pitch in ((target, target_pitch), (source, source_pitch))
        )
