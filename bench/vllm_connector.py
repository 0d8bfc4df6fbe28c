"""hicache's connector beside vLLM's own offloading, in a real vLLM: hit rate at equal memory, and TTFT.

python bench/vllm_connector.py [--requests N] [--host-tokens N] [--json FILE]
"""

import argparse
import heapq
import importlib
import json
import multiprocessing
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from pathlib import Path

PAGE = 32
TOKEN_BYTES = 4 * 2 * 2 * 32 * 4  # Layers, K and V, heads, their size, float32.
DEVICE_TOKENS = 2304
LONGEST_TOKENS = 2048
REPEATS = 21
CONTENDERS = ["none", "vllm-lru", "vllm-arc", "hicache-lru", "hicache-learned"]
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


def serve(model, transfer, line):
    """One contender's engine, in a process of its own. It answers prompts until it gets `None`."""
    from vllm import LLM, SamplingParams
    from vllm.config import KVTransferConfig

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
    params = SamplingParams(temperature=0, max_tokens=1, detokenize=False)
    for prompt, forget in iter(line.recv, None):
        assert not forget or llm.reset_prefix_cache()
        began = time.perf_counter()
        (output,) = llm.generate([{"prompt_token_ids": prompt}], params, use_tqdm=False)
        seconds = time.perf_counter() - began
        # A server's engine goes on stepping until its transfers have ended.
        while client.engine_core.scheduler.has_requests():
            client.engine_core.step()
        line.send((seconds, output.num_cached_tokens, output.outputs[0].token_ids[0]))
    client.shutdown()


def measure(model, options):
    """Each prompt goes to every contender, one at a time and in a new order."""
    forking, lines, answers = multiprocessing.get_context("fork"), {}, defaultdict(list)
    for name in CONTENDERS:
        lines[name], theirs = forking.Pipe()
        transfer = transfer_config(name, options.host_tokens * TOKEN_BYTES)
        forking.Process(target=serve, args=[model, transfer, theirs], daemon=True).start()
        theirs.close()
        lines[name].send(([3] * (PAGE - 1), False))  # Warms it up, with too little to cache.
        lines[name].recv()
    prompts, chance = chats(options.requests), random.Random(1)
    long_prompt = chance.choices(range(3, 320), k=LONGEST_TOKENS + 1)
    for prompt in prompts + [long_prompt] * (1 + REPEATS):
        for name in chance.sample(CONTENDERS, len(CONTENDERS)):
            lines[name].send((prompt, prompt is long_prompt))
            answers[name].append(lines[name].recv())
    for line in lines.values():
        line.send(None)
    for process in forking.active_children():
        process.join()
    for name in CONTENDERS:
        seconds, hits, tokens = zip(*answers[name], strict=True)
        yield {
            "contender": name,
            "hit_rate": sum(hits[: len(prompts)]) / sum(map(len, prompts)),
            "ttft_mean_s": statistics.mean(seconds[: len(prompts)]),
            "repeat_ttft_s": statistics.median(seconds[-REPEATS:]),
            "repeat_hit_tokens": statistics.median(hits[-REPEATS:]),
            "outputs_match": list(tokens) == [token for *_, token in answers["none"]],
        }


def compare(options):
    """In vLLM's environment."""
    for module in ("vllm.entrypoints.llm", "torch_platform.kernels", "vllm.model_executor.models.llama"):
        importlib.import_module(module)  # Once, for all the contenders.
    results = {family: list(measure(options.inside / family, options)) for family in FAMILIES}
    (options.inside / "results.json").write_text(json.dumps(results, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--requests", type=int, default=200)
    parser.add_argument("--host-tokens", type=int, default=8192, help="host memory, in tokens of all layers")
    parser.add_argument("--json", type=Path)
    parser.add_argument("--inside", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        return compare(options)

    sys.path.insert(0, str(Path(__file__).parents[1]))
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
        for run in runs:
            print(
                f"{family:13}{run['contender']:15}{run['hit_rate']:10.1%}{run['ttft_mean_s'] * 1e3:8.1f} ms"
                f"{run['repeat_ttft_s'] * 1e3:15.1f} ms{run['repeat_hit_tokens']:9}  {run['outputs_match']}"
            )
    return None


if __name__ == "__main__":
    main()
