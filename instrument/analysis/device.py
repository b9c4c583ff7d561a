"""Self device time: an operator's, less that of the operators inside it."""

from __future__ import annotations

from collections import Counter, defaultdict
from typing import Any

from instrument.reading.capture import Capture


def self_device_ns(capture: Capture) -> Counter[int]:
    """By span id. Totals do not hold it, so it covers the spans still in the journal."""
    own: Counter[int] = Counter()
    if not any(site.totals.sums.device_ns for site in capture.catalog.sites.values()):
        return own
    for operators in _by_thread(capture).values():
        # By time, as a span of ours between two operators breaks the chain of parents.
        around: list[tuple[int, int]] = []
        for each in sorted(operators, key=lambda each: (each["start_ns"], -each["duration_ns"])):
            end = each["start_ns"] + each["duration_ns"]
            while around and around[-1][1] < end:
                around.pop()
            if around:
                own[around[-1][0]] -= each["device_ns"]
            own[each["span_id"]] = each["device_ns"]
            around.append((each["span_id"], end))
    return +own  # kernels on other streams may outlast the operator around them


def _by_thread(capture: Capture) -> dict[object, list[dict[str, Any]]]:
    columns = ["host", "pid", "tid", "span_id", "start_ns", "duration_ns", "device_ns"]
    threads: dict[object, list[dict[str, Any]]] = defaultdict(list)
    for batch in capture.batches():
        for each in batch.select(columns).filter(batch["device_ns"].is_valid()).to_pylist():
            threads[each["host"], each["pid"], each["tid"]].append(each)
    return threads
