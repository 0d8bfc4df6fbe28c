import pytest

from hicache.tiers.stores import open_store
from hicache.tiers.stores.conformance import StoreConformance


class TestConformance(StoreConformance):
    @pytest.fixture
    def store(self, tmp_path):
        store = open_store(f"disk://{tmp_path}?size=80MiB")
        yield store
        store.close()
