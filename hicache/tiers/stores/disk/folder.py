"""The disk store's folder: its files, its locks, and what is checked or repaired when it is opened.

Each process that has the folder open is an *owner*, and locks a file under `owners/` for as long as it
lives. Opening, closing and every change of the index happen under `lock`. Only a sole owner resizes or
resets the store. The index is never synced while it is open, so it is trusted after an unclean end only if
the machine has not restarted since.
"""

import fcntl
import json
import logging
import os
import secrets
import time
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path

import lmdb
import psutil

from hicache.errors import InputError
from hicache.tiers.stores.disk.index import DiskIndex

FORMAT = 1
_HEADER = "hicache.json"
_OPEN_TIMEOUT_S = 60.0  # Another process may be resizing.
_LARGEST_DEFAULT_BYTES = 100 << 30

_log = logging.getLogger("hicache")


class Folder:
    """Used by one thread at a time."""

    def __init__(self, path: Path, size_bytes: int | None, timeout_s: float = _OPEN_TIMEOUT_S) -> None:
        self.path = path
        self.owner = secrets.token_hex(8)
        path.mkdir(0o700, parents=True, exist_ok=True)
        self._read_header()
        with ExitStack() as self._files:
            self._lock = self._open("lock")
            with self.locked(timeout_s):
                if (header := self._read_header()) is None:
                    self._write_header("new")
                (path / "owners").mkdir(0o700, exist_ok=True)
                alone = not self._other_owners()
                fcntl.flock(self._open(f"owners/{self.owner}"), fcntl.LOCK_EX)
                self.pages = self._open("pages")
                if alone:
                    self._take_over(header, size_bytes)
                else:
                    self._open_index()
                self._files.callback(lambda: self.index.close())
            self._files = self._files.pop_all()

    @contextmanager
    def locked(self, timeout_s: float) -> Iterator[None]:
        """Unlike LMDB's own lock, this one gives up on a process that is frozen while it holds it."""
        deadline = time.monotonic() + timeout_s
        while not _try_lock(self._lock):
            if time.monotonic() > deadline:
                raise TimeoutError(f"another process has held {self.path / 'lock'} for {timeout_s:g} s")
            time.sleep(0.0005)
        try:
            yield
        finally:
            fcntl.flock(self._lock, fcntl.LOCK_UN)

    def is_alive(self, owner: str) -> bool:
        path = self.path / "owners" / owner
        with suppress(FileNotFoundError), path.open("rb") as file:
            if not _try_lock(file.fileno()):
                return True
            path.unlink()
        return False

    def is_deleted(self) -> bool:
        return os.fstat(self.pages).st_nlink == 0

    def mark_damaged(self) -> None:
        """Have the next sole owner start afresh."""
        self._write_header("damaged")

    def close(self, timeout_s: float) -> None:
        with self._files, suppress(OSError, InputError, lmdb.Error), self.locked(timeout_s):
            (self.path / "owners" / self.owner).unlink()
            if not self._other_owners() and self._read_header() == _boot():
                self.index.sync()
                self._write_header("clean")

    def abandon(self) -> None:
        """Close the files and change nothing. After a fork, the child's copies would keep the locks alive."""
        self._files.close()

    def _open(self, name: str) -> int:
        fd = os.open(self.path / name, os.O_RDWR | os.O_CREAT, 0o600)
        self._files.callback(os.close, fd)
        return fd

    def _other_owners(self) -> list[str]:
        return [file.name for file in (self.path / "owners").iterdir() if self.is_alive(file.name)]

    def _read_header(self) -> str | None:
        """The state of the index, or None in a folder that is no store yet. Refuses what is not ours."""
        taken = [name for name in ("pages", "index", "owners") if (self.path / name).exists()]
        try:
            header = json.loads((self.path / _HEADER).read_bytes())
            version, state = header["format"], str(header.get("state"))
        except FileNotFoundError:
            if taken:
                raise InputError(
                    f"{self.path} is no hicache store, but holds {taken[0]!r}; use an empty folder"
                ) from None
            return None
        except (ValueError, TypeError, KeyError):
            raise InputError(f"{self.path / _HEADER} is damaged; delete the folder") from None
        if version != FORMAT:
            raise InputError(
                f"the store in {self.path} has format {version!r}, and this hicache knows only {FORMAT}; "
                "it was left untouched: upgrade hicache, or use another folder"
            )
        return state

    def _write_header(self, state: str) -> None:
        draft = self.path / f"{_HEADER}.new"
        with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
            json.dump({"format": FORMAT, "state": state}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(self.path / _HEADER)
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def _open_index(self) -> None:
        self.index = DiskIndex(self.path / "index")

    def _take_over(self, state: str | None, size_bytes: int | None) -> None:
        trusted = state in ("clean", _boot())
        if trusted:
            if state == "clean":
                self._write_header(_boot())
            try:
                self._open_index()
            except lmdb.Error:
                trusted = False
        if not trusted:
            if state not in (None, "new"):
                _log.warning("the store in %s starts empty: its index may be damaged", self.path)
            self._reset(size_bytes)
            self._write_header(_boot())
        elif size_bytes not in (None, self.index.size_bytes):
            self._resize(size_bytes)

    def _reset(self, size_bytes: int | None) -> None:
        os.ftruncate(self.pages, 0)
        for name in ("index", "index-lock", "index.new"):
            (self.path / name).unlink(missing_ok=True)
        if size_bytes is None:
            size_bytes = max(
                1 << 20, min(_LARGEST_DEFAULT_BYTES, psutil.disk_usage(str(self.path)).free // 2)
            )
        self.index = DiskIndex(self.path / "index", size_bytes)

    def _resize(self, size_bytes: int) -> None:
        """Keep the objects that lie inside the new size, in a new index: an index file never shrinks."""
        draft = self.path / "index.new"
        with closing(self.index) as old:
            draft.unlink(missing_ok=True)
            with closing(DiskIndex(draft, size_bytes)) as new:
                end = new.adopt(old)
        (self.path / "index.new-lock").unlink()
        draft.replace(self.path / "index")
        os.ftruncate(self.pages, end)
        self._open_index()


def _try_lock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _boot() -> str:
    try:
        return "boot " + Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    except OSError:
        return f"boot {psutil.boot_time():.0f}"
