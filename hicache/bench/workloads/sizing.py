"""Picks tier sizes for a workload, so that the longest request fits but each tier still overflows."""

import torch

from hicache import FullAttention, ModelSpec, SlidingWindow
from hicache.bench.workloads.chats import Workload
from hicache.layout import Layout
from hicache.sizes import plan_sizes

_DEVICE_SHARE = 1 / 10
_CHUNK_TOKENS = 64
_SNAPSHOTS_AT_REST = 2  # At the end of the prompt, and of the reply.
_SNAPSHOTS_IN_USE = 3


def pick_sizes(spec: ModelSpec, device: torch.device, page_size: int, workload: Workload) -> tuple[str, str]:
    """The sizes of the device and host tiers, as a user would write them."""
    layout = Layout(spec, page_size)
    lengths = [workload.lengths(number) for number in range(workload.rounds)]
    longest, clients = max(map(max, lengths)), len(lengths[0])
    working_set = workload.working_set(page_size)
    least = _blocks(layout, longest + page_size, _CHUNK_TOKENS + page_size, _SNAPSHOTS_IN_USE)
    total = clients * _blocks(layout, working_set // clients)
    # What the clients come back for. A host tier that held it all would leave the store idle.
    wanted = max((sum(_blocks(layout, n) for n in round_) for round_ in lengths[:-1]), default=0)
    most = plan_sizes(layout, device=device, device_size="auto", host_size="auto")
    device_blocks = max(least, min(int(total * _DEVICE_SHARE), most.device_blocks))
    # Windows and snapshots of earlier turns linger in the host tier, so a hybrid model needs more of it.
    ratio = 2 if all(isinstance(c, FullAttention) for c in spec.components.values()) else 3
    host_blocks = max(device_blocks, min(ratio * device_blocks, (device_blocks + wanted) // 2))
    host_blocks = max(least, min(host_blocks, most.host_blocks))
    # Given in bytes, the device tier also pays for the rows of running requests.
    rows_bytes = device_blocks * layout.block_bytes // 3 + 2 * spec.state_bytes
    return _size(layout, device_blocks, rows_bytes), _size(layout, host_blocks, 0)


def _blocks(layout: Layout, tokens: int, beyond_window: int = 0, snapshots: int = _SNAPSHOTS_AT_REST) -> int:
    """The blocks that one sequence holds."""
    total = 0
    for part in layout.components.values():
        match part.component:
            case FullAttention():
                count = -(-tokens // layout.page_size)
            case SlidingWindow(window=window):
                count = -(-min(tokens, window + beyond_window) // layout.page_size)
            case _:
                count = snapshots
        total += count * part.blocks
    return total


def _size(layout: Layout, blocks: int, rows_bytes: int) -> str:
    page_blocks = _blocks(layout, 1, snapshots=0)
    if not page_blocks:
        return str(blocks * layout.block_bytes + rows_bytes)
    return f"{-(-blocks // page_blocks) * layout.page_size}tok"
