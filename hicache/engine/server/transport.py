"""Bytes in and out of one HTTP exchange, bounded in size and in time."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from typing import Any

from pydantic_core import to_json
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.protocol import MAX_BODY_BYTES, AnyBody, parse

READ_TIMEOUT_S = 60.0
WRITE_TIMEOUT_S = 10.0


async def read_body(request: Request, kind: type[AnyBody]) -> AnyBody:
    too_large = ApiError(413, f"the body is over the limit of {MAX_BODY_BYTES:,} bytes; send less")
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    data = bytearray()
    try:
        async with asyncio.timeout(READ_TIMEOUT_S):
            async for piece in request.stream():
                data += piece
                if len(data) > MAX_BODY_BYTES:
                    raise too_large
    except (TimeoutError, ClientDisconnect):
        raise ApiError(408, f"the whole body did not arrive within {READ_TIMEOUT_S:g} s") from None
    return parse(kind, bytes(data))


class _Stalled(Exception):
    """The client has stopped reading."""


class GeneratedResponse(Response):
    """Sends what a generator yields, and closes it as soon as the client leaves or stops reading.

    Nothing is sent before the first item, so that an error up to then has its own status.
    """

    def __init__(
        self, items: AsyncGenerator[dict[str, Any], None], *, stream: bool, count: Callable[[str], None]
    ) -> None:
        super().__init__()
        self._items, self._stream, self._count = items, stream, count

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def disconnect() -> None:
            while (await receive())["type"] != "http.disconnect":
                pass

        answering, leaving = asyncio.ensure_future(self._answer(send)), asyncio.ensure_future(disconnect())
        try:
            await asyncio.wait([answering, leaving], return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()
            answering.cancel()
            await asyncio.wait([answering])
        outcome = "aborted"
        if not answering.cancelled():
            with suppress(_Stalled):
                outcome = answering.result()
        self._count(outcome)

    async def _answer(self, send: Send) -> str:
        started, outcome = False, "ok"

        async def write(data: bytes, *, more: bool = True) -> None:
            nonlocal started
            messages: list[Message] = [{"type": "http.response.body", "body": data, "more_body": more}]
            if not started:
                started = True
                headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(data))]
                if self._stream:
                    headers = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
                messages.insert(0, {"type": "http.response.start", "status": 200, "headers": headers})
            try:
                async with asyncio.timeout(WRITE_TIMEOUT_S):
                    for message in messages:
                        await send(message)
            except TimeoutError:
                raise _Stalled from None

        async with aclosing(self._items) as items:
            if not self._stream:
                await write(to_json(await anext(items)), more=False)
                return outcome
            try:
                async for item in items:
                    await write(_event(item))
            except ApiError as error:
                if not started:
                    raise
                outcome = "failed"
                await write(_event(error.body()))
        await write(b"data: [DONE]\n\n", more=False)
        return outcome


def _event(item: dict[str, Any]) -> bytes:
    # ASCII, since some clients split lines at U+2028 and its like.
    return b"data: " + to_json(item, ensure_ascii=True) + b"\n\n"
