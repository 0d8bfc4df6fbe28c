"""Errors, in OpenAI's shape or in Anthropic's."""

from typing import Any

from starlette.responses import JSONResponse

ANTHROPIC_PATH = "/v1/messages"
_KINDS = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_KINDS = _KINDS | {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}


class ApiError(Exception):
    """Ends one request. Its message goes to the client, and never to a log."""

    def __init__(self, status: int, message: str, param: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = _KINDS.get(self.status, "server_error" if self.status >= 500 else "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_KINDS.get(
            self.status, "api_error" if self.status >= 500 else "invalid_request_error"
        )
        # At these words, an agent shortens its conversation.
        lead = "prompt is too long: " if self.code == "context_length_exceeded" else ""
        return {"type": "error", "error": {"type": kind, "message": lead + str(self)}}

    def response(self, path: str = "") -> JSONResponse:
        """In the shape of the API that `path` belongs to."""
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}.get(self.status)
        body = self.anthropic_body() if path.startswith(ANTHROPIC_PATH) else self.body()
        return JSONResponse(body, self.status, headers)
