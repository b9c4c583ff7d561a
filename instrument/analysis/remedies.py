"""Changes that would feed the loop sooner, each tried on the model of its flow."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

from instrument.analysis.flow import Cost, Flow, Lane
from instrument.reading.catalog import Site

WORTHWHILE = 1.1
# What handing over one item costs its consumer, in rough figures from benchmarks/parallel.py.
THREAD_ITEM_NS = 10_000
PROCESS_ITEM_NS = 50_000


@dataclass(frozen=True)
class Remedy:
    """`action` is one of:

    - "threads", "processes": run the stage's function in a `parallel_map` with `amount` workers
    - "loader_workers": give the DataLoader `amount` workers
    - "shard_first": move the sharding stage before this one, which `amount` workers all repeat
    - "prefetch": add a prefetch of `amount` items at the end of the pipeline
    - "buffer": let the queue of `stage` hold `amount` items
    - "faster": make the stage `amount` times cheaper
    """

    action: str
    stage: str
    amount: int
    speedup: float
    text: str
    next_bottleneck: str | None  # None: the loop's own work, or the same stage again


def cloned(flow: Flow) -> Flow:
    def clone(lane: Lane) -> Lane:
        costs = [copy.copy(cost) for cost in lane.costs]
        return replace(lane, costs=costs, feeders=[clone(feeder) for feeder in lane.feeders])

    return replace(flow, lane=clone(flow.lane))


def speed_up(flow: Flow, factors: Mapping[Site, float]) -> None:
    for cost in flow.costs():
        factor = factors.get(cost.site, 1.0) if cost.site else 1.0
        cost.cpu, cost.blocked = cost.cpu / factor, cost.blocked / factor
        cost.gil, cost.no_core = cost.gil / factor, cost.no_core / factor
        cost.stalls = [(ns / factor, rate) for ns, rate in cost.stalls]


def locate(flow: Flow, site: Site) -> tuple[Lane, Cost]:
    """Where `site` does most of its work."""
    places = [(lane, c) for lane, _ in flow.lane.walk() for c in lane.costs if c.site is site]
    return max(places, key=lambda place: place[1].measured)


def set_workers(flow: Flow, site: Site, workers: int) -> None:
    """Resize the pool or DataLoader that runs `site`, or else give it a pool."""
    lane, cost = locate(flow, site)
    if lane.queue is not None and lane.queue.definition.queue == "pool":
        _resize(lane, workers)
    elif (loader := _loader_of(flow, site)) is not None:
        _set_loader_workers(flow, loader, workers)
    else:
        _parallelise(flow, site, workers, processes=cost.blocked < cost.measured / 2)


def _resize(lane: Lane, workers: int) -> None:
    lane.buffer, lane.workers = lane.buffer * workers / lane.workers, workers


def _parallelise(flow: Flow, site: Site, workers: int, processes: bool) -> None:
    lane, cost = locate(flow, site)
    cost.holds_gil &= not processes
    if lane.queue is site:
        _resize(lane, workers)
        lane.processes = processes
        return
    handover = cost.items * (PROCESS_ITEM_NS if processes else THREAD_ITEM_NS)
    lane.costs[lane.costs.index(cost)] = Cost(None, handover)
    cost.cpu += handover
    lane.feeders.append(Lane(site, workers, processes, 2 * workers, cost.items, costs=[cost]))


def _upstream(site: Site) -> set[Site]:
    found, pending = set(), [site]
    while pending:
        each = pending.pop()
        for source in each.inputs + (each.work.inputs if each.work else []):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def _loader_of(flow: Flow, site: Site) -> Site | None:
    sites = [cost.site for cost in flow.costs() if cost.site is not None]
    loaders = [each for each in sites if each.definition.queue == "loader"]
    return next((each for each in loaders if each is site or site in _upstream(each)), None)


def _repeated(loader: Site) -> set[Site]:
    """The stages before a sharding stage, which every worker runs in full."""
    sharding = [each for each in _upstream(loader) if each.definition.shards]
    return {source for each in sharding for source in _upstream(each)}


def _set_loader_workers(flow: Flow, loader: Site, workers: int) -> None:
    speed_up(flow, dict.fromkeys(_repeated(loader), max(1, loader.definition.workers) / workers))
    for lane, _ in flow.lane.walk():
        if lane.queue is loader:
            _resize(lane, workers)
            return
    lane, cost = locate(flow, loader)
    behind = _upstream(loader) | {loader}
    moved = Lane(loader, workers, True, 2 * workers, cost.items)
    relays = [each for each in loader.inputs if each.definition.relay]
    relayed = [each for each in lane.costs if each.site in relays]
    moved.costs = [each for each in lane.costs if each.site in behind and each not in relayed]
    moved.feeders = [each for each in lane.feeders if each.queue in behind]
    lane.costs = [each for each in lane.costs if each.site not in behind]
    lane.costs.append(Cost(None, cost.items * 4 * PROCESS_ITEM_NS))
    lane.feeders = [each for each in lane.feeders if each.queue not in behind] + [moved]
    lane.feeders += [Lane(c.site, 1, False, moved.buffer, c.items, costs=[c]) for c in relayed]


def _prefetch(flow: Flow, amount: int) -> None:
    behind = replace(flow.lane, buffer=amount)
    flow.lane = Lane(costs=[Cost(None, THREAD_ITEM_NS)], feeders=[behind])
    # Two threads that both compute are taken to share the GIL.
    flow.loop = replace(flow.loop, holds_gil=True)
    for cost in behind.costs:
        cost.holds_gil = True


def _set_buffer(flow: Flow, queue: Site, amount: int) -> None:
    for lane, _ in flow.lane.walk():
        if lane.queue is queue:
            lane.buffer = amount


@dataclass
class _Option:
    action: str
    stage: Site
    amounts: list[int]
    apply: Callable[[Flow, int], None]
    text: Callable[[int], str]


def _options(flow: Flow, site: Site, bound: str) -> Iterator[_Option]:
    lane, _ = locate(flow, site)
    cores = max(1, math.floor(flow.cores))
    for_waiting = [2, 4, 8, 16, 32]
    for_computing = sorted({cores, *(2**n for n in range(cores.bit_length()))})
    function, loader = site.definition.function, _loader_of(flow, site)
    pooled = site.definition.queue == "pool"

    if loader is not None and loader.definition.workers > 1 and site in _repeated(loader):
        yield _Option(
            "shard_first",
            site,
            [loader.definition.workers],
            lambda model, n: speed_up(model, {site: n}),
            lambda n: f"All {n} workers repeat its work. Try .sharding_filter() before it",
        )
        return
    if loader is not None:
        sharded = any(each.definition.shards for each in (loader, *_upstream(loader)))
        caveat = "" if sharded else ", making sure that each worker yields only its own shard"
        amounts = for_waiting[:-1] if bound == "blocked" else for_computing
        yield _Option(
            "loader_workers",
            loader,
            [amount for amount in amounts if amount > loader.definition.workers],
            lambda model, n: _set_loader_workers(model, loader, n),
            lambda n: f"Try DataLoader(num_workers={n}){caveat}",
        )
    # A DataLoader's workers may not have processes of their own.
    if function is not None and (bound == "blocked" or loader is None):
        keeps_kind = pooled and bound != "gil"
        processes = lane.processes if keeps_kind else bound != "blocked"
        kind = ', kind="process"' if processes else ""
        amounts = for_waiting if bound == "blocked" else for_computing
        then = ".flatmap()" if site.definition.flattens else ""
        shown = "fn" if function.startswith("<lambda>") else function
        yield _Option(
            "processes" if processes else "threads",
            site,
            [amount for amount in amounts if not keeps_kind or amount > lane.workers],
            lambda model, n: _parallelise(model, site, n, processes),
            lambda n: f"Try .parallel_map({shown}, workers={n}{kind}){then}",
        )
    elif pooled and bound != "gil":  # another library's
        amounts = for_waiting if bound == "blocked" else for_computing
        yield _Option(
            "processes" if lane.processes else "threads",
            site,
            [amount for amount in amounts if amount > lane.workers],
            lambda model, n: set_workers(model, site, n),
            lambda n: f"Try {n} workers",
        )
    if lane.queue is not None and lane.buffer < lane.demand:
        queue = lane.queue
        yield _Option(
            "buffer",
            queue,
            [math.ceil(lane.demand) * 2],
            lambda model, n: _set_buffer(model, queue, n),
            lambda n: f"Try a buffer of {n} in {queue.name}, which holds less than one step",
        )
    last = flow.lane.costs[0].site
    if lane.queue is None and loader is None and last is not None and last.definition.chained:
        yield _Option("prefetch", site, [2], _prefetch, lambda n: f"Try .prefetch({n}) at the end")


def best_remedy(flow: Flow, site: Site, bound: str, gain: Callable[[Flow], float]) -> Remedy:
    """The change with the most gain, at the smallest size that gets nearly all of it."""

    def tried(option: _Option, amount: int) -> Remedy:
        model = cloned(flow)
        option.apply(model, amount)
        text = option.text(amount)
        return Remedy(
            option.action, option.stage.name, amount, gain(model), text, _next(model, site)
        )

    found = []
    for option in _options(flow, site, bound):
        sizes = [tried(option, amount) for amount in option.amounts]
        most = max((remedy.speedup for remedy in sizes), default=0)
        found += [remedy for remedy in sizes if remedy.speedup >= 0.9 * most][:1]
    most = max((remedy.speedup for remedy in found), default=0)
    if most >= WORTHWHILE:
        return next(remedy for remedy in found if remedy.speedup >= max(0.9 * most, WORTHWHILE))
    advice = "More workers would not help. Make it cheaper or cache it"
    if site.definition.relay:
        advice = "One thread pins every batch. Send it fewer or smaller tensors"
    elif site.definition.function is None and _loader_of(flow, site) is None:
        advice = "Shard it over DataLoader workers, cache it, or make it cheaper"
    faster = _Option(
        "faster",
        site,
        [2],
        lambda model, n: speed_up(model, {site: n}),
        lambda n: f"{advice}; at {n}× its speed",
    )
    return tried(faster, 2)


def _next(flow: Flow, changed: Site) -> str | None:
    """The stage that would cost a step the most after a change, if it outweighs the loop."""
    times = [
        (cost.service / threads, cost.site.name)
        for lane, threads in flow.lane.walk()
        for cost in lane.costs
        if cost.site is not None and cost.site is not changed
    ]
    time, name = max(times, default=(0.0, None))
    return name if time > 0.2 * flow.period() else None
