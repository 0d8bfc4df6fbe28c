"""Carries one call's commands to the servers of their keys, and decides what each failure costs.

| What happens | Costs |
|---|---|
| A link that lay idle turns out to be closed, or to lead to a server that refuses | A retry on a new link |
| The server refuses writes, and answers reads | Those writes. `refusal` says why |
| The server refuses some keys, as a proxy does for a dead shard | Those keys, and a line in the log |
| A cluster's node fails | Its keys, until it is back or replaced |
| The only server fails, or every node | The call raises |

Every command may be sent twice. A timeout is never retried, and nothing here sleeps.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeAlias

from hicache.tiers.stores.redis.cluster import Cluster
from hicache.tiers.stores.redis.link import HangUpError, Link, RefusalError
from hicache.tiers.stores.redis.sentinel import Sentinels
from hicache.tiers.stores.redis.server import Loan, Server, deserves_a_new_link
from hicache.tiers.stores.redis.settings import Settings
from hicache.tiers.stores.redis.together import Conversation, Steps, in_threads, in_turn

Exchange: TypeAlias = Callable[[list[Link], list[int], bool], Steps]
"""Given links to one server, some rows of the call, and whether each command must follow an ASKING."""
_Routes: TypeAlias = dict[tuple[Server, bool], list[int]]
"""Rows, by their server and whether they must ask."""

WRITES_REFUSED = ("OOM", "READONLY", "MISCONF", "NOREPLICAS")
_NOT_SERVING = ("LOADING", "BUSY", "MASTERDOWN", "CLUSTERDOWN", "NOAUTH")
_ROUNDS = 6
_BYTES_WORTH_A_THREAD = 128 << 10
_QUIET_S = 60.0  # A refusal is logged again only if it had stopped for this long.

_log = logging.getLogger("hicache")


@dataclass
class _Call:
    exchange: Exchange
    value_bytes: int
    """The size of each value that it stores, or 0."""
    row_bytes: int
    """How much it sends or receives for each row, beside the command."""
    links: int
    """The most links to one server that it has use for."""
    replies: list[Any]
    again: _Routes = field(default_factory=lambda: defaultdict(list))


class Router:
    def __init__(self, settings: Settings) -> None:
        self.name = settings.name
        self._settings = settings
        address = settings.addresses[0]
        if settings.primary_name:
            sentinels = Sentinels(settings, settings.primary_name)
            self._seed = Server(settings.primary_name, sentinels.connect, sentinels.ask_another_first)
        else:
            connect = partial(Link, address, settings.login, settings.tls, settings.timeout_s)
            self._seed = Server(str(address), connect)
        self._cluster: Cluster | None = None
        self._is_surveyed = False
        self._refused_at: dict[str, float] = {}

    @property
    def refusal(self) -> str | None:
        """Why a server takes no writes, in its own words."""
        if not self._cluster:
            return self._seed.refusal
        for node in self._cluster.primaries:
            if reason := node.failure or node.refusal:
                return f"shard {node.name}: {reason}"
        return None

    def survey(self) -> None:
        """Learn whether the server is a cluster's node. Raises if it does not answer."""
        redirects = self._seed.probe()
        if not self._settings.primary_name:
            try:
                shards = self._seed.ask(b"CLUSTER", b"SLOTS")
            except OSError:
                # A lone server refuses, and a proxy may hang up or keep silent. Neither is asked again.
                shards = None
            if (shards or redirects) and not self._cluster:
                self._cluster = Cluster(self._settings, self._seed, shards)
        self._is_surveyed = True

    def primaries(self) -> list[Server]:
        """Every server that holds keys now, up or down."""
        if not self._is_surveyed:
            self.survey()
        if not self._cluster:
            return [self._seed]
        self._cluster.renew_map()
        return self._cluster.primaries

    def run(
        self,
        keys: Sequence[bytes],
        exchange: Exchange,
        *,
        value_bytes: int = 0,
        reply_bytes: int = 0,
        links: int = 1,
    ) -> list[Any]:
        """Each key's reply. That may be a `RefusalError`, or None if its server is down."""
        if not self._is_surveyed:
            self.survey()
        routes: _Routes = {(self._seed, False): list(range(len(keys)))}
        if self._cluster:
            routes = {(node, False): rows for node, rows in self._cluster.route(keys).items()}
        call = _Call(exchange, value_bytes, value_bytes + reply_bytes, links, [None] * len(keys))
        for _ in range(_ROUNDS):
            self._round(call, routes)
            routes, call.again = call.again, defaultdict(list)
            if not routes:
                break
        if self._cluster:
            self._cluster.require_a_node()
        elif routes:
            raise ConnectionError(f"Redis failed on {_ROUNDS} connections in a row")
        return call.replies

    def close(self) -> None:
        self._seed.close()
        if self._cluster:
            self._cluster.close()

    def _round(self, call: _Call, routes: _Routes) -> None:
        loans: dict[tuple[Server, bool], Loan] = {}
        try:
            for (server, asking), rows in routes.items():
                if not server.would_hang_up(call.value_bytes):
                    try:
                        loans[server, asking] = server.borrow(min(call.links, len(rows)))
                    except OSError as error:
                        self._server_failed(server, error)
            conversations = {
                route: Conversation(loan.links, call.exchange(loan.links, routes[route], route[1]))
                for route, loan in loans.items()
            }
            is_long = call.row_bytes * sum(map(len, routes.values())) >= _BYTES_WORTH_A_THREAD * len(routes)
            (in_threads if is_long else in_turn)(list(conversations.values()))
            for route, conversation in conversations.items():
                self._conclude(call, route, routes[route], loans.pop(route), conversation)
        finally:
            for loan in loans.values():
                loan.close()

    def _conclude(
        self, call: _Call, route: tuple[Server, bool], rows: list[int], loan: Loan, conversation: Conversation
    ) -> None:
        if conversation.error is not None:
            loan.close()
            if not isinstance(conversation.error, OSError):
                raise conversation.error
            self._link_failed(call, route, rows, loan, conversation.error)
            return
        was_refused = conversation.was_refused()
        route[0].give_back(loan)
        self._deliver(call, route[0], rows, conversation.replies or [], was_refused)
        if was_refused:
            self._sort_refusals(call, route, rows, loan)

    def _deliver(
        self, call: _Call, server: Server, rows: list[int], replies: list[Any], refused: bool
    ) -> None:
        if rows == list(range(len(call.replies))):
            call.replies = replies
        else:
            for row, reply in zip(rows, replies, strict=True):
                call.replies[row] = reply
        if call.value_bytes and not refused:
            server.took(call.value_bytes)

    def _sort_refusals(self, call: _Call, route: tuple[Server, bool], rows: list[int], loan: Loan) -> None:
        server, refused = route[0], []
        for row in rows:
            reply = call.replies[row]
            if not isinstance(reply, RefusalError) or reply.code == "WRONGTYPE":
                continue
            if reply.code in ("MOVED", "ASK"):
                self._cluster = self._cluster or Cluster(self._settings, self._seed, None)
                call.replies[row] = None
                if node := self._cluster.follow(reply, server):
                    call.again[node, reply.code == "ASK"].append(row)
            else:
                refused.append(row)
        if not refused:
            return
        refusal: RefusalError = call.replies[refused[0]]
        if server.renew_after_refusal() and loan.reused:
            call.again[route] += refused
        elif refusal.code in _NOT_SERVING and "slot not served" not in str(refusal):
            server.renew()
            self._server_failed(server, refusal)
        elif refusal.code in WRITES_REFUSED:
            server.refused(str(refusal))
        elif len(refused) < len(rows) or self._answers_reads(server):
            if call.value_bytes:
                server.refused(str(refusal))
            else:
                self._warn(server, refusal)

    def _link_failed(
        self, call: _Call, route: tuple[Server, bool], rows: list[int], loan: Loan, error: OSError
    ) -> None:
        server = route[0]
        server.renew()
        if deserves_a_new_link(loan, error):
            call.again[route] += rows
        elif not (call.value_bytes and isinstance(error, HangUpError)):
            self._server_failed(server, error)
        elif self._answers_reads(server):
            # That is how Redis and its proxies refuse a value that is too long. Shorter ones may pass.
            hint = "see proto-max-bulk-len and client-query-buffer-limit"
            server.refused(f"{error}, on a value of {call.value_bytes} bytes; {hint}", call.value_bytes)

    def _answers_reads(self, server: Server) -> bool:
        try:
            server.probe()
        except OSError as error:
            self._server_failed(server, error)
            return False
        return True

    def _server_failed(self, server: Server, error: OSError) -> None:
        if not self._cluster:
            raise error
        self._cluster.failed(server, error)

    def _warn(self, server: Server, refusal: RefusalError) -> None:
        now = time.monotonic()
        if now - self._refused_at.get(refusal.code, -math.inf) > _QUIET_S:
            message = "store %s: %s refuses some keys or commands, and those pages miss: %s"
            _log.warning(message, self.name, server.name, refusal)
        self._refused_at[refusal.code] = now
