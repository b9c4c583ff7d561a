"""The sentences for a loop's first cause, and for what to do about it."""

from __future__ import annotations

from instrument.base.text import duration, size
from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.advice import reasons, startup
from instrument.diagnosis.advice.advisor import Advisor
from instrument.diagnosis.advice.loaders import loader_of
from instrument.diagnosis.advice.remedies import Remedy
from instrument.diagnosis.measuring import OF_WORKERS
from instrument.diagnosis.prices import Prices
from instrument.diagnosis.verdict import Judged
from instrument.diagnosis.wording import name_of, placed
from instrument.reading.catalog import SiteSummary

_DOING = {
    "cpu": "is computing",
    "blocked": "is blocked (I/O, a sleep or a lock), not computing",
    "gil": "is waiting for the GIL",
}


def advice(advisor: Advisor) -> list[str]:
    judged, reason = advisor.judged, advisor.judged.cause
    if advisor.is_silent or reason is None or reason.site is None:
        return []
    lines = [_offer(each, bool(at)) for at, each in enumerate(advisor.remedies)]
    if not lines:
        halved = advisor.predict({reason.site: 2}, reason.site, None)
        worth = halved >= thresholds.WORTHWHILE and reason.kind not in OF_WORKERS
        gain = f": at half the cost, a step is about {halved:.1f}× faster"
        why = reasons.why_nothing_helps(advisor)
        lines.append(f"{why}{gain * (worth and 'cheaper' in why)}.")
    if reason.kind == "startup":
        stay = any("persistent_workers=True" in each.text for each in advisor.remedies)
        parts = [e for e in startup.parts_of(judged) if not (stay and e.ends_with_persistence)]
        lines += [f"For {each.what}: {each.advice[0].lower()}{each.advice[1:]}." for each in parts]
    return lines


def _offer(remedy: Remedy, is_second: bool) -> str:
    digits = 1 if remedy.low >= thresholds.CLEAR_GAIN else 2
    gain = f"about {remedy.speedup:.{digits}f}× faster"
    gain += f" ({remedy.low:.{digits}f} to {remedy.high:.{digits}f})"
    if remedy.speedup < thresholds.NEARLY_AS_GOOD * remedy.loop_speedup:
        gain = f"this loop about {remedy.loop_speedup:.1f}× faster, and the whole run {gain}"
    has_next = remedy.next_bottleneck and not is_second
    return f"{remedy.text}: {gain}{f'; {remedy.next_bottleneck} is next' if has_next else ''}."


def first_batches(judged: Judged) -> list[str]:
    """What came only once is no part of the verdict, but may be most of a short run."""
    once = sum(judged.accounts.opening.values()) * (1 - (judged.recurring or 0))
    if once <= thresholds.LONG_FIRST_BATCHES * judged.accounts.total_ns:
        return []
    lead = "Apart from that," if judged.starved else "Later steps hardly wait, but"
    share = f"{once / judged.accounts.total_ns:.0%}"
    passes, opening = startup.passes_of(judged), judged.accounts.opening
    parts = [(each.ns, each.what) for each in startup.parts_of(judged)]
    for reason, ns in opening.items():
        if reason.kind != "startup" and ns > thresholds.NOTABLE * sum(opening.values()):
            is_stop = reason.kind == "shutdown"
            parts.append((ns / passes, "stopping workers" if is_stop else name_of(reason, judged)))
    return [
        f"{lead} waiting for first batches took {share} of the time{_listed(parts)}.",
        "  That came only once in this run, and so is no part of the verdict.",
    ]


def cause(reason: Reason, loop: Judged) -> str:
    site = loop.scope.catalog.sites[reason.site or ""]
    if reason.kind == "startup":
        recurring = loop.counted[reason] / loop.accounts.waits[reason]
        parts = _listed([(each.ns * recurring, each.what) for each in startup.parts_of(loop)])
        return f"Start-up takes {duration(_a_pass(loop, reason))} in each epoch{parts}."
    if reason.kind == "shutdown":
        return f"Stopping the workers takes {duration(_a_pass(loop, reason))} in each epoch."
    if reason.kind == "gc":
        return f"The garbage collector pauses the loading, most often in {placed(site)}."
    if reason.kind == "sampler":
        return f"{placed(site)} runs on the loop's own thread, however many workers there are."
    if reason.kind == "transfer" and not site.definition.pins:
        loader = loader_of(loop.root, site)
        if loader is None or (site.definition.queue and site is not loader):
            return f"{placed(site)} spends its time handing items over, and not in making them."
        contents = _contents(loader, loop.measured.flow.prices)
        return f"Batches are slow to pass from the workers to the loop{contents}."
    if not site.is_stage:
        return f"{placed(site)} works between the loader and the model."
    _, cost = changes.locate(loop.measured.flow, site.key)
    short = cost.no_core > thresholds.SHORT_OF_CORES * cost.measured
    return f"{placed(site)} {_DOING[cost.bound]}{', and waiting for a free core' * short}."


def _listed(parts: list[tuple[float, str]]) -> str:
    """What the time goes on, as the end of a sentence."""
    named = [f"{duration(ns)} for {what}" for ns, what in sorted(parts, reverse=True)]
    return f": {', '.join(named)}" if named else ""


def _a_pass(loop: Judged, reason: Reason) -> float:
    return loop.counted[reason] / startup.passes_of(loop)


def _contents(loader: SiteSummary, prices: Prices) -> str:
    batch = lanes.batch_of(loader)
    tensors = f"{batch.tensors:,.0f} tensor{'s' * (batch.tensors != 1)}"
    if batch.tensors <= thresholds.MANY_TENSORS:
        tensors += f" with {size(round(batch.tensor_bytes))}"
    texts = {
        "tensors": tensors * bool(batch.tensors),
        "pickled": f"{size(round(batch.pickled_bytes))} of arrays or text to pickle",
        "objects": f"{batch.objects:,.0f} Python objects",
    }
    parts = prices.parts_of(batch)
    ns, text = max((sum(parts[kind]) * bool(text), text) for kind, text in texts.items())
    return f": each has {text}" if ns else ""
