import subprocess
import sys
from pathlib import Path

import pytest

from bench.servers import ISOLATED, missing_for_mooncake
from tests.stores.rig import require


@pytest.mark.parametrize(
    "cases", ["TestConformance or pool", pytest.param("not TestConformance", marks=pytest.mark.slow)]
)
def test_against_a_real_master_and_client(cases):
    require(missing_for_mooncake())
    inner = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("mooncake_cases.py"), "-k", cases]
    subprocess.run([*ISOLATED, *inner], check=True)
