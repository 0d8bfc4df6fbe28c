"""The adapters in a folder, by name. The folder is asked anew each time, so adapters may come and go."""

import functools
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeAlias

import numpy as np

from hicache import HiCacheError, InputError
from hicache.engine.adapters.adapter import Adapter
from hicache.engine.adapters.files import CONFIG, WEIGHTS, Pair, digest_of, read_pairs
from hicache.engine.adapters.targets import targets_of
from hicache.engine.model.loading import Model

_MOST_BYTES = {CONFIG: 1 << 20, WEIGHTS: 4 << 30}
_MOST_KNOWN = 1 << 15
# Two writes in one tick of the file system's clock leave the same times, so young files are read anew.
_SETTLED_S = 2

_Stamps: TypeAlias = tuple[tuple[int, ...], ...]


class Adapters:
    """Each folder directly in `folder` is a peft LoRA adapter of `model`. Safe from any thread."""

    def __init__(self, model: Model, folder: str | os.PathLike[str]) -> None:
        if not isinstance(model, Model):
            raise InputError(
                f"model is of type {type(model).__name__}; call Adapters(load_model(name), folder)"
            )
        self._folder = checked_folder(folder)
        if not model.spec.token_bytes:
            raise InputError(
                f"model {model.name!r} keeps no pages, which adapters' weights would share; "
                "merge the adapter into it, and serve that"
            )
        self._targets = targets_of(model)
        self._known = functools.lru_cache(_MOST_KNOWN)(self._describe)

    def __contains__(self, name: object) -> bool:
        # Only a plain name is joined to the folder's path, and one that begins with a dot is still arriving.
        if not (isinstance(name, str) and name.isprintable()) or name[:1] in ("", ".") or "/" in name:
            return False
        return os.path.lexists(self._folder / name / CONFIG) and _is_within(self._folder / name, self._folder)

    def names(self) -> list[str]:
        """Of all that look like adapters. Only `open` tells whether one can be served."""
        try:
            return sorted(path.name for path in self._folder.iterdir() if path.name in self)
        except OSError:
            return []

    def open(self, name: str) -> Adapter:
        """The adapter as it is now. Its files are read only if they are new, or have changed."""
        if name not in self:
            raise InputError(f"adapter is {name!r:.128}, but the folder has none of that name; see names()")
        with _refusing(name):
            stamps = _stamps(self._folder, name)
            is_settled = time.time() - max(stamp[-1] for stamp in stamps) / 1e9 > _SETTLED_S
            return (self._known if is_settled else self._describe)(name, stamps)

    def _describe(self, name: str, stamps: _Stamps) -> Adapter:
        pairs = read_pairs(self._folder / name, self._targets)
        if _stamps(self._folder, name) != stamps:
            raise InputError("its files changed while they were read; ask again")
        ranks = np.zeros(len(self._targets.layers), np.int32)
        ranks[list(pairs)] = [len(pair.down) for pair in pairs.values()]
        digest = digest_of(pairs, self._targets)
        return Adapter(name, digest, self._targets, ranks, lambda: self._read(name, digest))

    def _read(self, name: str, digest: str) -> dict[int, Pair]:
        with suppress(InputError, OSError):
            _stamps(self._folder, name)
            pairs = read_pairs(self._folder / name, self._targets)
            if digest_of(pairs, self._targets) == digest:
                return pairs
        raise HiCacheError(f"adapter {name!r} was changed or removed before it was loaded; ask again")


def checked_folder(folder: str | os.PathLike[str]) -> Path:
    if not isinstance(folder, str | os.PathLike):
        raise InputError(f'folder is of type {type(folder).__name__}; call Adapters(model, "a folder")')
    path = Path(os.path.expanduser(folder)).absolute()  # noqa: PTH111
    if not (os.fspath(folder) and os.path.isdir(path) and os.access(path, os.R_OK | os.X_OK)):  # noqa: PTH112
        raise InputError(f"the adapters' folder {os.fspath(folder)!r} is no readable folder; make it first")
    if (path / CONFIG).exists():
        raise InputError(f"the adapters' folder {os.fspath(folder)!r} is an adapter itself; give its parent")
    return path


def _is_within(path: Path, folder: Path) -> bool:
    return Path(os.path.realpath(path)).is_relative_to(os.path.realpath(folder))


def _stamps(folder: Path, name: str) -> _Stamps:
    """Numbers that any write to the adapter's files changes. It raises unless they are fit to be read."""
    stamps = []
    for file, most_bytes in _MOST_BYTES.items():
        path = folder / name / file
        if not _is_within(path, folder):
            raise InputError(f"its {file} is a link that leads out of the adapters' folder; copy the file in")
        if not path.exists():
            raise InputError(f"it has no {file}; save it with save_pretrained, as safetensors")
        status = path.stat()
        if not stat.S_ISREG(status.st_mode) or status.st_size > most_bytes:
            raise InputError(f"its {file} must be a plain file of at most {most_bytes >> 20:,} MiB")
        stamps.append((status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return tuple(stamps)


@contextmanager
def _refusing(name: str) -> Iterator[None]:
    """The message may go to a client, so it has no path."""
    try:
        yield
    except InputError as error:
        raise InputError(f"adapter {name!r} cannot be served: {error}") from None
    except OSError as error:
        raise InputError(f"adapter {name!r} cannot be read: {error.strerror}") from None
