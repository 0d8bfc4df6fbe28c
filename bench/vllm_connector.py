"""hicache's connector beside vLLM's own offloading, in a real vLLM: hit rate at equal memory, and TTFT.

python -m bench.vllm_connector
"""

import argparse
import heapq
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

PAGE = 32
TOKEN_BYTES = 4 * 2 * 2 * 32 * 4  # Layers, K and V, heads, their size, float32.
DEVICE_TOKENS = 2304
LONGEST_TOKENS = 2048
FAMILIES = {"llama": {}, "gemma3_text": {"sliding_window": 128}}


def transfer_config(contender, host_bytes):
    if contender == "none":
        return None
    owner, policy = contender.split("-")
    if owner == "hicache":
        connector = {"kv_connector": "HiCacheConnector", "kv_connector_module_path": "hicache.plugins.vllm"}
        extra = {"host_size": host_bytes}
    else:
        connector = {"kv_connector": "OffloadingConnector"}
        extra = {"spec_name": "Spec", "spec_module_path": "vllm_offloading", "cpu_bytes_to_use": host_bytes}
    extra["eviction_policy"] = policy
    return connector | {"kv_role": "kv_both", "kv_connector_extra_config": extra}


def chats(count):
    """Prompts in the order of arrival. Chats start at a steady rate, and seven turns in ten have a next."""
    chance = random.Random(0)

    def text(length):
        return chance.choices(range(3, 320), k=length)

    systems, prompts = [text(128) for _ in range(4)], []
    due = [(float(i), chance.choice(systems)) for i in range(count)]
    while len(prompts) < count:
        now, history = heapq.heappop(due)
        prompts.append(history + text(chance.randrange(64, 256)))
        if chance.random() < 0.7 and len(prompts[-1]) < LONGEST_TOKENS - 256:
            heapq.heappush(due, (now + chance.expovariate(1 / 10), prompts[-1]))
    return prompts


def measure(model, contender, options):
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

    transfer = transfer_config(contender, options.host_tokens * TOKEN_BYTES)
    llm = LLM(
        str(model),
        dtype="float32",
        enforce_eager=True,
        skip_tokenizer_init=True,
        block_size=PAGE,
        max_model_len=LONGEST_TOKENS + PAGE,
        kv_cache_memory_bytes=DEVICE_TOKENS * TOKEN_BYTES,
        kv_transfer_config=transfer and KVTransferConfig(**transfer),
    )
    client = llm.llm_engine.engine_core

    def ask(prompt):
        began = time.perf_counter()
        params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
        (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        seconds = time.perf_counter() - began
        # A server's engine goes on stepping until its transfers have ended.
        while client.engine_core.scheduler.has_requests():
            client.engine_core.step()
        return seconds, output.num_cached_tokens, output.outputs[0].token_ids[0]

    long_prompt, repeats = random.Random(1).choices(range(3, 320), k=LONGEST_TOKENS + 1), []
    for _ in range(4 if contender == "none" else 16):
        repeats.append(ask(long_prompt))
        assert llm.reset_prefix_cache()
    prompts = chats(options.requests)
    seconds, hits, tokens = zip(*map(ask, prompts), strict=True)
    client.shutdown()
    return {
        "hit_rate": sum(hits) / sum(map(len, prompts)),
        "ttft_mean_s": statistics.mean(seconds),
        "repeat_ttft_s": statistics.median(repeat[0] for repeat in repeats[1:]),
        "repeat_hit_tokens": repeats[-1][1],
        "tokens": [*tokens, repeats[-1][2]],
    }


def compare(options):
    """In vLLM's environment. A process has room for one connector, so the contenders take turns."""
    results = {}
    for family in FAMILIES:
        contenders = ["none", "vllm-lru", "hicache-lru", "vllm-arc", "hicache-learned"]
        runs = results[family] = {
            name: measure(options.inside / family, name, options) for name in contenders
        }
        cold = runs["none"]["tokens"]
        for run in runs.values():
            run["outputs_match"] = run.pop("tokens") == cold
    (options.inside / "results.json").write_text(json.dumps(results, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--host-tokens", type=int, default=8192, help="host memory, in tokens of all layers")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return compare(options)

    from bench.servers import ISOLATED
    from bench.vllm_peer import VLLM
    from tests.engine.models import save_tiny_model
    from tests.plugins.rig import python_with_hicache

    with tempfile.TemporaryDirectory() as folder:
        for family, config in FAMILIES.items():
            shape = {"head_dim": 32, "hidden_size": 128, "tie_word_embeddings": False}
            save_tiny_model(Path(folder, family), family, **shape, **config)
        quiet = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_LOGGING_LEVEL": "ERROR", "OMP_NUM_THREADS": "1"}
        command = [*ISOLATED, python_with_hicache(VLLM), __file__, *sys.argv[1:], "--inside", folder]
        subprocess.run(command, env=VLLM.environment() | quiet, stdout=sys.stderr, check=True)
        text = Path(folder, "results.json").read_text()
    if options.json:
        options.json.write_text(text)
    print("model        contender        hit rate  mean TTFT  TTFT of a repeat  its hit  outputs match")
    for family, runs in json.loads(text).items():
        for name, run in runs.items():
            print(
                f"{family:13}{name:15}{run['hit_rate']:10.1%}{run['ttft_mean_s'] * 1e3:8.1f} ms"
                f"{run['repeat_ttft_s'] * 1e3:15.1f} ms{run['repeat_hit_tokens']:9}  {run['outputs_match']}"
            )
    return None


if __name__ == "__main__":
    main()
