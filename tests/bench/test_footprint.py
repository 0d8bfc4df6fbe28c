import json

import pytest

from hicache.engine.model.shapes import describe_for_planning, describe_model
from hicache.sizes import format_bytes
from tests.bench.traffic import chats, request, save
from tests.engine.models import tiny_model
from tests.rig.model import tiers

DEEPSEEK = {
    "model_type": "deepseek_v3",
    "num_hidden_layers": 61,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "torch_dtype": "bfloat16",
}
LATENT_PAGE_BYTES = 512 * 70_272
# Two requests of four pages take turns, so a device of four pages serves none.
IN_TURN = [request(i, range(i % 2 * 4, i % 2 * 4 + 4)) for i in range(4)]


@pytest.fixture
def given(tmp_path):
    def line(config, records=IN_TURN):
        (tmp_path / "model").mkdir(exist_ok=True)
        fields = tiny_model(config).config.to_dict() if isinstance(config, str) else config
        (tmp_path / "model" / "config.json").write_text(json.dumps(fields))
        return f"{save(tmp_path / 'trace', records)} --model {tmp_path}/model --eviction-policy lru"

    return line


@pytest.mark.parametrize(
    ("config", "flags", "whole", "on_gpu"),
    [
        (DEEPSEEK, "", 70_272, 70_272),
        (DEEPSEEK, "--tp 8", 70_272, 70_272),
        (DEEPSEEK, "--tp 8 --kv-dtype fp8", 35_136, 35_136),
        ("deepseek_v3", "--tp 2 --mla expanded", 4 * 4 * 40 * 4, 4 * 2 * 40 * 4),
        ({"model_type": "needs_remote_code", "text_config": DEEPSEEK}, "", 70_272, 70_272),
        (DEEPSEEK | {"index_head_dim": 128}, "--kv-dtype fp8", 61 * (576 + 132), 61 * (576 + 132)),
        ("llama", "--tp 2", 1024, 512),
        ("llama", "--tp 8", 1024, 512),
        ("llama", "--tp 2 --kv-dtype fp8", 256, 128),
        ({"model_type": "gated"}, "--token-bytes 320KiB --tp 8", 327_680, 40_960),
    ],
)
def test_a_gpu_holds_its_share_of_the_heads_and_all_of_a_latent(command, given, config, flags, whole, on_gpu):
    result = command(f"replay {given(config)} {flags} --device-size {4 * 512 * on_gpu}")
    assert (result["token_bytes"], result["gpu_token_bytes"]) == (whole, on_gpu)
    assert result["sizes"]["device"]["tokens"] == 4 * 512
    assert f"{whole:,} bytes a token" in command.err


def test_a_store_has_one_copy_of_what_each_gpu_reads(command, given):
    for config, tp, page_bytes, copies in ((DEEPSEEK, 8, LATENT_PAGE_BYTES, 8), ("llama", 4, 512 * 1024, 2)):
        line = f"replay {given(config)} --tp {tp} --device-size 2048tok"
        result = command(f"{line} --store {8 * page_bytes}")
        assert result["sizes"]["store"] == {"tokens": 8 * 512, "bytes": 8 * page_bytes}
        assert result["hit_tokens"] == tiers(store=8 * 512)
        moved = {lane: 3 * rates["mean"] for lane, rates in result["runs"][0]["bytes_per_s"].items()}
        assert (moved["write"], moved["read"]) == pytest.approx((8 * page_bytes, 8 * copies * page_bytes))


def test_recurrent_state_is_divided_further_than_the_heads_and_keeps_its_dtype(command, given, tmp_path):
    line = f"replay {given('qwen3_next', [request(0, [1], extra=99), request(1, [], extra=1)])} --store 1GiB"
    spec = describe_model(str(tmp_path / "model"))
    result = command(f"{line} --tp 8 --kv-dtype fp8 --device-size 1GiB")
    written = result["runs"][0]["bytes_per_s"]["write"]["mean"]
    assert written == 512 * spec.token_bytes // 4 + spec.state_bytes
    assert (
        f"holds {spec.token_bytes // 8:,} bytes a token and {format_bytes(spec.state_bytes // 8)}"
        in command.err
    )


def test_a_hybrid_keeps_its_state_beside_the_latent(given, tmp_path):
    given(tiny_model("qwen3_next").config.to_dict() | {"kv_lora_rank": 16, "qk_rope_head_dim": 8})
    spec = describe_for_planning(str(tmp_path / "model"), "float32")
    assert (spec.token_bytes, spec.state_bytes) == (
        24 * 4,
        describe_model(str(tmp_path / "model")).state_bytes,
    )


def test_a_plan_gives_sizes_for_each_gpu_and_node_that_a_replay_confirms(command, given, tmp_path):
    line = f"{given(DEEPSEEK, chats(8))} --tp 8 --servers 2"
    result = command(f"plan {line} --plot {tmp_path}/plan.svg")
    assert all(heading in command.out for heading in ("each GPU", "each node", "in all"))
    host, store = (result[tier]["targets"][-1]["point"] for tier in ("host", "store"))
    assert host["total_bytes"] == 2 * host["node_bytes"] == 16 * host["gpu_bytes"] == 16 * host["bytes"] > 0
    assert store["bytes"] == store["total_bytes"] == 2 * store["node_bytes"] == 16 * store["gpu_bytes"] > 0
    for flag, point in (("--host-size", host), ("--store", store)):
        assert point["bytes"] == point["tokens"] * 70_272
        sizes = f"--device-size {result['sizes']['device']['bytes']} {flag} {point['bytes']}"
        assert command(f"replay {line} {sizes}")["hit_rate"] == point["hit_rate"]


def test_a_plan_needs_no_model_with_token_bytes(command, tmp_path):
    result = command(f"plan {save(tmp_path / 't', IN_TURN)} --token-bytes 1KiB --eviction-policy lru")
    assert result["store"]["targets"][-1]["point"]["bytes"] == 8 * 512 * 1024


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        ("llama", "--tp 3", "--tp is 3, but the model has 2 KV heads"),
        ("llama", "--kv-dtype int4", "use auto, fp8"),
        ("llama", "--token-bytes 0", "give 1 byte to"),
        ("llama", "--token-bytes 1KiB --kv-dtype fp8", "leave --kv-dtype out"),
        ("llama", "--start-gap nan", "give 0 to"),
        ({"model_type": "unknown"}, "", "--token-bytes can stand in"),
        (DEEPSEEK | {"kv_lora_rank": "many"}, "", "--token-bytes can stand in"),
    ],
)
def test_a_wrong_shape_is_refused_with_the_way_out(command, given, config, flags, message):
    assert message in command(f"plan {given(config)} {flags}", refused=True)
