"""The digest of a model's files: its value, and how the work is shared."""

import hashlib
import json
import random
import subprocess
import sys
import threading

import pytest

from hicache import identity
from hicache.identity import digest, stamps

# Hashes the model, and stops in the middle of the largest file until it is given a line.
OTHER_RANK = """
import pathlib, sys
from hicache import identity
identity._SETTLED_S, identity._REMEMBERED_BYTES, real = -1, 0, identity._hash
identity._hash = lambda *file: print(flush=True) or input() or real(*file)
identity.digest(dict([max(identity.stamps(pathlib.Path(sys.argv[1])).items(), key=lambda item: item[1][2])]))
"""


@pytest.fixture
def model(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    for name, value in {"_SETTLED_S": -1, "_REMEMBERED_BYTES": 0, "_CHUNK_BYTES": 1000}.items():
        monkeypatch.setattr(identity, name, value)
    (folder := tmp_path / "model").mkdir()
    for shard, size in enumerate((999, 0, 5001, 1000, 2000)):
        (folder / f"{shard}.safetensors").write_bytes(random.Random(shard).randbytes(size))
    return folder


def released_digest(model):
    parts = [(file.name, hashlib.sha256(file.read_bytes()).hexdigest()) for file in sorted(model.iterdir())]
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()


def test_files_are_hashed_side_by_side_to_the_released_value(model, monkeypatch):
    together, real = threading.Barrier(5, timeout=30), identity._hash
    monkeypatch.setattr(identity, "_cores", lambda: 8)
    monkeypatch.setattr(identity, "_hash", lambda *file: (together.wait(), real(*file))[1])
    assert digest(stamps(model)) == released_digest(model)


def test_a_file_that_cannot_be_read_is_an_error(model):
    files = stamps(model)
    (model / "3.safetensors").unlink()
    with pytest.raises(FileNotFoundError):
        digest(files)


def test_a_cache_folder_that_cannot_be_made_costs_nothing(model, tmp_path):
    (tmp_path / "cache").write_text("")
    assert digest(stamps(model)) == released_digest(model)


@pytest.mark.parametrize("stuck", [False, True])
def test_a_file_that_another_rank_hashes_is_left_to_it_unless_it_is_stuck(stuck, model, monkeypatch):
    command, pipe = [sys.executable, "-c", OTHER_RANK, model], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe, bufsize=0) as other:
        other.stdout.readline()
        hashed, real = [], identity._hash

        def counted(file, size):
            hashed.append(file.name)
            if len(hashed) == 4 and not stuck:
                other.stdin.write(b"\n")
            return real(file, size)

        monkeypatch.setattr(identity, "_hash", counted)
        monkeypatch.setattr(identity, "_cores", lambda: 1)
        monkeypatch.setattr(identity, "_SLOWEST_BYTES_PER_S", 1e6 if stuck else 100)
        assert digest(stamps(model)) == released_digest(model)
        other.kill()
    assert hashed[4:] == ["2.safetensors"] * stuck
