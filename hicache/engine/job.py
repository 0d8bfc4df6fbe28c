"""A request while it is open: what the scheduler, the sampler and the engine know about it."""

import random

import numpy as np
from numpy.typing import NDArray

from hicache import Lease
from hicache.engine.request import FinishReason, Logprob, Request


class Job:
    """`tokens` is the prompt and the reply so far. The lease has state for all but at least the last."""

    def __init__(
        self, id: int, request: Request, prompt: NDArray[np.int32], max_length: int, stops: frozenset[int]
    ) -> None:
        self.id = id
        self.request = request
        self.prompt = prompt
        self.tokens: list[int] = prompt.tolist()
        self.max_length = max_length
        self.stops = stops
        self.lease: Lease | None = None
        self.computed = 0
        """The length of its lease."""
        self.reserve = 0
        """Tokens of room that are kept for its reply."""
        self.prompt_logprobs: list[Logprob] = []
        self.scoring = request.prompt_logprobs is not None
        """Whether the prompt's log-probabilities are still owed."""
        self.suspect = False
        """It was in a batch that failed, and runs alone until a step succeeds."""
        self.charged = 0
        """Prompt tokens that its client was charged for before its hit was known."""
        self._random = (
            random.Random(str(request.seed) if request.seed is not None else None)
            if request.temperature
            else None
        )
        self.draw = self._random.random() if self._random else 0.0
        """Picks the next token. It changes only with `append`, so a step can be repeated."""

    def append(self, token: int) -> FinishReason | None:
        """Add a token to the reply, and say why it ends there, if it does."""
        self.tokens.append(token)
        if self._random:
            self.draw = self._random.random()
        if token in self.stops:
            return "stop"
        return "length" if len(self.tokens) >= self.max_length else None
