"""The file `models`, which spells out the key prefixes that the catalog knows only by their digests.

It is for people and tools. No hit depends on it, so a failure to keep it is no failure of the store.
"""

import fcntl
import hashlib
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

_MOST_BYTES = 16 << 10
_RECHECK_S = 60.0  # Another process may have dropped a prefix while it had no pages.


class ModelList:
    def __init__(self, folder: Path) -> None:
        self._path = folder / "models"
        self._listed: set[str] = set()
        self._listed_since = time.monotonic()

    def by_number(self) -> dict[int, str]:
        with suppress(OSError):
            prefixes = self._path.read_text("ascii", errors="replace").split()
            return {model_number(prefix): prefix for prefix in prefixes if not prefix.startswith("#")}
        return {}

    def add(self, prefix: str, has_pages: Callable[[str], bool]) -> None:
        """List a prefix that was just written to. A file that has grown long loses those without pages."""
        if time.monotonic() > self._listed_since + _RECHECK_S:
            self._listed, self._listed_since = set(), time.monotonic()
        if prefix in self._listed:
            return
        with (
            suppress(OSError),
            open(self._path, "a+", encoding="ascii", errors="replace", opener=_private) as file,
        ):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            file.seek(0)
            text = file.read()
            if prefix not in text.split():
                if len(text) > _MOST_BYTES:
                    text = "".join(f"{line}\n" for line in text.split() if has_pages(line))[-_MOST_BYTES:]
                    file.truncate(0)
                    file.write(text)
                file.write(f"\n{prefix}\n" if text[-1:].strip() else f"{prefix}\n")
            file.flush()
            fcntl.flock(file, fcntl.LOCK_UN)  # A forked child may have the file open too.
            self._listed.add(prefix)


def model_number(prefix: str) -> int:
    """The first bytes of its objects' names. A prefix that is not listed is spelled "#" and those, in hex."""
    if prefix.startswith("#"):
        with suppress(ValueError):
            return int.from_bytes(bytes.fromhex(prefix[1:])[:8], "little")
    return int.from_bytes(hashlib.sha256(prefix.rpartition(":")[0].encode()).digest()[:8], "little")


def unlisted_prefix(number: int) -> str:
    return f"#{number.to_bytes(8, 'little').hex()}"


def _private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)
