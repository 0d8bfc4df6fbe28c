"""Against another maker's API, which is played by a script and counts its calls."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from hicache import HiCacheError, InputError, lang
from hicache.lang import assistant, gen, remote, select, user

DOCUMENT = "Name: Ada\nJob: mathematician\nBorn: 1815"


class Api(BaseHTTPRequestHandler):
    """It continues any prompt with what follows its last line in the document, a character a token."""

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.calls.append(body)
        status, data = self.server.faults.pop(0) if self.server.faults else (200, self.answer(body))
        self.send_response(status)
        self.end_headers()
        self.wfile.write(data.encode())

    def answer(self, body):
        chat = self.path == "/v1/chat/completions"
        prompt = body["messages"][-1]["content"] if chat else body["prompt"]
        rest = DOCUMENT.partition(prompt.rpartition("\n")[2])[2] or DOCUMENT
        text, reason = rest[: body["max_tokens"]], "length" if len(rest) >= body["max_tokens"] else "stop"
        for stop in body.get("stop", ()):
            text, reason = text.split(stop)[0], "stop" if stop in text else reason
        choices = [{"delta": {"content": c}} if chat else {"text": c} for c in text]
        events = [{"choices": [choice]} for choice in [*choices, {"finish_reason": reason}]]
        return "".join(f"data: {json.dumps(event)}\n\n" for event in events) + "data: [DONE]\n\n"

    def log_message(self, *_):
        pass


@pytest.fixture
def api():
    with ThreadingHTTPServer(("127.0.0.1", 0), Api) as server:
        server.calls, server.faults, server.url = [], [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def field(name, **fields):
    return f"{name}:" + gen(name, stop="\n", **fields) + "\n"


def run(api, expression, **options):
    with lang.Remote(api.url, **options) as backend:
        return lang.function(lambda s: s.__iadd__(expression)).run(backend)


CHAT = user("Who?") + assistant(gen("key", stop=":") + ":" + gen("Name", stop="\n") + "\n" + field("Job"))


@pytest.mark.parametrize(
    ("expression", "calls"),
    [
        (field("Name") + field("Job") + field("Born"), 1),
        (CHAT, 1),
        (field("Name") + field("Born") + field("Job"), 3),
        (field("Name") + field("Job", temperature=1) + field("Born", temperature=1), 2),
        (field("Name", max_tokens=12) + field("Job") + field("Born"), 2),
        (field("Name", max_tokens=2) + field("Job") + field("Born"), 2),
        (field("Name") + field("Job", max_tokens=5) + field("Born"), 3),
        (field("Name") + field("Job", max_tokens=15) + field("Born", max_tokens=15), 1),
    ],
    ids=["text", "chat", "mismatch", "other fields", "short call", "cut", "tighter limit", "limit that fits"],
)
def test_running_ahead_saves_calls_and_changes_no_text(api, expression, calls):
    plain = run(api, expression)
    assert len(api.calls) == 3
    ahead = run(api, expression, run_ahead=True)
    assert len(api.calls) - 3 == calls
    assert ahead.text() == plain.text()
    assert [ahead.reply(name) for name in ("Name", "Job")] == [plain.reply(name) for name in ("Name", "Job")]


def test_branches_do_not_share_what_ran_ahead(api):
    @lang.function
    def sample_twice(s):
        s += field("Name")
        for branch in s.fork(2):
            branch += field("Job")

    with lang.Remote(api.url, run_ahead=True) as backend:
        sample_twice.run(backend)
    assert len(api.calls) == 3


def test_a_busy_api_is_tried_again(api, monkeypatch):
    monkeypatch.setattr(remote, "_PAUSES_S", (0, 0))
    api.faults = [(429, "")] * 2
    assert run(api, field("Name"))["Name"] == " Ada"
    api.faults = [(429, '{"error": {"message": "slow down"}}')] * 3
    with pytest.raises(HiCacheError, match="slow down"):
        run(api, field("Name"))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ((502, "<html>Bad gateway"), "the server answered '<html>Bad gateway'"),
        ((200, 'data: {"choices": [{"text": "A"}]}\n\n'), "ended before the reply did"),
        ((200, 'data: {"error": {"message": "out of memory"}}\n\n'), "out of memory"),
        ((200, 'data: {"choices": [{"text": "A", "finish_reason": "abort"}]}\n\n'), "aborted the reply"),
    ],
    ids=range(4),
)
def test_a_broken_answer_is_an_error(api, fault, message):
    api.faults = [fault]
    with pytest.raises(HiCacheError, match=message):
        run(api, field("Name"))


def test_select_says_what_it_needs(api):
    with pytest.raises(HiCacheError, match="select needs a server that scores choices"):
        run(api, "Name:" + select("name", [" Ada", " Bob"]))


def test_a_wrong_url_or_key_is_named(api, server):
    with pytest.raises(InputError, match="url must be like"):
        lang.Remote("localhost:8000")
    with pytest.raises(HiCacheError, match="key"):
        run(server, field("Name"), api_key="wrong")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        api.url = f"http://127.0.0.1:{deaf.getsockname()[1]}"
        with pytest.raises(HiCacheError, match=f"the call to {api.url}/v1/ failed"):
            run(api, field("Name"))
