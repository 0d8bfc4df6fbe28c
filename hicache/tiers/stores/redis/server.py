"""One address's pool of links, and what is known of the server there.

What one link shows goes for the whole pool. An address can move to another server, or a path can forget its
connections, and then every link that was opened before is as useless as the one that found out.

Nothing here takes a lock, so a forked child never inherits one that is held.
"""

import hashlib
import math
import os
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple, TypeVar

from hicache.errors import ClosedError
from hicache.tiers.stores.redis.link import Link, RefusalError, encode

T = TypeVar("T")

_RENEWAL_PAUSE_S = 2.0
# Keys that spread over the shards behind a proxy.
_PROBES = [
    encode(b"EXISTS", b"hicache:probe:" + hashlib.sha256(b"%d" % i).hexdigest()[:16].encode())
    for i in range(16)
]


class Loan(NamedTuple):
    """Links that are in use."""

    links: list[Link]
    pool: list[Link]
    reused: bool

    def close(self) -> None:
        for link in self.links:
            link.close()


class Server:
    def __init__(self, name: str, connect: Callable[[], Link], on_renewal: Callable[[], None] | None = None):
        self.name = name
        self.failure: OSError | None = None
        """Why a cluster's node is passed over."""
        self.asked_at = -math.inf
        """When a cluster's node was last asked for the map, or probed."""
        self.refusal: str | None = None
        """Why it takes no writes."""
        self._too_long_bytes = 0
        self._refused_at = -math.inf
        self._connect = connect
        self._on_renewal = on_renewal
        self._pool: list[Link] = []
        self._pid = os.getpid()
        self._renewed_at = -math.inf
        self._closed = False

    def borrow(self, most: int = 1) -> Loan:
        """One link, or the `most` that the caller has use for if the server is known to be near."""
        if self._closed:
            raise ClosedError("this store is closed; open a new one")
        if self._pid != os.getpid():  # A forked child must not speak on its parent's sockets.
            self._drop_links()
            self._pid = os.getpid()
        pool = self._pool
        links: list[Link] = []
        count = 1
        with suppress(IndexError):
            links.append(pool.pop())
            count = most if links[0].is_near else 1
            while len(links) < count:
                links.append(pool.pop())
        loan = Loan(links, pool, reused=bool(links))
        try:
            while len(links) < count:
                links.append(self._connect())
        except OSError:
            loan.close()
            self.renew()
            raise
        return loan

    def give_back(self, loan: Loan) -> None:
        loan.pool.extend(reversed(loan.links))
        if loan.pool is not self._pool or self._closed:
            _close_all(loan.pool)

    def renew(self) -> None:
        """Use no link again that is open now, idle or lent."""
        self._drop_links()
        if self._on_renewal:
            self._on_renewal()

    def renew_after_refusal(self) -> bool:
        """The address may lead to a server that does not refuse. If it does not, look only now and then."""
        if time.monotonic() - self._renewed_at < _RENEWAL_PAUSE_S:
            return False
        self._renewed_at = time.monotonic()
        self.renew()
        return True

    def refused(self, reason: str, too_long_bytes: int = 0) -> None:
        """With `too_long_bytes`, it hung up on a value of that size."""
        self.refusal, self._too_long_bytes, self._refused_at = reason, too_long_bytes, time.monotonic()

    def took(self, value_bytes: int) -> None:
        """A short value does not show that long ones pass again."""
        if value_bytes >= self._too_long_bytes:
            self.refusal, self._too_long_bytes = None, 0

    def would_hang_up(self, value_bytes: int) -> bool:
        """Each hang-up costs the whole pool, so such a value is tried only now and then."""
        too_long = 0 < self._too_long_bytes <= value_bytes
        return too_long and time.monotonic() - self._refused_at < _RENEWAL_PAUSE_S

    def ask(self, *command: bytes) -> Any:
        """One command's reply. A refusal is raised."""
        reply = self._use(lambda link: link.ask(*command))
        if isinstance(reply, RefusalError):
            raise reply
        return reply

    def ask_all(self, commands: Sequence[bytes]) -> list[Any]:
        """The replies to encoded commands, refusals among them."""

        def exchange(link: Link) -> list[Any]:
            link.send([b"".join(commands)])
            return [link.receive() for _ in commands]

        return self._use(exchange) if commands else []

    def probe(self) -> bool:
        """Raise unless it answers reads, of some keys at least. Return whether it redirected any."""

        def exchange(link: Link) -> bool:
            link.send([b"".join(_PROBES)])
            refusals = [
                reply for reply in link.receive_flags(len(_PROBES)) if isinstance(reply, RefusalError)
            ]
            redirects = any(refusal.code in ("MOVED", "ASK") for refusal in refusals)
            if len(refusals) == len(_PROBES) and not redirects:
                raise refusals[0]
            return redirects

        return self._use(exchange)

    def close(self) -> None:
        self._closed = True
        self._drop_links()

    def _use(self, exchange: Callable[[Link], T]) -> T:
        while True:
            loan = self.borrow()
            try:
                result = exchange(loan.links[0])
            except BaseException as error:
                loan.close()
                if isinstance(error, OSError):
                    self.renew()
                    if deserves_a_new_link(loan, error):
                        continue
                raise
            self.give_back(loan)
            return result

    def _drop_links(self) -> None:
        old, self._pool = self._pool, []
        _close_all(old)


def deserves_a_new_link(loan: Loan, error: OSError) -> bool:
    """An old link may have been closed while it was idle. A timeout has used up the call's time, though."""
    return loan.reused and not isinstance(error, TimeoutError)


def _close_all(pool: list[Link]) -> None:
    with suppress(IndexError):
        while True:
            pool.pop().close()
