"""A worker refuses what it cannot execute, says why, and goes on."""

import re

import pytest
import torch

from hicache import InputError
from hicache.layout import Layout
from hicache.orders import Backup, Clone, Load, Lookup, Read, Restore, Snapshot, Touch, Write
from tests.rig.executor import SimExecutor
from tests.rig.store import FaultyStore
from tests.tiers.harness import HYBRID, PAGE_SIZE, Harness, engine_buffers, hashes, outcome


@pytest.mark.parametrize(
    ("order", "message"),
    [
        (Load(9, "kv", [1, 129], [1, 2]), "device blocks from 1 to 129, and there are 1 to 128"),
        (Load(9, "kv", [1, 2], [128, 129]), "host blocks from 128 to 129"),
        (Load(9, "kv", [1, 2.5], [1, 2]), "whole numbers"),
        (Backup(9, "kv", [1, 2], [0, 2]), "host blocks from 0 to 2"),
        (Backup(9, "kv", [1, 2, 3], [1, 2, 3]), "3 device blocks, and needs 2"),
        (Backup(9, "kv", [], []), "0 device blocks"),
        (Backup(9, "keys", [1], [1]), "the components are ['kv', 'local', 'state']"),
        (Backup(1, "kv", [1, 2], [1, 2]), "an open order has this id"),
        (Backup(2, "kv", [1, 2], [1, 2]), "an open order has this id"),
        (Read(9, "m", "kv", hashes(2), [1, 2], []), "2 device blocks, and needs 4"),
        (Read(9, "m", "kv", hashes(1), [], [-1, 2]), "host blocks from -1"),
        (Read(9, "m", "kv", hashes(1), [], []), "names no blocks"),
        (Write(9, "m", "kv", hashes(1), [1, 2], [1, 2], False), "one source"),
        (Touch(9, "m", "kv", b"short"), "a hash has 32 bytes"),
        (Lookup(9, "m", hashes(1), {"kv": b"\0"}), "each component needs a byte per hash"),
        (Snapshot("kv", 1, [1, 2]), "only recurrent state has rows"),
        (Snapshot("state", 1, []), "0 device blocks"),
        (Restore("state", 5, []), "rows from 5 to 5, and there are 1 to 4"),
        (Clone("state", [1], [2, 3]), "2 rows, and needs 1"),
        ("load", "one of hicache.orders"),
    ],
)
def test_a_malformed_order_starts_nothing(order, message):
    executor = SimExecutor()
    h = Harness(store=FaultyStore(), _executor=executor)
    h.worker.submit([open_order := h.backup("kv", [1, 2], [1, 2])])
    good = h.backup("kv", [3, 4], [3, 4])
    with pytest.raises(InputError, match=re.escape(message)):
        h.worker.submit([good, order])
    executor.settle()
    h.finish(open_order)
    assert outcome(*h.run(good)) == (1, None)
    h.worker.close()


@pytest.mark.parametrize("store", [None, "none"])
def test_a_worker_without_a_store_says_so(store):
    h = Harness(store=store)
    assert not h.worker.has_store and h.worker.completions(3600) == []
    with pytest.raises(InputError, match="no store"):
        h.run(h.write("kv", [1, 2]))
    with pytest.raises(InputError, match="this model has"):
        h.worker.buffers("keys")
    h.worker.close()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"device": "gpu"}, "use 'cpu', 'cuda' or 'cuda:N'"),
        ({"device": "meta"}, "use 'cpu', 'cuda' or 'cuda:N'"),
        ({"device": "cuda:99"}, "CUDA devices"),
        ({"device_blocks": 0}, "device_blocks is 0"),
        ({"host_blocks": -1}, "host_blocks is -1"),
        ({"host_blocks": 1 << 50}, "cannot be had; lower"),
        ({"store": "tape://x"}, "tape"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(InputError, match=re.escape(message)):
        Harness(**options)


@pytest.mark.parametrize(
    "spoil",
    [
        lambda t: None,
        lambda t: t[1:],
        lambda t: t[:, :2],
        lambda t: t.half(),
        lambda t: t.to("meta"),
        lambda t: t[:1].expand(t.shape),
        lambda t: torch.zeros((), dtype=t.dtype),
    ],
)
def test_an_engines_tensor_must_match_the_spec(spoil):
    buffers = engine_buffers(Layout(HYBRID, PAGE_SIZE), "layer_first", 128, 4)
    buffers["kv"][3]["v"] = spoil(buffers["kv"][3]["v"])
    with pytest.raises(
        InputError, match=r"buffers\['kv'\]\[3\]\['v'\] is .* must be \[129, 4, 3, 11\] torch.bf"
    ):
        Harness(buffers=buffers)
