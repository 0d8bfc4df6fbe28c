"""What one forward reads: a step, the cache's buffers, and the attention that joins them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from hicache import PageTable, Step


class Attention(Protocol):
    """Causal attention of packed queries over pages that already hold this step's keys and values.

    `query` is [tokens, heads, k_dim], with any strides. `keys` and `values` are [blocks, page_size, kv_heads,
    k_dim or v_dim], strided across blocks. The result is [tokens, heads, v_dim]. A token reads the last
    `window` tokens, itself included. `sinks` is [heads]: a logit that takes part in the softmax and has no
    value. An implementation never waits for the device, and lets no row beyond a sequence reach its result.
    """

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        table: PageTable,
        batch: "Batch",
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor: ...


@dataclass
class Batch:
    """`counts` and `lengths` repeat on the host what the step has on the device, padding included."""

    step: Step
    counts: Sequence[int]
    """New tokens of each sequence."""
    lengths: Sequence[int]
    """Each sequence's length after the step."""
    buffers: Mapping[str, Mapping[int, Mapping[str, Tensor]]]
    """`HiCache.buffers`, by component."""
    attention: Attention
    capturing: bool = False
    """Whether the forward will be replayed on other tokens, so that no shape may depend on them."""
    memo: dict[Any, Any] = field(default_factory=dict)
    """What one layer worked out, for the next."""
