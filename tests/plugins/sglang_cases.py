"""The backend against SGLang's real pools, without a server: ranks, layouts, lookups and refusals.

test_sglang.py runs this in SGLang's environment, which has no pytest.
"""

import tempfile
import time
import unittest
from pathlib import Path
from unittest import mock

import sglang_pools
import torch
from sglang.srt.lora.lora_registry import LoRARef
from sglang.srt.mem_cache.hicache_storage import PoolHitPolicy, PoolTransfer
from sglang.srt.mem_cache.memory_pool_host import LogicalHostPool
from sglang_pools import Driver, chain, launch

from hicache import InputError

KEYS = chain("prompt", 6)
MLA = {"heads": 0}


def host_pool(page_size=16, layers=2, heads=2, head_dim=32, pages=8, **options):
    return sglang_pools.host_pool(pages, page_size, layers, heads, head_dim, **options)


def slots(first, end):
    return torch.arange(first * 16, end * 16)


class Cases(unittest.TestCase):
    def setUp(self):
        self.folder = Path(self.enterContext(tempfile.TemporaryDirectory()))
        launch()

    def driver(self, pool=None, options=None, **config):
        options = {"store": f"disk://{self.folder}/store?size=16MiB", "identity": "weights"} | (options or {})
        driver = Driver("dynamic", pool or host_pool(), options, **config)
        self.addCleanup(driver.storage_backend.close)
        return driver

    def weights(self, name, content):
        """A folder of weights that was there when the engine started."""
        (self.folder / name).mkdir(exist_ok=True)
        (self.folder / name / "adapter_model.safetensors").write_text(content)
        self.enterContext(mock.patch("psutil.Process.create_time", return_value=time.time()))
        return str(self.folder / name)

    def test_every_layout_comes_back_whole_at_other_slots(self):
        for shape in ({}, MLA):
            for layout in ("page_first", "layer_first", "page_first_direct"):
                with self.subTest(shape=shape, layout=layout):
                    source, target = (host_pool(layout=layout, pages=pages, **shape) for pages in (8, 12))
                    source.kv_buffer.view(torch.int16).random_()
                    self.assertTrue(self.driver(source).write(KEYS))
                    self.assertEqual(
                        self.driver(target).storage_backend.batch_get_v1(KEYS, slots(3, 9)), [True] * 6
                    )
                    for page in range(6):
                        ours, theirs = target.get_data_page((page + 3) * 16), source.get_data_page(page * 16)
                        self.assertTrue(torch.equal(ours.view(torch.int16), theirs.view(torch.int16)))

    def test_a_list_of_stores_is_a_chain(self):
        near, far = (f"disk://{self.folder}/{name}?size=16MiB" for name in ("near", "far"))
        chained = self.driver(options={"store": [near, far]})
        self.assertTrue(chained.write(KEYS))
        chained.storage_backend.close()
        for url in (near, far):
            backend = self.driver(options={"store": url}).storage_backend
            self.assertEqual(backend.batch_get_v1(KEYS, slots(0, 6)), [True] * 6)

    def test_equally_long_pages_of_another_dtype_layout_or_shape_miss(self):
        kinds = [
            {},
            {"dtype": torch.float16},
            {"layout": "page_first_direct"},
            {"page_size": 32, "head_dim": 16},
        ]
        kinds += [{"dtype": dtype, "head_dim": 64} for dtype in (torch.float8_e4m3fn, torch.float8_e5m2)]
        self.assert_apart([lambda kind=kind: self.driver(host_pool(**kind)) for kind in kinds])

    def test_other_ranks_miss(self):
        ranks = [
            {},
            {"tp_size": 2},
            {"tp_size": 2, "tp_rank": 1},
            {"pp_size": 2},
            {"pp_size": 2, "pp_rank": 1},
        ]
        ranks += [{"attn_cp_size": 2}, {"attn_cp_size": 2, "attn_cp_rank": 1}]
        self.assert_apart([lambda rank=rank: self.driver(**rank) for rank in ranks])

    def test_other_settings_drafts_and_adapters_miss(self):
        def adapter(content):
            return {"lora_paths": [LoRARef(lora_name="tuned", lora_path=self.weights("adapter", content))]}

        def launched(settings):
            launch(**settings())
            return self.driver()

        changes = [
            dict,
            lambda: {"json_model_override_args": '{"rope_theta": 5}'},
            lambda: {"quantization": "fp8"},
            lambda: {"speculative_draft_model_path": self.weights("draft", "old")},
            lambda: {"speculative_draft_model_path": self.weights("draft", "new")},
            lambda: adapter("old"),
            lambda: adapter("new"),
        ]
        self.assert_apart([lambda change=change: launched(change) for change in changes])

    def assert_apart(self, makers):
        for number, make in enumerate(makers):
            self.assertEqual(make().read(KEYS), 0, number)
            self.assertTrue(make().write(KEYS))
            self.assertEqual(make().read(KEYS), 6, number)

    def test_a_copy_of_the_weights_elsewhere_hits(self):
        for name, pages in (("here", 0), ("there", 6)):
            launch(model_path=self.weights(name, "same"))
            driver = self.driver(options={"identity": None})
            self.assertEqual(driver.read(KEYS), pages)
            driver.write(KEYS)

    def test_ranks_share_a_latent_but_not_the_state_or_draft_beside_it(self):
        first, second = (
            self.driver(host_pool(**MLA), is_mla_model=True, tp_size=2, tp_rank=r) for r in (0, 1)
        )
        first.write(KEYS)
        self.assertEqual(second.read(KEYS), 6)
        for name, shared in (("mamba", False), ("draft", False), ("indexer", True)):
            for rank in (first, second):
                rank.storage_backend.register_mem_host_pool_v2(host_pool(), name)
            transfers = [PoolTransfer(name, slots(0, 6), keys=KEYS)]
            first.storage_backend.batch_set_v2(transfers)
            self.assertEqual(second.storage_backend.batch_get_v2(transfers), {name: [shared] * 6})

    def test_a_lookup_gives_the_boundaries_at_which_every_pool_is_whole(self):
        driver = self.driver()
        driver.write(KEYS)
        backend, transfers = driver.storage_backend, []
        pools = {"swa": ([0, 2, 3, 4], 2), "mamba": ([0, 2, 3, 4, 5], 1), "indexer": ([0, 1, 2, 3, 5], None)}
        for (name, (pages, trailing)), expected in zip(
            pools.items(), ([1, 4, 5], [1, 4, 5], [1, 4]), strict=True
        ):
            backend.register_mem_host_pool_v2(host_pool(), name)
            backend.batch_set_v2([PoolTransfer(name, slots(0, len(pages)), keys=[KEYS[i] for i in pages])])
            policy = PoolHitPolicy.TRAILING_PAGES if trailing else PoolHitPolicy.ALL_PAGES
            transfers.append(PoolTransfer(name, keys=["?"] * (trailing or 0), hit_policy=policy))
            result = backend.batch_exists_v2([*KEYS, "unseen"], transfers)
            self.assertEqual((result.kv_hit_pages, result.restorable_prefix_pages), (expected[-1], expected))
        self.assertEqual(result.extra_pool_hit_pages, {"kv": 6, "swa": 5, "mamba": 6, "indexer": 4})

    def test_a_pool_with_no_bytes_still_marks_its_pages(self):
        pool = LogicalHostPool(size=128, page_size=16)
        pool.logical_dtype = torch.bfloat16
        self.assert_apart([lambda: self.driver(pool)])

    def test_a_full_store_loses_the_tail_of_a_conversation_first(self):
        driver = self.driver(host_pool(head_dim=256, pages=120))
        keys = chain("long", 120)
        for end in range(20, 121, 20):
            driver.write(keys[:end], end - 20)
        driver.write(chain("other", 120))
        self.assertIn(driver.read(keys), range(30, 120))

    def test_a_long_conversation_is_renewed_once_and_not_with_every_call(self):
        driver, keys = self.driver(host_pool(pages=120)), chain("long", 120)
        store = driver.storage_backend._store
        with mock.patch.object(store, "touch", wraps=store.touch) as touch:
            for end in range(2, 61, 2):
                driver.write(keys[:end], end - 2)
            driver.storage_backend.close()
        renewed = [call.args[1] for call in touch.call_args_list]
        self.assertEqual(renewed[-1], [key.encode() for key in keys[:60]])
        self.assertLessEqual(len(renewed), 2)  # The timer may have come once.

    def test_a_conversation_longer_than_the_store_keeps_its_head(self):
        driver, keys = self.driver(host_pool(head_dim=256, pages=500)), chain("long", 500)
        for end in range(20, 501, 20):
            driver.write(keys[:end], end - 20)
        self.assertIn(driver.read(keys), range(150, 256))

    def test_clear_deletes_only_this_models_pages(self):
        ours, theirs = self.driver(), self.driver(options={"identity": "other"})
        self.assertTrue(ours.write(KEYS) and theirs.write(KEYS))
        ours.storage_backend.clear()
        self.assertEqual((ours.read(KEYS), theirs.read(KEYS)), (0, 6))

    def test_mistakes_get_one_clear_error(self):
        for message, options, config in (
            ("unknown option 'stor'", {"stor": "disk:///tmp"}, {}),
            ('store is no URL; set "store"', {"store": None}, {}),
            ('store is no URL; set "store"', {"store": ["disk://~/a", 5]}, {}),
            ("no known scheme", {"store": "/var/cache"}, {}),
            ("identity is 7", {"identity": 7}, {}),
            ("no weight files .* 'dummy'; set \"identity\"", {"identity": None}, {}),
            ("key-scheme unified", {}, {"unified_suffixes": ["layers"]}),
        ):
            with self.assertRaisesRegex(InputError, message):
                self.driver(options=options, **config)
        launch(model_path=self.weights("model", "unread"), load_format="dummy")
        with self.assertRaisesRegex(InputError, "--load-format is dummy"):
            self.driver(options={"identity": None})


if __name__ == "__main__":
    unittest.main()
