"""`hicache.json`, which says what a folder is. It is replaced in one step, under the folder's lock."""

import json
import os
import struct
from dataclasses import dataclass
from pathlib import Path

from hicache.errors import InputError
from hicache.tiers.stores.disk.syncing import sync_file

FORMAT = 2
SIZES_BYTES = range(1 << 20, (1 << 50) + 1)

_NAME = "hicache.json"
_STORE_FILES = ("pages", "index", "owners", "catalog", "models")
_FEATURES = {"pool": "readers", "stripes": "pages.[1-7]"}
"""Each with the files that tell of it when the header is lost."""
_STRIPED_FILES = 8
_CATALOG_HEAD = struct.Struct("<16sQ")
_CATALOG_MAGIC = b"hicache 2".ljust(16, b"\0")


@dataclass(frozen=True)
class Header:
    size_bytes: int
    is_damaged: bool = False
    """The file is lost, and the size is the catalog's copy."""
    features: tuple[str, ...] = ()

    @property
    def page_files(self) -> list[str]:
        count = _STRIPED_FILES if "stripes" in self.features else 1
        return ["pages", *(f"pages.{number}" for number in range(1, count))]


@dataclass(frozen=True)
class HeaderOfFormat1:
    state: str
    features: tuple[str, ...] = ()


def read_header(folder: Path) -> Header | HeaderOfFormat1 | None:
    """None in a folder that is no store yet. Refuses what is not ours, or is newer than we are."""
    taken = [name for name in _STORE_FILES if (folder / name).exists()]
    try:
        fields = json.loads((folder / _NAME).read_bytes())
        version = fields["format"]
        if version == 1:
            return HeaderOfFormat1(str(fields.get("state")))
        if version != FORMAT:
            raise _too_new(folder, f"has format {version!r}, and this hicache knows only 1 and {FORMAT}")
        if not all(feature in _FEATURES for feature in fields["features"]):
            raise _too_new(folder, f"uses {fields['features']!r}, which this hicache does not know")
        size_bytes = fields["size_bytes"]
        if isinstance(size_bytes, int) and size_bytes in SIZES_BYTES:
            return Header(size_bytes, features=tuple(fields["features"]))
    except FileNotFoundError:
        if not taken:
            return None
        if not _size_in_catalog(folder):
            raise InputError(
                f"{folder} is no hicache store, but holds {taken[0]!r}; use an empty folder"
            ) from None
    except InputError:
        raise
    except (ValueError, TypeError, KeyError):
        pass
    if size_bytes := _size_in_catalog(folder):
        features = tuple(feature for feature, files in _FEATURES.items() if any(folder.glob(files)))
        return Header(size_bytes, is_damaged=True, features=features)
    raise DamagedHeaderError(f"{folder / _NAME} is damaged; delete the folder")


class DamagedHeaderError(OSError):
    """Nothing says whose the files are, so they are left alone, and the cache runs without the store."""


def write_header(folder: Path, size_bytes: int, features: tuple[str, ...]) -> Header:
    draft = folder / f"{_NAME}.new"
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        json.dump({"format": FORMAT, "size_bytes": size_bytes, "features": features}, file)
    sync_file(draft)
    draft.replace(folder / _NAME)
    sync_file(folder)
    return Header(size_bytes, features=features)


def _too_new(folder: Path, reason: str) -> InputError:
    return InputError(
        f"the store in {folder} {reason}; it was left untouched: upgrade hicache, or use another folder"
    )


def _size_in_catalog(folder: Path) -> int | None:
    try:
        with (folder / "catalog").open("rb") as file:
            magic, size_bytes = _CATALOG_HEAD.unpack(file.read(_CATALOG_HEAD.size))
    except (OSError, struct.error):
        return None
    return size_bytes if magic == _CATALOG_MAGIC and size_bytes in SIZES_BYTES else None
