"""What every plugin does at start."""

import subprocess
import sys
import time
from importlib import metadata

import huggingface_hub
import psutil
import pytest

from hicache import InputError
from hicache.plugins import require_engine, weights_identity


def identity(model, given=None, **options):
    return weights_identity(str(model), **{"revision": None, **options}, given=given, where="the config")


@pytest.fixture
def started(monkeypatch):
    """Makes out that the engine started this many seconds ago."""

    def start(seconds_ago=0):
        monkeypatch.setattr(psutil.Process, "create_time", lambda _: time.time() - seconds_ago)

    start()
    return start


def save(folder, weights="one", name="model.safetensors"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text("{}")
    (folder / name).write_text(weights)
    return folder


def test_importing_hicache_imports_no_engine_and_a_plugin_needs_its_own():
    script = """
import sys, hicache, hicache.plugins
assert not {"sglang", "vllm", "transformers"} & set(sys.modules)
try:
    import hicache.plugins.sglang
except hicache.InputError as error:
    print(error)
"""
    assert "sglang is not installed" in subprocess.check_output([sys.executable, "-c", script], text=True)


@pytest.mark.parametrize(
    ("version", "served"), [("1.0", True), ("1.0.2.post1+cu130", True), ("0.5.9", False), ("1.01.0", False)]
)
def test_an_engine_of_another_series_is_refused(version, served, monkeypatch):
    monkeypatch.setattr(metadata, "version", lambda _: version)
    if served:
        assert require_engine("sglang", "1.0") is None
    else:
        with pytest.raises(InputError, match=rf"sglang {version} is installed.*'sglang==1\.0\.\*'"):
            require_engine("sglang", "1.0")


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model-00001-of-00002.bin", "q4.gguf"])
def test_the_identity_follows_the_contents_and_not_the_path(name, tmp_path, started):
    first = identity(save(tmp_path / "a", name=name))
    assert identity(save(tmp_path / "b", name=name)) == first
    assert identity(save(tmp_path / "a", "two", name)) != first
    (tmp_path / "b" / "config.json").write_text('{"rope_theta": 1}')
    assert identity(tmp_path / "b") != first


def test_a_hub_name_is_the_snapshot_of_its_revision(tmp_path, started, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "empty"))
    repository = tmp_path / "models--team--model"
    old, new = (save(repository / "snapshots" / (digit * 40), digit) for digit in "01")
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(new.name)
    expected = identity(new), identity(old)
    started(60)
    found = (identity("team/model", revision=name, download_dir=str(tmp_path)) for name in (None, old.name))
    assert tuple(found) == expected


def test_files_that_cannot_vouch_for_the_weights_need_an_explicit_identity(tmp_path, started):
    save(tmp_path / "late")
    save(tmp_path / "bare", name="README.md")
    started(60)
    for model, message in (
        (tmp_path / "late", "changed after the engine started"),
        (tmp_path / "bare", "no weight files"),
        ("s3://bucket/model", "no weight files"),
    ):
        with pytest.raises(InputError, match=f'{message}.*set "identity" in the config'):
            identity(model)
        assert identity(model, "step 7") == "step 7"
