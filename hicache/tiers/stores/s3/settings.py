"""What an `s3://` URL says. Reading one needs neither the client nor the network."""

import re
from dataclasses import dataclass
from ipaddress import ip_address
from urllib.parse import unquote, urlsplit

from hicache.errors import InputError
from hicache.tiers.stores.url import parse_seconds, read_options, redact

_OPTIONS = ("endpoint", "region", "profile", "timeout_s", "connections")
_TIMEOUT_S = 2.0  # A read that is silent for half of this is sent again.
_CONNECTIONS = 256
_MOST_CONNECTIONS = 1024
_LONGEST_PREFIX_BYTES = 400  # An object's name may have 1,024 bytes, and an escaped key up to 600.


@dataclass(frozen=True)
class Settings:
    name: str
    """The URL as messages show it."""
    bucket: str
    prefix: str
    """Empty, or ending in a slash."""
    endpoint: str | None
    region: str | None
    profile: str | None
    timeout_s: float
    connections: int


def parse_url(url: str) -> Settings:
    name = redact(url)
    parts = re.fullmatch(r"s3://([A-Za-z0-9][\w.-]{1,253}[A-Za-z0-9])(?:/([^?#@]*))?(?:\?.*)?", url, re.ASCII)
    if not parts:
        raise InputError(
            f"store {name} is malformed; give s3://BUCKET/PREFIX, with a server other than AWS as "
            "?endpoint=https://HOST:PORT, and keys in AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    options = read_options(url, _OPTIONS)
    return Settings(
        name=name,
        bucket=parts[1],
        prefix=_parse_prefix(name, unquote(parts[2] or "").removesuffix("/")),
        endpoint=check_endpoint(options["endpoint"]) if "endpoint" in options else None,
        region=check_region(options["region"]) if "region" in options else None,
        profile=options.get("profile"),
        timeout_s=parse_seconds("timeout_s", options["timeout_s"]) if "timeout_s" in options else _TIMEOUT_S,
        connections=_parse_connections(options["connections"]) if "connections" in options else _CONNECTIONS,
    )


def check_endpoint(endpoint: str) -> str:
    if not _is_sound(endpoint):
        raise InputError(
            f"the S3 endpoint is {redact(endpoint)!r}; give https://HOST[:PORT] or http://HOST[:PORT], "
            "with no user or password"
        )
    return endpoint.rstrip("/")


def check_region(region: str) -> str:
    if not re.fullmatch(r"[\w-]{1,63}", region, re.ASCII):
        raise InputError(f"the S3 region is {region!r}; give a name such as us-east-1")
    return region


def _is_sound(endpoint: str) -> bool:
    if not re.fullmatch(
        r"https?://([\w-]+(\.[\w-]+)*\.?|\[[\da-fA-F:.]+\])(:\d+)?(/[\w./-]*)?", endpoint, re.ASCII
    ):
        return False
    try:
        parts = urlsplit(endpoint)
        if re.fullmatch(r"(.*\.)?\d+", host := parts.hostname or ""):
            ip_address(host)
        return parts.port != 0
    except ValueError:
        return False


def _parse_prefix(name: str, prefix: str) -> str:
    if not prefix:
        return ""
    has_odd_folder = not {"", ".", ".."}.isdisjoint(prefix.split("/"))
    if has_odd_folder or not prefix.isprintable() or len(prefix.encode()) > _LONGEST_PREFIX_BYTES:
        raise InputError(
            f"store {name!r} has a malformed prefix; give up to {_LONGEST_PREFIX_BYTES} bytes of printable "
            "text, in which no folder is empty, '.' or '..'"
        )
    return f"{prefix}/"


def _parse_connections(text: str) -> int:
    if not (re.fullmatch(r"[0-9]{1,4}", text) and 1 <= int(text) <= _MOST_CONNECTIONS):
        raise InputError(f"store option connections is {text!r}; give a number from 1 to {_MOST_CONNECTIONS}")
    return int(text)
