"""A batch gets the same answers with a PrefixCache as without, and leaves each row's own pages."""

import copy
import random

import pytest
import torch
import transformers

from hicache import InputError
from hicache.plugins.transformers import generate as plugin
from hicache.plugins.transformers import pages
from tests.engine.models import FAMILIES, random_tokens, tiny_model, tiny_tokenizer
from tests.plugins.test_transformers import KINDS, attach, check, scale, scale_unseen, with_lora
from tests.real_weights import CHAT_MODEL, folder_of
from tests.rig.model import assert_idle, tiers
from tests.rig.store import FaultyStore

A, B, C = (random_tokens(length, seed) for seed, length in enumerate((101, 70, 41), 1))
LEAKS = "a batch or padding, in a model that does not ignore padding"


def padded(rows, extra=0):
    width = max(map(len, rows)) + extra
    return {
        "input_ids": torch.tensor([[0] * (width - len(row)) + row for row in rows]),
        "attention_mask": torch.tensor([[0] * (width - len(row)) + [1] * len(row) for row in rows]),
    }


def call(generate, rows, extra=0, **options):
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "suppress_tokens": [0]}
    torch.manual_seed(0)
    return generate(
        **padded(rows, extra) | settings | options, return_dict_in_generate=True, output_logits=True
    )


def check_batch(model, rows, cache_salt=None, **options):
    """Generate with and without the cache, and return each row with its reply."""
    cached = call(model.generate, rows, cache_salt=cache_salt, **options)
    cold = call(type(model).generate.__get__(model), rows, **options)
    assert torch.equal(cached.sequences, cold.sequences)
    torch.testing.assert_close(cached.logits, cold.logits, atol=2e-4, rtol=0)
    replies = cached.sequences[:, -len(cached.logits) :].tolist()
    return [row + reply for row, reply in zip(rows, replies, strict=False)]


def check_alone(model, tokens, **options):
    check(model, tokens, attention_mask=torch.ones(1, len(tokens), dtype=torch.int64), **options)


def hits(prefixes, tier="device"):
    """The tokens that each row reused, all of which must have come from `tier`."""
    assert all(hit.by_tier == tiers(**{tier: hit.tokens}) for hit in prefixes.last_hits)
    return [hit.tokens for hit in prefixes.last_hits]


def shapes_of_forwards(model):
    shapes = []
    model.get_input_embeddings().register_forward_pre_hook(lambda _, ids: shapes.append(tuple(ids[0].shape)))
    return shapes


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in KINDS else pytest.mark.slow) for name in FAMILIES]
)
def test_every_family_serves_rows_of_any_length_and_hit_and_keeps_each_as_if_alone(family, tmp_path):
    model, store = tiny_model(family), f"disk://{tmp_path}?size=32MiB"
    with attach(model, store=store) as prefixes:
        check(model, A[:90], max_new_tokens=1)
        texts = check_batch(model, [A, B, C, [7]], max_new_tokens=18)
        assert hits(prefixes) == [80, 0, 0, 0]
        check_batch(model, [[*text, 5, 6] for text in reversed(texts)])
        assert hits(prefixes) == [16, 48, 80, 112]
        assert prefixes.last_hit.by_tier == tiers(device=256) and prefixes.last_hit.tokens == 256
        assert_idle(prefixes.cache)
    with attach(model, store=store) as prefixes:
        for text, hit in zip(texts, (112, 80, 48, 16), strict=True):
            check_alone(model, text)
            assert hits(prefixes, "store") == [hit]
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_the_comparison_fails_if_rows_are_given_a_wrong_state(family, monkeypatch):
    def spoiled(cache, lease):
        tensors = read(cache, lease)
        last = list(tensors)[-1]
        return tensors | {last: torch.zeros_like(tensors[last])}

    model, read = tiny_model(family), pages.read
    with attach(model):
        check_batch(model, [A, B])
        monkeypatch.setattr(pages, "read", spoiled)
        with pytest.raises(AssertionError):
            check_batch(model, [A, B])


@pytest.mark.parametrize("family", KINDS)
def test_rows_hit_in_different_tiers(family):
    model = tiny_model(family)
    model.set_attn_implementation("sdpa")
    with attach(model, host_size="8MiB", store=FaultyStore()) as prefixes:
        for tokens, emptied in ((A, ["device", "host"]), (B, ["device"]), (C, [])):
            check(model, tokens)
            prefixes.cache.evict(emptied)
        check_batch(model, [A, B, C], extra=5)
        assert [hit.by_tier for hit in prefixes.last_hits] == [
            tiers(store=96),
            tiers(host=64),
            tiers(device=32),
        ]
        assert prefixes.last_hit.by_tier == tiers(store=96, host=64, device=32)
        assert prefixes.stats()["requests"] == 6
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("max_running", [1, 4])
def test_a_prefix_that_rows_share_is_computed_once(family, max_running):
    model, rows = tiny_model(family), [A[:50] + B, A[:50] + C, C, A[:50] + B, A[:50] + C[:20] + B]
    with attach(model, max_running=max_running) as prefixes:
        check_batch(model, rows)
        assert hits(prefixes) == [0, 48, 0, 112, 64]
        assert_idle(prefixes.cache)


@pytest.mark.parametrize(("family", "most"), [("llama", 2), ("gemma3_text", 2), ("falcon_h1", 5)])
def test_many_rows_with_hits_take_few_forwards_of_few_tokens(family, most):
    model, rows = tiny_model(family), [random_tokens(33 + row, seed=row) for row in range(16)]
    with attach(model) as prefixes:
        call(model.generate, rows, max_new_tokens=1)
        shapes = shapes_of_forwards(model)
        call(model.generate, rows, max_new_tokens=1)
        assert hits(prefixes) == [32] * 16
        assert len(shapes) <= most and sum(batch * width for batch, width in shapes) <= 16 * 16


@pytest.mark.parametrize(
    ("family", "cause"), [("llama", "eos_that_pads"), ("gemma3_text", "criterion"), ("falcon_h1", "eos")]
)
def test_the_padding_after_a_rows_end_is_not_kept(family, cause):
    def end_first_row(tokens, scores):
        scores[:, 2] = -torch.inf
        if tokens.shape[1] == len(B) + 10 and cause != "criterion":
            scores[0, 2] = 1e9
        return scores

    def criterion(tokens, _):
        return torch.tensor([tokens.shape[1] == len(B) + 11, False])

    model, pad = tiny_model(family), 2 if cause == "eos_that_pads" else 0
    options = {"logits_processor": [end_first_row], "stopping_criteria": [criterion], "eos_token_id": 2}
    with attach(model) as prefixes:
        texts = check_batch(model, [C, B], max_new_tokens=30, pad_token_id=pad, **options)
        assert texts[0][52:] == [pad] * 19
        for text, hit in zip(texts, (48, 96), strict=True):
            check_alone(model, text)
            assert hits(prefixes) == [hit]
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3, "num_return_sequences": 2}, {"do_sample": True, "num_return_sequences": 2}],
    ids=["beams", "samples"],
)
def test_beams_and_samples_share_each_prompt(family, options):
    model = tiny_model(family)
    with attach(model) as prefixes:
        for expected in ([0, 0], [32, 64]):
            check_batch(model, [C, B], **options)
            assert hits(prefixes) == expected
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_a_batch_larger_than_the_cache_is_exact_and_reaches_the_store(family):
    model, rows = tiny_model(family), [random_tokens(100 + 7 * row, seed=row) for row in range(5)]
    with attach(model, device_size="256tok", max_step_tokens=48, store=FaultyStore()) as prefixes:
        check_batch(model, [*rows, random_tokens(400, seed=9)])
        prefixes.cache.evict(["device"])
        check_batch(model, rows)
        assert hits(prefixes, "store") == [96, 96, 112, 112, 112]
        assert_idle(prefixes.cache)


@pytest.mark.slow
@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("seed", range(8))
def test_random_conversations_in_a_small_cache_are_exact(family, seed):
    model, rng, texts = tiny_model(family), random.Random(seed), [A]
    options = {"device_size": rng.choice(["256tok", "768tok"]), "max_step_tokens": rng.choice([20, 64, 999])}
    with attach(model, host_size=rng.choice([0, "512tok"]), **options) as prefixes:
        for _ in range(5):
            rows = [
                rng.choice(texts[-5:])[: rng.choice([0, 16, 50, 200, 200])]
                + random_tokens(rng.choice([1, 15, 16, 17, 40]), rng.randrange(99))
                for _ in range(rng.randint(1, 4))
            ]
            texts += check_batch(model, rows, extra=rng.choice([0, 3]), max_new_tokens=rng.choice([1, 2, 18]))
            assert_idle(prefixes.cache)
        assert prefixes.stats()["hit_tokens"]["device"] > 0 and not prefixes.stats()["bypassed"]


def test_a_reply_longer_than_a_step_is_kept_with_its_state():
    model = tiny_model("falcon_h1")
    with attach(model, max_step_tokens=16) as prefixes:
        texts = check_batch(model, [C, C[:9]], max_new_tokens=41)
        check_batch(model, texts)
        assert hits(prefixes) == [80, 48]


def test_a_batch_takes_one_salt_or_one_for_each_row():
    model = tiny_model()
    with attach(model) as prefixes:
        for salt, expected in (("ours", [0, 64]), (["theirs", "ours"], [0, 64]), ((None, "third"), [0, 0])):
            check_batch(model, [B, B], cache_salt=salt)
            assert hits(prefixes) == expected
        check(model, B, cache_salt=["third"])
        assert hits(prefixes) == [64]
        with pytest.raises(InputError, match="1 salts for 2 prompts"):
            call(model.generate, [B, B], cache_salt=["ours"])
        with pytest.raises(InputError, match="salt of type int"):
            call(model.generate, [B, B], cache_salt=["ours", 7])
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_one_padded_row_and_padding_without_a_mask_hit(family):
    model = tiny_model(family)
    with attach(model) as prefixes:
        check_batch(model, [B], extra=9)
        check_batch(model, [B, C], attention_mask=None, eos_token_id=2)
        assert hits(prefixes) == [64, 0]
        check_batch(model, [C], extra=20, attention_mask=padded([C], 20)["attention_mask"].bool())
        assert hits(prefixes) == [32]


@pytest.mark.parametrize(
    ("reason", "mask"),
    [
        ("padding on the right", [1] * 60 + [0] * 10),
        ("holes in the mask", [1] * 20 + [0] * 10 + [1] * 40),
        ("a row of padding alone", [0] * 70),
        ("a mask that is not 0 or 1 for each token", [2] * 70),
    ],
)
def test_other_masks_go_past_the_cache(reason, mask):
    model = tiny_model()
    with attach(model) as prefixes:
        check_batch(model, [B, B])
        check_batch(model, [B, B], attention_mask=torch.tensor([[1] * 70, mask]))
        assert (prefixes.last_hit, prefixes.last_hits) == (None, [])
        assert prefixes.stats()["bypassed"] == {reason: 1}


def with_bias(size, dtype=torch.float32):
    """The mixer masks its input, and then adds a bias to the padding too."""
    model = tiny_model("mamba2", use_bias=True).to(dtype)
    for layer in model.backbone.layers:
        layer.mixer.in_proj.bias.fill_(size)
    return model


def with_positions_by_column():
    sizes = {"decoder_layers": 4, "decoder_attention_heads": 4, "decoder_ffn_dim": 96, "init_std": 0.1}
    return tiny_model("bart", head_dim=None, num_key_value_heads=None, **sizes)


def with_attention_by_column():
    sizes = {"intermediate_size_mlp": 96, "num_local_experts": 2, "attention_chunk_size": 8192}
    return tiny_model("llama4_text", floor_scale=48, no_rope_layer_interval=2, **sizes)


@pytest.mark.parametrize("make", [lambda: with_bias(0.5), with_positions_by_column, with_attention_by_column])
def test_a_model_that_does_not_ignore_padding_goes_past_the_cache(make, monkeypatch):
    model = make()
    with attach(model) as prefixes:
        check_batch(model, [A, C])
        assert prefixes.stats()["bypassed"] == {LEAKS: 1}
        for hit in (0, 32):
            check(model, C)
            assert hits(prefixes) == [hit]
    monkeypatch.setattr(plugin, "ignores_padding", lambda *_: True)
    with attach(model), pytest.raises(AssertionError):
        check_batch(model, [A, C])


def test_a_leak_below_rounding_is_found_when_the_weights_get_it():
    model = with_bias(0, torch.bfloat16)
    with attach(model) as prefixes:
        call(model.generate, [B, C])
        assert hits(prefixes) == [0, 0]
        model.backbone.layers[1].mixer.in_proj.bias.fill_(1e-4)
        call(model.generate, [B, C])
        assert prefixes.stats()["bypassed"] == {LEAKS: 1}


def test_filling_takes_no_position_beyond_the_models_last():
    model = tiny_model("gpt2", max_position_embeddings=104)
    with attach(model) as prefixes:
        check(model, A)
        check_batch(model, [A, C[:17]])
        assert hits(prefixes) == [96, 0]


def test_a_short_row_is_not_kept_once_a_long_one_has_switched_the_rotary_settings():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=64)
    with attach(model) as prefixes:
        texts = check_batch(model, [A[:60], C[:20]], max_new_tokens=20)
        check_alone(model, texts[1])
        assert hits(prefixes) == [16]


def at_token(number, action):
    def processor(tokens, scores):
        if tokens.shape[1] == len(B) + number:
            action()
        return scores

    return {"logits_processor": [processor], "max_new_tokens": 14}


@pytest.mark.parametrize("change", [scale, scale_unseen])
def test_no_reply_is_kept_if_the_model_changes_during_the_call(change):
    model, store = tiny_model(), FaultyStore()
    with attach(model, store=store) as prefixes:
        output = call(model.generate, [B, C], **at_token(3, lambda: change(model)))
        assert_idle(prefixes.cache)
    with attach(old := tiny_model(), store=store) as prefixes:
        check_alone(old, output.sequences[0].tolist())
        assert hits(prefixes, "store") == [64]


def test_no_prompt_is_kept_if_the_model_changes_while_it_is_computed():
    model, store = tiny_model(), FaultyStore()
    with attach(model, store=store) as prefixes:
        call(model.generate, [[5], [6]])
        with model.model.layers[0].register_forward_hook(lambda *_: scale(model)):
            call(model.generate, [B, C])
        assert_idle(prefixes.cache)
    assert not store.objects


def test_a_reply_whose_prompt_was_evicted_meanwhile_is_kept_nowhere():
    model = tiny_model()
    with attach(model) as prefixes:
        output = call(model.generate, [B, C], **at_token(3, lambda: prefixes.cache.evict(["device"])))
        text = output.sequences[0].tolist()
        check_batch(model, [text, text[64:]])
        assert hits(prefixes) == [0, 0]
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize("forward", [1, 2, 7])
def test_an_interrupted_batch_leaks_no_lease(family, forward):
    def interrupt(*_):
        if len(shapes) == forward:
            raise KeyboardInterrupt

    model, rows = tiny_model(family), [B, B[:40] + C]
    with attach(model) as prefixes:
        call(model.generate, [[5], [6]])
        shapes = shapes_of_forwards(model)
        with model.model.layers[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            call(model.generate, rows, max_new_tokens=9)
        assert_idle(prefixes.cache)
        assert not model._forward_hooks
        check_batch(model, rows)
        assert hits(prefixes)[1] >= 32


def test_a_callback_may_copy_the_model_and_close_the_cache():
    model, twins = tiny_model(), []
    with attach(model) as prefixes:
        check_batch(
            model, [B, C], **at_token(3, lambda: (twins.append(copy.deepcopy(model)), prefixes.close()))
        )
    assert not twins[0]._forward_hooks


def test_a_row_that_gave_nan_is_not_kept_and_its_neighbour_is():
    model = tiny_model()
    model.model.embed_tokens.weight[1] = torch.nan
    with attach(model) as prefixes:
        for _ in range(2):
            call(model.generate, [[1, *C], C])
        assert hits(prefixes) == [0, 32]


def test_a_pipeline_reuses_prefixes_in_batches():
    model, tokenizer = tiny_model(), tiny_tokenizer()
    tokenizer.padding_side = "left"
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tokenizer)
    chats = [
        [{"role": "user", "content": f"{count} pages, and which is first? " * count}]
        for count in (2, 5, 3, 4)
    ]
    options = {"max_new_tokens": 4, "do_sample": False, "batch_size": 2}
    cold = pipeline(chats, **options)
    with attach(model) as prefixes:
        assert [pipeline(chats, cache_salt="ours", **options) for _ in range(2)] == [cold, cold]
        assert len(hits(prefixes)) == 2 and min(hits(prefixes)) >= 64
        assert not prefixes.stats()["bypassed"]


def test_a_batch_is_computed_in_full_while_another_lease_holds_the_cache():
    model = tiny_model("gemma3_text")
    with attach(model) as prefixes:
        check_batch(model, [B, C])
        with prefixes.cache.lease(A) as lease:
            lease.wait()
            check_batch(model, [B, C])
            assert hits(prefixes) == [0, 0]
        assert_idle(prefixes.cache)


def test_the_rows_of_each_adapter_have_their_own_pages():
    wrapped = with_lora(model := tiny_model())
    with attach(model) as prefixes:
        for adapter, expected in (("first", [0, 0]), ("second", [0, 0]), ("first", [64, 32])):
            wrapped.set_adapter(adapter)
            check_batch(model, [B, C])
            assert hits(prefixes) == expected


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_real_weights_pass_the_probe_and_hit(dtype):
    folder = folder_of(CHAT_MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    rows = tokenizer(["One, two, three. " * 6 + "One,", "Red, green, blue. " * 3 + "Red,"]).input_ids
    cold = call(model.generate, rows)
    with attach(model) as prefixes:
        for expected in ([0, 0], [32, 16]):
            cached = call(model.generate, rows)
            assert hits(prefixes) == expected
            assert torch.equal(cached.sequences, cold.sequences)
            tolerance = 1e-3 if dtype == "float32" else 1.0
            torch.testing.assert_close(cached.logits, cold.logits, atol=tolerance, rtol=0)
