"""The engine's benchmarks run at a tiny size. Only figures that do not depend on time are checked."""

import json

from bench import engine, scheduler
from tests.engine.models import save_tiny_model


def test_the_engine_benchmark_reports_every_comparison(tmp_path):
    folder, report = save_tiny_model(tmp_path / "model"), tmp_path / "report.json"
    sizes = ["--batch", "2", "--input-len", "20", "--steps", "2", "--rounds", "2"]
    engine.main(["--model", str(folder), "--json", str(report), *sizes])
    assert list(json.loads(report.read_text())) == ["prefill", "decode", "never_hit"]


def test_prefix_order_hits_more_than_arrival_order():
    rates = scheduler.hit_rate(scheduler.small_model(), 0.1)
    assert rates["prefix"] > 1.5 * rates["arrival"]
