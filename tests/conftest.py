import os
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
settings.load_profile("seeded")
# The models are tiny, and spinning threads starve the servers and workers that run beside them.
torch.set_num_threads(1)


def pytest_sessionstart():
    if os.environ.get("HICACHE_SANITIZE"):
        from hicache.tree import _native

        assert b"__asan_report" in Path(_native.__file__).read_bytes(), "the plain build was imported"


def pytest_collection_modifyitems(config, items):
    # Whoever asks for the GPU tests by name should see them fail without one.
    if config.option.markexpr != "gpu" and not torch.cuda.is_available():
        for item in items:
            if item.get_closest_marker("gpu"):
                item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))
