"""Changes that would feed the loop sooner, each tried on the model of its flow."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from instrument.diagnosis import changes, lanes, thresholds
from instrument.diagnosis.accounts import Reason
from instrument.diagnosis.measuring import Measured, sums_of
from instrument.diagnosis.model import Flow
from instrument.reading.catalog import SiteSummary

Change = Callable[[Flow], None]
MOST_LOADER_WORKERS, MOST_THREADS = 16, 32
MANY_TENSORS = 2 * changes.PACKED_TENSORS


@dataclass(frozen=True)
class Remedy:
    """docs/diagnosis.md lists the actions. `speedup` is for the whole run that was recorded."""

    action: str
    stage: str
    amount: int
    speedup: float
    text: str
    next_bottleneck: str | None  # None: the loop's own work, or the same stage again
    options: dict[str, Any] = field(default_factory=dict, hash=False)  # DataLoader keywords
    low: float = 1.0
    high: float = 1.0


@dataclass(frozen=True)
class _Trial:
    action: str
    stage: SiteSummary
    amount: int
    change: Change
    text: str
    options: dict[str, Any] = field(default_factory=dict)
    keeps_workers: bool = False


def loader_of(root: SiteSummary, site: SiteSummary) -> SiteSummary | None:
    """The DataLoader that `site` works for."""
    sites = sorted(lanes.upstream(root) | {root}, key=lambda each: each.index)
    for loader in (each for each in sites if each.definition.queue == "loader"):
        if site is loader or site in loader.parts or site in lanes.upstream(loader):
            return loader
    return None


def described(loader: SiteSummary, epochs: int) -> changes.Loader:
    behind, definition = lanes.upstream(loader), loader.definition
    sharding = [each for each in behind if each.definition.shards]
    return changes.Loader(
        loader.key,
        definition.workers,
        behind=frozenset(each.key for each in behind),
        repeated=frozenset(source.key for each in sharding for source in lanes.upstream(each)),
        pinning=frozenset(each.key for each in loader.inputs if each.definition.pins),
        batch=lanes.batch_of(loader),
        epochs=max(1, sums_of(loader.part("start")).items or epochs),
        forks=definition.start_method in (None, "fork"),
        resident_bytes=definition.resident,
    )


def set_workers(flow: Flow, measured: Measured, site: SiteSummary, workers: int) -> None:
    """Resize the pool or DataLoader that runs `site`, or else give it a pool."""
    loader = loader_of(measured.root, site)
    lane, cost = changes.locate(flow, site.key)
    pools = [
        each for each in lanes.upstream(measured.root) | {measured.root} if each.key == lane.queue
    ]
    if pools and pools[0].definition.queue == "pool":
        changes.resize(lane, workers)
    elif loader is not None:
        changes.set_loader_workers(flow, described(loader, measured.timings.passes), workers)
    else:
        changes.parallelise(flow, site.key, workers, processes=cost.blocked < cost.measured / 2)


def best_remedy(
    measured: Measured,
    sites: Mapping[str, SiteSummary],
    cause: Reason,
    gain: Callable[[Change, bool], float],
) -> Remedy | None:
    """The change with the most gain, or a plainer or smaller one that gets nearly all of it.

    `gain(change, lasting)` is as `Run.gain`. What saves time only once is no reason for advice.
    """
    site = sites[cause.site or ""]
    general = list(_trials(measured, site, cause))
    # Over many epochs this beats doing without workers, which a short run would favour.
    keeping = [each for each in general if each.keeps_workers and cause.kind == "startup"]
    for trials in (keeping, general, _last_resorts(measured, site, cause)):
        tried = [(gain(trial.change, True), trial) for trial in trials]
        most = max((speedup for speedup, _ in tried), default=0)
        enough = max(thresholds.NEARLY_AS_GOOD * most, thresholds.WORTHWHILE)
        for lasting, trial in tried:
            if lasting >= enough:
                speedup = gain(trial.change, False)
                flow = measured.flow.clone()
                trial.change(flow)
                following = _next(flow, site.key)
                return Remedy(
                    *(trial.action, trial.stage.name, trial.amount, speedup, trial.text),
                    next_bottleneck=following and sites[following].name,
                    options=trial.options,
                )
    return None


def _trials(measured: Measured, site: SiteSummary, cause: Reason) -> Iterator[_Trial]:
    """The plainest first."""
    loader = loader_of(measured.root, site)
    if cause.kind == "gc":
        text = "Try gc.freeze() and gc.set_threshold(100_000) before the loop"
        yield _Trial("collect_less", site, 100_000, changes.collect_less, text)
    if loader is not None:
        plain = described(loader, measured.timings.passes)
        if plain.workers > 1 and site.key in plain.repeated:
            text = f"All {plain.workers} workers repeat its work. Try .sharding_filter() before it"
            factors = {site.key: plain.workers}
            yield _Trial(
                "shard_first", site, plain.workers, lambda f: changes.speed_up(f, factors), text
            )
            return
        yield from _for_tiny_samples(measured.flow, loader, plain)
        yield from _for_a_loader(measured, loader, plain)
    if cause.kind == "stage" and site.is_stage:
        yield from _in_its_librarys_terms(measured, site, loader)
        yield from _for_a_stage(measured, site, loader)


def _sizes(flow: Flow, waits: bool, most: int) -> list[int]:
    """More workers than cores serve only work that waits."""
    cores = max(1, math.floor(flow.cores))
    limit = max(most, cores) if waits else cores
    return sorted({cores, *(2**n for n in range(limit.bit_length()))})


def _for_tiny_samples(flow: Flow, loader: SiteSummary, plain: changes.Loader) -> Iterator[_Trial]:
    behind, costs = lanes.upstream(loader), changes.fetching(flow, plain)
    looked_up = {each.key for each in behind if each.definition.intercepted}
    samples = max((cost.items for cost in costs if cost.site in looked_up), default=0)
    batch = round(
        samples / (max(cost.items for cost in flow.costs() if cost.site == loader.key) or 1)
    )
    tiny = sum(cost.service for cost in costs) < thresholds.TINY_SAMPLE_NS * samples
    if tiny and batch >= thresholds.SMALLEST_BATCH and not loader.definition.iterable:
        text = (
            "Each sample is tiny, and costs a call. Try fetching a batch at once, by indexing "
            f"with a list: batch_size=None, sampler=BatchSampler(sampler, {batch}, False)"
        )
        yield _Trial(
            "fetch_batches", loader, batch, lambda f: changes.fetch_batches(f, plain), text
        )


def _for_a_loader(
    measured: Measured, loader: SiteSummary, plain: changes.Loader
) -> Iterator[_Trial]:
    start, now = sums_of(loader.part("start")), plain.workers
    rebuilt = start.loaders > max(1, plain.epochs / 2)
    may_keep = plain.epochs > 1 and (rebuilt or not loader.definition.persistent)
    sharded = any(each.definition.shards for each in (loader, *lanes.upstream(loader)))

    def trial(workers: int, keep: bool) -> _Trial:
        def change(flow: Flow) -> None:
            if workers != now:
                changes.set_loader_workers(flow, plain, workers)
            if keep:
                changes.keep_workers(flow, plain)

        options: dict[str, Any] = {"num_workers": workers} if workers != now else {}
        options |= {"persistent_workers": True} if keep else {}
        text = f"Try DataLoader({', '.join(f'{name}={value}' for name, value in options.items())})"
        action = "loader_workers" if workers > now else "fewer_workers"
        if workers == now:
            action = "persistent_workers"
        # These two need a change of code first, so they have no keywords to apply blindly.
        if workers > max(1, now) and not sharded:
            action, options = "shard_for_workers", {}
            text += ", making sure that each worker yields only its own shard"
        if keep and rebuilt:
            action, options = "reuse_loader", {}
            text += ", built once and not in each epoch"
        return _Trial(action, loader, workers, change, text, options, keep)

    costs = [cost for cost in measured.flow.costs() if cost.site in plain.behind | {plain.site}]
    working = [cost for cost in costs if cost.kind == "stage"]
    waits = sum(cost.blocked for cost in working) > sum(cost.cpu for cost in working) / 2
    sizes = _sizes(measured.flow, waits, MOST_LOADER_WORKERS)
    for workers in ([now] if now else []) + [n for n in sizes if n > now]:
        yield from [trial(workers, False)] * (workers != now) + [trial(workers, True)] * may_keep
    for workers in sorted((n for n in {0, *sizes} if n < now), reverse=True):
        yield trial(workers, False)
    batch = plain.batch
    if now and batch.packed() != batch:
        text = "Try returning tensors, which pass through shared memory and are not pickled"
        if batch.tensors > MANY_TENSORS:
            text = f"Try packing a batch's {batch.tensors:,.0f} tensors into a few, in collate_fn"
        yield _Trial("pack", loader, changes.PACKED_TENSORS, lambda f: changes.pack(f, plain), text)


def _in_its_librarys_terms(
    measured: Measured, site: SiteSummary, loader: SiteSummary | None
) -> Iterator[_Trial]:
    """More threads or processes, where a stage says how its library is asked for them."""
    flow, root = measured.flow, measured.root
    sites = sorted(lanes.upstream(root) | {root}, key=lambda each: each.index)
    waits = changes.locate(flow, site.key)[1].bound == "blocked"

    def trials(queue: SiteSummary, setting: str, processes: bool) -> Iterator[_Trial]:
        behind = frozenset(each.key for each in (sites if processes else lanes.upstream(queue)))
        is_pool = queue.definition.queue == "pool" and queue.definition.processes == processes
        now = queue.definition.workers if is_pool else 1
        for workers in _sizes(flow, waits, MOST_LOADER_WORKERS if processes else MOST_THREADS):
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
                yield _Trial("processes" if processes else "threads", queue, workers, change, text)

    after = [each for each in sites if site is each or site in lanes.upstream(each)]
    for each in after:
        if each.definition.threads_setting and waits:
            yield from trials(each, each.definition.threads_setting, False)
    # Workers may not have processes of their own.
    has_processes = loader is not None or any(lane.processes for lane in flow.lanes())
    candidates = [each for each in after if each.definition.processes] if has_processes else sites
    for each in candidates:
        if each.definition.processes_setting:
            yield from trials(each, each.definition.processes_setting, True)
            break


def _for_a_stage(
    measured: Measured, site: SiteSummary, loader: SiteSummary | None
) -> Iterator[_Trial]:
    flow, function = measured.flow, site.definition.function
    lane, cost = changes.locate(flow, site.key)
    pooled, waits = site.definition.queue == "pool", cost.bound == "blocked"
    keeps_kind = pooled and cost.bound != "gil"
    processes = lane.processes if keeps_kind else not waits

    def in_a_pool(workers: int) -> _Trial:
        text = f"Try {workers} workers"  # another library's pool
        if function is not None:
            shown = "fn" if function.startswith("<lambda>") else function
            kind = ', kind="process"' if processes else ""
            then = ".flatmap()" if site.definition.flattens else ""
            text = f"Try .parallel_map({shown}, workers={workers}{kind}){then}"
        return _Trial(
            *("processes" if processes else "threads", site, workers),
            lambda model: changes.parallelise(model, site.key, workers, processes),
            text,
        )

    # A DataLoader's workers may not have processes of their own.
    has_tried = site.definition.auto and keeps_kind  # it has found its own size
    if (
        not has_tried
        and not site.definition.processes_setting
        and (keeps_kind if function is None else waits or loader is None)
    ):
        fewest = lane.workers + 1 if keeps_kind else 1 + waits
        yield from (in_a_pool(n) for n in _sizes(flow, waits, MOST_THREADS) if n >= fewest)
    queues = [
        each for each in lanes.upstream(measured.root) | {measured.root} if each.key == lane.queue
    ]
    queues = [each for each in queues if not each.definition.processes_setting]  # in other units
    if queues and lane.buffer < lane.demand and not queues[0].definition.auto:
        queue, items = queues[0], math.ceil(lane.demand) * 2
        text = f"Try a buffer of {items} in {queue.name}, which holds less than one step"
        yield _Trial(
            "buffer", queue, items, lambda f: changes.set_buffer(f, queue.key, items), text
        )
    if lane.queue is None and loader is None and measured.root.definition.chained:
        text = "Try .prefetch(2) at the end"
        yield _Trial("prefetch", site, 2, lambda model: changes.prefetch(model, 2), text)


def _last_resorts(measured: Measured, site: SiteSummary, cause: Reason) -> Iterator[_Trial]:
    """Known ways to make a stage cheaper, of which the gain can only be supposed."""
    advice, is_plain = None, cause.kind == "stage" and site.definition.function is None
    if site.definition.pins:
        advice = "One thread pins every batch. Send it fewer or smaller tensors"
    elif is_plain and site.definition.is_pipe and loader_of(measured.root, site) is None:
        advice = "Shard it over DataLoader workers, cache it, or make it cheaper"
    if advice is not None:
        text = f"{advice}; at 2× its speed"
        yield _Trial("faster", site, 2, lambda flow: changes.speed_up(flow, {site.key: 2}), text)


def _next(flow: Flow, changed: str) -> str | None:
    """The stage that would cost a step the most after a change, if it outweighs the loop."""
    times = [
        (cost.service / threads, cost.site)
        for lane, threads in flow.lane.walk()
        for cost in lane.costs
        if cost.site not in (None, changed) and cost.kind != "startup"
    ]
    time, site = max(times, default=(0.0, None))
    return site if time > 0.2 * flow.period() else None
