import random

import pytest
import tokenizers
import transformers

from hicache import InputError
from hicache.engine.decoding.text import Codec, TextStream
from tests.engine.models import tiny_tokenizer


def spaced_tokenizer():
    """SentencePiece's style: a mark for spaces, which the first token loses, and bytes for the unknown."""
    pieces = ["</s>", "▁", "▁a", "a", "b", "▁b", *(f"<0x{byte:02X}>" for byte in range(256))]
    model = tokenizers.models.BPE(
        {p: i for i, p in enumerate(pieces)}, [("▁", "a"), ("▁", "b")], byte_fallback=True
    )
    tokenizer, decoders = tokenizers.Tokenizer(model), tokenizers.decoders
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>")


@pytest.fixture(params=[tiny_tokenizer, spaced_tokenizer], scope="module")
def codec(request):
    return Codec(request.param())


def stream(codec, tokens, stops=(), after=()):
    text, pieces = TextStream(codec, stops, after), []
    for token in tokens:
        pieces.append(text.add(token))
        if text.stopped:
            break
    return [*pieces, text.end()]


def test_pieces_are_whole_characters_and_end_before_the_first_stop_string(codec):
    rng = random.Random(0)
    for _ in range(300):
        text = "a" + "".join(rng.choices(["a", "b", " a", "é", "語", "🙂"], k=12))
        stop = "".join(rng.choices("ab é語🙂", k=rng.randint(1, 3)))
        pieces = stream(codec, codec.encode(text), [stop])
        assert "".join(pieces) == text.split(stop)[0]


def test_text_is_held_only_while_it_may_become_a_stop_string():
    codec = Codec(tiny_tokenizer())
    assert stream(codec, codec.encode("xABxA"), ["ABC"]) == ["x", "", "", "ABx", "", "A"]


def test_bytes_that_are_no_text_read_as_they_do_in_one_piece():
    codec, rng = Codec(tiny_tokenizer()), random.Random(0)
    for _ in range(100):
        tokens = rng.choices(range(320), k=20)
        assert "".join(stream(codec, tokens)) == codec.decode(tokens)


def test_a_reply_keeps_the_space_that_joins_it_to_its_prompt():
    codec = Codec(spaced_tokenizer())
    assert "".join(stream(codec, [5, 0, 2], after=codec.encode("a"))) == " b a"


def test_the_bytes_of_tokens_join_to_the_text(codec):
    assert b"".join(map(codec.piece, codec.encode("a b語🙂"))).decode().lstrip() == "a b語🙂"


def test_a_model_without_a_tokenizer_speaks_in_ids():
    assert "".join(stream(Codec(None), [5, 17])) == " 5 17"
    with pytest.raises(InputError, match="give token ids"):
        Codec(None).encode("text")
