"""The sentences for a loop's causes."""

from __future__ import annotations

import os

from instrument.analysis.lines import Line
from instrument.base.text import duration, size
from instrument.diagnosis import changes, lanes, remedies, thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.measuring import sums_of
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary

_KINDS = {"transfer": "transfer", "startup": "start-up", "unexplained": "unexplained"}
_NOTHING = "No setting is known to help"
_DOING = {
    "cpu": "is computing",
    "blocked": "is blocked (I/O, a sleep or a lock), not computing",
    "gil": "is waiting for the GIL",
}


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


def cause(reason: Reason, loop: Judged) -> str:
    site = loop.scope.catalog.sites[reason.site or ""]
    if reason.kind == "startup":
        return f"Start-up takes {duration(_a_pass(loop, reason))} in each epoch{startup(loop)}."
    if reason.kind == "gc":
        return f"The garbage collector pauses the loading, most often in {placed(site)}."
    if reason.kind == "sampler":
        return f"{placed(site)} runs on the loop's own thread, however many workers there are."
    if reason.kind == "transfer" and not site.definition.pins:
        loader = remedies.loader_of(loop.root, site)
        if loader is None or (site.definition.queue and site is not loader):
            return f"{placed(site)} spends its time handing items over, and not in making them."
        return f"Batches are slow to pass from the workers to the loop{_contents(loader)}."
    if not site.is_stage:
        return f"{placed(site)} works between the loader and the model."
    _, cost = changes.locate(loop.measured.flow, site.key)
    short = cost.no_core > thresholds.SHORT_OF_CORES * cost.measured
    return f"{placed(site)} {_DOING[cost.bound]}{', and waiting for a free core' * short}."


def line(each: Line) -> str:
    return f"{each.share:4.0%}  {os.path.basename(each.file)}:{each.line}  {each.text}{each.remark}"


def no_remedy(reason: Reason, loop: Judged) -> str:
    if reason.kind == "gc":
        return f"{_NOTHING}. Hold fewer Python objects"
    if reason.kind == "sampler":
        return f"{_NOTHING}. Work out the order ahead, or move the work into the dataset"
    if reason.kind == "transfer":
        site = loop.scope.catalog.sites[reason.site or ""]
        if site.definition.threads_setting:  # between threads an item's size costs nothing
            return f"{_NOTHING}. Hand over fewer items, such as whole batches"
        loader = remedies.loader_of(loop.root, site)
        batch = lanes.batch_of(loader) if loader else changes.Batch()
        if batch != changes.Batch() and max(batch.transfer_ns()) < thresholds.LIGHT_BATCH_NS:
            return f"{_NOTHING}. The batches are small already, so send fewer and larger ones"
        return f"{_NOTHING}. Send less, such as bytes in place of floats"
    if reason.kind == "startup":
        return f"{_NOTHING}. Do that work once, and not in each epoch"
    flow = loop.measured.flow
    full = flow.cpu / flow.cores > thresholds.SATURATED * flow.period()
    why = f", as the {flow.cores:.3g} cores are in full use" if full and flow.cores > 1 else ""
    return f"{_NOTHING}{why}. Make it cheaper or cache it"


def startup(loop: Judged) -> str:
    """What the time goes on, as the end of a sentence."""
    passes, parts = max(1, loop.timings.passes), []
    whole = sum(loop.accounts.opening.values())
    workers = 1
    for loader in loop.measured.loaders:
        start, stop = sums_of(loader.part("start")), sums_of(loader.part("stop"))
        workers = max(1, loader.definition.workers)
        starting = "starting workers" if loader.definition.workers else "the dataset's __iter__"
        parts += [
            (start.self_ns, starting),
            (start.init_ns / workers, "worker_init_fn"),
            (start.open_ns / workers, "the dataset's __iter__"),
            (stop.self_ns, "stopping workers"),
        ]
    if (slowest := loop.measured.slowest_to_start) is not None:
        sums, totals = slowest.totals.sums, slowest.totals
        usual = sums.first_items * totals.steady_ns / max(1, totals.steady_items)
        if sums.first_items * loop.timings.steps > 2 * totals.steady_items * passes * workers:
            count = sums.first_items // passes
            ahead = f"{slowest.name} to make the {count:,} items that are read ahead"
            parts.append((sums.first_ns / workers, ahead))
        else:
            parts.append(((sums.first_ns - usual) / workers, f"the first call of {slowest.name}"))
    spawned = [e for e in loop.measured.loaders if e.definition.start_method not in (None, "fork")]
    rest = "the new workers' imports" if spawned else "the first batch"
    parts.append((whole - sum(ns for ns, _ in parts), rest))
    named = [
        f"{duration(ns / passes)} for {what}"
        for ns, what in sorted(parts, reverse=True)
        if ns > thresholds.NOTABLE * whole
    ]
    return f": {', '.join(named)}" if named else ""


def _a_pass(loop: Judged, reason: Reason) -> float:
    starts = (sums_of(loader.part("start")).items for loader in loop.measured.loaders)
    return loop.accounts.waits[reason] / max([1, loop.timings.passes, *starts])


def _contents(loader: SiteSummary) -> str:
    batch = lanes.batch_of(loader)
    tensors = f"{batch.tensors:,.0f} tensor{'s' * (batch.tensors != 1)}"
    if batch.tensors > remedies.MANY_TENSORS:
        tensors += ", which would pass more quickly if they were packed into a few"
    else:
        tensors += f" with {size(round(batch.tensor_bytes))}"
    pickled = f"{size(round(batch.pickled_bytes))} of arrays or text to pickle"
    parts = [
        (batch.tensors * changes.TENSOR_NS + batch.tensor_bytes, tensors),
        (batch.pickled_bytes * changes.PICKLED_BYTE_NS, pickled),
        (batch.objects * changes.OBJECT_NS, f"{batch.objects:,.0f} Python objects"),
    ]
    ns, text = max(parts)
    return f": each has {text}" if ns else ""
