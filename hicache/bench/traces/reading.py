"""Reads a trace: Mooncake's format, what the server records, or conversations. docs/replay.md defines them.

Whatever the source, a request is a list of page numbers, and equal numbers mean equal prefixes.
"""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, count
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from hicache import InputError
from hicache.bench.traces.conversations import to_conversation
from hicache.bench.traces.records import Record, read_records
from hicache.engine.decoding.text import Codec

MOONCAKE_BLOCK_TOKENS = 512
MAX_BLOCK_TOKENS = 1 << 16

_TRACE_FIELDS = {"hash_ids", "input_length", "output_length"}
_MAX_TOKENS = 2**31 - 1
_MAX_TIMESTAMP = 2**53
_CHAT_PAGE_TOKENS = 16
_CHAT_START_GAP_S = 1.0
_CHAT_PAUSE_S = 60.0
_COPY_SPREAD_S = 60.0
_MAX_COPIED_PAGES = 2**28  # A GiB of page numbers.


@dataclass(frozen=True, slots=True)
class Arrival:
    time_s: float
    input_tokens: int
    output_tokens: int
    pages: NDArray[np.int32]
    """The full pages of the prompt, then those that the reply fills, if the trace has them."""
    session: Hashable


@dataclass(frozen=True)
class Trace:
    arrivals: Sequence[Arrival]
    """In order of time. Ties keep the file's order."""
    page_size: int
    distinct_pages: int

    @property
    def input_tokens(self) -> int:
        return sum(arrival.input_tokens for arrival in self.arrivals)

    @property
    def duration_s(self) -> float:
        return self.arrivals[-1].time_s - self.arrivals[0].time_s

    @property
    def longest_tokens(self) -> int:
        return max(max(a.input_tokens, len(a.pages) * self.page_size) for a in self.arrivals)

    def times(self, copies: int) -> "Trace":
        """So many copies side by side, with no prefix or session in common.

        Their starts are spread over a minute. In lockstep, round-robin would give each its own servers.
        """
        most = 1 + _MAX_COPIED_PAGES // max(1, sum(len(arrival.pages) for arrival in self.arrivals))
        if copies > most:
            raise InputError(f"--copies is {copies}, too many of this trace to hold; give at most {most:,}")
        arrivals = list(self.arrivals)
        for copy in range(1, copies):
            delay_s, first = _COPY_SPREAD_S * copy / copies, copy * self.distinct_pages
            for a in self.arrivals:
                session = None if a.session is None else (copy, a.session)
                arrivals.append(replace(a, time_s=a.time_s + delay_s, pages=a.pages + first, session=session))
        arrivals.sort(key=lambda arrival: arrival.time_s)
        return Trace(arrivals, self.page_size, copies * self.distinct_pages)


def read_trace(
    path: Path, codec: Callable[[], Codec], block_size: int | None = None, page_size: int | None = None
) -> Trace:
    """The first record decides the kind of file. `codec` is called only for conversations."""
    for flag, size in (("--block-size", block_size), ("--page-size", page_size)):
        if size is not None and not 1 <= size <= MAX_BLOCK_TOKENS:
            raise InputError(f"{flag} is {size}; give 1 to {MAX_BLOCK_TOKENS:,} tokens")
    if block_size and page_size and block_size != page_size:
        raise InputError(
            f"--page-size is {page_size} and --block-size {block_size}, but a trace's block is replayed "
            "as one page; give only one of them"
        )
    rest = read_records(path)
    first = next(rest)
    records, numbers = chain([first], rest), _PageNumbers()
    if first.value.keys() & _TRACE_FIELDS:
        size = block_size or _block_size(first, MOONCAKE_BLOCK_TOKENS)
        if page_size not in (None, size):
            raise InputError(
                f"--page-size is {page_size}, but {path} has blocks of {size} tokens, each replayed as one "
                "page; leave it out, or give --block-size if the file's blocks have another size"
            )
        arrivals = [_arrival(record, size, numbers) for record in records]
    else:
        size = block_size or page_size or _CHAT_PAGE_TOKENS
        arrivals = list(_chat_arrivals(records, codec, size, numbers))
    arrivals.sort(key=lambda arrival: arrival.time_s)
    return Trace(arrivals, size, len(numbers))


class _PageNumbers(defaultdict[tuple[int, Hashable], int]):
    """Numbers each distinct prefix, so that equal ids after different prefixes stay apart."""

    def __init__(self) -> None:
        super().__init__(count().__next__)

    def of(self, ids: Iterable[Hashable]) -> NDArray[np.int32]:
        page = -1
        return np.array([page := self[page, id_] for id_ in ids], np.int32)


def _arrival(record: Record, size: int, numbers: _PageNumbers) -> Arrival:
    time_ms = _unquoted(record.value.get("timestamp"))
    if isinstance(time_ms, bool) or not isinstance(time_ms, int | float) or not abs(time_ms) < _MAX_TIMESTAMP:
        raise record.error("timestamp", time_ms, "a number of milliseconds")
    if _block_size(record, size) != size:
        raise record.error("block_size", record.value["block_size"], f"{size}, as for the rest of the trace")
    input_tokens, output_tokens = _whole(record, "input_length"), _whole(record, "output_length")
    ids, full = _ids(record, "hash_ids"), input_tokens // size
    if len(ids) not in (full, -(-input_tokens // size)):
        raise InputError(
            f"{record.place}: hash_ids has {len(ids):,} ids, but an input_length of {input_tokens:,} takes "
            f"{-(-input_tokens // size):,} blocks of {size} tokens; mend the record, or give --block-size"
        )
    reply = _ids(record, "output_hash_ids") if record.value.get("output_hash_ids") is not None else []
    if len(reply) > (most := (input_tokens + output_tokens) // size - full):
        raise record.error("output_hash_ids", reply, f"at most the {most} ids of blocks that the reply fills")
    session = record.value.get("session_id")
    if isinstance(session, list | dict):
        raise record.error("session_id", session, "text or a number")
    # A name and a hash id that happen to be equal are two sessions.
    session = (session,) if session is not None else ids[0] if ids else None
    return Arrival(time_ms / 1000, input_tokens, output_tokens, numbers.of(ids[:full] + reply), session)


def _block_size(record: Record, default: int) -> int:
    stated = record.value.get("block_size") is not None
    return _whole(record, "block_size", 1, MAX_BLOCK_TOKENS) if stated else default


def _whole(record: Record, field: str, least: int = 0, most: int = _MAX_TOKENS) -> int:
    value = _unquoted(record.value.get(field))
    if (
        isinstance(value, bool)
        or not isinstance(value, int | float)
        or not least <= value <= most
        or value % 1
    ):
        raise record.error(field, value, f"a whole number from {least} to {most:,}")
    return int(value)


def _unquoted(value: object) -> object:
    """Databases export 64-bit integers as text."""
    return int(value) if isinstance(value, str) and re.fullmatch(r"[0-9]{1,19}", value) else value


def _ids(record: Record, field: str) -> list[Hashable]:
    ids = record.value.get(field)
    if not isinstance(ids, list):
        raise record.error(field, ids, "a list with one id for each block")
    if not set(map(type, ids)) <= {int, str}:
        for i, id_ in enumerate(ids):
            # A larger float has lost digits, and may have become equal to another id.
            if type(id_) not in (int, str) and not (type(id_) is float and id_ % 1 == 0 and abs(id_) < 2**53):
                raise record.error(f"{field}[{i}]", id_, "a whole number or text")
    return ids


def _chat_arrivals(
    records: Iterable[Record], load_codec: Callable[[], Codec], size: int, numbers: _PageNumbers
) -> Iterator[Arrival]:
    """Conversations have no times, so they start at a steady rate and pause for seeded random times."""
    conversations = [to_conversation(record) for record in records]
    codec, pauses = load_codec(), random.Random(0)
    for number, conversation in enumerate(conversations):
        time_s, messages = number * _CHAT_START_GAP_S, conversation.messages
        replies = [
            after["content"] if after and after["role"] == "assistant" else ""
            for message, after in zip(messages, [*messages[1:], None], strict=True)
            if message["role"] == "user"
        ]
        for prompt, text in zip(conversation.prompts(codec), replies, strict=True):
            tokens = prompt + codec.encode(text, rendered=True)
            pages = (tuple(tokens[end - size : end]) for end in range(size, len(tokens) + 1, size))
            yield Arrival(time_s, len(prompt), len(tokens) - len(prompt), numbers.of(pages), number)
            time_s += pauses.expovariate(1 / _CHAT_PAUSE_S)
