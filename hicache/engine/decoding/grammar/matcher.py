"""A compiled grammar, and the matcher that follows one reply through it. `Grammars` compiles them.

All of a matcher's calls run on the engine's thread, so each is bounded: forced text by its length, and masks
by an allowance of processor time, which a grammar that would slow down the whole batch uses up.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from hicache import InputError

MAX_FORCED_BYTES = 256
ALLOWANCE_S = 1.0
ALLOWANCE_PER_TOKEN_S = 0.025


class Vocabulary:
    """Each token's bytes. A token with none, such as a special one, is in no grammar."""

    def __init__(self, pieces: Sequence[bytes]) -> None:
        import xgrammar

        self.pieces = pieces
        self._info = xgrammar.TokenizerInfo(list(pieces), stop_token_ids=[])
        self.words = -(-len(pieces) // 32)
        self._firsts = np.array([piece[0] if piece else -1 for piece in pieces])
        self._others: dict[int, NDArray[np.int32]] = {}

    def compile(self, ebnf: str) -> "Grammar":
        """It can crash, or take hours, for a text that `grammar_compiler` has not tried."""
        import xgrammar

        return Grammar(xgrammar.GrammarCompiler(self._info, max_threads=1).compile_grammar(ebnf), self)

    def shared_byte(self, mask: NDArray[np.int32]) -> bytes:
        """The byte with which all tokens of a mask begin, if there is one."""
        at = int((mask != 0).argmax())
        if not (word := int(mask[at])):
            return b""
        byte = int(self._firsts[32 * at + (word & -word).bit_length() - 1])
        if byte not in self._others:
            others = np.pad(self._firsts != byte, (0, -len(self._firsts) % 32))
            self._others[byte] = np.packbits(others, bitorder="little").view(np.int32)
        return b"" if (mask & self._others[byte]).any() else bytes([byte])


class Grammar:
    """The texts that a reply may have. It never changes, so requests and threads can share it."""

    def __init__(self, compiled: Any, vocabulary: Vocabulary) -> None:
        self._compiled, self._vocabulary = compiled, vocabulary
        self.pieces = vocabulary.pieces
        self.size_bytes: int = compiled.memory_size_bytes

    def start(self, stops: Iterable[int] = ()) -> "Matcher":
        """`stops` are the tokens that end a reply. They are allowed just where the text is complete."""
        import xgrammar

        return Matcher(xgrammar.GrammarMatcher(self._compiled), self._vocabulary, list(stops))


class Matcher:
    def __init__(self, parser: Any, vocabulary: Vocabulary, stops: list[int]) -> None:
        self._parser, self._vocabulary, self._stops = parser, vocabulary, stops
        self._stopped = False
        self._next: NDArray[np.int32] | None = None
        self._allowance_s = ALLOWANCE_S

    @property
    def ended(self) -> bool:
        """A stop token was accepted, or the text is complete and nothing may follow."""
        return self._stopped or (self._parser.is_completed() and not self._mask().any())

    def allowed(self) -> NDArray[np.bool_]:
        """Whether each token may come next. Raises `InputError` if the reply cannot go on."""
        count = len(self._vocabulary.pieces)
        allowed = np.unpackbits(self._mask().view(np.uint8), count=count, bitorder="little").view(np.bool_)
        allowed[self._stops] = self._parser.is_completed()
        if self._allowance_s < 0:
            limit = f"{ALLOWANCE_PER_TOKEN_S * 1000:g} ms"
            raise InputError(f"grammar takes over {limit} a token to match; make it less ambiguous")
        if not allowed.any():
            raise InputError("grammar leads to text that no token can continue; give every rule an end")
        return allowed

    def accept(self, token: int) -> bool:
        """Advance by a token. If it is not allowed, nothing changes."""
        if self._stopped:
            return False
        if token in self._stops:
            self._stopped = bool(self._parser.is_completed())
            return self._stopped
        if not (self._vocabulary.pieces[token] and self._timed(self._parser.accept_token, token)):
            return False
        self._next = None
        self._allowance_s = min(ALLOWANCE_S, self._allowance_s + ALLOWANCE_PER_TOKEN_S)
        return True

    def rollback(self, count: int) -> None:
        """Take back the last `count` tokens that were accepted."""
        if count and self._stopped:
            self._stopped, count = False, count - 1
        if count:
            self._parser.rollback(count)
            self._next = None

    def forced(self) -> str:
        """Whole characters with which every continuation begins."""
        # xgrammar's own search for them never returns from `root ::= "a" root`.
        forced, mask = b"", self._mask()
        while len(forced) < MAX_FORCED_BYTES and self._allowance_s >= 0 and not self._parser.is_completed():
            byte = self._vocabulary.shared_byte(mask)
            if not (byte and self._timed(self._parser.accept_string, byte)):
                break
            forced, mask = forced + byte, self._fill()
        if forced:
            self._parser.rollback(len(forced))
        try:
            return forced.decode()
        except UnicodeDecodeError as error:
            return forced[: error.start].decode()

    def _mask(self) -> NDArray[np.int32]:
        if self._next is None:
            self._next = self._fill()
        return self._next

    def _fill(self) -> NDArray[np.int32]:
        mask = np.zeros(self._vocabulary.words, np.int32)
        self._timed(self._parser.fill_next_token_bitmask, mask)
        return mask

    def _timed(self, call: Callable[[Any], bool], argument: Any) -> bool:
        start = time.thread_time()
        result = call(argument)
        self._allowance_s -= time.thread_time() - start
        return result
