"""Bounds connections: their number, and the bytes and time of each, in both directions.

This is uvicorn's h11 protocol, whichever faster parser is installed. httptools has no limit on a request's
head, and loses the body of a request that offers an upgrade, as each of Java's does.
"""

import asyncio
import logging
import re
import resource
from contextlib import suppress
from http import HTTPStatus
from typing import Any

import h11
from uvicorn.protocols.http.h11_impl import H11Protocol

from hicache.engine.server.apis.errors import ApiError

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
IDLE_TIMEOUT_S = 75
WRITE_TIMEOUT_S = 10.0
LEAST_CONNECTIONS = 4096
_CONNECTIONS_PER_REQUEST = 4
_BACKLOG = 2048
_OTHER_FILES = 256

# Each connection gets one read in a round of the event loop. Headers and chunks cost Python code for every
# few bytes, so less of them is read at a time.
_READ_BYTES = 64 << 10
_SLOW_READ_BYTES = 8 << 10
_END_OF_HEAD = re.compile(rb"\n\r?\n")

log = logging.getLogger("hicache.serve")


class Connections:
    """All that are open, by address. Only the event loop uses it."""

    def __init__(self, max_requests: int) -> None:
        self.most, self.backlog = max(LEAST_CONNECTIONS, _CONNECTIONS_PER_REQUEST * max_requests), _BACKLOG
        # A whole backlog is accepted before any of it is counted, and a request may call a prefill server.
        wanted = self.most + self.backlog + max_requests
        if (files := _allow_files(wanted + _OTHER_FILES) - _OTHER_FILES) < wanted:
            self.most, self.backlog = (max(8, n * files // wanted) for n in (self.most, self.backlog))
            log.warning("Taking at most %d connections; for more, raise the limit on open files", self.most)
        self.count = 0
        self.buffer = memoryview(bytearray(_READ_BYTES))
        self._by_address: dict[str, dict[Connection, None]] = {}  # The one that was answered last comes last.

    def add(self, new: "Connection") -> None:
        """When there are too many, the address with the most loses one: if it can, one that does nothing."""
        self._by_address.setdefault(new.address, {})[new] = None
        self.count += 1
        if self.count > self.most:
            crowd = max(self._by_address[new.address], *self._by_address.values(), key=len)
            loser = next((each for each in crowd if each.awaits_client), next(reversed(crowd)))
            self.discard(loser)
            message = f"all {self.most:,} connections are in use, and this address has the most; open fewer"
            loser.refuse(ApiError(503, message, code="too_many_connections"))

    def renew(self, connection: "Connection") -> None:
        if connection in (crowd := self._by_address.get(connection.address, {})):
            crowd[connection] = crowd.pop(connection)

    def discard(self, connection: "Connection") -> None:
        if connection in (crowd := self._by_address.get(connection.address, {})):
            del crowd[connection]
            self.count -= 1
            if not crowd:
                del self._by_address[connection.address]


class Connection(H11Protocol, asyncio.BufferedProtocol):
    def __init__(self, everyone: Connections, **arguments: Any) -> None:
        super().__init__(**arguments)
        self.conn = self._parser = _Parser()
        self.address = ""
        self._everyone = everyone
        self._idle_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @property
    def awaits_client(self) -> bool:
        """It has no request, or only part of one."""
        return not self._has_request or self.conn.their_state is h11.SEND_BODY

    @property
    def _has_request(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def refuse(self, error: ApiError) -> None:
        """Hang up, and say why if the client may be waiting for an answer."""
        kept_alive = self.cycle is not None and self.cycle.response_complete and self._parser.is_empty
        if self.conn.our_state in (h11.IDLE, h11.SEND_RESPONSE) and not kept_alive:
            response = error.response()
            lines = [b"HTTP/1.1 %d %b" % (error.status, HTTPStatus(error.status).phrase.encode())]
            lines += [b"%b: %b" % header for header in response.raw_headers]
            self.transport.write(b"\r\n".join([*lines, b"connection: close", b"", response.body]))
        self.transport.abort()

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Any byte that the socket does not take starts the write timer, the last of a response too.
        transport.set_write_buffer_limits(0)
        self.address = self.client[0] if self.client else ""
        self._await_request()
        self._everyone.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._everyone.discard(self)
        # After an error, uvicorn's own timer would keep this connection and its buffers until it rings.
        for timer in (self._idle_timer, self._write_timer, self.timeout_keep_alive_task):
            if timer:
                timer.cancel()

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._everyone.buffer[: self._parser.read_size]

    def buffer_updated(self, nbytes: int) -> None:
        self.data_received(bytes(self._everyone.buffer[:nbytes]))

    def on_response_complete(self) -> None:
        self._await_request()
        self._everyone.renew(self)
        super().on_response_complete()

    def pause_writing(self) -> None:
        super().pause_writing()
        self._write_timer = self.loop.call_later(WRITE_TIMEOUT_S, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def send_400_response(self, msg: str) -> None:
        self.refuse(self._parser.refusal or ApiError(400, "this is not a valid request of HTTP/1.1"))

    def _should_upgrade(self) -> bool:
        """An offer to upgrade is passed over, with no advice in the log on what to install."""
        return False

    def _await_request(self) -> None:
        """Unlike uvicorn's timer, this one runs before the first request, and a byte does not stop it."""
        if self._idle_timer:
            self._idle_timer.cancel()
        self._idle_timer = self.loop.call_later(IDLE_TIMEOUT_S, self._end_if_idle)

    def _end_if_idle(self) -> None:
        if self._has_request:
            return
        if self._parser.is_empty:
            self.transport.close()
        else:
            self.refuse(ApiError(408, f"the request's head did not arrive within {IDLE_TIMEOUT_S:g} s"))


class _Parser(h11.Connection):
    """Checks a head before parsing it, and says how much is safe to read next."""

    def __init__(self) -> None:
        super().__init__(h11.SERVER, MAX_HEAD_BYTES)
        self.refusal: ApiError | None = None
        self._chunked = False

    @property
    def is_empty(self) -> bool:
        return not self.trailing_data[0]

    @property
    def read_size(self) -> int:
        if self.their_state is h11.SEND_BODY:
            return _SLOW_READ_BYTES if self._chunked else _READ_BYTES
        # uvicorn reads once more for each request, so those that are sent ahead of their turn would pile up.
        return 1 if len(self.trailing_data[0]) > MAX_HEAD_BYTES else _SLOW_READ_BYTES

    def next_event(self) -> h11.Event | type[h11.NEED_DATA] | type[h11.PAUSED]:
        if self.their_state is h11.IDLE:
            head = _END_OF_HEAD.split(self.trailing_data[0], maxsplit=1)[0]
            if len(head) > MAX_HEAD_BYTES or head.rstrip().count(b"\n") > MAX_HEADERS:
                limits = f"{MAX_HEAD_BYTES:,} bytes or {MAX_HEADERS} headers"
                self.refusal = ApiError(431, f"the request's head is over the limit of {limits}; send less")
                raise h11.RemoteProtocolError(str(self.refusal))
        event = super().next_event()
        if isinstance(event, h11.Request):
            self._chunked = any(name == b"transfer-encoding" for name, _ in event.headers)
        return event


def _allow_files(wanted: int) -> int:
    """Raise the limit on open files as far as is wanted and allowed. Returns how many of them may be open."""
    soft, hard = (
        wanted if limit == resource.RLIM_INFINITY else limit
        for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    if soft < min(wanted, hard):
        with suppress(ValueError, OSError):
            unchanged = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
            resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted, hard), unchanged))
            return min(wanted, hard)
    return soft
