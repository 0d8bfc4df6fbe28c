"""docs/format.md, pinned. If one of these fails, stored pages have changed: raise the format's version."""

import hashlib
import json
import struct
import tarfile
from pathlib import Path

import numpy as np
import pytest
import torch

from hicache import FullAttention, HiCache, ModelSpec
from hicache.tiers import _native
from hicache.tiers.page_store import PageStore, Result, Scope
from tests.stores.memory import MemoryStore
from tests.stores.rig import spans_of

GOLDEN = Path(__file__).parent / "golden"
PAGE = json.loads((GOLDEN / "page.json").read_text())
HASHES = [bytes.fromhex(PAGE["prefix_hash"])]
BYTES = np.frombuffer(bytes.fromhex(PAGE["object"]), np.uint8)[None, :-4]
SCOPE = Scope(PAGE["identity"], PAGE["descriptor"].encode())


def crc32c(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    return crc ^ 0xFFFFFFFF


def test_the_golden_page_follows_the_manual():
    def digest(*fields):
        return hashlib.sha256(b"".join(struct.pack("<Q", len(field)) + field for field in fields)).digest()

    mark, tokens = digest(b"salt", PAGE["salt"].encode()), struct.pack("<16i", *PAGE["tokens"])
    assert HASHES[0] == hashlib.sha256(bytes(32) + bytes([32]) + mark + tokens).digest()
    fields = [PAGE["identity"].encode(), PAGE["descriptor"].encode(), b"hicache"]
    seed = digest(*fields)
    model, name = hashlib.sha256(fields[0]).hexdigest()[:16], hashlib.sha256(seed + HASHES[0]).hexdigest()
    assert PAGE["key"] == f"hicache:1:org_model-{model}:{name}"
    assert crc32c(b"123456789") == 0xE3069283
    assert PAGE["object"][-8:] == struct.pack("<I", crc32c(PAGE["key"].encode() + BYTES.tobytes())).hex()


def test_a_cache_writes_the_golden_page():
    component = FullAttention(layers=1, kv_heads=1, head_dim=1, dtype=torch.bfloat16)
    spec, store = ModelSpec(PAGE["identity"], {"kv": component}), MemoryStore()
    with (
        HiCache(spec, device_size="64tok", host_size=0, store=store) as cache,
        cache.lease(PAGE["tokens"], salt=PAGE["salt"]) as lease,
    ):
        lease.wait()
        step = cache.prepare([lease], [16])
        block = step.tables("kv")[0].pages[0, 0]
        for name, rows in zip("kv", torch.tensor(BYTES).view(torch.bfloat16).view(2, 16, 1, 1), strict=True):
            cache.buffers("kv")[0][name][block] = rows
        step.commit([PAGE["tokens"]])
    assert store.objects == {PAGE["key"]: bytes.fromhex(PAGE["object"])}


def test_we_read_the_golden_folder(tmp_path):
    with tarfile.open(GOLDEN / "disk.tar.gz") as archive:
        for member in archive:
            (tmp_path / member.name).write_bytes(archive.extractfile(member).read())
    into = np.zeros_like(BYTES)
    with PageStore(f"disk://{tmp_path}") as pages:
        assert pages.read(SCOPE, HASHES, spans_of(into)) == Result(1)
    assert np.array_equal(into, BYTES)


@pytest.mark.parametrize("portable", [False, True])
def test_the_checksum_is_crc32c_at_any_length_alignment_and_cut(portable):
    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, 7000, np.uint8)
    for size in [*range(20), *range(2010, 2030), 4031, 4032, 4033, 6900]:
        start, cut = int(rng.integers(9)), int(rng.choice([0, rng.integers(size + 1)]))
        spans = np.array([[[data.ctypes.data + start, cut], [data.ctypes.data + start + cut, size - cut]]])
        assert _native.checksums(["k"], spans, 1, portable)[0] == crc32c(b"k" + bytes(data[start:][:size]))
