"""How components are cut into the equal blocks that every tier is made of.

A paged component's layers form groups, and a page takes one block per group. A snapshot is flat bytes, cut
at the block size. Either way, the used bytes of the blocks, joined, are the layers in order, each with its
tensors in order. That is the stored form, and it does not depend on the block size.
"""

import math
from dataclasses import dataclass

import torch

from hicache.errors import InputError, require_type
from hicache.spec import Component, ModelSpec, Paged, require_count

__all__ = ["Layout"]

_ALIGN_BYTES = 16
_TOLERATED_WASTE = 0.02
_LARGEST_SNAPSHOT_BLOCK_BYTES = 1 << 20


@dataclass(frozen=True)
class Field:
    """One tensor of one layer: inside a block of its group if paged, inside a state row if recurrent."""

    layer: int
    name: str
    group: int
    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass(frozen=True)
class ComponentLayout:
    component: Component
    fields: tuple[Field, ...]
    used_bytes: tuple[int, ...]
    """For each block of a page or snapshot, how much of it holds data."""

    @property
    def blocks(self) -> int:
        return len(self.used_bytes)

    @property
    def nbytes(self) -> int:
        return sum(self.used_bytes)


class Layout:
    """The block size of a model, and each component's place in blocks."""

    def __init__(self, spec: ModelSpec, page_size: int, block_bytes: int | None = None) -> None:
        require_type("spec", spec, ModelSpec, 'HiCache(ModelSpec(identity, {"kv": FullAttention(...)}))')
        require_count("page_size", page_size)
        self.spec = spec
        self.page_size = page_size
        if block_bytes is None:
            block_bytes = self._choose_block_bytes()
        else:
            paged = (layer_bytes(c, page_size) for c in spec.components.values() if isinstance(c, Paged))
            require_count("block_bytes", block_bytes, max(paged, default=1))
            if block_bytes % _ALIGN_BYTES:
                raise InputError(f"block_bytes is {block_bytes}; give a multiple of {_ALIGN_BYTES}")
        self.block_bytes = block_bytes
        self.components = {name: self._place(c) for name, c in spec.components.items()}

    def _choose_block_bytes(self) -> int:
        """The largest block that wastes next to nothing, or else the one that wastes least."""
        components = self.spec.components.values()
        paged = [
            (len(c.layer_ids), layer_bytes(c, self.page_size)) for c in components if isinstance(c, Paged)
        ]
        if not paged:
            smallest = min(len(c.layer_ids) * layer_bytes(c, self.page_size) for c in components)
            pieces = -(-smallest // _LARGEST_SNAPSHOT_BLOCK_BYTES)
            return _round_up(-(-smallest // pieces), _ALIGN_BYTES)

        def waste(block: int) -> float:
            taken = sum(-(-layers // (block // size)) * block for layers, size in paged)
            return max(_TOLERATED_WASTE, 1 - sum(layers * size for layers, size in paged) / taken)

        widest = max(size for _, size in paged)
        sizes = {n * size for layers, size in paged for n in range(1, layers + 1) if n * size >= widest}
        return min((_round_up(size, _ALIGN_BYTES) for size in sizes), key=lambda b: (waste(b), -b))

    def _place(self, component: Component) -> ComponentLayout:
        tensors, size = _layer(component, self.page_size)
        layers = len(component.layer_ids)
        if isinstance(component, Paged):
            per_group = self.block_bytes // size
            piece = per_group * size
        else:
            per_group, piece = layers, self.block_bytes
        fields = tuple(
            Field(layer, name, i // per_group, i % per_group * size + at, shape, dtype)
            for i, layer in enumerate(component.layer_ids)
            for (name, at, shape), (_, dtype) in zip(tensors, component.tensors.values(), strict=True)
        )
        total = layers * size
        return ComponentLayout(
            component, fields, tuple(min(piece, total - i) for i in range(0, total, piece))
        )


def layer_bytes(component: Component, page_size: int) -> int:
    """The size of one layer of a page or snapshot."""
    return _layer(component, page_size)[1]


def _layer(component: Component, page_size: int) -> tuple[list[tuple[str, int, tuple[int, ...]]], int]:
    """Each tensor's name, offset and shape within one layer, and the layer's size."""
    rows = (page_size,) if isinstance(component, Paged) else ()
    tensors, end = [], 0
    for name, (shape, dtype) in component.tensors.items():
        offset = _round_up(end, dtype.itemsize)
        tensors.append((name, offset, (*rows, *shape)))
        end = offset + math.prod((*rows, *shape)) * dtype.itemsize
    return tensors, _round_up(end, max(dtype.itemsize for _, dtype in component.tensors.values()))


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit
