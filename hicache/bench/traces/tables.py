"""Reads a table, such as a CSV file, as records. Its columns have the names of a JSON record's fields."""

import csv
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any

from hicache import InputError
from hicache.bench.traces.records import NOT_UTF8, Record

_LISTS = ("hash_ids", "output_hash_ids")
_NESTED = (
    "messages",
    "conversations",
    "conversation",
    "request_body",
    "tools",
    "body",
    "request",
    "payload",
    "response",
)
_KNOWN = {*_LISTS, *_NESTED, "timestamp", "input_length", "prompt", "text"}
_DELIMITERS = ",;\t|"
_MOST_TITLE_LINES = 20
_ID = re.compile(r"[^\s,;|'\"\[\](){}]+")
# A spreadsheet rounds a long id, and numpy leaves out the middle of a long list.
_DAMAGED_IDS = re.compile(r"\.\.\.|[0-9]\.[0-9]+E\+")


def read_table(lines: Iterator[str], path: Path, most_chars: int) -> Iterator[Record]:
    csv.field_size_limit(most_chars)
    skipped, header, delimiter = _find_header(lines, path)
    rows = csv.reader(chain([header], lines), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = skipped
    try:
        names = [_name(cell) for cell in next(rows)]
        if twice := next((name for name in names if name in _KNOWN and names.count(name) > 1), None):
            raise InputError(f"{path}, line {skipped + 1}: two columns are named {twice}; rename one")
        line = skipped + rows.line_num
        for row in rows:
            place, line = f"{path}, line {line + 1}", skipped + rows.line_num
            if any(cell.strip() for cell in row[len(names) :]):
                raise InputError(
                    f"{place}: the row has {len(row)} cells and the header {len(names)}; put quotes around "
                    f"a cell that holds {delimiter!r}"
                )
            cells = {name: cell for name, cell in zip(names, row, strict=False) if cell.strip()}
            if cells and [_name(cell) for cell in row] != names:  # Joined files repeat their header.
                values = {name: _value(name, cell, place) for name, cell in cells.items()}
                yield Record(values, place, sum(map(len, row)))
    except csv.Error as error:
        raise InputError(f"{path}, line {line + 1}: not valid CSV ({error}); check its quotes") from None


def _find_header(lines: Iterator[str], path: Path) -> tuple[int, str, str]:
    """How many lines come before it, the line itself, and its delimiter."""
    for skipped, line in enumerate(islice(lines, _MOST_TITLE_LINES)):
        known = {mark: len(_KNOWN.intersection(map(_name, line.split(mark)))) for mark in _DELIMITERS}
        if known[best := max(known, key=known.__getitem__)]:
            return skipped, line, best
    raise InputError(
        f"{path}, line 1: not valid JSON, and no header of a table; give one JSON object a line, or CSV with "
        "columns such as timestamp, input_length, output_length and hash_ids"
    )


def _name(cell: str) -> str:
    return re.sub(r"[\s-]+", "_", cell.strip().strip('\ufeff"#').strip().lower())


def _value(name: str, cell: str, place: str) -> Any:
    if name in _KNOWN and NOT_UTF8.search(cell):
        raise InputError(f"{place}: {name} is not UTF-8; save the file in that encoding")
    if name in _LISTS:
        if damage := _DAMAGED_IDS.search(cell):
            raise InputError(f"{place}: {name} has {damage[0]!r}, so some of it is lost; export it in full")
        return _ID.findall(cell)
    if name in _NESTED:
        with suppress(ValueError, RecursionError):
            return json.loads(cell)
    return cell
