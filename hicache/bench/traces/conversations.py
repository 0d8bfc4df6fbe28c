"""Reads recorded conversations, in OpenAI's form or ShareGPT's, and renders their requests."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from hicache import InputError
from hicache.bench.traces.records import Record, read_records
from hicache.engine.decoding.text import Codec

_LISTS = ("messages", "conversations", "conversation")
_ROLES = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    "tool": "tool",
}


@dataclass(frozen=True)
class Conversation:
    messages: list[dict[str, str]]
    place: str

    def prompts(self, codec: Codec) -> Iterator[list[int]]:
        """One prompt for each user message, with the recorded history before it."""
        for i, message in enumerate(self.messages):
            if message["role"] == "user":
                try:
                    yield codec.encode(codec.render(self.messages[: i + 1]), rendered=True)
                except InputError as error:
                    raise InputError(f"{self.place}: {error}") from None


def read_conversations(path: Path, limit: int | None = None) -> list[Conversation]:
    return [to_conversation(record) for record in islice(read_records(path), limit)]


def to_conversation(record: Record) -> Conversation:
    key = next((key for key in _LISTS if record.value.get(key) is not None), _LISTS[0])
    items = record.value.get(key)
    if not isinstance(items, list):
        raise record.error(key, items, 'a list, such as [{"role": "user", "content": "Hi"}]')
    messages = [_message(record, f"{key}[{i}]", item) for i, item in enumerate(items)]
    if not any(message["role"] == "user" for message in messages):
        raise InputError(f"{record.place}: {key} has no user message; add one, or remove the record")
    return Conversation(messages, record.place)


def _message(record: Record, name: str, item: Any) -> dict[str, str]:
    if not isinstance(item, dict):
        raise record.error(name, item, "an object with a role and content")
    role_key, text_key = ("from", "value") if "from" in item and "role" not in item else ("role", "content")
    role, text = item.get(role_key), item.get(text_key)
    if not isinstance(role, str) or role.strip().lower() not in _ROLES:
        raise record.error(f"{name}.{role_key}", role, f"one of {', '.join(_ROLES)}")
    if isinstance(text, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in text):
        text = "\n".join(part["text"] for part in text)
    if not isinstance(text, str):
        raise record.error(f"{name}.{text_key}", text, "text")
    try:
        text.encode()
    except UnicodeEncodeError:
        raise record.error(f"{name}.{text_key}", text, "text without half a surrogate pair") from None
    return {"role": _ROLES[role.strip().lower()], "content": text}
