"""Compiles grammars for one model, once another process has tried them, and remembers them."""

import importlib.util
import json
import os
import pickle
import reprlib
import socket
import subprocess
import sys
import threading
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import cached_property
from typing import Any, TypeAlias

from hicache import HiCacheError, InputError
from hicache.engine.decoding.grammar.matcher import Grammar, Vocabulary
from hicache.engine.model.loading import Model

MAX_SOURCE_BYTES = 256 << 10
MAX_COMPILED_BYTES = 32 << 20
COMPILE_S = 10.0
"""Of processor time."""
COMPILE_WALL_S = 60
COMPILE_BYTES = 1 << 30
MAX_COMPILING = 8
CACHE_BYTES = 256 << 20
CACHE_ENTRIES = 1024
_START_S = 120.0

Key: TypeAlias = tuple[str, str]


class Grammars:
    """Any thread may call. Each method raises `InputError`, in bounded time, for what it cannot enforce."""

    def __init__(self, model: Model) -> None:
        if not isinstance(model, Model):
            raise InputError(f"model is of type {type(model).__name__}; call Grammars(load_model(name))")
        self._cache = GrammarCache(model)

    def json(self, schema: Mapping[str, Any] | None = None) -> Grammar:
        """Values that are valid against a JSON schema or, with none, any object."""
        return self._cache.submit("schema", {"type": "object"} if schema is None else schema).result()

    def regex(self, pattern: str) -> Grammar:
        return self._cache.submit("regex", pattern).result()

    def ebnf(self, text: str) -> Grammar:
        return self._cache.submit("ebnf", text).result()

    def choice(self, texts: Sequence[str]) -> Grammar:
        return self._cache.submit("choice", texts).result()


class GrammarCache:
    """The same without waiting. A kind is schema, regex, ebnf, choice or tools."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._lock, self._vocabulary_lock = threading.RLock(), threading.Lock()
        self._cache: OrderedDict[Key, Future[Grammar]] = OrderedDict()
        self._sizes: dict[Key, int] = {}
        self._threads = ThreadPoolExecutor(MAX_COMPILING, "hicache-grammar")

    def submit(self, kind: str, source: Any) -> "Future[Grammar]":
        """Start compiling, unless that was done before. Others may share the future: do not cancel it."""
        return self.submit_key(key_of(kind, source))

    def submit_key(self, key: Key) -> "Future[Grammar]":
        with self._lock:
            if future := self._cache.get(key):
                self._cache.move_to_end(key)
            else:
                self._check_support(key[0])
                future = self._cache[key] = self._threads.submit(self._compile, *key)
                future.add_done_callback(lambda done: self._keep(key, done))
        return future

    def knows(self, key: Key) -> bool:
        """Whether `submit_key` would start nothing."""
        return key in self._cache

    def _check_support(self, kind: str) -> None:
        if not all(map(importlib.util.find_spec, ("llguidance", "xgrammar", "jsonschema", "referencing"))):
            raise InputError(f"{kind} needs an extra; in hicache's folder, run pip install '.[grammar]'")
        if self._model.tokenizer is None:
            raise InputError(f"{kind} needs a tokenizer, and this model's folder has none; add one")

    def _keep(self, key: Key, future: "Future[Grammar]") -> None:
        """Refusals are kept too, so that a client which tries again costs nothing."""
        error = future.exception()
        with self._lock:
            self._sizes[key] = len(key[1]) + (0 if error else future.result().size_bytes)
            if error and not isinstance(error, InputError):
                del self._cache[key], self._sizes[key]
            while len(self._sizes) > CACHE_ENTRIES or sum(self._sizes.values()) > CACHE_BYTES:
                oldest = next(key for key in self._cache if key in self._sizes)
                del self._cache[oldest], self._sizes[oldest]

    @cached_property
    def _vocabulary(self) -> tuple[Vocabulary, bytes]:
        import xgrammar

        model, tokenizer = self._model, self._model.tokenizer
        info = xgrammar.TokenizerInfo.from_huggingface(
            tokenizer, vocab_size=model.vocab_size, stop_token_ids=[0]
        )
        # A special token carries structure, so its name must not count as text.
        special = {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        special.update(tokenizer.all_special_ids, model.eos_token_ids)
        pieces = [b"" if token in special else bytes(piece) for token, piece in enumerate(info.decoded_vocab)]
        names = {
            tokenizer.convert_ids_to_tokens(token): token
            for token in special
            if token < min(len(pieces), len(tokenizer))
        }
        return Vocabulary(pieces, names), pickle.dumps((pieces, names))

    def _compile(self, kind: str, source: str) -> Grammar:
        with self._vocabulary_lock:
            vocabulary, pickled = self._vocabulary
        with _compiler.connect() as connection, connection.makefile("rb") as answer:
            connection.sendall(pickle.dumps((pickled, kind, source, COMPILE_S)))
            try:
                error, translated, size_bytes = pickle.load(answer)
            except (EOFError, pickle.UnpicklingError):
                limits = f"{COMPILE_S:g} s and {COMPILE_BYTES >> 20:,} MiB"
                error = f"{kind} could not be compiled within {limits}; make it smaller or simpler"
        if error:
            raise InputError(error)
        with self._vocabulary_lock:
            vocabulary.prepare(translated)
        # Compiling again is cheaper than passing it on, which takes space by the square of its size.
        return vocabulary.compile(translated, size_bytes)


def key_of(kind: str, source: Any, thought: Mapping[str, Any] | None = None) -> Key:
    """The kind, and the rest as JSON. Raises `InputError` for a source of the wrong type or size.

    The grammar binds after the `thought`, which is as `thought_of` takes it.
    """
    if kind in ("regex", "ebnf") and not isinstance(source, str):
        raise InputError(f"{kind} is {reprlib.repr(source)}; it must be text")
    if kind == "choice" and not (isinstance(source, list | tuple) and set(map(type, source)) == {str}):
        raise InputError(f"choice is {reprlib.repr(source)}; it must be a list of one or more texts")
    try:
        text = json.dumps(source, ensure_ascii=False, allow_nan=False)
        size = len(text.encode())
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{kind} cannot be written as JSON: {error}") from None
    if size > MAX_SOURCE_BYTES:
        raise InputError(f"{kind} has {size:,} bytes; give at most {MAX_SOURCE_BYTES:,}")
    return kind, f"[{text}, {json.dumps(thought, sort_keys=True)}]"


class _Compiler:
    """The process in `compiler`, which all models share. It starts on demand, again if it died."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def connect(self) -> socket.socket:
        with self._lock:
            if self._process is None or self._process.poll() is not None:
                self._start()
            ours, theirs = socket.socketpair()
            with theirs:
                socket.send_fds(self._control, [b"!"], [theirs.fileno()])
        ours.settimeout(2 * COMPILE_WALL_S)
        return ours

    def _start(self) -> None:
        self._control, theirs = socket.socketpair()
        # It forks, so it must have no threads. In a session of its own, Ctrl-C does not reach it.
        threads = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        variables = {**os.environ, **threads, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))}
        command = [sys.executable, "-P", "-m", "hicache.engine.decoding.grammar.compiler"]
        with theirs:
            self._process = subprocess.Popen(
                command, stdin=theirs.fileno(), env=variables, start_new_session=True
            )
        self._control.settimeout(_START_S)
        if not self._control.recv(1):
            raise HiCacheError("the process that compiles grammars did not start; see its error above")


_compiler = _Compiler()
