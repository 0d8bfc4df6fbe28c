"""hicache-bench store: how fast a store is, and from which prefix length it beats recomputing."""

import math
import secrets
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median
from typing import Annotated, Any

import numpy as np
import psutil
import typer
from numpy.typing import NDArray
from rich.console import Console
from rich.table import Column, Table

from hicache import HiCacheError, InputError, PageStore, Scope
from hicache.bench.reports.console import check_writable, write_json
from hicache.sizes import format_bytes, parse_bytes
from hicache.spec import require_count
from hicache.tiers.stores.page_store import Result
from hicache.tiers.stores.url import redact

_REPEATS = 5
_MOST_PAGES = 4096
_FAULTS = {
    "down": "is down; check its address",
    "dropped": "has no room or write budget for the test; lower --size",
    "missing": "evicted pages during the test; lower --size",
    "corrupt": "returned damaged pages; check its hardware",
}


def store(
    url: Annotated[str, typer.Argument(help="disk:///PATH, redis://... or mooncake://...", metavar="URL")],
    prefill_rate: Annotated[float, typer.Option(help="Tokens that your model prefills a second.")] = 10_000,
    token_bytes: Annotated[str, typer.Option(help="KV of one token; this is Llama 3 8B's.")] = "128KiB",
    page_size: Annotated[int, typer.Option(help="Tokens in a page.")] = 16,
    size: Annotated[str, typer.Option(help="The most to write. It is deleted afterwards.")] = "128MiB",
    json: Annotated[Path | None, typer.Option(help="Also write the result here.", metavar="FILE")] = None,
) -> None:
    """Measure a store, and tell from which prefix length loading beats recomputing."""
    if not 0 < prefill_rate < math.inf:
        raise InputError(f"--prefill-rate is {prefill_rate}; give tokens a second, above 0")
    require_count("page_size", page_size)
    page_bytes = page_size * parse_bytes("--token-bytes", token_bytes)
    require_count("--token-bytes", page_bytes)
    size_bytes, room_bytes = parse_bytes("--size", size), psutil.virtual_memory().available // 2
    if not 2 * page_bytes <= size_bytes <= room_bytes:
        raise InputError(
            f"--size is {size!r}; give from two pages, {format_bytes(2 * page_bytes)}, "
            f"to half of the free memory, {format_bytes(room_bytes)}"
        )
    check_writable("--json", json)
    result = measure(url, page_size, page_bytes, min(_MOST_PAGES, size_bytes // page_bytes))
    result |= {"prefill_rate": prefill_rate, "break_even_tokens": break_even(result["loads"], prefill_rate)}
    _show(result)
    write_json(json, result)


def measure(url: str, page_size: int, page_bytes: int, pages: int) -> dict[str, Any]:
    """Time the writing of one chain, and the lookup and read of its prefixes."""
    scope = Scope(f"bench-{secrets.token_hex(8)}", b"")
    hashes = [secrets.token_bytes(32) for _ in range(pages)]
    pool = _pages_like_bf16(pages, page_bytes)
    spans = np.array([[[page.ctypes.data, page_bytes]] for page in pool])

    def timed(call: Callable[..., Result], count: int, *arguments: Any) -> float:
        started = time.perf_counter()
        result = call(scope, hashes[:count], *arguments)
        if result.pages < count:
            raise HiCacheError(f"store {redact(url)} {_FAULTS[result.fault or 'missing']}")
        return time.perf_counter() - started

    loads = []
    with PageStore(url) as target:
        target.register(pool.ctypes.data, pool.nbytes)
        try:
            write_s = timed(target.write, pages, spans)
            for count in sorted({min(4**power, pages) for power in range(pages.bit_length() + 1)}):
                times = [
                    timed(target.contains, count) + timed(target.read, count, spans[:count])
                    for _ in range(_REPEATS)
                ]
                loads.append({"tokens": count * page_size, "load_s": median(times)})
        finally:
            target.clear(scope.identity)
    return {
        "store": redact(url),
        "page_bytes": page_bytes,
        "write_bytes_per_s": pool.nbytes / write_s,
        "read_bytes_per_s": pool.nbytes / loads[-1]["load_s"],
        "loads": loads,
    }


def break_even(loads: list[dict[str, Any]], prefill_rate: float) -> int | None:
    """The shortest prefix from which loading always wins, on straight lines between the measurements."""
    page_size = loads[0]["tokens"]
    points = [(load["tokens"], load["tokens"] / prefill_rate - load["load_s"]) for load in loads]
    last_loss = max((i for i, (_, saved_s) in enumerate(points) if saved_s <= 0), default=None)
    if last_loss is None:
        return int(page_size)
    # Beyond the longest prefix, the line through the first and the last point goes on.
    pair = points[last_loss : last_loss + 2] if last_loss + 1 < len(points) else [points[0], points[-1]]
    (short, short_s), (long, long_s) = pair
    if long_s <= short_s:
        return None
    even = short - short_s * (long - short) / (long_s - short_s)
    return int((even // page_size + 1) * page_size)


def _pages_like_bf16(pages: int, page_bytes: int) -> NDArray[np.uint8]:
    """Noise with the high bytes of normal floats, which a codec shrinks about as it does a model's pages."""
    rng = np.random.default_rng(0)
    pool = rng.integers(0, 256, (pages, page_bytes), np.uint8)
    pool[:, 1::2] = rng.standard_normal(page_bytes // 2, np.float32).view(np.uint32) >> 24
    return pool


def _show(result: dict[str, Any]) -> None:
    console, rate = Console(markup=False, highlight=False, emoji=False), result["prefill_rate"]
    console.print(
        f"{result['store']}, pages of {format_bytes(result['page_bytes'])}: "
        f"writes {result['write_bytes_per_s'] / 1e9:.2f} GB/s, "
        f"reads {result['read_bytes_per_s'] / 1e9:.2f} GB/s",
        soft_wrap=True,
    )
    table = Table(*(Column(name, justify="right") for name in ("Prefix tokens", "Load", "Recompute")))
    for load in result["loads"]:
        times = (f"{seconds * 1000:,.2f} ms" for seconds in (load["load_s"], load["tokens"] / rate))
        table.add_row(f"{load['tokens']:,}", *times)
    console.print(table)
    if tokens := result["break_even_tokens"]:
        console.print(f"At {rate:,.0f} tokens/s, loading beats recomputing from {tokens:,} tokens on.")
    else:
        console.print(f"At {rate:,.0f} tokens/s, recomputing beats loading, however long the prefix.")
