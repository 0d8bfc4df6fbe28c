"""The two libraries that compute masks, behind one face.

llguidance follows every grammar that is written here. The `ebnf` that users write is xgrammar's own dialect,
which has no lexer and so no equal in llguidance's.
"""

import functools
import re
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

# Forced text is found in `Matcher`. Left on, llguidance would allow only its own tokens for it.
_OPTIONS = '%llguidance {"no_forcing": true}\n'
# The matcher's allowance of time bounds a step, so these need only bound memory.
_LIMITS: dict[str, Any] = {
    "max_items_in_row": 50_000,
    "initial_lexer_fuel": 50_000_000,
    "step_lexer_fuel": 20_000_000,
    "step_max_items": 5_000_000,
    "max_lexer_states": 500_000,
}
# Where a grammar allows every text of such a kind, its tokens are allowed at once, and not tried one by one.
_SLICES = [
    *(rf'[^"\\\x00-\x1f\x7f]{{1,{most}}}' for most in (3, 5, 7, 10, 16, 30)),
    r'[^"\\\x00-\x1f\x7f]+',
]
# It is in no UTF-8 text, so both libraries are given it as the first byte of a special token.
_SPECIAL = b"\xff"


class Parser(Protocol):
    def fill(self, words: int) -> NDArray[np.int32]:
        """One bit for each token, which is set if it may come next."""

    def accept(self, token: int) -> bool:
        """Advance by a token. If it is not allowed, nothing changes."""

    def rollback(self, count: int) -> None: ...

    def is_complete(self) -> bool: ...

    def is_exhausted(self) -> bool:
        """Whether it has run into a limit of its library, after which it allows nothing."""


class _Tokens:
    """What llguidance reads a vocabulary from. It needs an end token, which comes after the model's own."""

    bos_token_id = None

    def __init__(self, pieces: Sequence[bytes], specials: Mapping[str, int]) -> None:
        self.tokens = [b"" if piece.startswith(_SPECIAL) else piece for piece in pieces]
        for name, token in specials.items():
            self.tokens[token] = _SPECIAL + name.encode()
        self.tokens += [*[b""] * (-len(pieces) % 32), _SPECIAL + b"<end of the grammar>"]
        self.eos_token_id = len(self.tokens) - 1

    def __call__(self, text: bytes) -> list[int]:
        """It tokenizes only to force text."""
        return []


def lark_tokenizer(pieces: Sequence[bytes], specials: Mapping[str, int]) -> Any:
    import llguidance

    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(pieces, specials)), slices=_SLICES)


def compile_lark(text: str, tokenizer: Any) -> Any:
    import llguidance

    limits = llguidance.LLParserLimits(**_LIMITS, verbose_errors=False)
    matcher = llguidance.LLMatcher(tokenizer, _OPTIONS + text, log_level=0, limits=limits)
    if matcher.is_error():
        raise ValueError(re.sub(r"^at \S+ ", "", matcher.get_error()).partition("\n")[0])
    return matcher


@functools.lru_cache(1024)
def matches_nothing(terminal: str) -> bool:
    matcher = compile_lark(f'start: TEXT\nTEXT: ({terminal}) "."', _byte_tokenizer())
    return not any(matcher.compute_bitmask()[:32])


@functools.cache
def _byte_tokenizer() -> Any:
    return lark_tokenizer([bytes([byte]) for byte in range(256)], {})


class LarkParser:
    def __init__(self, compiled: Any) -> None:
        self._matcher = compiled.deep_copy()

    def fill(self, words: int) -> NDArray[np.int32]:
        mask = np.frombuffer(self._matcher.compute_bitmask(), np.int32, words)
        return np.zeros_like(mask) if self._matcher.is_error() else mask

    def accept(self, token: int) -> bool:
        return bool(self._matcher.try_consume_tokens([token]))

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_accepting())

    def is_exhausted(self) -> bool:
        return self._matcher.is_error() and "NoExtension" not in self._matcher.get_error()


def ebnf_tokenizer(pieces: Sequence[bytes], specials: Collection[int]) -> Any:
    """Its free text takes any bytes, so it is told of no special token but those that the grammar needs."""
    import xgrammar

    named = [_SPECIAL + b"%d" % token if token in specials else piece for token, piece in enumerate(pieces)]
    return xgrammar.TokenizerInfo(named, stop_token_ids=[])


def compile_ebnf(text: str, root: str, tokenizer: Any) -> Any:
    import xgrammar

    return xgrammar.GrammarCompiler(tokenizer, max_threads=1).compile_grammar(text, root_rule_name=root)


class EbnfParser:
    def __init__(self, compiled: Any) -> None:
        import xgrammar

        self._matcher = xgrammar.GrammarMatcher(compiled)
        self._unknown = set(compiled.tokenizer_info.special_token_ids)

    def fill(self, words: int) -> NDArray[np.int32]:
        mask = np.zeros(words, np.int32)
        self._matcher.fill_next_token_bitmask(mask)
        return mask

    def accept(self, token: int) -> bool:
        # It would log a warning for a token that has no bytes.
        return token not in self._unknown and bool(self._matcher.accept_token(token))

    def rollback(self, count: int) -> None:
        self._matcher.rollback(count)

    def is_complete(self) -> bool:
        return bool(self._matcher.is_completed())

    def is_exhausted(self) -> bool:
        return False
