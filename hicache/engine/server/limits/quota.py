"""Shares out something that the server has only so much of, so that no client can take it all.

There are two levels, because a name is whatever a request says, while many honest clients may have the one
address of a proxy. At each level, a holder must leave a sixteenth of what the others have left. One client
alone thus gets nearly everything, and the next still finds room. Only the event loop uses this module.
"""

from collections import Counter
from collections.abc import Callable
from typing import NamedTuple, Self

from hicache.engine.server.apis.errors import ApiError

_KEPT_PART = 16


class Client(NamedTuple):
    address: str
    name: str | None = None
    """Its `user` or salt, which may be empty. None until its body has been read."""


class Quota:
    def __init__(self, size: int, refusal: Callable[[int, int], ApiError], *, free: int = 0) -> None:
        """`refusal` is given what a client would hold, and its share. A claim is charged above `free`."""
        self.size, self.free = size, free
        self.used = 0
        self.largest_share = _client_share(_address_share(size))
        self._refusal = refusal
        self._held: Counter[Client | str] = Counter()  # By client, and by address.

    def claim(self, client: Client) -> "Claim":
        return Claim(self, client)

    def charge(self, client: Client, amount: int) -> None:
        """Raises if that is more than the client's share. A negative amount gives back."""
        if amount > 0:
            of_client, of_address = self._held[client], self._held[client.address]
            left = _address_share(self.size - (self.used - of_address))
            share = max(0, _client_share(left - (of_address - of_client)))
            if of_client + amount > share:
                raise self._refusal(of_client + amount, share)
        self.used += amount
        for holder in (client, client.address):
            self._held[holder] += amount
            if not self._held[holder]:
                del self._held[holder]


class Claim:
    """What one request holds of a quota. Leaving the block gives it back."""

    def __init__(self, quota: Quota, client: Client) -> None:
        self._quota, self._client = quota, client
        self._charged = 0
        self.amount = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.add(-self.amount)

    def add(self, amount: int) -> None:
        """If it raises, the claim is as it was."""
        charged = max(0, self.amount + amount - self._quota.free)
        if charged != self._charged:
            self._quota.charge(self._client, charged - self._charged)
        self.amount, self._charged = self.amount + amount, charged

    def move(self, client: Client, amount: int) -> None:
        """Hold `amount` for this client instead."""
        self.add(-self.amount)
        self._client = client
        self.add(amount)


def _address_share(left: int) -> int:
    # Rounded to the nearest, so that a proxy can use all of a very small quota.
    return left - (left + _KEPT_PART // 2) // _KEPT_PART


def _client_share(left: int) -> int:
    return left * (_KEPT_PART - 1) // _KEPT_PART if left > 1 else left
