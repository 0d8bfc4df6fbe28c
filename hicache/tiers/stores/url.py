"""Opens a store by its URL. No message shows a URL's password."""

import math
import re
from collections.abc import Collection
from importlib.metadata import EntryPoint, entry_points
from urllib.parse import unquote

from hicache.errors import InputError
from hicache.tiers.stores.protocol import Store

_GROUP = "hicache.stores"
_BUILT_IN = {
    "disk": "disk.store:DiskStore",
    "mooncake": "mooncake:MooncakeStore",
    "redis": "redis.store:RedisStore",
    "redis+sentinel": "redis.store:RedisStore",
    "rediss": "redis.store:RedisStore",
    "rediss+sentinel": "redis.store:RedisStore",
    "unix": "redis.store:RedisStore",
}


def open_store(url: str) -> Store:
    """Raise `InputError` for what is wrong for good. A store that is merely down opens, and recovers."""
    known = {point.name: point for point in entry_points(group=_GROUP)}
    known |= {name: EntryPoint(name, f"{__package__}.{at}", _GROUP) for name, at in _BUILT_IN.items()}
    scheme, separator, rest = url.strip().partition("://")
    if not separator or scheme.lower() not in known:
        raise InputError(
            f"store {redact(url)!r} has no known scheme; start it with one of "
            f"{', '.join(f'{name}://' for name in sorted(known))}, as in disk://~/kv-cache?size=100GiB"
        )
    store: Store = known[scheme.lower()].load()(f"{scheme.lower()}://{rest}")
    return store


def redact(url: str) -> str:
    """The URL without its options and credentials, even if they are badly quoted."""
    scheme, rest = re.fullmatch(r"([\w+.-]+:/+|)(.*)", url.strip(), re.DOTALL).groups()  # type: ignore[union-attr]
    if "@" in rest and not scheme.startswith("disk:"):
        credentials, _, rest = rest.rpartition("@")
        # After a "?", the "@" may as well be inside a password that is given as an option.
        rest = "***" if "?" in credentials else f"***@{rest}"
    # What follows a colon and is no port may be a password whose host was left out.
    after_port = "[/,]" if "+sentinel" in scheme else "/"
    return scheme + re.sub(rf":(?!\d*({after_port}|$)|[\da-f:]*\]).*", ":***", re.split(r"[?&;]", rest)[0])


def read_options(url: str, known: Collection[str]) -> dict[str, str]:
    """The options after the "?"."""
    options = {}
    for number, option in enumerate(filter(None, url.partition("?")[2].split("&")), 1):
        name, _, value = option.partition("=")
        if name not in known or name in options or not value:
            # With a password in the URL, this may be a piece of it.
            shown = f"number {number}" if "@" in url or "password" in url else repr(name)
            raise InputError(
                f"store {redact(url)}: option {shown} is unknown, repeated or empty; "
                f"give each of these at most once, as name=value: {', '.join(known)}"
            )
        options[name] = unquote(value)
    return options


def parse_seconds(name: str, text: str) -> float:
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0.001 <= seconds <= 1e9:
        raise InputError(f"store option {name} is {text!r}; give a number of seconds from 0.001 to 1e9")
    return seconds
