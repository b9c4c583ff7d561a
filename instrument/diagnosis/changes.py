"""What could be changed, as edits of a flow. Each works in place, so give it a clone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from instrument.diagnosis.model import Cost, Flow, Lane
from instrument.diagnosis.prices import Batch

BATCHED_SAMPLE = 40, 7, 3  # the cost of a sample in a table, in numbers that could be pickled
LESS_GARBAGE = 2, 5, 20  # times, with a frozen heap and a high threshold
# Work that runs side by side shares caches and hardware threads, and so takes longer.
CROWDING = 1.2, 1.07, 1.0


@dataclass(frozen=True)
class Loader:
    site: str
    workers: int = 0
    behind: frozenset[str] = frozenset()  # what its workers run, or would
    repeated: frozenset[str] = frozenset()  # those of them that each worker runs in full
    pinning: frozenset[str] = frozenset()
    batch: Batch = field(default_factory=Batch)
    epochs: int = 1
    forks: bool = True
    resident_bytes: int = 0
    burst: int = 1
    refill: tuple[float, float, float] = (0, 0, 0)  # a step's ns for filling a cache anew


def locate(flow: Flow, site: str) -> tuple[Lane, Cost]:
    """Where `site` does most of its work."""
    places = [(lane, cost) for lane in flow.lanes() for cost in lane.costs if cost.site == site]
    return max(places, key=lambda place: (place[1].kind != "gc", place[1].measured))


def speed_up(flow: Flow, factors: Mapping[str, float]) -> None:
    for cost in flow.costs():
        _divide(cost, factors.get(cost.site or "", 1.0))


def _divide(cost: Cost, factor: float) -> None:
    cost.cpu, cost.blocked = cost.cpu / factor, cost.blocked / factor
    cost.gil, cost.no_core = cost.gil / factor, cost.no_core / factor
    cost.stalls = tuple((ns / factor, rate) for ns, rate in cost.stalls)


def resize(lane: Lane, workers: int) -> None:
    lane.buffer, lane.workers = lane.buffer * workers / lane.workers, workers


def crowd(flow: Flow, costs: list[Cost]) -> None:
    for cost in costs:
        cost.cpu *= flow.prices.pick(*CROWDING)


def parallelise(flow: Flow, site: str, workers: int, processes: bool) -> None:
    """Resize the pool that `site` is, or give it one."""
    lane, cost = locate(flow, site)
    cost.holds_gil &= not processes
    if lane.queue == site:
        resize(lane, workers)
        lane.processes = processes
        crowd(flow, [cost])
        return
    handover = cost.items * flow.prices.item(processes)
    crowd(flow, [cost, flow.loop])
    lane.costs = [Cost(cpu=handover) if each is cost else each for each in lane.costs]
    cost.cpu += handover
    lane.feeders.append(Lane(site, workers, processes, 2 * workers, cost.items, costs=[cost]))


def set_library_workers(
    flow: Flow, queue: str, behind: frozenset[str], workers: int, processes: bool, epochs: int
) -> None:
    """Resize the pool `queue`, or if it has none of that kind, make one for the sites `behind`.

    Processes are spawned anew in each epoch.
    """
    spawn_ns = flow.prices.boot(0, forks=False)
    boot_ns = processes * spawn_ns * max(1, workers / flow.cores)
    for lane in _lanes_of(flow, queue):
        if lane.processes == processes:
            lane.starts = epochs * processes
            lane.boot_ns = boot_ns - processes * spawn_ns * max(1, lane.workers / flow.cores)
            resize(lane, workers)
            crowd(flow, lane.costs)
            return
    lane, own = (flow.lane, Cost(items=1)) if processes else locate(flow, queue)
    moved = Lane(queue, workers, processes, 2 * workers * max(1, own.items), own.items)
    moved.starts, moved.boot_ns = epochs * processes, boot_ns
    moved.costs = [cost for cost in lane.costs if cost.site in behind]
    moved.feeders = [each for each in lane.feeders if each.queue in behind]
    lane.costs = [cost for cost in lane.costs if cost.site not in behind]
    lane.costs.append(Cost(cpu=own.items * flow.prices.item(processes)))
    lane.feeders = [each for each in lane.feeders if each.queue not in behind] + [moved]
    for cost in moved.costs:  # until seen otherwise, threads that compute share the GIL
        cost.holds_gil = True
    crowd(flow, [*moved.costs, flow.loop])


def prefetch(flow: Flow, items: int) -> None:
    behind = replace(flow.lane, buffer=items, unseen_cpu=0)
    flow.lane = Lane(costs=[Cost(cpu=flow.prices.item(False))], unseen_cpu=flow.lane.unseen_cpu)
    flow.lane.feeders.append(behind)
    for cost in (flow.loop, *behind.costs):  # two threads that compute are taken to share the GIL
        cost.holds_gil = True
    # A thread that lets go of the GIL often has to wait for it each time.
    contended = min(flow.loop.cpu, sum(cost.cpu for cost in behind.costs))
    flow.loop.blocked += contended * flow.prices.pick(2, 0.5, 0)
    crowd(flow, behind.costs)


def set_buffer(flow: Flow, queue: str, items: int) -> None:
    for lane in _lanes_of(flow, queue):
        lane.buffer = items


def keep_workers(flow: Flow, loader: Loader) -> None:
    for lane in _lanes_of(flow, loader.site):
        lane.starts = 1


def send_instead(flow: Flow, loader: Loader, batch: Batch) -> None:
    """What was measured shrinks as its price does. Packing takes some of that back."""
    factor = max(1, sum(flow.prices.transfer(loader.batch)) / sum(flow.prices.transfer(batch)))
    factor **= flow.prices.pick(0.6, 1, 1.2)
    for cost in flow.costs():
        if (cost.site, cost.kind) == (loader.site, "transfer"):
            _divide(cost, factor)
    for lane in _lanes_of(flow, loader.site):
        lane.unseen_cpu /= factor


def use_own_loader(flow: Flow, loader: Loader, workers: int) -> None:
    if not loader.workers:
        _add_workers(flow, loader, workers, stay=False)
    receiving, sending = flow.prices.as_one_block(loader.batch)
    for lane in flow.lanes():
        passing = [c for c in lane.costs if (c.site, c.kind) == (loader.site, "transfer")]
        ours = max(1, *(each.items for each in passing or [Cost()]))
        ours *= sending if lane.queue == loader.site else receiving
        keep_share(passing, ours / (sum(each.service for each in passing) or 1))
        lane.unseen_cpu *= flow.prices.pick(1, 0.5, 0) if lane.queue == loader.site else 1


def collect_less(flow: Flow) -> None:
    for cost in flow.costs():
        _divide(cost, flow.prices.pick(*LESS_GARBAGE) if cost.kind == "gc" else 1)


def fetching(flow: Flow, loader: Loader) -> list[Cost]:
    """What it takes to make a batch."""
    sites = loader.behind - loader.pinning | {loader.site}
    return [cost for cost in flow.costs() if cost.site in sites and cost.kind in ("stage", "gc")]


def fetch_batches(flow: Flow, loader: Loader) -> None:
    costs = fetching(flow, loader)
    each_ns = flow.prices.pick(*BATCHED_SAMPLE) * flow.prices.speeds.objects_ns / 1000
    left = each_ns * max(cost.items for cost in costs)
    keep_share(costs, left / sum(cost.service for cost in costs))


def keep_share(costs: list[Cost], share: float) -> None:
    for cost in costs:
        _divide(cost, 1 / min(1.0, max(1e-3, share)))


def set_loader_workers(flow: Flow, loader: Loader, workers: int, stay: bool = False) -> None:
    """With `stay`, they will be kept over epochs."""
    speed_up(flow, dict.fromkeys(loader.repeated, max(1, loader.workers) / max(1, workers)))
    if not loader.workers:
        _add_workers(flow, loader, workers, stay)
        return
    for lane in _lanes_of(flow, loader.site):
        if not workers:
            _remove_workers(flow, loader, lane)
            continue
        lane.launch_ns *= workers / lane.workers
        lane.boot_ns *= max(flow.cores, workers) / max(flow.cores, lane.workers)
        if lane.workers < min(workers, flow.cores):
            crowd(flow, lane.costs)
        resize(lane, workers)


def _lanes_of(flow: Flow, queue: str) -> list[Lane]:
    return [lane for lane in flow.lanes() if lane.queue == queue]


def _add_workers(flow: Flow, loader: Loader, workers: int, stay: bool) -> None:
    (lane, own), prices = locate(flow, loader.site), flow.prices
    receiving, sending = (own.items * ns for ns in prices.transfer(loader.batch))
    moved = Lane(loader.site, workers, True, 2 * workers, own.items, burst=loader.burst)
    moved.starts, moved.launch_ns = loader.epochs, workers * prices.fork()
    moved.boot_ns = prices.boot(loader.resident_bytes, loader.forks) * max(1, workers / flow.cores)
    gone = loader.behind | loader.pinning | {loader.site}
    pinned = [cost for cost in lane.costs if cost.site in loader.pinning]
    moved.costs = [cost for cost in lane.costs if cost.site in gone - loader.pinning]
    crowd(flow, [*moved.costs, flow.loop])
    # Each worker fills a cache of its own, and a library there may have only one thread.
    fills = min(workers, loader.epochs) if stay else loader.epochs
    more = prices.pick(*loader.refill) * (fills - 1) / loader.epochs
    helped = lane.unseen_cpu * prices.pick(1, 0.5, 0) * _share_of_cpu(moved.costs, flow)
    lane.unseen_cpu -= helped
    moved.costs.append(Cost(loader.site, more + helped))
    moved.costs.append(Cost(loader.site, sending, kind="transfer"))
    moved.feeders = [each for each in lane.feeders if each.queue in gone]
    lane.costs = [cost for cost in lane.costs if cost.site not in gone]
    handing_over = own.items * prices.handing_over(loader.batch)
    lane.costs.append(Cost(loader.site, receiving, handing_over, kind="transfer"))
    lane.feeders = [each for each in lane.feeders if each.queue not in gone] + [moved]
    lane.feeders += [Lane(c.site, 1, False, moved.buffer, c.items, costs=[c]) for c in pinned]


def _share_of_cpu(costs: list[Cost], flow: Flow) -> float:
    whole = flow.loop.cpu + sum(cost.cpu for cost in flow.lane.costs)
    return min(1.0, sum(cost.cpu for cost in costs) / (whole or 1))


def _remove_workers(flow: Flow, loader: Loader, workers: Lane) -> None:
    lane = next(each for each in flow.lanes() if any(f is workers for f in each.feeders))
    gone = [each for each in lane.feeders if each is workers or each.queue in loader.pinning]
    lane.feeders = [each for each in lane.feeders if not any(each is g for g in gone)]
    lane.feeders += workers.feeders
    # What the workers' other threads computed may be sending, or a library's part of the work.
    sending = sum(cost.cpu for cost in workers.costs if cost.kind == "transfer")
    unseen = max(0.0, workers.unseen_cpu - sending)
    lane.unseen_cpu += unseen * flow.prices.pick(0, 1, 0)
    costs = lane.costs + [cost for each in gone for cost in each.costs]
    costs.append(Cost(loader.site, unseen * flow.prices.pick(1, 0, 0)))
    lane.costs = [cost for cost in costs if (cost.site, cost.kind) != (loader.site, "transfer")]
