"""How much memory this process may take, within the limits of its container."""

import re
from collections.abc import Iterator
from pathlib import Path

_ROOT = Path("/")


def free_host_bytes() -> int:
    """Within the limits of this process's container."""
    return total_and_free_bytes()[1]


def total_and_free_bytes() -> tuple[int, int]:
    """Within every control group that this process is in."""
    kibibytes = dict(re.findall(r"^(\w+): +(\d+) kB", (_ROOT / "proc/meminfo").read_text(), re.M))
    total, free = int(kibibytes["MemTotal"]) << 10, int(kibibytes["MemAvailable"]) << 10
    for limit, used in _cgroup_limits():
        total, free = min(total, limit), min(free, max(0, limit - used))
    return total, free


def _cgroup_limits() -> Iterator[tuple[int, int]]:
    """Each limit, and its use less the file cache, which the kernel gives back."""
    for line in _read(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers:
            mount, limit_file, used_file, stat = "", "memory.max", "memory.current", ""
        elif "memory" in controllers.split(","):
            mount, stat = "memory", "total_"
            limit_file, used_file = "memory.limit_in_bytes", "memory.usage_in_bytes"
        else:
            continue
        group = Path(path.lstrip("/"))
        for level in (group, *group.parents):
            folder = _ROOT / "sys/fs/cgroup" / mount / level
            if (limit := _read(folder / limit_file)).isdecimal():
                cached = re.findall(rf"^{stat}(?:in)?active_file (\d+)", _read(folder / "memory.stat"), re.M)
                yield int(limit), max(0, int(_read(folder / used_file) or 0) - sum(map(int, cached)))


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
