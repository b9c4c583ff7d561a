"""Fills the template from a profile's diagnosis, totals and timeline."""

from __future__ import annotations

import base64
import hashlib
import os
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from export.arrow import capture_of
from export.html import charts, over_time
from export.html.flow import inputs_by_flow
from export.html.graph import lay_out
from export.html.text import shortened
from export.html.timeline import QUEUE_BINS, Timeline
from instrument import Profile
from instrument.analysis.lines import Line, lines_of
from instrument.analysis.stages import StageRow
from instrument.base.drafts import atomic
from instrument.base.text import duration
from instrument.diagnosis import report
from instrument.diagnosis.outliers import Straggler
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.profiles import StrPath
from instrument.reading.capture import Capture
from instrument.reading.catalog import SiteSummary
from instrument.reading.totals import Totals

MOST_LOOPS = 8
MOST_STAGES = 120
MOST_OTHER_SPANS = 30
MOST_QUEUES = 24
MOST_STAGES_WITH_LINES, MOST_LINES = 4, 5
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
    """
    import jinja2

    capture = capture_of(prof)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(text=shortened, duration=duration, count="{:,}".format)
    environment.filters.update(percent="{:.0%}".format, basename=os.path.basename)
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


@dataclass
class Entry:
    """A stage or a user span, as the graph and the table show it."""

    site: SiteSummary
    blame: float | None = None
    step_ns: float | None = None
    cpu: float | None = None
    bottleneck: bool = False

    @property
    def calls(self) -> Totals:
        """A pool's own spans only wait, so it is described by its workers' calls."""
        pooled = self.site.work if self.site.definition.queue == "pool" else None
        return (pooled or self.site).totals

    @property
    def span_names(self) -> list[str]:
        return [site.name for site in (self.site, self.site.work) if site is not None]


def _content(capture: Capture) -> dict[str, Any]:
    diagnosis = Diagnosis(capture)
    loops = diagnosis.loops[:MOST_LOOPS] or [diagnosis]
    stages, others = _stages(capture, diagnosis), _other_spans(capture)
    queues = [each.site for each in stages if each.site.totals.sums.deliveries]
    is_fed = (
        all(loop.starved is False for loop in loops if loop.enough_data) and diagnosis.enough_data
    )
    stragglers = [] if is_fed else diagnosis.stragglers
    starts = [_start_of(each, capture) for each in stragglers]
    slow = [] if is_fed else [*diagnosis.slow_ranks[:3], *diagnosis.slow_workers[:3]]
    blamed = [name for entry in stages if entry.bottleneck for name in entry.span_names]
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
                *(loop, report.headline(loop, diagnosis.dropped), report.advice(loop, brief=True)),
                *(over_time.chart_of(loop), over_time.ranks_of(loop)),
            )
            for loop in loops
        ],
        "is_fed": is_fed,
        "findings": [(each.kind.replace("_", " "), each.text) for each in diagnosis.findings][
            :MOST_FINDINGS
        ]
        + [("slow process", report.slow_process(each)) for each in slow],
        "overhead": report.overhead(diagnosis),
        "lines": _slow_lines(loops),
        "processes": capture.processes,
        "graph": _graph(capture, stages),
        "stages": stages,
        "others": others[:MOST_OTHER_SPANS],
        "hidden_others": len(others[MOST_OTHER_SPANS:]),
        "hidden_queues": len(queues[MOST_QUEUES:]),
        "hidden_stages": len(capture.catalog.stages) - len(stages),
        "axis": charts.LogAxis(b for entry in stages + others for b in entry.calls.buckets()),
        "queues": [_queue(site, occupancy[site.name]) for site in queues[:MOST_QUEUES]],
        "stragglers": [
            (each, start, next((e.span_names for e in stages if e.site.name == each.stage), []))
            for each, start in zip(stragglers, starts, strict=True)
        ],
        "timeline": timeline,
        "blamed": [shortened(name) for name in blamed],
    }


def _stages(capture: Capture, diagnosis: Diagnosis) -> list[Entry]:
    """The loops' stages, outermost first, then the rest. Of too many, those that matter most."""
    entries: dict[SiteSummary, Entry] = {}
    for loop in diagnosis.loops:
        for site, cost in loop.costs.items():
            if site not in entries and site.is_stage:
                entries[site] = Entry(
                    site,
                    blame=loop.blame.get(site, 0.0) if loop.blame else None,
                    step_ns=cost.measured if loop.steps > loop.epochs else None,
                    cpu=cost.cpu / cost.measured if cost.measured else None,
                    bottleneck=site is loop.culprit,
                )
    for site in reversed(capture.catalog.stages):
        entries.setdefault(site, Entry(site))
    roots = {loop.root for loop in diagnosis.loops[:MOST_LOOPS]}

    def weight(site: SiteSummary) -> tuple[bool, bool, bool, int]:
        entry, queue = entries[site], site.definition.queue is not None
        needed = site in roots or site is diagnosis.culprit
        return needed, queue and site in diagnosis.costs, entry.bottleneck, entry.calls.steady_ns

    kept = set(sorted(entries, key=weight)[-MOST_STAGES:])
    return [entry for site, entry in entries.items() if site in kept]


def _slow_lines(loops: list[Loop]) -> list[tuple[SiteSummary, float, list[Line]]]:
    """Of the stages that a starved loop waits for."""
    blamed = [pair for loop in loops for pair in loop.blame.items() if pair[1] >= 0.05]
    found = [(site, share, lines_of(site)[:MOST_LINES]) for site, share in dict(blamed).items()]
    return sorted((each for each in found if each[2]), key=lambda each: -each[1])[
        :MOST_STAGES_WITH_LINES
    ]


def _other_spans(capture: Capture) -> list[Entry]:
    work = {stage.work for stage in capture.catalog.stages}
    sites = [s for s in capture.catalog.sites.values() if not s.is_stage and s not in work]
    sites.sort(key=lambda site: -site.totals.sums.self_ns)
    return [Entry(site) for site in sites if site.totals.spans]


def _graph(capture: Capture, stages: list[Entry]) -> dict[str, Any]:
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


def _start_of(straggler: Straggler, capture: Capture) -> int | None:
    stage = next(site for site in capture.catalog.stages if site.name == straggler.stage)
    starts = (
        slow.start_ns
        for _, totals in stage.by_process + (stage.work.by_process if stage.work else [])
        for slow in totals.slowest
        if (slow.duration_ns, slow.item) == (straggler.duration_ns, straggler.item)
    )
    return next(starts, None)
