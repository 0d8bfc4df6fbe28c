"""Redis and Valkey, alone or as a cluster: one string per object, in pipelines of single-key commands.

A call never waits out more than one deadline, so nothing here sleeps or retries a timeout. After a failure,
the next call asks another node for the cluster's map.
"""

import logging
import os
import re
import ssl
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, TypeAlias
from urllib.parse import urlsplit

import redis
from redis.crc import REDIS_CLUSTER_HASH_SLOTS, key_slot

from hicache.errors import ClosedError, InputError
from hicache.tiers.stores.envelope import CheckingStore, Envelopes
from hicache.tiers.stores.protocol import TIMEOUT_S, Spans, views
from hicache.tiers.stores.redis.link import Command, Link, RefusalError
from hicache.tiers.stores.url import parse_seconds, read_options, redact

Node: TypeAlias = tuple[str, int] | None
"""A host and port, or None for the server in the URL."""
_Exchange: TypeAlias = Callable[[Link, Sequence[Command], list[int], bool], list[Any]]
"""Sends some rows of the commands, each after ASKING if told, and returns their replies."""

# Replies that wait for us count toward the server's maxmemory, and evict keys.
_SLICE_BYTES = 1 << 20
_LARGEST_AHEAD_BYTES = 2 << 20
_REDIRECTS = 4
_OPTIONS = ("ttl_s", "timeout_s", "db", "username", "password")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname", "ssl_password")
_FORMS = "redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://... or unix:///PATH"

_log = logging.getLogger("hicache")


class RedisStore(CheckingStore):
    """`redis://USER:PASSWORD@HOST:PORT/DB?ttl_s=3600&timeout_s=1`, `rediss://...` or `unix:///PATH`"""

    def __init__(self, url: str) -> None:
        options = read_options(url, _OPTIONS + (_TLS_OPTIONS if url.startswith("rediss:") else ()))
        self._timeout_s = parse_seconds("timeout_s", options.get("timeout_s", str(TIMEOUT_S)))
        ttl_s = parse_seconds("ttl_s", options["ttl_s"]) if "ttl_s" in options else None
        self._ttl_ms = [b"%d" % (ttl_s * 1000)] if ttl_s else []
        self._settings = _settings(url, options, self._timeout_s)
        self._lock = threading.Lock()
        self._idle: defaultdict[tuple[int, Node], list[Link]] = defaultdict(list)
        """By process too: a forked child must not speak on its parent's sockets."""
        self._nodes: list[Node] = [None]
        """Whom to ask for the map. One that fails goes to the back."""
        self._slots: list[Node] = []
        self._mapped = False
        self._closed = False
        try:
            self.contains(["hicache:probe"])
        except (OSError, ValueError, redis.RedisError, RefusalError) as error:
            self.close()
            if _is_for_good(error):
                raise InputError(
                    f"store {redact(url)} cannot be used: {error}; check its address, user, password, "
                    "database and certificates"
                ) from None
            self._closed = False
            _log.warning("store %s does not answer yet: %s", redact(url), error)

    def contains(self, keys: Sequence[str]) -> list[bool]:
        return [reply == 1 for reply in self._run([(b"EXISTS", key.encode()) for key in keys])]

    def read(self, keys: Sequence[str], spans: Spans) -> list[int | None]:
        exchange = partial(_get, Envelopes(keys, spans, _SLICE_BYTES))
        replies = self._run([(b"GET", key.encode()) for key in keys], exchange, tolerated="WRONGTYPE")
        return [0 if isinstance(reply, RefusalError) else reply for reply in replies]

    def write(self, keys: Sequence[str], spans: Spans) -> list[bool]:
        exchange = partial(_set, Envelopes(keys, spans, _SLICE_BYTES))
        expiry = [b"PX", *self._ttl_ms] if self._ttl_ms else []
        replies = self._run([(b"SET", key.encode(), *expiry) for key in keys], exchange, tolerated="OOM")
        return [reply == b"OK" for reply in replies]

    def touch(self, keys: Sequence[str]) -> list[bool]:
        verb = b"PEXPIRE" if self._ttl_ms else b"TOUCH"  # Both count as a use.
        return [reply == 1 for reply in self._run([(verb, key.encode(), *self._ttl_ms) for key in keys])]

    def delete(self, keys: Sequence[str]) -> None:
        self._run([(b"DEL", key.encode()) for key in keys])

    def clear(self, prefix: str) -> None:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix).encode() + b"*"
        self._map()
        for node in set(self._slots) or {None}:
            cursor = None
            while cursor != b"0":
                cursor, keys = self._ask(node, b"SCAN", cursor or b"0", b"MATCH", pattern, b"COUNT", b"1000")
                self._run([(b"DEL", key) for key in keys])

    def takes_any_spans(self) -> bool:
        return True

    def close(self) -> None:
        with self._lock:
            self._closed = True
            while self._idle:
                for link in self._idle.popitem()[1]:
                    link.close()

    def _run(
        self, commands: Sequence[Command], exchange: _Exchange | None = None, tolerated: str = ""
    ) -> list[Any]:
        """Send each command to the node of its key, and follow redirects."""
        if not self._mapped:
            self._map()
        slots = self._slots
        routes: defaultdict[tuple[Node, bool], list[int]] = defaultdict(list)
        for i, command in enumerate(commands):
            routes[slots[key_slot(command[1])] if slots else None, False].append(i)  # type: ignore[arg-type]
        replies: list[Any] = [None] * len(commands)
        for _ in range(_REDIRECTS):
            redirected: defaultdict[tuple[Node, bool], list[int]] = defaultdict(list)
            for (node, asking), numbers in routes.items():
                with self._link(node) as link:
                    answers = (exchange or _plain)(link, commands, numbers, asking)
                for i, reply in zip(numbers, answers, strict=True):
                    replies[i] = reply
                    if isinstance(reply, RefusalError) and reply.code != tolerated:
                        self._mapped = self._mapped and reply.code == "ASK"
                        if reply.code not in ("MOVED", "ASK"):
                            raise reply
                        host, _, port = str(reply).split()[2].rpartition(":")
                        redirected[(host or self._host(node), int(port)), reply.code == "ASK"].append(i)
            if not (routes := redirected):
                return replies
        raise ConnectionError(f"the cluster redirected a key {_REDIRECTS} times")

    def _map(self) -> None:
        """Learn which node serves each slot. A server that is no cluster, or will not say, has no slots."""
        slots: list[Node] = []
        nodes: list[Node] = []
        for asked in self._nodes.copy():
            try:
                shards = self._ask(asked, b"CLUSTER", b"SLOTS")
            except RefusalError as refusal:
                if refusal.code not in ("ERR", "NOPERM"):
                    raise
                shards = []
            except (ConnectionError, redis.ConnectionError):
                if asked is None and len(self._nodes) == 1:
                    raise
                continue
            for first, last, *members in shards:
                shard = [(host.decode() if host else self._host(asked), port) for host, port, *_ in members]
                slots = slots or [None] * REDIS_CLUSTER_HASH_SLOTS
                slots[first : last + 1] = shard[:1] * (last + 1 - first)
                nodes += shard
            with self._lock:
                self._slots, self._nodes, self._mapped = (
                    slots,
                    list(dict.fromkeys([asked, *nodes, None])),
                    True,
                )
            return
        raise ConnectionError("no node of the cluster answers")

    def _host(self, node: Node) -> str:
        return node[0] if node else str(self._settings.get("host"))

    def _ask(self, node: Node, *command: bytes) -> Any:
        with self._link(node) as link:
            link.send([command])
            reply = link.receive()
        if isinstance(reply, RefusalError):
            raise reply
        return reply

    @contextmanager
    def _link(self, node: Node) -> Iterator[Link]:
        with self._lock:
            if self._closed:
                raise ClosedError("this store is closed; open a new one")
            idle = self._idle[os.getpid(), node]
            while (link := idle.pop() if idle else None) and link.is_stale():
                link.close()
        try:
            link = link or self._connect(node)
            yield link
        except BaseException:
            if link:
                link.close()
            with self._lock:
                self._mapped = False
                self._nodes.sort(key=lambda other: other == node)
            raise
        with self._lock:
            if self._closed:
                link.close()
            else:
                idle.append(link)

    def _connect(self, node: Node) -> Link:
        settings: dict[str, Any] = self._settings | ({"host": node[0], "port": node[1]} if node else {})
        try:
            return Link(settings.pop("connection_class", redis.Connection)(**settings), self._timeout_s)
        except redis.RedisError as error:
            if password := settings.get("password"):  # A server that knows no AUTH echoes its arguments.
                error.args = (re.sub(f"{re.escape(password)}|with args.*", "***", str(error)),)
            raise


def _plain(link: Link, commands: Sequence[Command], rows: list[int], asking: bool) -> list[Any]:
    link.send([commands[row] for row in rows], asking)
    return [link.receive(asking=asking) for _ in rows]


def _set(
    envelopes: Envelopes, link: Link, commands: Sequence[Command], rows: list[int], asking: bool
) -> list[Any]:
    """Each slice is summed while the server takes the one before."""
    for some in envelopes.slices(rows):
        values = zip((commands[row] for row in some), envelopes.sealed(some), strict=True)
        link.send([(verb, key, views(value), *rest) for (verb, key, *rest), value in values], asking)
    return [link.receive(asking=asking) for _ in rows]


def _get(
    envelopes: Envelopes, link: Link, commands: Sequence[Command], rows: list[int], asking: bool
) -> list[Any]:
    """The server is one slice ahead, unless objects are large."""
    slices, ahead = envelopes.slices(rows), int(envelopes.object_bytes <= _LARGEST_AHEAD_BYTES)
    replies: list[Any] = []
    for i, some in enumerate(slices):
        if wanted := slices[i + ahead if i else 0 : i + ahead + 1]:
            link.send([commands[row] for row in chain(*wanted)], asking)
        answers = [link.receive(views(room), asking) for room in envelopes.room(some)]
        sizes = envelopes.check(some, [answer if isinstance(answer, int) else None for answer in answers])
        replies += [answer if size is None else size for answer, size in zip(answers, sizes, strict=True)]
    return replies


def _settings(url: str, options: dict[str, str], timeout_s: float) -> dict[str, Any]:
    """Arguments for redis-py. It would pass over a bad path or a lost host, and show a password in errors."""
    try:
        valid: object
        parts = urlsplit(url)
        settings: dict[str, Any] = redis.connection.parse_url(url)
        if parts.scheme == "unix":
            valid = parts.path and not parts.hostname
        else:
            valid = (parts.hostname or "").encode("idna") and parts.port != 0
            valid = valid and re.fullmatch(r"/?\d*/?", parts.path)
    except ValueError:
        valid = False
    if not valid or "#" in url:
        raise InputError(f"store {redact(url)} is malformed; write {_FORMS}, and percent-encode the password")
    for name in _TLS_FILES:
        if name in options and not os.access(options[name], os.R_OK):
            raise InputError(f"store option {name} is {options[name]!r}; give a file that you can read")
    # redis-py would take a "+" in an option for a space.
    settings |= {name: options[name] for name in (*_TLS_FILES, "password", "ssl_password") if name in options}
    return {name: value for name, value in settings.items() if name not in ("ttl_s", "timeout_s")} | {
        "socket_timeout": timeout_s,
        "socket_connect_timeout": timeout_s,
        "protocol": 2,
        "driver_info": None,
    }


def _is_for_good(error: Exception) -> bool:
    """Whether waiting cannot help."""
    if isinstance(error, RefusalError):
        return error.code in ("NOAUTH", "NOPERM", "DENIED", "ERR") and "max number" not in str(error)
    if isinstance(error, redis.AuthenticationError):
        return True
    if isinstance(error, OSError | redis.ConnectionError):
        cause = error.__cause__ or error
        return isinstance(cause, ssl.SSLError) and not isinstance(cause, ssl.SSLEOFError)
    return True
