"""Each argument of each public call is given values of the wrong type, and must get an `InputError`."""

import inspect
from contextlib import ExitStack, closing, suppress
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import hicache
from hicache import (
    FullAttention,
    HiCache,
    HostIndex,
    InputError,
    Mailbox,
    ModelSpec,
    PageStore,
    Scope,
    Worker,
    identity,
    lang,
    sizes,
)
from hicache.engine import Engine, Grammars, Model, Request, load_model
from hicache.layout import Layout
from hicache.tiers.stores import open_store, redact
from tests.engine.models import tiny_model

SHAPE = {"layers": 1, "kv_heads": 1, "head_dim": 4, "dtype": torch.float32}
SPEC = ModelSpec("model", {"kv": FullAttention(**SHAPE)})
SIZES = {"device_size": "1024tok", "host_size": 0}
BLOCKS = {"page_size": 16, "device_blocks": 4, "host_blocks": 4, "max_running": 1}
TOKENS = list(range(40))
PAGE = np.zeros(64, np.uint8)
KEYS = {"scope": Scope("model", b"layout"), "hashes": [b"h" * 32]}
SPANS = {"spans": [[[PAGE.ctypes.data, PAGE.nbytes]]]}
REQUEST = Request(prompt=[3, 4], max_tokens=1)
WRONG = (None, 1.5, object(), [object()], {"a": object()})

# Given the things below, each gives a callable and the arguments of a right call.
CALLS = {
    "FullAttention": lambda _: (FullAttention, SHAPE),
    "SlidingWindow": lambda _: (hicache.SlidingWindow, SHAPE | {"window": 4}),
    "RecurrentState": lambda _: (hicache.RecurrentState, {"layers": 1, "tensors": {"s": ((4,), torch.int8)}}),
    "ModelSpec": lambda _: (ModelSpec, {"identity": "model", "components": SPEC.components}),
    "ModelSpec.descriptor": lambda _: (SPEC.descriptor, {"name": "kv", "page_size": 16}),
    "Layout": lambda _: (Layout, {"spec": SPEC, "page_size": 16}),
    "HiCache": lambda _: (HiCache, {"spec": SPEC, **SIZES}),
    "Index": lambda _: (hicache.Index, {"spec": SPEC, "link": Mailbox(), "device_blocks": 8}),
    **{
        f"HiCache.{name}": lambda t, name=name: (getattr(t.cache(), name), {"tokens": TOKENS})
        for name in ("lease", "peek", "save", "prefetch", "find")
    },
    "HiCache.pin": lambda t: (t.cache().pin, {"tokens": TOKENS, "ttl_s": 1}),
    "HiCache.forget": lambda t: (t.cache().forget, {"salt": "a"}),
    "HiCache.unpin": lambda t: (t.cache().unpin, {"name": "a"}),
    "HiCache.close_session": lambda t: (t.cache().close_session, {"session": "a"}),
    "HiCache.poll": lambda t: (t.cache().poll, {}),
    "HiCache.flush": lambda t: (t.cache().flush, {}),
    "HiCache.evict": lambda t: (t.cache().evict, {"tiers": ["device"]}),
    "HiCache.close": lambda t: (t.cache().close, {}),
    "HiCache.set_identity": lambda t: (t.cache().set_identity, {"identity": "other"}),
    "HiCache.buffers": lambda t: (t.cache().buffers, {"component": "kv"}),
    "HiCache.prepare": lambda t: ((c := t.cache()).prepare, {"leases": [ready(c)], "counts": [4]}),
    "Lease.blocks": lambda t: (ready(t.cache()).blocks, {"component": "kv"}),
    "Lease.keep_from": lambda t: (ready(t.cache()).keep_from, {"position": 0}),
    "Lease.close": lambda t: (ready(t.cache()).close, {}),
    "Step.commit": lambda t: (step(t.cache()).commit, {"tokens": [TOKENS]}),
    "Step.tables": lambda t: (step(t.cache()).tables, {"component": "kv"}),
    "HostIndex": lambda _: (HostIndex, host_arguments()),
    "HostIndex.append": lambda t: ((h := t.host()).append, {"lease": ready(h), "tokens": TOKENS, "end": 32}),
    "HostIndex.hashes": lambda t: ((h := t.host()).hashes, {"lease": ready(h)}),
    "Mailbox": lambda _: (Mailbox, {}),
    "Mailbox.report": lambda _: (Mailbox().report, {"completions": []}),
    "Mailbox.submit": lambda _: (Mailbox().submit, {"orders": []}),
    "Worker": lambda _: (Worker, {"spec": SPEC, **BLOCKS}),
    "Worker.buffers": lambda t: (t.worker().buffers, {"component": "kv"}),
    "Worker.submit": lambda t: (t.worker().submit, {"orders": []}),
    "Worker.completions": lambda t: (t.worker().completions, {}),
    "Worker.close": lambda t: (t.worker().close, {}),
    "PolicyKeeper": lambda t: (hicache.PolicyKeeper, {"index": t.cache(), "store": None}),
    "Scope": lambda _: (Scope, {"identity": "model", "descriptor": b"layout"}),
    "PageStore": lambda t: (PageStore, {"store": t.url}),
    "PageStore.contains": lambda t: (t.pages().contains, KEYS),
    "PageStore.touch": lambda t: (t.pages().touch, KEYS),
    "PageStore.read": lambda t: (t.pages().read, KEYS | SPANS),
    "PageStore.write": lambda t: (t.pages().write, KEYS | SPANS),
    "PageStore.clear": lambda t: (t.pages().clear, {"identity": "model"}),
    "PageStore.register": lambda t: (t.pages().register, {"address": PAGE.ctypes.data, "size_bytes": 64}),
    "open_store": lambda t: (open_store, {"url": t.url}),
    "redact": lambda t: (redact, {"url": t.url}),
    "upload": lambda _: (hicache.upload, {"numbers": [1], "device": torch.device("cpu")}),
    "format_bytes": lambda _: (sizes.format_bytes, {"size_bytes": 1}),
    "plan_sizes": lambda _: (
        sizes.plan_sizes,
        {"layout": Layout(SPEC, 16), "device": torch.device("cpu"), **SIZES},
    ),
    "stamps": lambda t: (identity.stamps, {"model": t.folder}),
    "digest": lambda _: (identity.digest, {"files": {}}),
    "Model.with_draft": lambda t: (t.model.with_draft, {"draft": t.model}),
    "Engine": lambda t: (Engine, {"model": t.model, "cache": t.models_cache()}),
    "Engine.add": lambda t: (t.engine().add, {"request": REQUEST}),
    "Engine.generate": lambda t: (t.engine().generate, {"requests": [REQUEST]}),
    "Engine.abort": lambda t: (t.engine().abort, {"id": 0}),
    "Grammars": lambda t: (Grammars, {"model": t.model}),
    "gen": lambda _: (lang.gen, {"name": "a"}),
    "select": lambda _: (lang.select, {"name": "a", "choices": ["b"]}),
    "function": lambda _: (lang.function, {"body": print}),
}
# These are read, and checked, only later or with another argument.
UNREAD = {"rank_timeout_s", "index of Engine.abort", "schema of gen"}


def ready(index):
    lease = index.lease(TOKENS)
    lease.wait()
    return lease


def step(cache):
    return cache.prepare([ready(cache)], [len(TOKENS)])


def host_arguments():
    shape = {"components": {"kv": "full"}, "host_blocks": 8, "block_bytes": 64}
    return {"identity": "model", "link": Mailbox(), **shape}


@pytest.fixture(scope="module")
def model():
    return Model(tiny_model(num_hidden_layers=1), "weights")


@pytest.fixture
def things(model, tmp_path):
    url = f"disk://{tmp_path}/store?size=16MiB"
    with ExitStack() as stack:
        keep = stack.enter_context
        yield SimpleNamespace(
            keep=keep,
            model=model,
            folder=tmp_path,
            url=url,
            cache=lambda: keep(HiCache(SPEC, **SIZES)),
            host=lambda: keep(HostIndex(**host_arguments())),
            worker=lambda: keep(closing(Worker(SPEC, **BLOCKS))),
            pages=lambda: keep(PageStore(url)),
            models_cache=lambda: keep(model.open_cache(**SIZES)),
            engine=lambda: keep(Engine(model, keep(model.open_cache(**SIZES)))),
        )


@pytest.mark.parametrize("name", CALLS)
def test_a_wrong_type_gets_an_input_error_and_the_right_call_still_works(things, name):
    function, arguments = CALLS[name](things)

    def call(function, arguments):
        if hasattr(result := function(**arguments), "close"):
            things.keep(closing(result))

    for key, parameter in inspect.signature(function).parameters.items():
        is_other = key.startswith("_") or parameter.kind == parameter.VAR_KEYWORD
        if is_other or parameter.annotation is bool or UNREAD & {key, f"{key} of {name}"}:
            continue
        with pytest.raises(InputError):
            call(function, arguments | {key: object()})
        for value in WRONG:
            # Some of these are right for some arguments, and such a call may use its object up.
            with suppress(InputError):
                call(function, arguments | {key: value})
                function, arguments = CALLS[name](things)
    call(function, arguments)


def test_the_usual_slips_are_shown_the_right_call(things):
    cache = things.cache()
    lease = ready(cache)
    for leases, counts in ((lease, 40), ([lease], 40), (lease, [40]), ([lease], [[40]])):
        with pytest.raises(InputError, match=r"prepare\(\[lease\], \[100\]\)"):
            cache.prepare(leases, counts)
    open_step = cache.prepare([lease], [40])
    for flat in (TOKENS, TOKENS[:1], np.array(TOKENS), torch.tensor(TOKENS), "text"):
        with pytest.raises(InputError, match=r"tokens is a flat .* commit\(\[tokens\]\)"):
            open_step.commit(flat)
    open_step.commit([TOKENS])
    assert cache.peek(TOKENS) == 32
    with pytest.raises(InputError, match=r"name is of type NoneType; call load_model\("):
        load_model(None)
    with pytest.raises(InputError, match=r"module is of type str; call load_model\("):
        Model("a name", "weights")
    cache.audit()
