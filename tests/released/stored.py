"""The releases' folders, and what a profile or a cache in one holds, as plain data."""

import dataclasses
import json
from pathlib import Path

import export

HERE = Path(__file__).parent
RELEASES = sorted(path.parent for path in HERE.glob("*/trace.json"))
# Stored files of every release must open. Programs follow the docs of the latest.
LATEST = HERE / "f48e9ee"

AVERAGED = (
    *("count", "exhausted", "cpu_time_total", "self_cpu_time_total"),
    *("cpu_memory_usage", "self_cpu_memory_usage"),
)
OF_AN_EVENT = ("id", "key", "sample_key", "cpu_time_total", "self_cpu_time_total", "tags")


def expected(release, name):
    return json.loads((release / f"{name}.json").read_text(encoding="utf-8"))


def contents(prof):
    events, stages = prof.events(), prof.stages()
    return {
        "spans": export.to_arrow(prof).sort_by("span_id").to_pydict(),
        "events": {
            **{name: [getattr(event, name) for event in events] for name in OF_AN_EVENT},
            "cpu_parent": [event.cpu_parent and event.cpu_parent.id for event in events],
        },
        "totals": {
            f"{row.scope} {row.key}": {name: getattr(row, name) for name in AVERAGED}
            for row in prof.key_averages()
        },
        "stages": {row.name: dataclasses.asdict(row) for row in stages},
        "counts": {"stages": [row.name for row in stages], "dropped": prof.dropped},
    }


def files_from(caches):
    return {
        layout: [[path, Path(path).read_text()] for path in pipe] for layout, pipe in caches.items()
    }
