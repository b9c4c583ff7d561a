"""The sentences for a loop's causes."""

from __future__ import annotations

import os

from instrument.analysis.lines import Line
from instrument.base.text import duration
from instrument.diagnosis import thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary

_KINDS = {"transfer": "transfer", "startup": "start-up", "unexplained": "unexplained"}


def name_of(reason: Reason, loop: Judged) -> str:
    if reason.kind == "gc":
        return "garbage collection"
    site = loop.scope.catalog.sites.get(reason.site or "")
    if site is None or reason.kind == "startup" or site.definition.queue == "loader":
        return _KINDS.get(reason.kind) or (site.name if site else reason.kind)
    return f"transfer in {site.name}" if reason.kind == "transfer" else site.name


def placed(site: SiteSummary) -> str:
    source = site.definition.source
    return f"{site.name} ({os.path.basename(source)})" if source else site.name


def title(root: SiteSummary) -> str:
    """Tells a loop from the others, as the training loader from the validation loader."""
    definition = root.definition
    over = f" over {definition.dataset}" if definition.dataset else ""
    place = definition.line or os.path.basename(definition.source or "")
    return f"{root.name}{over} ({place})" if place else f"{root.name}{over}"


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
    running = f": {placed(site)} has not returned" if site else ""
    return [f"The loop has been waiting for {duration(wait.ns)}{running}."]


def line(each: Line) -> str:
    return f"{each.share:4.0%}  {os.path.basename(each.file)}:{each.line}  {each.text}{each.remark}"
