"""What a request says of its adapter. It imports nothing that only adapters need."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:
    from hicache.engine.adapters.files import Pair
    from hicache.engine.adapters.targets import Targets


@dataclass(frozen=True, eq=False)
class Adapter:
    """One version of an adapter, from `Adapters.open`. It holds no weights."""

    name: str
    digest: str
    _targets: "Targets" = field(repr=False)
    _ranks: NDArray[np.int32] = field(repr=False)
    """For each target, and 0 for those that it leaves alone."""
    _read: "Callable[[], dict[int, Pair]]" = field(repr=False)
    """Reads the very weights that the digest stands for, or raises."""
