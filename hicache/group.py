"""How the ranks of one cache start together: they connect, compare their shards, and settle on one size.

Whatever fails on one rank fails on all, with its reason. Afterwards `hicache/tree/ranks.py` keeps them alike.
"""

import hashlib
import itertools
import json
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import astuple, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from hicache.errors import InputError, RankError
from hicache.layout import Layout, layer_bytes
from hicache.sizes import Sizes
from hicache.spec import Component, FullAttention, ModelSpec, RecurrentState, SlidingWindow
from hicache.tree.ranks import Channel, Shard

_T = TypeVar("_T")
_LONGEST_TIMEOUT_S = 86400


class Gloo:
    """Connections of the cache's own, so that its collectives never pair with the engine's."""

    def __init__(self, group: "dist.ProcessGroup", timeout_s: float) -> None:
        if not isinstance(timeout_s, int | float) or not 0 < timeout_s <= _LONGEST_TIMEOUT_S:
            raise InputError(
                f"rank_timeout_s is {timeout_s!r}; give seconds above 0, up to {_LONGEST_TIMEOUT_S}"
            )
        self.rank, self.size, self._timeout_s = group.rank(), group.size(), timeout_s
        try:
            store = group.get_group_store()
            turn = store.add(f"hicache/caches of rank {self.rank}", 1)
            store = dist.PrefixStore(f"hicache/{turn}", store)  # type: ignore[attr-defined]
            # Gloo would wait for a missing rank for as long as the engine's own group does.
            store.set(f"rank {self.rank}", "")
            store.wait([f"rank {rank}" for rank in range(self.size)], timedelta(seconds=timeout_s))
            self._gloo: Any = dist.ProcessGroupGloo(store, self.rank, self.size, timedelta(seconds=timeout_s))
        except RuntimeError as error:
            raise self._lost() from error

    def gather(self, message: bytes) -> list[bytes]:
        sent = torch.frombuffer(bytearray(message), dtype=torch.uint8)
        received = torch.empty(self.size, len(message), dtype=torch.uint8, device="cpu")
        try:
            self._gloo.allgather([list(received)], [sent]).wait()
        except RuntimeError as error:
            raise self._lost() from error
        return [row.tobytes() for row in received.numpy()]

    def _lost(self) -> RankError:
        return RankError(
            f"rank {self.rank} lost one of its {self.size - 1} peers, which has ended or was silent for "
            f"{self._timeout_s:g} s; start all ranks again, with a higher rank_timeout_s if it was only slow"
        )


class Group:
    def __init__(self, group: "dist.ProcessGroup | Channel", timeout_s: float) -> None:
        if isinstance(group, dist.ProcessGroup):
            group = Gloo(group, timeout_s)
        elif not hasattr(group, "gather"):
            raise InputError(
                f"group is {group!r}; give a process group of torch.distributed that has this rank"
            )
        self.channel = group
        self.local_ranks = 1
        """How many of the ranks share this host's memory."""

    def share(
        self,
        spec: ModelSpec,
        page_size: int,
        stores: Sequence[object],
        by_head: bool,
        settings: Mapping[str, object],
    ) -> Shard:
        """Check that the ranks' specs and settings fit together, and find this rank's place among them."""
        host = socket.gethostname()
        settings = {"identity": spec.identity, "page_size": page_size, "reuse_across_tp": by_head, **settings}
        place = [host, *(store if isinstance(store, str) else [os.getpid(), id(store)] for store in stores)]
        ranks = self.trade(
            {
                "host": host,
                "store": _digest(place),
                "settings": {name: repr(value) for name, value in settings.items()},
                "parts": {name: _describe(c, page_size, by_head) for name, c in spec.components.items()},
            }
        )
        self.local_ranks = sum(rank["host"] == host for rank in ranks)
        for number, rank in enumerate(ranks):
            for name, value in rank["settings"].items():
                if value != (first := ranks[0]["settings"][name]):
                    raise InputError(
                        f"{name} is {first} on rank 0 and {value} on rank {number}; give all the same"
                    )
        names = dict.fromkeys(name for rank in ranks for name in rank["parts"])
        widest = {name: _widest(name, ranks, page_size) for name in names}
        layout = Layout(ModelSpec(spec.identity, widest), page_size)
        own = Layout(spec, page_size, layout.block_bytes)
        for name, part in layout.components.items():
            fields = own.components[name].fields if name in spec.components else ()
            layout.components[name] = replace(part, fields=fields)
        earlier, this = ranks[: self.channel.rank], ranks[self.channel.rank]
        writes = frozenset(
            name
            for name, part in this["parts"].items()
            if not any(r["store"] == this["store"] and r["parts"].get(name) == part for r in earlier)
        )
        return Shard(layout, own, writes)

    def smallest(self, plan: Callable[[], Sizes]) -> Sizes:
        return Sizes(*map(min, zip(*self.trade(astuple(self.together(plan))), strict=True)))

    def together(self, work: Callable[[], _T]) -> _T:
        """Do this rank's work, and raise on every rank if it failed on any."""
        try:
            result = work()
        except Exception as error:
            self.trade(f"{type(error).__name__}: {error}")
            raise
        for rank, failure in enumerate(self.trade(None)):
            if failure:
                raise RankError(f"rank {rank} could not make its cache. {failure}")
        return result

    def trade(self, value: object) -> list[Any]:
        message = json.dumps(value).encode()
        longest = max(map(int, self.channel.gather(b"%16d" % len(message))))
        return [json.loads(other) for other in self.channel.gather(message.ljust(longest))]


def _digest(value: object) -> str:
    """A store's URL may hold a password, which other ranks need not see."""
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _describe(component: Component, page_size: int, by_head: bool) -> dict[str, Any]:
    heads = component._heads() if by_head else None
    return {
        "heads": [[*component.layer_ids], *heads] if heads else None,
        "kind": component.kind(),
        "layers": len(component.layer_ids),
        "layer_bytes": layer_bytes(component, page_size),
        "descriptor": component.descriptor(page_size).decode(),
        "replicated": component.replicated,
    }


def _share_keys(one: dict[str, Any], other: dict[str, Any]) -> bool:
    if one["heads"] and other["heads"]:
        (layers, *heads), (other_layers, *other_heads) = one["heads"], other["heads"]
        return bool(layers == other_layers and set(heads) & set(other_heads))
    return bool(one["descriptor"] == other["descriptor"])


def _widest(name: str, ranks: list[dict[str, Any]], page_size: int) -> Component:
    """A component of plain bytes that is as large as every rank's shard of this one."""
    parts = {number: rank["parts"][name] for number, rank in enumerate(ranks) if name in rank["parts"]}
    for (first, one), (second, other) in itertools.combinations(parts.items(), 2):
        where = f"component {name!r} on ranks {first} and {second}"
        if one["kind"] != other["kind"]:
            raise InputError(
                f"{where} is {one['kind']} and {other['kind']}; give each kind a name of its own"
            )
        # Their keys would be the same, so one rank would be served the other's bytes.
        if _share_keys(one, other) and not (one["replicated"] and other["replicated"]):
            raise InputError(
                f"{where} names the same layers and heads; give each shard its first_head and its layers' "
                "numbers in the whole model, or set replicated=True if both hold the same bytes"
            )
    layers, size = (max(part[key] for part in parts.values()) for key in ("layers", "layer_bytes"))
    kind, *window = next(iter(parts.values()))["kind"]
    if kind == "recurrent":
        return RecurrentState(layers=layers, tensors={"bytes": ((size,), torch.uint8)})
    tensors = {"bytes": ((-(-size // page_size),), torch.uint8)}
    if window:
        return SlidingWindow(layers=layers, tensors=tensors, window=window[0])
    return FullAttention(layers=layers, tensors=tensors)
