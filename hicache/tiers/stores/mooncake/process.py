"""Mooncake's client, in a child process that runs program.py. Safe from several threads.

The client takes its timeouts only from the environment, and reads those for TCP anew for every chunk that
it moves. So does an engine's own transfer engine. One process cannot give the two different values, not even
by restoring the environment afterwards, and so ours has a process to itself.

That also makes a transfer safe to abandon, which Mooncake cannot cancel: it touches only a channel's buffer,
and a channel with a request unanswered is never used again.
"""

import mmap
import os
import pickle
import socket
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from hicache.tiers.stores.protocol import TIMEOUT_S

_GIVES_UP_S = 10.0  # For a client that has missed its own timeouts.
_SLOWEST_BYTES_PER_S = 16 << 20
_START_S = 60.0
_LENT_BYTES_PER_S = 256 << 20  # Memory that is lent is first touched, and for RDMA page-locked.
_DEFAULTS = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_YLT_LOG_LEVEL": "error",
    "MC_HANDSHAKE_CONNECT_TIMEOUT": "1",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    "MC_RPC_TIMEOUT_MS": "1000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": "8",
    "MC_TCP_SLICE_SIZE": str(256 << 10),
    # What waits beyond this short queue fails together, so a frozen owner costs no timeout for each object.
    "MC_TCP_MAX_QUEUED_TRANSFERS_PER_PEER": "8",
    "MC_TCP_ADMISSION_TIMEOUT_MS": "750",
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "1",
    "MC_TCP_STATUS_TIMEOUT_SEC": "1",
}


class Channel:
    """One request at a time, and the buffer that its objects lie in. For one thread at a time."""

    def __init__(self, control: socket.socket, size_bytes: int) -> None:
        self._link, far_end = socket.socketpair()
        with far_end, os.fdopen(os.memfd_create("hicache-mooncake"), "r+b", 0) as file:
            file.truncate(size_bytes)
            self.buffer = np.frombuffer(mmap.mmap(file.fileno(), 0), np.uint8)
            socket.send_fds(control, [b"channel"], [far_end.fileno(), file.fileno()])
        self._replies = self._link.makefile("rb")
        self.is_waiting = False

    def send(self, name: str, *arguments: object, moves_bytes: int = 0) -> None:
        self.is_waiting = True
        self._link.settimeout(_GIVES_UP_S + moves_bytes / _SLOWEST_BYTES_PER_S)
        self._link.sendall(pickle.dumps((name, arguments)), socket.MSG_NOSIGNAL)

    def receive(self) -> Any:
        try:
            reply = pickle.load(self._replies)
        except EOFError:
            raise ConnectionError("the process of Mooncake's client has ended") from None
        except TimeoutError:
            raise HungError(
                f"Mooncake's client has not answered in {self._link.gettimeout():.0f} s"
            ) from None
        self.is_waiting = False
        return reply

    def ask(self, name: str, *arguments: object) -> Any:
        self.send(name, *arguments)
        return self.receive()

    def close(self) -> None:
        with suppress(OSError):  # Closing alone would go unseen while a forked child has the socket too.
            self._link.shutdown(socket.SHUT_RDWR)
        self._replies.close()
        self._link.close()


class HungError(TimeoutError):
    """The client has outlived its own timeouts."""


class ClientProcess:
    def __init__(self) -> None:
        """Raise `ImportError` if the process cannot load Mooncake."""
        self.is_set_up = False
        self._lock = threading.Lock()
        self._idle: list[Channel] = []
        self._closed = False
        self._control, far_end = socket.socketpair(type=socket.SOCK_SEQPACKET)
        program = Path(__file__).with_name("program.py")
        # A CUDA build would otherwise take memory on a GPU, although it moves only host memory here.
        ours = {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": os.pathsep.join(map(os.fspath, sys.path))}
        with far_end:
            self._process = subprocess.Popen(
                [sys.executable, "-P", program, str(far_end.fileno()), str(os.getpid())],
                env=_DEFAULTS | dict(os.environ) | ours,
                stdin=subprocess.DEVNULL,
                pass_fds=[far_end.fileno()],
                process_group=0,  # Ctrl-C is for the parent, which may still have pages to write.
            )
        with ExitStack() as failing:
            failing.callback(self.kill)
            if reason := self._reply(_START_S):
                raise ImportError(reason)
            failing.pop_all()

    def set_up(self, settings: tuple[object, ...], lent_bytes: int) -> None:
        """Connect the client. There is one try, after which the process is either ready or gone."""
        with ExitStack() as failing:
            failing.callback(self.kill)
            self._control.send(pickle.dumps(settings))
            if code := self._reply(_GIVES_UP_S + lent_bytes / _LENT_BYTES_PER_S):
                raise OSError(f"Mooncake's client could not be set up: error {code}")
            self.is_set_up = True
            failing.pop_all()

    def is_running(self) -> bool:
        return not self._closed and self._process.poll() is None

    @contextmanager
    def channel(self, size_bytes: int = 0) -> Iterator[Channel]:
        """A channel whose buffer has at least this size."""
        with self._lock:
            # The smallest that fits, or else the largest, which makes way for a larger one.
            self._idle.sort(key=lambda idle: len(idle.buffer))
            fitting = (at for at, idle in enumerate(self._idle) if len(idle.buffer) >= size_bytes)
            channel = self._idle.pop(next(fitting, -1)) if self._idle else None
        try:
            if not channel or len(channel.buffer) < size_bytes:
                if channel:
                    channel.close()
                    channel = None
                channel = self._new_channel(size_bytes)
            yield channel
        except HungError:
            self.kill()
            raise
        finally:
            with self._lock:
                if channel and (channel.is_waiting or self._closed):
                    channel.close()
                elif channel:
                    self._idle.append(channel)

    def close(self) -> None:
        """Let running requests end and the client sign off, for a few seconds at most."""
        self._hang_up()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(5 * TIMEOUT_S)
        self.kill()

    def kill(self) -> None:
        self._hang_up()
        self._process.kill()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(TIMEOUT_S)

    def _new_channel(self, size_bytes: int) -> Channel:
        # Sizes are rounded up to a power of two, so that growing calls replace few channels.
        channel = Channel(self._control, max(mmap.PAGESIZE, 1 << (size_bytes - 1).bit_length()))
        with ExitStack() as failing:
            failing.callback(channel.close)
            if code := channel.ask("register"):
                raise OSError(
                    f"Mooncake cannot register a buffer of {len(channel.buffer)} bytes (error {code}); "
                    "raise ulimit -l"
                )
            failing.pop_all()
        return channel

    def _hang_up(self) -> None:
        with self._lock:
            self._closed = True
            with suppress(OSError):  # It is closed already.
                self._control.shutdown(socket.SHUT_RDWR)
            self._control.close()
            while self._idle:
                self._idle.pop().close()

    def _reply(self, timeout_s: float) -> Any:
        self._control.settimeout(timeout_s)
        if not (reply := self._control.recv(1 << 16)):
            raise ConnectionError("the process of Mooncake's client has ended at its start")
        return pickle.loads(reply)
