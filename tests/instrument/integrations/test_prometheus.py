import http.client

import pytest
from prometheus_client import REGISTRY, CollectorRegistry
from prometheus_client.parser import text_string_to_metric_families
from workloads import nap

import instrument
from datapipes import IterableWrapper

NAME = 'a "quoted"\\ name'


def scraped(server):
    connection = http.client.HTTPConnection(server.host, server.port)
    connection.request("GET", "/metrics")
    families = text_string_to_metric_families(connection.getresponse().read().decode())
    connection.close()
    return {(s.name, *s.labels.values()): s.value for each in families for s in each.samples}


def test_a_scrape_has_counters_and_leaves_the_logger_s_metrics_alone():
    pipe = IterableWrapper(range(20)).map(nap).named(NAME)
    with instrument.profile() as prof, instrument.serve_metrics(prof, 0) as server:
        assert server.host == "127.0.0.1" and scraped(server)["pipespan_steps_total",] == 0
        waited = looped = 0
        for passes in (1, 2):
            list(pipe)
            found = scraped(server)
            assert found["pipespan_steps_total",] == 20 * passes
            assert found["pipespan_stage_wait_seconds_total", NAME] > 0.03 * passes
            before = waited, looped
            waited = sum(s for key, s in found.items() if key[0] == "pipespan_wait_seconds_total")
            looped = found["pipespan_loop_seconds_total",]
            share = (waited - before[0]) / (looped - before[1])
            assert found["pipespan_wait_fraction",] == pytest.approx(share)
        assert prof.metrics()["pipespan/steps"] == 40
    assert REGISTRY.get_sample_value("pipespan_steps_total") is None
    with pytest.raises(ConnectionRefusedError):
        scraped(server)


def test_labels_are_bounded():
    registry = CollectorRegistry()
    with instrument.profile() as prof:
        registry.register(instrument.PrometheusCollector(prof))
        for number in range(40):
            list(IterableWrapper(range(10)).map(lambda n: nap(n, 0.0001)).named(f"run {number}"))
            samples = [sample for family in registry.collect() for sample in family.samples]
    stages = [each.labels["stage"] for each in samples if "stage" in each.labels]
    assert len(stages) == 21 and "other" in stages
