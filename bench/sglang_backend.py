"""hicache as SGLang's storage backend, beside its own two file backends. See docs/benchmarks/sglang.md.

python bench/sglang_backend.py [--rounds N] [--size-mib N] [--folder PATH] [--json FILE]
"""

import argparse
import json
import tempfile
from pathlib import Path

from peers import ROOT, SGLANG
from rich.console import Console
from rich.table import Table

COLUMNS = {
    "write_gb_per_s": "Write, GB/s",
    "warm_read_gb_per_s": "Read from page cache, GB/s",
    "cold_read_gb_per_s": "Read from disk, GB/s",
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--size-mib", type=int, default=128, help="the size of one prompt's pages")
    parser.add_argument("--folder", type=Path, help="on the disk to measure")
    parser.add_argument("--json", type=Path)
    options = parser.parse_args()
    if options.rounds < 1 or options.size_mib < 16:
        parser.error("give 1 round or more, and 16 MiB or more")
    SGLANG.run("-m", "pip", "install", "--quiet", "--no-warn-conflicts", "lmdb>=3.0,<4", "platformdirs")
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        worker = ROOT / "bench" / "sglang_backend_peer.py"
        output = SGLANG.run(worker, folder, str(options.rounds), str(options.size_mib))
    result = json.loads(output.splitlines()[-1])

    speeds = Table("Pages", "Backend", *COLUMNS.values())
    for shape, backends in result["speeds"].items():
        for backend, figures in backends.items():
            speeds.add_row(shape, backend, *(f"{figures[column]:.2f}" for column in COLUMNS))
    hits = Table("Backend", "Hit rate under one cap")
    for backend, rate in result["hit_rates"].items():
        hits.add_row(backend, f"{rate:.3f}")
    Console().print(speeds, hits)
    if options.json:
        options.json.write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
