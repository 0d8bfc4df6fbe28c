"""Moves the same KV between an engine's tensors and a store, with hicache and with each LMCache backend.

Contenders take turns in each round. A speedup is the median, over rounds, of the ratio to the backend with
the best median. Beside it stands the raw rate of what lies below: a file, a socket, Mooncake's client.
"""

import argparse
import json
import mmap
import os
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path
from statistics import median

import numpy as np
from peers import TORCH, Peer
from rich.console import Console
from rich.table import Table
from servers import ISOLATED, Mooncake, Redis, missing_for_mooncake, missing_for_redis
from stores_contender import PAGE, TOKEN_BYTES, prefix_hashes, spec, timed, token_ids

from hicache import PageStore, Scope
from hicache.tiers.stores.protocol import THREADS

LMCACHE = Peer(
    "lmcache",
    installs=[
        f"{TORCH} numpy",
        # Its own requirements are mostly CUDA. The rest is what a CPU really imports.
        "--no-deps lmcache==0.5.7.post1",
        f"{TORCH} aiofile aiofiles aiohttp blake3 cachetools cryptography httpx msgspec numba nvtx"
        " opentelemetry-exporter-prometheus opentelemetry-sdk prometheus-client psutil py-cpuinfo pyyaml"
        " pyzmq redis requests safetensors sortedcontainers transformers valkey-glide-sync",
    ],
    variables={"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "ERROR"},
)
TARGETS = {"disk": {"write": 2.0, "read": 1.0}, "redis": {"write": 1.0, "read": 1.5}}
PAGE_BYTES = PAGE * TOKEN_BYTES


@contextmanager
def contender(library, tokens, url, *options):
    python = LMCACHE.python() if library == "lmcache" else sys.executable
    command = [python, Path(__file__).with_name("stores_contender.py"), library, url, str(tokens), *options]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    print(f"Starting {library} on {url}", file=sys.stderr)
    with ExitStack() as stack:
        process = stack.enter_context(subprocess.Popen(command, env=LMCACHE.environment(), **pipes))
        witness = stack.enter_context(PageStore(url)) if library == "hicache" else None

        def turn(seed):
            print(seed, file=process.stdin, flush=True)
            seconds = json.loads(process.stdout.readline() or sys.exit(f"{library} failed on {url}"))
            if witness:  # Another process sees what was written.
                hashes = prefix_hashes(token_ids(seed, tokens))
                assert witness.contains(Scope("bench", spec().descriptor("kv", PAGE)), hashes).pages == len(
                    hashes
                )
            return seconds

        yield turn


def raw_file(folder, data, seed):
    parts = np.split(data, range(8 << 20, len(data), 8 << 20))
    with (folder / f"raw{seed}").open("w+b", 0) as file, ThreadPoolExecutor(THREADS) as pool:
        write_s = timed(lambda: [file.write(part) for part in parts])
        reads = lambda i: os.preadv(file.fileno(), [parts[i]], i * (8 << 20))  # noqa: E731
        return write_s, timed(lambda: list(pool.map(reads, range(len(parts)))))


def raw_socket(data, target):
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as sender,
        server.accept()[0] as receiver,
        ThreadPoolExecutor(1) as pool,
    ):
        pool.submit(sender.sendall, data)
        return (timed(receiver.recv_into, target, len(target), socket.MSG_WAITALL),) * 2


@contextmanager
def raw_mooncake(port, data):
    from mooncake.store import MooncakeDistributedStore

    client = MooncakeDistributedStore()
    assert client.setup("127.0.0.1", "P2PHANDSHAKE", 0, 0, "tcp", "", f"127.0.0.1:{port}") == 0
    assert client.register_buffer(data.ctypes.data, data.nbytes) == 0

    def move(call, success):
        for first in range(0, len(data), 64 * PAGE_BYTES):
            offsets = range(first, min(len(data), first + 64 * PAGE_BYTES), PAGE_BYTES)
            keys, addresses = [str(at) for at in offsets], [data.ctypes.data + at for at in offsets]
            assert set(call(keys, addresses, [PAGE_BYTES] * len(keys))) == {success}

    yield (
        lambda _: (timed(move, client.batch_put_from, 0), timed(move, client.batch_get_into, PAGE_BYTES)),
        lambda: client.remove_all(force=True),
    )
    client.close()


def touch_free_memory(size_bytes):
    """A virtual machine hands free memory back to its host, and whoever uses it next is ten times slower."""
    with mmap.mmap(-1, size_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS) as memory:
        memory.madvise(mmap.MADV_HUGEPAGE)
        memory[:: mmap.PAGESIZE] = bytes(size_bytes // mmap.PAGESIZE)


def measure(kind, tokens, rounds):
    data = np.full(tokens * TOKEN_BYTES, 1, np.uint8)
    with ExitStack() as stack:
        if kind == "disk":
            folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            url = f"disk://{folder}/hicache?size=64GiB"
            (folder / "fs_direct").mkdir()
            peers = {
                "local_disk": [f"{folder}/local"],
                "local_disk, O_DIRECT": [f"{folder}/local_direct", "use_odirect"],
                "fs://": [f"fs://127.0.0.1:0{folder}/fs"],
                "fs://, O_DIRECT": [f"fs://127.0.0.1:0{folder}/fs_direct", "fs_connector_use_odirect"],
            }
            turns, settle = {"raw": lambda seed: raw_file(folder, data, seed)}, os.sync
        elif kind == "redis":
            server, target = stack.enter_context(Redis()), data.copy()
            url = server.url
            peers = {f"{name}://": [url.replace("redis", name)] for name in ("redis", "resp", "valkey")}
            turns, settle = {"raw": lambda _: raw_socket(data, target)}, lambda: server.ask("FLUSHALL")
        else:
            servers = stack.enter_context(Mooncake(f"{3 * data.nbytes >> 20}MB"))
            url, peers, turns = servers.url, {}, {}
        turns["hicache"] = stack.enter_context(contender("hicache", tokens, url))
        if kind == "mooncake":  # After hicache, which has set the environment of Mooncake's client.
            turns["raw"], settle = stack.enter_context(raw_mooncake(servers.master.port, data))
        for name, arguments in peers.items():
            turns[f"LMCache {name}"] = stack.enter_context(contender("lmcache", tokens, *arguments))
        rates, names = {name: [] for name in turns}, list(turns)
        for seed in range(rounds + 1):
            for name in names[seed % len(names) :] + names[: seed % len(names)]:
                settle()
                touch_free_memory(2 * data.nbytes)
                rates[name].append(data.nbytes / np.array(turns[name](seed)))
    result = {}
    for column, direction in enumerate(("write", "read")):
        series = {name: np.array(rows)[1:, column] for name, rows in rates.items()}  # The first warms up.
        medians = result[f"{direction}_bytes_per_s"] = {name: median(row) for name, row in series.items()}
        result[f"{direction}_share_of_raw"] = median(series["hicache"] / series["raw"])
        if peers:
            best = max((name for name in names if name.startswith("LMCache")), key=medians.get)
            result[f"{direction}_speedup"] = median(series["hicache"] / series[best])
    return result


def report(kind, result):
    table = Table(kind, "Write", "Read")
    for name, rate in result["write_bytes_per_s"].items():
        table.add_row(name, *(f"{r / 1e9:.2f} GB/s" for r in (rate, result["read_bytes_per_s"][name])))
    table.add_row("share of raw", *(f"{result[f'{d}_share_of_raw']:.0%}" for d in ("write", "read")))
    if targets := TARGETS.get(kind):
        cells = (f"{result[f'{d}_speedup']:.2f} (target {target})" for d, target in targets.items())
        table.add_row("speedup", *cells, style="bold")
    Console().print(table)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--stores", nargs="+", choices=[*TARGETS, "mooncake"], default=[*TARGETS, "mooncake"])
    parser.add_argument("--tokens", type=int, default=8192, help="a multiple of 256")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tokens < 256 or options.tokens % 256 or options.rounds < 1:
        parser.error("--tokens must be a multiple of 256, and --rounds 1 or more")
    LMCACHE.python()
    kinds = list(options.stores)
    for kind, check in (("redis", missing_for_redis), ("mooncake", missing_for_mooncake)):
        if kind in kinds and (missing := check()):
            print(f"Skipping {kind}; run: {missing}", file=sys.stderr)
            kinds.remove(kind)
    if "mooncake" in kinds and not options.isolated:
        os.execvp(ISOLATED[0], [*ISOLATED, sys.executable, *sys.argv, "--isolated"])
    results = {}
    for kind in kinds:
        results[kind] = measure(kind, options.tokens, options.rounds)
        report(kind, results[kind])
    if options.json:
        options.json.write_text(json.dumps(results, indent=2) + "\n")


if __name__ == "__main__":
    main()
