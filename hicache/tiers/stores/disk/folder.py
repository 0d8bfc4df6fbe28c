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

import lmdb

from hicache.errors import InputError
from hicache.tiers import _native
from hicache.tiers.stores.disk import migration
from hicache.tiers.stores.disk.header import SIZES_BYTES, Header, HeaderOfFormat1, read_header, write_header

_LARGEST_DEFAULT_BYTES = 100 << 30

_log = logging.getLogger("hicache")


def open_folder(path: Path, size_bytes: int | None, timeout_s: float) -> _native.DiskFolder:
    """`InputError` says that it can never be opened, and `OSError` that it cannot be opened now."""
    _load_lmdb()
    path.mkdir(0o700, parents=True, exist_ok=True)
    read_header(path)  # What is refused gets no lock file.
    deadline = time.monotonic() + timeout_s
    while not (folder := _try_to_open(path, size_bytes, timeout_s)):
        if time.monotonic() > deadline:
            raise TimeoutError(errno.ETIMEDOUT, f"a write to {path} has not ended in {timeout_s:g} s")
        time.sleep(0.002)
    return folder


def _try_to_open(path: Path, size_bytes: int | None, timeout_s: float) -> _native.DiskFolder | None:
    """None if the index must be built, and the writes that began under the old one have yet to end."""
    with closing(_native.DiskLocks(os.fsencode(path))) as locks:
        locks.lock(timeout_s)
        alone = locks.join()
        header = _settle_header(path, size_bytes, alone)
        index = path / "index"
        if alone:
            migration.remove_leftovers(path)
            index.unlink(missing_ok=True)
        elif index.exists() and not _native.is_lmdb_sound(os.fsencode(index)):
            _log.warning("the index in %s is damaged, and is built anew", path)
            index.unlink(missing_ok=True)
        if not index.exists() and locks.is_anyone_writing():
            return None
        try:
            folder = _native.DiskFolder(os.fsencode(path), header.size_bytes, locks, timeout_s)
        except _native.DiskDamagedError:
            index.unlink(missing_ok=True)
            raise
        finally:
            locks.unlock()  # On an earlier way out, closing does that.
    if size_bytes not in (None, header.size_bytes):
        _log.warning("the store in %s is in use, and keeps its size of %d bytes", path, header.size_bytes)
    return folder


def _settle_header(path: Path, size_bytes: int | None, alone: bool) -> Header:
    """Leave a whole header of today's format. Only a process that is alone changes the size."""
    header = read_header(path)
    if isinstance(header, HeaderOfFormat1):
        old_size_bytes = migration.write_catalog(path, header.state)
        return write_header(path, size_bytes or old_size_bytes or _default_size(path))
    if header is None:
        return write_header(path, size_bytes or _default_size(path))
    if alone and size_bytes and size_bytes != header.size_bytes:
        return write_header(path, size_bytes)
    return write_header(path, header.size_bytes) if header.is_damaged else header


def _default_size(path: Path) -> int:
    return max(SIZES_BYTES.start, min(_LARGEST_DEFAULT_BYTES, shutil.disk_usage(path).free // 2))


def _load_lmdb() -> None:
    library = import_module("lmdb.cpython").__file__
    if not _native.load_lmdb(os.fsencode(library or "")):
        raise InputError(
            f"the disk store cannot use lmdb {lmdb.__version__} in {library}, which does not offer LMDB 0.9; "
            "install its wheel: pip install --force-reinstall --only-binary lmdb 'lmdb==3.0.*'"
        )
