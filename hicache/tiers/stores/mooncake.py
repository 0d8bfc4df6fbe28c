"""Mooncake Store. Spans in registered pools move without a copy, and the rest through a registered buffer.

Mooncake's client cannot cancel a transfer, crashes if it is called after `close`, and holds the GIL while
it connects. So transfers go in short waves and stop at the first that fails, `close` waits for running
calls, and the master is probed first. A client that gave up on a transfer which is still running is closed
before the call returns: that is what keeps late bytes out of the caller's spans.

The master lists a dead owner's objects for about ten seconds more, and each transfer to it costs a timeout.
Meanwhile its objects miss without a transfer, and the other owners' are read as usual.
"""

import ctypes
import importlib
import logging
import math
import os
import re
import socket
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

import numpy as np
from numpy.typing import NDArray

from hicache.errors import ClosedError, InputError
from hicache.sizes import parse_bytes
from hicache.tiers.stores.protocol import TIMEOUT_S, Spans, Store, has_hung_up, object_bytes
from hicache.tiers.stores.url import read_options, redact

_WAVE_SPANS = 16  # One per connection, so that a frozen peer costs one timeout and not one per span.
_TOUCH_KEYS = 16  # Keys that are leased in one call are evicted in no order.
_GIVES_UP_S = 50.0  # After 60 s the client reports a transfer as failed, and lets it run on.
_OWNER_PAUSE_S = 4.0  # How long an owner that failed a transfer is left alone.
_NO_SPACE, _BAD_ARGUMENT, _EXISTS, _TRANSFER_FAILED = -200, -600, -705, -800
_MISSING = (-703, -704, -707)  # Still being written, not found, evicted during the read.
_MASTER_FAILED = (-900, -901)  # A call to it failed, or timed out.
_REFUSALS = {
    _NO_SPACE: "Mooncake has no space: no client lends memory, or all of it is leased",
    _TRANSFER_FAILED: "an owner of Mooncake's memory does not answer",
}
_ENVIRONMENT = {
    "MC_LOG_LEVEL": "ERROR",
    "MC_YLT_LOG_LEVEL": "error",
    "MC_HANDSHAKE_CONNECT_TIMEOUT": "1",
    "MC_RPC_CONNECT_TIMEOUT_MS": "1000",
    "MC_RPC_TIMEOUT_MS": "1000",
    "MC_STORE_CLIENT_SETUP_RETRIES": "2",
    "MC_TCP_ENABLE_CONNECTION_POOL": "1",
    "MC_TCP_LANES_PER_PEER": str(_WAVE_SPANS),
    "MC_TCP_PROGRESS_TIMEOUT_SEC": "1",
    "MC_TCP_STATUS_TIMEOUT_SEC": "1",
}

_log = logging.getLogger("hicache")


class MooncakeStore(Store):
    """`mooncake://MASTER:PORT?protocol=tcp&devices=&host=&metadata=P2PHANDSHAKE&segment_size=0`"""

    def __init__(self, url: str) -> None:
        self._options = read_options(url, ("protocol", "devices", "host", "metadata", "segment_size"))
        self._master = _parse_master(url)
        if (protocol := self._options.setdefault("protocol", "tcp")) not in ("tcp", "rdma"):
            raise InputError(f"store option protocol is {protocol!r}; give tcp or rdma")
        self._segment_bytes = parse_bytes("store option segment_size", self._options.get("segment_size", 0))
        for name, value in _ENVIRONMENT.items():
            os.environ.setdefault(name, value)
        try:
            self._library = importlib.import_module("mooncake.store")
        except ImportError as error:
            raise InputError(
                f"store {redact(url)} needs Mooncake ({error}); run pip install 'hicache[mooncake]', "
                "and apt-get install libibverbs1 libnuma1 libcurl4"
            ) from None
        self._pid = os.getpid()
        self._changed = threading.Condition()
        self._client: Any = None
        self._calls = 0
        self._retiring = self._closed = False
        self._watch: socket.socket | None = None
        """An idle connection that shows the master's death at once. The client would retry for 4 s."""
        self._pools: dict[int, int] = {}
        self._registered: dict[int, bool] = {}
        """For each pool that the client was offered, whether it took it."""
        self._buffers: list[NDArray[np.uint8]] = []
        self._name = redact(url)
        self._failed_owners: dict[str, float] = {}
        """When each last failed a read."""
        self._write_failed_at = -math.inf
        self._refusal: str | None = None
        try:
            self.contains(["hicache:probe"])
        except OSError as error:
            _log.warning("store %s does not answer yet: %s", redact(url), error)

    def register(self, address: int, size_bytes: int) -> None:
        with self._changed:
            self._pools.setdefault(address, size_bytes)
        if self._client:
            with suppress(OSError), self._connected():  # Now, since pinning a large pool takes seconds.
                pass

    def unregister(self, address: int) -> None:
        with self._changed:
            self._pools.pop(address, None)
            if self._registered.pop(address, False) and os.getpid() == self._pid:
                self._client.unregister_buffer(address)

    def contains(self, keys: Sequence[str]) -> list[bool]:
        with self._connected() as client:
            return [_checked(code) == 1 for code in client.batch_is_exist(list(keys))]

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        sizes: dict[str, int | None] = {}
        with self._connected() as client:
            for names, wave in self._waves(keys, spans):
                if rows := self._reachable(client, names):
                    names = [names[row] for row in rows]
                    codes = self._transfer(client, names, wave[rows], reading=True)
                    for key, code in zip(names, codes, strict=True):
                        sizes[key] = self._size(client, key, code, object_bytes(spans))
        return [sizes.get(key) for key in keys]

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        written: list[bool] = []
        with self._connected() as client:
            for names, wave in self._waves(keys, spans):
                # The master chooses the owner, so any write may go to the one that failed.
                if not all(written) or time.monotonic() - self._write_failed_at < _OWNER_PAUSE_S:
                    break
                codes = self._transfer(client, names, wave, reading=False)
                written += [code in (0, _EXISTS) for code in codes]
                self._note_refusal(codes)
        return written + [False] * (len(keys) - len(written))

    def touch(self, keys: Sequence[str]) -> list[bool]:
        # Asking for a key leases it, and eviction goes by the end of the lease.
        batches = (keys[i : i + _TOUCH_KEYS] for i in range(0, len(keys), _TOUCH_KEYS))
        return [stored for batch in batches for stored in self.contains(batch)]

    def delete(self, keys: Sequence[str]) -> None:
        with self._connected() as client:
            for code in client.batch_remove(list(keys), force=True):
                _checked(0 if code in _MISSING else code)

    def clear(self, prefix: str) -> None:
        with self._connected() as client:
            _checked(client.remove_by_regex("^" + re.sub(r"[^\w:-]", r"\\\g<0>", prefix), force=True))

    def close(self) -> None:
        if os.getpid() == self._pid:
            with self._changed:
                self._closed = True
                self._retire(timeout_s=5 * TIMEOUT_S)

    def _size(self, client: Any, key: str, code: int, expected_bytes: int) -> int | None:
        """What a read's result says of its object."""
        if code in (_BAD_ARGUMENT, _TRANSFER_FAILED):  # Either may mean another size.
            size = client.get_size(key)
            code = code if size == expected_bytes else size
        if code == _TRANSFER_FAILED:
            for owner in _owners(client, [key]).values():
                if owner not in self._failed_owners:
                    _log.warning(
                        "store %s: the owner %s does not answer, and its pages miss", self._name, owner
                    )
                self._failed_owners[owner] = time.monotonic()
            return None
        return None if code in _MISSING else _checked(code)

    def _reachable(self, client: Any, keys: list[str]) -> list[int]:
        """The rows whose owners have not just failed."""
        now, failed = time.monotonic(), set()
        for owner, failed_at in self._failed_owners.copy().items():
            if now - failed_at < _OWNER_PAUSE_S:
                failed.add(owner)
            elif now - failed_at > _GIVES_UP_S:  # Its next failure is news again.
                self._failed_owners.pop(owner, None)
        owners = _owners(client, keys) if failed else {}
        return [row for row, key in enumerate(keys) if owners.get(key) not in failed]

    def _note_refusal(self, codes: list[int]) -> None:
        refused = [code for code in codes if code not in (0, _EXISTS)]
        for code in refused:
            if code in _MASTER_FAILED:
                _checked(code)
        if _TRANSFER_FAILED in refused:
            self._write_failed_at = time.monotonic()
        self._refusal = _REFUSALS.get(min(refused), f"Mooncake's error {min(refused)}") if refused else None

    def _direct_spans(self, spans: Spans) -> int:
        """How many leading spans of every object lie in registered pools."""
        first = spans[:, : _WAVE_SPANS - 1]
        inside = np.zeros(first.shape[:2], bool)
        for address, size in list(self._pools.items()):
            if self._registered.get(address):
                inside |= (first[:, :, 0] >= address) & (first.sum(axis=2) <= address + size)
        return int(inside.all(axis=0).cumprod().sum())

    def _waves(self, keys: Sequence[str], spans: Spans) -> Iterator[tuple[list[str], Spans]]:
        step = _WAVE_SPANS // min(self._direct_spans(spans) + 1, spans.shape[1])
        return ((list(keys[i : i + step]), spans[i : i + step]) for i in range(0, len(keys), step))

    def _transfer(self, client: Any, keys: list[str], spans: Spans, reading: bool) -> list[int]:
        direct = self._direct_spans(spans)
        staged = spans[:, direct:].reshape(-1, 2)
        with self._buffer(client, int(staged[:, 1].sum())) as buffer:
            places = buffer + staged[:, 1].cumsum() - staged[:, 1]
            copies = list(zip(places.tolist(), *staged.T.tolist(), strict=True))
            if copies:
                rest = np.stack(
                    [places[:: spans.shape[1] - direct], spans[:, direct:, 1].sum(axis=1)], axis=1
                )
                spans = np.concatenate([spans[:, :direct], rest[:, None]], axis=1)
            for place, address, size in () if reading else copies:
                ctypes.memmove(place, address, size)
            move = client.batch_get_into_multi_buffers if reading else client.batch_put_from_multi_buffers
            started = time.monotonic()
            codes: list[int] = move(keys, spans[:, :, 0].tolist(), spans[:, :, 1].tolist())
            if min(codes) < 0 and time.monotonic() - started > _GIVES_UP_S:
                self._stop_transfers()
            for place, address, size in copies if reading else ():
                ctypes.memmove(address, place, size)
        return codes

    @contextmanager
    def _buffer(self, client: Any, size_bytes: int) -> Iterator[int]:
        with self._changed:
            buffer = self._buffers.pop() if self._buffers else None
        if buffer is None or len(buffer) < size_bytes:
            if buffer is not None:
                client.unregister_buffer(buffer.ctypes.data)
            buffer = np.zeros(max(size_bytes, 4096), np.uint8)
            _checked(client.register_buffer(buffer.ctypes.data, len(buffer)))
        try:
            yield buffer.ctypes.data
        finally:
            if client is self._client:
                self._buffers.append(buffer)

    def _stop_transfers(self) -> None:
        with self._changed:
            self._calls -= 1
            self._retire(timeout_s=None)
            self._calls += 1
        raise TimeoutError("a Mooncake transfer hung, and the client was closed")

    def _retire(self, timeout_s: float | None) -> None:
        """Close the client once no call uses it. If that takes too long, the last call to end does so."""
        self._retiring = True
        self._changed.wait_for(lambda: not self._calls or not self._retiring, timeout_s)
        if self._retiring and not self._calls:
            if self._client:
                self._client.close()
            self._client, self._registered, self._buffers, self._retiring = None, {}, [], False
            self._unwatch()
            self._changed.notify_all()

    @contextmanager
    def _connected(self) -> Iterator[Any]:
        if os.getpid() != self._pid:
            raise OSError("Mooncake's client does not survive a fork; open the store in the child")
        with self._changed:
            if self._closed:
                raise ClosedError("this store is closed; open a new one")
            if self._retiring:
                raise TimeoutError("a Mooncake transfer hangs")
            self._connect()
            self._calls += 1
        try:
            yield self._client
        except OSError:
            with self._changed:
                self._unwatch()
            raise
        finally:
            with self._changed:
                self._calls -= 1
                if self._retiring:
                    self._retire(timeout_s=0)

    def _connect(self) -> None:
        if not self._watch or has_hung_up(self._watch):
            self._unwatch()
            # The kernel accepts for a frozen master too, but only a live one hangs up in return.
            with socket.create_connection(self._master, TIMEOUT_S) as probe:
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
            self._watch = socket.create_connection(self._master, TIMEOUT_S)
        if not self._client:
            client, options, (host, port) = (
                self._library.MooncakeDistributedStore(),
                self._options,
                self._master,
            )
            code = client.setup(
                options.get("host", self._watch.getsockname()[0]),
                options.get("metadata", "P2PHANDSHAKE"),
                self._segment_bytes,
                0,
                options["protocol"],
                options.get("devices", ""),
                f"[{host}]:{port}" if ":" in host else f"{host}:{port}",
            )
            _checked(code)
            self._client = client
        for address in self._pools.keys() - self._registered.keys():
            self._registered[address] = self._client.register_buffer(address, self._pools[address]) == 0
            if not self._registered[address]:
                _log.warning("Mooncake cannot register a pool, so its pages are copied; see ulimit -l")

    def _unwatch(self) -> None:
        if self._watch:
            self._watch.close()
        self._watch = None


def _owners(client: Any, keys: list[str]) -> dict[str, str]:
    """Whose memory each object is read from."""
    return {
        key: replicas[0].get_memory_descriptor().buffer_descriptor.transport_endpoint
        for key, replicas in client.batch_get_replica_desc(keys).items()
        if replicas and replicas[0].is_memory_replica()
    }


def _checked(code: int) -> int:
    if code == _MASTER_FAILED[1]:
        raise TimeoutError("Mooncake's master does not answer")
    if code < 0:
        raise OSError(f"Mooncake returned error {code}")
    return code


def _parse_master(url: str) -> tuple[str, int]:
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.hostname and parts.path in ("", "/") and "@" not in parts.netloc:
            parts.hostname.encode("idna")
            return parts.hostname, parts.port or 50051
    raise InputError(f"store {redact(url)} is malformed; write mooncake://MASTER[:PORT]")
