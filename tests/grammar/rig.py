"""Grammars over single bytes, compiled in this process, and random texts from them."""

from hicache.engine.decoding.grammar.compiler import to_ebnf
from hicache.engine.decoding.grammar.matcher import Vocabulary

END = 256
_VOCABULARY = Vocabulary([*(bytes([byte]) for byte in range(END)), b""])
_CLOSING = {*b'"]},', END}


def compiled(kind, source):
    return _VOCABULARY.compile(to_ebnf(kind, source))


def accepts(grammar, text):
    return all(map(grammar.start([END]).accept, [*(text if isinstance(text, bytes) else text.encode()), END]))


def random_text(grammar, rng, *, hurry=0.3, most=2000):
    """None if it does not end in `most` bytes. `hurry` is the chance of closing whatever can be closed."""
    matcher, text = grammar.start([END]), []
    while not matcher.ended and len(text) <= most:
        allowed = matcher.allowed().nonzero()[0].tolist()
        closing = [token for token in allowed if token in _CLOSING]
        text.append(rng.choice(closing if closing and rng.random() < hurry else allowed))
        assert matcher.accept(text[-1])
    return bytes(token for token in text if token != END).decode() if matcher.ended else None
