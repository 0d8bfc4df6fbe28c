"""Records a forward as CUDA graphs, which may break off wherever a layer works on the cache.

All recordings of one recorder share their memory. So only one may be replayed at a time, and its results last
until the next replay of any.
"""

import gc
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from hicache.engine.execution.batch import Batch, Defer, Work

Forward = Callable[[Defer | None], tuple[Tensor, Tensor]]
"""Gives the logits and the hidden states. Without a `Defer`, it does its work on the cache itself."""


class _Break(NamedTuple):
    work: Work
    inputs: list[Tensor]
    result: Tensor


@dataclass
class Recording:
    graphs: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    breaks: list[_Break] = field(default_factory=list)
    """One after each graph but the last."""
    logits: Tensor = field(init=False)
    hidden: Tensor = field(init=False)

    def replay(self, batch: Batch) -> None:
        """The work on the cache is done for the batch's own tokens. The rest are padding."""
        tokens = sum(batch.counts)
        for graph, (work, inputs, result) in zip(self.graphs, self.breaks, strict=False):
            graph.replay()
            result[:tokens].copy_(work(batch, *(tensor[:tokens] for tensor in inputs)))
        self.graphs[-1].replay()


class Recorder:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()
        gc.collect()  # To free an old graph or cache during a capture would void it.

    def record(self, forward: Forward, *, breaks: bool) -> Recording:
        model_stream = torch.cuda.current_stream(self._device)
        self._stream.wait_stream(model_stream)
        try:
            with torch.cuda.stream(self._stream):
                forward(None)  # Compiles, and gives cuBLAS its workspace.
                torch.cuda.empty_cache()  # During a capture, torch cannot give memory back to make room.
                return self._capture(forward, breaks)
        finally:
            model_stream.wait_stream(self._stream)

    def _capture(self, forward: Forward, breaks: bool) -> Recording:
        recording = Recording()

        def begin() -> None:
            recording.graphs.append(torch.cuda.CUDAGraph())
            # In the default mode, the waits of the cache's own threads would void the capture.
            recording.graphs[-1].capture_begin(self._pool, capture_error_mode="thread_local")

        def defer(work: Work, inputs: list[Tensor], token_shape: list[int]) -> Tensor:
            result = inputs[0].new_zeros(len(inputs[0]), *token_shape)  # Padding stays finite.
            recording.graphs[-1].capture_end()
            begin()
            recording.breaks.append(_Break(work, [_borrow(tensor) for tensor in inputs], _borrow(result)))
            return result

        begin()
        try:
            recording.logits, recording.hidden = map(_borrow, forward(defer if breaks else None))
        finally:
            recording.graphs[-1].capture_end()
        return recording


def _borrow(tensor: Tensor) -> Tensor:
    """The same memory, which the pool keeps. To own it would keep later layers and graphs from reusing it."""
    storage = tensor.untyped_storage()
    borrowed = torch._C._construct_storage_from_data_pointer(
        storage.data_ptr(), tensor.device, storage.nbytes()
    )
    with torch.utils._python_dispatch._disable_current_modes():
        return tensor.new_empty(0).set_(borrowed, tensor.storage_offset(), tensor.shape, tensor.stride())
