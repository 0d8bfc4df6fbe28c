"""Goes on from the tokens that a reply was generated as, where its text would now be split differently.

A model may write "un" and "able" where the tokenizer would say "unable". The next turn's prompt then parts
from the cached pages there. With the earlier tokens put back, the prompt is the same text, and hits to its
end.
"""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from hicache.engine.decoding.text import Codec
from hicache.engine.server.memory import View

Tokens = NDArray[np.int32]

_SEAM_TOKENS = 8
_TRIED_ENDS = 256


class ReplyTokens:
    """A conversation is known by the digest of its text, up to where the template ends the reply."""

    def __init__(self, codec: Codec) -> None:
        self._codec = codec

    def keep(self, known: View[Tokens], text: str, prompt: Sequence[int], reply: Sequence[int]) -> None:
        """`text` is the prompt's, and `reply` is without the token that ended it."""
        whole = text + self._text_after(prompt, reply)
        tokens = np.array([*prompt, *reply], np.int32)
        known.put(hashlib.sha256(f"{known.salt}{whole}".encode()).digest(), tokens, tokens.nbytes)

    def encode(self, known: View[Tokens], text: str) -> list[int]:
        for end, digest in reversed(list(self._ends(known, text))[-_TRIED_ENDS:]):
            if (earlier := known.get(digest)) is not None:
                head, rest = earlier.tolist(), self._codec.encode(text[end:], rendered=True)
                # Some tokenizers put a space before any text, which would change this one.
                if text.startswith(self._text_after(head, rest[:_SEAM_TOKENS]).rstrip("\ufffd"), end):
                    return [*head, *rest]
        return self._codec.encode(text, rendered=True)

    def _ends(self, known: View[Tokens], text: str) -> Iterator[tuple[int, bytes]]:
        """Where a reply may have ended, and the digest of the text up to there."""
        digest, done = hashlib.sha256(known.salt.encode()), 0
        for end in self._codec.find_added_tokens(text):
            digest.update(text[done:end].encode())
            done = end
            yield end, digest.digest()

    def _text_after(self, before: Sequence[int], tokens: Sequence[int]) -> str:
        context = list(before[-_SEAM_TOKENS:])
        start = len(self._codec.decode(context, special=True))
        return self._codec.decode([*context, *tokens], special=True)[start:]
