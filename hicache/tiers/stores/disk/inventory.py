"""Goes through a whole disk store or pool in steps. cpp/tiers/disk/inventory.hpp takes each of them."""

import time
from collections.abc import Callable, Iterator
from operator import methodcaller
from typing import Any, TypeAlias

import numpy as np

from hicache.tiers._native import DiskFolder
from hicache.tiers.stores.disk.models import ModelList, model_number, unlisted_prefix
from hicache.tiers.stores.inventory import Listing, Selection, Tally, Verdict
from hicache.tiers.stores.protocol import THREADS

_Call: TypeAlias = Callable[[Callable[[DiskFolder], Any]], Any]
"""Runs work on the folder, which it opens again or repairs if need be."""

_LISTED = np.dtype([("model", "<u8"), ("tenant", "<u8"), ("size_bytes", "<u4"), ("written_s", "<u4")])
_PAUSE_S = 0.001  # Lets others take the lock.


def list_objects(call: _Call, models: ModelList) -> Iterator[Listing]:
    prefixes, first = models.by_number(), 0
    while first is not None:
        step = call(methodcaller("list_from", first))
        objects, first = np.frombuffer(step.objects, _LISTED), step.next
        for model in np.unique(objects["model"]).tolist():
            own = objects[objects["model"] == np.uint64(model)]
            prefix = prefixes.get(model) or unlisted_prefix(model)
            yield Listing(
                prefix, own["tenant"], own["size_bytes"].astype(float), own["written_s"].astype(float)
            )


def remove_objects(call: _Call, selection: Selection, timeout_s: float) -> Iterator[Tally]:
    """A pool's page that is being read misses at once. Its bytes are waited for, `timeout_s` in all."""
    models = None if selection.prefixes is None else [*map(model_number, selection.prefixes)]
    first, pauses_left = 0, timeout_s / _PAUSE_S
    while first is not None:
        remove = methodcaller("remove_from", first, models, selection.tenant, selection.written_before_s)
        step = again = call(remove)
        yield Tally(step.objects, step.size_bytes, step.untagged)
        while again.held and pauses_left > 0:
            time.sleep(_PAUSE_S)
            again, pauses_left = call(remove), pauses_left - 1
            yield Tally(again.objects, again.size_bytes)
        if step.objects:
            time.sleep(_PAUSE_S)
        first = step.next


def verify_objects(call: _Call, deletes: bool) -> Iterator[Verdict]:
    first = 0
    while first is not None:
        step = call(methodcaller("verify_from", first, deletes, THREADS))
        first = step.next
        yield Verdict(step.sound, step.damaged, step.unchecked, step.size_bytes)
