"""A digest of a model's files, which changes whenever they do."""

import contextlib
import hashlib
import json
import time
from pathlib import Path

__all__ = ["Stamps", "digest", "stamps"]

Stamps = dict[Path, tuple[int, ...]]

_SETTINGS = ("config.json", "*quant*.json", "adapter_*", "*.py")
_WEIGHTS = ("*.safetensors*", "*model*.bin", "*.gguf", "*.pt", "*.pth")
# Two writes in one tick of the file system's clock leave the same times, so young files are hashed anew.
_SETTLED_S = 2


def stamps(model: Path) -> Stamps:
    """For each file that decides what a model computes, numbers that any write to it changes.

    `model` is a folder or a single file. The result is empty if there are no weights.
    """
    files = {model, *(file for pattern in _WEIGHTS for file in model.glob(pattern))}
    if any(file.is_file() for file in files):
        files |= {file for pattern in _SETTINGS for file in model.glob(pattern)}
    stats = {file: file.stat() for file in sorted(files) if file.is_file()}
    return {file: (s.st_dev, s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for file, s in stats.items()}


def digest(files: Stamps) -> str:
    """A digest of the names and contents of `stamps(model)`, wherever the model is."""
    parts = [(file.name, _file_digest(file, stamp)) for file, stamp in files.items()]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def _file_digest(file: Path, stamp: tuple[int, ...]) -> str:
    """Hashing takes a second per gigabyte, so the digests of large files are remembered."""
    import platformdirs  # A model that was made in memory runs without it.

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
