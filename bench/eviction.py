"""Hit rates of the eviction policies on public traces, and the cost of a replay.

    python bench/eviction.py [FOLDER] [--part table|sessions|drift|speed] [--json FILE] [--plot FILE]

Hit rates are exact, and the same on any machine. Only the part `speed` needs a quiet one.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import torch
from matplotlib.figure import Figure

from hicache import FullAttention, ModelSpec
from hicache.bench.planning.bounds import belady_tokens, ceiling_tokens
from hicache.bench.planning.simulation import DEFAULT_POLICY, Tiers, simulate
from hicache.bench.traces.reading import Trace, read_trace

MOONCAKE = "github.com/kvcache-ai/Mooncake at 3b5a594, in FAST25-release/traces"
AGENTS = (
    "github.com/callanjfox/kv-cache-tester at 94f6046, converted as docs/benchmarks/eviction.md describes"
)
# By trace: its file, its source, and the capacities to try, in blocks of 512 tokens.
TRACES = {
    "conversation": ("conversation_trace.jsonl", MOONCAKE, (1708, 3417, 8544, 17089, 34179)),
    "synthetic": ("synthetic_trace.jsonl", MOONCAKE, (802, 4014, 8029)),
    "agent": ("agent_trace.jsonl.gz", AGENTS, (1489, 2978, 7445, 14890)),
}
DRIFT_BLOCKS = 2978
SPEC = ModelSpec("trace", {"kv": FullAttention(layers=1, tensors={"kv": ((16,), torch.uint8)})})


def hits(trace, blocks, policy=DEFAULT_POLICY, sessions=False):
    outcome = simulate(trace, SPEC, Tiers(blocks), eviction_policy=policy, sessions=sessions)
    return sum(outcome.hit_tokens.values())


def joined(traces):
    """One trace after another, with no prefix or session in common."""
    arrivals, pages, start_s = [], 0, 0.0
    for number, trace in enumerate(traces):
        shift_s = start_s - trace.arrivals[0].time_s
        arrivals += [
            replace(a, time_s=a.time_s + shift_s, pages=a.pages + pages, session=(number, a.session))
            for a in trace.arrivals
        ]
        pages, start_s = pages + trace.distinct_pages, start_s + trace.duration_s
    return Trace(arrivals, traces[0].page_size, pages)


def percent(tokens, trace):
    return round(100 * tokens / trace.input_tokens, 2)


def table(traces, _):
    for name, trace in traces.items():
        for blocks in TRACES[name][2]:
            tokens = {policy: hits(trace, blocks, policy) for policy in ("lru", DEFAULT_POLICY)}
            tokens |= {"belady": belady_tokens(trace, blocks), "ceiling": ceiling_tokens(trace)}
            yield {"trace": name, "blocks": blocks} | {key: percent(n, trace) for key, n in tokens.items()}


def sessions(traces, _):
    if trace := traces.get("agent"):
        for blocks in TRACES["agent"][2]:
            yield {"blocks": blocks} | {
                policy + "+sessions" * hinted: percent(hits(trace, blocks, policy, hinted), trace)
                for policy in ("lru", DEFAULT_POLICY)
                for hinted in (False, True)
            }


def drift(traces, _):
    """A trace's hit rate from a cold start, and after the policy has learnt other traffic."""
    cold = {name: hits(trace, DRIFT_BLOCKS) for name, trace in traces.items()}
    for name, trace in traces.items():
        row = {"trace": name, "lru": percent(hits(trace, DRIFT_BLOCKS, "lru"), trace)}
        row["cold"] = percent(cold[name], trace)
        for before in sorted(traces.keys() - {name}):
            tokens = hits(joined([traces[before], trace]), DRIFT_BLOCKS) - cold[before]
            row[f"after_{before}"] = percent(tokens, trace)
        yield row


def speed(traces, folder):
    """The whole command, from the start of Python, on the conversation trace and on ten of it in a row."""
    if "conversation" not in traces:
        return
    trace, blocks = traces["conversation"], 8544
    lines = (folder / TRACES["conversation"][0]).read_text().splitlines()
    for copies in (1, 10):
        with tempfile.NamedTemporaryFile("w") as file:
            for copy in range(copies):
                for record in map(json.loads, lines):
                    record["timestamp"] += round(copy * trace.duration_s * 1000)
                    record["hash_ids"] = [id_ * copies + copy for id_ in record["hash_ids"]]
                    print(json.dumps(record), file=file)
            file.flush()
            began = time.perf_counter()
            command = ["hicache.bench", "replay", file.name, "--device-size", f"{blocks * 512}tok"]
            subprocess.run([sys.executable, "-m", *command], check=True, capture_output=True)
            command_s = time.perf_counter() - began
        repeated, began = joined([trace] * copies), time.perf_counter()
        hits(repeated, blocks)
        index_s = time.perf_counter() - began
        yield {
            "requests": copies * len(lines),
            "command_s": round(command_s, 2),
            "index_s": round(index_s, 2),
        }


def draw(path, rows):
    names = list(dict.fromkeys(row["trace"] for row in rows))
    figure = Figure(figsize=(9, 3.5), dpi=130, layout="constrained")
    styles = {
        DEFAULT_POLICY: {
            "label": f"{DEFAULT_POLICY} (default)",
            "color": "#0072B2",
            "marker": "o",
            "lw": 2.4,
        },
        "lru": {"label": "LRU", "color": "#E69F00", "marker": "o", "lw": 2},
        "belady": {"label": "Belady (knows the future)", "color": "#999999", "ls": "--"},
        "ceiling": {"label": "unlimited memory", "color": "#333333", "ls": ":", "lw": 1},
    }
    for axes, name in zip(figure.subplots(1, len(names), squeeze=False)[0], names, strict=True):
        own = [row for row in rows if row["trace"] == name]
        millions = [row["blocks"] * 512 / 1e6 for row in own]
        for key, style in styles.items():
            axes.plot(millions, [row[key] for row in own], ms=4, **style)
        axes.set(xscale="log", ylim=0, title=f"{name} trace", xlabel="cache size, million tokens")
        axes.set_xticks(millions, [f"{m:.1f}" for m in millions])
        axes.minorticks_off()
        axes.yaxis.set_major_formatter("{x:.0f}%")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#EBEBEB")
    figure.axes[0].set_ylabel("input tokens served from the cache")
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=4, frameon=False)
    figure.savefig(path)


def main():
    parts = {part.__name__: part for part in (table, sessions, drift, speed)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path, nargs="?", default=Path("traces"), help="where the traces are")
    parser.add_argument("--part", choices=parts, action="append", help="run only this; may be repeated")
    parser.add_argument("--json", type=Path, metavar="FILE")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the part `table`")
    arguments = parser.parse_args()
    traces = {}
    for name, (file, source, _) in TRACES.items():
        if (arguments.folder / file).exists():
            traces[name] = read_trace(arguments.folder / file, codec=None)
        else:
            print(
                f"{arguments.folder / file} is absent, and skipped. It comes from {source}.", file=sys.stderr
            )
    if not traces:
        sys.exit("error: there is no trace to replay")
    results = {}
    for part in arguments.part or parts:
        print(f"\n{part}")
        results[part] = []
        for row in parts[part](traces, arguments.folder):
            print("  ".join(f"{key} {value}" for key, value in row.items()), flush=True)
            results[part].append(row)
    if arguments.json:
        arguments.json.write_text(json.dumps(results, indent=2) + "\n")
    if arguments.plot and "table" in results:
        draw(arguments.plot, results["table"])


if __name__ == "__main__":
    main()
