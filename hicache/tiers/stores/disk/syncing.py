"""Brings a store's changes to the disk within a minute, in a thread that no call waits for.

The order in which blocks arrive does not matter, since each entry and each page has its own checksum.
"""

import os
import threading
from contextlib import suppress
from pathlib import Path

INTERVAL_S = 20.0


def sync_file(path: Path) -> None:
    fd = os.open(path, os.O_RDONLY)
    try:
        os.fsync(fd)
    finally:
        os.close(fd)


class Syncer:
    """Its thread lives only while there are changes to sync. Safe from several threads."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._lock = threading.Lock()
        self._hurry = threading.Event()
        self._thread: threading.Thread | None = None
        self._changed = False

    def note_change(self) -> None:
        if self._changed:
            return
        with self._lock:
            if self._thread is None:
                thread = threading.Thread(target=self._run, name="hicache-disk-sync", daemon=True)
                thread.start()
                self._thread = thread
            self._changed = True

    def close(self, timeout_s: float) -> None:
        """Sync now. What takes longer than the timeout goes on in the background."""
        self._hurry.set()
        if thread := self._thread:
            thread.join(timeout_s)

    def _run(self) -> None:
        while self._is_needed():
            self._hurry.wait(INTERVAL_S)
            self._changed = False
            for path in (*sorted(self._folder.glob("pages*")), self._folder / "catalog", self._folder):
                with suppress(OSError):  # A block that did not arrive fails its checksum.
                    sync_file(path)

    def _is_needed(self) -> bool:
        with self._lock:
            if not self._changed:
                self._thread = None
            return self._changed
