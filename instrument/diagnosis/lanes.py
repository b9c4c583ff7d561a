"""A pipeline's totals as the lanes and costs of the model."""

from __future__ import annotations

from collections.abc import Iterable

from instrument.diagnosis import thresholds
from instrument.diagnosis.model import Cost, Lane
from instrument.diagnosis.prices import Batch, Prices
from instrument.reading.catalog import SiteSummary
from instrument.reading.evidence import BURST, SPEEDS, STORAGE, Speeds

DEEPEST = 100


def sources(site: SiteSummary) -> list[SiteSummary]:
    return list(dict.fromkeys((site.work.inputs if site.work else []) + site.inputs))


def upstream(site: SiteSummary) -> set[SiteSummary]:
    found, pending = set(), [site]
    while pending:
        for source in sources(pending.pop()):
            if source not in found:
                found.add(source)
                pending.append(source)
    return found


def kept_by(loader: SiteSummary, name: str) -> list[list[int]]:
    """The numbers of one of a DataLoader's tallies of evidence, from each process that has it."""
    start = loader.part("start") or loader
    rows = (process.tallies.numbers(start.key, name) for process, _ in start.by_process)
    return [row for row in rows if row]


def batch_of(loader: SiteSummary) -> Batch:
    sums = loader.totals.sums
    amounts = (sums.tensors, sums.tensor_bytes, sums.pickled_bytes, sums.objects)
    storages = [row[1] / max(1, row[0]) for row in kept_by(loader, STORAGE) if len(row) > 1]
    return Batch(*(n / max(1, sums.weighed) for n in amounts), max(storages, default=0))  # type: ignore[call-arg]


def burst_of(loader: SiteSummary) -> int:
    return max([1, *(row[0] for row in kept_by(loader, BURST))])


def prices_for(loaders: Iterable[SiteSummary]) -> Prices:
    rows = (row for loader in loaders for row in kept_by(loader, SPEEDS) if min(row) > 0)
    return Prices(Speeds(*next(rows, [])[: len(Speeds._fields)]))


def unseen_cpu(root: SiteSummary, wall_ns: float, seen_ns: float) -> float:
    """What the other threads of the processes that call `root` compute in `wall_ns`."""
    sums = root.totals.sums
    return max(0.0, sums.process_cpu_ns / max(1, sums.process_wall_ns) * wall_ns - seen_ns)


def cpu_in_process(lane: Lane) -> float:
    threads = [each for each in lane.feeders if not each.processes]
    return sum(cost.cpu for cost in lane.costs) + sum(map(cpu_in_process, threads))


def take_out_garbage(cost: Cost, site: SiteSummary, scale: float) -> list[Cost]:
    """Make the collections that struck `site` a cost of their own. Those in transfer stay there."""
    running = cost.cpu + cost.no_core
    share = min(1.0, site.totals.sums.gc_ns * scale / (running or 1))
    if cost.kind == "transfer" or share * running < thresholds.SOME_GARBAGE * cost.measured:
        return []
    garbage = Cost(cost.site, share * cost.cpu, no_core=share * cost.no_core, kind="gc")
    cost.cpu, cost.no_core = cost.cpu - garbage.cpu, cost.no_core - garbage.no_core
    return [garbage] * (share > 0)


def blame_the_gils_holders(consumer: list[Cost], pool: Lane) -> None:
    """Threads queue for the GIL in whichever stage lets go of it, however brief that is.

    They wait for the stages that compute, and so does the pool's consumer.
    """
    computing = sum(cost.cpu for cost in pool.costs)
    if not computing:
        return
    share = computing / (computing + sum(cost.cpu for cost in consumer))
    pool.waited += sum(sum(_take_gil_wait(cost, share)) for cost in consumer)
    gil, no_core = map(sum, zip(*(_take_gil_wait(cost, 1) for cost in pool.costs), strict=True))
    for cost in pool.costs:
        cost.gil += gil * cost.cpu / computing
        cost.no_core += no_core * cost.cpu / computing


def _take_gil_wait(cost: Cost, share: float) -> tuple[float, float]:
    """Take that share of it from `cost`, with the wait for a core that comes with each waking."""
    gil = share * cost.gil
    waking = cost.no_core * gil / (cost.gil + cost.blocked or 1)
    cost.gil, cost.no_core = cost.gil - gil, cost.no_core - waking
    return gil, waking


class Builder:
    """The totals are for the time `during`. With `firsts`, first steps count as any other."""

    def __init__(self, step_ns: float, during: range, firsts: bool = False) -> None:
        self.step_ns, self.during, self.firsts = step_ns, during, firsts
        self.seen: set[SiteSummary] = set()
        self.loaders: list[SiteSummary] = []  # on the loop's own thread

    def items(self, site: SiteSummary) -> int:
        return site.totals.sums.items if self.firsts else site.totals.steady_items

    def cost(self, site: SiteSummary, scale: float, owner: SiteSummary, kind: str) -> Cost:
        totals, sums = site.totals, site.totals.sums
        own = totals.steady_ns + self.firsts * sums.first_ns
        parts = [max(0, ns) for ns in (sums.blocked_ns, sums.gil_ns, sums.no_core_ns)]
        if self.firsts:
            parts = [sums.off_cpu_ns, 0, 0]
        # A wait on a queue was counted as time off the CPU too, but is not the stage's own.
        off = min(own, max(0, sum(parts) - sums.queue_wait_ns))
        blocked, gil, no_core = (part * off / (sum(parts) or 1) * scale for part in parts)
        if owner.definition.never_blocks:  # a brief wait for the GIL looks like any other
            blocked, gil = 0, blocked + gil
        cpu, items = (own - off) * scale, self.items(site) * scale
        cost = Cost(owner.key, cpu, blocked, gil, no_core, items, kind)
        if not sums.queue_wait_ns:
            long = thresholds.STALL_FACTOR * totals.quantile(0.5)
            slow = [s for s in totals.slowest if s.item and s.start_ns in self.during]
            calls = [each.duration_ns for each in slow if each.duration_ns > long]
            served = cost.service / (max(cost.measured, sum(calls) * scale) or 1)
            cost.stalls = tuple((ns * served, scale) for ns in calls)
        return cost

    def fill(
        self,
        lane: Lane,
        sites: Iterable[SiteSummary],
        scale: float,
        depth: int = 0,
        kind: str = "stage",
    ) -> None:
        """Put `sites` and their inputs in `lane`. `scale` turns totals into a step's worth."""
        pending = list(sites)[::-1]
        while pending:
            site = pending.pop()
            if site in self.seen:
                continue
            self.seen.add(site)
            definition = site.definition
            hands_over = definition.queue is not None and definition.workers > 0
            moves_data = hands_over or definition.pins
            cost = self.cost(site, scale, site, "transfer" if moves_data else kind)
            if definition.collective:
                cost.kind = "collective"
            lane.costs += [cost, *take_out_garbage(cost, site, scale)]
            if definition.queue == "loader":
                self._add_parts(lane, site, scale, depth)
            if hands_over and depth < DEEPEST:
                pending += self._add_feeder(lane, site, cost, scale, depth)[::-1]
            else:
                pending += site.inputs[::-1]

    def _add_parts(self, lane: Lane, loader: SiteSummary, scale: float, depth: int) -> None:
        if (sampler := loader.part("sampler")) is not None:
            self.fill(lane, [sampler], scale, depth, "sampler")
        self.fill(lane, filter(None, [loader.part("ranks")]), scale, depth)
        if (head := loader.definition.head) is not None:
            self.fill(lane, [each for each in upstream(loader) if each.key == head], scale, depth)
        if depth == 0:  # the accounts have its start and stop
            self.loaders.append(loader)
            return
        for part in filter(None, map(loader.part, ("start", "stop"))):
            ns = part.totals.sums.self_ns if part.totals.sums.first_wait_ns == 0 else 0
            lane.costs.append(Cost(loader.key, blocked=ns * scale, kind="startup"))

    def _add_feeder(
        self, lane: Lane, site: SiteSummary, own: Cost, scale: float, depth: int
    ) -> list[SiteSummary]:
        """Returns the inputs that stay on the consumer's thread."""
        definition = site.definition
        feeder = Lane(site.key, definition.workers, definition.processes, definition.buffer)
        feeder.demand, feeder.waited = own.items, site.totals.sums.queue_wait_ns * scale
        lane.feeders.append(feeder)
        inputs = [each for each in site.inputs if not each.definition.pins]
        staying, behind = (inputs, []) if definition.queue == "pool" else ([], inputs)
        # Producers run ahead, so their totals are scaled to the items that were taken.
        producer = site.work or (behind[0] if behind else None)
        feeder_scale = own.items / max(1, self.items(producer) if producer else 0)
        if site.work is not None:
            work = self.cost(site.work, feeder_scale, site, "stage")
            feeder.costs += [work, *take_out_garbage(work, site.work, feeder_scale)]
            behind = behind + site.work.inputs
        self.fill(feeder, behind, feeder_scale, depth + 1)
        if producer is not None:
            held_up = max(0, producer.totals.sums.held_up_ns) * feeder_scale
            computing = sum(each.cpu for each in feeder.costs) or 1
            for each in feeder.costs:
                each.gil += held_up * each.cpu / computing
        if definition.threads_setting:
            self._share_the_gil(lane, feeder)
        if (send := site.part("send")) is not None:
            sending = self.cost(send, own.items / max(1, self.items(send)), site, "transfer")
            full = thresholds.SATURATED * self.step_ns * definition.workers
            sets_the_pace = sending.measured > full > sum(each.measured for each in feeder.costs)
            # A DataLoader sends on a thread of its own, whose waits seldom hold anybody up.
            if definition.queue == "loader" and not (sets_the_pace or definition.own):
                sending = Cost(site.key, sending.cpu, items=own.items, kind="transfer")
            feeder.costs.append(sending)
        if producer is not None and definition.processes:
            wall = self.step_ns * definition.workers
            feeder.unseen_cpu = unseen_cpu(producer, wall, cpu_in_process(feeder))
        if definition.queue == "loader":
            self._add_transfer(lane, feeder, site, own, scale)
        return staying

    def _share_the_gil(self, lane: Lane, pool: Lane) -> None:
        # grain's own batching lets go of the GIL at each system call. It may also read mapped
        # files, so it is taken to block unless some thread is always in the queue for the GIL.
        if sum(cost.gil for cost in pool.costs) > self.step_ns * lane.workers:
            batching = {each.key for each in self.seen if each.definition.label == "batch"}
            for cost in (each for each in lane.costs if each.site in batching):
                cost.blocked, cost.gil = 0, cost.blocked + cost.gil
        blame_the_gils_holders(lane.costs, pool)

    def _add_transfer(
        self, lane: Lane, workers: Lane, loader: SiteSummary, own: Cost, scale: float
    ) -> None:
        sums = loader.totals.sums
        # Its calls are timed whole, and so hold torch's own work as well as the wait.
        in_torch = max(0, sums.queue_wait_ns - sums.blocked_ns - sums.gil_ns - sums.no_core_ns)
        own.cpu += in_torch * scale
        workers.waited -= in_torch * scale
        workers.burst = burst_of(loader)
        filled = Batch(tensor_bytes=batch_of(loader).tensor_bytes)
        copying = prices_for([loader]).transfer(filled)[1] * own.items * bool(filled.tensor_bytes)
        for site in upstream(loader):
            if site.definition.label == "Collate(default_collate)" and not loader.definition.own:
                for cost in workers.costs:  # it fills shared memory
                    if cost.site == site.key and copying > thresholds.MOSTLY * cost.cpu:
                        cost.kind = "transfer"
        pinning = [self._pinning_lane(e, workers) for e in loader.inputs if e.definition.pins]
        if (receive := loader.part("receive")) is not None:
            receiving = self.cost(receive, scale, loader, "transfer")
            receiving.items, receiving.stalls = own.items, ()
            # A tensor is handed over by a thread in the worker, which has to wait for the GIL.
            working = sum(c.cpu + c.no_core for c in workers.costs if c.kind == "stage")
            busy = min(1.0, working / (self.step_ns * workers.workers or 1))
            workers.waited += receiving.blocked * busy * (not pinning)
            receiving.blocked *= 1 - busy
            (pinning[0] if pinning else lane).costs.append(receiving)
        for each in pinning:  # the consumer waits for both at once: the busier takes more of it
            each.waited = (
                workers.waited * each.busiest() / (each.busiest() + workers.busiest() or 1)
            )
            workers.waited -= each.waited
        lane.feeders += pinning

    def _pinning_lane(self, site: SiteSummary, workers: Lane) -> Lane:
        lane = Lane(site.key, buffer=workers.buffer, demand=workers.demand)
        self.fill(lane, [site], workers.demand / max(1, self.items(site)), 1)
        return lane
