"""Between text and tokens: prompts one way, and replies, piece by piece, the other."""

import codecs
import inspect
import itertools
import re
from collections.abc import Container, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import jinja2

from hicache import InputError

_BROKEN = "\ufffd"
_CONTEXT_TOKENS = 4
_SEARCHED_TOKENS = 32
_MOST_UNREAD_TOKENS = 16
_SLICE_CHARS = 1 << 18
# More tokens than a cut through a text can add to it.
_TOKENS_PER_CUT = 256
# Byte-level vocabularies spell a printable byte as itself, and the others as U+0100 and up.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Codec:
    """A transformers tokenizer. Without one, prompts must be ids, and replies are ids in decimal."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._pieces: dict[int, bytes] = {}
        self._skipped: dict[tuple[int, bool], bool] = {}

    @cached_property
    def longest_token_chars(self) -> int:
        return max(map(len, self._required().get_vocab()))

    @cached_property
    def added_tokens(self) -> dict[str, int]:
        """Those that are never split or joined, which is how a model's markers are held."""
        return dict(self._tokenizer.get_added_vocab()) if self._tokenizer else {}

    @property
    def template_source(self) -> str:
        return str(self._required().chat_template)

    def tokens_named_in(self, *texts: str) -> frozenset[int]:
        return frozenset(
            self.added_tokens[name] for text in texts for name in self._added_pattern.findall(text)
        )

    def find_added_tokens(self, text: str) -> list[int]:
        """Where each begins."""
        return [found.start() for found in self._added_pattern.finditer(text)]

    @cached_property
    def _added_pattern(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(map(re.escape, sorted(self.added_tokens, key=len, reverse=True))) or "(?!)"
        )

    @cached_property
    def _reserved_variables(self) -> set[str]:
        """As keywords they would steer the tokenizer, and one would run a client's own template."""
        arguments = inspect.signature(self._tokenizer.apply_chat_template).parameters
        return {*arguments, "conversations", "messages", "self"} - {"documents"}

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        continued: bool = False,
        asks: bool = True,
        tools: list[dict[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text that `asks` for the assistant's message or, if `continued`, for more of the last one."""
        if not self._required().chat_template:
            raise InputError("messages need a chat template, and this model has none; use one that has")
        if taken := sorted(self._reserved_variables.intersection(variables or ())):
            raise InputError(
                f"chat_template_kwargs has {taken[0]!r}, which is no variable of a template; leave it out"
            )
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(messages),
                tokenize=False,
                add_generation_prompt=asks and not continued,
                continue_final_message=continued,
                tools=tools,
                **variables or {},
            )
        except (jinja2.TemplateError, ArithmeticError, LookupError, TypeError, ValueError) as error:
            reason = str(error)[:200]
            raise InputError(f"messages were refused by the model's chat template: {reason}") from None
        return text

    def encode(self, text: str, *, rendered: bool = False) -> list[int]:
        """A template has already put its special tokens into `rendered` text."""
        tokens: list[int] = self._required().encode(text, add_special_tokens=not rendered, verbose=False)
        return tokens

    def exceeds(self, text: str, tokens: int) -> bool:
        """Whether a text is sure to have more tokens than that.

        A tokenizer takes some hundred bytes for each character, so a text that is probably far too long is
        counted slice by slice, and only as far as needed.
        """
        if len(text) > tokens * self.longest_token_chars:
            return True
        if len(text) <= max(_SLICE_CHARS, 6 * tokens):
            return False
        slices = (text[start : start + _SLICE_CHARS] for start in range(0, len(text), _SLICE_CHARS))
        counts = (len(self.encode(part, rendered=True)) - _TOKENS_PER_CUT for part in slices)
        return any(count > tokens for count in itertools.accumulate(counts))

    def continuations(self, prompt: list[int], texts: Sequence[str]) -> tuple[list[int], list[list[int]]]:
        """The prompt's tokens that no text changes, and each text's, as spelled together with the prompt."""
        context = self.decode(prompt[-4 * _CONTEXT_TOKENS :], special=True)
        alone, *wholes = (self.encode(context + text, rendered=True) for text in ("", *texts))
        shared = 0
        while shared < len(alone) and all(whole[shared:-1][:1] == [alone[shared]] for whole in wholes):
            shared += 1
        kept = len(prompt) - len(alone[shared:])
        if kept < 1 or prompt[kept:] != alone[shared:]:
            return prompt, [self.encode(text, rendered=True) for text in texts]
        return prompt[:kept], [whole[shared:] for whole in wholes]

    def decode(self, tokens: Sequence[int], *, special: bool = False) -> str:
        if self._tokenizer is None:
            return "".join(f" {token}" for token in tokens)
        text: str = self._tokenizer.decode(
            tokens, skip_special_tokens=not special, clean_up_tokenization_spaces=False
        )
        return text

    def piece(self, token: int) -> bytes:
        """One token's bytes, which may be part of a character."""
        if token not in self._pieces:
            # Some tokenizers drop the space before a first token, so this takes the second of two.
            once, twice = (self.decode([token] * n, special=True) for n in (1, 2))
            piece = twice[len(once) :].encode()
            if _BROKEN in once:
                name = self._tokenizer.convert_ids_to_tokens(token)
                if re.fullmatch(r"<0x[0-9A-F]{2}>", name):
                    piece = bytes.fromhex(name[3:5])
                elif set(name) <= _BYTE_OF.keys():
                    piece = bytes(_BYTE_OF[letter] for letter in name)
            self._pieces[token] = piece
        return self._pieces[token]

    def skips(self, token: int, *, special: bool) -> bool:
        """Whether `decode` leaves a token out, as it does a special one or an id beyond the vocabulary."""
        if (token, special) not in self._skipped:
            self._skipped[token, special] = not self.decode([token, token], special=special)
        return self._skipped[token, special]

    def ends_inside_character(self, tokens: Sequence[int]) -> bool:
        """Whether more tokens could complete the last character."""
        decoder = codecs.getincrementaldecoder("utf-8")("replace")
        decoder.decode(b"".join(map(self.piece, tokens[-_CONTEXT_TOKENS:])))
        return bool(decoder.getstate()[0])

    def _required(self) -> Any:
        if self._tokenizer is None:
            raise InputError("prompt is text, but this model's folder has no tokenizer; give token ids")
        return self._tokenizer


class TextStream:
    """Decodes a reply as it grows. Each piece ends on a whole character, and before any stop string.

    Only a window of the last tokens is decoded, so a token costs the same whatever came before it. Special
    tokens are left out, unless `special` asks for all or `shown` has them.
    """

    def __init__(
        self,
        codec: Codec,
        stops: Sequence[str] = (),
        after: Sequence[int] = (),
        *,
        special: bool = False,
        shown: Container[int] = (),
        keeps_stop: bool = False,
    ) -> None:
        self._codec, self._special, self._shown = codec, special, shown
        self._stops, self._keeps_stop = stops, keeps_stop
        self._decode = partial(codec.decode, special=True)
        # How a token reads depends on those before it, so the last ones that were read stay in the window.
        self._window = self._context(after)
        self._read = len(self._window)
        self._read_chars = len(self._decode(self._window))
        """How much of the window's text has been taken."""
        self._held = ""
        self._may_stop = True
        self.decoded_chars = 0
        self.stopped: str | None = None
        """The stop string that ended it."""

    def add(self, token: int, *, may_stop: bool = True) -> str:
        self._may_stop = may_stop
        if self._skips(token):
            return ""
        self._window.append(token)
        new = self._unread()
        if new.endswith(_BROKEN) and self._codec.ends_inside_character(self._window):
            # The whole characters before the broken one may already hold a stop string.
            if may_stop and any(stop in self._held + new.rstrip(_BROKEN) for stop in self._stops):
                return self._release(new.rstrip(_BROKEN))
            if len(self._window) - self._read < _MOST_UNREAD_TOKENS:
                return ""
            # Token after token ends inside a character. All but the last character are settled.
            del self._window[:-_CONTEXT_TOKENS]
            self._read, self._read_chars = 0, len(self._decode(self._window)) - 1
            return self._release(new[:-1])
        if new or len(self._window) - self._read >= _MOST_UNREAD_TOKENS:
            del self._window[: self._read]
            self._read, self._read_chars = len(self._window), len(self._decode(self._window))
        return self._release(new)

    def end(self) -> str:
        return "" if self.stopped else self._release(self._unread(), last=True)

    def _skips(self, token: int) -> bool:
        return self._codec.skips(token, special=self._special or token in self._shown)

    def _context(self, before: Sequence[int]) -> list[int]:
        """The last few tokens that read as whole characters. With none, a reply may lose its first space."""
        tokens = [t for t in before[-_SEARCHED_TOKENS:] if not self._skips(t)]
        for end in range(len(tokens), 0, -1):
            for start in range(max(0, end - _CONTEXT_TOKENS), end):
                if _BROKEN not in self._decode(tokens[start:end]):
                    return tokens[start:end]
        return []

    def _unread(self) -> str:
        return self._decode(self._window)[self._read_chars :]

    def _release(self, new: str, *, last: bool = False) -> str:
        self.decoded_chars += len(new)
        text = self._held + new
        if self._may_stop and (found := [(at, stop) for stop in self._stops if (at := text.find(stop)) >= 0]):
            at, self.stopped = min(found)
            return text[:at] + (self.stopped if self._keeps_stop else "")
        safe = len(text) if last else self._first_doubt(text)
        self._held = text[safe:]
        return text[:safe]

    def _first_doubt(self, text: str) -> int:
        """Where the longest tail that may grow into a stop string begins."""
        tails = range(len(text)) if self._stops else ()
        return next(
            (i for i in tails if any(stop[:-1].startswith(text[i:]) for stop in self._stops)), len(text)
        )
