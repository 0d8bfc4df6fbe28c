"""The responses that a later request may go on from. They live in this process's memory, and nowhere else."""

from typing import NamedTuple

from hicache.engine.server.apis.errors import ApiError
from hicache.engine.server.apis.responses.items import Said

CAPACITY_BYTES = 1 << 30
MOST_CONVERSATION_BYTES = 32 << 20
# What an item's Python objects take beside its text, roughly.
_ITEM_BYTES = 700


class Stored(NamedTuple):
    earlier: list[Said]
    """The conversation before the reply. The items are shared with the responses before it."""
    output: list[Said]
    response: bytes
    """As JSON."""


def size_bytes(items: list[Said]) -> int:
    texts = (value for item in items for value in vars(item).values() if isinstance(value, str))
    return len(items) * _ITEM_BYTES + sum(map(len, texts))


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It names its response, so that a reference to it needs no index of its own."""
    return f"{prefix}_{response_id.removeprefix('resp_')}_{index}"


def place_of(item_id: str) -> tuple[str, int]:
    """The response that an item is in, and its index there."""
    token, _, index = item_id.partition("_")[2].partition("_")
    return f"resp_{token}", int(index) if index.isdecimal() else -1


def too_long(size_bytes: int) -> ApiError:
    limit = f"over the limit of {MOST_CONVERSATION_BYTES:,}"
    message = f"the conversation takes {size_bytes:,} bytes, which is {limit}; shorten it"
    return ApiError(400, message, "input", "context_length_exceeded")


def not_found(field: str, given: str, code: str | None = None) -> ApiError:
    reason = "it was not stored, belongs to another salt or server, or has made room for newer ones"
    return ApiError(
        404, f"{field} {given[:128]!r} is not found: {reason}; send the whole conversation", field, code
    )
