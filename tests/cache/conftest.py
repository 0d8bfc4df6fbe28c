import pytest

from hicache import HiCache
from tests.rig.executor import SimExecutor
from tests.rig.model import FakeModel, assert_idle, spec_of
from tests.rig.store import Faults, FaultyStore


@pytest.fixture
def store():
    return FaultyStore()


@pytest.fixture
def make():
    """Makes a fake model on a real cache, with simulated threads and time, and audits it at the end."""
    models = []

    def make(spec=None, *, threads=False, **options):
        spec = spec or spec_of()
        store = options.get("store")
        sim = None if threads else SimExecutor(store=store if isinstance(store, Faults) else None)
        defaults = {"device_size": "1MiB", "host_size": "1MiB", "prefetch_policy": "timeout"}
        if sim:
            defaults |= {"_executor": sim, "clock": sim.now}
        model = FakeModel(HiCache(spec, **defaults | options), spec)
        model.sim = sim
        models.append(model)
        return model

    yield make
    for model in models:
        if not model.cache.closed:
            assert_idle(model.cache)
            model.cache.close()
