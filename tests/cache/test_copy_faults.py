"""A copy between memories can fail. That is a miss, and nothing that depended on it is cached."""

from functools import partial

import pytest

from hicache import Index, InputError, LoadError, Mailbox
from hicache.orders import Backup, Completion, Load
from tests.rig.model import assert_idle, full, prompt, recurrent, spec_of, tiers, window

TEXT = prompt(161)
SPECS = {"full": spec_of(), "hybrid": spec_of(kv=full(), local=window(20), state=recurrent())}
each_spec = pytest.mark.parametrize("spec", SPECS.values(), ids=SPECS)


@pytest.fixture
def on_host(make):
    """Makes a cache whose host tier has TEXT, and whose next copy fails."""

    def on_host(spec=None, **options):
        model = make(spec, **options)
        model._waits = model.loads_may_fail = options.get("layerwise", False)
        model.serve(TEXT)
        model.cache.evict(["device"])
        model.sim.fail_copies = 1
        return model

    return on_host


@each_spec
def test_a_failed_load_is_a_miss(on_host, spec):
    model = on_host(spec)
    hit = model.serve(TEXT)
    assert (hit.tokens, hit.miss_reason) == (0, "corrupt")
    assert model.serve(TEXT).tokens == 160


def test_a_snapshot_whose_load_failed_gives_way_to_an_earlier_one(on_host):
    model = on_host(SPECS["hybrid"])
    model.sim.fail_copies = 0
    with model.cache.lease(TEXT, max_hit=144) as earlier:
        earlier.wait()
        model.sim.fail_copies = 1
        hit = model.serve(TEXT)
    assert (hit.tokens, hit.miss_reason) == (144, "corrupt")


@each_spec
def test_the_store_stands_in_for_a_failed_load(on_host, store, spec):
    assert on_host(spec, store=store).serve(TEXT).tokens == 160


@pytest.mark.parametrize("write_policy", ["write_through", "write_back"])
def test_a_failed_backup_reaches_neither_the_host_nor_the_store(make, store, write_policy):
    model = make(store=store, write_policy=write_policy)
    model.sim.copy_fault_rate = 1
    model.serve(TEXT)
    model.cache.evict(["device"])
    model.sim.copy_fault_rate = 0
    assert not store.objects
    assert model.serve(TEXT).tokens == 0


def test_a_failed_backup_is_made_up_for_when_the_lease_ends(make):
    model = make()
    model.sim.fail_copies = 1
    request = model.open(TEXT)
    model.finish(request)
    model.cache.flush()
    request.lease.close()
    model.cache.evict(["device"])
    assert model.serve(TEXT).by_tier == tiers(host=160)


@each_spec
def test_a_layerwise_step_on_a_failed_load_is_disowned_but_not_its_batch(on_host, spec):
    model = on_host(spec, layerwise=True)
    victim, other = model.open(TEXT + prompt(31, seed=1)), model.open(prompt(32, seed=2))
    assert victim.lease.hit.by_tier == tiers(host=160)
    with pytest.raises(LoadError, match="resume") as caught:
        model.step([victim, other], [32, 32])
    assert caught.value.leases == [victim.lease]
    assert (victim.lease.ready, other.lease.length) == (False, 32)
    assert model.cache.peek(victim.tokens) == 0
    assert model.cache.stats()["hit_tokens"] == tiers()

    victim.lease.resume()
    model.finish(victim)
    assert (victim.lease.hit.tokens, victim.lease.hit.miss_reason) == (0, "corrupt")
    assert model.cache.stats()["requests"] == 3
    victim.lease.close()
    other.lease.close()


def test_a_lease_whose_load_failed_says_so_wherever_it_is_used_and_so_does_its_fork(on_host):
    model = on_host(layerwise=True)
    lease = model.cache.lease(TEXT)
    child = lease.fork()
    model.cache.flush()
    for each in (lease, child):
        prepare = partial(model.cache.prepare, [each], [1])
        for call in (each.wait, each.fork, partial(each.blocks, "kv"), prepare):
            with pytest.raises(LoadError) as caught:
                call()
            assert caught.value.leases == [each]
    assert model.cache.stats()["device"]["held_bytes"] == 0
    lease.close()
    child.close()


def test_check_loads_tells_of_the_failure_before_the_commit(on_host):
    model = on_host(layerwise=True)
    with model.cache.lease(TEXT) as lease:
        step = model.cache.prepare([lease], [1])
        for call in (step.check_loads, lambda: step.commit([[]])):
            with pytest.raises(LoadError):
                call()


def test_a_lease_that_computed_a_page_does_not_trade_it_for_one_that_is_still_loading(on_host):
    model = on_host()
    computing, loading = model.open(TEXT, max_hit=0), model.open(TEXT)
    model.sim.paused = {"load"}
    model.step([computing], [160])
    model.sim.paused = set()
    model.cache.flush()
    model.finish(computing, reply=prompt(16))
    assert model.cache.peek(computing.tokens) == 176
    computing.lease.close()
    loading.lease.close()


def answer(mailbox, index, fault=None):
    mailbox.report(Completion(order.id, len(order.host), fault) for order in mailbox.take())
    index.poll()


@pytest.mark.parametrize("fault", [None, "down"])
def test_over_a_mailbox_nothing_is_published_until_the_loads_under_it_are_known_good(fault):
    mailbox = Mailbox()
    index = Index(spec_of(), mailbox, device_blocks=40, host_blocks=40, layerwise=True)
    with index.lease(TEXT) as lease:
        index.prepare([lease], [161]).commit([TEXT])
    answer(mailbox, index)
    index.evict(["device"], timeout_s=0)

    longer = TEXT + prompt(64, seed=1)
    with index.lease(longer) as lease:
        index.prepare([lease], [65]).commit([longer[160:]])
        assert index.peek(longer) == 160
        (load,) = mailbox.take()
        assert isinstance(load, Load)
        mailbox.report([Completion(load.id, 10, fault)])
        index.poll()
        assert lease.ready == (fault is None)
    answer(mailbox, index)
    assert index.peek(longer) == (0 if fault else 224)
    assert_idle(index)


class Unchecked(Mailbox):
    """A user's own link, which passes on whatever it is given."""

    def report(self, completions):
        self.given = list(completions)

    def completions(self, timeout_s=0.0):
        return vars(self).pop("given", [])


@pytest.mark.parametrize("link", [Mailbox, Unchecked])
@pytest.mark.parametrize(
    ("bad", "ends_its_order"),
    [
        (lambda order: Completion(99), False),
        (lambda order: None, False),
        (lambda order: Completion([order]), False),
        (lambda order: Completion(order, "all"), True),
        (lambda order: Completion(order, 10, "lost"), True),
    ],
)
def test_a_malformed_completion_does_not_cost_the_rest_of_its_batch(link, bad, ends_its_order):
    mailbox, other = link(), prompt(161, seed=1)
    index = Index(spec_of(), mailbox, device_blocks=40, host_blocks=40)
    for text in (TEXT, other):
        with index.lease(text) as lease:
            index.prepare([lease], [161]).commit([text])
    first, second = mailbox.take()
    assert isinstance(first, Backup)

    def report():
        mailbox.report([bad(first.id), Completion(second.id, 10)])
        index.poll()

    with pytest.raises(InputError, match="completion"):
        report()
    index.evict(["device"], timeout_s=0)
    assert index.stats()["orders_in_flight"] == (not ends_its_order)
    assert index.peek(other) == 160
    assert index.peek(TEXT) == (0 if ends_its_order else 160)
    index.audit()
