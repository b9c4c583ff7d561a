"""Why no setting helps a starved loop, and what is left to do."""

from __future__ import annotations

from instrument.base.text import duration
from instrument.diagnosis import changes, choices, thresholds
from instrument.diagnosis.advice.advisor import Advisor, Tried
from instrument.diagnosis.advice.loaders import Loader
from instrument.diagnosis.measuring import OF_WORKERS
from instrument.diagnosis.prices import HIGH, LOW, Batch

_CHEAPER = "Make it cheaper or cache it"


def why_nothing_helps(advisor: Advisor) -> str:
    assert advisor.judged.cause is not None
    kind = advisor.judged.cause.kind
    worthwhile = [each for each in advisor.tried if each.gain >= thresholds.WORTHWHILE]
    best = max(worthwhile, key=lambda each: each.gain, default=None)
    if best is not None and best.trial.ruled_out:
        plainest = next(each.trial.ruled_out for each in worthwhile if each.trial.ruled_out)
        return f"No setting is safe, as {plainest}"
    if kind in OF_WORKERS:
        stay = advisor.loader is not None and advisor.loader.definition.persistent
        return "The workers stay already" if stay else "No setting spares an epoch enough of this"
    if kind == "sampler":
        return "No setting moves it. Work out the order ahead, or move the work into the dataset"
    if kind == "gc":
        return "Collecting less often would gain too little. Hold fewer Python objects"
    if kind == "transfer":
        return _for_transfer(advisor)
    return _for_a_stage(advisor, best)


def _for_transfer(advisor: Advisor) -> str:
    if advisor.culprit.definition.threads_setting:  # between threads an item's size costs nothing
        return "More threads would only add to that. Hand over fewer items, such as whole batches"
    lead = "More workers would only add to that, and fewer could not keep up"
    batch = advisor.loader.plain.batch if advisor.loader else Batch()
    price = max(advisor.judged.measured.flow.prices.transfer(batch))
    if batch != Batch() and price < thresholds.LIGHT_BATCH_NS:
        return f"{lead}. The batches are small already, so send fewer and larger ones"
    return f"{lead}. Send less, such as bytes in place of floats"


def _for_a_stage(advisor: Advisor, best: Tried | None) -> str:
    flow, site, loader = advisor.judged.measured.flow, advisor.culprit, advisor.loader
    lane, cost = changes.locate(flow, site.key)
    if flow.cpu / flow.cores > thresholds.SATURATED * flow.period():
        cores = f"{flow.cores:.3g} cores are" if flow.cores > 1 else "one core is"
        return f"This loop's {cores} in full use, so more workers cannot help. {_CHEAPER}"
    if not site.is_stage:
        return (
            "It runs on the loop's thread, which no setting changes. Move it into the dataset or "
            "collate_fn, where workers can run it, or make it cheaper"
        )
    if site.definition.role == "function":
        return (
            "The loop calls it itself, which no setting changes. If it does not depend on earlier "
            "steps, call it ahead on a thread or in a DataLoader's workers. Or make it cheaper"
        )
    if sum(ns * rate for ns, rate in cost.stalls) > thresholds.MOSTLY * cost.service:
        return "A few slow calls take most of its time, and no worker shortens one. Look into those"
    if best is not None:
        low, high = (advisor.gain(best.trial, outlook) for outlook in (LOW, HIGH))
        what = best.trial.text.removeprefix("Try ")
        return f"No change is sure to gain: {what} would give {low:.2f} to {high:.2f}×. {_CHEAPER}"
    if loader is not None and loader.sizes_itself:
        return _for_our_loader(loader, is_the_head=lane.queue is None)
    if loader is not None and not loader.workers:
        return f"{_against_workers(advisor)}. {_CHEAPER}"
    if loader is not None and advisor.judged.accounts.opening.get(advisor.judged.cause):  # type: ignore[arg-type]
        waits = advisor.judged.accounts
        if sum(waits.opening.values()) > sum(waits.steady.values()):
            return f"Each epoch waits for its first batch, which one worker makes alone. {_CHEAPER}"
    if lane.queue is None and site.definition.role == "iterator":
        return f"It and the loop both compute, so a thread would gain little. {_CHEAPER}"
    if advisor.tried:
        return f"More workers or a larger buffer would gain under 10%. {_CHEAPER}"
    return f"It has no pool or buffer to enlarge. {_CHEAPER}"


def _for_our_loader(loader: Loader, is_the_head: bool) -> str:
    if is_the_head and loader.definition.head is not None:
        return (
            "Only the maps at the end of this pipe run in workers. Put sharding_filter() before "
            f"this stage, or move its work into the last map. {_CHEAPER}"
        )
    reason = choices.reason_of(loader.site) or "it sizes itself"
    if loader.workers:
        return f"The loader has sized itself: {reason}. {_CHEAPER}"
    return f"The loader has no workers, as {reason}. If they are safe, pass num_workers. {_CHEAPER}"


def _against_workers(advisor: Advisor) -> str:
    assert advisor.loader is not None
    flow, plain, timings = (
        advisor.judged.measured.flow,
        advisor.loader.plain,
        advisor.judged.timings,
    )
    making = sum(cost.service for cost in changes.fetching(flow, plain))
    passing = sum(flow.prices.transfer(plain.batch))
    starting = flow.prices.fork() + flow.prices.boot(plain.resident_bytes, plain.forks)
    steps = 1 + timings.steps / max(1, timings.passes)
    if starting > passing * steps:
        return (
            f"Workers would not pay: starting one takes about {duration(starting)}, and an "
            f"epoch's loading {duration(making * steps)}"
        )
    return (
        f"Workers would not pay: passing a batch on takes about {duration(passing)}, and making it "
        f"{duration(making)}"
    )
