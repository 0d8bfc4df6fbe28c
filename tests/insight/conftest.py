import pytest

from hicache.engine import load_model
from tests.cache.conftest import make, store  # noqa: F401
from tests.engine.models import save_tiny_model
from tests.server.conftest import pytest_itemcollected  # noqa: F401


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return load_model(
        str(save_tiny_model(tmp_path_factory.mktemp("model"), num_hidden_layers=1)), device="cpu"
    )
