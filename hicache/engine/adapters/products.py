"""What a batch's adapters add to each layer's output, computed from the cells where they lie.

A long run of tokens with one adapter, such as a prompt, gathers that adapter's two matrices and multiplies.
All other tokens go together, whatever their adapters and ranks, in two look-ups that copy no weights on a
CPU. So a decode step has as many operations for one adapter as for a hundred.
"""

import itertools
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from hicache import upload
from hicache.engine.adapters.adapter import Adapter
from hicache.engine.adapters.cells import Cells, spread

_LONG_RUN_TOKENS = 16


@dataclass(frozen=True, eq=False)
class Weights:
    """An adapter on the device."""

    adapter: Adapter
    starts: NDArray[np.int64]
    """The first cell of each target."""
    addresses: Tensor
    """Each cell's row of the table."""


class Products:
    def __init__(self, cells: Cells, sequences: Sequence[tuple[Weights | None, int]]) -> None:
        """`sequences` has each one's adapter, and its number of tokens."""
        self.sequences = sequences
        self._cells = cells
        self._by_token = [weights for weights, count in sequences for _ in range(count)]
        adapters = [weights.adapter for weights, _ in sequences if weights]
        self._layers = adapters[0]._targets.layers
        self._changed: list[int] = np.flatnonzero(sum(adapter._ranks for adapter in adapters)).tolist()
        self._spans: dict[tuple[int, int], _Span] = {}

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Around one forward. The layers have no hooks at other times, so other steps pay nothing."""
        done, thread = dict.fromkeys(self._changed, 0), threading.get_ident()

        def add(number: int, _module: Any, inputs: tuple[Tensor, ...], output: Tensor) -> Tensor:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return output  # Another engine shares the model.
            # A recurrent layer takes the batch a few sequences at a time.
            rows = output.reshape(-1, output.shape[-1])
            first, end = span = done[number], done[number] + len(rows)
            if span not in self._spans:
                self._spans[span] = _Span(self._cells, self._by_token[first:end])
            self._spans[span].add(number, inputs[0].reshape(len(rows), -1), rows)
            done[number] = end
            return rows.view(output.shape)

        with ExitStack() as hooks:
            for number in self._changed:
                hooks.enter_context(self._layers[number].module.register_forward_hook(partial(add, number)))
            yield
        for number, rows in done.items():
            if rows != len(self._by_token):
                name = self._layers[number].name
                raise RuntimeError(
                    f"{name} saw {rows} of {len(self._by_token)} tokens, so its adapters were lost"
                )


class _Pattern(NamedTuple):
    """How the cells that some tokens read belong to them. Layers of one shape and the same ranks share it."""

    down_tokens: Tensor
    down_cells: Tensor
    """Counted from the first of the token's adapter in this layer."""
    down_pieces: Tensor
    """The piece of the inputs that each is multiplied by."""
    up_tokens: Tensor
    up_cells: Tensor
    up_factors: Tensor
    """The inner value that each is scaled by."""
    up_offsets: Tensor
    """Where the cells of each piece of the outputs begin."""


class _Span:
    """The tokens that one call of a layer takes."""

    def __init__(self, cells: Cells, by_token: Sequence[Weights | None]) -> None:
        self._cells = cells
        self._runs: list[tuple[Weights, slice]] = []
        singles: dict[int, Weights] = {}
        end = 0
        for weights, run in itertools.groupby(by_token):
            first, end = end, end + len(list(run))
            if weights and end - first >= _LONG_RUN_TOKENS:
                self._runs.append((weights, slice(first, end)))
            elif weights:
                singles |= dict.fromkeys(range(first, end), weights)
        self._singles = _Singles(cells, singles, len(by_token)) if singles else None

    def add(self, number: int, inputs: Tensor, outputs: Tensor) -> None:
        table, down_pieces = self._cells.table, int(self._cells.pieces[number, 0])
        for weights, tokens in self._runs:
            if rank := int(weights.adapter._ranks[number]):
                cells = table.index_select(
                    0, weights.addresses[weights.starts[number] : weights.starts[number + 1]]
                )
                down = cells[: rank * down_pieces].view(rank, -1)[:, : inputs.shape[1]]
                up = cells[rank * down_pieces :].view(-1, rank, table.shape[1]).transpose(0, 1).flatten(1)
                outputs[tokens].addmm_(inputs[tokens] @ down.T, up[:, : outputs.shape[1]])
        if self._singles:
            self._singles.add(number, inputs, outputs)


class _Singles:
    """The tokens that go together, each with its own adapter."""

    def __init__(self, cells: Cells, by_row: dict[int, Weights], rows: int) -> None:
        self._cells = cells
        device, distinct = cells.table.device, list(dict.fromkeys(by_row.values()))
        self._rows = None if len(by_row) == rows else upload(list(by_row), device)
        self._addresses = torch.cat([weights.addresses for weights in distinct])
        firsts = dict(
            zip(distinct, itertools.accumulate((len(w.addresses) for w in distinct), initial=0), strict=False)
        )
        starts = np.stack([firsts[weights] + weights.starts for weights in by_row.values()], 1)
        self._starts = upload(starts, device).view(starts.shape)
        self._ranks = np.stack([weights.adapter._ranks for weights in by_row.values()], 1).astype(np.int64)
        self._patterns: dict[bytes, _Pattern] = {}
        self._lookups: dict[int, tuple[_Pattern, Tensor, Tensor] | None] = {}

    def add(self, number: int, inputs: Tensor, outputs: Tensor) -> None:
        if number not in self._lookups:
            self._lookups[number] = self._look_up(number)
        if not (lookup := self._lookups[number]):
            return
        (pattern, down, up), table = lookup, self._cells.table
        pieces = self._cells.cut(inputs if self._rows is None else inputs.index_select(0, self._rows))
        inner = _dots(table, down, pieces.flatten(0, 1), pattern.down_pieces).view(-1, pieces.shape[1]).sum(1)
        factors = inner.index_select(0, pattern.up_factors)
        sums = torch.embedding_bag(table, up, pattern.up_offsets, per_sample_weights=factors)[0]
        added = sums.view(len(pieces), -1)[:, : outputs.shape[1]]
        if self._rows is None:
            outputs.add_(added)
        else:
            outputs.index_add_(0, self._rows, added)

    def _look_up(self, number: int) -> tuple[_Pattern, Tensor, Tensor] | None:
        ranks, pieces = self._ranks[number], self._cells.pieces[number]
        if not ranks.any():
            return None
        if (key := ranks.tobytes() + pieces.tobytes()) not in self._patterns:
            self._patterns[key] = _pattern(ranks, pieces[0], pieces[1], self._addresses.device)
        pattern, starts = self._patterns[key], self._starts[number]
        down = starts.index_select(0, pattern.down_tokens).add_(pattern.down_cells)
        up = starts.index_select(0, pattern.up_tokens).add_(pattern.up_cells)
        return pattern, self._addresses.index_select(0, down), self._addresses.index_select(0, up)


def _pattern(ranks: NDArray[np.int64], down_pieces: int, up_pieces: int, device: torch.device) -> _Pattern:
    down_tokens, down_cells = spread(ranks * down_pieces)
    up_tokens, up_cells = spread(ranks * up_pieces)
    per_piece = np.repeat(ranks, up_pieces)
    arrays = [
        down_tokens,
        down_cells,
        down_tokens * down_pieces + down_cells % down_pieces,
        up_tokens,
        up_cells + (ranks * down_pieces)[up_tokens],
        (np.cumsum(ranks) - ranks)[up_tokens] + up_cells % ranks[up_tokens],
        np.cumsum(per_piece) - per_piece,
    ]
    return _Pattern(*upload(np.concatenate(arrays), device).split([len(array) for array in arrays]))


def _dots(table: Tensor, cells: Tensor, pieces: Tensor, of_piece: Tensor) -> Tensor:
    """For each i, `table[cells[i]]` times `pieces[of_piece[i]]`."""
    if not table.is_cpu:
        return _gathered_dots(table, cells, pieces, of_piece)
    # This is the gradient of a bag's factors, and the one operation of torch that does it with no copy.
    dots: Tensor = torch.ops.aten._embedding_bag_per_sample_weights_backward.default(
        pieces, table, cells, of_piece, of_piece, 0
    )
    return dots


def _gathered_dots(table: Tensor, cells: Tensor, pieces: Tensor, of_piece: Tensor) -> Tensor:
    return table.index_select(0, cells).mul_(pieces.index_select(0, of_piece)).sum(1)
