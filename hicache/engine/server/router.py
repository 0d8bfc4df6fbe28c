"""What a worker of sglang-router needs. docs/deployment.md says what that router does to a request.

It writes each body anew, with SGLang's defaults added. From a chat it also drops every field that it does not
know, `cache_salt` too, and leaves no sign of that. `metadata` gets through, so those fields may travel in it.
"""

import functools
import logging
from typing import Any

from fastapi import FastAPI
from pydantic import model_validator

from hicache.engine.server.apis import protocol
from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.service import Service

# With these values they ask for nothing. With others they are refused, as any unknown field is.
_ADDED = {
    "continue_final_message": False,
    "no_stop_trim": False,
    "return_hidden_states": False,
    "separate_reasoning": True,
    "skip_special_tokens": True,
    "stream_reasoning": True,
}
_CARRIED = ("cache_salt", "session_id", "user")

log = logging.getLogger("hicache.serve")


class Completion(protocol.Completion):
    @model_validator(mode="before")
    @classmethod
    def _undo_routing(cls, data: dict[str, Any]) -> dict[str, Any]:
        return _as_meant(data)


class Chat(protocol.Chat):
    @model_validator(mode="before")
    @classmethod
    def _undo_routing(cls, data: dict[str, Any]) -> dict[str, Any]:
        fields = _as_meant(data)
        if _ADDED.keys() <= data.keys():
            if fields.get("model") == "unknown":  # The router's word for none.
                del fields["model"]
            if not fields.get("cache_salt"):
                _warn_of_dropped_salts()
        return fields


def add_discovery(app: FastAPI, service: Service) -> None:
    @app.get("/server_info")
    async def server_info() -> dict[str, Any]:
        # Given a `model_path` too, the router would fetch a tokenizer that it never uses.
        return {"served_model_name": service.name}


def _as_meant(data: dict[str, Any]) -> dict[str, Any]:
    fields = {name: value for name, value in data.items() if name not in _ADDED or value is not _ADDED[name]}
    if isinstance(metadata := data.get("metadata"), dict):
        for name in _CARRIED:
            if metadata.get(name) is not None:
                if fields.get(name) not in (None, metadata[name]):
                    raise ApiError(400, f"{name} differs from metadata.{name}; give one", name)
                fields[name] = metadata[name]
    return fields


@functools.cache
def _warn_of_dropped_salts() -> None:
    log.warning(
        "A chat came through sglang-router with no salt, and shares pages with all others that have none. "
        "That router drops a chat's cache_salt; to keep tenants apart, send it as metadata.cache_salt, "
        "and start the servers with --require-salt"
    )
