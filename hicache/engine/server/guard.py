"""Decides who may call, before a byte of the body is read."""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from hicache.engine.server.apis.errors import ApiError

_WAY_OUT = "start the server with --api-key to allow that"


class Guard:
    """With a key, only its holders. Without one, any program, but no web page. /health is always open."""

    def __init__(self, app: ASGIApp, *, api_key: str | None, host: str) -> None:
        self._app, self._api_key, self._names = app, api_key, {"localhost", host.lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = None if scope["path"] == "/health" else self._refusal(Headers(scope=scope))
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers) -> ApiError | None:
        if self._api_key is not None:
            scheme, _, key = headers.get("authorization", "").partition(" ")
            matches = hmac.compare_digest(key.strip().encode("latin-1"), self._api_key.encode())
            if scheme.lower() == "bearer" and matches:
                return None
            message = "the API key is missing or wrong; send the header Authorization: Bearer KEY"
            return ApiError(401, message, code="invalid_api_key")
        if "origin" in headers or headers.get("sec-fetch-site", "none") != "none":
            return ApiError(403, f"this request came from a web page (see its Origin); {_WAY_OUT}")
        if not self._is_own_host(headers.get("host", "localhost")):
            return ApiError(403, f"the Host header is neither localhost nor an IP address; {_WAY_OUT}")
        return None

    def _is_own_host(self, header: str) -> bool:
        """A page can point a name of its own at this machine, but it cannot take over an address."""
        try:
            name = urlsplit(f"//{header}").hostname or ""
            if name not in self._names:
                ipaddress.ip_address(name)
        except ValueError:
            return False
        return True
