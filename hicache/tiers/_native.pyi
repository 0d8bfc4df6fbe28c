from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

def checksums(
    keys: Sequence[str], spans: NDArray[np.int64], threads: int, portable: bool = False
) -> NDArray[np.uint32]: ...
def read_objects(
    fd: int, spans: NDArray[np.int64], ranges: Sequence[Sequence[tuple[int, int]]], threads: int
) -> list[int]: ...
def write_objects(
    fd: int, spans: NDArray[np.int64], ranges: Sequence[Sequence[tuple[int, int]]], threads: int
) -> list[int]: ...
def copy_plan(segments: NDArray[np.int64], index: NDArray[np.int64], threads: int) -> None: ...
