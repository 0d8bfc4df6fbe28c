"""Multi-turn workloads in token ids, and the most that any cache could hit of them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from numpy.typing import NDArray

Tokens = NDArray[np.int32]


@dataclass(frozen=True)
class Turn:
    client: int
    prompt: Tokens


class Workload(Protocol):
    rounds: int
    requests: int
    output_len: int
    ignore_eos: bool

    def turns(self, number: int, histories: Mapping[int, Tokens]) -> list[Turn]:
        """A round's requests, given each client's last prompt and reply."""

    def lengths(self, number: int) -> list[int]:
        """The most tokens of prompt and reply, for each client that is still talking in a round."""

    def working_set(self, page_size: int) -> int:
        """How many distinct tokens there are in the end."""


class RandomClients:
    """Each client sends its history, the last reply and `input_len` random tokens."""

    ignore_eos = True

    def __init__(
        self, ids: Sequence[int], *, clients: int, rounds: int, input_len: int, output_len: int, seed: int
    ) -> None:
        self.rounds, self.requests, self.output_len = rounds, clients * rounds, output_len
        self._ids = np.asarray(ids, np.int32)
        self._clients, self._input_len, self._seed = clients, input_len, seed

    def turns(self, number: int, histories: Mapping[int, Tokens]) -> list[Turn]:
        new = np.random.default_rng([self._seed, number]).choice(self._ids, (self._clients, self._input_len))
        return [Turn(i, np.concatenate([histories[i], row]) if number else row) for i, row in enumerate(new)]

    def lengths(self, number: int) -> list[int]:
        return [(number + 1) * (self._input_len + self.output_len)] * self._clients

    def working_set(self, page_size: int) -> int:
        return sum(self.lengths(self.rounds - 1))


class RecordedClients:
    """Each client sends its recorded prompts, whatever the model replied."""

    ignore_eos = False

    def __init__(self, prompts: Sequence[Sequence[Sequence[int]]], *, output_len: int) -> None:
        self.rounds, self.requests = max(map(len, prompts)), sum(map(len, prompts))
        self.output_len = output_len
        self._rounds = [
            [Turn(i, np.asarray(own[n], np.int32)) for i, own in enumerate(prompts) if n < len(own)]
            for n in range(self.rounds)
        ]

    def turns(self, number: int, histories: Mapping[int, Tokens]) -> list[Turn]:
        return list(self._rounds[number])

    def lengths(self, number: int) -> list[int]:
        return [len(turn.prompt) + self.output_len for turn in self._rounds[number]]

    def working_set(self, page_size: int) -> int:
        cache = UnlimitedCache(page_size)
        return sum(len(t.prompt) - cache.add(t.prompt) for turns in self._rounds for t in turns)


class UnlimitedCache:
    """Keeps every page and every boundary. It shares no code with the real index, so it is a fair judge."""

    def __init__(self, page_size: int) -> None:
        self._page_size = page_size
        self._children: dict[tuple[int, bytes], int] = {}

    def add(self, tokens: Tokens) -> int:
        """Keep a sequence, and return how many of its tokens would have hit. The last one never does."""
        data, page_bytes = tokens.tobytes(), self._page_size * tokens.itemsize
        before, node, found = len(self._children), 0, 0
        for end in range(page_bytes, len(data) + 1, page_bytes):
            node = self._children.setdefault((node, data[end - page_bytes : end]), len(self._children) + 1)
            found += node <= before
        return min(found, (len(tokens) - 1) // self._page_size) * self._page_size
