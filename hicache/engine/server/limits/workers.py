"""Threads for work that would hold up the event loop: parsing, templates and tokenizing.

Large work has threads of its own, so small work never waits for it. In both lanes, addresses take turns, and
so do the clients of an address. How much work a client has queued therefore delays only itself.
"""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeAlias, TypeVar

from hicache.engine.server.limits.quota import Client

LARGE_BYTES = 64 << 10
_THREADS = 2

Result = TypeVar("Result")
_Turns: TypeAlias = dict[asyncio.Future[None], None]


class Workers:
    def __init__(self) -> None:
        self._small, self._large = _Lane("hicache-small-work"), _Lane("hicache-large-work")

    async def run(self, client: Client, size_bytes: int, work: Callable[[], Result]) -> Result:
        """`size_bytes` is about how much text the work goes through."""
        return await (self._large if size_bytes > LARGE_BYTES else self._small).run(client, work)


class _Lane:
    def __init__(self, name: str) -> None:
        self._threads = ThreadPoolExecutor(_THREADS, name)
        self._idle = _THREADS
        self._waiting: dict[str, dict[str | None, _Turns]] = {}  # At each level, the first goes next.

    async def run(self, client: Client, work: Callable[[], Result]) -> Result:
        if self._idle:
            self._idle -= 1
        else:
            await self._wait(client)
        running = asyncio.wrap_future(self._threads.submit(work))
        running.add_done_callback(self._finish)
        await asyncio.wait([running])  # A client that leaves does not free the thread any sooner.
        return running.result()

    async def _wait(self, client: Client) -> None:
        turn: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiting.setdefault(client.address, {}).setdefault(client.name, {})[turn] = None
        try:
            await asyncio.wait([turn])
        except asyncio.CancelledError:
            if turn.done():
                self._pass_on()
            else:
                self._forget(client, turn)
            raise

    def _finish(self, running: asyncio.Future[Any]) -> None:
        running.exception()  # asyncio logs an error that nobody took, and this one may quote a client's text.
        self._pass_on()

    def _pass_on(self) -> None:
        if not self._waiting:
            self._idle += 1
            return
        address = next(iter(self._waiting))
        names = self._waiting[address] = self._waiting.pop(address)
        name = next(iter(names))
        turns = names[name] = names.pop(name)
        turn = next(iter(turns))
        self._forget(Client(address, name), turn)
        turn.set_result(None)

    def _forget(self, client: Client, turn: asyncio.Future[None]) -> None:
        names = self._waiting[client.address]
        del names[client.name][turn]
        if not names[client.name]:
            del names[client.name]
        if not names:
            del self._waiting[client.address]
