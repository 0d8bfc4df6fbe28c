"""A page hits only for the model, tenant and inputs that computed it."""

import os
import subprocess
import sys

import pytest
import torch

from hicache import FullAttention
from tests.rig.model import full, prompt, spec_of, tiers, window

TEXT = prompt(100)
SHAPE = {"layers": 2, "kv_heads": 1, "head_dim": 4, "dtype": torch.float16}
OTHERS = {
    "weights": (spec_of("other"), 16),
    "page size": (spec_of(), 32),
    "kind": (spec_of(kv=window(1000)), 16),
    **{
        name: (spec_of(kv=FullAttention(**SHAPE | change)), 16)
        for name, change in {
            "dtype of equal width": {"dtype": torch.bfloat16},
            "layout": {"kv_heads": 2, "head_dim": 2},
            "layers": {"layers": [2, 3]},
            "heads": {"first_head": 1},
            "a draft's weights": {"identity": "draft"},
        }.items()
    },
}


@pytest.mark.parametrize(("spec", "page_size"), OTHERS.values(), ids=OTHERS)
def test_another_model_misses(make, store, spec, page_size):
    first = make(spec_of(kv=full()), store=store)
    first.serve(TEXT)
    first.cache.close()
    with make(spec, store=store, page_size=page_size).cache.lease(TEXT) as lease:
        lease.wait()
        assert lease.hit.tokens == 0
    assert make(store=store).serve(TEXT).by_tier == tiers(store=96)


@pytest.mark.parametrize(
    ("tier", "emptied"), [("device", []), ("host", ["device"]), ("store", ["device", "host"])]
)
def test_salts_and_adapters_keep_apart_in_each_tier(make, store, tier, emptied):
    model = make(store=store)
    scopes = [
        {},
        {"salt": ""},
        {"salt": "a"},
        {"adapter": "a"},
        {"salt": "a", "adapter": "b"},
        {"salt": "ab"},
    ]
    scopes += [{"salt": "a\0"}, {"salt": "\ud800 ü"}]
    for scope in scopes:
        assert model.serve(TEXT, **scope).miss_reason == "never_seen"
        model.cache.evict(emptied)
    assert [model.serve(TEXT, **scope).by_tier for scope in scopes] == [tiers(**{tier: 96})] * len(scopes)


@pytest.mark.parametrize(("tier", "emptied"), [("device", []), ("store", ["device", "host"])])
def test_a_hit_ends_before_another_image(make, store, tier, emptied):
    model, cat, dog = make(store=store), "1" + "0" * 63, "2" + "0" * 63
    model.serve(TEXT, media={40: cat, 98: cat}, reply=[1] * 20)
    for media, expected in (({40: dog}, 32), ({41: cat}, 32), ({}, 32), ({40: cat, 98: dog}, 96)):
        model.cache.evict(emptied)
        assert model.serve(TEXT + [1] * 20, media=media).by_tier == tiers(**{tier: expected})
    assert model.serve(TEXT + [1] * 20, media={98: cat, 40: cat}).tokens == 112


def test_processes_with_other_hash_seeds_share_pages(make, tmp_path):
    url = f"disk://{tmp_path}?size=8MiB"
    program = (
        "import sys; from hicache import HiCache; from tests.rig.model import *\n"
        f"cache = HiCache(spec_of(), device_size='1MiB', host_size='1MiB', store={url!r})\n"
        "FakeModel(cache, spec_of()).serve(prompt(100), salt='tenant')\n"
        "assert not {'transformers', 'fastapi', 'starlette', 'uvicorn'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=os.environ | {"PYTHONHASHSEED": "123"})
    assert make(store=url).serve(TEXT, salt="tenant").by_tier == tiers(store=96)
