"""Which node of a Redis Cluster serves each key, and which nodes are down.

A node that has failed is passed over, so its keys miss at once and the others are served. The map is renewed,
and failed nodes are probed, on a thread that lives for one round: no call waits for a dead node twice.
"""

import logging
import math
import threading
import time
from binascii import crc_hqx
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from hicache.errors import ClosedError
from hicache.tiers.stores.redis.link import Link, RefusalError
from hicache.tiers.stores.redis.server import Server
from hicache.tiers.stores.redis.settings import Address, Settings

_SLOTS = 16384
_REPAIR_PAUSE_S = 0.25
_UNKNOWN_HOST = "?"  # From a node that should announce a host name, and has none.

_log = logging.getLogger("hicache")


def key_slot(key: bytes) -> int:
    if b"{" in key:
        tag, closed, _ = key.partition(b"{")[2].partition(b"}")
        key = tag if tag and closed else key
    return crc_hqx(key, 0) % _SLOTS


class Cluster:
    def __init__(self, settings: Settings, seed: Server, shards: list[Any] | None) -> None:
        """`seed` is the server in the URL, and `shards` its answer to CLUSTER SLOTS, if it gave one."""
        self._settings = settings
        self._seed = seed
        self._nodes: dict[Address, Server] = {}
        self._hosts = WeakKeyDictionary({seed: [settings.addresses[0].host]})
        """Each node's address and announced name. The one that last worked comes first."""
        self._slots: list[Server | None] = [seed] * _SLOTS
        self.primaries = [seed]
        self._is_stale = False
        self._repairer: threading.Thread | None = None
        self._repaired_at = -math.inf
        self._closed = False
        if shards:
            self._adopt(shards, seed)

    def route(self, keys: Sequence[bytes]) -> dict[Server, list[int]]:
        """Each node's rows. Those of a node that is down are left out. Raises if all nodes are."""
        if self._is_down():
            self._repair()
            self.require_a_node()
        elif self._is_stale or any(node.failure for node in self.primaries):
            self._start_repair()
        slots, rows = self._slots, defaultdict(list)
        for row, key in enumerate(keys):
            rows[slots[key_slot(key)]].append(row)
        self._is_stale |= None in rows
        return {node: some for node, some in rows.items() if node and not node.failure}

    def require_a_node(self) -> None:
        if self._is_down():
            failures = [node.failure for node in self.primaries]
            failure = next((f for f in failures if isinstance(f, RefusalError)), failures[0])
            kind = TimeoutError if isinstance(failure, TimeoutError) else ConnectionError
            hint = " (without cluster-require-full-coverage no, one dead shard stops them all)"
            raise kind(f"no shard of the cluster answers: {failure}{hint * ('CLUSTERDOWN' in str(failure))}")

    def follow(self, redirect: RefusalError, sender: Server) -> Server | None:
        """The node that a MOVED or an ASK names, if it is up."""
        _, slot, target = str(redirect).split()
        host, _, port = target.rpartition(":")
        self._is_stale |= redirect.code == "MOVED" or host == _UNKNOWN_HOST
        if host == _UNKNOWN_HOST:
            nodes = [node for address, node in self._nodes.copy().items() if address.port == int(port)]
            if len(nodes) != 1:
                return None
            node = nodes[0]
        else:
            node = self._node([host.strip("[]") or self._hosts[sender][0]], int(port))
        if redirect.code == "MOVED":
            self._slots[int(slot)] = node
            if node not in self.primaries:
                self.primaries = [*self.primaries, node]
        return None if node.failure else node

    def failed(self, node: Server, error: OSError) -> None:
        if not node.failure and node in self.primaries:
            message = "store %s: shard %s is down, and its pages miss until it is back or replaced: %s"
            _log.warning(message, self._settings.name, node.name, error)
        node.failure = error

    def renew_map(self) -> None:
        """Ask the nodes in turn, since one that is cut off has an old map. Gives up at the first timeout."""
        nodes = sorted(
            [self._seed, *self._nodes.copy().values()], key=lambda n: (bool(n.failure), n.asked_at)
        )
        error: OSError = ConnectionError("the cluster serves no slot")
        for node in nodes:
            node.asked_at = time.monotonic()
            try:
                if shards := node.ask(b"CLUSTER", b"SLOTS"):
                    return self._adopt(shards, node)
            except RefusalError as refusal:
                error = refusal
            except OSError as failure:
                self.failed(node, failure)
                error = error if isinstance(error, RefusalError) else failure
                if isinstance(failure, TimeoutError):
                    break
        raise error

    def close(self) -> None:
        self._closed = True
        for node in self._nodes.copy().values():
            node.close()

    def _is_down(self) -> bool:
        return all(node.failure for node in self.primaries)

    def _start_repair(self) -> None:
        is_due = time.monotonic() - self._repaired_at > _REPAIR_PAUSE_S
        if is_due and not (self._repairer and self._repairer.is_alive()):
            self._repaired_at = time.monotonic()
            self._repairer = threading.Thread(target=self._repair, name="hicache-redis", daemon=True)
            with suppress(RuntimeError):  # No thread can be started now. A later call tries again.
                self._repairer.start()

    def _repair(self) -> None:
        self._is_stale = False
        with suppress(ClosedError):
            try:
                self.renew_map()
            except OSError as error:
                if isinstance(error, RefusalError) and error.code in ("NOPERM", "ERR"):
                    self._repair_without_map()
                    return
                self._is_stale = True
                if isinstance(error, TimeoutError) and self._is_down():
                    return  # A caller is waiting.
            self._probe_failed_primaries()

    def _repair_without_map(self) -> None:
        """For a user who may not read the map. Redirects will tell who has taken over a dead node's slots."""
        self._probe_failed_primaries()
        if alive := [node for node in self.primaries if not node.failure]:
            self._slots = [node if node in alive else alive[0] for node in self._slots]
            self.primaries = alive

    def _probe_failed_primaries(self) -> None:
        for node in sorted((node for node in self.primaries if node.failure), key=lambda n: n.asked_at):
            node.asked_at = time.monotonic()
            try:
                node.probe()
            except OSError as error:
                node.failure = error
                if isinstance(error, TimeoutError):
                    return
            else:
                node.failure = None
                _log.warning("store %s: shard %s is up again", self._settings.name, node.name)

    def _adopt(self, shards: list[Any], asked: Server) -> None:
        slots: list[Server | None] = [None] * _SLOTS
        primaries, members = [], set()
        for first, last, *entries in shards:
            nodes = [self._node(self._announced(entry, asked), entry[1]) for entry in entries]
            slots[first : last + 1] = nodes[:1] * (last + 1 - first)
            primaries.append(nodes[0])
            members.update(nodes)
        self._slots, self.primaries = slots, list(dict.fromkeys(primaries))
        for address, node in self._nodes.copy().items():
            if node.failure and node not in members:  # It has left, as a pod does with its address.
                self._nodes.pop(address, None)
                node.renew()

    def _announced(self, entry: list[Any], asked: Server) -> list[str]:
        """A node's preferred host, then its other: a certificate or a route may fit only one of the two."""
        details = entry[3] if len(entry) > 3 else []
        others = dict(zip(details[::2], details[1::2], strict=False))
        preferred = entry[0].decode() if entry[0] else self._hosts[asked][0]
        hosts = [preferred, *(others[kind].decode() for kind in (b"hostname", b"ip") if others.get(kind))]
        return [host for host in dict.fromkeys(hosts) if host != _UNKNOWN_HOST] or self._hosts[asked][:1]

    def _node(self, hosts: list[str], port: int) -> Server:
        address = Address(hosts[0], port)
        if not (node := self._nodes.get(address)):
            node = Server(str(address), partial(self._connect, hosts, port))
            self._hosts[node] = hosts
            node = self._nodes.setdefault(address, node)
            if self._closed:
                node.close()
        known = self._hosts[node]
        known += [host for host in hosts if host not in known]
        return node

    def _connect(self, hosts: list[str], port: int) -> Link:
        settings, errors = self._settings, []
        for host in hosts.copy():
            try:
                return Link(Address(host, port), settings.login, settings.tls, settings.timeout_s)
            except OSError as error:
                hosts.sort(key=host.__eq__)
                errors.append(error)
                if isinstance(error, TimeoutError):
                    break
        raise errors[-1]
