"""Parts a reply, as it grows, into its thought, its text and its calls.

transformers' parser finds where each begins, and holds back what may still become a marker. It is driven by a
response template, which is made here from the model's forms.
"""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from transformers.utils.chat_parsing import ResponseParser
from transformers.utils.chat_parsing.response_templates import ResponseTemplate, load_response_template

from hicache.engine.server.chat.calls import Call, CallStream, extend
from hicache.engine.server.chat.families import CallForm, ThoughtForm


class Expected(NamedTuple):
    """What the reply to one prompt may hold."""

    thought: ThoughtForm | None = None
    opened: bool = False
    """Whether the prompt ends inside the thought."""
    calls: CallForm | None = None
    schemas: Mapping[str, dict[str, Any]] = {}
    either: bool = False
    """Whether it has text or calls but never both, so that its text may hold anything."""

    @property
    def markers(self) -> str:
        thought = [self.thought.open, self.thought.close, *self.thought.framing] if self.thought else []
        return " ".join([*thought, self.calls.example if self.calls else ""])


@dataclass(slots=True)
class Parts:
    thought: str = ""
    text: str = ""
    calls: list[Call] = field(default_factory=list)


class ReplyParser:
    def __init__(self, expected: Expected) -> None:
        thought, calls = expected.thought, expected.calls
        self._parser: ResponseParser | None = ResponseParser(_template(thought, calls), prefix="")
        self._text_is_last = (expected.either or not calls) and not (thought and thought.framing)
        self.calls = CallStream(calls, expected.schemas) if calls else None
        self.thinking = False
        if thought and expected.opened:
            self.add(thought.open.rstrip() + "\n")

    def add(self, text: str, *, last: bool = False) -> Parts:
        parts = Parts()
        # Letter by letter, the start of the text is seen before any marker in it.
        for piece in text if self._text_is_last and self._parser and self.calls else [text]:
            if self._parser is None:
                parts.text += piece
                continue
            self._sort(self._parser.feed(piece), parts)
            if self._text_is_last and parts.text:
                self._finish(parts)
        if last:
            self._finish(parts)
        return parts

    def _finish(self, parts: Parts) -> None:
        if self._parser:
            self._sort(self._parser.finalize()[1], parts)
        self._parser = None

    def _sort(self, events: list[dict[str, Any]], parts: Parts) -> None:
        for event in events:
            self.thinking = event["field"] == "thought" and event["type"] != "region_close"
            text = event.get("text", "")
            if event["field"] == "thought":
                parts.thought += text
            elif event["field"] == "text":
                parts.text += text
            elif self.calls:
                extend(parts.calls, self.calls.add(text))


@functools.cache
def _template(thought: ThoughtForm | None, calls: CallForm | None) -> ResponseTemplate:
    """The line ends around a marker belong to it, since templates write their own."""
    fields: dict[str, dict[str, Any]] = {"text": {}}
    starts = [r"\A"]
    if thought:
        open, close = re.escape(thought.open.rstrip()), re.escape(thought.close)
        if thought.framing:
            fields["thought"] = {"open_pattern": rf"{open}\n?", "close": thought.close}
            fields["text"] = {"close": list(thought.framing)}
            starts.append(re.escape(thought.framing[0]))
        else:
            fields["thought"] = {"open_pattern": rf"\A\n?{open}\n?", "close_pattern": rf"\n?{close}\n{{0,2}}"}
            starts.append(rf"{close}\n{{0,2}}")
    if calls:
        before = f"(?<={'|'.join(starts)})" if calls.leads else calls.gap
        fields["calls"] = {"open_pattern": f"{before}(?={calls.opening})"}
    return load_response_template({"start_anchor_pattern": r"\A", "fields": fields})
