"""Decode steps as CUDA graphs, one for each bucket of batch sizes.

A graph reads its tokens from one buffer of ours, and all else from the cache's tables, whose addresses never
change. It is captured and checked on padding, so only the null block and the null row are written. It holds
no wait for a load: those are made before each replay.
"""

import gc
import logging
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from hicache import HiCache, RecurrentState, Step
from hicache.engine.execution.attention import paged_attention
from hicache.engine.execution.batch import Attention, Batch

if TYPE_CHECKING:
    from hicache.engine.model.network import Network

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
# In a graph, each token gathers its experts' weights, which costs more than the launches beyond a few tokens.
_LARGEST_WITH_EXPERTS = 4
_CHECK_TOKEN, _CHECK_LENGTH = 5, 40

logger = logging.getLogger(__name__)


class Graphs:
    """Captures and checks every bucket that fits in memory. Raises if the model cannot be captured."""

    @torch.inference_mode()
    def __init__(self, network: "Network", cache: HiCache, attention: Attention, max_batch: int) -> None:
        self._network = network
        self._attention = attention
        self._buffers = {name: cache.buffers(name) for name in network.components}
        self._last_layer = max(layer for layers in self._buffers.values() for layer in layers)
        self._graphs: dict[int, tuple[torch.cuda.CUDAGraph, Tensor]] = {}
        largest = min(max_batch, _LARGEST_WITH_EXPERTS if network.has_experts else _BUCKETS[-1])
        self._tokens = torch.zeros(largest, dtype=torch.int64, device=cache.device)
        stream = torch.cuda.Stream(cache.device)
        gc.collect()  # To free an old graph or cache during a capture would void it.
        # The largest goes first, so that the rest fit in the memory that it leaves.
        for size in sorted({min(size, largest) for size in _BUCKETS}, reverse=True):
            step = cache.prepare([], [], pad_to=size)
            try:
                self._capture(step, size, stream)
                self._check(step, size, cache.page_size)
            except torch.OutOfMemoryError:
                self._graphs.pop(size, None)
                if size == 1:
                    raise
                logger.warning("No memory for a CUDA graph of %d requests; lower device_size to get it", size)
            finally:
                step.commit([])

    def bucket(self, counts: Sequence[int]) -> int:
        """The batch size to pad a step of these counts to, or 0 if no graph can run it."""
        if max(counts) > 1:
            return 0
        return min((size for size in self._graphs if size >= len(counts)), default=0)

    @torch.inference_mode()
    def replay(self, step: Step, tokens: Sequence[int]) -> Tensor:
        """The logits of a step that was padded to its bucket. They last until the next replay."""
        graph, logits = self._graphs[len(step.lengths)]
        staged = torch.tensor(tokens, dtype=torch.int64, pin_memory=self._tokens.is_cuda)
        self._tokens[: len(tokens)].copy_(staged, non_blocking=True)
        step.wait_layer(self._last_layer)
        graph.replay()
        return logits[: len(tokens)]

    def _forward(self, step: Step, size: int, length: int, attention: Attention) -> Tensor:
        capturing = attention is self._attention
        unwaited = cast(Step, _Unwaited(step))
        batch = Batch(unwaited, [1] * size, [length] * size, self._buffers, attention, capturing)
        return self._network(self._tokens[:size], batch)

    def _capture(self, step: Step, size: int, stream: torch.cuda.Stream) -> None:
        model_stream = torch.cuda.current_stream(self._tokens.device)
        stream.wait_stream(model_stream)
        try:
            # This also restores the stream after a failed capture, which torch.cuda.graph does not.
            with torch.cuda.stream(stream):
                # A capture that fails can leave torch's allocator broken, so look for a reason first.
                if not self._graphs:
                    with RefuseHostWork():
                        self._forward(step, size, 1, self._attention)
                self._forward(step, size, 1, self._attention)  # Compiles, and gives cuBLAS its workspace.
                graph = torch.cuda.CUDAGraph()
                pool = next((other.pool() for other, _ in self._graphs.values()), None)
                # In the default mode, the waits of the cache's own threads would void the capture.
                with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
                    logits = self._forward(step, size, 1, self._attention)
        finally:
            model_stream.wait_stream(stream)
        self._graphs[size] = graph, logits

    def _check(self, step: Step, size: int, page_size: int) -> None:
        """Replay at another token, length and state than those of the capture."""
        widths = [
            table.pages.shape[1] * page_size
            for name, component in self._network.components.items()
            if not isinstance(component, RecurrentState)
            for table in step.tables(name).values()
        ]
        length = min(_CHECK_LENGTH, self._network.context_length, *widths)
        step.lengths.fill_(length)
        step.positions.fill_(length - 1)

        def from_same_state(forward: Callable[..., Tensor], *arguments: Any) -> Tensor:
            for layers in self._buffers.values():
                for null in (pool[0] for pools in layers.values() for pool in pools.values()):
                    null.copy_(torch.arange(null.numel(), device=null.device).sin().view(null.shape))
            return forward(*arguments).to(torch.float32, copy=True)

        actual = from_same_state(self.replay, step, [_CHECK_TOKEN] * size)
        # At 16 bits, another attention's rounding can send a token to other experts. The same one's cannot.
        exact = self._graphs[size][1].itemsize > 2
        for name, attention, limit in (
            ("the eager forward's", self._attention, 2e-3 if exact else 0.02),
            ("plain torch's", paged_attention, 2e-3 if exact else 0.25),
        ):
            expected = from_same_state(self._forward, step, size, length, attention)
            error = (actual - expected).norm(dim=-1).max() / (expected[0] - expected[0].mean()).norm()
            if not error <= limit:
                raise RuntimeError(
                    f"at a batch of {size}, its logits differ from {name} by {error:.1%} (limit {limit:.1%})"
                )


class _Unwaited:
    """A step whose layers wait for nothing."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def wait_layer(self, layer: int) -> None:
        """A capture may not wait for an event from outside it."""


class RefuseHostWork(TorchDispatchMode):
    """Raises at an operation of this thread that reads a tensor on the host, or takes data from there."""

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Any = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        # In inference mode, composites such as `item` and `to` arrive whole.
        if func.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            with self:
                return func.decompose(*args, **kwargs)
        result = func(*args, **kwargs)
        if _needs_host(func, args, kwargs, result):
            raise RuntimeError(f"its forward needs the host, in {func}")
        return result


def _needs_host(func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> bool:
    name = func.overloadpacket.__name__
    if name in ("index", "index_put", "index_put_"):
        by_mask = any(index is not None and index.dtype == torch.bool for index in args[1])
        return by_mask and (name == "index" or args[2].numel() > 1)  # One value is a masked fill.
    if name == "repeat_interleave":
        return kwargs.get("output_size") is None
    if name == "lift_fresh":
        return bool(result.ndim or not result.is_cpu)  # A tensor from a list. A bare number is harmless.
    if name in ("_to_copy", "copy_"):
        return bool(result.device != args[name == "copy_"].device)
    return torch.Tag.data_dependent_output in func.tags or torch.Tag.dynamic_output_shape in func.tags
