"""`hicache-store ls`."""

from collections.abc import Mapping
from typing import Any

from hicache.admin.census import Census
from hicache.admin.choice import Choice, Model, OlderThan, Salt, Tag
from hicache.admin.output import AsJson, amount, finish, table
from hicache.admin.targets import Urls, open_targets
from hicache.units import format_bytes

_MOST_ROWS = 20


def ls(
    urls: Urls,
    model: Model = None,
    salt: Salt = None,
    tag: Tag = None,
    older_than: OlderThan = None,
    as_json: AsJson = False,
) -> None:
    """Count a store's pages and bytes by model, tenant and age."""
    choice, stores = Choice.parse(model, salt, tag, older_than), []
    with open_targets(urls) as targets:
        for target in targets:
            counts = Census(target, choice).as_json()
            stores.append({"store": target.name, **counts, "problem": target.problem})
    finish(stores, as_json, _describe)


def _describe(store: Mapping[str, Any]) -> str:
    if store["problem"] and not store["pages"]:
        return f"{store['store']}: not listed"
    title = (
        f"{store['store']}: {'at least ' * bool(store['problem'])}{amount(store['pages'], store['bytes'])}"
    )
    if not store["pages"]:
        return title
    rows: list[tuple[str, ...]] = []
    for kind in ("model", "tenant", "age"):
        groups = store[f"{kind}s"]
        shown, others = groups[:_MOST_ROWS], groups[_MOST_ROWS:]
        rows += [(), (kind.capitalize(), "Pages", "Bytes")]
        rows += [_row(group[kind] or "none", [group]) for group in shown]
        rows += [_row(f"{len(others):,} more (see --json)", others)] if others else []
    return f"{title}\n{table(rows)}\n"


def _row(name: str, groups: list[Mapping[str, Any]]) -> tuple[str, str, str]:
    sizes_bytes = [group["bytes"] for group in groups]
    pages = sum(group["pages"] for group in groups)
    return name, f"{pages:,}", "unknown" if None in sizes_bytes else format_bytes(sum(sizes_bytes))
