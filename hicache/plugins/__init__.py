"""What the plugins share: the checks at start, and a model's identity. Nothing here imports an engine."""

import contextlib
import logging
import re
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from concurrent.futures import Future
from importlib import metadata
from pathlib import Path

import psutil

from hicache import InputError
from hicache.identity import digest, stamps
from hicache.plugins.interfaces import mismatches, override_mismatches

_CLOCK_ERROR_S = 2  # A process's start is known to about a second. No engine reads weights that early.

logger = logging.getLogger("hicache")


def require_engine(package: str, *tested: str, relies_on: Collection[str] = ()) -> None:
    """Refuse an engine that we cannot serve. Call it before importing from the engine.

    `tested` are the supported releases, oldest first. "0.36" stands for every 0.36.x. An older release is
    refused. A newer one is tried, with a warning, if it has all of `relies_on`: see `interfaces.mismatches`.
    A plugin that lists nothing there serves only `tested`.
    """
    try:
        version = metadata.version(package)
    except metadata.PackageNotFoundError:
        raise _refusal(package, tested, f"{package} is not installed") from None
    if _is_tested(version, tested):
        return
    if not relies_on or _numbers(version) < _numbers(tested[0]):
        raise _refusal(package, tested, f"{package} {version} is installed")
    _require_none(package, tested, mismatches(relies_on))
    logger.warning(
        "hicache is tested with %s %s. It tries %s, which has all the names that it uses",
        *(package, " and ".join(tested), version),
    )


def require_subclass(package: str, *tested: str, ours: type) -> None:
    """Refuse a release outside `tested` that would call `ours`, a subclass of its own, in a new way."""
    if not _is_tested(metadata.version(package), tested):
        _require_none(package, tested, override_mismatches(ours))


def _numbers(version: str) -> tuple[int, ...]:
    """(0, 37, 1) for "0.37.1rc2+cu130"."""
    release = re.match(r"\d+(\.\d+)*", version)
    return tuple(map(int, release[0].split("."))) if release else ()


def _is_tested(version: str, tested: Sequence[str]) -> bool:
    return any(_numbers(version)[: len(series)] == series for series in map(_numbers, tested))


def _require_none(package: str, tested: Sequence[str], found: Sequence[str]) -> None:
    if found:
        raise _refusal(package, tested, f"in {package} {metadata.version(package)}, {'; '.join(found)}")


def _refusal(package: str, tested: Sequence[str], reason: str) -> InputError:
    return InputError(
        f"{reason}, and this hicache serves {package} {' and '.join(tested)}; "
        f"run pip install '{package}=={tested[-1]}.*'"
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
    return _vouch(model, revision, given, where, download_dir)()


def start_weights_identity(
    model: str, *, revision: str | None, given: object, where: str, download_dir: str | None = None
) -> Future[str]:
    """`weights_identity`, with the hashing in the background, where it does not hold up an exit either.

    What is wrong from the start is raised at once. The future raises `InputError` if the files change while
    they are read, and `OSError` if they cannot be read.
    """
    return in_background(_vouch(model, revision, given, where, download_dir), is_quick=given is not None)


def in_background(compute: Callable[[], str], *, is_quick: bool) -> Future[str]:
    """Compute an identity in a thread of its own, or else at once."""
    future: Future[str] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(compute())
        except Exception as error:
            future.set_exception(error)

    if is_quick:
        run()
    else:
        threading.Thread(target=run, name="hicache-identity", daemon=True).start()
    return future


def _vouch(
    model: str, revision: str | None, given: object, where: str, download_dir: str | None
) -> Callable[[], str]:
    """Make the quick checks, and return the slow rest."""
    way_out = f'set "identity" in {where} to a name that changes whenever the weights do'
    if given is not None:
        if not isinstance(given, str) or not given.strip():
            raise InputError(f"identity is {given!r}; {way_out}")
        return lambda: given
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

    def compute() -> str:
        identity = digest(files)
        if stamps(path) != files:
            raise InputError(
                f"the files of {model!r} changed while they were read; start again, or {way_out}"
            )
        return identity

    return compute


def _snapshot(name: str, revision: str | None, download_dir: str | None) -> Path | None:
    import huggingface_hub

    with contextlib.suppress(ValueError):
        config = huggingface_hub.try_to_load_from_cache(name, "config.json", download_dir, revision)
        return Path(config).parent if isinstance(config, str) else None
    return None
