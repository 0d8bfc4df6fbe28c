"""What enters and leaves the memory tiers, for a listener such as a router's index."""

import itertools
from dataclasses import dataclass
from typing import Literal

import numpy as np

from hicache.orders import HASH_BYTES
from hicache.tree._native import Tree
from hicache.tree.hit import TIERS

_KINDS: tuple[Literal["stored", "removed", "cleared"], ...] = ("stored", "removed", "cleared")


@dataclass(frozen=True, slots=True)
class Event:
    """Consecutive pages of full attention came to a tier or left it, or both tiers were cleared."""

    kind: Literal["stored", "removed", "cleared"]
    tier: str
    """Either "device" or "host", and empty when cleared."""
    hashes: list[bytes]
    """Each page's prefix hash."""
    parent: bytes | None
    """When stored, the hash of the page before them, unless they begin a prompt."""
    tokens: list[int]
    """When stored, their tokens."""
    mark: bytes
    """When stored, a digest of the salt, adapter or media that begin at the first page, if any."""


def take_events(tree: Tree) -> list[Event]:
    events = []
    for kind, records in itertools.groupby(tree.take_events(), key=lambda record: _KINDS[record[0]]):
        # The tree fills a path from its tail, and a listener needs a page's parent first.
        ordered = sorted(records, key=lambda record: record[2], reverse=kind == "removed")
        for _, tier, _, hashes, parent, tokens, mark in ordered:
            events.append(
                Event(
                    kind,
                    "" if kind == "cleared" else TIERS[tier],
                    [hashes[at : at + HASH_BYTES] for at in range(0, len(hashes), HASH_BYTES)],
                    parent or None,
                    np.frombuffer(tokens, np.int32).tolist(),
                    mark,
                )
            )
    return events
