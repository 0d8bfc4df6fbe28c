"""What needs vLLM's environment, but no server."""

import subprocess

import pytest

from bench.peers import ROOT
from bench.vllm_peer import VLLM
from tests.plugins.rig import installed_with_hicache, python_with_hicache

pytestmark = [pytest.mark.plugins, pytest.mark.timeout(1200)]


def test_the_connector_under_vllms_own_scheduler(models, network):
    """Runs the checks in inside/, which import vLLM."""
    inside = ROOT / "tests/plugins/vllm/inside"
    command = [python_with_hicache(VLLM), "-m", "pytest", "-q", "--show-capture=no", "--tb=short", inside]
    command += ["-o", "python_files=check_*.py", "--confcutdir", inside, "-p", "no:cacheprovider"]
    environment = VLLM.environment() | {"TINY_MODEL": str(models["llama"]), "OMP_NUM_THREADS": "1"}
    try:
        report = network.run(command, env=environment, cwd=ROOT)
    except subprocess.CalledProcessError as error:
        pytest.fail(error.output, pytrace=False)
    assert "skipped" not in report


def test_installing_hicache_changes_neither_torch_nor_transformers():
    installed = installed_with_hicache(VLLM)
    assert "hicache" in installed
    assert not installed & {"torch", "transformers", "vllm", "numpy"}


def test_another_version_of_vllm_gets_one_clear_error(tmp_path):
    (tmp_path / "vllm-0.34.1.dist-info").mkdir()
    (tmp_path / "vllm-0.34.1.dist-info/METADATA").write_text("Name: vllm\nVersion: 0.34.1\n")
    command = [python_with_hicache(VLLM), "-c", "import hicache.plugins.vllm"]
    result = subprocess.run(command, cwd=tmp_path, env=VLLM.environment(), capture_output=True, text=True)
    assert result.stderr.count("Traceback") == 1
    assert "vllm 0.34.1 is installed, and this hicache serves vllm 0.35.x" in result.stderr
