"""The sentences for a loop's causes."""

from __future__ import annotations

import os

from instrument.analysis.lines import Line, lines_of, own_first
from instrument.base.text import duration
from instrument.diagnosis import thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary

MOST_LINES = 3
MOST_LOOPS_NAMED = 3
_KINDS = {
    "startup": "start-up",
    "shutdown": "shutdown",
    "gc": "garbage collection",
    "unexplained": "unexplained",
}


def name_of(reason: Reason, loop: Judged) -> str:
    """A stage's name stands only for its own work."""
    site = loop.scope.catalog.sites.get(reason.site or "")
    if site is None or reason.kind in _KINDS:
        return _KINDS.get(reason.kind, reason.kind)
    if reason.kind == "transfer":
        return "transfer" if site.definition.queue == "loader" else f"transfer in {site.name}"
    return site.name


def notable_lines(site: SiteSummary) -> list[Line]:
    return own_first(e for e in lines_of(site) if e.share > thresholds.NOTABLE)[:MOST_LINES]


def placed(site: SiteSummary) -> str:
    """With its slow line, if it has one."""
    for slow in notable_lines(site):
        return f"{site.name} ({os.path.basename(slow.file)}:{slow.line})"
    return defined(site)


def defined(site: SiteSummary) -> str:
    source = site.definition.source
    return f"{site.name} ({os.path.basename(source)})" if source else site.name


def title(root: SiteSummary) -> str:
    """Tells a loop from the others, as the training loader from the validation loader."""
    place = root.definition.line or os.path.basename(root.definition.source or "")
    return f"{_loader(root)} ({place})" if place else _loader(root)


def loops(roots: list[SiteSummary]) -> str:
    names = [_loader(root) for root in roots[:MOST_LOOPS_NAMED]]
    *others, last = names + [f"{len(roots) - len(names):,} more"] * (len(roots) > len(names))
    return f"{', '.join(others)} and {last}" if others else last


def _loader(root: SiteSummary) -> str:
    dataset = root.definition.dataset
    return f"{root.name} over {dataset}" if dataset else root.name


def iterate_line(wrapper: SiteSummary) -> str:
    owner, _, method = wrapper.name.rpartition(".")
    if method == "next":
        return "instrument.iterate(iter(wrapper.next, None))"
    if method in ("__iter__", "__next__", "<genexpr>"):
        return f"instrument.iterate({f'{owner}(...)' if owner else '...'})"
    return f"instrument.iterate({wrapper.name}(...))"


def why_no_verdict(loop: Judged | None) -> str | None:
    if loop is None:
        return (
            "No loop was seen. Record one that runs a torch or JAX model, or that reads a loader, "
            "or wrap any other iterable in instrument.iterate(...)."
        )
    return {
        None: None,
        "steps": f"A verdict needs {thresholds.FEWEST_STEPS} steps after the first of a pass, and "
        f"there were {loop.measured.steps}. Record more of the loop.",
        "time": f"The loop ran for only {duration(loop.total_ns)}. Record more of it.",
        "consumer": "The loop that takes these items was not seen.",
    }[loop.lacks]


def hang(loop: Judged) -> list[str]:
    """One sentence, or none."""
    if (wait := loop.hung) is None:
        return []
    site = loop.scope.catalog.sites.get(wait.culprit or "")
    running = f": {defined(site)} has not returned" if site else ""
    return [f"The loop has been waiting for {duration(wait.ns)}{running}."]


def line(each: Line) -> str:
    return f"{each.share:4.0%}  {os.path.basename(each.file)}:{each.line}  {each.text}{each.remark}"
