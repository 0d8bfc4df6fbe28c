"""One connection to Redis. redis-py opens it (address, TLS, login); then pages move without a copy.

A link that has raised is in an unknown place of its stream, and must be closed.
"""

import socket
import ssl
import struct
import time
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import redis

from hicache.tiers.stores.protocol import has_hung_up

Argument: TypeAlias = bytes | list[memoryview]
Command: TypeAlias = Sequence[Argument]

_ASKING = b"*1\r\n$6\r\nASKING\r\n"
_MAX_VECTORS = 1024
_TICKS = 4  # A blocking call returns this often per timeout, to tell a slow server from a frozen one.
_TLS_RECORD_BYTES = 16 << 10


class RefusalError(Exception):
    """An error reply. `Link` returns it, and the stream stays whole."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class Link:
    def __init__(self, connection: redis.connection.AbstractConnection, timeout_s: float) -> None:
        try:
            connection.connect()
        except redis.TimeoutError as error:
            raise TimeoutError(str(error)) from None
        self._connection = connection
        self._socket: socket.socket = connection._sock  # type: ignore[assignment]
        self._timeout_s = timeout_s
        self._unread = bytearray()
        self._tls = isinstance(self._socket, ssl.SSLSocket)
        if not self._tls:
            # Python's own timeout would wake up, and take the GIL, for each packet.
            self._socket.settimeout(None)
            tick = struct.pack("ll", *divmod(int(timeout_s / _TICKS * 1e6), 1_000_000))
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
            self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tick)

    def is_stale(self) -> bool:
        """Whether the server has hung up on this idle link."""
        return has_hung_up(self._socket)

    def close(self) -> None:
        self._connection.disconnect()

    def send(self, commands: Sequence[Command], asking: bool = False) -> None:
        """With `asking`, each command follows an ASKING, as a cluster wants after that redirect."""
        pieces: list[memoryview] = []
        text = bytearray()
        for command in commands:
            text += b"%b*%d\r\n" % (_ASKING * asking, len(command))
            for argument in command:
                if isinstance(argument, bytes):
                    text += b"$%d\r\n%b\r\n" % (len(argument), argument)
                else:
                    pieces += [memoryview(text + b"$%d\r\n" % sum(map(len, argument))), *argument]
                    text = bytearray(b"\r\n")
        self._pump(self._send_some, [*pieces, memoryview(text)])

    def receive(self, into: list[memoryview] | None = None, asking: bool = False) -> Any:
        """The next reply. With `into`, a string gives its length, and fills the views if it fits exactly."""
        if asking:
            self.receive()
        while (end := self._unread.find(b"\r\n")) < 0:
            self._unread += self._patiently(self._socket.recv, 4096)
        kind, line = self._unread[:1], bytes(self._unread[1:end])
        del self._unread[: end + 2]
        if kind == b"+":
            return line
        if kind == b"-":
            return RefusalError(line.decode(errors="replace"))
        number = int(line)
        if kind == b":":
            return number
        if number < 0:
            return None
        if kind == b"*":
            return [self.receive() for _ in range(number)]
        if into is not None and number == sum(map(len, into)):
            self._fill([*into, memoryview(bytearray(2))])
            return number
        value = memoryview(bytearray(number + 2))
        self._fill([value])
        return bytes(value[:-2]) if into is None else number

    def _fill(self, views: list[memoryview]) -> None:
        self._pump(self._receive_some, views)

    def _pump(self, move: Callable[[list[memoryview]], int], views: list[memoryview]) -> None:
        at = 0
        while at < len(views):
            moved = move(views[at : at + _MAX_VECTORS])
            while at < len(views) and moved >= len(views[at]):
                moved -= len(views[at])
                at += 1
            if moved:
                views[at] = views[at][moved:]

    def _send_some(self, views: list[memoryview]) -> int:
        if self._tls:
            return self._socket.send(views[0][: 16 * _TLS_RECORD_BYTES])
        return int(self._patiently(self._socket.sendmsg, views))

    def _receive_some(self, views: list[memoryview]) -> int:
        if size := min(len(self._unread), len(views[0])):
            views[0][:size] = self._unread[:size]
            del self._unread[:size]
            return size
        if self._tls:
            return int(self._patiently(self._socket.recv_into, views[0]))
        return int(self._patiently(lambda: self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0]))

    def _patiently(self, call: Callable[..., Any], *arguments: object) -> Any:
        deadline = time.monotonic() + self._timeout_s * (1 - 0.5 / _TICKS)
        while True:
            try:
                if result := call(*arguments):
                    return result
                raise ConnectionError("Redis closed the connection")
            except BlockingIOError:
                if time.monotonic() > deadline:
                    raise TimeoutError(f"Redis made no progress for {self._timeout_s:g} s") from None
