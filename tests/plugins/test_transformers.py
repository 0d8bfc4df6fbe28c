"""`model.generate` with a PrefixCache gives what it gives without one."""

import ast
import copy
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from bench.servers import Redis, missing_for_redis
from hicache import InputError
from hicache.plugins.transformers import PrefixCache
from tests.engine.models import FAMILIES, random_tokens, tiny_model, tiny_tokenizer
from tests.plugins.rig import documented
from tests.rig.model import assert_idle, tiers
from tests.rig.store import FaultyStore
from tests.stores.rig import require

KINDS = ["llama", "gemma3_text", "falcon_h1"]
PROMPT = random_tokens(101)


def attach(model, **options):
    return PrefixCache(model, **{"device_size": "8MiB", **options})


def call(generate, tokens, **options):
    settings = {"max_new_tokens": 3, "do_sample": False, "eos_token_id": None, "output_logits": True}
    torch.manual_seed(0)
    return generate(torch.tensor([tokens]), return_dict_in_generate=True, **settings | options)


def check(model, tokens, cache_salt=None, **options):
    """Generate with and without the cache, and return the sequence."""
    cached = call(model.generate, tokens, cache_salt=cache_salt, **options)
    cold = call(type(model).generate.__get__(model), tokens, **options)
    assert torch.equal(cached.sequences, cold.sequences)
    torch.testing.assert_close(cached.logits, cold.logits, atol=2e-4, rtol=0)
    return cached.sequences[0].tolist()


@pytest.mark.parametrize(
    "family", [pytest.param(name, marks=[] if name in KINDS else pytest.mark.slow) for name in FAMILIES]
)
def test_every_family_reuses_prompts_and_replies_across_calls_and_restarts(family, tmp_path):
    model, store = tiny_model(family), f"disk://{tmp_path}?size=32MiB"
    with attach(model, store=store) as prefixes:
        history = check(model, PROMPT, max_new_tokens=14)
        assert prefixes.last_hit.by_tier == tiers()
        history += random_tokens(5, seed=1)
        # The mask says that a padding token in the reply is no padding.
        check(model, history, attention_mask=torch.ones(1, len(history), dtype=torch.int64))
        assert prefixes.last_hit.by_tier == tiers(device=112)
        assert_idle(prefixes.cache)
    model = tiny_model(family)
    with attach(model, store=store) as prefixes:
        check(model, PROMPT)
        assert prefixes.last_hit.by_tier == tiers(store=prefixes.last_hit.tokens)
        assert prefixes.last_hit.tokens >= 80
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_the_host_tier_serves_and_the_hit_cannot_be_changed_by_its_user(family):
    model = tiny_model(family)
    with attach(model, host_size="8MiB") as prefixes:
        check(model, PROMPT)
        prefixes.cache.evict(["device"])
        for by_tier in (tiers(host=80), tiers(device=80)):
            tokens = PROMPT[:85]
            check(model, tokens)
            assert prefixes.last_hit.by_tier == by_tier
            output = call(model.generate, tokens)
            kept = next(value for value in output.values() if isinstance(value, transformers.Cache))
            for layer in copy.deepcopy(kept).layers + kept.layers:
                assert "update" not in vars(layer)
                layer.reset()
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
@pytest.mark.parametrize(
    "options",
    [{"num_beams": 3}, {"do_sample": True}, {"do_sample": True, "num_return_sequences": 2}],
    ids=str,
)
def test_beams_and_samples_share_the_prompt(family, options):
    model = tiny_model(family)
    with attach(model) as prefixes:
        for _ in range(2):
            check(model, PROMPT, **options)
        assert prefixes.last_hit.by_tier["device"] >= 80
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_any_length_is_exact_even_beyond_the_cache_or_a_step(family):
    model, tokens = tiny_model(family), random_tokens(400)
    with attach(model, device_size="256tok", max_step_tokens=48) as prefixes:
        for length in (1, 16, 17, 32, 33, 150, 150, 400, 400):
            check(model, tokens[:length])
        assert prefixes.stats()["hit_tokens"]["device"] > 0
        assert_idle(prefixes.cache)


def test_the_last_sampled_token_is_not_published():
    model = tiny_model()
    with attach(model) as prefixes:
        history = check(model, PROMPT[:29], max_new_tokens=3)
        check(model, [*history, 5])
        assert prefixes.last_hit.by_tier == tiers(device=16)


def test_only_the_same_salt_hits():
    model = tiny_model()
    with attach(model) as prefixes:
        for salt, hit in (("ours", 0), ("theirs", 0), (None, 0), ("ours", 96)):
            check(model, PROMPT, cache_salt=salt)
            assert prefixes.last_hit.by_tier == tiers(device=hit)


def train(model):
    model.model.layers[0].self_attn.k_proj.weight[3, 5] += 1


def merge(model):
    model.model.layers[0].self_attn.k_proj.weight.data *= 1.5


def retune(model):
    model.set_attn_implementation("sdpa")


@pytest.mark.parametrize("change", [train, merge, retune])
@pytest.mark.parametrize("identity", [None, "given"])
def test_a_model_that_changes_while_attached_misses(change, identity, tmp_path):
    model = tiny_model()
    with attach(model, identity=identity, store=f"disk://{tmp_path}?size=8MiB") as prefixes:
        check(model, PROMPT)
        change(model)
        for hit in (0, 96):
            check(model, PROMPT)
            assert prefixes.last_hit.by_tier == tiers(device=hit)


def test_other_weights_settings_or_dtype_never_hit_in_a_shared_store():
    store, rope = FaultyStore(), {"rope_type": "default", "rope_theta": 500.0}
    models = [tiny_model(), tiny_model(seed=1), tiny_model(rope_parameters=rope)]
    models += [tiny_model().half(), tiny_model().bfloat16(), tiny_model()]
    hits = []
    for model in models:
        with attach(model, store=store) as prefixes:
            call(model.generate, PROMPT)
            hits.append(prefixes.last_hit.by_tier)
    assert hits == [tiers()] * 5 + [tiers(store=96)]


def test_each_state_of_an_adapter_has_its_own_pages():
    import peft

    model = tiny_model()
    config = peft.LoraConfig(target_modules=["k_proj", "v_proj"], init_lora_weights=False)
    wrapped = peft.get_peft_model(model, config, "first")
    wrapped.add_adapter("second", config)
    wrapped.eval()

    def hit():
        cached = call(wrapped.generate, PROMPT)
        tokens = prefixes.last_hit.by_tier["device"]
        torch.testing.assert_close(cached.logits[0], wrapped(torch.tensor([PROMPT])).logits[:, -1])
        return tokens

    with attach(wrapped.get_base_model()) as prefixes:
        assert [hit(), hit()] == [0, 96]
        with wrapped.disable_adapter():
            assert [hit(), hit()] == [0, 96]
        wrapped.set_adapter("second")
        assert hit() == 0
        wrapped.set_adapter("first")
        assert hit() == 96


@pytest.mark.parametrize("family", KINDS)
def test_a_corrupt_store_is_a_miss_and_is_repaired(family):
    model, store = tiny_model(family), FaultyStore()
    with attach(model, store=store) as prefixes:
        check(model, PROMPT)
        prefixes.cache.evict(["device"])
        for key in list(store.objects):
            store.flip(key)
        check(model, PROMPT)
        assert (prefixes.last_hit.tokens, prefixes.last_hit.miss_reason) == (0, "corrupt")
        prefixes.cache.evict(["device"])
        check(model, PROMPT)
        assert prefixes.last_hit.by_tier["store"] >= 80
        assert_idle(prefixes.cache)


def test_redis_serves_and_its_death_is_a_miss():
    require(missing_for_redis())
    model = tiny_model("falcon_h1")
    with Redis() as redis, attach(model, store=redis.url) as prefixes:
        for _ in range(2):
            check(model, PROMPT)
            prefixes.cache.evict(["device"])
        assert prefixes.last_hit.by_tier["store"] >= 80
        redis.kill()
        check(model, PROMPT)
        assert prefixes.last_hit.miss_reason == "store_down"
        assert_idle(prefixes.cache)


@pytest.mark.parametrize("family", KINDS)
def test_a_call_interrupted_inside_a_forward_leaves_the_cache_exact(family):
    model, forwards = tiny_model(family), []

    def interrupt(*_):
        forwards.append(None)
        if len(forwards) == 4:
            raise KeyboardInterrupt

    with attach(model) as prefixes:
        with model.model.layers[2].register_forward_hook(interrupt), pytest.raises(KeyboardInterrupt):
            call(model.generate, PROMPT, max_new_tokens=20)
        assert_idle(prefixes.cache)
        check(model, PROMPT)
        assert prefixes.last_hit.by_tier["device"] >= 80


def test_nothing_is_kept_of_a_forward_that_gave_nan():
    model = tiny_model()
    with attach(model) as prefixes:
        with model.model.layers[0].register_forward_hook(lambda _, __, output: output * torch.nan):
            call(model.generate, PROMPT)
        check(model, PROMPT)
        assert prefixes.last_hit.tokens == 0


@pytest.mark.parametrize(
    ("reason", "options"),
    [
        ("padding", {"attention_mask": torch.tensor([[0] * 9 + [1] * 92])}),
        ("position_ids", {"position_ids": torch.arange(0, 202, 2)[None]}),
        ("use_cache=False", {"use_cache": False}),
        ("cache_implementation", {"cache_implementation": "static"}),
        ("prompt_lookup_num_tokens", {"prompt_lookup_num_tokens": 2}),
        ("output_hidden_states", {"output_hidden_states": True}),
    ],
)
def test_other_calls_go_past_the_cache_and_say_so(reason, options, caplog):
    model = tiny_model()
    with attach(model) as prefixes:
        check(model, PROMPT)
        check(model, PROMPT, **options)
        assert prefixes.last_hit is None and prefixes.stats()["bypassed"] == {reason: 1}
        assert reason in caplog.text


def test_batches_inferred_padding_and_a_second_thread_go_past_the_cache():
    model = tiny_model()

    def meanwhile(*_, **__):
        thread = threading.Thread(target=call, args=(model.generate, PROMPT))
        thread.start()
        thread.join()
        return torch.tensor([True])

    with attach(model) as prefixes:
        model.generate(torch.tensor([PROMPT, PROMPT]), max_new_tokens=1)
        check(model, [0, 0, *PROMPT])
        call(model.generate, PROMPT, stopping_criteria=[meanwhile])
        assert prefixes.stats()["bypassed"] == {"a batch": 1, "padding": 1, "another call under way": 1}
        check(model, PROMPT)
        assert prefixes.last_hit.by_tier == tiers(device=96)


def test_a_conversation_stays_exact_past_a_switch_of_rotary_settings():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = tiny_model(rope_parameters=rope, max_position_embeddings=64)
    with attach(model) as prefixes:
        history = check(model, PROMPT[:60], max_new_tokens=25)
        for length in (85, 64):
            call(model.generate, history[:length])
            assert prefixes.last_hit is None
        check(model, history[:60])
        assert prefixes.last_hit.by_tier == tiers(device=48)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_model_that_cannot_continue_from_its_cache_is_refused(dtype):
    model = tiny_model("jamba", attn_layer_period=2, attn_layer_offset=1, use_mamba_kernels=False).to(dtype)
    with pytest.raises(InputError, match="JambaForCausalLM cannot reuse prefixes"):
        attach(model)
    assert "generate" not in vars(model)


def test_mistakes_get_a_clear_error_and_closing_restores_the_model():
    model = tiny_model()
    with pytest.raises(InputError, match="model is a str"):
        attach("gpt2")
    with pytest.raises(InputError, match="identity is ''"):
        attach(model, identity="")
    with pytest.raises(InputError, match="eval"):
        attach(tiny_model().train())
    with attach(model) as prefixes, pytest.raises(InputError, match="already replaced"):
        attach(model)
    prefixes.close()
    assert "generate" not in vars(model) and not model._forward_hooks


def test_a_pipeline_reuses_prefixes():
    model = tiny_model()
    pipeline = transformers.pipeline("text-generation", model, tokenizer=tiny_tokenizer())
    chat = [{"role": "user", "content": "Which page comes first? " * 5}]
    cold = pipeline(chat, max_new_tokens=4, do_sample=False)
    with attach(model) as prefixes:
        assert [pipeline(chat, max_new_tokens=4, do_sample=False) for _ in range(2)] == [cold, cold]
        assert prefixes.last_hit.by_tier["device"] >= 64


@pytest.mark.slow
def test_the_documented_lines_hit_after_a_restart_with_real_weights(tmp_path):
    script = documented("transformers.md", "python", "PrefixCache(").replace("~/kv-cache", str(tmp_path))
    cold, warm = (subprocess.check_output([sys.executable, "-c", script], text=True) for _ in range(2))
    (cold_text, cold_hit), (warm_text, warm_hit) = (out.strip().rsplit("\n", 1) for out in (cold, warm))
    assert cold_text == warm_text
    assert cold_hit == str(tiers())
    assert ast.literal_eval(warm_hit)["store"] >= 64
