"""`hicache-store verify`."""

from collections import Counter
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any

import typer

from hicache.admin.output import AsJson, amount, finish, note, progress
from hicache.admin.targets import Target, Urls, open_targets
from hicache.tiers.stores.inventory import Verdict


def verify(
    urls: Urls,
    delete: Annotated[bool, typer.Option("--delete", help="Delete the pages that are damaged.")] = False,
    as_json: AsJson = False,
) -> None:
    """Read every page, and check it against its checksum. Exits with 1 if a damaged one is left."""
    with open_targets(urls) as targets:
        stores = [_verify(target, delete) for target in targets]
    if is_left := not delete and any(store["damaged_pages"] for store in stores):
        note("A server never serves a damaged page, and deletes one that it meets. --delete does so now.")
    finish(stores, as_json, _describe, has_failed=is_left)


def _verify(target: Target, deletes: bool) -> dict[str, Any]:
    totals = Counter(dict.fromkeys(Verdict._fields, 0))
    with progress(f"Checking {target.name}") as advance:
        for verdict in target.walk(partial(target.store._verify, deletes)):
            totals.update(verdict._asdict())
            advance(verdict.sound_pages + verdict.damaged_pages + verdict.unchecked_pages)
    return {
        "store": target.name,
        "bytes": totals.pop("size_bytes"),
        **totals,
        "deleted_pages": totals["damaged_pages"] if deletes else 0,
        "problem": target.problem,
    }


def _describe(store: Mapping[str, Any]) -> str:
    checked = amount(store["sound_pages"] + store["damaged_pages"], store["bytes"])
    text = f"{store['store']}: checked {'only ' * bool(store['problem'])}{checked}; "
    text += f"{store['damaged_pages']:,} damaged{' and deleted' * bool(store['deleted_pages'])}"
    return (
        f"{text}; {store['unchecked_pages']:,} more could not be checked"
        if store["unchecked_pages"]
        else text
    )
