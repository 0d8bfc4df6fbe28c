"""The scheduler on shared prefixes that overflow the device tier: hit rate, fairness, and its own time.

The model is a small random Llama. Hit rates and waits in steps do not depend on it or on the machine.
"""

import argparse
import json
import random
import statistics
import time
from pathlib import Path

import torch
import transformers

from hicache.engine import Engine, Model, Request

VOCAB_SIZE = 512
PREFIX_TOKENS = 512
QUESTION_TOKENS = 32
ORDERS = ("prefix", "arrival")


def small_model():
    torch.manual_seed(0)
    config = transformers.LlamaConfig(
        vocab_size=VOCAB_SIZE,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
    )
    return Model(transformers.LlamaForCausalLM(config), "random")


def workload(count, prefixes, *, seed=0, **fields):
    """Requests in random order, each a question about one of a few documents."""
    rng = random.Random(seed)
    documents = [rng.choices(range(VOCAB_SIZE), k=PREFIX_TOKENS) for _ in range(prefixes)]
    prompts = [
        rng.choice(documents) + rng.choices(range(VOCAB_SIZE), k=QUESTION_TOKENS) for _ in range(count)
    ]
    return [Request(prompt=prompt, ignore_eos=True, **{"max_tokens": 8, **fields}) for prompt in prompts]


def hit_rate(model, scale):
    """32 documents, a device tier for 8, and 128 requests open at any time."""
    requests = workload(int(1024 * scale), 32)
    result = {}
    for order in ORDERS:
        with model.open_cache(device_size=f"{8 * PREFIX_TOKENS}tok", host_size=0) as cache:
            engine, sent, hits = Engine(model, cache, order=order), 0, []
            while len(hits) < len(requests):
                while sent < min(len(requests), len(hits) + 128):
                    engine.add(requests[sent])
                    sent += 1
                hits += [output.hit.tokens for output in engine.step() if output.finish_reason]
            result[order] = sum(hits) / sum(len(request.prompt) for request in requests)
    return result


def light_wait(model, scale):
    """The longest wait for a first token, in steps, of a client that sends one cold request at a time."""
    result = {}
    for order in ORDERS:
        for flood in (int(256 * scale), int(1024 * scale)):
            with model.open_cache(device_size=f"{8 * PREFIX_TOKENS}tok", host_size=0) as cache:
                engine, waits = Engine(model, cache, order=order), []
                requests = iter(workload(6 * flood + 1000, 32, client="flood"))
                for light in workload(4, 1000, seed=1, client="light", max_tokens=1):
                    while engine.stats()["waiting"] < flood:
                        engine.add(next(requests))
                    id, steps = engine.add(light), 1
                    while all(output.id != id for output in engine.step()):
                        steps += 1
                    waits.append(steps)
                engine.close()
                result[f"{order}_beside_{flood}"] = max(waits)
    return result


def step_time(model, scale):
    """A step less its forward: scheduler, cache, sampler and outputs, under steady turnover."""
    running, rng = int(256 * scale), random.Random(0)
    requests = iter(workload(16 * running, 32))
    size = 32 * PREFIX_TOKENS + running * 400
    with model.open_cache(device_size=f"{size}tok", host_size=f"{2 * size}tok", max_running=running) as cache:
        engine, forward_s, steps = Engine(model, cache, max_batch=running), [0.0], []
        forward = engine.runner.forward

        def timed(*arguments):
            start = time.perf_counter()
            logits = forward(*arguments)
            forward_s[0] = time.perf_counter() - start
            return logits

        engine.runner.forward = timed
        for _ in range(int(500 * scale)):
            while engine.stats()["waiting"] < running:
                prompt = next(requests).prompt
                engine.add(Request(prompt=prompt, max_tokens=rng.randint(64, 256), ignore_eos=True))
            start, forward_s[0] = time.perf_counter(), 0.0
            batch = len(engine.step())
            steps.append((batch, 1e3 * (time.perf_counter() - start - forward_s[0])))
        engine.close()
    batches, times = zip(*steps[len(steps) // 5 :], strict=True)
    return {
        "mean_batch": statistics.mean(batches),
        "median_ms": statistics.median(times),
        "mean_ms": statistics.mean(times),
        "p99_ms": statistics.quantiles(times, n=100)[-1],
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parts = {part.__name__: part for part in (hit_rate, light_wait, step_time)}
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--scale", type=float, default=1.0, help="of the numbers of requests")
    parser.add_argument("--json", type=Path)
    args = parser.parse_args(argv)
    model, result = small_model(), {}
    for name in [args.only] if args.only else parts:
        result[name] = figures = parts[name](model, args.scale)
        print(name, *(f"{key} {value:.4g}" for key, value in figures.items()), sep="  ", flush=True)
    if args.json:
        args.json.write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
