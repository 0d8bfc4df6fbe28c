"""Executes a plan with one launch of copy.cu, through CuPy. Host memory must be page-locked."""

from importlib import import_module
from importlib.resources import files
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch

from hicache.tiers.memory.plans import Plan, Segments, Table
from hicache.uploads import upload

KERNEL_NAME = "copy_plan"
_THREADS = 1024
_WARPS = _THREADS // 32
_WARP_BYTES = 2048  # What a warp has in flight: 32 lanes, each with 4 loads of 16 bytes.
_TILE_BYTES = 4 * _WARP_BYTES
_IN_FLIGHT_BYTES = 256 << 10  # Fills PCIe 5 at a latency of 4 microseconds, with 4 SMs.
_MOST_HOST_SMS = 16


class _Kernel(Protocol):
    def __call__(self, grid: tuple[int], block: tuple[int], args: tuple[np.int64, ...]) -> None: ...


class _Uploaded(NamedTuple):
    table: Table
    address: np.int64
    tensor: torch.Tensor


def kernel_source() -> str:
    return files(__package__).joinpath("copy.cu").read_text()


class KernelCopier:
    def __init__(self, device: torch.device) -> None:
        self._cupy = import_module("cupy")
        self._kernel: _Kernel = self._cupy.RawKernel(kernel_source(), KERNEL_NAME)
        self._device = device
        self._sms: int = torch.cuda.get_device_properties(device).multi_processor_count
        self._streams: dict[int, Any] = {}
        # Uploads are kept by stream, since only the stream that made one is sure to see it.
        self._tiles: dict[tuple[int, Segments], _Uploaded] = {}
        self._indexes: dict[int, _Uploaded] = {}

    def require_reach(self, address: int) -> None:
        """A stray address would end the CUDA context, which no self-check could undo."""
        with self._cupy.cuda.Device(self._device.index):
            if self._cupy.cuda.runtime.pointerGetAttributes(address).devicePointer != address:
                raise RuntimeError("this GPU cannot reach page-locked memory at its host address")

    def copy(self, plan: Plan, stream: torch.cuda.Stream, over_pcie: bool = True) -> None:
        handle = stream.cuda_stream
        if (tiles := self._tiles.get((handle, plan.segments))) is None:
            tiles = self._tiles[handle, plan.segments] = self._upload(
                plan.segments.tiles(_TILE_BYTES), stream
            )
        index = self._indexes.get(handle)
        if index is None or index.table is not plan.index:  # The stages of a load share theirs.
            index = self._indexes[handle] = self._upload(plan.index, stream)
        count, (pages, columns) = len(tiles.table), plan.index.shape
        most = 2 * self._sms
        if over_pcie:
            warp_bytes = min(_WARP_BYTES, plan.segments.nbytes // count)
            most = min(_MOST_HOST_SMS, _IN_FLIGHT_BYTES // (_WARPS * warp_bytes))
        grid = min(most, -(-count * pages // _WARPS))
        arguments = tiles.address, np.int64(count), index.address, np.int64(columns), np.int64(pages)
        with self._cupy.cuda.Device(self._device.index):
            if handle not in self._streams:
                self._streams[handle] = self._cupy.cuda.Stream.from_external(stream)
            with self._streams[handle]:
                self._kernel((grid,), (_THREADS,), arguments)

    def _upload(self, table: Table, stream: torch.cuda.Stream) -> _Uploaded:
        """torch does not reuse the result until this stream is done with it."""
        with torch.cuda.stream(stream):
            tensor = upload(table, self._device)
        return _Uploaded(table, np.int64(tensor.data_ptr()), tensor)
