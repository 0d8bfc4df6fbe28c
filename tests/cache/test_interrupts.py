"""An exception at any point of a call may cost cached pages, but never a wrong byte, a hang or a leak."""

import itertools
from contextlib import suppress

import pytest

from hicache import ClosedError, Index, Mailbox
from hicache.orders import Completion
from tests.rig.interrupts import interrupted
from tests.rig.model import assert_idle, full, prompt, recurrent, spec_of, tiers, window

HYBRID = spec_of(kv=full(layers=1), local=window(20, layers=1), state=recurrent(layers=1))


def commit(model, text, cut):
    request = model.open(text)
    with request.lease:
        request.lease.wait()
        step = model.cache.prepare([request.lease], [32])
        model.forward(step, [request], [0], [32])
        return cut(lambda: step.commit([text[:32]]))


def prepare(model, text, cut):
    request = model.open(text)
    with request.lease:
        request.lease.wait()
        if was_cut := cut(lambda: model.cache.prepare([request.lease], [32])):
            model.finish(request)
        return was_cut


def hit_from(*evicted):
    def scenario(model, text, cut):
        model.serve(text)
        model.cache.evict(evicted)

        def hit():
            with model.cache.lease(text) as lease:
                lease.wait()

        return cut(hit)

    return scenario


def fork_and_suspend(model, text, cut):
    request = model.open(text)
    with request.lease as lease:
        model.finish(request)

        def calls():
            with lease.fork():
                lease.suspend()
                lease.resume()

        was_cut = cut(calls)
        lease.resume()
        model.finish(request)
        return was_cut


def evict(model, text, cut):
    model.serve(text)
    return cut(lambda: model.cache.evict(["device"]))


SCENARIOS = {
    "commit": commit,
    "prepare": prepare,
    "a hit from the host": hit_from("device"),
    "a hit from the store": hit_from("device", "host"),
    "fork and suspend": fork_and_suspend,
    "evict": evict,
}


@pytest.mark.parametrize("scenario", SCENARIOS.values(), ids=SCENARIOS)
def test_the_cache_goes_on_working_wherever_a_call_is_cut_short(make, store, scenario):
    model, reader = make(HYBRID, store=store), make(HYBRID, store=store)
    # Every point at first, and then ever fewer: the later ones are in loops.
    for seed, point in enumerate(itertools.accumulate(1 + i // 100 for i in itertools.count())):
        text = prompt(49, seed)
        was_cut = scenario(model, text, lambda call: interrupted(call, point))  # noqa: B023
        assert_idle(model.cache)
        reader.serve(text)
        model.cache.evict(["device"])
        model.serve(text)
        assert model.serve(text).tokens >= 32
        if not was_cut:
            break
    assert point > 30


def test_new_weights_take_effect_when_the_call_is_made_again(make, store):
    model = make(store=store)
    for point in itertools.count(1):
        model.serve(prompt(49))
        model.identity = f"weights {point}"
        was_cut = interrupted(lambda: model.cache.set_identity(model.identity), point)
        model.cache.set_identity(model.identity)
        assert model.serve(prompt(49)).tokens == 0
        if not was_cut:
            break


def test_a_mailbox_gives_each_order_once_and_loses_no_completion():
    mailbox = Mailbox()
    index = Index(spec_of(), mailbox, device_blocks=8, host_blocks=8, write_policy="write_through_inclusive")
    for point in itertools.count(1):
        text = prompt(33, point)
        with index.lease(text) as lease:
            step = index.prepare([lease], [33])
            commit_was_cut = interrupted(lambda: step.commit([text]), point)  # noqa: B023
            orders = mailbox.take()
            with suppress(ClosedError):
                step.commit([text])
        (backup,) = orders + mailbox.take()
        mailbox.report([Completion(backup.id, 2)])
        poll_was_cut = interrupted(index.poll, point)
        index.poll()
        assert index.stats()["orders_in_flight"] == 0
        if not (commit_was_cut or poll_was_cut):
            break
    assert_idle(index)


def test_a_listener_that_raises_costs_only_its_own_events(make):
    heard = []

    def listener(events):
        heard.append(events)
        if len(heard) == 1:
            raise OSError("the socket is full")

    model = make(listener=listener, host_size=0)
    model.serve(prompt(49))
    with pytest.raises(OSError, match="socket"):
        model.cache.poll()
    assert model.serve(prompt(65)).by_tier == tiers(device=48)
    model.cache.poll()
    assert [len(event.hashes) for event in heard[1]] == [1]
