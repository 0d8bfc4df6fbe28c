"""A model's files: finding them, and a digest that changes whenever they do."""

import contextlib
import hashlib
import json
import time
from pathlib import Path

import huggingface_hub
import platformdirs

from hicache import InputError

_DOWNLOADS = ["*.json", "*.jinja", "*.txt", "tokenizer.model", "model*.safetensors"]
# Two writes in one tick of the file system's clock leave the same times, so young files are hashed anew.
_SETTLED_S = 2


def find_folder(name: str) -> Path:
    """The folder `name`, or that hub model's. The hub is only asked for what has not been downloaded."""
    folder = Path(name).expanduser()
    if not folder.is_dir():
        if folder.exists() or name.startswith(("/", ".", "~")):
            raise InputError(f"model {name!r} is not a folder; give a folder with config.json, or a hub name")
        with contextlib.suppress(OSError, ValueError, KeyError):
            folder = Path(
                huggingface_hub.snapshot_download(name, allow_patterns=_DOWNLOADS, local_files_only=True)
            )
            if not _missing(folder):
                return folder
        try:
            folder = Path(huggingface_hub.snapshot_download(name, allow_patterns=_DOWNLOADS))
        except Exception as error:
            reason = str(error).partition("\n")[0]
            raise InputError(
                f"model {name!r} is neither a folder nor available from the hub: {reason}"
            ) from error
    if missing := _missing(folder):
        raise InputError(
            f"model {name!r} has no {missing}; it needs a config and weights in safetensors files"
        )
    return folder


def stamps(folder: Path) -> dict[Path, tuple[int, ...]]:
    """For each file that decides what the model computes, numbers that any write to it changes."""
    files = sorted([*folder.glob("*.safetensors*"), *folder.glob("adapter_*"), folder / "config.json"])
    stats = {file: file.stat() for file in files if file.is_file()}
    return {file: (s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()}


def digest(files: dict[Path, tuple[int, ...]]) -> str:
    """A digest of the names and contents of `stamps(folder)`, wherever the folder is."""
    parts = [(file.name, _file_digest(file, stamp)) for file, stamp in files.items()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _missing(folder: Path) -> str | None:
    weights = ["model.safetensors"]
    with contextlib.suppress(OSError, ValueError, KeyError):
        weights = sorted(
            json.loads((folder / "model.safetensors.index.json").read_bytes())["weight_map"].values()
        )
    return next((name for name in ("config.json", *weights) if not (folder / name).is_file()), None)


def _file_digest(file: Path, stamp: tuple[int, ...]) -> str:
    """Hashing takes a second per gigabyte, so the digests of large files are remembered."""
    note = (
        platformdirs.user_cache_path("hicache")
        / "digests"
        / hashlib.sha256(bytes(file.resolve())).hexdigest()
    )
    with contextlib.suppress(OSError, ValueError, TypeError):
        known_stamp, known = json.loads(note.read_bytes())
        if tuple(known_stamp) == stamp:
            return str(known)
    settled = time.time() - stamp[-1] / 1e9 > _SETTLED_S
    with file.open("rb") as content:
        result = hashlib.file_digest(content, "sha256").hexdigest()
    if settled and stamp[2] >= 16 << 20:
        with contextlib.suppress(OSError):
            note.parent.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            note.parent.mkdir(exist_ok=True)
            note.write_text(json.dumps([stamp, result]))
    return result
