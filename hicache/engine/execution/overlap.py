"""Lets transfers start while a forward still runs on a GPU.

The cache orders a transfer after all the work of torch's current stream. What is ordered for the next step
touches no block of the one that runs, so it is ordered from a stream that has none of that step's work.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_ASYNCHRONOUS_DEVICE = "cuda"


class Overlap:
    @classmethod
    def on(cls, device: torch.device) -> "Overlap | None":
        """None where a forward has ended by the time that it returns."""
        return cls(device) if device.type == _ASYNCHRONOUS_DEVICE else None

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._beside = torch.cuda.Stream(device)

    def forward_begins(self) -> None:
        self._beside.wait_stream(torch.cuda.current_stream(self._device))

    @contextmanager
    def beside_the_forward(self) -> Iterator[None]:
        model_stream = torch.cuda.current_stream(self._device)
        try:
            with torch.cuda.stream(self._beside):
                yield
        finally:
            model_stream.wait_stream(self._beside)  # Recurrent state may have been restored there.
