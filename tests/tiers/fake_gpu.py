"""Stands in for the CUDA driver, so that the real CudaExecutor and kernel source run on CPU memory.

Work is done at once, so this shows bytes and fallbacks. test_ordering.py shows the order.
"""

import atexit
import contextlib
import ctypes
import functools
import os
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import torch

import hicache.tiers
from hicache.tiers.memory.cuda import CudaExecutor


@functools.cache
def host_kernel():
    folder = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    library = Path(folder, "copy.so")
    source, include = Path(__file__).with_name("copy_on_host.cpp"), Path(hicache.tiers.memory.__file__).parent
    flags = ["-std=c++17", "-O2", "-fno-strict-aliasing", "-shared", "-fPIC", f"-I{include}"]
    subprocess.run([*os.environ.get("CXX", "c++").split(), *flags, source, "-o", library], check=True)
    kernel = ctypes.CDLL(str(library))
    kernel.launch.argtypes = [ctypes.c_longlong] * 7
    return kernel


class _Event:
    def __init__(self, enable_timing, blocking):
        pass

    def record(self, stream):
        self.time_s = time.monotonic()

    def query(self):
        return True

    def synchronize(self):
        pass

    def elapsed_time(self, end_event):
        return (end_event.time_s - self.time_s) * 1000


class _Stream:
    def __init__(self, device=None, priority=0):
        self.cuda_stream = id(self)
        self.waited_for = []

    def wait_event(self, event):
        self.waited_for.append(event)

    def synchronize(self):
        pass


class FakeGpu:
    """Logs `launches` as (stream, grid), and `rectangles` as (stream, width, height)."""

    def __init__(self, monkeypatch):
        self.launches, self.rectangles, self.page_locked = [], [], {}
        self.lock_status = 0
        self.model_stream = _Stream()
        self._current = threading.local()
        self.cudart = SimpleNamespace(
            cudaHostRegister=self._register, cudaHostUnregister=self.page_locked.pop
        )
        for name, fake in {
            "Stream": _Stream,
            "Event": _Event,
            "stream": functools.partial(self._use, "torch"),
            "current_stream": lambda device: getattr(self._current, "torch", None) or self.model_stream,
            "device": contextlib.nullcontext,
            "set_device": lambda device: None,
            "cudart": lambda: self.cudart,
            "get_device_properties": lambda device: SimpleNamespace(multi_processor_count=20),
        }.items():
            monkeypatch.setattr(torch.cuda, name, fake)
        monkeypatch.setattr(torch.Tensor, "pin_memory", torch.Tensor.clone)
        runtime = SimpleNamespace(
            memcpyDefault=4,
            memcpy2DAsync=self._copy_rectangle,
            pointerGetAttributes=lambda at: SimpleNamespace(
                devicePointer=at if at in self.page_locked else 0
            ),
        )
        stream = SimpleNamespace(from_external=functools.partial(self._use, "cupy"))
        self.cupy = SimpleNamespace(
            RawKernel=lambda code, name: self.launch,
            cuda=SimpleNamespace(runtime=runtime, Device=contextlib.nullcontext, Stream=stream),
        )
        monkeypatch.setitem(sys.modules, "cupy", self.cupy)

    def executor(self):
        return CudaExecutor(torch.device("cpu"))

    def launch(self, grid, block, args):
        self.launches.append((self._current.cupy, grid[0]))
        host_kernel().launch(grid[0], block[0], *map(int, args))

    @contextlib.contextmanager
    def _use(self, library, stream):
        before = getattr(self._current, library, None)
        setattr(self._current, library, stream)
        yield
        setattr(self._current, library, before)

    def _register(self, address, size, flags):
        if not self.lock_status:
            self.page_locked[address] = size
        return self.lock_status

    def _copy_rectangle(self, dst, dpitch, src, spitch, width, height, kind, stream):
        assert width <= min(dpitch, spitch) and max(dpitch, spitch) < 2**31
        self.rectangles.append((stream, width, height))
        for row in range(height):
            ctypes.memmove(dst + row * dpitch, src + row * spitch, width)
