"""One connection to Redis, and its wire format (RESP2). Large values move without a copy.

A system call costs more than parsing a thousand bytes, since it also hands the GIL over. So commands go out
together, and short replies are taken from one buffer. A link that has raised is in an unknown place of its
stream, and must be closed.
"""

import re
import socket
import ssl
import struct
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import Any

from hicache.tiers.stores.redis.settings import Address, Login, Tls

_BUFFER_BYTES = 256 << 10
_COPIED_BYTES = 32 << 10  # Copying a value up to this long costs less than a system call of its own.
_HEADER_BYTES = 4096  # How far to read ahead of a longer value.
_LONGEST_TEXT_BYTES = 1 << 20
_MAX_VECTORS = 1024
_TICKS = 4  # A blocking call returns this often per timeout, to tell a slow server from a frozen one.
_TLS_SEND_BYTES = 256 << 10
_KEEPALIVE_S = 30  # Less than the time after which load balancers forget an idle connection.
_NEAR_S = 0.001
_DIGITS = bytes.maketrans(b"01", b"\0\1")


class RefusalError(OSError):
    """An error reply. `Link` returns it, and the stream stays whole."""

    @property
    def code(self) -> str:
        return str(self).partition(" ")[0]


class SettingsError(OSError):
    """The server answers, but not to this login or protocol. Waiting cannot help."""


class HangUpError(ConnectionError):
    """The other end closed the connection. The message holds its reason, if it gave one."""


def encode(*arguments: bytes) -> bytes:
    return b"*%d\r\n%b" % (len(arguments), b"".join(b"$%d\r\n%b\r\n" % (len(a), a) for a in arguments))


class Link:
    def __init__(self, address: Address, login: Login, tls: Tls | None, timeout_s: float) -> None:
        self.refusals = 0
        """Error replies so far, so that a caller need not search a batch that had none."""
        self.is_near = False
        """Whether the server has ever answered so soon that waiting for its replies costs nothing."""
        self._timeout_s = timeout_s
        self._sent_at = self._progress_at = 0.0
        self._tls = tls is not None
        self._buffer = bytearray(_BUFFER_BYTES)
        self._view = memoryview(self._buffer)
        self._start = self._end = 0
        """The part of the buffer that was received and not yet parsed."""
        self._socket = _connect(address, tls, timeout_s)
        try:
            self._log_in(login)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._socket.close()

    def interrupt(self) -> None:
        """Make another thread's call on this link fail at once."""
        with suppress(OSError):
            socket.socket.shutdown(self._socket, socket.SHUT_RDWR)  # A TLS socket's own would drop its TLS.

    def ask(self, *command: bytes) -> Any:
        self.send([encode(*command)])
        return self.receive()

    def send(self, pieces: list[Any]) -> None:
        """Send bytes and views of bytes."""
        self._sent_at = self._progress_at = time.monotonic()
        if self._tls and sum(map(len, pieces)) <= _COPIED_BYTES * len(pieces):
            pieces = [b"".join(pieces)]  # TLS cannot gather, and would make a record of each piece.
        try:
            _pump(self._send_some, pieces)
        except HangUpError:
            while True:  # The server may have said why. This ends by raising that, or the hang-up again.
                self.receive()

    def receive(self, into: list[memoryview] | None = None) -> Any:
        """The next reply. With `into`, a string gives its length, and goes into the views if it fits."""
        room = sum(map(len, into)) if into else 0
        while (end := self._buffer.find(b"\r\n", self._start, self._end)) < 0:
            self._receive_more(_BUFFER_BYTES if room <= _COPIED_BYTES else _HEADER_BYTES)
        kind, line = self._buffer[self._start], self._buffer[self._start + 1 : end]
        self._start = end + 2
        if kind == ord("+"):
            return bytes(line)
        if kind == ord("-"):
            if line.startswith((b"ERR Protocol error", b"ERR max number of clients")):
                raise HangUpError(line.decode(errors="replace"))
            if line.startswith(b"DENIED"):  # Protected mode, which hangs up too.
                raise SettingsError(line.decode(errors="replace"))
            self.refusals += 1
            return RefusalError(line.decode(errors="replace"))
        if kind not in b"$:*" or not (line.isdigit() or line == b"-1"):
            raise SettingsError("the server does not speak Redis's protocol")
        number = int(line)
        if kind == ord(":"):
            return number
        if number < 0:
            return None
        if kind == ord("*"):
            return [self.receive() for _ in range(number)]
        if into is None:
            return self._receive_text(number)
        if number <= room:
            self._fill(into if number == room else _first_bytes(into, number), number)
        else:
            self._skip(number + 2)
        return number

    def receive_flags(self, count: int) -> list[Any]:
        """The replies to `count` commands that each answer 0 or 1, or refuse."""
        size = 4 * count  # Of ":1\r\n" each. No reply is shorter, so it is safe to wait for all of that.
        if size <= _BUFFER_BYTES:
            self._wait_for(size)
            self.is_near |= time.monotonic() - self._sent_at < _NEAR_S
            text = self._buffer[self._start : self._start + size]
            if text.replace(b":0\r\n", b":1\r\n") == b":1\r\n" * count:
                self._start += size
                return list(text[1::4].translate(_DIGITS))
        return [self.receive() for _ in range(count)]

    def _log_in(self, login: Login) -> None:
        reply = None
        if login.username or login.password:
            password = login.password.encode()
            reply = self.ask(b"AUTH", *([login.username.encode()] if login.username else []), password)
            if login.username and "wrong number of arguments" in str(reply):  # It knows no users.
                reply = self.ask(b"AUTH", password)
        if login.db and not isinstance(reply, RefusalError):
            reply = self.ask(b"SELECT", b"%d" % login.db)
        if isinstance(reply, RefusalError):
            # A server that knows no AUTH echoes its arguments.
            reason = re.sub("with args.*", "***", str(reply))
            reason = reason.replace(login.password, "***") if login.password else reason
            raise (OSError if reply.code in ("LOADING", "BUSY") else SettingsError)(reason)
        if login.only_looks:
            self.ask(b"CLIENT", b"NO-TOUCH", b"ON")  # Before Redis 7.2 this is refused, and reads do count.

    def _receive_text(self, size: int) -> bytes:
        if size > _LONGEST_TEXT_BYTES:
            raise OSError(f"Redis sent {size} bytes where a name was due")
        text = bytearray(size)
        self._fill([memoryview(text)], size)
        return bytes(text)

    def _fill(self, views: list[memoryview], size: int) -> None:
        """Receive a string's bytes, and the line end after them."""
        if size > _COPIED_BYTES:
            _pump(self._receive_some, [*views, memoryview(bytearray(2))])
            return
        while self._end - self._start < size + 2:
            self._receive_more(_BUFFER_BYTES)
        at = self._start
        for view in views:
            view[:] = self._view[at : (at := at + len(view))]
        self._start = at + 2

    def _skip(self, size: int) -> None:
        while size > self._end - self._start:
            size -= self._end - self._start
            self._start = self._end
            self._receive_more(_BUFFER_BYTES)
        self._start += size

    def _wait_for(self, size: int) -> None:
        while (missing := size - (self._end - self._start)) > 0:
            if self._buffer[self._start : self._end].translate(None, b":01\r\n"):
                return  # Any other reply may be the last that the server gives.
            self._receive_more(missing, 0 if self._tls else socket.MSG_WAITALL)

    def _receive_more(self, most_bytes: int, flags: int = 0) -> None:
        if self._start:
            unread = self._buffer[self._start : self._end]
            self._start, self._end = 0, len(unread)
            self._view[: self._end] = unread
        if self._end == _BUFFER_BYTES:
            raise SettingsError("the server does not speak Redis's protocol")
        room = self._view[self._end : self._end + most_bytes]
        self._end += self._patiently(self._socket.recv_into, room, 0, flags)

    def _send_some(self, pieces: list[memoryview]) -> int:
        if self._tls:
            return self._patiently(self._socket.send, memoryview(pieces[0])[:_TLS_SEND_BYTES])
        return self._patiently(self._socket.sendmsg, pieces)

    def _receive_some(self, views: list[memoryview]) -> int:
        if size := min(self._end - self._start, len(views[0])):
            views[0][:size] = self._view[self._start : self._start + size]
            self._start += size
            return size
        if self._tls:
            return self._patiently(self._socket.recv_into, views[0])
        return self._patiently(lambda: self._socket.recvmsg_into(views, 0, socket.MSG_WAITALL)[0])

    def _patiently(self, move: Callable[..., int], *arguments: object) -> int:
        """The deadline runs from the last progress, so servers that were asked together time out together."""
        while True:
            try:
                moved = move(*arguments)
            except (BlockingIOError, TimeoutError):
                if time.monotonic() - self._progress_at > self._timeout_s * (1 - 0.5 / _TICKS):
                    raise TimeoutError(f"Redis made no progress for {self._timeout_s:g} s") from None
                continue
            except (ConnectionError, ssl.SSLEOFError, ssl.SSLZeroReturnError, ssl.SSLSyscallError):
                moved = 0
            if not moved:
                raise HangUpError("Redis closed the connection")
            self._progress_at = time.monotonic()
            return moved


def _first_bytes(views: list[memoryview], size: int) -> list[memoryview]:
    starts = accumulate(map(len, views), initial=0)
    return [view[: size - start] for view, start in zip(views, starts, strict=False) if start < size]


def _pump(move: Callable[[list[memoryview]], int], pieces: list[Any]) -> None:
    """Call `move` until it has taken all of the pieces."""
    at = 0
    while at < len(pieces):
        some = pieces[at : at + _MAX_VECTORS]
        moved = move(some)
        if moved == sum(map(len, some)):
            at += len(some)
            continue
        while moved >= len(pieces[at]):
            moved -= len(pieces[at])
            at += 1
        pieces[at] = memoryview(pieces[at])[moved:]


def _connect(address: Address, tls: Tls | None, timeout_s: float) -> socket.socket:
    context = tls.context() if tls else None
    opened = socket.create_connection(address, timeout_s) if address.port else socket.socket(socket.AF_UNIX)
    try:
        if address.port:
            opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            with suppress(AttributeError):  # Not every system has it.
                opened.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, _KEEPALIVE_S)
        else:
            opened.settimeout(timeout_s)
            opened.connect(address.host)
        if context:
            opened = context.wrap_socket(opened, server_hostname=address.host)
            opened.settimeout(timeout_s / _TICKS)
        else:
            # Python's own timeout would wake up, and take the GIL, for each packet.
            opened.settimeout(None)
            tick = struct.pack("ll", *divmod(int(timeout_s / _TICKS * 1e6), 1_000_000))
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, tick)
            opened.setsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, tick)
    except BaseException:
        opened.close()
        raise
    return opened
