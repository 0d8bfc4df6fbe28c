"""Two costs of the disk store that bench/stores.py does not show: a large index, and a cold page cache."""

import os
import random
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np
from stores_contender import PAGE, TOKEN_BYTES, timed

from hicache import PageStore, Scope
from hicache.tiers.stores.disk.index import DiskIndex, index_key

SCOPE = Scope("bench", b"")


def lookup_cost(folder):
    stores, rng = {}, random.Random(0)
    for count in (1000, 500_000):
        url = f"disk://{folder}/{count}?size=16GiB"
        PageStore(url).close()
        # Only the index is filled, since a lookup reads no pages.
        with closing(DiskIndex(folder / str(count) / "index")) as index:
            for first in range(0, count, 250):
                keys = map(index_key, SCOPE.keys([b"%d" % i for i in range(first, first + 250)]))
                with index.changing():
                    places = index.reserve(b"t", 250, 1, lambda *_: True)
                    index.publish(b"t", 1, ((key, 0, place) for key, place in zip(keys, places, strict=True)))
        stores[count] = PageStore(url)
    seconds = {count: [] for count in stores}
    for _ in range(400):
        for count, store in stores.items():
            hashes = [b"%d" % i for i in rng.sample(range(count), 256)]
            seconds[count].append(timed(store.contains, SCOPE, hashes))
            assert store.contains(SCOPE, hashes).pages == 256
    for count, store in stores.items():
        print(f"lookup among {count:,} pages: {median(seconds[count]) / 256 * 1e6:.2f} µs a page")
        store.close()


def cold_reads(folder):
    data = np.random.default_rng(0).integers(0, 256, (1024, PAGE * TOKEN_BYTES), np.uint8)
    hashes, spans = [b"%d" % i for i in range(len(data))], [[[row.ctypes.data, row.nbytes]] for row in data]
    with PageStore(f"disk://{folder}/cold?size=1GiB") as store:
        store.write(SCOPE, hashes, spans)
        direct = os.open(folder / "cold/pages", os.O_RDONLY | os.O_DIRECT)
        os.fsync(direct)
        flat = data.reshape(-1)
        parts = np.split(flat[-flat.ctypes.data % 4096 :][: 320 << 20], 40)
        rates = {"hicache": [], "O_DIRECT, 8 MiB at a time": []}
        for _ in range(5):
            os.posix_fadvise(direct, 0, 0, os.POSIX_FADV_DONTNEED)
            rates["hicache"].append(data.nbytes / timed(store.read, SCOPE, hashes, spans))
            seconds = sum(timed(os.preadv, direct, [part], i << 23) for i, part in enumerate(parts))
            rates["O_DIRECT, 8 MiB at a time"].append((320 << 20) / seconds)
        assert store.stats()["read_pages"] == 5 * len(data)
        os.close(direct)
    for name, values in rates.items():
        print(f"cold read, {name}: {median(values) / 1e9:.2f} GB/s")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as name:
        cold_reads(Path(name))
        lookup_cost(Path(name))
