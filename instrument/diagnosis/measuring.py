"""One loop's totals as plain numbers: its timings, its flow and its accounts."""

from __future__ import annotations

from dataclasses import dataclass, replace

from instrument.diagnosis import accounts, cores, lanes, thresholds
from instrument.diagnosis.accounts import Reason, Timings
from instrument.diagnosis.model import Cost, Flow, Lane
from instrument.reading.catalog import SiteSummary
from instrument.reading.counters import Counters
from instrument.reading.tallies import TRAINS
from instrument.reading.totals import Process

_AROUND = ("wrapper", "preparing")
OF_WORKERS = ("startup", "shutdown")


@dataclass(frozen=True)
class Wrapper:
    """Code between the loader and the loop."""

    site: SiteSummary
    ns: float
    is_loading: bool  # if not, it may as well be the loop's own work


def sums_of(site: SiteSummary | None) -> Counters:
    return Counters() if site is None else site.totals.sums


def is_read_for_main(sums: Counters) -> bool:
    """Is the main thread its real consumer? One that only collects what another did is not."""
    return sums.taker_ns - sums.taker_wait_ns > thresholds.DOES_NOTHING * sums.taker_ns


class Measured:
    """`root` is the stage that the loop reads, with its totals for the time `during`."""

    def __init__(
        self, root: SiteSummary, everyone: list[Process], during: range, elapsed_ns: int = 0
    ) -> None:
        self.root, self.sums = root, root.totals.sums
        sums = self.sums
        self.processes = [p for p, t in root.by_process if t.sums.steps or t.sums.first_wait_ns]
        self.handed_on = is_read_for_main(sums)
        # As with `next(iter(loader))`, where each pass has only a first step.
        self.only_firsts = sums.steps == 0 and sums.first_steps > thresholds.FEWEST_STEPS
        self.steps = sums.first_steps if self.only_firsts else sums.steps
        per_step = 1 / max(1, self.steps)
        whole = sums.taker_ns if self.handed_on else sums.wait_ns + sums.loop_ns
        self.step_ns = max(1.0, (elapsed_ns if self.only_firsts else whole) * per_step)

        builder = lanes.Builder(self.step_ns, during, self.only_firsts)
        lane = Lane()
        builder.fill(lane, [root], per_step)
        self.loaders = builder.loaders
        self.timings = self._timings(lane, elapsed_ns)
        self.wrappers = self._wrappers()
        loop = self._between_calls(per_step)
        if self.handed_on:
            loop, lane = self._behind_a_thread(loop, lane, per_step)
        else:
            self._add_wrappers(loop, lane, per_step)
        lane.unseen_cpu = lanes.unseen_cpu(
            root, self.step_ns, loop.cpu + lanes.cpu_in_process(lane)
        )
        process = (self.processes or [root.by_process[0][0]])[0]
        self.allowed_cores = cores.share_of_host(process, everyone)
        self.flow = Flow(loop, lane, self.allowed_cores, lanes.prices_for(self.loaders))
        self.flow.mark_contenders(self.step_ns)
        self.cores_left = cores.left_by_others(self.flow, self.step_ns)
        self.flow.cores = max(self.cores_left or self.allowed_cores, 1e-3)
        self._add_stolen_time()
        self.accounts = self._settle()
        self.collective_ns = self._set_collectives_apart()
        self._take_work_from_startup()
        self._divide_startup()

    def _timings(self, lane: Lane, elapsed_ns: int) -> Timings:
        sums = self.sums
        first, wait, last = sums.first_wait_ns, sums.wait_ns, sums.last_wait_ns
        launch = early = early_steps = in_sampler = 0
        for loader in self.loaders:
            start, stop = sums_of(loader.part("start")), sums_of(loader.part("stop"))
            sampler = sums_of(loader.part("sampler"))
            # Under another stage, a loader's epochs may begin and end in any call.
            stopping = stop.total_ns - stop.first_wait_ns
            in_last = min(last, stopping)
            in_steps = min(wait, max(0, start.self_ns - start.first_ns) + stopping - in_last)
            launch += stop.first_wait_ns + in_last + in_steps
            first, wait, last = first + start.first_wait_ns, wait - in_steps, last - in_last
            early += loader.totals.sums.early_wait_ns
            early_steps += loader.totals.sums.early_calls
            in_sampler += sampler.first_ns * (not self.only_firsts)
        own = max(0, elapsed_ns - first - launch) if self.only_firsts else sums.loop_ns
        for feeder in lane.feeders:  # the accounts settle the early waits
            ns = sum(e.totals.sums.early_wait_ns for e in self.loaders if e.key == feeder.queue)
            rest = max(1, sums.steps - early_steps)
            feeder.waited = max(0, feeder.waited * sums.steps - ns) / rest if ns else feeder.waited
        early_steps, queues = min(early_steps, sums.steps), bool(lane.feeders)
        return Timings(
            *(sums.first_steps, sums.steps, own, wait, first, last, launch),
            *(min(early, wait), early_steps, in_sampler, queues),
        )

    def _between_calls(self, per_step: float) -> Cost:
        sums = self.sums
        gil, no_core = (max(0, ns) * per_step for ns in (sums.loop_gil_ns, sums.loop_no_core_ns))
        blocked = max(0, sums.loop_blocked_ns + sums.loop_wait_ns) * per_step
        cpu = max(0.0, self.timings.own_ns * per_step - blocked - gil - no_core)
        return Cost(None, cpu, blocked, gil, no_core, items=1)

    def _wrappers(self) -> list[Wrapper]:
        sites = [each for each in self.root.parts if each.definition.part in _AROUND]
        sites = [each for each in sites if not each.totals.sums.gaps_with_training]
        sums = [each.totals.sums for each in sites]
        traced = max([self.sums, *sums], key=lambda each: each.gaps_ns)
        between = max(0, self.sums.loop_ns - self.sums.loop_wait_ns)
        # If the traced gaps were longer than the others, the lines that were timed are to blame.
        slowed = sum(each.tracing_ns for each in sums)
        excess = traced.gaps_ns - traced.gaps * between / max(1, self.sums.steps)
        excess = min(max(0, excess), thresholds.MOST_SLOWED * slowed)
        times = [
            max(0, each.wrapper_ns - excess * each.tracing_ns / (slowed or 1)) for each in sums
        ]
        shares = [ns / max(1, traced.gaps_ns - excess) for ns in times]
        has_model = any(p.tallies.numbers(self.root.key, TRAINS) for p, _ in self.root.by_process)
        has_model |= any(each.definition.part == "preparing" for each in sites)
        loop_works = has_model or sum(shares) < 1 - thresholds.DOES_NOTHING
        return [
            Wrapper(site, share * between, loop_works and not each.gaps_with_a_module)
            for site, each, share in zip(sites, sums, shares, strict=True)
        ]

    def _add_wrappers(self, loop: Cost, lane: Lane, per_step: float) -> None:
        """How much of their time is computing is not known, so it is taken to be as in the loop."""
        moved = 0.0
        for wrapper in (each for each in self.wrappers if each.is_loading):
            share = min(1.0, wrapper.ns * per_step / (loop.measured or 1))
            parts = [share * ns for ns in (loop.cpu, loop.blocked, loop.gil, loop.no_core)]
            cost = Cost(wrapper.site.key, parts[0], parts[1], parts[2], parts[3], items=1)
            loop.cpu, loop.blocked = loop.cpu - cost.cpu, loop.blocked - cost.blocked
            loop.gil, loop.no_core = loop.gil - cost.gil, loop.no_core - cost.no_core
            lane.costs.append(cost)
            moved += cost.measured / per_step
        self._count_as_wait(moved)

    def _count_as_wait(self, ns: float) -> None:
        timings, ns = self.timings, min(ns, self.timings.own_ns)
        early = ns * timings.early_steps / max(1, timings.steps)
        self.timings = replace(
            timings,
            own_ns=timings.own_ns - ns,
            wait_ns=timings.wait_ns + ns,
            early_ns=timings.early_ns + early,
        )

    def _behind_a_thread(self, between: Cost, lane: Lane, per_step: float) -> tuple[Cost, Lane]:
        """The reading thread is a lane, and what it does between its calls is a stage there."""
        sums, thread, timings = self.sums, self.root.part("thread"), self.timings
        between.site = (thread or self.root).key
        between.blocked = max(0.0, between.blocked - sums.held_back_ns * per_step)
        lane.costs.append(between)
        lane.queue, lane.buffer, lane.waited = between.site, 2, sums.taker_wait_ns * per_step
        # Only a thread's first pass finds its queue empty for certain.
        fresh = min(1.0, sums_of(thread).worker_starts / max(1, timings.passes))
        later = (timings.first_ns + timings.launch_ns) * (1 - fresh) * per_step
        lane.costs.append(Cost(self.root.key, blocked=later, kind="startup"))
        own = sums.taker_ns - sums.taker_wait_ns
        self.timings = Timings(
            *(timings.passes, timings.steps, own, sums.taker_wait_ns, timings.first_ns * fresh),
            sampler_ns=timings.sampler_ns * fresh,
        )
        self.wrappers = []
        return Cost(blocked=own * per_step), Lane(feeders=[lane])

    def _add_stolen_time(self) -> None:
        """Threads that fight over the GIL also hold up the loop between its calls."""
        stolen = 0.0
        for feeder in (each for each in self.flow.lane.feeders if not each.processes):
            fighting = [c for c in feeder.costs if c.gil > thresholds.CONTENDS_FOR_GIL * c.measured]
            taken = min(self.flow.loop.gil - stolen, sum(cost.cpu for cost in fighting))
            feeder.waited, stolen = feeder.waited + taken, stolen + taken
        self._count_as_wait(stolen * self.steps)

    def _settle(self) -> accounts.Accounts:
        shares = accounts.shares_of_wait(self.flow, self.timings.usual_wait_ns, self.step_ns)
        samplers = filter(None, (loader.part("sampler") for loader in self.loaders))
        sampler = max(samplers, key=lambda each: each.totals.sums.first_ns, default=self.root)
        slowest, timings = self.slowest_to_start, self.timings
        workers = max((loader.definition.workers for loader in self.loaders), default=0)
        starting_ns = slowest.totals.sums.first_ns / max(1, workers) if slowest else 0
        if slowest is None or starting_ns < thresholds.MOSTLY * timings.first_ns:
            last = self.root.inputs if self.root.definition.collective else []
            slowest = next(iter(self.loaders + last), self.root)
        reasons = Reason("sampler", sampler.key), Reason("startup", slowest.key)
        return accounts.settle(timings, shares, *reasons)

    def _set_collectives_apart(self) -> float:
        """Waiting for other ranks is the loop's own time, as in DDP. Returns how much it was."""
        for lane in self.flow.lanes():
            lane.costs = [cost for cost in lane.costs if cost.kind != "collective"]
        meetings = list(filter(None, (loader.part("ranks") for loader in self.loaders)))
        self.meeting_place = "the DataLoader" if meetings else "fullsync"
        sites = lanes.upstream(self.root) | {self.root, *meetings}
        firsts = sum(site.totals.sums.first_ns for site in sites if site.definition.collective)
        self.accounts, ns = accounts.without_collectives(self.accounts, firsts)
        return ns

    @property
    def slowest_to_start(self) -> SiteSummary | None:
        """The stage that did the most work for first batches."""
        sites = sorted(lanes.upstream(self.root) | {self.root}, key=lambda site: site.index)
        working = [
            site for site in sites if not (site.definition.queue or site.definition.collective)
        ]
        return max(working, key=lambda site: site.totals.sums.first_ns, default=None)

    def _take_work_from_startup(self) -> None:
        """Stopping workers is no start-up. Nor is a first batch, which one worker makes alone."""
        timings, books = self.timings, self.accounts
        startup = next((each for each in books.opening if each.kind == "startup"), None)
        if startup is None:
            return
        stops = {Reason("shutdown", e.key): sums_of(e.part("stop")).self_ns for e in self.loaders}
        books = accounts.divide_startup(books, startup, stops)
        keys = {loader.key for loader in self.loaders}
        work = accounts.combined(
            *(
                {Reason(cost.kind, cost.site): cost.measured / lane.demand * timings.passes}
                for lane in self.flow.lane.feeders
                if lane.queue in keys and lane.demand
                for cost in lane.costs
                if cost.kind == "stage"
            )
        )
        counted = timings.usual_wait_ns * (timings.passes + timings.early_steps)
        work = accounts.spread(work, max(0.0, sum(work.values()) - counted)) if work else {}
        self.accounts = accounts.divide_startup(books, startup, work)

    def _divide_startup(self) -> None:
        """Give each loader's workers the part of the start-up that would go with them."""
        left = sum(ns for why, ns in self.accounts.opening.items() if why.kind in OF_WORKERS)
        lanes_of = {lane.queue: lane for lane in self.flow.lanes()}
        for loader in (each for each in self.loaders if each.key in lanes_of):
            start, stop = sums_of(loader.part("start")), sums_of(loader.part("stop"))
            lane = lanes_of[loader.key]
            lane.starts = max(1, start.worker_starts)
            launch = min(left, start.self_ns + stop.self_ns)
            # An iterable dataset is opened anew in each epoch, by new workers or old.
            work = sums_of(loader.work)
            usual = (work.total_ns / max(1, work.items)) * work.first_items
            first = sum(site.totals.sums.first_ns for site in lanes.upstream(loader))
            opening = (start.open_ns + max(0, first - usual)) / lane.workers
            boot = max(0, left - launch - opening * loader.definition.iterable)
            lane.launch_ns, lane.boot_ns = launch / lane.starts, boot / lane.starts
            left -= launch + boot
