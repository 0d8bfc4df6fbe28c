"""Opens a disk store's folder: what is created, migrated, resized or repaired before its first use.

All of it happens under the folder's lock. LMDB never sees an index that was not just built or just checked: a
process that opens the folder alone builds one from the catalog, and one that joins others checks theirs.
"""

import errno
import logging
import os
import shutil
import time
from contextlib import closing
from importlib import import_module
from pathlib import Path

from hicache.errors import InputError
from hicache.tiers import _native
from hicache.tiers.stores.disk import migration
from hicache.tiers.stores.disk.header import SIZES_BYTES, Header, HeaderOfFormat1, read_header, write_header

_LARGEST_DEFAULT_BYTES = 100 << 30
_LEAST_STRIPED_BYTES = 1 << 30  # A smaller store is full within a second, however it is written.

_log = logging.getLogger("hicache")


class Medium:
    """What a folder's pages lie on. This is a disk, and pool.py has shared memory."""

    features: tuple[str, ...] = ()
    """Those that every folder on it has."""

    def features_of_new(self, size_bytes: int) -> tuple[str, ...]:
        return self.features or (("stripes",) if size_bytes >= _LEAST_STRIPED_BYTES else ())

    def default_size(self, path: Path) -> int:
        return max(SIZES_BYTES.start, min(_LARGEST_DEFAULT_BYTES, shutil.disk_usage(path).free // 2))

    def check_size(self, path: Path, size_bytes: int) -> None:
        """A disk store grows as it fills, and stops where the disk ends."""

    def prepare(self, path: Path, before: Header | None, header: Header) -> _native.PoolMapping | None:
        """Make the page file ready, under the folder's lock. `before` is the header that this start found."""
        return None


def open_folder(
    path: Path, size_bytes: int | None, timeout_s: float, medium: Medium, tenant_share: float
) -> _native.DiskFolder:
    """`InputError` says that it can never be opened, and `OSError` that it cannot be opened now."""
    _load_lmdb()
    if medium.features and not path.exists():  # A pool that is refused leaves no folder.
        medium.check_size(path, size_bytes or medium.default_size(path))
    path.mkdir(0o700, parents=True, exist_ok=True)
    _read_own_header(path, medium)  # What is refused gets no lock file.
    deadline = time.monotonic() + timeout_s
    while not (folder := _try_to_open(path, size_bytes, timeout_s, medium, tenant_share)):
        if time.monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, f"a write to {path} has not ended in {timeout_s:g} s")
        time.sleep(0.002)
    return folder


def require_store(path: Path) -> None:
    """Refuses a folder that opening would create or migrate."""
    header = read_header(path) if path.is_dir() else None
    if header is None:
        raise InputError(f"there is no store in {path}; give the URL that the servers were given")
    if isinstance(header, HeaderOfFormat1):
        raise InputError(
            f"the store in {path} has format 1, and was left untouched; "
            "start a server on it once, which migrates it, or delete the folder"
        )


def _try_to_open(
    path: Path, size_bytes: int | None, timeout_s: float, medium: Medium, tenant_share: float
) -> _native.DiskFolder | None:
    """None if the index must be built, and the writes that began under the old one have yet to end."""
    with closing(_native.DiskLocks(os.fsencode(path))) as locks:
        locks.lock(timeout_s)
        alone = locks.join()
        before = _read_own_header(path, medium)
        header = _settle_header(path, before, size_bytes, alone, medium)
        mapping = medium.prepare(path, before if isinstance(before, Header) else None, header)
        index = path / "index"
        if alone:
            migration.remove_leftovers(path)
            index.unlink(missing_ok=True)
        elif index.exists() and not _native.is_lmdb_sound(os.fsencode(index)):
            _log.warning("the index in %s is damaged, and is built anew", path)
            index.unlink(missing_ok=True)
        if not index.exists() and locks.is_anyone_writing():
            return None
        page_files = [os.fsencode(path / name) for name in header.page_files]
        try:
            folder = _native.DiskFolder(
                os.fsencode(path), page_files, header.size_bytes, locks, timeout_s, mapping, tenant_share
            )
        except _native.DiskDamagedError:
            index.unlink(missing_ok=True)
            raise
        finally:
            locks.unlock()  # On an earlier way out, closing does that.
    if size_bytes not in (None, header.size_bytes):
        _log.warning("the store in %s is in use, and keeps its size of %d bytes", path, header.size_bytes)
    return folder


def _read_own_header(path: Path, medium: Medium) -> Header | HeaderOfFormat1 | None:
    header = read_header(path)
    if header is None:
        return None
    is_pool = "pool" in header.features
    if is_pool != ("pool" in medium.features):
        kind, scheme = ("pool", "shm") if is_pool else ("disk store", "disk")
        raise InputError(f"{path} holds a {kind}; open it as {scheme}://{path}, or use another folder")
    return header


def _settle_header(
    path: Path, header: Header | HeaderOfFormat1 | None, size_bytes: int | None, alone: bool, medium: Medium
) -> Header:
    """Leave a whole header of today's format. Only a process that is alone changes the size."""
    if isinstance(header, HeaderOfFormat1):
        old_size_bytes = migration.write_catalog(path, header.state)
        size_bytes = size_bytes or old_size_bytes
    elif header and not (alone and size_bytes):
        size_bytes = header.size_bytes
    size_bytes = size_bytes or medium.default_size(path)
    if alone or not header:  # Otherwise it fitted for whoever made it, whose limits may be others.
        medium.check_size(path, size_bytes)
    # The pages of a folder stay where they lie, so it keeps the features that it was made with.
    features = header.features if header else medium.features_of_new(size_bytes)
    settled = Header(size_bytes, features=features)
    return settled if header == settled else write_header(path, size_bytes, features)


def _load_lmdb() -> None:
    """Imported late, like psutil, so that a cache with no disk or pool runs where they are not installed."""
    lmdb, library = import_module("lmdb"), import_module("lmdb.cpython").__file__
    if not _native.load_lmdb(os.fsencode(library or "")):
        raise InputError(
            f"the disk store cannot use lmdb {lmdb.__version__} in {library}, which does not offer LMDB 0.9; "
            "install its wheel: pip install --force-reinstall --only-binary lmdb 'lmdb==3.0.*'"
        )
