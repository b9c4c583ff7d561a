"""What could be changed, as edits of a flow. Each works in place, so give it a clone."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from instrument.diagnosis.model import Cost, Flow, Lane

# What things cost that have not run yet, in rough figures from benchmarks/transfer.py.
THREAD_ITEM_NS = 10_000
PROCESS_ITEM_NS = 50_000
BATCH_NS, TENSOR_NS, OBJECT_NS = 70_000, 330_000, 55
TENSOR_BYTE_NS = 0.4, 1.3  # on receiving and on sending
PICKLED_BYTE_NS = 1.8
FORK_NS, FORK_BYTE_NS, FIRST_BATCH_NS = 12_000_000, 0.01, 25_000_000
SPAWN_NS = 2_000_000_000  # importing torch
PACKED_TENSORS = 4
BATCHED_SAMPLE_NS = 300  # to index a table with a list
LESS_GARBAGE = 5  # times, with a frozen heap and a high threshold


@dataclass(frozen=True)
class Batch:
    tensors: float = 0.0
    tensor_bytes: float = 0.0
    pickled_bytes: float = 0.0
    objects: float = 0.0

    def transfer_ns(self) -> tuple[float, float]:
        """To receive it, and to send it."""
        each = BATCH_NS + self.tensors * TENSOR_NS + self.objects * OBJECT_NS
        each += self.pickled_bytes * PICKLED_BYTE_NS
        receiving, sending = (each + self.tensor_bytes * ns for ns in TENSOR_BYTE_NS)
        return receiving, sending

    def packed(self) -> Batch:
        """The same data in a few tensors, at eight bytes a Python object."""
        size = self.tensor_bytes + self.pickled_bytes + 8 * self.objects
        return Batch(max(1, min(self.tensors, PACKED_TENSORS)), size)


@dataclass(frozen=True)
class Loader:
    site: str
    workers: int = 0
    behind: frozenset[str] = frozenset()  # what its workers run, or would
    repeated: frozenset[str] = frozenset()  # those of them that each worker runs in full
    pinning: frozenset[str] = frozenset()
    batch: Batch = Batch()
    epochs: int = 1
    forks: bool = True
    resident_bytes: int = 0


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


def parallelise(flow: Flow, site: str, workers: int, processes: bool) -> None:
    """Resize the pool that `site` is, or give it one."""
    lane, cost = locate(flow, site)
    cost.holds_gil &= not processes
    if lane.queue == site:
        resize(lane, workers)
        lane.processes = processes
        return
    handover = cost.items * (PROCESS_ITEM_NS if processes else THREAD_ITEM_NS)
    lane.costs = [Cost(cpu=handover) if each is cost else each for each in lane.costs]
    cost.cpu += handover
    lane.feeders.append(Lane(site, workers, processes, 2 * workers, cost.items, costs=[cost]))


def set_library_workers(
    flow: Flow, queue: str, behind: frozenset[str], workers: int, processes: bool, epochs: int
) -> None:
    """Resize the pool `queue`, or if it has none of that kind, make one for the sites `behind`.

    Processes are spawned anew in each epoch.
    """
    boot_ns = processes * SPAWN_NS * max(1, workers / flow.cores)
    for lane in _lanes_of(flow, queue):
        if lane.processes == processes:
            lane.starts = epochs * processes
            lane.boot_ns = boot_ns - processes * SPAWN_NS * max(1, lane.workers / flow.cores)
            resize(lane, workers)
            return
    lane, own = (flow.lane, Cost(items=1)) if processes else locate(flow, queue)
    moved = Lane(queue, workers, processes, 2 * workers * max(1, own.items), own.items)
    moved.starts, moved.boot_ns = epochs * processes, boot_ns
    moved.costs = [cost for cost in lane.costs if cost.site in behind]
    moved.feeders = [each for each in lane.feeders if each.queue in behind]
    lane.costs = [cost for cost in lane.costs if cost.site not in behind]
    lane.costs.append(Cost(cpu=own.items * (PROCESS_ITEM_NS if processes else THREAD_ITEM_NS)))
    lane.feeders = [each for each in lane.feeders if each.queue not in behind] + [moved]
    for cost in moved.costs:  # until seen otherwise, threads that compute share the GIL
        cost.holds_gil = True


def prefetch(flow: Flow, items: int) -> None:
    behind = replace(flow.lane, buffer=items, unseen_cpu=0)
    flow.lane = Lane(costs=[Cost(cpu=THREAD_ITEM_NS)], unseen_cpu=flow.lane.unseen_cpu)
    flow.lane.feeders.append(behind)
    for cost in (flow.loop, *behind.costs):  # two threads that compute are taken to share the GIL
        cost.holds_gil = True


def set_buffer(flow: Flow, queue: str, items: int) -> None:
    for lane in _lanes_of(flow, queue):
        lane.buffer = items


def keep_workers(flow: Flow, loader: Loader) -> None:
    for lane in _lanes_of(flow, loader.site):
        lane.starts = 1


def pack(flow: Flow, loader: Loader) -> None:
    factor = max(1, sum(loader.batch.transfer_ns()) / sum(loader.batch.packed().transfer_ns()))
    for cost in flow.costs():
        if (cost.site, cost.kind) == (loader.site, "transfer"):
            _divide(cost, factor)
    for lane in _lanes_of(flow, loader.site):
        lane.unseen_cpu /= factor


def collect_less(flow: Flow) -> None:
    for cost in flow.costs():
        _divide(cost, LESS_GARBAGE if cost.kind == "gc" else 1)


def fetching(flow: Flow, loader: Loader) -> list[Cost]:
    """What it takes to make a batch."""
    sites = loader.behind - loader.pinning | {loader.site}
    return [cost for cost in flow.costs() if cost.site in sites and cost.kind in ("stage", "gc")]


def fetch_batches(flow: Flow, loader: Loader) -> None:
    costs = fetching(flow, loader)
    left = BATCHED_SAMPLE_NS * max(cost.items for cost in costs)
    factor = max(1, sum(cost.service for cost in costs) / left)
    for cost in costs:
        _divide(cost, factor)


def set_loader_workers(flow: Flow, loader: Loader, workers: int) -> None:
    speed_up(flow, dict.fromkeys(loader.repeated, max(1, loader.workers) / max(1, workers)))
    if not loader.workers:
        _add_workers(flow, loader, workers)
        return
    for lane in _lanes_of(flow, loader.site):
        if not workers:
            _remove_workers(flow, loader, lane)
            continue
        # The first worker costs about twice as much as each further one.
        lane.launch_ns *= (workers + 1) / (lane.workers + 1)
        computing = max(0.0, lane.boot_ns - FIRST_BATCH_NS)
        lane.boot_ns += computing * (max(flow.cores, workers) / max(flow.cores, lane.workers) - 1)
        resize(lane, workers)


def _lanes_of(flow: Flow, queue: str) -> list[Lane]:
    return [lane for lane in flow.lanes() if lane.queue == queue]


def _add_workers(flow: Flow, loader: Loader, workers: int) -> None:
    lane, own = locate(flow, loader.site)
    receiving, sending = (own.items * ns for ns in loader.batch.transfer_ns())
    moved = Lane(loader.site, workers, True, 2 * workers, own.items, starts=loader.epochs)
    moved.launch_ns = workers * (FORK_NS + FORK_BYTE_NS * loader.resident_bytes)
    moved.boot_ns = FIRST_BATCH_NS if loader.forks else SPAWN_NS * max(1, workers / flow.cores)
    gone = loader.behind | loader.pinning | {loader.site}
    pinned = [cost for cost in lane.costs if cost.site in loader.pinning]
    moved.costs = [cost for cost in lane.costs if cost.site in gone - loader.pinning]
    moved.costs.append(Cost(loader.site, sending, kind="transfer"))
    moved.feeders = [each for each in lane.feeders if each.queue in gone]
    lane.costs = [cost for cost in lane.costs if cost.site not in gone]
    lane.costs.append(Cost(loader.site, receiving, kind="transfer"))
    lane.feeders = [each for each in lane.feeders if each.queue not in gone] + [moved]
    lane.feeders += [Lane(c.site, 1, False, moved.buffer, c.items, costs=[c]) for c in pinned]


def _remove_workers(flow: Flow, loader: Loader, workers: Lane) -> None:
    lane = next(each for each in flow.lanes() if any(f is workers for f in each.feeders))
    gone = [each for each in lane.feeders if each is workers or each.queue in loader.pinning]
    lane.feeders = [each for each in lane.feeders if not any(each is g for g in gone)]
    lane.feeders += workers.feeders
    costs = lane.costs + [cost for each in gone for cost in each.costs]
    lane.costs = [cost for cost in costs if (cost.site, cost.kind) != (loader.site, "transfer")]
