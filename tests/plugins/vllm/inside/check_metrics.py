"""The estimate and the lost tokens, from vLLM's scheduler to its Prometheus registry."""

from functools import partial

import pytest
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram

from hicache.plugins.vllm import HiCacheConnector, metrics
from tests.plugins.vllm.inside.rig import PAGE, Engine, tokens


@pytest.fixture
def engine(monkeypatch):
    monkeypatch.setattr(metrics, "_READ_EVERY_S", 0.0)
    engine = Engine(host_blocks=30, eviction_policy="lru")
    yield engine
    engine.audit()


def registry_of(engine):
    """It gets all that the connector reports from now on."""
    registry, connector = CollectorRegistry(), engine.scheduler.connector
    kinds = {kind: partial(kind, registry=registry) for kind in (Gauge, Counter, Histogram)}
    served = HiCacheConnector.build_prom_metrics(engine.scheduler.vllm_config, kinds, ["engine"], {0: ["0"]})
    take = connector.get_kv_connector_stats

    def take_and_serve():
        if stats := take():
            served.observe(stats.data)
        return stats

    connector.get_kv_connector_stats = take_and_serve
    return lambda name, **labels: registry.get_sample_value(f"vllm:hicache_{name}", {"engine": "0", **labels})


def test_a_host_tier_that_is_too_small_shows_in_the_metrics(engine):
    value = registry_of(engine)
    for seed in [*range(4), *range(4)]:
        assert engine.ask(tokens(10 * PAGE + 1, seed)).hit == {}
        engine.forget()
    asked, repeated = 8 * (10 * PAGE + 1), 4 * 10 * PAGE
    assert value("ended_prompt_tokens_total") == asked
    assert value("lost_tokens_total", cause="evicted") == value("lost_tokens_total", cause="new") == repeated
    assert value("estimated_hit_tokens_total", size="double") == repeated
    assert value("estimated_hit_rate", size="double") == repeated / asked
    assert value("estimated_hit_rate", size="half") == 0


def test_a_request_counts_once_however_many_leases_it_takes(engine):
    value = registry_of(engine)
    for _ in range(3):
        engine.add(tokens(10 * PAGE + 1))
    engine.finish()
    assert engine.index.stats()["requests"] > 3
    assert value("ended_prompt_tokens_total") == 3 * (10 * PAGE + 1)


def test_a_parting_is_shown_until_it_is_no_longer_recent(engine):
    value, text = registry_of(engine), tokens(8 * PAGE)
    for seed in range(1, 22):
        engine.ask([*text[:20], *tokens(4, seed), *text[20:]])
    assert value("parting_share", tokens="16-32") == 20 / 21
    for _ in range(2048):
        engine.index.lease([1]).close()
    engine.ask(text[:PAGE])
    assert value("parting_share", tokens="16-32") == 0
