"""The process that tries grammars out, since a grammar can crash a library or keep it busy for hours.

It imports them once, and forks for each grammar, which then has its own limits on time and memory. Its
standard input is a socket. Each message on it carries another socket, which gives a pickled `(vocabulary,
kind, source, limit_s)` and takes a pickled `(error, source, size_bytes)`. It ends with its parent.
"""

import json
import os
import pickle
import random
import re
import resource
import signal
import socket
import time
from collections.abc import Mapping
from typing import Any

import llguidance  # noqa: F401
import psutil
import xgrammar  # noqa: F401

from hicache import InputError
from hicache.engine.decoding.grammar import grammars
from hicache.engine.decoding.grammar.lark import split
from hicache.engine.decoding.grammar.matcher import Grammar, Source, Vocabulary
from hicache.engine.decoding.grammar.replies import reply_lark
from hicache.engine.decoding.grammar.thought import EBNF_ROOT, FINAL, thought_of

_TRIAL_TOKENS = 400
_TRIAL_S = 2.0
_UTF8_BYTES = 243
"""So many different bytes occur in UTF-8."""
_LEAST_BYTES = 128 << 10


def translate(
    kind: str, source: Any, thought: Mapping[str, Any] | None, specials: Mapping[str, int]
) -> Source:
    first = thought_of(thought)
    if kind != "ebnf":
        return Source(reply_lark(kind, source, first, specials))
    if first is None:
        return Source(source, "root")
    named = split(first.opening + first.closing + FINAL, specials)
    return Source(first.ebnf(source, specials), EBNF_ROOT, frozenset(p for p in named if isinstance(p, int)))


def _compile(
    pieces: list[bytes], specials: dict[str, int], kind: str, given: Any, thought: Any
) -> tuple[Source, int]:
    source = translate(kind, given, thought, specials)
    if source.ebnf_root is None and sum(len(piece) == 1 for piece in pieces) >= _UTF8_BYTES:
        # llguidance would take longer to read the words than to compile, and needs none of them for that.
        pieces = [piece if len(piece) == 1 else b"" for piece in pieces]
    grammar = _measured(Vocabulary(pieces, specials), source)
    if grammar.size_bytes > grammars.MAX_COMPILED_BYTES:
        raise InputError(f"{kind} compiles to over {grammars.MAX_COMPILED_BYTES >> 20} MiB; make it smaller")
    try:
        _try_out(grammar)
    except InputError as error:
        raise InputError(kind + str(error).removeprefix("grammar")) from None
    return source, grammar.size_bytes


def _measured(vocabulary: Vocabulary, source: Source) -> Grammar:
    """llguidance does not tell a grammar's size, so it is taken to be what this process grows by."""
    vocabulary.prepare(source)
    process, kept = psutil.Process(), []
    # The first time, that includes working memory, which a second time uses again.
    for _ in range(2):
        before = process.memory_info().rss
        kept.append(grammar := vocabulary.compile(source))
        if source.ebnf_root is not None:
            break
        grammar.size_bytes = max(process.memory_info().rss - before, _LEAST_BYTES + len(source.text))
        if grammar.size_bytes <= grammars.MAX_COMPILED_BYTES // 4:
            break
    return grammar


def _try_out(grammar: Grammar) -> None:
    """Write random texts, so that a grammar which is slow to match, or has dead ends, fails here."""
    draw, matcher, deadline = random.Random(0), grammar.start(), time.process_time() + _TRIAL_S
    short = [token for token, piece in enumerate(grammar.pieces) if len(piece) == 1]
    for _ in range(_TRIAL_TOKENS):
        if matcher.ended:
            matcher = grammar.start()
        if matcher.ended or time.process_time() > deadline:
            return
        allowed = matcher.allowed()
        # Single bytes leave a free string sooner than whole words do.
        tokens = [token for token in short if allowed[token]] or allowed.nonzero()[0].tolist()
        matcher.accept(draw.choice(tokens))


def _answer(connection: socket.socket) -> None:
    signal.alarm(grammars.COMPILE_WALL_S)
    os.nice(5)  # The engine goes first.
    memory = psutil.Process().memory_info().vms + grammars.COMPILE_BYTES
    resource.setrlimit(resource.RLIMIT_AS, (memory, resource.getrlimit(resource.RLIMIT_AS)[1]))
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    vocabulary, kind, given, limit_s = pickle.load(connection.makefile("rb"))
    pieces, specials = pickle.loads(vocabulary)
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    # xgrammar's warnings quote the grammar, which is a client's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    error, source, size_bytes = None, None, 0
    try:
        source, size_bytes = _compile(pieces, specials, kind, *json.loads(given))
    except InputError as refusal:
        error = str(refusal)
    except RecursionError:
        error = f"{kind} is nested too deeply, or is defined by itself; make it flatter"
    except Exception as failure:
        reason = re.sub(r"^\[.*?\] \S+: (Check failed: .*? is false: )?", "", str(failure).strip())
        error = f"{kind} cannot be compiled: {reason[:200] or type(failure).__name__}"
    connection.sendall(pickle.dumps((error, source, size_bytes)))


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    parent = socket.socket(fileno=0)
    parent.sendall(b"!")
    while descriptors := socket.recv_fds(parent, 1, 1)[1]:
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                try:
                    _answer(connection)
                finally:
                    os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    main()
