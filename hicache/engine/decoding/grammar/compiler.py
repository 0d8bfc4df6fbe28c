"""The process that tries grammars out, since a grammar can crash xgrammar or keep it busy for hours.

It imports xgrammar once, and forks for each grammar, which then has its own limits on time and memory. Its
standard input is a socket. Each message on it carries another socket, which gives a pickled `(pieces, kind,
source, limit_s)` and takes a pickled `(error, ebnf)`. It ends with its parent.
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
from typing import Any

import psutil

from hicache import InputError
from hicache.engine.decoding.grammar import grammars
from hicache.engine.decoding.grammar.calls import calls_ebnf
from hicache.engine.decoding.grammar.matcher import Grammar, Vocabulary
from hicache.engine.decoding.grammar.regex import Regex, literal
from hicache.engine.decoding.grammar.schema import Rules

_TRIAL_TOKENS = 400
_TRIAL_S = 2.0


def to_ebnf(kind: str, source: Any) -> str:
    rules = Rules()
    match kind:
        case "schema":
            return rules.text(rules.add(source, kind))
        case "tools":
            return calls_ebnf(rules, **source)
        case "regex":
            return f"root ::= {Regex(source, kind).ebnf()}"
        case "choice":
            return f"root ::= {' | '.join(map(literal, source))}"
    return str(source)


def _compile(pieces: list[bytes], kind: str, source: Any) -> str:
    grammar = Vocabulary(pieces).compile(ebnf := to_ebnf(kind, source))
    if grammar.size_bytes > grammars.MAX_COMPILED_BYTES:
        raise InputError(f"{kind} compiles to over {grammars.MAX_COMPILED_BYTES >> 20} MiB; make it smaller")
    try:
        _try_out(grammar)
    except InputError as error:
        raise InputError(kind + str(error).removeprefix("grammar")) from None
    return ebnf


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
    pieces, kind, source, limit_s = pickle.load(connection.makefile("rb"))
    signal.setitimer(signal.ITIMER_PROF, limit_s)
    # xgrammar's warnings quote the grammar, which is a client's text.
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    error = ebnf = None
    try:
        ebnf = _compile(pickle.loads(pieces), kind, json.loads(source))
    except InputError as refusal:
        error = str(refusal)
    except RecursionError:
        error = f"{kind} is nested too deeply, or is defined by itself; make it flatter"
    except Exception as failure:
        reason = re.sub(r"^\[.*?\] \S+: (Check failed: .*? is false: )?", "", str(failure).strip())
        error = f"{kind} cannot be compiled: {reason[:200] or type(failure).__name__}"
    connection.sendall(pickle.dumps((error, ebnf)))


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
