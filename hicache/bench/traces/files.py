"""Reads files of records, as people save them, and names the line of whatever is wrong.

A file is JSON records one after another (on a line each, or indented), an array of them, or a table. It may
be gzipped, and be UTF-8 or, with a byte order mark, UTF-16. It is read piece by piece, so memory is bounded
by one record.
"""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any, TextIO

from hicache import InputError
from hicache.bench.traces.records import NOT_UTF8, Record
from hicache.bench.traces.tables import read_table

MAX_RECORD_CHARS = 256 << 20  # A coding agent's whole conversation is one record.

_PIECE_CHARS = 1 << 16
_SPACE = re.compile(r"[\s\ufeff]*")
_NAMES = re.compile(r"[^.].*\.(json|jsonl|ndjson|csv|tsv)(\.gz)?", re.IGNORECASE)
_OTHER_FORMATS = {
    b"PAR1": "Parquet",
    b"PK\x03\x04": "a zip archive or a workbook",
    b"\x28\xb5\x2f\xfd": "compressed with zstd",
    b"\xfd7zX": "compressed with xz",
}


def read_records(path: Path) -> Iterator[Record]:
    """Of a file, or of the files in a folder in the order of their names."""
    is_empty, file = True, path
    try:
        files = sorted(f for f in path.iterdir() if _NAMES.fullmatch(f.name)) if path.is_dir() else [path]
        for file in files:
            for record in _read_file(file):
                is_empty = False
                yield record
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise InputError(f"cannot read {file}: {getattr(error, 'strerror', None) or error}") from None
    if is_empty:
        raise InputError(f"{path} holds no records; give one JSON object a line")


def _read_file(path: Path) -> Iterator[Record]:
    with path.open("rb") as file:
        data: Any = gzip.GzipFile(fileobj=file) if file.peek(2)[:2] == b"\x1f\x8b" else file
        if other := _OTHER_FORMATS.get(data.peek(4)[:4]):
            raise InputError(f"{path} is {other}; save it as JSON lines or CSV, plain or gzipped")
        wide = data.peek(2)[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)
        with io.TextIOWrapper(data, "utf-16" if wide else "utf-8", "surrogateescape") as text:
            head = text.read(1024)
            if head.lstrip("\ufeff \t\n")[:1] in ("{", "[", ""):
                yield from _Scanner(head, text, path).records()
            else:
                first_lines = io.StringIO(head.lstrip("\ufeff") + text.readline(MAX_RECORD_CHARS))
                yield from read_table(chain(first_lines, text), path, MAX_RECORD_CHARS)


class _Scanner:
    def __init__(self, head: str, file: TextIO, path: Path) -> None:
        self._file, self._path = file, path
        self._text, self._at, self._line = head, 0, 1
        self._count, self._last_line = 0, 0
        self._decoder = json.JSONDecoder()

    def records(self) -> Iterator[Record]:
        while self._peek():
            if not self._take("["):
                yield self._record()
                self._take(",")
                continue
            opened = self._line
            while not self._take("]"):
                if not self._peek():
                    raise InputError(f"{self._place()}: the array from line {opened} is never closed")
                yield self._record()
                self._take(",")

    def _record(self) -> Record:
        while True:
            try:
                value, end = self._decoder.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                # No token spans lines, so more text can only mend an error on the last line read.
                cut_short = self._text.find("\n", error.pos) < 0
                if cut_short and len(self._text) - self._at > MAX_RECORD_CHARS:
                    raise self._too_long() from None
                line = self._line + self._text.count("\n", self._at, error.pos)
                if not (cut_short and self._read()):
                    noticed = f", noticed on line {line}" if line != self._line else ""
                    reason = error.msg.removesuffix(" at").removesuffix(" starting")
                    raise InputError(f"{self._place()}: not valid JSON ({reason}{noticed})") from None
            except (RecursionError, ValueError):
                raise InputError(f"{self._place()}: too deeply nested, or a number too long") from None
        if end - self._at > MAX_RECORD_CHARS:
            raise self._too_long()
        if NOT_UTF8.search(self._text, self._at, end):
            raise InputError(f"{self._place()}: not UTF-8; save the file in that encoding")
        record = Record(value, self._place(), end - self._at)
        if not isinstance(value, dict):
            raise record.error("the record", json.dumps(value), "a JSON object")
        self._count, self._last_line = self._count + 1, self._line
        self._advance(end)
        return record

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read():
                return self._text[self._at : self._at + 1]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _advance(self, to: int) -> None:
        self._line += self._text.count("\n", self._at, to)
        self._at = to

    def _read(self) -> bool:
        rest = self._text[self._at :]
        piece = self._file.read(max(_PIECE_CHARS, len(rest)))
        self._text, self._at = rest + piece, 0
        return bool(piece)

    def _place(self) -> str:
        number = f", record {self._count + 1}" if self._line == self._last_line else ""
        return f"{self._path}, line {self._line}{number}"

    def _too_long(self) -> InputError:
        return InputError(f"{self._place()}: the record is over {MAX_RECORD_CHARS:,} characters; split it")
