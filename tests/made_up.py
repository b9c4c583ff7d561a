"""Profiles of loops that never ran, so that the diagnosis is tested with no clock.

Times are given in milliseconds a step. A pass has a first step, and then `steps` more.
"""

import copy
import dataclasses
import itertools
import zlib
from collections import Counter
from types import SimpleNamespace

from _native.journal.totals import HISTOGRAM_BUCKETS, HISTORY_COUNTERS, bucket_bounds
from instrument import Profile
from instrument.diagnosis.lanes import upstream
from instrument.reading.capture import Capture
from instrument.reading.counters import Counters
from instrument.reading.history import History, Moment
from instrument.reading.tallies import Tallies, Tally
from instrument.reading.totals import Definition, Process, SiteTotals, Slow, Totals

MS = 1_000_000
STEPS = 100
_ids = itertools.count(1)


def site(label, **fields):
    """`fields` are counters, or belong to the definition. The label is the key too."""
    sums = {name: round(fields.pop(name)) for name in Counters._fields if name in fields}
    stage_id = None if "work_of" in fields else zlib.crc32(label.encode())
    scope = "datapipe" if stage_id else "function"
    return SiteTotals(
        label, Definition(label, scope, stage_id, **fields), None, Totals(Counters(**sums))
    )


def plus(target, **amounts):
    sums = target.totals.sums
    target.totals.sums = sums._replace(
        **{name: getattr(sums, name) + round(amount) for name, amount in amounts.items()}
    )
    return target


def work(label, cpu=0, blocked=0, gil=0, no_core=0, *, each=1, steps=STEPS, passes=1, **fields):
    """A stage that makes `each` items a step."""
    ns, calls = (cpu + blocked + gil + no_core) * MS, (steps + 1) * passes
    later = steps * passes * MS
    made = plus(
        site(label, **fields),
        items=calls * each,
        first_items=passes * each,
        self_ns=ns * calls,
        total_ns=ns * calls,
        first_ns=ns * passes,
        off_cpu_ns=(ns - cpu * MS) * calls,
        blocked_ns=blocked * later,
        gil_ns=gil * later,
        no_core_ns=no_core * later,
    )
    usual = round(ns / each)
    bucket = next(n for n in range(HISTOGRAM_BUCKETS) if bucket_bounds(n)[1] > usual)
    made.totals.histogram = Counter({bucket: round(calls * each)})
    made.totals.slowest = [Slow(usual, 0, 1, 1, None)]
    return made


def queue(label, waited, *, steps=STEPS, passes=1, **fields):
    """A stage that only waits for other threads."""
    made = work(label, blocked=waited, steps=steps, passes=passes, **fields)
    return plus(made, queue_wait_ns=waited * MS * steps * passes)


def read(root, wait, own, *, first=None, own_cpu=0, own_gil=0, steps=STEPS, passes=1):
    """`root`, with the counters of a loop that reads it."""
    later = steps * passes * MS
    return plus(
        root,
        steps=steps * passes,
        first_steps=passes,
        wait_ns=wait * later,
        first_wait_ns=(wait if first is None else first) * MS * passes,
        loop_ns=own * later,
        loop_blocked_ns=(own - own_cpu - own_gil) * later,
        loop_gil_ns=own_gil * later,
    )


def slow_call(target, ms, item=13, key=None, at=0):
    target.totals.slowest.append(Slow(round(ms * MS), round(at * MS), item, item, key))
    return target


def serial(own, *, steps=STEPS, passes=1, first=None, label="decode", **stage):
    """One mapped function on the loop's thread."""
    stage = {"function": label, "chained": True, "is_pipe": True} | stage
    made = work(label, steps=steps, passes=passes, **stage)
    wait = sum(stage.get(part, 0) for part in ("cpu", "blocked", "gil", "no_core"))
    return [read(made, wait, own, first=first, steps=steps, passes=passes)]


def loader(
    own, cpu=0, blocked=0, no_core=0, *, workers=0, sampler=0, receive=0, start=0, boot=0,
    steps=STEPS, passes=1, name="DataLoader", dataset="Photos", **fields,
):  # fmt: skip
    """A DataLoader over a dataset. `start` and `boot` are what each pass begins with."""
    size = {"steps": steps, "passes": passes}
    fetch, serial_part = cpu + blocked + no_core, sampler + receive
    waited = max(0, fetch / workers - own - serial_part) if workers else 0
    wait = serial_part + (waited if workers else fetch)
    fields = {"queue": "loader", "processes": True, "shards": True, "dataset": dataset} | fields
    fields |= {"workers": workers, "buffer": 2 * workers, "inputs": [] if workers else [dataset]}
    root = read(queue(name, waited, **size, **fields), wait, own, first=wait + boot, **size)
    starting = dict.fromkeys(
        ("self_ns", "total_ns", "first_ns", "first_wait_ns"), start * MS * passes
    )
    starts = (1 if fields.get("persistent") else passes) * bool(workers)
    sites = [
        root,
        work(dataset, cpu, blocked, 0, no_core, source="/code/data.py:7", **size),
        site(f"{name} start", work_of=name, part="start", items=passes, loaders=1, **starting),
        work(f"Sampler({dataset})", sampler, work_of=name, part="sampler", **size),
    ]
    plus(sites[2], worker_starts=starts)
    if workers:
        sites.append(work(f"{name} worker", work_of=name, inputs=[dataset], **size))
        sites.append(work(f"{name} receive", receive, work_of=name, part="receive", **size))
    return sites


def process(sites, *, cores=8, rank=None, worker=None, host="host", **fields):
    fields = {"cpus": tuple(range(int(cores) or 1))} | fields
    number = next(_ids)
    return Process(number, host, rank, worker, number, cores, "summary", 0, 0, 0, sites, **fields)


def keeping(sites, key, named, **fields):
    """A process with these tallies for the site `key`."""
    kept = {name: Tally(name, list(numbers)) for name, numbers in named.items()}
    return process(sites, tallies=Tallies({key: kept}), **fields)


def over_time(*passes, **fields):
    """A process with a history. Each pass is a list of windows, and each window a list of sites."""
    now, moments, whole, columns = MS, [], {}, {}
    for windows in passes:
        for number, sites in enumerate(windows):
            for each in sites if number else ():  # only a pass's first window has a first step
                sums = each.totals.sums
                each.totals.sums = sums._replace(
                    items=sums.items - sums.first_items,
                    self_ns=sums.self_ns - sums.first_ns,
                    **dict.fromkeys(("first_items", "first_ns", "first_steps", "first_wait_ns"), 0),
                )
            starts = [each.key for each in sites if each.definition.part == "start"]
            moments.append(Moment(now, now, None if number else (starts or [sites[0].key])[0]))
            for each in sites:
                before = whole.get(each.key, dataclasses.replace(each, totals=Totals()))
                for name in HISTORY_COUNTERS:
                    column = columns.setdefault(each.key, {}).setdefault(name, [])
                    column.append(getattr(before.totals.sums, name))
                merged = Totals.merged([before.totals, each.totals])
                whole[each.key] = dataclasses.replace(each, totals=merged)
                sums = each.totals.sums
                now += sums.first_wait_ns + sums.wait_ns + sums.loop_ns
    return process(list(whole.values()), history=History(moments, now, columns), **fields)


def profile(*processes):
    """Each is a process, or just its sites."""
    found = [each if isinstance(each, Process) else process(each) for each in processes]
    source = SimpleNamespace(processes=found, batches=lambda catalog: ())
    return Profile.from_capture(Capture([source]))


def outweighing(prof, name, is_slow):
    """A real profile with its spans, as if the loop had also waited an hour for this stage.

    Only the slowest calls that `is_slow` picks are kept, whatever else the machine has held up.
    """
    capture, hour = prof.capture(), 3_600_000 * MS
    (stage,) = [each for each in capture.catalog.stages if each.name == name]
    processes = [dataclasses.replace(p, sites=copy.deepcopy(p.sites)) for p in capture.processes]
    sites = {each.key: each for p in processes for each in p.sites}
    sleeping = ("self_ns", "total_ns", "off_cpu_ns", "blocked_ns")
    plus(sites[(stage.work or stage).key], **dict.fromkeys(sleeping, hour))
    for each in capture.catalog.stages:
        if each.definition.queue and (each is stage or stage in upstream(each)):
            hour /= max(1, each.definition.workers)
            plus(sites[each.key], **dict.fromkeys((*sleeping, "queue_wait_ns"), hour))
    plus(sites[prof.diagnose().root.key], wait_ns=hour)
    for totals in (each.totals for p in processes for each in p.sites):
        totals.slowest = list(filter(is_slow, totals.slowest))
    source = SimpleNamespace(processes=processes, batches=lambda catalog: capture.batches())
    return Profile.from_capture(Capture([source]))


def diagnose(*processes):
    return profile(*processes).diagnose()


def report(*processes):
    return profile(*processes).report()


def shares(diagnosis):
    return {(cause.kind, cause.stage): round(cause.share, 2) for cause in diagnosis.causes}


def kinds(diagnosis):
    return [finding.kind for finding in diagnosis.findings]
