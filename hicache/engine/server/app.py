"""The routes."""

import asyncio
import time
from contextlib import suppress
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.protocol import Body, CloseSession, Evict, Pin, Prefetch
from hicache.engine.server.guard import Guard
from hicache.engine.server.prefill import Prefill
from hicache.engine.server.router import Chat, Completion, add_discovery
from hicache.engine.server.service import Service
from hicache.engine.server.transport import GeneratedResponse, read_body

FLUSH_TIMEOUT_S = 5.0


def create_app(service: Service, *, api_key: str | None, host: str) -> FastAPI:
    app = FastAPI(openapi_url=None)
    app.add_middleware(Guard, api_key=api_key, host=host)
    _add_errors(app, service)
    _add_openai(app, service)
    _add_control(app, service)
    add_discovery(app, service)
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

    def respond(request: Request, body: Completion | Chat) -> Response:
        items = service.complete(body, request.client.host if request.client else "")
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
        return respond(request, await read_body(request, Completion))

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return respond(request, await read_body(request, Chat))


def _add_control(app: FastAPI, service: Service) -> None:
    loop, cache = service.loop, service.cache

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
        # After the engine's death, its last figures stay.
        with suppress(ApiError):
            service.metrics.stats = await loop.call(read_stats)
        text = service.metrics.render(healthy=not loop.failure, open_requests=service.open_requests)
        return Response(text, media_type=CONTENT_TYPE_LATEST)

    @app.get("/cache")
    async def stats() -> dict[str, Any]:
        return await loop.call(read_stats)

    @app.post("/cache/evict")
    async def evict(request: Request) -> dict[str, Any]:
        body = await read_body(request, Evict)
        deadline = time.monotonic() + FLUSH_TIMEOUT_S
        tiers = [tier for tier in ("device", "host") if tier in body.tiers]
        for tier in tiers:
            await flush(deadline)
            await loop.call(partial(cache.evict, [tier], timeout_s=0))
        return {"evicted": tiers, "flushed": await flush(deadline)}

    @app.post("/cache/clear")
    async def clear(request: Request) -> dict[str, Any]:
        await read_body(request, Body)
        await loop.call(cache.clear)
        service.sessions.clear()
        return {"cleared": True, "flushed": await flush(time.monotonic() + FLUSH_TIMEOUT_S)}

    @app.post("/cache/prefetch")
    async def prefetch(request: Request) -> dict[str, Any]:
        await service.hint(await read_body(request, Prefetch), cache.prefetch)
        return {"prefetching": True}

    @app.post("/cache/prefill")
    async def prefill(request: Request) -> Response:
        events = service.prefill(await read_body(request, Prefill))
        return GeneratedResponse(events, stream=True, count=service.metrics.count)

    @app.post("/cache/pin")
    async def pin(request: Request) -> dict[str, Any]:
        body = await read_body(request, Pin)
        await service.hint(body, partial(cache.pin, ttl_s=body.ttl_s))
        return {"pinned": True}

    @app.post("/cache/close_session")
    async def close_session(request: Request) -> dict[str, Any]:
        return {"closed": await service.close_session(await read_body(request, CloseSession))}
