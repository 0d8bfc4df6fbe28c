"""MLA as its latent. test_families.py has DeepSeek-V3's forks and mixed batches."""

import hashlib

import pytest
import torch
import transformers

from hicache import InputError
from hicache.engine import Model, load_model
from hicache.engine.model import latent
from hicache.engine.model.shapes import describe_for_planning, describe_model
from tests.engine.models import FAMILIES, random_tokens, tiny_model
from tests.engine.rig import exact, pair, running
from tests.engine.test_families import hits_from_every_tier

MLA = FAMILIES["deepseek_v3"]
RELATIVES = {
    "deepseek_v2": MLA | {"q_lora_rank": None},
    "minicpm3": MLA,
    "glm4_moe_lite": MLA,
    "youtu": MLA,
}


def test_deepseek_v3_keeps_a_71st_of_the_expanded_bytes(tmp_path):
    transformers.AutoConfig.for_model("deepseek_v3", num_hidden_layers=1).save_pretrained(tmp_path)
    for mla, token_bytes in (("latent", 70_272), ("expanded", 4_997_120)):
        spec = describe_model(str(tmp_path), "bfloat16", mla)
        assert 61 * spec.token_bytes == token_bytes
        planned = describe_for_planning(str(tmp_path), "bfloat16", mla=mla)
        assert planned.descriptor("kv", 16) == spec.descriptor("kv", 16)


@pytest.mark.slow
@pytest.mark.parametrize("family", RELATIVES)
def test_its_relatives_keep_a_latent_too(family, tmp_path):
    model = Model(tiny_model(family, **RELATIVES[family]), family)
    assert model.spec.token_bytes == 4 * (16 + 8) * 4
    hits_from_every_tier(model, tiny_model(family, **RELATIVES[family]), tmp_path)


def test_the_expanded_form_has_the_keys_that_it_was_released_with(tmp_path):
    model = Model(tiny_model("deepseek_v3"), "deepseek_v3", mla="expanded")
    assert model.spec.identity == hashlib.sha256(b"deepseek_v3/torch.float32").hexdigest()
    assert model.spec.descriptor("kv", 16) == (
        b'"kv"["full",16,[0,1,2,3],0,[["k",[4,24],"torch.float32"],["v",[4,16],"torch.float32"]],""]'
    )
    compressed, stock = pair("deepseek_v3")
    assert compressed.spec.identity != model.spec.identity
    hits_from_every_tier(model, stock, tmp_path)


def test_a_model_without_mla_has_one_identity_in_either_form():
    identities = {pair()[0].spec.identity, Model(tiny_model(), "llama", mla="expanded").spec.identity}
    assert identities == {hashlib.sha256(b"llama/torch.float32").hexdigest()}


class Opaque(torch.nn.Module):
    """Like a quantized layer, it can only be called."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, inputs):
        return self.layer(inputs)


@pytest.mark.parametrize("opaque", [False, True])
def test_weights_that_change_in_place_reach_the_attention(opaque):
    module, newer = (tiny_model("deepseek_v3", seed=seed, num_hidden_layers=1) for seed in (0, 1))
    weights = list(module.parameters())
    if opaque:
        attention = module.model.layers[0].self_attn
        attention.kv_b_proj = Opaque(attention.kv_b_proj)
    model = Model(module, "old")
    assert model.spec.token_bytes == (16 + 8) * 4
    for old, new in zip(weights, newer.parameters(), strict=True):
        old.copy_(new)
    latent.read_weights(module)
    with running(model) as engine:
        exact(engine, newer, [random_tokens(20)])


def test_an_expansion_with_a_bias_stays_expanded():
    module, stock = (tiny_model("deepseek_v3", num_hidden_layers=2) for _ in range(2))
    for each in (module, stock):
        each.model.layers[1].self_attn.kv_b_proj.bias = torch.nn.Parameter(torch.ones(128), False)
    model = Model(module, "biased")
    assert [list(part.tensors) for part in model.spec.components.values()] == [["rope", "latent"], ["k", "v"]]
    with running(model) as engine:
        exact(engine, stock, [random_tokens(20)])


def test_an_unknown_form_is_refused_before_anything_is_read():
    with pytest.raises(InputError, match="mla is 'absorbed'; use latent or expanded"):
        load_model("/unread", mla="absorbed")
