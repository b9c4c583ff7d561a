"""Functions and checks that several test files share. Spawned processes can import them."""

import os
import time

import export


def identity(item):
    return item


def nap(item, seconds=0.002):
    time.sleep(seconds)
    return item


def compute(item, seconds=0.002):
    """Holds the GIL for this much CPU time, however busy the machine is."""
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        for _ in range(200):
            pass
    return item


def with_pid(item):
    return item, os.getpid()


def by_name(prof):
    return {stage.name: stage for stage in prof.stages()}


def items(prof):
    return {stage.name: stage.items for stage in prof.stages()}


def counts(prof):
    return {row.key: row.count for row in prof.key_averages()}


def names(prof):
    return [event.name for event in prof.function_events]


def event(prof, name):
    (found,) = [each for each in prof.function_events if each.name == name]
    return found


def rows(prof, **wanted):
    every = export.to_arrow(prof).to_pylist()
    return [row for row in every if all(row[name] == value for name, value in wanted.items())]


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.01)


def is_running(pid):
    """False for a zombie too, which only waits to be reaped."""
    try:
        os.kill(pid, 0)
        with open(f"/proc/{pid}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except ProcessLookupError:
        return False
    except FileNotFoundError:
        return not os.path.exists("/proc/self")


def assert_spans_nest(prof):
    """Children lie inside their parents, and self times add up to the roots' time."""
    spans = {row["span_id"]: row for row in rows(prof)}
    for span in spans.values():
        if span["parent_id"] is not None:
            parent = spans[span["parent_id"]]
            assert parent["start_ns"] <= span["start_ns"]
            assert span["start_ns"] + span["duration_ns"] <= (
                parent["start_ns"] + parent["duration_ns"]
            )
    roots = sum(span["duration_ns"] for span in spans.values() if span["parent_id"] is None)
    assert sum(span["self_ns"] for span in spans.values()) == roots
