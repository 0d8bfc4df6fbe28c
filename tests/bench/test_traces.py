import codecs
import gzip
import json
import random

import pytest

from hicache import InputError
from hicache.bench.planning.bounds import ceiling_tokens
from hicache.bench.traces.reading import read_trace
from hicache.engine.decoding.text import Codec
from tests.bench.traffic import chats, request, save
from tests.engine.models import tiny_tokenizer

RECORDS = chats(5)


def read(path, **sizes):
    return read_trace(path, lambda: Codec(tiny_tokenizer()), **sizes)


def meaning(trace):
    """All but the page numbers themselves, which follow the order of the file."""
    names = {}
    return [
        (a.time_s, a.input_tokens, a.output_tokens, [names.setdefault(page, len(names)) for page in a.pages])
        for a in trace.arrivals
    ]


def lines(records=RECORDS, end="\n"):
    return "".join(json.dumps(record) + end for record in records).encode()


@pytest.mark.parametrize(
    "content",
    [
        codecs.BOM_UTF8 + lines(),
        lines(end="\r\n"),
        lines(end="\n\n  \n"),
        lines().decode().encode("utf-16"),
        gzip.compress(lines()),
        json.dumps(RECORDS, indent=2).encode(),
        lines([record | {"user": "é", "messages": None, "session_id": None} for record in RECORDS]),
        lines(random.Random(0).sample(RECORDS, len(RECORDS))),
        lines([record | {"hash_ids": [f"{id_:x}" for id_ in record["hash_ids"]]} for record in RECORDS]),
        json.dumps(json.loads(json.dumps(RECORDS), parse_int=float)).encode(),
        json.dumps(json.loads(json.dumps(RECORDS), parse_int=str)).encode(),
    ],
    ids=[
        "bom",
        "crlf",
        "blank",
        "utf16",
        "gzip",
        "array",
        "extra",
        "unsorted",
        "text ids",
        "floats",
        "quoted",
    ],
)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, content):
    (tmp_path / "saved").write_bytes(content)
    clean = meaning(read(save(tmp_path / "clean", RECORDS)))
    assert len(clean) == len(RECORDS)
    assert meaning(read(tmp_path / "saved")) == clean


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"timestamp": None}, "timestamp is missing"),
        ({"timestamp": "noon"}, "timestamp is 'noon'"),
        ({"timestamp": float("nan")}, "timestamp is nan"),
        ({"input_length": -1}, "input_length is -1"),
        ({"input_length": 1024.5}, "input_length is 1024.5"),
        ({"output_length": True}, "output_length is True"),
        ({"hash_ids": None}, "hash_ids is missing"),
        ({"hash_ids": [1, [2]]}, r"hash_ids\[1\] is \[2\]"),
        ({"hash_ids": [1, 1e19]}, r"hash_ids\[1\] is 1e\+19"),
        ({"hash_ids": [1, 2, 3]}, "hash_ids has 3 ids.* takes 2 blocks.*--block-size"),
        ({"output_hash_ids": [3]}, "output_hash_ids is .* at most the 0"),
        ({"block_size": 16}, "block_size is 16; it must be 512"),
        ({"session_id": []}, "session_id is"),
    ],
)
def test_a_broken_record_is_named_by_line_and_field(tmp_path, change, message):
    good = request(0, [1, 2])
    with pytest.raises(InputError, match=f"line 3: {message}"):
        read(save(tmp_path / "trace", [good, good, good | change, good]))


def test_ties_keep_the_order_of_the_file_and_partial_blocks_are_no_pages(tmp_path):
    records = [request(1, [1, 2, 3]), request(0, [1], extra=5), request(1, [], extra=7), request(1, [])]
    trace = read(save(tmp_path / "trace", records))
    assert [(a.input_tokens, len(a.pages)) for a in trace.arrivals] == [(517, 1), (1536, 3), (7, 0), (0, 0)]


def test_an_id_hits_only_after_the_same_prefix(tmp_path):
    trace = read(save(tmp_path / "trace", [request(0, [1, 2]), request(1, [3, 2]), request(2, [3, 2, 2])]))
    assert (trace.distinct_pages, ceiling_tokens(trace)) == (5, 2 * 512)


def test_the_block_size_is_the_page_size(tmp_path):
    path = save(tmp_path / "trace", chats(3, block=64))
    assert read(path, block_size=64).page_size == 64
    for sizes in ({}, {"page_size": 64}, {"block_size": 64, "page_size": 16}, {"block_size": 0}):
        with pytest.raises(InputError, match="--block-size"):
            read(path, **sizes)


def test_a_conversation_hits_its_last_prompt_and_reply_in_either_form(tmp_path):
    texts = ["1" * 50, "2" * 90, "3" * 20, "4" * 10]
    openai = [{"role": r, "content": t} for r, t in zip(["user", "assistant"] * 2, texts, strict=True)]
    sharegpt = [{"from": r, "value": t} for r, t in zip(["human", "gpt"] * 2, texts, strict=True)]
    trace = read(save(tmp_path / "openai", [{"messages": openai}]))
    first, second = trace.arrivals
    assert (first.output_tokens, second.output_tokens, trace.page_size) == (90, 10, 16)
    assert ceiling_tokens(trace) == (first.input_tokens + 90) // 16 * 16
    assert meaning(read(save(tmp_path / "sharegpt", [{"conversations": sharegpt}]))) == meaning(trace)
