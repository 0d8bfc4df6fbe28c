"""Real Redis and Mooncake servers on loopback, for tests and benchmarks. Each is a context manager."""

import importlib.util
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import redis

# Mooncake listens on every address, so it runs only in a network namespace with nothing but loopback.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def missing_for_redis():
    return None if shutil.which("redis-server") else "sudo apt-get install redis-server"


def missing_for_twemproxy():
    return None if _nutcracker() else "sudo apt-get install nutcracker"


def missing_for_mooncake():
    """What to run so that Mooncake can be started, or None."""
    if subprocess.run([sys.executable, "-c", "import mooncake.store"], capture_output=True).returncode:
        return "sudo apt-get install libibverbs1 libnuma1 libcurl4 && pip install '.[dev]'"
    if not shutil.which("unshare") or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        return "sudo apt-get install iproute2, on a Linux that allows `unshare --map-root-user --net`"
    return None


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what, timeout_s=30):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {timeout_s} s for {what}")
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, port, command):
        self.port, self.command, self.process = port, [str(part) for part in command], None

    def start(self):
        self.folder = tempfile.TemporaryDirectory()
        log = Path(self.folder.name, "log")
        with log.open("w") as output:
            self.process = subprocess.Popen(self.command, cwd=self.folder.name, stdout=output, stderr=output)
        wait_until(lambda: self.process.poll() is not None or self._listens(), self.command[0])
        if self.process.poll() is not None:
            raise RuntimeError(f"{self.command[0]} did not start:\n{log.read_text()}")
        return self

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()
            self.folder.cleanup()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def _listens(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()


class Redis(Server):
    def __init__(self, *options, tls=False):
        port = free_port()
        ports = ["--port", 0, "--tls-port", port] if tls else ["--port", port]
        super().__init__(port, ["redis-server", "--bind", "127.0.0.1", "--save", "", *ports, *options])
        self.url = f"redis{'s' * tls}://127.0.0.1:{port}"

    def ask(self, *command):
        with redis.Redis.from_url(self.url, socket_timeout=10, protocol=2, decode_responses=True) as client:
            return client.execute_command(*command)


class RedisCluster(ExitStack):
    """Three primaries, and a replica of the first. `make` starts each, given the cluster's options."""

    def __init__(self, *options, make=Redis):
        super().__init__()
        self.options, self.make = options, make

    def __enter__(self):
        with ExitStack() as stack:
            nodes, options = [], ["--cluster-enabled", "yes", "--cluster-node-timeout", 1000, *self.options]
            # A replica is listed only once it has heard from its primary.
            options += ["--repl-diskless-sync-delay", 0, "--repl-ping-replica-period", 1]
            for _ in range(4):
                bus = free_port()
                node = stack.enter_context(self.make(*options, "--cluster-port", bus))
                node.id = node.ask("CLUSTER", "MYID")
                node.ask("CLUSTER", "SET-CONFIG-EPOCH", len(nodes) + 1)
                for other in nodes:
                    other.ask("CLUSTER", "MEET", "127.0.0.1", node.port, bus)
                nodes.append(node)
            *self.primaries, self.replica = nodes
            for i, node in enumerate(self.primaries):
                node.ask("CLUSTER", "ADDSLOTSRANGE", i * 16384 // 3, (i + 1) * 16384 // 3 - 1)
            wait_until(self._replicates, "the replica")
            for node in nodes:
                wait_until(lambda node=node: self._is_ready(node), "the cluster")
            self.url = self.primaries[0].url
            self.push(stack.pop_all())
        return self

    def _replicates(self):
        with suppress(redis.ResponseError):
            return self.replica.ask("CLUSTER", "REPLICATE", self.primaries[0].id)

    def _is_ready(self, node):
        members = sum(len(shard) - 2 for shard in node.ask("CLUSTER", "SLOTS"))
        return members == 4 and "cluster_state:ok" in node.ask("CLUSTER", "INFO")


class Sentinel(Redis):
    """It watches one primary under the name kv, and decides alone."""

    def __init__(self, primary, *lines):
        self.config = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        watch = [f"monitor kv 127.0.0.1 {primary.port} 1", "down-after-milliseconds kv 1000"]
        print(*(f"sentinel {line}" for line in watch), *lines, sep="\n", file=self.config, flush=True)
        super().__init__("--sentinel")
        self.command.insert(1, self.config.name)
        del self.command[4:6]  # A Sentinel has nothing to save.


class Twemproxy(Server):
    """Spreads keys over these servers."""

    def __init__(self, shards):
        port = free_port()
        self.url = f"redis://127.0.0.1:{port}"
        self.config = tempfile.NamedTemporaryFile("w")  # noqa: SIM115
        lines = [f"listen: 127.0.0.1:{port}", "redis: true", "hash: murmur", "timeout: 5000", "servers:"]
        lines += [f"  - 127.0.0.1:{shard.port}:1 shard{i}" for i, shard in enumerate(shards)]
        print("kv:", *lines, sep="\n  ", file=self.config, flush=True)
        stats = ["--stats-addr", "127.0.0.1", "--stats-port", free_port()]
        super().__init__(port, [_nutcracker(), "--conf-file", self.config.name, "--output", "log", *stats])


def _nutcracker():
    return shutil.which("nutcracker") or shutil.which("nutcracker", path="/usr/sbin")


class Mooncake(ExitStack):
    """A master, and one client that owns the memory."""

    def __init__(self, size="256MB", lease_ms=10000):
        super().__init__()
        if [name for _, name in socket.if_nameindex() if _is_up(name)] != ["lo"]:
            raise RuntimeError("start Mooncake only under ISOLATED")
        programs = Path(importlib.util.find_spec("mooncake").origin).parent
        self.programs, self.size, port = programs, size, free_port()
        self.url = f"mooncake://127.0.0.1:{port}"
        master = f"--rpc_address=127.0.0.1 --rpc_port={port} --metrics_host=127.0.0.1"
        master += f" --metrics_port={free_port()} --default_kv_lease_ttl={lease_ms}"
        self.master = Server(port, [programs / "mooncake_master", *master.split()])
        self.owner = self.new_owner()

    def new_owner(self):
        owner = f"--host=127.0.0.1 --port={(port := free_port())} --metadata_server=P2PHANDSHAKE"
        owner += f" --master_server_address=127.0.0.1:{self.master.port} --global_segment_size={self.size}"
        return Server(port, [self.programs / "mooncake_client", *owner.split()])

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.master)
            stack.enter_context(self.owner)
            self.push(stack.pop_all())
        return self


def _is_up(interface):
    """A new namespace may hold tunnel devices, which are down."""
    return bool(subprocess.check_output(["ip", "link", "show", "up", "dev", interface]))
