"""Drives the bundled engine with a workload. See `Target`."""

import secrets
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from hicache import HiCacheError
from hicache.bench.workloads.chats import Turn, Workload
from hicache.bench.workloads.rounds import Reply
from hicache.engine import Engine, Request


@dataclass
class _Open:
    turn: Turn
    sent: float
    ttft_s: float = 0.0
    tokens: list[int] = field(default_factory=list)


class EngineTarget:
    def __init__(self, engine: Engine, concurrency: int) -> None:
        self._engine, self._concurrency, self._salt = engine, concurrency, secrets.token_hex(8)
        # The first steps set up kernels and threads.
        engine.generate([Request(prompt=[0], max_tokens=2, ignore_eos=True)])

    def send(self, turns: Sequence[Turn], workload: Workload) -> Iterator[Reply]:
        unsent = deque(turns)
        opened: dict[int, _Open] = {}
        while unsent or opened:
            while unsent and len(opened) < self._concurrency:
                state = _Open(unsent.popleft(), time.perf_counter())
                request = Request(
                    prompt=state.turn.prompt.tolist(),
                    max_tokens=workload.output_len,
                    ignore_eos=workload.ignore_eos,
                    salt=self._salt,
                    client=str(state.turn.client),
                )
                opened[self._engine.add(request)] = state
            for output in self._engine.step():
                if output.error or output.hit is None:
                    raise HiCacheError(f"a request failed: {output.error}") from output.error
                state = opened[output.id]
                if not state.tokens:
                    state.ttft_s = time.perf_counter() - state.sent
                state.tokens += output.tokens
                if output.finish_reason:
                    del opened[output.id]
                    yield Reply(state.turn, state.tokens, state.ttft_s, output.hit.tokens, output.hit.by_tier)
