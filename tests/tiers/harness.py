"""A small hybrid model with awkward sizes, and a way to fill, read and order its pages."""

import hashlib
import itertools

import torch

from hicache import FullAttention, ModelSpec, RecurrentState, SlidingWindow
from hicache.layout import Layout
from hicache.orders import Backup, Load, Read, Write
from hicache.spec import Paged
from hicache.tiers import Worker

HYBRID = ModelSpec(
    "hybrid",
    {
        "kv": FullAttention(layers=[1, 3, 5, 7], kv_heads=3, head_dim=11, dtype=torch.bfloat16),
        "local": SlidingWindow(window=9, layers=[2, 6], kv_heads=3, head_dim=11, dtype=torch.bfloat16),
        "state": RecurrentState(
            layers=[0, 4], tensors={"conv": ((7, 3), torch.int8), "ssm": ((3, 88), torch.float32)}
        ),
    },
)
PAGE_SIZE = 4
LAYOUTS = ["own", "layer_first", "heads_first", "transposed"]


def hashes(count, first=0):
    return b"".join(hashlib.sha256(b"%d" % page).digest() for page in range(first, first + count))


def engine_buffers(layout, style, blocks, rows, device="cpu"):
    """Tensors as an engine might lay them out."""
    buffers = {}
    for name, part in layout.components.items():
        for field in part.fields:
            shape = [(blocks if isinstance(part.component, Paged) else rows) + 1, *field.shape]
            order = list(range(len(shape)))
            if style == "heads_first":
                order[1:3] = order[2:0:-1]
            elif style == "transposed":
                order.reverse()
            tensor = torch.zeros([shape[i] for i in order], dtype=field.dtype, device=device)
            view = tensor.permute([order.index(i) for i in range(len(order))])
            buffers.setdefault(name, {}).setdefault(field.layer, {})[field.name] = view
    return buffers


class Harness:
    def __init__(self, style="own", spec=HYBRID, blocks=128, device="cpu", page_size=PAGE_SIZE, **options):
        self.layout = Layout(spec, page_size)
        if style != "own":
            options["buffers"] = engine_buffers(self.layout, style, blocks, 4, device)
        options = {"device_blocks": blocks, "host_blocks": blocks, "max_running": 4} | options
        self.worker = Worker(spec, page_size=page_size, device=device, **options)
        self.identity = spec.identity
        self.ids = itertools.count(1)
        self._free = itertools.count(1)

    def blocks(self, name, pages):
        """Fresh blocks, falling, so that no two pages happen to be neighbours in the right order."""
        return [next(self._free) for _ in range(pages * self.layout.components[name].blocks)][::-1]

    def _cells(self, name, numbers, layer=None):
        """Each field with its view, for each page (or row) in `numbers`."""
        part = self.layout.components[name]
        each = part.blocks if isinstance(part.component, Paged) else 1
        views = self.worker.buffers(name)
        for page in range(len(numbers) // each):
            for field in part.fields:
                if layer in (None, field.layer):
                    yield page, field, views[field.layer][field.name][numbers[page * each + field.group]]

    def fill(self, name, numbers, seed):
        for page, field, view in self._cells(name, numbers):
            view.copy_(_values(seed, page, field))

    def holds(self, name, numbers, seed, layer=None):
        cells = self._cells(name, numbers, layer)
        return all(torch.equal(view.cpu(), _values(seed, page, field)) for page, field, view in cells)

    def load(self, name, device, host):
        return Load(next(self.ids), name, device, host)

    def backup(self, name, device, host):
        return Backup(next(self.ids), name, device, host)

    def read(self, name, device=(), host=(), first=0):
        pages = len(device or host) // self.layout.components[name].blocks
        return Read(next(self.ids), self.identity, name, hashes(pages, first), list(device), list(host))

    def write(self, name, device=(), host=(), first=0, overwrite=False):
        chain = hashes(len(device or host) // self.layout.components[name].blocks, first)
        return Write(next(self.ids), self.identity, name, chain, list(device), list(host), overwrite)

    def run(self, *orders):
        """Submit, and return the completions in the sequence of the orders."""
        self.worker.submit(orders)
        return self.finish(*orders)

    def finish(self, *orders):
        wanted, done = [order.id for order in orders if hasattr(order, "id")], []
        while len(done) < len(wanted):
            ended = self.worker.completions(20)
            assert ended, "an order never completed"
            done += ended
        assert sorted(completion.order for completion in done) == sorted(wanted)
        return sorted(done, key=lambda completion: wanted.index(completion.order))


def _values(seed, page, field):
    generator = torch.Generator().manual_seed(hash((seed, page, field.layer, field.offset)) % 2**32)
    return torch.randint(-120, 120, field.shape, generator=generator).to(field.dtype)


def outcome(completion):
    return completion.pages, completion.fault
