"""A compiled grammar, and the matcher that follows one reply through it. `Grammars` compiles them.

All of a matcher's calls run on the engine's thread, so each is bounded: forced text by its length, and masks
by an allowance of processor time, which a grammar that would slow down the whole batch uses up.
"""

import functools
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from hicache import InputError
from hicache.engine.decoding.grammar import parsers

MAX_FORCED_BYTES = 256
ALLOWANCE_S = 1.0
ALLOWANCE_PER_TOKEN_S = 0.025


_T = TypeVar("_T")


class Source(NamedTuple):
    """A grammar as a library reads it."""

    text: str
    ebnf_root: str | None = None
    """None if it is in Lark."""
    ebnf_specials: frozenset[int] = frozenset()


class Vocabulary:
    """Each token's bytes, and the special tokens by name. Those have no bytes, so no text holds them."""

    def __init__(self, pieces: Sequence[bytes], specials: Mapping[str, int]) -> None:
        self.pieces, self.specials = pieces, specials
        self.words = -(-len(pieces) // 32)
        self.byte_tokens = {piece: token for token, piece in enumerate(pieces) if len(piece) == 1}
        self._firsts = np.array([piece[0] if piece else -1 for piece in pieces])
        self._others: dict[int, NDArray[np.int32]] = {}
        self._for_lark = functools.cache(lambda: parsers.lark_tokenizer(pieces, specials))
        self._for_ebnf = functools.cache(lambda needed: parsers.ebnf_tokenizer(pieces, needed))

    def prepare(self, source: Source) -> Any:
        """The tokens as the library that reads this source needs them. They are made once."""
        return self._for_lark() if source.ebnf_root is None else self._for_ebnf(source.ebnf_specials)

    def compile(self, source: Source, size_bytes: int = 0) -> "Grammar":
        """It can crash, or take hours, for a text that `compiler` has not tried and measured."""
        if source.ebnf_root is None:
            compiled = parsers.compile_lark(source.text, self.prepare(source))
            return Grammar(lambda: parsers.LarkParser(compiled), self, size_bytes)
        compiled = parsers.compile_ebnf(source.text, source.ebnf_root, self.prepare(source))
        return Grammar(lambda: parsers.EbnfParser(compiled), self, compiled.memory_size_bytes)

    def shared_byte(self, mask: NDArray[np.int32]) -> bytes:
        """The byte with which all tokens of a mask begin, if there is one."""
        at = int((mask != 0).argmax())
        if not (word := int(mask[at])):
            return b""
        byte = int(self._firsts[32 * at + (word & -word).bit_length() - 1])
        if byte < 0:
            return b""
        if byte not in self._others:
            others = np.pad(self._firsts != byte, (0, -len(self._firsts) % 32))
            self._others[byte] = np.packbits(others, bitorder="little").view(np.int32)
        return b"" if (mask & self._others[byte]).any() else bytes([byte])


class Grammar:
    """The texts that a reply may have. It never changes, so requests and threads can share it."""

    def __init__(self, start: Callable[[], parsers.Parser], vocabulary: Vocabulary, size_bytes: int) -> None:
        self._start, self._vocabulary, self.size_bytes = start, vocabulary, size_bytes
        self.pieces = vocabulary.pieces

    def start(self, stops: Iterable[int] = ()) -> "Matcher":
        """`stops` are the tokens that end a reply. They are allowed just where the text is complete."""
        return Matcher(self._start(), self._vocabulary, list(stops))


class Matcher:
    def __init__(self, parser: parsers.Parser, vocabulary: Vocabulary, stops: list[int]) -> None:
        self._parser, self._vocabulary, self._stops = parser, vocabulary, stops
        self._stopped = False
        self._next: NDArray[np.int32] | None = None
        self._allowance_s = ALLOWANCE_S

    @property
    def ended(self) -> bool:
        """A stop token was accepted, or the text is complete and nothing may follow."""
        return self._stopped or (self._parser.is_complete() and not self._mask().any())

    def allowed(self) -> NDArray[np.bool_]:
        """Whether each token may come next. Raises `InputError` if the reply cannot go on."""
        count = len(self._vocabulary.pieces)
        allowed = np.unpackbits(self._mask().view(np.uint8), count=count, bitorder="little").view(np.bool_)
        allowed[self._stops] = self._parser.is_complete()
        if self._allowance_s < 0:
            limit = f"{ALLOWANCE_PER_TOKEN_S * 1000:g} ms"
            raise InputError(f"grammar takes over {limit} a token to match; make it less ambiguous")
        if not allowed.any():
            if self._parser.is_exhausted():
                raise InputError("grammar needs too many states to match; leave out its longest counts")
            raise InputError("grammar leads to text that no token can continue; give every rule an end")
        return allowed

    def accept(self, token: int) -> bool:
        """Advance by a token. If it is not allowed, nothing changes."""
        if self._stopped:
            return False
        if token in self._stops:
            self._stopped = self._parser.is_complete()
            return self._stopped
        if not self._timed(self._parser.accept, token):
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
        # The libraries' own searches for them have no bound, and one never returns from `root ::= "a" root`.
        forced, mask = b"", self._mask()
        while len(forced) < MAX_FORCED_BYTES and self._allowance_s >= 0 and not self._parser.is_complete():
            byte = self._vocabulary.shared_byte(mask)
            token = self._vocabulary.byte_tokens.get(byte)
            if token is None or not self._timed(self._parser.accept, token):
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
        return self._timed(self._parser.fill, self._vocabulary.words)

    def _timed(self, call: Callable[[int], _T], argument: int) -> _T:
        start = time.thread_time()
        result = call(argument)
        self._allowance_s -= time.thread_time() - start
        return result
