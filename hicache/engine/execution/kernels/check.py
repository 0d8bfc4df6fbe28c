"""Holds kernels against the plain ones, on made-up steps whose pages are scattered among NaN."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor

from hicache import PageTable, Step
from hicache.engine.execution.attention import PLAIN, paged_attention, restore, write_pages
from hicache.engine.execution.batch import FP8, UNSCALED, Attention, Batch, Kernels, Scales, Write

# Relative to the largest result. Weights are rounded to the dtype, and so is the result.
_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
# New tokens and lengths: decodes beside prompts, then a few tokens after a hit, whose keys are split.
_STEPS = (([1, 1, 1, 70, 1], [1, 33, 300, 90, 5]), ([5], [600]))
_LONGEST_WINDOW = 280  # So that its edge lies within those lengths. Every window runs the same programs.
_ARGUMENTS = ("sinks", "scales")  # They differ from layer to layer, and run the same programs.
_SCALES = 0.3, 0.05


@dataclass
class MadeUpStep:
    """What a forward reads of a `Step`, and of the one `PageTable` that all its layers share."""

    positions: Tensor
    offsets: Tensor
    lengths: Tensor
    rows: Tensor
    pages: Tensor
    slots: Tensor
    starts: Tensor

    @classmethod
    def of(cls, counts: Sequence[int], lengths: Sequence[int], page_size: int, device: torch.device) -> Any:
        """Sequences that lie on the null block and the null row."""
        positions = [p for n, end in zip(counts, lengths, strict=True) for p in range(end - n, end)]
        return cls(
            positions=torch.tensor(positions, device=device),
            offsets=torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32, device=device),
            lengths=torch.tensor(lengths, dtype=torch.int32, device=device),
            rows=torch.zeros(len(counts), dtype=torch.int64, device=device),
            pages=torch.zeros(len(counts), -(-max(lengths) // page_size), dtype=torch.int32, device=device),
            slots=torch.zeros(len(positions), dtype=torch.int64, device=device),
            starts=torch.zeros(len(counts), dtype=torch.int32, device=device),
        )

    def tables(self, component: str) -> "MadeUpStep":
        return self

    def __getitem__(self, layer: int) -> "MadeUpStep":
        return self

    def wait_layer(self, layer: int) -> None:
        """No load writes the null block."""


def checking(candidate: Kernels) -> Kernels:
    """The plain kernels, which first check the candidate's attention and write at each kind of layer."""
    seen = set()

    def attention(
        query: Tensor, keys: Tensor, values: Tensor, table: PageTable, batch: Batch, **options: Any
    ) -> Tensor:
        settings = tuple(
            value is not None if name in _ARGUMENTS else value for name, value in options.items()
        )
        if (kind := (query.shape[1:], keys.shape, values.shape, settings)) not in seen:
            seen.add(kind)
            window = options["window"] and min(options["window"], _LONGEST_WINDOW)
            shorter: dict[str, Any] = options | {"window": window}
            if keys.dtype == FP8:
                shorter["scales"] = _SCALES  # The layer's own would not suit made-up numbers.
            for counts, lengths in _STEPS:
                compare(candidate.attention, query, keys, values, counts, lengths, **shorter)
            compare_writes(candidate.write, query.dtype, keys, values, shorter.get("scales", UNSCALED))
        return paged_attention(query, keys, values, table, batch, **options)

    return Kernels(attention, write_pages)


def compare(
    candidate: Attention,
    query: Tensor,
    keys: Tensor,
    values: Tensor,
    counts: Sequence[int],
    lengths: Sequence[int],
    **options: Any,
) -> None:
    """Raise unless `candidate` agrees with the plain attention, on new tensors like the given ones."""
    page_size, device, window = keys.shape[1], keys.device, options.get("window")
    generator = torch.Generator().manual_seed(0)
    step = MadeUpStep.of(counts, lengths, page_size, torch.device("cpu"))
    blocks = 1 + torch.randperm(step.pages.numel(), generator=generator).view_as(step.pages)
    read = []
    for sequence, (count, length) in enumerate(zip(counts, lengths, strict=True)):
        first = max(0, length - count - window + 1) if window else 0
        step.starts[sequence] = start = first - first % page_size
        at = torch.arange(first, length) - start
        step.pages[sequence, at // page_size] = blocks[sequence, at // page_size].int()
        read.append(blocks[sequence, at // page_size] * page_size + at % page_size)
    slots = torch.cat(read).to(device)

    def random(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(device, query.dtype)

    def scatter(like: Tensor, scale: float) -> tuple[Tensor, Tensor]:
        """A pool, and what it stands for in float32."""
        pool = query.new_full((blocks.numel() + 1, 2, *like.shape[1:]), torch.nan)
        pool[slots // page_size, 0, slots % page_size] = random(len(slots), *like.shape[2:]) / scale
        pool = pool.to(like.dtype)[:, 0]
        return pool, restore(pool, scale, torch.float32).float()

    # Scores of about ±2 at any scale: no key drowns the rest, and none is lost in the mean.
    query = random(sum(counts), *query.shape[1:]) * (2 / options["scale"] / query.shape[2] ** 0.5)
    step = MadeUpStep(**{name: tensor.to(device) for name, tensor in vars(step).items()})
    (k, exact_k), (v, exact_v) = map(scatter, (keys, values), options.get("scales", UNSCALED))
    table = cast(PageTable, step)
    batches = [Batch(cast(Step, step), counts, lengths, {}, PLAIN) for _ in range(2)]
    actual = candidate(query, k, v, table, batches[0], **options)
    expected = paged_attention(query.float(), exact_k, exact_v, table, batches[1], **options)
    require_close(actual, expected, query.dtype)


def compare_writes(
    candidate: Write, dtype: torch.dtype, keys: Tensor, values: Tensor, scales: Scales
) -> None:
    """Raise unless `candidate` writes what plain torch does, into new pools like `keys` and `values`."""
    page_size, generator = keys.shape[1], torch.Generator().manual_seed(0)
    step = MadeUpStep.of([3], [3], page_size, keys.device)
    step.slots.copy_(torch.tensor([4 * page_size - 1, page_size, 2 * page_size + page_size // 2]))
    news = [
        torch.randn(3, *like.shape[2:], generator=generator).to(like.device, dtype) for like in (keys, values)
    ]
    results = []
    for write in (candidate, write_pages):
        pools = [like.new_zeros(4, 2, *like.shape[1:]) for like in (keys, values)]
        batch = Batch(step, [3], [3], {}, PLAIN)
        write(news[0], news[1], pools[0][:, 0], pools[1][:, 0], step, batch, scales)
        results.append([pool.view(torch.uint8) for pool in pools])
    if not all(map(torch.equal, *results)):
        raise RuntimeError("it writes other keys or values than plain torch")


def require_close(actual: Tensor, expected: Tensor, dtype: torch.dtype) -> None:
    """Each row may be off by what rounding to `dtype` explains."""
    errors = (actual - expected).flatten(1).abs().amax(1) / expected.flatten(1).abs().amax(1)
    if not (error := float(errors.max())) <= _TOLERANCE[dtype]:
        raise RuntimeError(
            f"its results differ from plain torch's by {error:.2%} (limit {_TOLERANCE[dtype]:.2%})"
        )
