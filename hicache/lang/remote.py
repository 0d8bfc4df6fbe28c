"""A backend at a URL: hicache-serve, or any server with the OpenAI API."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

import httpx

from hicache import HiCacheError, InputError
from hicache.lang.backend import Backend, refusal, refuse_unknown

_CONNECTIONS = 256
_CONNECT_S = 10.0
_PAUSES_S = (1, 2, 4, 8)
"""Before each new try of a call that got a 429."""


class Remote(Backend):
    """`timeout_s` is the longest silence. With `run_ahead`, one call can serve several `gen`s."""

    def __init__(
        self,
        url: str,
        /,
        *,
        api_key: str | None = None,
        timeout_s: float = 600.0,
        run_ahead: bool = False,
        **fields: Any,
    ) -> None:
        try:
            base = httpx.URL(url)
        except (httpx.InvalidURL, TypeError):
            base = httpx.URL()
        if base.scheme not in ("http", "https") or not base.host or base.userinfo or base.query:
            raise InputError("url must be like http://HOST:PORT/v1, with no password or query")
        if api_key and not (api_key.isascii() and api_key.isprintable() and api_key.strip() == api_key):
            raise InputError("api_key must be printable ASCII, with no space at either end")
        self._run_ahead, self._takes_hints = run_ahead, True
        self._http = httpx.AsyncClient(
            base_url=base.join("/v1") if base.path == "/" else base,
            headers={
                "Content-Type": "application/json",
                **({"Authorization": f"Bearer {api_key}"} if api_key else {}),
            },
            timeout=httpx.Timeout(timeout_s, connect=min(timeout_s, _CONNECT_S)),
            limits=httpx.Limits(max_connections=_CONNECTIONS),
            verify=ssl.create_default_context(),
        )
        # httpx scans all calls that wait for a connection whenever one ends, so they wait here.
        self._turns = asyncio.Semaphore(_CONNECTIONS)
        super().__init__(fields)

    async def _events(self, body: bytes, *, chat: bool) -> AsyncGenerator[dict[str, Any], None]:
        path = "chat/completions" if chat else "completions"
        try:
            for pause_s in (*_PAUSES_S, None):
                async with self._turns, self._http.stream("POST", path, content=body) as response:
                    if response.is_success:
                        refuse_unknown(response.headers.get_list("x-hicache-ignored", split_commas=True))
                        async for line in response.aiter_lines():
                            if line.startswith("data:") and (data := line[5:].strip()) != "[DONE]":
                                yield _event(data)
                        return
                    if response.status_code != 429 or pause_s is None:
                        await response.aread()
                        raise refusal(response.status_code, _message(response.text))
                await asyncio.sleep(pause_s)
        except httpx.HTTPError as error:
            reason = str(error) or type(error).__name__
            raise HiCacheError(f"the call to {self._http.base_url} failed: {reason}") from None

    async def _hint(self, route: str, body: dict[str, Any]) -> None:
        if self._takes_hints:
            with suppress(httpx.HTTPError, TypeError, ValueError):
                url = self._http.base_url.join(f"../cache/{route}")
                response = await self._http.post(url, content=json.dumps(body))
                # Another server has no such route, and a tenant's key does not open it.
                self._takes_hints &= response.status_code not in (401, 403, 404, 405)

    async def _release(self) -> None:
        await self._http.aclose()


def _event(data: str) -> dict[str, Any]:
    with suppress(ValueError):
        if isinstance(event := json.loads(data), dict) and not event.get("error"):
            return event
    raise HiCacheError(_message(data))


def _message(text: str) -> str:
    with suppress(ValueError, LookupError, TypeError):
        return str(json.loads(text)["error"]["message"])
    return f"the server answered {text[:200]!r}"
