"""One forward of a batch: where its tokens go, and committing them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import torch

from hicache.errors import CacheFullError, ClosedError, InputError
from hicache.tree.admission import ROOM_LATER, ROOM_NOW, Admission
from hicache.tree.lease import Lease, running_id
from hicache.tree.tables import PageTable, Tables
from hicache.tree.tokens import Tokens

_PREFILL_TOKENS = 32  # To a lease. Smaller steps show the cost of a forward, not of a token.


class Step:
    """Made by `prepare()`. Its tensors are valid until the next one."""

    __slots__ = ("_batch", "_began", "_stepper", "_tokens")

    def __init__(self, stepper: "Stepper", batch: int, tokens: int) -> None:
        self._stepper = stepper
        self._batch, self._tokens = batch, tokens
        self._began = stepper.timer()

    @property
    def positions(self) -> torch.Tensor:
        """`[tokens]`: each token's position in its sequence."""
        return self._stepper.tables.tensors.positions[: self._tokens]

    @property
    def offsets(self) -> torch.Tensor:
        """`[batch + 1]`: where each lease's tokens begin."""
        return self._stepper.tables.tensors.offsets[: self._batch + 1]

    @property
    def lengths(self) -> torch.Tensor:
        """`[batch]`: each sequence's length after this step."""
        return self._stepper.tables.tensors.lengths[: self._batch]

    @property
    def rows(self) -> torch.Tensor:
        """`[batch]`: each lease's row of recurrent state."""
        return self._stepper.tables.tensors.rows[: self._batch]

    def tables(self, component: str) -> Mapping[int, PageTable]:
        """A paged component's table for each layer. Layers that share blocks share a table."""
        tables = self._stepper.tables.by_layer
        if component not in tables:
            raise InputError(f"component is {component!r}; those with pages are {list(tables)}")
        return tables[component]

    def wait_layer(self, layer: int) -> None:
        """Hold the model until this layer's pages have arrived. Needed only with `layerwise=True`."""
        self._stepper.admission.traffic.link.wait_layer(layer)

    def commit(self, tokens: Sequence[Tokens]) -> None:
        """Append each lease's computed and accepted tokens, and publish the pages that they fill."""
        stepper, admission = self._stepper, self._stepper.admission
        admission.traffic.require_open()
        if stepper.open is not self:
            raise ClosedError("this step was committed, or a later one prepared; prepare it again")
        admission.tree.commit(tokens)
        stepper.open = None
        if self._tokens >= _PREFILL_TOKENS * self._batch:
            stepper.time_prefill(self._tokens, stepper.timer() - self._began)
        admission.traffic.send()


class Stepper:
    """Prepares steps, of which one is open at a time."""

    def __init__(
        self,
        admission: Admission,
        tables: Tables,
        timer: Callable[[], float],
        time_prefill: Callable[[int, float], None],
    ) -> None:
        self.admission = admission
        self.tables = tables
        self.timer, self.time_prefill = timer, time_prefill
        self.open: Step | None = None

    def prepare(
        self, leases: Sequence[Lease], counts: Sequence[int], pad_to: int, tentative: Sequence[Lease]
    ) -> Step:
        admission, tree = self.admission, self.admission.tree
        if not (leases or pad_to) or len(leases) != len(counts):
            raise InputError(
                f"got {len(leases)} leases and {len(counts)} counts; give a count for each lease"
            )
        ids = [running_id(lease, admission) for lease in leases]
        tentative_ids = [running_id(lease, admission) for lease in tentative] if tentative else ()
        try:
            room = tree.prepare(ids, counts, tentative_ids, pad_to)
        except TypeError:
            raise InputError(f"counts is {counts!r} and pad_to {pad_to!r}; give whole numbers") from None
        except InputError:
            self.open = None
            admission.traffic.send()
            raise
        self.open = None
        fits = room == ROOM_NOW or (
            room == ROOM_LATER
            and admission.make_room(partial(tree.prepare, ids, counts, tentative_ids, pad_to))
        )
        admission.traffic.send()
        if not fits:
            blocks = tree.counts(0)
            raise CacheFullError(
                f"this step needs {tree.needed_blocks} more device blocks, but of {blocks['capacity']}, "
                f"leases hold {blocks['held']} and transfers {blocks['in_flight']}; "
                "suspend a lease, or take fewer tokens"
            )
        batch = max(len(ids), pad_to)
        tokens = int(sum(counts)) + batch - len(ids)
        self.tables.extent[:] = batch, tokens
        if self.tables.mirrored:
            self.tables.upload(batch, tokens, tree.widths)
        self.open = Step(self, batch, tokens)
        return self.open
