"""The process that holds Mooncake's client: `program.py CONTROL_FD PARENT_PID`. process.py starts it.

It imports nothing of hicache, so that it starts without torch. The control socket brings the client's
settings, and then channels: each a socket and a shared buffer, served by a thread of its own. A request is
the name of a method of `Channel` and its arguments. The process ends with its parent, however that ends.
"""

import ctypes
import importlib
import mmap
import os
import pickle
import select
import socket
import struct
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

_PARENT_CHECK_S = 1.0
_CLOSING_S = 3.0
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}  # Most C libraries have no function for this system call.
_TIME_SLICE_NS = 20_000_000


class Channel:
    """Objects lie in the buffer one after the other, each `stride_bytes` from the last."""

    def __init__(self, client: Any, buffer_fd: int) -> None:
        self._client = client
        self._buffer = mmap.mmap(buffer_fd, 0)
        os.close(buffer_fd)
        self._address = ctypes.addressof(ctypes.c_char.from_buffer(self._buffer))

    def register(self) -> Any:
        return self._client.register_buffer(self._address, len(self._buffer))

    def exist(self, keys: list[str]) -> Any:
        return self._client.batch_is_exist(keys)

    def get(self, keys: list[str], sizes: list[int], stride_bytes: int) -> Any:
        return self._client.batch_get_into(keys, self._places(keys, stride_bytes), sizes)

    def put(self, keys: list[str], sizes: list[int], stride_bytes: int) -> Any:
        return self._client.batch_put_from(keys, self._places(keys, stride_bytes), sizes)

    def owners(self, keys: list[str]) -> dict[str, str]:
        """Whose memory each object is read from."""
        return {
            key: replicas[0].get_memory_descriptor().buffer_descriptor.transport_endpoint
            for key, replicas in self._client.batch_get_replica_desc(keys).items()
            if replicas and replicas[0].is_memory_replica()
        }

    def size(self, key: str) -> Any:
        return self._client.get_size(key)

    def remove(self, keys: list[str]) -> Any:
        return self._client.batch_remove(keys, force=True)

    def remove_matching(self, pattern: str) -> Any:
        return self._client.remove_by_regex(pattern, force=True)

    def serve(self, link: socket.socket) -> None:
        _give_way()
        try:
            with suppress(EOFError, OSError), link, link.makefile("rb") as requests:
                while True:
                    name, arguments = pickle.load(requests)
                    link.sendall(pickle.dumps(getattr(self, name)(*arguments)))
        finally:
            self._client.unregister_buffer(self._address)

    def _places(self, keys: list[str], stride_bytes: int) -> list[int]:
        return [self._address + row * stride_bytes for row in range(len(keys))]


def _give_way() -> None:
    """Mooncake spins while it waits for a transfer, and delays the very threads that do the transfer.

    From Linux 6.12, a thread that asks for long time slices is preempted by any that wakes. It keeps its
    share of the CPU, whereas one of low priority starves on a busy machine.
    """
    if (call := _SCHED_SETATTR.get(os.uname().machine)) and os.sched_getscheduler(0) == os.SCHED_OTHER:
        attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, _TIME_SLICE_NS, 0, 0)
        ctypes.CDLL(None).syscall(call, 0, attributes, 0)


def _receive(control: socket.socket, parent: int) -> tuple[bytes, list[int]]:
    """No bytes once the parent has hung up or died. A fork of it may still hold the socket open."""
    poller = select.poll()
    poller.register(control, select.POLLIN)
    while os.getppid() == parent:
        if poller.poll(1000 * _PARENT_CHECK_S):
            with suppress(ConnectionError):
                return socket.recv_fds(control, 1 << 16, 2)[:2]
            break
    return b"", []


def _main(control: socket.socket, parent: int) -> None:
    try:
        library = importlib.import_module("mooncake.store")
    except ImportError as error:
        control.send(pickle.dumps(str(error)))
        return
    control.send(pickle.dumps(None))
    client = library.MooncakeDistributedStore()
    if not (settings := _receive(control, parent)[0]):
        return
    control.send(pickle.dumps(code := client.setup(*pickle.loads(settings))))
    threads: list[threading.Thread] = []
    while not code and (fds := _receive(control, parent)[1]):
        thread = threading.Thread(target=Channel(client, fds[1]).serve, args=[socket.socket(fileno=fds[0])])
        thread.start()
        threads = [*filter(threading.Thread.is_alive, threads), thread]
    deadline = time.monotonic() + _CLOSING_S
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))
    # Closing tells the master that lent memory is gone. Any call that is still running would crash on it.
    if not code and not any(map(threading.Thread.is_alive, threads)):
        client.close()


if __name__ == "__main__":
    try:
        _main(socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2]))
    except ConnectionError:  # The parent has gone.
        pass
    except Exception:
        traceback.print_exc()
    os._exit(0)  # A transfer that hangs would keep the process.
