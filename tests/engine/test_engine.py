"""Requests from start to end, bad ones, and ones that fail."""

from array import array

import numpy as np
import pytest
import torch

from hicache import CacheFullError, ClosedError, InputError
from hicache.engine import Engine, Model, Request
from tests.engine.models import random_tokens, tiny_model
from tests.engine.rig import drain, exact, make_nan, only, pair, poisoned, running, stock_logits

PROMPT = random_tokens(50)


@pytest.fixture
def engine():
    with running(pair()[0], engine={"step_tokens": 24}) as result:
        yield result


def reply(engine, prompt=PROMPT, **fields):
    return engine.generate([Request(prompt=prompt, **fields)])[0]


def test_greedy_tokens_equal_stock_generate(engine):
    expected = pair()[1].generate(torch.tensor([PROMPT]), max_new_tokens=12, do_sample=False)[0, 50:].tolist()
    output = reply(engine, max_tokens=12)
    assert (output.tokens, output.finish_reason) == (expected, "length")


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor, lambda tokens: array("q", tokens)])
def test_a_prompt_can_be_any_sequence_of_ids(engine, kind):
    assert reply(engine, kind(PROMPT), max_tokens=2).tokens == reply(engine, max_tokens=2).tokens


def test_a_reply_ends_at_a_stop_token_or_at_eos(engine, monkeypatch):
    tokens = reply(engine, max_tokens=8).tokens
    stopped = tokens[: tokens.index(tokens[3]) + 1]
    output = reply(engine, stop_token_ids=[tokens[3]], ignore_eos=True)
    assert (output.tokens, output.finish_reason) == (stopped, "stop")
    monkeypatch.setattr(engine.model, "eos_token_ids", frozenset([tokens[3]]))
    assert reply(engine).tokens == stopped
    assert reply(engine, max_tokens=8, ignore_eos=True).tokens == tokens


@pytest.mark.parametrize("family", ["llama", "gemma2", "lfm3"])
def test_without_max_tokens_a_reply_fills_the_device_tier(family):
    with running(pair(family)[0], device_size="160tok", max_running=1) as engine:
        output = reply(engine, random_tokens(engine.max_length - 20), max_tokens=None, ignore_eos=True)
        assert (len(output.tokens), output.finish_reason) == (20, "length")


def test_zero_tokens_only_computes_the_prompt(engine):
    output = reply(engine, max_tokens=0)
    assert (output.tokens, output.finish_reason) == ([], "length")
    assert reply(engine).hit.by_tier == only("device", 48)


def test_a_wholly_cached_prompt_recomputes_its_last_page(engine):
    assert [exact(engine, pair()[1], [PROMPT[:48]])[0].hit.tokens for _ in range(2)] == [0, 32]


def test_the_last_sampled_token_is_never_published(engine):
    tokens = PROMPT + reply(engine, max_tokens=14, ignore_eos=True).tokens
    assert exact(engine, pair()[1], [[*tokens, 7]])[0].hit.by_tier == only("device", 48)


def test_logprobs_of_a_cached_prompt_and_its_reply(engine):
    reply(engine)
    other = Request(prompt=random_tokens(9, 1), prompt_logprobs=0)
    asked = Request(prompt=PROMPT, max_tokens=4, logprobs=3, prompt_logprobs=3, temperature=0.7, seed=1)
    plain, output = engine.generate([other, asked])
    tokens = PROMPT + output.tokens
    expected = stock_logits(pair()[1], tokens).log_softmax(-1)
    scores = output.prompt_logprobs + output.logprobs
    assert [score.token for score in scores] == tokens[1:]
    for score, row in zip(scores, expected[:-1], strict=True):
        assert score.logprob == pytest.approx(float(row[score.token]), abs=1e-4)
        assert list(score.top) == row.topk(3).indices.tolist()
    assert ([score.top for score in plain.prompt_logprobs], plain.logprobs) == ([{}] * 8, [])


def test_a_seed_gives_the_same_reply_in_any_batch(engine):
    requests = [Request(prompt=PROMPT, temperature=1, seed=seed) for seed in (1, -1, None, None, 1)]
    replies = [tuple(output.tokens) for output in engine.generate(requests)]
    assert replies[0] == replies[4] == tuple(engine.generate(requests[:1])[0].tokens)
    assert len(set(replies)) == 4


def test_salts_keep_requests_apart(engine):
    assert [reply(engine, salt=salt, max_tokens=1).hit.tokens for salt in ("a", "b", "", "a")] == [
        0,
        0,
        0,
        48,
    ]


def test_without_reuse_every_prompt_is_computed_in_full():
    model, stock = pair()
    with running(model, engine={"reuse": False}, host_size=0) as engine:
        outputs = exact(engine, stock, [PROMPT] * 2, 1) + exact(engine, stock, [PROMPT], 1)
        assert [output.hit.tokens for output in outputs] == [0, 0, 0]
        assert engine.stats()["computed_tokens"] == 150


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"prompt": []}, "prompt is empty"),
        ({"prompt": [1, 320]}, "prompt has 320 at index 1; token ids run from 0 to 319"),
        ({"prompt": [-1]}, "prompt has -1 at index 0"),
        ({"prompt": [2**32 + 5]}, "prompt has 4294967301"),
        ({"prompt": [2**70]}, "prompt must be a flat list"),
        ({"prompt": [1.0]}, "prompt must be a flat list"),
        ({"prompt": "hello"}, "prompt must be a flat list"),
        ({"prompt": [[1], [2, 3]]}, "prompt must be a flat list"),
        ({"prompt": None}, "prompt must be a flat list"),
        ({"prompt": [1], "stop_token_ids": [999]}, "stop_token_ids has 999"),
        (
            {"prompt": [1] * 300},
            r"prompt has 300 tokens.* 256 tokens that the device tier holds \(raise device_size",
        ),
        ({"prompt": [1] * 250, "max_tokens": 7}, "max_tokens is 7.* only 6 fit"),
    ],
)
def test_a_bad_prompt_is_refused_and_the_engine_goes_on(fields, message):
    with running(pair()[0], device_size="256tok") as engine:
        with pytest.raises(InputError, match=f"^{message}"):
            engine.generate([Request(prompt=PROMPT), Request(**fields)])
        assert not engine.busy
        exact(engine, pair()[1], [PROMPT], 1)


def test_misuse_is_refused(engine):
    for options in ({"order": "random"}, {"max_batch": 0}, {"step_tokens": 1.5}, {"speculate": 65}):
        with pytest.raises(InputError, match=f"^{next(iter(options))} is "):
            Engine(engine.model, engine.cache, **options)
    engine.add(Request(prompt=PROMPT))
    with pytest.raises(InputError, match="idle engine"):
        reply(engine)
    engine.close()
    with pytest.raises(ClosedError):
        engine.add(Request(prompt=PROMPT))


@pytest.mark.parametrize("family", ["llama", "lfm3"])
def test_an_abort_at_any_step_leaves_the_others_exact(family):
    model, stock = pair(family)
    with running(model, engine={"step_tokens": 24}) as engine:
        for steps in range(7):
            prompt = random_tokens(50, steps)
            leader, follower = (
                engine.add(Request(prompt=prompt, max_tokens=5, ignore_eos=True)) for _ in range(2)
            )
            outputs = [output for _ in range(steps) for output in engine.step()]
            engine.abort(leader)
            engine.abort(leader)
            later = drain(engine)
            assert {output.id for output in later} == {follower}
            tokens = [token for output in outputs + later if output.id == follower for token in output.tokens]
            assert tokens == stock_logits(stock, prompt + tokens)[49:-1].argmax(-1).tolist()


@pytest.mark.parametrize("family", ["llama", "mistral", "lfm3"])
@pytest.mark.parametrize("at", [0, 299])
def test_nan_fails_its_request_alone_and_nothing_of_it_is_cached(family, at, tmp_path):
    """In Mistral, the last token is out of the first one's reach, and its logits are finite."""
    bad = random_tokens(300)
    bad[at] = 1
    with running(poisoned(family, make_nan), store=f"disk://{tmp_path}?size=16MiB") as engine:
        good, failed = engine.generate([Request(prompt=random_tokens(40, 1)), Request(prompt=bad)])
        assert (failed.finish_reason, failed.tokens, type(failed.error)) == ("error", [], FloatingPointError)
        assert (
            good.tokens
            == stock_logits(pair(family)[1], random_tokens(40, 1) + good.tokens)[39:-1].argmax(-1).tolist()
        )
        # Only a recurrent model's prompt is cut, and its chunks before the NaN are sound.
        assert engine.cache.peek([*bad, 5, 5, 5, 5, 5]) <= (at if family == "lfm3" else 0)
        exact(engine, pair(family)[1], [random_tokens(300)])


def test_nan_that_the_last_token_cannot_see_is_still_caught():
    module = tiny_model("mistral", num_hidden_layers=1)
    module.get_input_embeddings().register_forward_hook(lambda _, ids, output: make_nan(ids[0] == 1, output))
    with running(Model(module, "x")) as engine:
        prompt = [1, *random_tokens(300)]
        assert isinstance(reply(engine, prompt).error, FloatingPointError)
        assert engine.cache.peek(prompt) == 0


@pytest.mark.parametrize("family", ["llama", "lfm3"])
def test_a_forward_that_raises_fails_only_the_request_that_caused_it(family):
    module, seen = tiny_model(family), []
    module.get_input_embeddings().register_forward_hook(
        lambda _, ids, __: seen.append(bool((ids[0] == 1).any()))
    )

    def last_layer(*_):
        if seen[-1]:
            raise MemoryError("out of memory")

    module.model.layers[-1].register_forward_hook(last_layer)
    with running(Model(module, family)) as engine:
        prompts = [random_tokens(20, seed) for seed in range(3)]
        ids = [engine.add(Request(prompt=p, max_tokens=8, ignore_eos=True, logprobs=0)) for p in prompts]
        outputs = [output for _ in range(4) for output in engine.step()]
        bad = engine.add(Request(prompt=[5, 1, 5]))
        outputs += drain(engine)
        assert [(o.id, type(o.error)) for o in outputs if o.error] == [(bad, MemoryError)]
        for id, prompt in zip(ids, prompts, strict=True):
            scores = [score for output in outputs if output.id == id for score in output.logprobs]
            expected = stock_logits(pair(family)[1], prompt + [s.token for s in scores])[19:-1].log_softmax(
                -1
            )
            assert [s.logprob for s in scores] == pytest.approx(expected.amax(-1).tolist(), abs=1e-4)
            assert len(scores) == 8


def test_a_request_fails_rather_than_hangs_when_other_leases_hold_the_room():
    with running(pair()[0], device_size="128tok") as engine:
        reply(engine, max_tokens=1)
        with engine.cache.lease(random_tokens(100, 1)) as hog:
            hog.wait()
            engine.cache.prepare([hog], [100]).commit([random_tokens(100, 1)])
            for prompt in (PROMPT, random_tokens(50, 2)):
                engine.add(Request(prompt=prompt))
                assert isinstance(drain(engine)[-1].error, CacheFullError)
        exact(engine, pair()[1], [PROMPT])
