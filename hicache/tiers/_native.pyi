from collections.abc import Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

_Ranges: TypeAlias = Sequence[tuple[int, int]]

def checksums(
    keys: Sequence[str], spans: NDArray[np.int64], portable: bool = False
) -> NDArray[np.uint32]: ...
def gather(keys: Sequence[str], spans: NDArray[np.int64], rows: Sequence[int]) -> NDArray[np.uint32]: ...
def scatter(keys: Sequence[str], spans: NDArray[np.int64], rows: Sequence[int]) -> NDArray[np.uint32]: ...
def read_objects(
    fd: int, keys: Sequence[str], spans: NDArray[np.int64], ranges: Sequence[_Ranges], threads: int
) -> list[tuple[int, int]]: ...
def write_objects(
    fd: int, keys: Sequence[str], spans: NDArray[np.int64], ranges: Sequence[_Ranges], threads: int
) -> list[tuple[int, int]]: ...
def copy_plan(segments: NDArray[np.int64], index: NDArray[np.int64], threads: int) -> None: ...
