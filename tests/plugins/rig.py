"""Real engines and Redis in a network namespace that has only loopback, reached from outside it."""

import fcntl
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import tomllib
from contextlib import ExitStack, closing, suppress
from pathlib import Path

from bench.peers import ROOT
from bench.servers import ISOLATED, wait_until

PATIENT = "timeout_s=30"  # A busy machine must not pass for a store that is down.
_provided = set()

# A socket stays in the namespace that it was made in, whoever holds it.
_LEND_SOCKETS = """
import socket
line = socket.socket(fileno=0)
while line.recv(1):
    with socket.socket() as made:
        socket.send_fds(line, [b"."], [made.fileno()])
"""


class Network(ExitStack):
    """Every port is free in it. Leaving it kills all that was started there."""

    def __init__(self):
        super().__init__()
        self._line, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            holder = subprocess.Popen([*ISOLATED, sys.executable, "-c", _LEND_SOCKETS], stdin=theirs)
        self.callback(holder.wait)
        self.callback(self._line.close)
        self._socket().close()
        self.enter = ["nsenter", f"--target={holder.pid}", "--user", "--net", "--preserve-credentials"]

    def start(self, command, *, port, log, environment=None):
        """Start a server. Call its `wait_ready` before the first request."""
        command = [
            *self.enter,
            "setpriv",
            "--pdeathsig=KILL",
            *map(str, command),
        ]  # Even if pytest is killed.
        server = Server(self, command, port, Path(log), environment)
        self.callback(server.kill)
        return server.start()

    def redis(self, folder, port=6379):
        command = ["redis-server", "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
        server = self.start(command, port=port, log=Path(folder, f"redis-{port}.log")).wait_ready()
        server.url = f"redis://127.0.0.1:{port}?{PATIENT}"
        return server

    def run(self, command, **options):
        """Run a command to its end, and return what it printed."""
        return subprocess.check_output([*self.enter, *map(str, command)], text=True, **options)

    def connect(self, port):
        made = self._socket()
        try:
            made.connect(("127.0.0.1", port))
        except OSError:
            made.close()
            raise
        return made

    def _socket(self):
        self._line.send(b".")
        descriptors = socket.recv_fds(self._line, 1, 1)[1]
        assert descriptors, (
            "these tests need iproute2, on a Linux that allows `unshare --map-root-user --net`"
        )
        os.set_inheritable(descriptors[0], False)
        return socket.socket(fileno=descriptors[0])


class Server:
    """A process with its children. It can be killed and started again."""

    def __init__(self, network, command, port, log, environment):
        self.network, self.command, self.port = network, command, port
        self._log, self._environment, self.process = log, environment, None
        self.headers = {"Content-Type": "application/json"}

    def start(self):
        with self._log.open("w") as log:
            self.process = subprocess.Popen(
                self.command, env=self._environment, stdout=log, stderr=log, start_new_session=True
            )
        return self

    def wait_ready(self, path=None, timeout_s=300):
        """Until the port is open and, given a `path`, a GET of it succeeds."""

        def ready():
            assert self.process.poll() is None, f"the server ended:\n{self.log()[-6000:]}"
            with suppress(OSError, http.client.HTTPException):
                self.network.connect(self.port).close()
                return path is None or self.request(path) is not None
            return False

        wait_until(ready, f"port {self.port}; see {self._log}", timeout_s)
        return self

    def log(self):
        return self._log.read_text(errors="replace")

    def send(self, path, body=None, timeout_s=120, method=None):
        """Send a GET, or a POST of JSON, and return the connection. Closing that abandons the request."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        connection.sock = self.network.connect(self.port)
        connection.sock.settimeout(timeout_s)
        content = None if body is None else json.dumps(body)
        method = method or ("GET" if body is None else "POST")
        connection.request(method, path, content, self.headers)
        return connection

    def request(self, path, body=None, method=None):
        return receive(self.send(path, body, method=method))

    def kill(self):
        if self.process:
            with suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()
            self.process = None


def receive(connection):
    """The reply to `Server.send`, decoded if it is JSON. Raises `HTTPException` for an error status."""
    with closing(connection):
        reply = connection.getresponse()
        text = reply.read().decode()
    if reply.status >= 400:
        raise http.client.HTTPException(f"status {reply.status}: {text}")
    return json.loads(text) if "json" in reply.getheader("Content-Type", "") else text


def disk(folder):
    return f"disk://{folder}/store?size=256MiB&{PATIENT}"


def documented(page, language, containing):
    """The one block of code in docs/`page` that contains this text."""
    blocks = [
        part.partition("```")[0] for part in (ROOT / "docs" / page).read_text().split(f"```{language}\n")
    ]
    (block,) = (block for block in blocks[1:] if containing in block)
    return block


def our_requirements(*extras):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    return [
        *project["dependencies"],
        *(need for extra in extras for need in project["optional-dependencies"][extra]),
    ]


def pip(peer, *arguments):
    """Run a peer's pip, and return what it printed. The checkout is not on its path."""
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    command = [peer.python(), "-m", "pip", "--disable-pip-version-check", *arguments]
    return subprocess.check_output(command, env=environment, text=True)


def python_with_hicache(peer):
    """A peer's interpreter, with what hicache depends on. hicache itself is this checkout, on its path."""
    python = peer.python()
    if python not in _provided:
        with tempfile.NamedTemporaryFile("w") as versions, (python.parents[1] / "recipe.json").open() as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # The engines' tests may overlap.
            # It only adds. An upgrade here would hide from test_installing.py that a user gets one too.
            Path(versions.name).write_text(pip(peer, "list", "--format=freeze"))
            pip(peer, "install", "--quiet", "--no-warn-conflicts", "-c", versions.name, *our_requirements())
        _provided.add(python)
    return python
