"""The logic of the copy benchmark, at a size that measures nothing."""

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
