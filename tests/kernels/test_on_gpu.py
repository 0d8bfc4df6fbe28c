"""The kernels and graphs on a real GPU, with random weights."""

import pytest
import torch
import transformers

from hicache.engine import Model, Request
from hicache.engine.execution.runner import Runner
from tests.engine.models import random_tokens, tiny_model
from tests.engine.rig import generate_with_logits, only, pair, running, stock_logits
from tests.kernels.cases import CASES, check
from tests.kernels.targets import LAYERS

pytestmark = pytest.mark.gpu

LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "initializer_range": 0.01,
}


def require_tuned(engine):
    stats = engine.stats()
    assert (stats["attention"], stats["forward"]) == ("triton", "graphs"), stats["fallback_cause"]


@pytest.mark.parametrize("case", CASES)
def test_the_kernels_match_the_plain_attention(case):
    check("cuda", **CASES[case])


@pytest.mark.parametrize("layer", ["llama", "gpt_oss", "gemma2", "deepseek"])
def test_they_match_at_real_shapes_and_lengths(layer):
    heads, kv_heads, k_dim, v_dim, dtype, page_size, options = LAYERS[layer]
    shape = {"heads": heads, "kv_heads": kv_heads, "k_dim": k_dim, "v_dim": v_dim, "page_size": page_size}
    steps = [([1, 1, 1, 700], [9000, 1, 4097, 3000]), ([16], [20000]), ([1] * 64, list(range(100, 740, 10)))]
    check("cuda", **shape, dtype=dtype, steps=steps, **options | {"sinks": "sinks" in options})


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss", "qwen3_next", "falcon_h1", "lfm3"])
def test_graphs_give_the_stock_logits_cold_and_after_a_load(family, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    stock = pair(family)[1]
    prompts = [random_tokens(length, length) for length in (33, 47, 400)]
    with running(Model(tiny_model(family).cuda(), family)) as engine:
        require_tuned(engine)
        for loaded in (False, True):
            outputs, logits = generate_with_logits(engine, prompts, 20)
            for prompt, output, rows in zip(prompts, outputs, logits, strict=True):
                expected = stock_logits(stock, prompt + output.tokens[:-1])[len(prompt) - 1 :]
                assert (rows.cpu() - expected).abs().max() < 2e-3
                assert output.hit.by_tier == only("host", output.hit.tokens)
            assert bool(outputs[-1].hit.tokens) == loaded
            engine.cache.evict(["device"])


def test_no_forward_waits_for_the_device(monkeypatch):
    forward = Runner.forward

    def watched(*arguments):
        torch.cuda.set_sync_debug_mode("error")
        try:
            return forward(*arguments)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    with running(Model(tiny_model("lfm2").cuda(), "lfm2")) as engine:
        require_tuned(engine)
        monkeypatch.setattr(Runner, "forward", watched)
        outputs = engine.generate(Request(prompt=[5 + i], max_tokens=20, ignore_eos=True) for i in range(3))
        assert [output.error for output in outputs] == [None] * 3


def test_at_the_shape_of_llama_3_8b_the_tuned_path_agrees_with_the_plain_one(monkeypatch):
    torch.manual_seed(0)
    with torch.device("cuda"):
        config = transformers.AutoConfig.for_model("llama", **LLAMA_3_8B)
        module = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model = Model(module, "random")
    prompts = [random_tokens(length, length) for length in (5, 300, 3000)]
    sizes = {"device_size": "1GiB", "host_size": 0}
    with running(model, **sizes) as engine:
        require_tuned(engine)
        outputs, tuned = generate_with_logits(engine, prompts, 4)
    monkeypatch.setenv("HICACHE_DISABLE", "triton")
    with running(model, **sizes) as engine:
        longer = [prompt + output.tokens[:-1] for prompt, output in zip(prompts, outputs, strict=True)]
        _, plain = generate_with_logits(engine, longer, 1)
    for actual, expected in zip(tuned, plain, strict=True):
        assert (actual[-1] - expected[0]).float().norm() < 0.1 * expected[0].float().norm()
