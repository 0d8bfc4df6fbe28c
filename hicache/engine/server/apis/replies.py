"""OpenAI's shapes for a reply, whole or as the events of a stream."""

import secrets
import time
from typing import Any

from hicache.engine import Logprob
from hicache.engine.decoding.text import Codec
from hicache.engine.server.apis.choices import Piece, Token
from hicache.engine.server.apis.encoding import rows
from hicache.engine.server.chat.tools import Call

# JSON has no minus infinity. This is what OpenAI sends for it.
_LEAST_LOGPROB = -9999.0


class CompletionReply:
    _ID, _WHOLE, _EVENT = "cmpl", "text_completion", "text_completion"

    def __init__(self, model: str, codec: Codec, *, logprobs: bool, token_ids: bool) -> None:
        self._codec, self._logprobs, self._token_ids = codec, logprobs, token_ids
        self._head = {
            "id": f"{self._ID}-{secrets.token_hex(12)}",
            "created": int(time.time()),
            "model": model,
        }
        self._begun: set[int] = set()

    def whole(self, pieces: list[Piece], usage: dict[str, Any]) -> dict[str, Any]:
        choices = [self._choice(i, piece, streamed=False) for i, piece in enumerate(pieces)]
        return {**self._head, "object": self._WHOLE, "choices": choices, "usage": usage}

    def event(self, index: int, piece: Piece) -> dict[str, Any]:
        return {**self._head, "object": self._EVENT, "choices": [self._choice(index, piece, streamed=True)]}

    def usage_event(self, usage: dict[str, Any]) -> dict[str, Any]:
        return {**self._head, "object": self._EVENT, "choices": [], "usage": usage}

    def _choice(self, index: int, piece: Piece, *, streamed: bool) -> dict[str, Any]:
        choice = {
            "index": index,
            **self._content(index, piece, streamed=streamed),
            "logprobs": self._scores(piece.tokens) if self._logprobs else None,
            "finish_reason": piece.finish_reason,
        }
        if piece.score is not None:
            choice["score"] = max(piece.score, _LEAST_LOGPROB)
        if self._token_ids:
            choice["token_ids"] = rows(piece.tokens, lambda token: token.id)
        return choice

    def _content(self, index: int, piece: Piece, *, streamed: bool) -> dict[str, Any]:
        return {"text": piece.text}

    def _scores(self, tokens: list[Token]) -> dict[str, Any]:
        return {
            "tokens": rows(tokens, lambda token: self._name(token.id)),
            "token_logprobs": rows(tokens, lambda t: t.logprob and max(t.logprob.logprob, _LEAST_LOGPROB)),
            "top_logprobs": rows(tokens, lambda token: token.logprob and self._top(token.logprob)),
            "text_offset": rows(tokens, lambda token: token.offset),
        }

    def _top(self, score: Logprob) -> dict[str, float]:
        top = {**score.top, score.token: score.logprob}
        return {self._name(token): max(logprob, _LEAST_LOGPROB) for token, logprob in top.items()}

    def _name(self, token: int) -> str:
        piece = self._codec.piece(token)
        try:
            return piece.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)


class ChatReply(CompletionReply):
    _ID, _WHOLE, _EVENT = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def _content(self, index: int, piece: Piece, *, streamed: bool) -> dict[str, Any]:
        role = {} if index in self._begun else {"role": "assistant"}
        self._begun.add(index)
        message: dict[str, Any] = {**role, "content": piece.text}
        if piece.calls:
            calls = [_call(call) | ({"index": call.index} if streamed else {}) for call in piece.calls]
            message |= {"content": piece.text or None, "tool_calls": calls}
        return {"delta" if streamed else "message": message}

    def _scores(self, tokens: list[Token]) -> dict[str, Any]:
        return {"content": rows([token.logprob for token in tokens if token.logprob], self._entry)}

    def _entry(self, score: Logprob) -> dict[str, Any]:
        top = [self._score(*item) for item in score.top.items()]
        return self._score(score.token, score.logprob) | {"top_logprobs": top}

    def _score(self, token: int, logprob: float) -> dict[str, Any]:
        name, data = self._name(token), list(self._codec.piece(token))
        return {"token": name, "logprob": max(logprob, _LEAST_LOGPROB), "bytes": data}


def _call(call: Call) -> dict[str, Any]:
    if call.id is None:
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
