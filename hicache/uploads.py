"""Sends a step's few numbers to a GPU, without waiting for it and without its copy engine.

The copy engine serves uploads in order, whatever their streams, so a small one would queue behind a load of
gigabytes. Here a kernel reads the numbers from page-locked memory itself.
"""

import functools
import logging
import threading
from collections.abc import Callable, Sequence
from types import SimpleNamespace

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hicache.errors import require_type, wrong_type

_LEAST_NUMBERS = 4096
_CALL = 'upload([1, 2], torch.device("cuda"))'

_log = logging.getLogger("hicache")


def upload(
    numbers: Sequence[int] | NDArray[np.int64], device: torch.device, out: Tensor | None = None
) -> Tensor:
    """A flat int64 tensor of the numbers, in the order of the current stream. They may be changed at once."""
    try:
        array = np.asarray(numbers, np.int64).ravel()
    except (TypeError, ValueError):
        raise wrong_type("numbers", numbers, _CALL) from None
    try:
        if out is None:
            out = torch.empty(len(array), dtype=torch.int64, device=device)
        send = _choose_path(out.device)
    except (AttributeError, RuntimeError, TypeError):
        require_type("out", out, Tensor | None, "upload([1, 2], device, out=tensor)")
        require_type("device", device, torch.device, _CALL)
        raise
    send(array, out)
    return out


@functools.cache
def _choose_path(device: torch.device) -> Callable[[NDArray[np.int64], Tensor], None]:
    if device.type != "cuda":
        return _copy
    try:
        numbers, out = np.arange(100), torch.zeros(100, dtype=torch.int64, device=device)
        _read_in_place(numbers, out)
        if not np.array_equal(out.cpu().numpy(), numbers):
            raise RuntimeError("the GPU reads other numbers in page-locked memory than the CPU wrote")
    except Exception as error:
        _log.warning("small uploads will queue behind loads (%s: %s)", type(error).__name__, error)
        return _copy
    return _read_in_place


def _copy(numbers: NDArray[np.int64], out: Tensor) -> None:
    """From memory that is not page-locked, the driver may first wait for the stream."""
    staged = torch.from_numpy(numbers)
    out.copy_(staged.pin_memory() if out.is_cuda else staged, non_blocking=True)


def _read_in_place(numbers: NDArray[np.int64], out: Tensor) -> None:
    buffers = _buffers.by_device.setdefault(out.device, [])
    buffer = next((buffer for buffer in buffers if buffer.can_take(len(numbers))), None)
    if buffer is None:
        buffers.append(buffer := _Buffer(len(numbers), out.device))
    buffer.send(numbers, out)


class _Buffer:
    """Page-locked memory, as the CPU sees it and as the GPU does."""

    def __init__(self, count: int, device: torch.device) -> None:
        count = max(_LEAST_NUMBERS, 1 << count.bit_length())
        with torch.cuda.device(device), torch.inference_mode(False):
            self._on_host = torch.empty(count, dtype=torch.int64).pin_memory().numpy()
            self._on_device = _as_device_memory(self._on_host, device)
        self._read = torch.cuda.Event()
        self._is_sending = False  # It stays so after an exception, which may have come before the event.

    def can_take(self, count: int) -> bool:
        return count <= len(self._on_host) and not self._is_sending and self._read.query()

    def send(self, numbers: NDArray[np.int64], out: Tensor) -> None:
        self._is_sending = True
        self._on_host[: len(numbers)] = numbers
        torch.add(self._on_device[: len(numbers)], 0, out=out)  # A plain copy would go by the copy engine.
        self._read.record(torch.cuda.current_stream(out.device))
        self._is_sending = False


def _as_device_memory(array: NDArray[np.int64], device: torch.device) -> Tensor:
    tensor = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=array.__array_interface__))
    if (tensor.device, tensor.data_ptr()) != (device, array.ctypes.data):
        raise RuntimeError(f"{device} cannot reach page-locked memory at its host address")
    return tensor


class _Buffers(threading.local):
    def __init__(self) -> None:
        self.by_device: dict[torch.device, list[_Buffer]] = {}


_buffers = _Buffers()
