"""Runs the forward of a step: the one place that chooses an attention, and between eager and a graph.

On a GPU, a tuned path is used only after it has matched the plain one there. Otherwise a warning says why.
"""

import itertools
import logging
import os
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hicache import HiCache, InputError, Step
from hicache.engine.execution.attention import paged_attention
from hicache.engine.execution.batch import Attention, Batch
from hicache.engine.execution.graphs import Graphs
from hicache.engine.execution.kernels.check import MadeUpStep, checking

if TYPE_CHECKING:
    from hicache.engine.model.network import Network

_TUNED_DEVICE = "cuda"
_SAMPLER_BYTES = 24  # For each logit: its copies, weights and sums while a token is drawn.

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        network: "Network",
        cache: HiCache,
        *,
        tuned: bool = True,
        max_batch: int = 256,
        step_tokens: int = 2048,
        prefix: str = "",
    ) -> None:
        """With a `prefix` to its components' names, the network runs on parts of steps, so with no graphs."""
        self._network, self._prefix = network, prefix
        self._device, self._page_size = cache.device, cache.page_size
        self._buffers = {name: cache.buffers(prefix + name) for name in network.components}
        self._graphs: Graphs | None = None
        self.attention: Attention = paged_attention
        self.paths: dict[str, str | None] = {"attention": "torch", "forward": "eager", "fallback_cause": None}
        if tuned and cache.device.type == _TUNED_DEVICE:
            step_tokens = min(step_tokens, cache.max_step_tokens)
            max_batch = min(max_batch, cache.max_running, step_tokens)
            try:
                self._tune(cache, max_batch, step_tokens)
            except torch.OutOfMemoryError as error:
                raise InputError(
                    f"{cache.device} has no memory left for a step of {max_batch} requests and {step_tokens} "
                    "tokens beside the model and the device tier; lower device_size, max_batch or step_tokens"
                ) from error

    def pad_to(self, counts: Sequence[int]) -> int:
        """The batch size to prepare a step of these counts with, or 0 for no padding."""
        return self._graphs.bucket(counts) if self._graphs else 0

    def forward(
        self, step: Step, chunks: Sequence[Sequence[int]], lengths: Sequence[int], rows: Sequence[int]
    ) -> Tensor:
        """Logits of the last `rows[i]` tokens of each chunk, packed. `lengths` include the chunks.

        Rows are NaN for a sequence if any of its tokens came out so. They last until the next forward.
        """
        counts = [len(chunk) for chunk in chunks]
        if self._graphs and self._graphs.bucket(counts) == len(step.lengths):
            return self._graphs.replay(step, [chunk[0] for chunk in chunks])
        tokens = self._to_device([token for chunk in chunks for token in chunk])
        keep = None
        if len(tokens) > len(chunks):
            ends = itertools.accumulate(counts)
            keep = self._to_device(
                [i for end, n in zip(ends, rows, strict=True) for i in range(end - n, end)]
            )
        return self._network(tokens, Batch(step, counts, lengths, self._buffers, self.attention), keep)

    def _to_device(self, values: list[int]) -> Tensor:
        """From memory that is not page-locked, the driver may first wait for the stream."""
        staged = torch.tensor(values, pin_memory=self._device.type == "cuda")
        return staged.to(self._device, non_blocking=True)

    def _tune(self, cache: HiCache, max_batch: int, step_tokens: int) -> None:
        def use_triton() -> None:
            from hicache.engine.execution.kernels import attention

            self._rehearse([1], checking(attention.paged_attention))
            self.attention, self.paths["attention"] = attention.paged_attention, "triton"

        def use_graphs() -> None:
            graphs = Graphs(self._network, cache, self.attention, max_batch)
            self._rehearse(largest, self.attention)  # What the graphs hold is lost to other steps.
            self._graphs, self.paths["forward"] = graphs, "graphs"

        disabled = os.environ.get("HICACHE_DISABLE", "")
        if disabled not in ("", "graphs", "triton"):
            raise InputError(f"HICACHE_DISABLE is {disabled!r}; use graphs or triton, or unset it")
        longest = min(step_tokens - max_batch + 1, self._network.context_length)
        largest = [1] * (max_batch - 1) + [longest]
        # The plain attention reads the lengths on the host, so no graph can hold it.
        triton = self._attempt(use_triton, disabled == "triton", "Attention uses plain torch, with no graphs")
        self._rehearse(largest, self.attention)
        if triton and not self._prefix:
            self._attempt(use_graphs, disabled == "graphs", "Decode runs eagerly, with no CUDA graphs")

    def _attempt(self, use: Callable[[], None], disabled: bool, otherwise: str) -> bool:
        cause = "HICACHE_DISABLE is set"
        try:
            if not disabled:
                use()
                return True
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
        self.paths["fallback_cause"] = cause
        logger.warning("%s, which is slower (%s)", otherwise, cause)
        return False

    def _rehearse(self, counts: list[int], attention: Attention) -> None:
        """A step on the null block, with as much memory as a real one and its sampling take."""
        step = MadeUpStep.of(counts, counts, self._page_size, self._device)
        batch = Batch(step, counts, counts, self._buffers, attention)
        logits = self._network(torch.zeros_like(step.positions), batch, step.offsets[1:].long() - 1)
        logits.new_empty(logits.numel() * _SAMPLER_BYTES, dtype=torch.uint8)
