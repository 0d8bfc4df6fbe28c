"""Drives any server of the OpenAI API with a workload. See `Target`."""

import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any

import httpx

from hicache import HiCacheError, InputError
from hicache.bench.workloads.chats import Turn, Workload
from hicache.bench.workloads.rounds import Reply
from hicache.engine.decoding.text import Codec

_CONNECT_TIMEOUT_S = 10
_READ_TIMEOUT_S = 600


class Server:
    """A connection to a server, which has said what it serves."""

    def __init__(self, url: str, model: str | None) -> None:
        key = os.environ.get("HICACHE_API_KEY")
        try:
            parsed = httpx.URL(url if "://" in url else f"http://{url}")
            self.name = str(parsed.copy_with(userinfo=b"", query=None))
            self.client = httpx.Client(
                base_url=parsed.copy_with(path=parsed.path.rstrip("/").removesuffix("/v1") + "/v1"),
                headers={"Authorization": f"Bearer {key}"} if key else {},
                timeout=httpx.Timeout(_READ_TIMEOUT_S, connect=_CONNECT_TIMEOUT_S),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            )
            response = self.client.get("models", timeout=_CONNECT_TIMEOUT_S)
            self.check(response)
            served = [str(entry["id"]) for entry in response.json()["data"]]
            self.model = model if model in served else served[0]
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise InputError(f"--url cannot be reached ({error}); give http://HOST:PORT") from None
        except (ValueError, LookupError, TypeError):
            raise InputError(f"{self.name} lists no model at /v1/models; give an OpenAI API") from None

    def check(self, response: httpx.Response) -> None:
        if not response.is_success:
            hint = "; put its key in HICACHE_API_KEY" if response.status_code == 401 else ""
            text = response.read()[:400].decode(errors="replace")
            raise HiCacheError(f"{self.name} answered {response.status_code}: {text!r}{hint}")


class ServerTarget:
    def __init__(self, server: Server, codec: Codec, concurrency: int) -> None:
        self._server, self._codec, self._concurrency = server, codec, concurrency
        # Short requests warm the server up, and show what it takes. The salt is first, as it may be required.
        self._extensions: dict[str, Any] = {}
        salt = {"cache_salt": secrets.token_hex(8)}
        self.takes_ids = self._takes([0], salt) or self._takes([0], {})
        for extension in (salt, {"ignore_eos": True}, {"return_token_ids": True}):
            if self._takes([0] if self.takes_ids else "a", self._extensions | extension):
                self._extensions |= extension
        if not self.takes_ids:
            self._complete({"prompt": "a", "max_tokens": 1, **self._extensions})

    def send(self, turns: Sequence[Turn], workload: Workload) -> Iterator[Reply]:
        body = {"max_tokens": workload.output_len, **self._extensions}
        if not workload.ignore_eos:
            body.pop("ignore_eos", None)

        def ask(turn: Turn) -> Reply:
            ids = turn.prompt.tolist()
            prompt = ids if self.takes_ids else self._codec.decode(ids, special=True)
            tokens, ttft_s, details = self._complete({**body, "prompt": prompt, "user": str(turn.client)})
            by_tier = details.get("cached_by_tier") or {}
            return Reply(turn, tokens, ttft_s, details.get("cached_tokens"), by_tier)

        pool = ThreadPoolExecutor(self._concurrency)
        try:
            for future in as_completed([pool.submit(ask, turn) for turn in turns]):
                yield future.result()
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _takes(self, prompt: list[int] | str, fields: dict[str, Any]) -> bool:
        try:
            self._complete({"prompt": prompt, "max_tokens": 1, **fields})
        except HiCacheError:
            return False
        return True

    def _complete(self, body: dict[str, Any]) -> tuple[list[int], float, dict[str, Any]]:
        """The reply, the time to its first token, and the details of its usage."""
        server = self._server
        body |= {"model": server.model, "temperature": 0, "stream": True}
        body |= {"stream_options": {"include_usage": True}}
        tokens: list[int] = []
        usage: dict[str, Any] = {}
        text, ttft_s, finished, sent = "", 0.0, False, time.perf_counter()
        try:
            with server.client.stream("POST", "completions", json=body) as response:
                server.check(response)
                for event in _events(response):
                    if event.get("error"):
                        raise HiCacheError(f"{server.name} failed a request: {event['error']!r}")
                    usage = event.get("usage") or usage
                    for choice in event.get("choices") or ():
                        ttft_s = ttft_s or time.perf_counter() - sent
                        text += choice.get("text") or ""
                        tokens += choice.get("token_ids") or ()
                        finished = finished or bool(choice.get("finish_reason"))
        except (httpx.HTTPError, ValueError, AttributeError) as error:
            raise HiCacheError(f"a request to {server.name} failed: {error!r}") from None
        if not finished:
            raise HiCacheError(f"{server.name} ended a stream before its reply had finished")
        tokens = tokens or self._codec.encode(text, rendered=True)[: body["max_tokens"]]
        return tokens, ttft_s, usage.get("prompt_tokens_details") or {}


def _events(response: httpx.Response) -> Iterator[Any]:
    # Not `iter_lines`, which also breaks at characters that JSON leaves unescaped, such as U+2028.
    rest = b""
    for piece in response.iter_bytes():
        *lines, rest = (rest + piece).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                yield json.loads(line[5:])
