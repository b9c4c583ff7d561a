"""Fills the template from a profile's diagnosis, totals and timeline."""

from __future__ import annotations

import base64
import hashlib
import os
import re
from importlib import resources
from pathlib import Path
from typing import Any

from export.arrow import capture_of
from export.html import charts, over_time, tables
from export.html.flow import inputs_by_flow
from export.html.graph import lay_out
from export.html.text import shortened
from export.html.timeline import QUEUE_BINS, Timeline
from instrument import Profile
from instrument.analysis.stages import StageRow
from instrument.base.drafts import atomic
from instrument.base.text import duration
from instrument.diagnosis import report
from instrument.diagnosis.figures import Figures
from instrument.diagnosis.outliers import Straggler, is_looked_up
from instrument.diagnosis.results import Diagnosis
from instrument.profiles import StrPath
from instrument.reading.capture import Capture
from instrument.reading.catalog import SiteSummary

MOST_OTHER_SPANS = 30
MOST_QUEUES = 24
MOST_FINDINGS = 40


def to_html(prof: Profile, path: StrPath) -> Path:
    """Write the report as one page that needs no network, and return its path.

    >>> import instrument, tempfile
    >>> with instrument.profile() as prof:
    ...     items = list(instrument.iterate(range(3), "numbers"))
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     "numbers" in to_html(prof, f"{folder}/report.html").read_text("utf-8")
    True

    It stays under 5 MB: a long run's timeline has some spans, and the density of all.
    It keeps up to 100,000 spans around the stragglers, the start and the end, and the 25,000
    longest. It shows at most 256 threads, 256 ranks, 120 stages, 24 queues and 8 loops.
    """
    import jinja2

    capture = capture_of(prof)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(text=shortened, duration=duration, count="{:,}".format)
    environment.filters.update(percent="{:.0%}".format, basename=os.path.basename)
    environment.tests["slow_line"] = re.compile(r" +\d+%  ").match
    script = "\n".join(map(_resource, ("spans.js", "drawing.js", "timeline.js")))
    assets = {
        "style": _resource("page.css"),
        "script": script,
        # The page's policy lets this script run and no other.
        "script_hash": base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    }
    with atomic(path) as file:
        template = environment.from_string(_resource("page.html"))
        file.write(template.render(**assets, **_content(capture)).encode())
    return Path(path)


def _resource(name: str) -> str:
    return resources.files(__package__).joinpath(name).read_text("utf-8")


def _content(capture: Capture) -> dict[str, Any]:
    diagnosis = Diagnosis(capture)
    loops = diagnosis.loops[: report.MOST_LOOPS] or [diagnosis]
    groups = tables.groups_of(capture.catalog, diagnosis)
    rows = [each for group in groups for each in group.rows]
    stages = [each for each in rows if each.site.is_stage]
    others = tables.other_spans(capture.catalog, {each.site for each in rows})
    queues = [each.site for each in stages if each.site.totals.sums.deliveries]
    is_fed = (
        all(loop.starved is False for loop in loops if loop.enough_data) and diagnosis.enough_data
    )
    stragglers = diagnosis.stragglers
    named = {site.name: site for site in capture.catalog.stages}
    starts = [_start_of(each, named[each.stage]) for each in stragglers]
    blamed = [name for each in rows if each.is_bottleneck for name in tables.span_names(each.site)]
    timeline = Timeline(
        capture,
        moments=[start for start in starts if start is not None],
        favoured=[loop.name for loop in loops if loop.name is not None] + blamed,
        queues=[site.name for site in queues[:MOST_QUEUES]],
    )
    occupancy = timeline.occupancy()
    return {
        "diagnosis": diagnosis,
        "loops": [
            (
                *(loop, report.headline(loop, diagnosis.dropped), report.advice(loop)),
                *(over_time.chart_of(loop), over_time.ranks_of(loop)),
            )
            for loop in loops
        ],
        "is_fed": is_fed,
        "wrong_data": report.wrong_data(diagnosis),
        "findings": _findings(diagnosis),
        "overhead": report.overhead(diagnosis),
        "lines": tables.slow_lines(loops),
        "processes": capture.processes,
        "graph": _graph(capture, stages),
        "stages": stages,
        "groups": groups,
        "longest": tables.longest_spans(capture.catalog, timeline.longest),
        "sites": capture.catalog.sites,
        "others": others[:MOST_OTHER_SPANS],
        "hidden_others": len(others[MOST_OTHER_SPANS:]),
        "hidden_queues": len(queues[MOST_QUEUES:]),
        "hidden_stages": len(capture.catalog.stages) - len(stages),
        "axis": charts.LogAxis(b for entry in rows + others for b in entry.calls.buckets()),
        "queues": [_queue(site, occupancy[site.name]) for site in queues[:MOST_QUEUES]],
        "stragglers": [
            (each, start, tables.span_names(named[each.stage]))
            for each, start in zip(stragglers, starts, strict=True)
        ],
        "timeline": timeline,
        "blamed": [shortened(name) for name in blamed],
        "indexed": [
            shortened(e.site.name) for e in stages if is_looked_up(e.site, capture.catalog)
        ],
    }


def _findings(diagnosis: Diagnosis) -> list[tuple[str, str, str]]:
    """Each with its kind and its loops. Wrong data is in the verdict's card."""
    found = [
        (each.kind.replace("_", " "), each.text, report.loops_named(diagnosis, each))
        for each in diagnosis.findings
        if each.affects != "data"
    ]
    slow = [("slow process", line, "") for line in report.slow_processes(diagnosis)]
    return found[:MOST_FINDINGS] + slow


def _graph(capture: Capture, stages: list[Figures]) -> dict[str, Any]:
    shown = {entry.site.name: entry for entry in stages}
    inputs = inputs_by_flow(capture.catalog)
    layout = lay_out(dict.fromkeys(shown, ()) | inputs, shown)
    return {
        "columns": layout.columns,
        "rows": layout.rows,
        "nodes": [
            (shown[name], *cell, bool(inputs.get(name)))
            for name, cell in sorted(layout.cells.items(), key=lambda each: each[1])
        ],
        "edges": [(charts.edge(layout, a, b), direct) for a, b, direct in layout.edges],
    }


def _queue(site: SiteSummary, series: list[tuple[int, float, int]]) -> dict[str, Any]:
    top = max([1, site.definition.buffer, *(peak for _, _, peak in series)])
    means, peaks = ([(point[0], point[which]) for point in series] for which in (1, 2))
    return {
        "row": StageRow.of(site),
        "top": top,
        "mean": series and charts.steps(means, QUEUE_BINS, top),
        "peak": series and charts.steps(peaks, QUEUE_BINS, top),
    }


def _start_of(straggler: Straggler, stage: SiteSummary) -> int | None:
    starts = (
        slow.start_ns
        for _, totals in stage.by_process + (stage.work.by_process if stage.work else [])
        for slow in totals.slowest
        if (slow.duration_ns, slow.item) == (straggler.duration_ns, straggler.item)
    )
    return next(starts, None)
