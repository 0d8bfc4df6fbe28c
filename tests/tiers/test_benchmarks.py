"""The logic of the copy and GPU benchmarks, at a size that measures nothing."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

BENCH = Path(__file__).parents[2] / "bench"


def run(script, tmp_path, *arguments):
    result = tmp_path / "result.json"
    subprocess.run([sys.executable, BENCH / script, *arguments, "--json", result], check=True, timeout=300)
    return json.loads(result.read_text())


@pytest.mark.slow
def test_copies_covers_both_layouts_and_page_sizes(tmp_path):
    result = run("copies.py", tmp_path, "--size", "1MiB", "--repeats", "1")
    cases = {(row["layout"], row["page_size"]) for row in result["rows"]}
    assert cases >= {(layout, size) for layout in ("page-first", "layer-first") for size in (16, 64)}
    assert (
        result["ratio"] == min(row[way]["ratio"] for row in result["rows"] for way in ("load", "backup")) > 0
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_gpu_gives_every_figure(tmp_path, device):
    result = run("gpu.py", tmp_path, "--tiny", "--device", device)
    figures = {figure["name"]: figure for figure in result["figures"]}
    assert not result["problems"] and len(figures) == 12
    assert all(figure["value"] > 0 for figure in figures.values())

    runs = figures["multi-turn throughput, with host / device alone"]["details"]
    assert runs["host"]["hit_rate"] == runs["host"]["ceiling"] > runs["device"]["hit_rate"]
    assert runs["host"]["hit_tokens"]["host"] > 0 == runs["device"]["hit_tokens"]["host"]

    first = figures["llama: first token from the host / max(copy, device hit)"]
    times = first["details"]
    assert first["value"] == times["host_s"] / max(times["device_s"], times["copy_s"]) and times["copy_s"] > 0
    assert first["met"] == (first["value"] <= 1.15)
    assert times["copy_path"] == ("kernel" if device == "cuda" else "native")

    layer = 2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 96 + 2 * 64
    values = 4 * layer + 64 + 320 * 64 + 2 * 32 * (4 * 2 * 2 * 16)
    read_bytes = figures["llama: decode's reads / memory bandwidth"]["details"]["read_bytes"]
    assert read_bytes == values * (2 if device == "cuda" else 4)
