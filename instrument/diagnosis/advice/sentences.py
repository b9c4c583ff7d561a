"""The sentences for a loop's first cause, and for what to do about it."""

from __future__ import annotations

from instrument.base.text import duration, size
from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.advice import remedies
from instrument.diagnosis.advice.advisor import Advisor
from instrument.diagnosis.measuring import sums_of
from instrument.diagnosis.verdict import Judged
from instrument.diagnosis.wording import placed
from instrument.reading.catalog import SiteSummary

_NOTHING = "No setting is known to help"
_DOING = {
    "cpu": "is computing",
    "blocked": "is blocked (I/O, a sleep or a lock), not computing",
    "gil": "is waiting for the GIL",
}


def advice(advisor: Advisor) -> list[str]:
    judged = advisor.judged
    for remedy in advisor.remedies:
        following = f"; {remedy.next_bottleneck} is next" if remedy.next_bottleneck else ""
        return [f"{remedy.text}: about {remedy.speedup:.1f}× faster{following}."]
    if advisor.is_silent or judged.cause is None or judged.cause.site is None:
        return []
    halved = advisor.predict({judged.cause.site: 2}, judged.cause.site, None)
    worth = halved >= thresholds.WORTHWHILE and judged.cause.kind != "startup"
    gain = f": at half the cost, a step is about {halved:.1f}× faster" * worth
    return [f"{no_remedy(judged.cause, judged)}{gain}."]


def first_batches(judged: Judged) -> list[str]:
    """What came only once is no part of the verdict, but may be most of a short run."""
    once = sum(judged.accounts.opening.values()) * (1 - (judged.recurring or 0))
    if once <= 2 * thresholds.NOTABLE * judged.accounts.total_ns:
        return []
    lead = "Apart from that," if judged.starved else "Later steps are well fed, but"
    share = f"{once / judged.accounts.total_ns:.0%}"
    return [
        f"{lead} waiting for first batches took {share} of the time{startup(judged)}.",
        "  That came only once in this run, and so is no part of the verdict.",
    ]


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
