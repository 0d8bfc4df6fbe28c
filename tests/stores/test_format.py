"""docs/format.md, pinned. If one of these fails, stored pages have changed: raise the format's version."""

import hashlib
import json
import struct
import tarfile
from pathlib import Path

import lmdb
import numpy as np
import pytest
import redis
import torch

from bench.servers import Redis, missing_for_redis
from hicache import FullAttention, HiCache, InputError, ModelSpec
from hicache.tiers import _native
from hicache.tiers.stores.page_store import PageStore, Result, Scope
from tests.stores.memory import MemoryStore
from tests.stores.rig import require, spans_of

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


@pytest.fixture
def golden_folder(tmp_path):
    (folder := tmp_path / "golden").mkdir()
    with tarfile.open(GOLDEN / "disk.tar.gz") as archive:
        for member in archive:
            (folder / member.name).write_bytes(archive.extractfile(member).read())
    return folder


def assert_reads_the_golden_page(url):
    into = np.zeros_like(BYTES)
    with PageStore(url) as pages:
        assert pages.read(SCOPE, HASHES, spans_of(into)) == Result(1)
    assert np.array_equal(into, BYTES)


def contents(folder):
    """All of a disk store but the time of its last write."""
    with lmdb.open(str(folder / "index"), subdir=False, max_dbs=4, lib_version=0) as index:
        tables = {name: index.open_db(name.encode()) for name in ("objects", "recency", "free", "reserved")}
        with index.begin() as txn:
            found = {name: dict(txn.cursor(table)) for name, table in tables.items()}
            found["totals"] = struct.unpack(">QQQQdd", txn.get(b"totals"))[:-1]
    return found | {name: (folder / name).read_bytes() for name in ("hicache.json", "pages")}


def test_the_golden_folder_follows_the_manual(golden_folder):
    prefix, _, name = PAGE["key"].encode().rpartition(b":")
    key, stamp = (
        hashlib.sha256(prefix).digest()[:8] + hashlib.sha256(name).digest()[:16],
        struct.pack(">Q", 1),
    )
    checksum, length = (
        crc32c(PAGE["key"].encode() + BYTES.tobytes()),
        (golden_folder / "pages").stat().st_size,
    )
    assert contents(golden_folder) == {
        "hicache.json": b'{"format": 1, "state": "clean"}',
        "pages": BYTES.tobytes().ljust(length, b"\0"),
        "objects": {key: stamp + struct.pack(">QIQQ", 64, checksum, 0, 16384)},
        "recency": {stamp: key},
        "free": {struct.pack(">Q", 16384): struct.pack(">Q", length - 16384)},
        "reserved": {},
        "totals": (1 << 20, length, 16384, 1, 16384.0),
    }


def test_we_write_and_read_the_golden_folder(golden_folder, tmp_path):
    with PageStore(f"disk://{tmp_path}/new?size=1MiB") as pages:
        pages.write(SCOPE, HASHES, spans_of(BYTES))
    assert contents(tmp_path / "new") == contents(golden_folder)
    assert_reads_the_golden_page(f"disk://{golden_folder}")


def test_a_folder_of_a_newer_format_is_left_untouched(golden_folder):
    (golden_folder / "hicache.json").write_text('{"format": 2}')
    before = {path: path.read_bytes() for path in golden_folder.iterdir()}
    with pytest.raises(InputError, match=r"format 2, .* only 1; it was left untouched: upgrade hicache"):
        PageStore(f"disk://{golden_folder}?size=2MiB")
    assert {path: path.read_bytes() for path in golden_folder.iterdir()} == before


def test_redis_holds_the_golden_page_and_a_newer_format_is_left_untouched():
    require(missing_for_redis())
    key, value = PAGE["key"].encode(), bytes.fromhex(PAGE["object"])
    newer = {key.replace(b"hicache:1:", b"hicache:2:"): b"unknown to us"}
    with Redis() as server, redis.from_url(server.url, protocol=2) as client, PageStore(server.url) as pages:
        client.mset(newer)
        pages.write(SCOPE, HASHES, spans_of(BYTES))
        assert {name: client.get(name) for name in client.scan_iter()} == newer | {key: value}
        assert_reads_the_golden_page(server.url)
        pages.clear(SCOPE.identity)
        assert {name: client.get(name) for name in client.scan_iter()} == newer


@pytest.mark.parametrize("way", ["fastest", "portable", "with a copy"])
def test_the_checksum_is_crc32c_at_any_length_alignment_and_cut(way, tmp_path):
    def checksum(spans):
        if way != "with a copy":
            return _native.checksums(["k"], spans, way == "portable")[0]
        with (tmp_path / "file").open("w+b") as file:
            [(error, written)] = _native.write_objects(file.fileno(), ["k"], spans, [[(0, 8192)]], 1)
            data[start:][:size] = 0
            assert _native.read_objects(file.fileno(), ["k"], spans, [[(0, 8192)]], 1) == [(0, written)]
        assert not error and np.array_equal(data, original)
        return written

    rng = np.random.default_rng(0)
    data = rng.integers(0, 256, 7000, np.uint8)
    original = data.copy()
    for size in [*range(20), *range(508, 644, 3), *range(2010, 2030), 4031, 4032, 4033, 6900]:
        start, cut = int(rng.integers(70)), int(rng.choice([0, rng.integers(size + 1)]))
        spans = np.array([[[data.ctypes.data + start, cut], [data.ctypes.data + start + cut, size - cut]]])
        assert checksum(spans) == crc32c(b"k" + bytes(data[start:][:size]))
