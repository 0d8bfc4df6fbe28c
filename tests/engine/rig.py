"""Engines over tiny models, and the stock forward to hold them against."""

import contextlib
import functools
from unittest import mock

import torch

from hicache.engine import Engine, Model, Request
from hicache.engine.decoding import sampler
from tests.engine.models import tiny_model

PAGE = 16
TOLERANCE = 2e-4
# Full attention alone, with windows, and with recurrent state.
KINDS = ["llama", "gemma2", "bamba"]
# The same, with a recurrent model that is several times quicker.
QUICK_KINDS = ["llama", "gemma2", "lfm2"]


@functools.cache
def pair(family="llama"):
    """The engine's model, and a stock one with the same weights."""
    return Model(tiny_model(family), family), tiny_model(family)


@functools.cache
def blurred(family):
    """A draft model that is right about two times in three."""
    module, generator = tiny_model(family), torch.Generator().manual_seed(1)
    head = module.get_output_embeddings()
    head.weight = torch.nn.Parameter(head.weight + 0.025 * torch.randn(320, 64, generator=generator))
    return Model(module, f"blurred {family}")


@contextlib.contextmanager
def running(model, *, engine=None, **options):
    """An engine on a cache of its own, which must pass the audit and hold nothing at the end."""
    options = {"device_size": "8MiB", "host_size": "8MiB", "max_running": 16, "page_size": PAGE, **options}
    with model.open_cache(**options) as cache:
        room = cache.free_tokens
        with Engine(model, cache, **(engine or {})) as result:
            yield result
        assert cache.flush(30)
        cache.audit()
        assert cache.free_tokens == room


def stock_logits(stock, tokens):
    with torch.inference_mode():
        return stock(torch.tensor([tokens]), use_cache=False).logits[0]


def generate_with_logits(engine, prompts, max_tokens=3, **fields):
    """The outputs, and for each the logits that its tokens were picked from."""
    rows = {}

    def spy(logits, jobs):
        for row, job in zip(logits, jobs, strict=True):
            # A token of a step that failed is picked again.
            rows.setdefault((job.id, job.index), {})[job.drawn] = row.clone()
        return sampler.sample(logits, jobs)

    with mock.patch("hicache.engine.decoding.replies.sample", spy):
        outputs = engine.generate(
            Request(prompt=prompt, max_tokens=max_tokens, ignore_eos=True, **fields) for prompt in prompts
        )
    assert [output.error for output in outputs] == [None] * len(prompts) * fields.get("n", 1)
    return outputs, [torch.stack([*rows[output.id, output.index].values()]) for output in outputs]


def logit_error(stock, prompt, output, logits):
    return float((stock_logits(stock, prompt + output.tokens[:-1])[len(prompt) - 1 :] - logits).abs().max())


def exact(engine, stock, prompts, max_tokens=3, *, tolerance=TOLERANCE, **fields):
    """Generate, and require every step's logits to equal the stock one-shot forward's."""
    outputs, logits = generate_with_logits(engine, prompts, max_tokens, **fields)
    each = [prompt for prompt in prompts for _ in range(fields.get("n", 1))]
    for prompt, output, rows in zip(each, outputs, logits, strict=True):
        assert len(output.tokens) == max_tokens
        assert logit_error(stock, prompt, output, rows) < tolerance
    return outputs


def poisoned(family, effect):
    """A model on which `effect` strikes the embedding of token 1, which `random_tokens` never gives."""
    module = tiny_model(family)
    module.get_input_embeddings().register_forward_hook(lambda _, ids, output: effect(ids[0] == 1, output))
    return Model(module, family)


def make_nan(where, output):
    return output.masked_fill(where[..., None], torch.nan)


def drain(engine):
    """Step until idle, and return every output in the order given."""
    outputs = []
    for _ in range(20_000):
        if not engine.busy:
            return outputs
        outputs += engine.step()
    raise AssertionError("the engine makes no progress")


def only(tier, tokens):
    return {"device": 0, "host": 0, "store": 0, tier: tokens}
