"""What a master holds, from its HTTP port. Its client cannot list, and leases each key that it asks for."""

from collections.abc import Iterator
from typing import Any

import httpx

from hicache.tiers.stores.inventory import Stock
from hicache.tiers.stores.keys import PAGE_KEY

_KEYS_AT_ONCE = 48  # They travel in the request's first line, which should stay below 8 KiB.
_TIMEOUT_S = 30.0  # The master gathers all of its keys before it answers.


def list_keys(host: str, port: int, with_sizes: bool) -> Iterator[Stock]:
    address = httpx.URL(scheme="http", host=host, port=port)
    try:
        # The master is reached as its client reaches it, and so never through a proxy.
        with httpx.Client(base_url=address, timeout=_TIMEOUT_S, trust_env=False) as master:
            lines = master.get("/get_all_keys").raise_for_status().text.splitlines()
            keys = list(filter(PAGE_KEY.fullmatch, lines))
            for at in range(0, len(keys), _KEYS_AT_ONCE):
                some = keys[at : at + _KEYS_AT_ONCE]
                yield Stock(some, _sizes(master, some) if with_sizes else ())
    except (httpx.HTTPError, ValueError) as error:
        raise OSError(f"{address} lists no keys ({type(error).__name__}); check metrics_port") from None


def _sizes(master: httpx.Client, keys: list[str]) -> list[float | None]:
    """Of one replica in memory. An object that has none has no size here."""
    reply = master.get(f"/batch_query_keys?keys={','.join(keys)}").raise_for_status()
    found: dict[str, Any] = reply.json().get("data", {})
    return [(found.get(key, {}).get("values") or [{}])[0].get("size_") for key in keys]
