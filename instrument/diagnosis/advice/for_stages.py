"""The changes that a stage allows: a pool, a buffer, or a thread that reads ahead."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.advice.for_loaders import sizes
from instrument.diagnosis.advice.loaders import Loader, loader_of, notes_of
from instrument.diagnosis.advice.remedies import Trial
from instrument.diagnosis.measuring import Measured
from instrument.diagnosis.model import Flow
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary
from instrument.reading.evidence import OBSTACLE


def set_workers(flow: Flow, loop: Judged, site: SiteSummary, workers: int) -> None:
    """Resize the pool or DataLoader that runs `site`, or else give it a pool."""
    measured = loop.measured
    loader = loader_of(measured.root, site)
    lane, cost = changes.locate(flow, site.key)
    pools = [
        each for each in lanes.upstream(measured.root) | {measured.root} if each.key == lane.queue
    ]
    if pools and pools[0].definition.queue == "pool":
        changes.resize(lane, workers)
    elif loader is not None:
        changes.set_loader_workers(flow, Loader(loop, loader).plain, workers)
    else:
        computes = cost.blocked < thresholds.MOSTLY * cost.measured
        changes.parallelise(flow, site.key, workers, processes=computes)


def trials(measured: Measured, site: SiteSummary, in_a_loader: bool) -> Iterator[Trial]:
    yield from _in_its_librarys_terms(measured, site, in_a_loader)
    yield from _for_a_stage(measured, site, in_a_loader)
    if not in_a_loader and changes.locate(measured.flow, site.key)[0].queue is None:
        yield from _reading_ahead(measured.root, site)


def _in_its_librarys_terms(
    measured: Measured, site: SiteSummary, in_a_loader: bool
) -> Iterator[Trial]:
    """More threads or processes, where a stage says how its library is asked for them."""
    flow, root = measured.flow, measured.root
    sites = sorted(lanes.upstream(root) | {root}, key=lambda each: each.index)
    waits = changes.locate(flow, site.key)[1].bound == "blocked"

    def trials(queue: SiteSummary, setting: str, processes: bool) -> Iterator[Trial]:
        behind = frozenset(each.key for each in (sites if processes else lanes.upstream(queue)))
        is_pool = queue.definition.queue == "pool" and queue.definition.processes == processes
        now = queue.definition.workers if is_pool else 1
        most = thresholds.MOST_WORKERS if processes else thresholds.MOST_THREADS
        for workers in sizes(flow, waits, most):
            change = functools.partial(
                changes.set_library_workers,
                queue=queue.key,
                behind=behind,
                workers=workers,
                processes=processes,
                epochs=max(1, measured.timings.passes),
            )
            text = f"Try {setting.replace('{}', str(workers))}"
            if workers > now:
                yield Trial("processes" if processes else "threads", queue, workers, change, text)

    after = [each for each in sites if site is each or site in lanes.upstream(each)]
    for each in after:
        if each.definition.threads_setting and waits:
            yield from trials(each, each.definition.threads_setting, False)
    # Workers may not have processes of their own.
    has_processes = in_a_loader or any(lane.processes for lane in flow.lanes())
    candidates = [each for each in after if each.definition.processes] if has_processes else sites
    for each in candidates:
        if each.definition.processes_setting:
            yield from trials(each, each.definition.processes_setting, True)
            break


def _for_a_stage(measured: Measured, site: SiteSummary, in_a_loader: bool) -> Iterator[Trial]:
    flow, function = measured.flow, site.definition.function
    lane, cost = changes.locate(flow, site.key)
    pooled, waits = site.definition.queue == "pool", cost.bound == "blocked"
    keeps_kind = pooled and cost.bound != "gil"
    processes = lane.processes if keeps_kind else not waits

    def in_a_pool(workers: int) -> Trial:
        text = f"Try {workers} workers"  # another library's pool
        if function is not None:
            shown = "fn" if function.startswith("<lambda>") else function
            kind = ', kind="process"' if processes else ""
            then = ".flatmap()" if site.definition.flattens else ""
            text = f"Try .parallel_map({shown}, workers={workers}{kind}){then}"
        return Trial(
            *("processes" if processes else "threads", site, workers),
            lambda model: changes.parallelise(model, site.key, workers, processes),
            text,
        )

    # A DataLoader's workers may not have processes of their own.
    has_tried = site.definition.auto and keeps_kind  # it has found its own size
    if (
        not has_tried
        and not site.definition.processes_setting
        and (keeps_kind if function is None else waits or not in_a_loader)
    ):
        fewest = lane.workers + 1 if keeps_kind else 1 + waits
        yield from (
            in_a_pool(n) for n in sizes(flow, waits, thresholds.MOST_THREADS) if n >= fewest
        )
    queues = [
        each for each in lanes.upstream(measured.root) | {measured.root} if each.key == lane.queue
    ]
    queues = [each for each in queues if not each.definition.processes_setting]  # in other units
    if queues and lane.buffer < lane.demand and not queues[0].definition.auto:
        queue, items = queues[0], math.ceil(lane.demand) * thresholds.BUFFERED_STEPS
        text = f"Try a buffer of {items} in {queue.name}, which holds less than one step"
        yield Trial("buffer", queue, items, lambda f: changes.set_buffer(f, queue.key, items), text)


def _reading_ahead(root: SiteSummary, site: SiteSummary) -> Iterator[Trial]:
    change = functools.partial(changes.prefetch, items=2)
    if root.definition.chained:
        yield Trial("prefetch", site, 2, change, "Try .prefetch(2) at the end")
    elif root.definition.role == "iterator":
        found = notes_of(root, OBSTACLE)
        need = "once it yields copies and not the same memory" if "buffer" in found else None
        text = (
            "Try making its items ahead on a thread, with "
            "datapipes.IterableWrapper(items, deepcopy=False).prefetch(2), "
            f"{need or 'if they do not depend on earlier steps'}"
        )
        ruled_out = "the loop sends it values" if "steered" in found else None
        yield Trial("prefetch", site, 2, change, text, needs=need, ruled_out=ruled_out)


def last_resorts(loop: Judged, site: SiteSummary, cause: Reason) -> Iterator[Trial]:
    """Known ways to make a stage cheaper, of which the gain can only be supposed."""
    advice, is_plain = None, cause.kind == "stage" and site.definition.function is None
    if site.definition.pins:
        advice = "One thread pins every batch. Send it fewer or smaller tensors"
    elif is_plain and site.definition.is_pipe and loader_of(loop.root, site) is None:
        advice = "Shard it over DataLoader workers, cache it, or make it cheaper"
    if advice is not None:
        text = f"{advice}; at 2× its speed"
        yield Trial("faster", site, 2, lambda flow: changes.speed_up(flow, {site.key: 2}), text)
