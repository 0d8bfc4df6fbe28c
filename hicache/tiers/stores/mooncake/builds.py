"""Which of Mooncake's builds to install. Each is a package of its own, and all write the same files."""

import re
from importlib.metadata import distributions

_PACKAGE = "mooncake-transfer-engine"
_OLDEST = "0.3.13"
_SYSTEM_PACKAGES = "apt-get install ibverbs-providers libibverbs1 libnuma1 libcurl4"


def way_out() -> str:
    """What to run when Mooncake cannot be loaded. It never puts one build over another."""
    names = {re.sub(r"[_.]", "-", (package.name or "").lower()) for package in distributions()}
    installed = sorted(name for name in names if name.startswith(_PACKAGE))
    fitting = _fitting_build()
    install = f"pip install '{fitting}>={_OLDEST}'"
    if not installed:
        return f"run {install}, and {_SYSTEM_PACKAGES}"
    replace = f"pip uninstall {' '.join(installed)} && {install}"
    if len(installed) > 1:
        return f"{' and '.join(installed)} have overwritten each other's files, so run {replace}"
    libraries = f"{installed[0]} is installed, so run {_SYSTEM_PACKAGES}"
    return libraries if installed == [fitting] else f"{libraries}; if it is for other hardware, run {replace}"


def _fitting_build() -> str:
    """The build that an engine on this machine would want too. One for a GPU needs the driver to load."""
    import torch  # Only here, since `hicache-store` starts without it.

    if not torch.cuda.is_available():
        return f"{_PACKAGE}-non-cuda"
    if not torch.version.cuda:
        return f"{_PACKAGE}-rocm"
    return _PACKAGE if int(torch.version.cuda.partition(".")[0]) < 13 else f"{_PACKAGE}-cuda13"
