"""Decode steps as whole CUDA graphs, one for each bucket of batch sizes.

A graph reads its tokens from one buffer of ours, and all else from the cache's tables, whose addresses never
change. It is captured and checked on padding, so only the null block and the null row are written. It holds
no wait for a load: those are made before each replay.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor

from hicache import HiCache, RecurrentState, Step, upload
from hicache.engine.execution.batch import Batch
from hicache.engine.execution.graphs.capture import Recorder, Recording
from hicache.engine.execution.path import Path

_BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256)
_CHECK_TOKEN, _CHECK_LENGTH = 5, 40

logger = logging.getLogger(__name__)


class DecodeGraphs:
    """Captures and checks every bucket that fits in memory. Raises if the model cannot be captured."""

    @torch.inference_mode()
    def __init__(self, path: Path, recorder: Recorder, cache: HiCache, max_batch: int) -> None:
        self._path = path
        self._last_layer = max(layer for layers in path.buffers.values() for layer in layers)
        self._recordings: dict[int, Recording] = {}
        largest = min(max_batch, _BUCKETS[-1])
        self._tokens = torch.zeros(largest, dtype=torch.int64, device=cache.device)
        # The largest goes first, so that the rest fit in the memory that it leaves.
        for size in sorted({min(size, largest) for size in _BUCKETS}, reverse=True):
            step = cache.prepare([], [], pad_to=size)
            try:
                self._capture(recorder, step, size)
                self._check(step, size)
            except torch.OutOfMemoryError:
                self._recordings.pop(size, None)
                if size == 1:
                    raise
                logger.warning("No memory for a CUDA graph of %d requests; lower device_size to get it", size)
            finally:
                step.commit([])

    def bucket(self, counts: Sequence[int]) -> int:
        """The batch size to pad a step of these counts to, or 0 if no graph can run it."""
        if max(counts) > 1:
            return 0
        return min((size for size in self._recordings if size >= len(counts)), default=0)

    @torch.inference_mode()
    def replay(self, step: Step, tokens: Sequence[int]) -> Tensor:
        """The logits of a step that was padded to its bucket. They last until the next replay."""
        recording = self._recordings[len(step.lengths)]
        upload(tokens, self._tokens.device, self._tokens[: len(tokens)])
        step.wait_layer(self._last_layer)
        recording.graphs[0].replay()
        return recording.logits[: len(tokens)]

    def _batch(self, step: Step, size: int, length: int) -> Batch:
        batch = self._path.batch(cast(Step, _Unwaited(step)), [1] * size, [length] * size)
        return replace(batch, capturing=True)

    def _capture(self, recorder: Recorder, step: Step, size: int) -> None:
        def forward(_: object) -> tuple[Tensor, Tensor]:
            return self._path.network.run(
                self._tokens[:size], step.positions, self._batch(step, size, 1), None
            )

        self._recordings[size] = recorder.record(forward, breaks=False)

    def _check(self, step: Step, size: int) -> None:
        """Replay at another token, length and state than those of the capture."""
        network = self._path.network
        widths = [
            table.pages.shape[1] * self._path.page_size
            for name, component in network.components.items()
            if not isinstance(component, RecurrentState)
            for table in step.tables(name).values()
        ]
        length = min(_CHECK_LENGTH, network.context_length, *widths)
        step.lengths.fill_(length)
        step.positions.fill_(length - 1)
        self._path.check(
            lambda: self.replay(step, [_CHECK_TOKEN] * size),
            self._tokens[:size],
            self._batch(step, size, length),
            f"at a batch of {size}",
            is_replay=True,
        )


class _Unwaited:
    """A step whose layers wait for nothing."""

    def __init__(self, step: Step) -> None:
        self._step = step

    def __getattr__(self, name: str) -> Any:
        return getattr(self._step, name)

    def wait_layer(self, layer: int) -> None:
        """A capture may not wait for an event from outside it."""
