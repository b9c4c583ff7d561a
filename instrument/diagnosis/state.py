"""Findings about the state of a loop's processes, from their tallies."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Iterator

from instrument.base.sizes import SIZING, Why, largest
from instrument.base.text import duration, size
from instrument.base.topology import EMPTY_SHARD
from instrument.diagnosis import lanes, symptoms, thresholds
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.verdict import Judged
from instrument.reading import tallies
from instrument.reading.catalog import SiteSummary
from instrument.reading.tallies import LibraryThreads, Room, Samples, WorkerMemory
from instrument.reading.totals import Process

Group = dict[int, list[int]]  # digests, by worker or by rank


def findings_of(loop: Judged, root: SiteSummary) -> list[Finding]:
    """`loop` is the rank that decides, and `root` is its stage on all ranks."""
    return [
        *_garbage(loop),
        *oversubscribed(loop),
        *_memory(root),
        *_shared_memory(root),
        *_duplicates(root),
        *_same_random(root),
        *_empty_shards(root),
        *_sizes(root),
    ]


def _sites(root: SiteSummary) -> list[SiteSummary]:
    stages = sorted(lanes.upstream(root) | {root}, key=lambda site: site.index)
    return stages + [stage.work for stage in stages if stage.work]


def _kept(sites: list[SiteSummary], name: str) -> Iterator[tuple[Process, list[int]]]:
    for site in sites:
        for process, _ in site.by_process:
            if numbers := process.tallies.numbers(site.key, name):
                yield process, numbers


def _garbage(loop: Judged) -> Iterator[Finding]:
    ns = sum(ns for reason, ns in loop.counted.items() if reason.kind == "gc")
    if not loop.starved or ns < thresholds.NOTABLE * loop.total_ns:
        return
    sums = [site.totals.sums for site in _sites(loop.root)]
    full, full_ns = sum(each.full_gcs for each in sums), sum(each.full_gc_ns for each in sums)
    pauses = f", with {full:,} full collections of {duration(full_ns / full)}" if full > 1 else ""
    yield Finding(
        "gc",
        f"The loop waits {ns / loop.total_ns:.0%} of its time for the garbage collector{pauses}. "
        "Hold fewer lists, dicts and objects, or call gc.freeze() and gc.set_threshold(100_000) "
        "before the loop.",
    )


def oversubscribed(loop: Judged) -> Iterator[Finding]:
    kept = _kept(_sites(loop.root), tallies.THREADS)
    workers = list({p.worker: LibraryThreads(*numbers[:4]) for p, numbers in kept}.values())
    cores = loop.measured.allowed_cores
    if symptoms.is_oversubscribed(workers, cores):
        threads = len(workers) + sum(each.busy for each in workers)
        yield Finding(
            "oversubscribed",
            f"A library runs its own threads in each worker: {threads} threads compete for "
            f"{cores:.3g} cores. Use one thread in each: set OMP_NUM_THREADS=1 and "
            "OPENBLAS_NUM_THREADS=1 before the imports, or call the library's own setting, such "
            "as cv2.setNumThreads(0), in worker_init_fn.",
        )


def _memory(root: SiteSummary) -> Iterator[Finding]:
    kept = _kept(_sites(root), tallies.MEMORY)
    workers = {(p.rank, p.worker): WorkerMemory.of(numbers) for p, numbers in kept}.values()
    if copies := [each.copied for each in workers if each.copied > thresholds.COPIED_BYTES]:
        yield Finding(
            "memory_growth",
            f"{_growth(copies)} through copy-on-write: reading an inherited Python object writes "
            "to its page. Keep large lists and dicts in numpy or Arrow arrays, and call "
            "gc.freeze() before the loop.",
        )
    if leaks := [ns for each in workers if (ns := symptoms.leaked(each.points))]:
        yield Finding(
            "memory_growth",
            f"{_growth(leaks)} in new memory, and had not stopped. That looks like a leak: find "
            "what the dataset keeps from each sample, such as a list, open files or a cache with "
            "no bound.",
        )


def _growth(amounts: list[int]) -> str:
    if len(amounts) == 1:
        return f"A worker grew by {size(amounts[0])}"
    return f"{len(amounts)} workers grew by {size(sum(amounts))} together"


def _shared_memory(root: SiteSummary) -> Iterator[Finding]:
    sites = _sites(root)
    loaders = [e for e in sites if e.definition.queue == "loader" and e.definition.workers]
    in_flight = sum(lanes.batch_of(e).tensor_bytes * e.definition.buffer for e in loaders)
    rooms = [Room(*numbers[:2]) for _, numbers in _kept(sites, tallies.SHARED_MEMORY)]
    if loaders and rooms and symptoms.is_nearly_full(room := min(rooms), in_flight):
        yield Finding(
            "shared_memory",
            f"/dev/shm had only {size(room.free)} of {size(room.size)} free, and the workers' "
            f"batches take up to {size(round(in_flight))}. When it is full, workers die with a bus "
            "error. Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor.",
        )


def _duplicates(root: SiteSummary) -> Iterator[Finding]:
    for site in _sites(root):
        passes: dict[tuple[int | None, int], Group] = defaultdict(dict)
        for process, numbers in _kept([site], tallies.SAMPLES):
            samples = Samples.of(numbers)
            passes[process.rank, samples.pass_id][process.worker or 0] = samples.digests
        ranks: Group = {}
        for (rank, _), workers in passes.items():
            pooled = [each for digests in workers.values() for each in digests]
            # A sample that two workers repeat is no sign of chance.
            ranks.setdefault(rank or 0, list(set(pooled)) if _overlap(workers) else pooled)
        if evidence := next(filter(None, map(_overlap, passes.values())), None):
            yield Finding(
                "duplicates",
                f"Workers yield the same samples: workers {evidence}. Give each its own share, "
                "by get_worker_info() in the dataset's __iter__ or with .sharding_filter().",
            )
        if evidence := _overlap(ranks):
            yield Finding(
                "duplicates",
                f"Ranks yield the same samples: ranks {evidence}. Unless that is meant, give each "
                "its own share, with a DistributedSampler, by its rank or with .sharding_filter().",
            )


def _overlap(group: Group) -> str | None:
    """Among many, some neighbours may well have drawn the same shard. Most of them must agree."""
    pairs = list(itertools.pairwise(sorted(group)))
    shared = {
        pair: count
        for pair in pairs
        if (count := symptoms.in_common(*map(group.__getitem__, pair)))
    }
    if not shared or 2 * len(shared) < len(pairs):
        return None
    (one, other), count = next(iter(shared.items()))
    seen = min(len(group[one]), len(group[other]))
    return f"{one} and {other} have {count} of their first {seen} in common"


def _same_random(root: SiteSummary) -> Iterator[Finding]:
    states: dict[tuple[str, int | None], Group] = defaultdict(dict)
    for site in _sites(root):
        for process, _ in site.by_process:
            for name, tally in process.tallies.beginning(site.key, tallies.RANDOM):
                states[name, process.rank][process.worker or 0] = [n for n in tally.numbers if n]
    for (name, _), workers in states.items():
        firsts = [state for epochs in workers.values() for state in epochs[:1]]
        alike = ["workers"] * (len(set(firsts)) < len(firsts))
        alike += ["epochs"] * all(len(set(epochs)) < len(epochs) for epochs in workers.values())
        if alike:
            yield Finding(
                "same_random",
                f"{' and '.join(alike).capitalize()} begin with the same state of the random "
                f"generator {name}, and so draw the same numbers. Unless that is meant, seed it in "
                "worker_init_fn from get_worker_info().seed, which differs in each.",
            )


def _empty_shards(root: SiteSummary) -> Iterator[Finding]:
    for site in _sites(root):
        for _, (items, shares, *_) in itertools.islice(_kept([site], EMPTY_SHARD), 1):
            yield Finding(
                "empty_shard",
                f"{site.name} has fewer items ({items}) than there are workers and ranks "
                f"({shares}), so {shares - items} of them get none and idle. "
                "Split the files, or shard their rows.",
            )


_REASONS: dict[int, str] = {
    Why.STARTING: "it has not run for long enough to choose",
    Why.WAITING: "its consumer was waiting, and it was still growing",
    Why.FED: "that keeps its consumer fed",
    Why.CORES: "its share of the cores is in full use",
    Why.GIL: "more threads gained nothing, as its work holds the GIL",
    Why.NO_GAIN: "more gained nothing",
    Why.MEMORY: "its share of the memory allows no more",
    Why.MOST: "that is the most that it takes",
    Why.BURSTS: "its items come or go in bursts",
    Why.SLOW_SOURCE: "its source is too slow to fill a larger one",
}


def _sizes(root: SiteSummary) -> Iterator[Finding]:
    for site in (each for each in _sites(root) if each.definition.auto):
        workers, buffer, why = largest(numbers for _, numbers in _kept([site], SIZING))
        one, many = ("process", "processes") if site.definition.processes else ("thread", "threads")
        kind = many if workers > 1 else one
        chosen = f"{workers} {kind}" if site.definition.queue == "pool" else f"a buffer of {buffer}"
        if workers and why in _REASONS:
            yield Finding("auto_size", f"{site.name} chose {chosen}: {_REASONS[why]}.")
