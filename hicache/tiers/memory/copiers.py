"""Two ways to execute a plan on a GPU: the kernel of copy.cu through CuPy, and plain torch.

Both queue their work on torch's current stream. Plain torch is the reference and the fallback.
"""

from bisect import bisect_right
from collections.abc import Sequence
from importlib import import_module
from importlib.resources import files
from typing import Protocol

import numpy as np
import torch

from hicache.tiers.memory.plans import BYTES, Plan, Segments, Table

KERNEL_NAME = "copy_plan"
_THREADS = 1024
_WARPS = _THREADS // 32
_WARP_BYTES = 2048  # What a warp has in flight: 32 lanes, each with 4 loads of 16 bytes.
_TILE_BYTES = 4 * _WARP_BYTES
_IN_FLIGHT_BYTES = 256 << 10  # Fills PCIe 5 at a latency of 4 microseconds, with 4 SMs.
_MOST_HOST_SMS = 16
_RECTANGLE_BYTES = 1 << 20  # The copy engine takes longer over this than Python does to order it.
_MOST_RECTANGLES = 128
_WIDE_BYTES = 16 << 10


class Copier(Protocol):
    def copy(self, plan: Plan, over_pcie: bool) -> None: ...


class _Kernel(Protocol):
    def __call__(self, grid: tuple[int], block: tuple[int], args: tuple[np.int64, ...]) -> None: ...


class _Runtime(Protocol):
    """CuPy ships no types. This is what we use of `cupy.cuda.runtime`."""

    memcpyDefault: int

    def memcpy2DAsync(
        self, dst: int, dpitch: int, src: int, spitch: int, width: int, height: int, kind: int, stream: int
    ) -> None: ...


def kernel_source() -> str:
    return files(__package__).joinpath("copy.cu").read_text()


class KernelCopier:
    """One launch per plan, and no wait on the host. Host memory must be page-locked."""

    def __init__(self, device: torch.device, host: torch.Tensor) -> None:
        self._cupy = import_module("cupy")
        self._runtime: _Runtime = self._cupy.cuda.runtime
        self._kernel: _Kernel = self._cupy.RawKernel(kernel_source(), KERNEL_NAME)
        self._device = device
        self._sms: int = torch.cuda.get_device_properties(device).multi_processor_count
        # Uploads are kept by stream, since only the stream that made one is sure to see it.
        self._tiles: dict[tuple[int, Segments], torch.Tensor] = {}
        self._indexes: dict[int, tuple[Table, torch.Tensor]] = {}
        # A stray address would end the CUDA context, which no self-check could undo.
        with self._cupy.cuda.Device(device.index):
            if self._cupy.cuda.runtime.pointerGetAttributes(host.data_ptr()).devicePointer != host.data_ptr():
                raise RuntimeError("this GPU cannot reach page-locked memory at its host address")

    def copy(self, plan: Plan, over_pcie: bool) -> None:
        stream = torch.cuda.current_stream(self._device)
        rectangles = None
        if over_pcie and plan.segments.table[:, BYTES].min() >= _WIDE_BYTES:
            rectangles = plan.rectangles(min(_MOST_RECTANGLES, plan.nbytes // _RECTANGLE_BYTES))
        with self._cupy.cuda.Device(self._device.index):
            if rectangles:
                for rectangle in rectangles:
                    self._runtime.memcpy2DAsync(*rectangle, self._runtime.memcpyDefault, stream.cuda_stream)
            else:
                with self._cupy.cuda.Stream.from_external(stream):
                    self._launch(plan, over_pcie, stream.cuda_stream)

    def _launch(self, plan: Plan, over_pcie: bool, stream: int) -> None:
        if (tiles := self._tiles.get((stream, plan.segments))) is None:
            tiles = self._tiles[stream, plan.segments] = self._upload(plan.segments.tiles(_TILE_BYTES))
        last = self._indexes.get(stream)
        if last is None or last[0] is not plan.index:  # The stages of a load share theirs.
            last = self._indexes[stream] = plan.index, self._upload(plan.index)
        pages, columns = plan.index.shape
        most = 2 * self._sms
        if over_pcie:
            warp_bytes = min(_WARP_BYTES, plan.segments.nbytes // len(tiles))
            most = min(_MOST_HOST_SMS, _IN_FLIGHT_BYTES // (_WARPS * warp_bytes))
        grid = min(most, -(-len(tiles) * pages // _WARPS))
        arguments = (tiles.data_ptr(), len(tiles), last[1].data_ptr(), columns, pages)
        self._kernel((grid,), (_THREADS,), tuple(map(np.int64, arguments)))

    def _upload(self, table: Table) -> torch.Tensor:
        """torch reuses neither the page-locked copy nor the result until this stream is done with them."""
        return torch.from_numpy(table).pin_memory().to(self._device, non_blocking=True)


class TorchCopier:
    """A copy per page for wide segments. Narrow ones are gathered, which waits on the host."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        storages = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage() for tensor in tensors}
        self._starts = sorted(storages)
        with torch.inference_mode(False):
            self._bytes = [
                torch.empty(0, dtype=torch.uint8, device=storages[start].device).set_(storages[start])
                for start in self._starts
            ]

    def copy(self, plan: Plan, over_pcie: bool) -> None:
        for to, to_stride, to_column, of, of_stride, of_column, size in plan.segments.table.tolist():
            target, targets = self._view(to, to_stride, size), plan.index[:, to_column].tolist()
            if not of:
                for block in targets:
                    target[block].zero_()
                continue
            source, sources = self._view(of, of_stride, size), plan.index[:, of_column].tolist()
            if size >= _WIDE_BYTES or len(targets) == 1:
                for block, origin in zip(targets, sources, strict=True):
                    target[block].copy_(source[origin], non_blocking=True)
            else:
                gathered = source[torch.tensor(sources, device=source.device)].to(target.device)
                target[torch.tensor(targets, device=target.device)] = gathered

    def _view(self, address: int, stride: int, size: int) -> torch.Tensor:
        """`[blocks, size]`, from this address to the end of its allocation."""
        at = bisect_right(self._starts, address) - 1
        offset = address - self._starts[at]
        blocks = (len(self._bytes[at]) - offset - size) // stride + 1
        return self._bytes[at].as_strided((blocks, size), (stride, 1), offset)
