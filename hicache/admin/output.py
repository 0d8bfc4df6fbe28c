"""What the commands print. Results go to standard output, and progress and problems to standard error."""

import json
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Annotated, Any, NoReturn

import typer

from hicache.units import format_bytes

AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]

_LOG_EVERY_S = 10.0


@contextmanager
def progress(doing: str, unit: str = "pages", total: int | None = None) -> Iterator[Callable[[int], None]]:
    """Gives a function that counts what is done. A terminal gets a bar, and a log a line now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

        columns = TextColumn("{task.description}", markup=False), BarColumn()
        count = TextColumn(f"{{task.completed:,}} {unit}")
        with Progress(
            *columns, count, TimeElapsedColumn(), console=Console(stderr=True), transient=True
        ) as bar:
            task = bar.add_task(doing, total=total)
            yield lambda amount: bar.advance(task, amount)
        return
    done, logged_s = 0, time.monotonic()

    def advance(amount: int) -> None:
        nonlocal done, logged_s
        done += amount
        if time.monotonic() - logged_s >= _LOG_EVERY_S:
            logged_s = time.monotonic()
            note(f"{doing}: {done:,} {unit} so far")

    yield advance


def note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def amount(pages: int, size_bytes: int | None) -> str:
    text = f"{pages:,} page{'s' * (pages != 1)}"
    return f"{text}, {format_bytes(size_bytes)}" if pages and size_bytes is not None else text


def table(rows: Sequence[Sequence[str]]) -> str:
    """The first column is text, and the others are numbers. An empty row is an empty line."""
    widths = [max(map(len, column)) for column in zip(*filter(None, rows), strict=True)]
    return "\n".join(
        "  ".join(["", row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])]) if row else ""
        for row in rows
    )


def finish(
    stores: Sequence[Mapping[str, Any]],
    as_json: bool,
    describe: Callable[[Mapping[str, Any]], str],
    has_failed: bool = False,
) -> NoReturn:
    """Print a result for each store, and exit with 1 if any had a problem."""
    print(
        json.dumps({"stores": stores}, indent=2) if as_json else "\n".join(map(describe, stores)), flush=True
    )
    problems = [f"error: {store['store']}: {store['problem']}" for store in stores if store["problem"]]
    for problem in problems:
        note(problem)
    raise typer.Exit(1 if problems or has_failed else 0)
