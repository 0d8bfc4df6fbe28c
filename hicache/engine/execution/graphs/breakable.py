"""Any step as a breakable graph, one for each bucket of token counts.

Only the stretches between the layers' work on the cache are captured, and those treat every token alike. So
one recording serves any mix of prompts, drafts and decodes, and each layer waits for its own pages only.
"""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from hicache import upload
from hicache.engine.execution.batch import Batch, Defer
from hicache.engine.execution.graphs.capture import Recorder, Recording
from hicache.engine.execution.path import Path

# Beyond these, the device should take far longer over a step than the host does.
_BUCKETS = (4, 16, 32, *range(64, 512, 64), *range(512, 2049, 128))
_MOST_ROWS = 256  # Of logits. So many should cost little more than one, which reads the same weights.
_CHECK_TOKEN = 5

logger = logging.getLogger(__name__)


class BreakableGraphs:
    """Captures and checks every bucket that fits in memory. Raises if the model cannot be captured."""

    @torch.inference_mode()
    def __init__(self, path: Path, recorder: Recorder, step_tokens: int) -> None:
        self._path = path
        self._recordings: dict[int, Recording] = {}
        largest = min(step_tokens, _BUCKETS[-1])
        self._inputs = torch.zeros(_MOST_ROWS + largest, dtype=torch.int64, device=path.device)
        """The tokens whose logits are kept, and then all the tokens."""
        self._positions = torch.zeros(largest, dtype=torch.int64, device=path.device)
        for size in sorted({min(size, largest) for size in _BUCKETS}, reverse=True):
            try:
                self._capture(recorder, size)
                self._check(size)
            except torch.OutOfMemoryError:
                self._recordings.pop(size, None)
                logger.warning("No memory for a CUDA graph of %d tokens; lower device_size to get it", size)

    def bucket(self, tokens: int, rows: int) -> int:
        """The size of the graph that can run so many tokens, and give logits for `rows` of them, or 0."""
        return min((size for size in self._recordings if size >= tokens and rows <= _MOST_ROWS), default=0)

    @torch.inference_mode()
    def replay(self, size: int, batch: Batch, tokens: Sequence[int], keep: Sequence[int]) -> Tensor:
        """The logits of the tokens at `keep`. They last until the next replay."""
        recording, count, rows = self._recordings[size], len(tokens), len(keep)
        inputs = [*keep, *[0] * (_MOST_ROWS - rows), *tokens]
        upload(inputs, self._path.device, self._inputs[: len(inputs)])
        self._positions[:count].copy_(batch.step.positions)
        recording.replay(batch)
        return batch.mark_faults(recording.logits[:rows], recording.hidden[:count], self._inputs[:rows])

    def _capture(self, recorder: Recorder, size: int) -> None:
        tokens, keep = self._inputs[_MOST_ROWS:][:size], self._inputs[: min(size, _MOST_ROWS)]
        self._inputs.zero_()  # A larger bucket's check has left rows that this one lacks.
        batch = replace(self._path.made_up_batch([size]), capturing=True)

        def forward(defer: Defer | None) -> tuple[Tensor, Tensor]:
            return self._path.network.run(tokens, self._positions[:size], replace(batch, defer=defer), keep)

        self._recordings[size] = recorder.record(forward, breaks=True)

    def _check(self, size: int) -> None:
        """Replay with padding, and at other tokens and positions than those of the capture.

        Each token has its own slot of the null block, or it would matter which of them writes last.
        """
        count = min(3, size, self._path.page_size)
        batch = self._path.made_up_batch([count])
        self._path.check(
            lambda: self.replay(size, batch, [_CHECK_TOKEN] * count, range(count)),
            torch.full((count,), _CHECK_TOKEN, device=self._path.device),
            batch,
            f"at {size} tokens",
        )
