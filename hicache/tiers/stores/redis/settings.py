"""What a Redis URL says, checked before anything is sent. No message shows a password."""

import os
import re
import ssl
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import SplitResult, unquote, urlsplit

from hicache.errors import InputError
from hicache.tiers.stores.protocol import TIMEOUT_S
from hicache.tiers.stores.url import parse_seconds, read_options, redact

_OPTIONS = ("ttl_s", "timeout_s", "db", "username", "password")
_SENTINEL_OPTIONS = ("sentinel_username", "sentinel_password")
_TLS_FILES = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")
_TLS_OPTIONS = (*_TLS_FILES, "ssl_cert_reqs", "ssl_check_hostname", "ssl_password")
_VERIFY_MODES = {"none": ssl.CERT_NONE, "optional": ssl.CERT_OPTIONAL, "required": ssl.CERT_REQUIRED}
_FORMS = (
    "redis://[USER:PASSWORD@]HOST[:PORT][/DB], rediss://..., unix:///PATH or "
    "redis+sentinel://[USER:PASSWORD@]HOST[:PORT][,HOST[:PORT]...]/NAME[/DB]"
)


class Address(NamedTuple):
    host: str
    """Or the path of a Unix socket, whose port is 0."""
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True)
class Login:
    username: str = ""
    password: str = field(default="", repr=False)
    db: int = 0
    only_looks: bool = False
    """Whether its reads should not count as uses of their keys."""


class Tls:
    """Certificates are read again when their files change, so that renewing them needs no restart."""

    def __init__(self, options: dict[str, str]) -> None:
        self._options = options
        self._files = [options[name] for name in _TLS_FILES if name in options]
        self._loaded: tuple[list[int], ssl.SSLContext] | None = None
        for name in _TLS_FILES:
            if name in options and not os.access(options[name], os.R_OK):
                raise InputError(f"store option {name} is {options[name]!r}; give a file that you can read")
        if (mode := options.get("ssl_cert_reqs", "required")) not in _VERIFY_MODES:
            raise InputError(f"store option ssl_cert_reqs is {mode!r}; give required, optional or none")
        if "ssl_keyfile" in options and "ssl_certfile" not in options:
            raise InputError("store option ssl_keyfile comes without a certificate; give ssl_certfile too")
        self._verify_mode = _VERIFY_MODES[mode]

    def context(self) -> ssl.SSLContext:
        versions = [os.stat(file).st_mtime_ns for file in self._files]  # noqa: PTH116
        if not self._loaded or self._loaded[0] != versions:
            self._loaded = versions, self._load()
        return self._loaded[1]

    def _load(self) -> ssl.SSLContext:
        options, context = self._options, ssl.create_default_context()
        checks_name = options.get("ssl_check_hostname", "1").lower() not in ("0", "f", "false", "n", "no")
        context.check_hostname = checks_name and self._verify_mode != ssl.CERT_NONE
        context.verify_mode = self._verify_mode
        if "ssl_certfile" in options:
            # Given no password at all, OpenSSL would ask for one on the terminal.
            password = options.get("ssl_password", "")
            context.load_cert_chain(options["ssl_certfile"], options.get("ssl_keyfile"), password)
        if "ssl_ca_certs" in options:
            context.load_verify_locations(options["ssl_ca_certs"])
        return context


@dataclass(frozen=True)
class Settings:
    name: str
    """The URL as messages show it."""
    addresses: list[Address]
    """The one server, or the Sentinels."""
    primary_name: str | None
    """What the Sentinels call the primary. None without Sentinel."""
    login: Login
    sentinel_login: Login
    tls: Tls | None
    timeout_s: float
    ttl_s: float | None


def parse_url(url: str) -> Settings:
    scheme = url.partition(":")[0]
    has_tls, has_sentinels = scheme.startswith("rediss"), scheme.endswith("+sentinel")
    options = read_options(url, _OPTIONS + _TLS_OPTIONS * has_tls + _SENTINEL_OPTIONS * has_sentinels)
    try:
        parts = urlsplit(url)
        addresses, primary_name, db = _locate(parts, has_sentinels)
    except ValueError:
        addresses = []
    if not addresses or "#" in url:
        raise InputError(f"store {redact(url)} is malformed; write {_FORMS}, and percent-encode the password")
    if not re.fullmatch(r"[0-9]{1,9}", db := options.get("db", db or "0")):
        raise InputError(f"store option db is {db!r}; give the number of a database, such as 0")
    username = unquote(parts.username or "") or options.get("username", "")
    password = options.get("password") or unquote(parts.password or "")
    return Settings(
        name=redact(url),
        addresses=addresses,
        primary_name=primary_name,
        login=Login(username, password, int(db)),
        sentinel_login=Login(options.get("sentinel_username", ""), options.get("sentinel_password", "")),
        tls=Tls(options) if has_tls else None,
        timeout_s=parse_seconds("timeout_s", options.get("timeout_s", str(TIMEOUT_S))),
        ttl_s=parse_seconds("ttl_s", options["ttl_s"]) if "ttl_s" in options else None,
    )


def _locate(parts: SplitResult, has_sentinels: bool) -> tuple[list[Address], str | None, str]:
    """The addresses, the primary's name and the database. Raises `ValueError` if they are malformed."""
    hosts = parts.netloc.rpartition("@")[2]
    if parts.scheme == "unix":
        if parts.path and not parts.hostname:
            return [Address(unquote(parts.path), 0)], None, ""
    elif has_sentinels:
        if path := re.fullmatch(r"/([^/]+)(?:/(\d*))?/?", parts.path):
            return [_address(host, 26379) for host in hosts.split(",")], unquote(path[1]), path[2]
    elif path := re.fullmatch(r"/?(\d*)/?", parts.path):
        return [_address(hosts, 6379)], None, path[1]
    raise ValueError


def _address(text: str, default_port: int) -> Address:
    parts = urlsplit(f"//{text}")
    host = unquote(parts.hostname or "")
    if not host.encode("idna") or "," in host or parts.port == 0:
        raise ValueError
    return Address(host, parts.port or default_port)
