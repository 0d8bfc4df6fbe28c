"""What a GPU's copier must show at start, before any page is trusted to it."""

import numpy as np
import torch
from torch import Tensor

from hicache.tiers.memory.copiers import Copier, TorchCopier
from hicache.tiers.memory.plans import Place, Plan, Segments, tensor_runs

_WINDOW_BYTES = 1 << 20  # The least that goes by the copy engine.
_NARROW_BYTES = 4096  # Always goes by the kernel.
_WINDOWS = 8


def self_check(copier: Copier, device: torch.device, host: Tensor) -> None:
    """Raise unless the copier moves the right bytes. The host tier must hold zeros, and is left so."""
    with torch.cuda.stream(torch.cuda.Stream(device)):
        _check_alignments(copier, device)
        _check_host_tier(copier, device, host)


def _check_alignments(copier: Copier, device: torch.device) -> None:
    """Against plain torch: both ways, by kernel and copy engine, at every alignment."""
    before = _random_bytes(16, (1 << 19) + 16)
    results = []
    for candidate in (True, False):
        host, gpu = before.pin_memory(), before.flip(0).to(device)
        execute = copier if candidate else TorchCopier([host, gpu])
        _copy(execute, gpu[:, 16:], host[:, :-16], [[1, 4], [2, 5], [3, 6]])
        _copy(execute, host[:, 16:], gpu[:, :-16], [[1, 4], [2, 5], [3, 6]])
        _copy(execute, gpu[:, 3:9001], None, [[7], [0]])
        for row, shift in enumerate((0, 8, 4, 2, 1), 8):
            _copy(execute, gpu[:, shift : shift + 9001], host[:, :9001], [[row, 14], [13, row]])
            _copy(execute, host[:, :9001], gpu[:, shift : shift + 9001], [[row, 15]])
        torch.cuda.current_stream(device).synchronize()
        results.append(torch.cat([host, gpu.cpu()]))
    if not torch.equal(*results):
        raise RuntimeError("the copy kernel moved other bytes than plain torch")


def _check_host_tier(copier: Copier, device: torch.device, host: Tensor) -> None:
    """The tier is registered in place, so the driver maps it otherwise than memory that it allocated.

    In windows from its start to its very end, the GPU must read what the CPU wrote, and the reverse.
    """
    width = min(_WINDOW_BYTES, host.numel())
    windows = host.view(-1)[host.numel() % width :].view(-1, width)
    chosen = sorted({number * (len(windows) - 1) // (_WINDOWS - 1) for number in range(_WINDOWS)})
    for tier in (windows, windows[:, -_NARROW_BYTES:]):
        loaded, saved = _random_bytes(2 * len(chosen), tier.shape[1]).chunk(2)
        arrived, leaving = torch.zeros_like(loaded, device=device), saved.to(device)
        try:
            tier[chosen] = loaded
            for row, window in enumerate(chosen):
                _copy(copier, arrived, tier, [[row, window]])
                _copy(copier, tier, leaving, [[window, row]])
            torch.cuda.current_stream(device).synchronize()
            if not (torch.equal(arrived.cpu(), loaded) and torch.equal(tier[chosen], saved)):
                raise RuntimeError("the GPU sees other bytes in the host tier than the CPU does")
        finally:
            tier[chosen] = 0


def _random_bytes(rows: int, row_bytes: int) -> Tensor:
    return torch.randint(256, (rows, row_bytes), dtype=torch.uint8, device="cpu", generator=torch.Generator())


def _copy(copier: Copier, target: Tensor, source: Tensor | None, index: list[list[int]]) -> None:
    """Each entry of `index` is a row of the target, and one of the source unless that is zeros."""
    places = Place(tensor_runs(target), 1), None if source is None else Place(tensor_runs(source), 1)
    copier.copy(Plan(Segments.between(*places, 0, target.shape[1]), np.array(index, np.int64)), True)
