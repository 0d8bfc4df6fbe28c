"""Runs the forward of a step: the one place that chooses an attention, and between eager and a graph."""

import itertools
from collections.abc import Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hicache import HiCache, Step
from hicache.engine.attention import paged_attention
from hicache.engine.batch import Attention, Batch

if TYPE_CHECKING:
    from hicache.engine.network import Network


class Runner:
    def __init__(self, network: "Network", cache: HiCache, *, tuned: bool = True) -> None:
        self._network = network
        self._device = cache.device
        self._buffers = {name: cache.buffers(name) for name in network.components}
        self.attention: Attention = paged_attention
        self.paths = {"attention": "torch", "forward": "eager"}

    def pad_to(self, counts: Sequence[int]) -> int:
        """The batch size to prepare a step of these counts with, or 0 for no padding."""
        return 0

    def forward(
        self, step: Step, chunks: Sequence[Sequence[int]], lengths: Sequence[int], rows: Sequence[int]
    ) -> Tensor:
        """Logits of the last `rows[i]` tokens of each chunk, packed. `lengths` include the chunks.

        Rows are NaN for a sequence if any of its tokens came out so.
        """
        counts = [len(chunk) for chunk in chunks]
        tokens = self._to_device([token for chunk in chunks for token in chunk])
        keep = None
        if len(tokens) > len(chunks):
            ends = itertools.accumulate(counts)
            keep = self._to_device(
                [i for end, n in zip(ends, rows, strict=True) for i in range(end - n, end)]
            )
        return self._network(tokens, Batch(step, counts, lengths, self._buffers, self.attention), keep)

    def _to_device(self, values: list[int]) -> Tensor:
        return torch.tensor(values).to(self._device, non_blocking=True)
