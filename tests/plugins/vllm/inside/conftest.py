import os

import pytest

from tests.plugins.vllm.inside.rig import Engine
from tests.rig.store import FaultyStore

Engine.folder = os.environ["TINY_MODEL"]


@pytest.fixture
def store():
    return FaultyStore()
