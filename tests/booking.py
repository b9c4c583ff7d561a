"""What a real run's times must show on a machine of any speed.

No sleep ends early, so the stage that slept has at least that time. No time is counted twice, so
no other stage has it too. Which stage comes out worst depends on the machine: that is tested on
the profiles of made_up.py.
"""

import sys
import threading
from collections import defaultdict

from workloads import eventually, rows


def least_ns(seconds):
    """Of a sleep. Our clock is calibrated, and so differs a little from the one that ends it."""
    return 0.98e9 * seconds


def site_of(prof, name):
    """A pool's stage, rather than its work, which may have the same name."""
    found = [each for each in prof.capture().catalog.sites.values() if each.name == name]
    (site,) = [each for each in found if each.is_stage] or found
    return site


def sums_of(prof, name, part=None):
    site = site_of(prof, name)
    return (site.part(part) if part else site).totals.sums


def places_of(loop, name, kind="stage"):
    """The lanes of a loop's model in which `name` works, each with its cost there."""
    sites = loop.judged.scope.catalog.sites
    return [
        (lane, cost)
        for lane in loop.judged.measured.flow.lanes()
        for cost in lane.costs
        if cost.site and (sites[cost.site].name, cost.kind) == (name, kind)
    ]


def assert_sleeps(loop, name, seconds, kind="stage"):
    """The diagnosis has this sleep for each item of `name`, and not as computing."""
    ((_, cost),) = places_of(loop, name, kind)
    assert cost.measured >= cost.items * least_ns(seconds) > 0, cost
    assert cost.blocked + cost.gil + cost.no_core > cost.items * least_ns(seconds) / 2, cost


def assert_counted_once(prof):
    """On each thread, the self times add up to the time in which some span was open."""
    threads = defaultdict(list)
    for row in rows(prof):
        if row["outcome"] != "open":
            threads[row["pid"], row["tid"]].append(row)
    assert threads
    for spans in threads.values():
        covered = until = 0
        for span in sorted(spans, key=lambda each: each["start_ns"]):
            start, end = max(until, span["start_ns"]), span["start_ns"] + span["duration_ns"]
            covered, until = covered + max(0, end - start), max(until, end)
        assert sum(span["self_ns"] for span in spans) == covered


def slow_call_of(prof, name, key, seconds):
    """The call for this key, which is kept among the stage's slowest as a possible straggler."""
    site = site_of(prof, name)
    slowest = (site.work if site.definition.queue == "pool" else site).totals.slowest
    # Half, as some of a call whose lines were timed is set apart.
    found = [s for s in slowest if s.key == key and s.duration_ns > least_ns(seconds) / 2]
    assert found, slowest
    return found[0]


def until_main_waits():
    """For a producer's thread: what it does next, the main thread waits for."""

    def waits():
        code = sys._current_frames()[threading.main_thread().ident].f_code
        return code.co_name == "wait" and code.co_filename == threading.__file__

    eventually(waits)
