"""Findings about the state of a loop's processes, from their tallies."""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from instrument.base.text import duration, size
from instrument.base.topology import EMPTY_SHARD
from instrument.diagnosis import (
    choices,
    copies,
    lanes,
    purposes,
    repetition,
    sharing,
    skipping,
    symptoms,
    thresholds,
)
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.tallied import kept, sites_of
from instrument.diagnosis.verdict import Judged
from instrument.reading import tallies
from instrument.reading.catalog import SiteSummary
from instrument.reading.tallies import Kept, LibraryThreads, Room, WorkerMemory


def findings_of(loop: Judged, root: SiteSummary) -> list[Finding]:
    """`loop` is the rank that decides, and `root` is its stage on all ranks."""
    purpose = purposes.purpose_of(root, loop.scope.catalog)
    is_training = purposes.may_train(root, loop.scope.catalog)
    return [
        *repetition.findings_of(root, is_training),
        *sharing.findings_of(root, purpose),
        *copies.findings_of(root),
        *skipping.findings_of(root),
        *_kept_batches(root, purpose),
        *_garbage(loop),
        *oversubscribed(loop),
        *_memory(root),
        *_shared_memory(root),
        *_empty_shards(root),
        *choices.findings_of(root),
    ]


def _garbage(loop: Judged) -> Iterator[Finding]:
    ns = sum(ns for reason, ns in loop.counted.items() if reason.kind == "gc")
    if not loop.starved or ns < thresholds.NOTABLE * loop.total_ns:
        return
    sums = [site.totals.sums for site in sites_of(loop.root)]
    full, full_ns = sum(each.full_gcs for each in sums), sum(each.full_gc_ns for each in sums)
    pauses = f", with {full:,} full collections of {duration(full_ns / full)}" if full > 1 else ""
    yield Finding(
        "gc",
        f"The loop waits {ns / loop.total_ns:.0%} of its time for the garbage collector{pauses}. "
        "Hold fewer lists, dicts and objects, or call gc.freeze() and gc.set_threshold(100_000) "
        "before the loop.",
    )


def oversubscribed(loop: Judged) -> Iterator[Finding]:
    rows = kept(sites_of(loop.root), tallies.THREADS)
    workers = list({p.worker: LibraryThreads(*numbers[:4]) for p, numbers in rows}.values())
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
    rows = kept(sites_of(root), tallies.MEMORY)
    workers = {(p.rank, p.worker): WorkerMemory.of(numbers) for p, numbers in rows}.values()
    if copied := [each.copied for each in workers if each.copied > thresholds.COPIED_BYTES]:
        yield Finding(
            "memory_growth",
            f"{_growth(copied)} through copy-on-write: reading an inherited Python object writes "
            "to its page, and each worker makes its own copy. Keep large lists and dicts in numpy "
            "or Arrow arrays, and call gc.freeze() before the loop.",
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
    sites = sites_of(root)
    loaders = [e for e in sites if e.definition.queue == "loader" and e.definition.workers]
    loaders = [each for each in loaders if not each.definition.own]  # ours does without /dev/shm
    in_flight = sum(lanes.batch_of(e).tensor_bytes * e.definition.buffer for e in loaders)
    rooms = [Room(*numbers[:2]) for _, numbers in kept(sites, tallies.SHARED_MEMORY)]
    if loaders and rooms and symptoms.is_nearly_full(room := min(rooms), in_flight):
        yield Finding(
            "shared_memory",
            f"/dev/shm had only {size(room.free)} of {size(room.size)} free, and the workers' "
            f"batches take up to {size(round(in_flight))}. When it is full, workers die with a bus "
            "error. Enlarge it (docker run --shm-size), or lower num_workers or prefetch_factor.",
        )


def _kept_batches(root: SiteSummary, purpose: str | None) -> Iterator[Finding]:
    if any(site.definition.is_pipe and "Cache" in site.name for site in sites_of(root)):
        return
    found = max((Kept(*numbers[:8]) for _, numbers in kept([root], tallies.KEPT)), default=Kept())
    sums, definition = root.totals.sums, root.definition
    # `list(loader)` and an evaluation that collects its batches mean to keep them.
    trains = purpose == "training" or (
        purpose is None and sums.loop_ns > thresholds.NO_STEP_NS * sums.steps
    )
    are_new = definition.queue == "loader" and bool(definition.workers)
    if symptoms.keeps_batches(found, are_new, trains):
        holds = f" and {found.descriptors:,} open descriptors" * bool(found.descriptors)
        yield Finding(
            "kept_batches",
            f"The training process holds on to its batches: {size(found.size)}{holds} after "
            f"{found.steps:,} steps, about {size(found.size // found.steps)} a step. "
            "itertools.cycle(loader) does that, and then repeats them unshuffled: use "
            "`while True: yield from loader`. Otherwise find the list that collects them, and "
            "keep only a .clone() of what you need.",
        )


def _empty_shards(root: SiteSummary) -> Iterator[Finding]:
    for site in sites_of(root):
        for _, (items, shares, *_) in itertools.islice(kept([site], EMPTY_SHARD), 1):
            yield Finding(
                "empty_shard",
                f"{site.name} has fewer items ({items}) than there are workers and ranks "
                f"({shares}), so {shares - items} of them get none and idle. "
                "Split the files, or shard their rows.",
            )
