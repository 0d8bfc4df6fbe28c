"""Turns the sizes that users write into counts of blocks and rows, and holds them against the memory.

A size is bytes (`1 << 30`, "20GiB"), tokens ("8192tok") or "auto". Counts leave out the null block and row.
"""

import os
from dataclasses import dataclass

import torch

from hicache.errors import InputError, require_type
from hicache.host_memory import free_host_bytes, total_and_free_bytes
from hicache.layout import Layout
from hicache.spec import Paged, require_count
from hicache.units import QUANTITY, format_bytes, parse_bytes, read_bytes

__all__ = ["Sizes", "format_bytes", "free_host_bytes", "parse_bytes", "plan_sizes"]

_GIB = 1 << 30
_MOST_BLOCKS = 2**31 - 2  # Page tables are int32.
_DEFAULT_RUNNING = 256
_RANK_VARIABLES = ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "SLURM_NTASKS_PER_NODE")


@dataclass(frozen=True)
class Sizes:
    device_blocks: int
    host_blocks: int
    max_running: int


def count_blocks(
    layout: Layout, *, device_size: int | str, host_size: int | str, max_running: int | None = None
) -> Sizes:
    """The counts that explicit sizes give, whatever memory this machine has."""
    if max_running is not None:
        require_count("max_running", max_running)
    size_bytes, in_tokens = _size("device_size", device_size, layout)
    row_bytes = layout.spec.state_bytes
    if max_running is None:
        affordable = size_bytes // 4 // row_bytes if row_bytes else _DEFAULT_RUNNING
        max_running = max(1, min(_DEFAULT_RUNNING, affordable))
    rows_bytes = 0 if in_tokens else (max_running + 1) * row_bytes
    device_blocks = _blocks("device_size", device_size, size_bytes, rows_bytes, layout)
    size_bytes, _ = _size("host_size", host_size, layout)
    host_blocks = _blocks("host_size", host_size, size_bytes, 0, layout) if size_bytes else 0
    return Sizes(device_blocks, host_blocks, max_running)


def plan_sizes(
    layout: Layout,
    *,
    device: torch.device,
    device_size: int | str,
    host_size: int | str,
    max_running: int | None = None,
    local_ranks: int = 1,
) -> Sizes:
    """Settle "auto" by the memory that is free now, and refuse sizes that exceed it."""
    total, free = total_and_free_bytes()
    call = 'plan_sizes(Layout(spec, 16), device=torch.device("cpu"), ...)'
    require_type("layout", layout, Layout, call)
    require_type("device", device, torch.device, call)
    require_count("local_ranks", local_ranks, 0)
    ranks = max(local_ranks, _local_ranks())
    # Other ranks may or may not have taken their share yet, so only the total can be divided for certain.
    host_room = min(free, total // ranks)
    on_cpu = device.type == "cpu"
    if on_cpu:
        device_room, device_auto = host_room, min(_GIB, free // ranks // 8)
    else:
        torch.cuda.empty_cache()
        device_room, device_total = torch.cuda.mem_get_info(device)
        # What is held back is for activations and CUDA graphs.
        device_auto = device_room - min(device_room // 2, max(2 * _GIB, device_total // 10))
    if is_auto(device_size):
        device_size = device_auto
    sizes = count_blocks(layout, device_size=device_size, host_size=0, max_running=max_running)
    device_bytes = sizes.device_blocks * layout.block_bytes + sizes.max_running * layout.spec.state_bytes
    _require_room("device_size", device_size, device_bytes, device_room, ranks if on_cpu else 1)
    if on_cpu:
        host_room -= device_bytes
    if is_auto(host_size):
        most = 2 * _GIB if on_cpu else 4 * device_bytes
        host_size = min(most, min(host_room, free // ranks) // (4 if on_cpu else 2))
        if host_size < _page_blocks(layout) * layout.block_bytes:
            host_size = 0
    sizes = count_blocks(layout, device_size=device_size, host_size=host_size, max_running=max_running)
    _require_room("host_size", host_size, sizes.host_blocks * layout.block_bytes, host_room, ranks)
    return sizes


def is_auto(value: object) -> bool:
    return isinstance(value, str) and value.strip().lower() == "auto"


def _size(name: str, value: object, layout: Layout) -> tuple[int, bool]:
    """A size in bytes, and whether it was given in tokens."""
    if is_auto(value):
        raise InputError(f"{name} is 'auto', which needs a device to measure; give bytes or tokens")
    match = QUANTITY.fullmatch(value.lower()) if isinstance(value, str) else None
    if not match or match[2] != "tok" or "." in match[1]:
        return read_bytes(name, value, ", tokens, such as '8192tok', or 'auto'"), False
    tokens = int(match[1])
    if tokens and not layout.spec.token_bytes:
        raise InputError(f"{name} is {value!r}, but this model keeps nothing per token; give bytes")
    if 0 < tokens < layout.page_size:
        raise InputError(f"{name} is {value!r}; give at least one page, '{layout.page_size}tok'")
    return tokens // layout.page_size * _page_blocks(layout) * layout.block_bytes, True


def _page_blocks(layout: Layout) -> int:
    """Blocks in one page of the model or, if it has no pages, in one snapshot."""
    parts = layout.components.values()
    return sum(p.blocks for p in parts if isinstance(p.component, Paged)) or sum(p.blocks for p in parts)


def _blocks(name: str, value: object, size_bytes: int, rows_bytes: int, layout: Layout) -> int:
    blocks = (size_bytes - rows_bytes) // layout.block_bytes
    if blocks < _page_blocks(layout):
        least = _page_blocks(layout) * layout.block_bytes + rows_bytes
        rows = f", {rows_bytes} of them for recurrent state (lower max_running)" if rows_bytes else ""
        raise InputError(f"{name} is {value!r}, too small for one page; give at least {least} bytes{rows}")
    if blocks > _MOST_BLOCKS:
        most = format_bytes(_MOST_BLOCKS * layout.block_bytes)
        raise InputError(f"{name} is {value!r}; give less than {most}, or raise page_size")
    return blocks


def _require_room(name: str, value: object, size_bytes: int, room_bytes: int, ranks: int) -> None:
    if size_bytes > room_bytes:
        whose = f" for each of this host's {ranks} ranks" if ranks > 1 else ""
        raise InputError(
            f"{name} is {value!r}, which takes {format_bytes(size_bytes)}, but only "
            f"{format_bytes(room_bytes)} of memory is free{whose}; give less, or 'auto'"
        )


def _local_ranks() -> int:
    """How many ranks the launcher has put on this host."""
    counts = (os.environ.get(name, "") for name in _RANK_VARIABLES)
    return max(1, next((int(count) for count in counts if count.isdecimal()), 1))
