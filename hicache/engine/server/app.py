"""The routes."""

import asyncio
import reprlib
import time
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic_core import to_json
from starlette.exceptions import HTTPException

from hicache.engine.server.apis.body import AnyBody, Command
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.protocol import CloseSession, Detokenize, Evict, Pin, Prefetch, Tokenize
from hicache.engine.server.guard import Guard
from hicache.engine.server.keys import Keys
from hicache.engine.server.live import add_live_page
from hicache.engine.server.prefill import Prefill
from hicache.engine.server.router import Chat, Completion, add_discovery
from hicache.engine.server.service import Service
from hicache.engine.server.transport import BodyClaims, GeneratedResponse, Sender, read_body

FLUSH_TIMEOUT_S = 5.0


def create_app(service: Service, *, keys: Keys, host: str) -> FastAPI:
    # FastAPI would export paths and errors, which hold clients' text, if any package set up OpenTelemetry.
    app = FastAPI(openapi_url=None, telemetry={"tracing": False, "metrics": False, "logs": False})
    app.add_middleware(BodyClaims, quota=service.admission.bodies)
    app.add_middleware(Guard, keys=keys, host=host)
    _add_errors(app, service)
    _add_openai(app, service)
    _add_tokenizer(app, service)
    _add_control(app, service)
    add_discovery(app, service)
    add_live_page(app, service)
    return app


def _add_errors(app: FastAPI, service: Service) -> None:
    @app.exception_handler(ApiError)
    @app.exception_handler(HTTPException)
    @app.exception_handler(Exception)
    async def refuse(request: Request, error: Exception) -> Response:
        if isinstance(error, HTTPException):
            error = ApiError(error.status_code, f"{request.method} {request.url.path[:128]}: {error.detail}")
        elif not isinstance(error, ApiError):
            error = ApiError(500, f"the server failed with {type(error).__name__}; see its log")
        if request.url.path.endswith("/completions"):
            service.metrics.count("failed" if error.status >= 500 else "refused")
        return error.response()


def _add_openai(app: FastAPI, service: Service) -> None:
    card = {"id": service.name, "object": "model", "created": int(time.time()), "owned_by": "hicache"}
    card["max_model_len"] = service.max_length

    async def respond(request: Request, kind: type[Completion | Chat]) -> Response:
        # Some clients add arguments such as `api-version`. But a salt that was passed over would share pages.
        _refuse_query(name for name in request.query_params if "salt" in name.lower())
        body, sender = await read_body(request, kind, service.workers)
        items = service.complete(body, sender)
        return GeneratedResponse(items, stream=body.stream, count=service.metrics.count)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [card]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.check_model(name)
        return card

    @app.post("/v1/completions")
    async def completions(request: Request) -> Response:
        return await respond(request, Completion)

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await respond(request, Chat)


def _add_tokenizer(app: FastAPI, service: Service) -> None:
    @app.post("/tokenize")
    async def tokenize(request: Request) -> Response:
        tokens = await service.tokenize(*await read_body(request, Tokenize, service.workers))
        answer = {"count": len(tokens), "max_model_len": service.max_length, "tokens": tokens}
        return Response(to_json(answer), media_type="application/json")

    @app.post("/detokenize")
    async def detokenize(request: Request) -> dict[str, Any]:
        return {"prompt": await service.detokenize(*await read_body(request, Detokenize, service.workers))}


def _add_control(app: FastAPI, service: Service) -> None:
    loop, cache = service.loop, service.cache

    async def read_command(request: Request, kind: type[AnyBody]) -> tuple[AnyBody, Sender]:
        _refuse_query(request.query_params)
        return await read_body(request, kind, service.workers)

    def read_stats() -> dict[str, Any]:
        cache.poll()
        prefill = service.remote.stats() if service.remote else None
        return {**cache.stats(), "engine": service.engine.stats(), "prefill": prefill}

    async def flush(deadline: float) -> bool:
        # Waiting here, not on the engine's thread, lets other requests go on meanwhile.
        while not (flushed := await loop.call(partial(cache.flush, 0))) and time.monotonic() < deadline:
            await asyncio.sleep(0.01)
        return flushed

    @app.get("/health")
    async def health() -> dict[str, Any]:
        loop.check()
        return {"status": "ok"}

    @app.get("/metrics")
    async def metrics() -> Response:
        # While the engine is dead or hung, its last figures stay.
        with suppress(ApiError):
            service.metrics.stats = await loop.call(read_stats)
        healthy = not (loop.failure or loop.hang)
        text = service.metrics.render(healthy=healthy, open_requests=service.open_requests)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/cache")
    async def stats() -> dict[str, Any]:
        return await loop.call(read_stats)

    @app.post("/cache/evict")
    async def evict(request: Request) -> dict[str, Any]:
        body, _ = await read_command(request, Evict)
        deadline = time.monotonic() + FLUSH_TIMEOUT_S
        tiers = [tier for tier in ("device", "host") if tier in body.tiers]
        for tier in tiers:
            await flush(deadline)
            await loop.call(partial(cache.evict, [tier], timeout_s=0))
        return {"evicted": tiers, "flushed": await flush(deadline)}

    @app.post("/cache/clear")
    async def clear(request: Request) -> dict[str, Any]:
        await read_command(request, Command)
        await loop.call(cache.clear)
        service.sessions.clear()
        return {"cleared": True, "flushed": await flush(time.monotonic() + FLUSH_TIMEOUT_S)}

    @app.post("/cache/prefetch")
    async def prefetch(request: Request) -> dict[str, Any]:
        body, sender = await read_command(request, Prefetch)
        await service.hint(body, sender, cache.prefetch)
        return {"prefetching": True}

    @app.post("/cache/prefill")
    async def prefill(request: Request) -> Response:
        events = service.prefill(*await read_command(request, Prefill))
        return GeneratedResponse(events, stream=True, count=service.metrics.count)

    @app.post("/cache/pin")
    async def pin(request: Request) -> dict[str, Any]:
        body, sender = await read_command(request, Pin)
        await service.hint(body, sender, partial(cache.pin, ttl_s=body.ttl_s))
        return {"pinned": True}

    @app.post("/cache/close_session")
    async def close_session(request: Request) -> dict[str, Any]:
        body, _ = await read_command(request, CloseSession)
        return {"closed": await service.close_session(body)}


def _refuse_query(names: Iterable[str]) -> None:
    for name in names:
        message = f"the URL has the argument {reprlib.repr(name)}, but only the body is read; leave it out"
        raise ApiError(400, message, name[:128], "unsupported_parameter")
