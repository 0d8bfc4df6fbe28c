"""Turns a folder of format 1 into one of format 2, with its pages where they lie.

The catalog is written beside the old index, and then the header is replaced. That one step is the change of
format: a crash before it leaves a whole folder of format 1, and one after it a whole folder of format 2. A
process of format 1 reads the header under the same lock, and refuses any other format.
"""

import errno
import fcntl
import logging
import os
import shutil
from contextlib import suppress
from pathlib import Path

from hicache.tiers import _native

_log = logging.getLogger("hicache")


def write_catalog(folder: Path, state: str) -> int | None:
    """Return the store's size, or None if its pages are lost. The caller has the folder's lock."""
    if any(map(_is_locked, (folder / "owners").glob("*"))):
        raise BlockingIOError(
            errno.EAGAIN, "an older hicache has it open; it is migrated once the last of those has stopped"
        )
    # Format 1 never syncs its index while it is open, so it is void if the machine has restarted since.
    if state in ("clean", _boot()) and (size_bytes := _native.write_catalog_of_format_1(os.fsencode(folder))):
        return size_bytes
    (folder / "catalog").unlink(missing_ok=True)
    if state != "new":
        _log.warning("the store in %s starts empty: its index may be damaged", folder)
    return None


def remove_leftovers(folder: Path) -> None:
    shutil.rmtree(folder / "owners", ignore_errors=True)
    for name in ("index-lock", "index.new-lock"):
        (folder / name).unlink(missing_ok=True)


def _is_locked(path: Path) -> bool:
    with suppress(FileNotFoundError), path.open("rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def _boot() -> str:
    try:
        return "boot " + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        import psutil

        return f"boot {psutil.boot_time():.0f}"
