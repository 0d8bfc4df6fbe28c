import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from hicache import InputError
from hicache.engine import Request
from hicache.engine.decoding.sampler import sample
from hicache.engine.scheduling.job import Job

LOGITS = torch.tensor([[0.5, 2.0, -1.0, 1.5, 1.0, -math.inf, 0.0]])


def job(prompt=(0,), reply=(), draw=0.0, **fields):
    result = Job(0, Request(prompt=prompt, **fields), np.array(prompt, np.int32), 100, frozenset())
    result.tokens += reply
    result._draws = [draw]
    return result


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "penalty"),
    [
        (1, 0, 1, 1),
        (0.5, 0, 1, 1),
        (2, 3, 1, 1),
        (1, 0, 0.7, 1),
        (1.5, 4, 0.8, 1),
        (1, 0, 0, 1),
        (1, 99, 1, 3),
    ],
)
def test_tokens_are_drawn_as_transformers_would(temperature, top_k, top_p, penalty):
    prompt = torch.tensor([[1, 2]])
    expected = RepetitionPenaltyLogitsProcessor(float(penalty))(prompt, LOGITS)
    for warper in (
        TemperatureLogitsWarper(float(temperature)),
        TopKLogitsWarper(top_k or 7),
        TopPLogitsWarper(top_p),
    ):
        expected = warper(prompt, expected)
    fields = {"temperature": temperature, "top_k": top_k, "top_p": top_p, "repetition_penalty": penalty}
    jobs = [job((1, 2), draw=i / 500, **fields) for i in range(500)]
    counts = Counter(sample(LOGITS.expand(500, -1), jobs))
    assert set(counts) == set(expected[0].isfinite().nonzero()[:, 0].tolist())
    assert [counts[token] / 500 for token in range(7)] == pytest.approx(
        expected[0].softmax(0).tolist(), abs=0.003
    )


def test_presence_and_frequency_count_the_reply_alone():
    jobs = [
        job(prompt=(1, 1), presence_penalty=2),
        job(reply=[1, 1], presence_penalty=0.4),
        job(reply=[1], presence_penalty=0.6),
        job(reply=[1], frequency_penalty=0.4),
        job(reply=[1, 1], frequency_penalty=0.4),
        job(reply=[6, 6], frequency_penalty=-2),
    ]
    logits = LOGITS.repeat(6, 1)
    assert sample(logits, jobs) == [1, 1, 3, 1, 3, 6]
    assert torch.equal(logits, LOGITS.repeat(6, 1))


def test_a_row_does_not_depend_on_its_batch():
    logits = torch.randn(5, 1000, generator=torch.Generator().manual_seed(0))
    settings = [{}, {"temperature": 1}, {"temperature": 1, "top_k": 5}, {"temperature": 2, "top_p": 0.5}]
    jobs = [job(draw=0.37, **fields) for fields in (*settings, {"temperature": 1e-30})]
    assert sample(logits, jobs) == [sample(logits[i : i + 1], [one])[0] for i, one in enumerate(jobs)]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 1.5),
        ("max_tokens", True),
        ("temperature", -0.1),
        ("temperature", math.nan),
        ("temperature", "hot"),
        ("top_p", 1.1),
        ("top_k", None),
        ("n", 0),
        ("n", 129),
        ("grammar", "[a-z]+"),
        ("choices", "ab"),
        ("presence_penalty", 3),
        ("frequency_penalty", -math.inf),
        ("repetition_penalty", 0),
        ("seed", 2**64),
        ("logprobs", 21),
        ("prompt_logprobs", -1),
        ("salt", 7),
        ("client", None),
    ],
)
def test_a_value_out_of_range_is_named(name, value):
    with pytest.raises(InputError, match=f"^{name} is "):
        Request(prompt=[1], **{name: value})
