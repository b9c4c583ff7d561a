"""A profile's metrics for Prometheus."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from typing import Any

import prometheus_client
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily

from instrument.base.text import printable
from instrument.diagnosis.metrics import Meter
from instrument.profiles import Profile

MOST_STAGES = 20  # a program may make new stages without end; the later ones count as "other"


class PrometheusCollector:
    """For a registry of your own. Scrapes do not disturb `prof.metrics()`."""

    def __init__(self, prof: Profile) -> None:
        self._profile, self._meter, self._lock = prof, Meter(), threading.Lock()
        self._steps, self._seconds, self._wait_fraction = 0, 0.0, 0.0
        self._by_kind: Counter[str] = Counter()
        self._by_stage: Counter[str] = Counter()

    def collect(self) -> Iterator[Any]:
        with self._lock:
            found = self._families()
        return iter(found)

    def _families(self) -> list[Any]:
        reading = self._profile._read(self._meter)
        self._steps, self._seconds = self._steps + reading.steps, self._seconds + reading.seconds
        if reading.seconds:  # else the loop is within one long step
            self._wait_fraction = reading.flat()["pipespan/wait_fraction"]
        self._by_kind.update(reading.by_kind)
        for name, seconds in reading.by_stage.items():
            name = printable(name)[:100]
            has_room = name in self._by_stage or len(self._by_stage) < MOST_STAGES
            self._by_stage[name if has_room else "other"] += seconds  # type: ignore[assignment]
        return [
            CounterMetricFamily("pipespan_steps", "Items that the loop took", self._steps),
            CounterMetricFamily("pipespan_loop_seconds", "The loop's time", self._seconds),
            _labelled("pipespan_wait_seconds", "Its wait for data", "cause", self._by_kind),
            _labelled(
                "pipespan_stage_wait_seconds", "That wait, by stage", "stage", self._by_stage
            ),
            GaugeMetricFamily(
                "pipespan_wait_fraction", "Since the last scrape", self._wait_fraction
            ),
            GaugeMetricFamily("pipespan_workers_memory_bytes", "Resident", reading.workers_memory),
        ]


def _labelled(name: str, text: str, label: str, values: Counter[str]) -> Any:
    family = CounterMetricFamily(name, text, labels=[label])
    for value, seconds in values.items():
        family.add_metric([value], seconds)
    return family


class MetricsServer:
    """It serves on a daemon thread until `close()`, or the end of its `with` block."""

    def __init__(self, server: Any) -> None:
        self._server = server
        self.host, self.port = server.server_address[:2]

    def close(self) -> None:
        self._server.shutdown()
        self._server.server_close()

    def __enter__(self) -> MetricsServer:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def serve_metrics(prof: Profile, port: int = 9464, host: str = "127.0.0.1") -> MetricsServer:
    """Serve `prof`'s metrics, and no others. Port 0 picks a free one."""
    if not isinstance(prof, Profile):
        raise TypeError(f"prof must be a Profile, not {type(prof).__name__}")
    registry = prometheus_client.CollectorRegistry()
    registry.register(PrometheusCollector(prof))
    server, _ = prometheus_client.start_http_server(port, host, registry)
    return MetricsServer(server)
