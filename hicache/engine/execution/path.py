"""One way to run a network on a cache, and the check that it gives what the plain way does."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from hicache import Step
from hicache.engine.execution.attention import PLAIN
from hicache.engine.execution.batch import Batch, Kernels
from hicache.engine.execution.kernels.check import MadeUpStep

if TYPE_CHECKING:
    from hicache.engine.model.network import Network

# At 16 bits, rounding can send a token to other experts, and grows from layer to layer.
_LIMIT, _LIMIT_AT_16_BITS = 2e-3, 0.25
_REPLAY_LIMIT_AT_16_BITS = 0.02


@dataclass(frozen=True)
class Path:
    network: "Network"
    buffers: Mapping[str, Mapping[int, Mapping[str, Tensor]]]
    device: torch.device
    page_size: int
    kernels: Kernels = PLAIN
    fused: bool = False

    def batch(self, step: Step, counts: Sequence[int], lengths: Sequence[int]) -> Batch:
        return Batch(step, counts, lengths, self.buffers, self.kernels, self.fused)

    def made_up_batch(self, counts: Sequence[int]) -> Batch:
        """Sequences of these lengths, on the null block and the null row."""
        step = MadeUpStep.of(counts, counts, self.page_size, self.device)
        step.positions.clamp_(max=self.network.context_length - 1)
        step.slots.copy_(step.positions % self.page_size)
        return self.batch(step, counts, counts)

    @torch.inference_mode()
    def check(
        self,
        forward: Callable[[], Tensor],
        tokens: Tensor,
        batch: Batch,
        where: str,
        *,
        is_replay: bool = False,
    ) -> None:
        """Raise unless `forward` gives plain torch's logits for these tokens, from the same state.

        The batch must lie on the null block and the null row. If `forward` is a replay of this very batch,
        it must also be close to the eager forward, which has the same kernels and so rounds alike.
        """
        plain = replace(batch, kernels=PLAIN, fused=False, capturing=False, memo={})
        references = [("the eager forward's", batch, _REPLAY_LIMIT_AT_16_BITS)] if is_replay else []
        self._fill_null()
        actual = forward().clone()
        for name, reference, limit_at_16_bits in (*references, ("plain torch's", plain, _LIMIT_AT_16_BITS)):
            self._fill_null()
            expected = self.network(tokens, reference).float()
            spread = (expected - expected.mean(-1, keepdim=True)).norm(dim=-1)
            error = ((actual - expected).norm(dim=-1) / spread).max()
            limit = _LIMIT if actual.itemsize > 2 else limit_at_16_bits
            if not error <= limit:
                raise RuntimeError(
                    f"{where}, its logits differ from {name} by {error:.1%} (limit {limit:.1%})"
                )

    def _fill_null(self) -> None:
        for layers in self.buffers.values():
            for null in (pool[0] for pools in layers.values() for pool in pools.values()):
                null.copy_(torch.arange(null.numel(), device=null.device).sin().view(null.shape))
