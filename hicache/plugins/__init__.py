"""What the plugins share: the checks at start, and a model's identity. Nothing here imports an engine."""

import contextlib
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path

import psutil

from hicache import InputError
from hicache.identity import digest, stamps

_CLOCK_ERROR_S = 2  # A process's start is known to about a second. No engine reads weights that early.


def require_engine(package: str, series: str) -> None:
    """Refuse an engine outside `series`, such as "1.0". Call it before importing from the engine."""
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        version = None
    if not f"{version}.".startswith(f"{series}."):
        found = f"{package} {version} is installed" if version else f"{package} is not installed"
        raise InputError(
            f"{found}, and this hicache serves {package} {series}.x; run pip install '{package}=={series}.*'"
        )


def require_known(options: Mapping[str, object], known: Collection[str], where: str) -> None:
    """Refuse a misspelt option, which would else leave its default in force."""
    if unknown := sorted(set(options) - set(known)):
        raise InputError(f"{where} has the unknown option {unknown[0]!r}; use {', '.join(known)}")


def weights_identity(
    model: str, *, revision: str | None, given: object, where: str, download_dir: str | None = None
) -> str:
    """`given`, or else a digest of the files that this process loaded as `model`: a path or a hub name.

    `where` names the setting that takes an "identity", for when no files vouch for the weights.
    """
    way_out = f'set "identity" in {where} to a name that changes whenever the weights do'
    if given is not None:
        if not isinstance(given, str) or not given.strip():
            raise InputError(f"identity is {given!r}; {way_out}")
        return given
    path = Path(model).expanduser()
    if path.exists():
        files = stamps(path)
        started_s = psutil.Process().create_time() + _CLOCK_ERROR_S
        if late := [file for file, stamp in files.items() if stamp[-1] / 1e9 > started_s]:
            raise InputError(f"{late[0]} changed after the engine started; start it again, or {way_out}")
    else:
        # The engine may have downloaded them just now, and a snapshot's files never change.
        path = _snapshot(model, revision, download_dir) or path
        files = stamps(path)
    if not files:
        raise InputError(f"found no weight files for the model {model!r}; {way_out}")
    identity = digest(files)
    if stamps(path) != files:
        raise InputError(f"the files of {model!r} changed while they were read; start again, or {way_out}")
    return identity


def _snapshot(name: str, revision: str | None, download_dir: str | None) -> Path | None:
    import huggingface_hub

    with contextlib.suppress(ValueError):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", download_dir, revision)
        return Path(config).parent if isinstance(config, str) else None
    return None
