"""What is known of one DataLoader, and whether it could have other keywords."""

from __future__ import annotations

import functools
from typing import Any

from instrument.base.text import size
from instrument.diagnosis import changes, choices, lanes, thresholds
from instrument.diagnosis.measuring import sums_of
from instrument.diagnosis.model import Flow
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary
from instrument.reading.evidence import LIBRARIES, LIMITS, OBSTACLE, SETTING, Limits

HELD_BY_THE_LOOP = 2  # batches: the one that it has, and the one that it is taking
USUAL_PREFETCH = 2

# Why a loader with no workers cannot have any. The braces take the obstacle's note.
_NO_WORKERS = {
    "daemon": "a daemonic process cannot start workers",
    "unsendable": "a batch holds {}, which a worker cannot send",
    "steered": "the loop changes {} during an epoch, which workers would not see",
    "position": "{} moves on as the dataset is read, and each worker would move its own copy",
}


def loader_of(root: SiteSummary, site: SiteSummary) -> SiteSummary | None:
    """The DataLoader that `site` works for."""
    sites = sorted(lanes.upstream(root) | {root}, key=lambda each: each.index)
    for loader in (each for each in sites if each.definition.queue == "loader"):
        if site is loader or site in loader.parts or site in lanes.upstream(loader):
            return loader
    return None


def notes_of(site: SiteSummary, prefix: str) -> dict[str, str]:
    """Of the tallies whose names begin so, by the rest of the name."""
    site = site.part("start") or site
    kept = (each for p, _ in site.by_process for each in p.tallies.beginning(site.key, prefix))
    return {name: tally.note for name, tally in kept}


class Loader:
    def __init__(self, loop: Judged, site: SiteSummary) -> None:
        self.loop, self.site, self.definition = loop, site, site.definition
        self.workers = site.definition.workers
        self.prefetch = site.definition.buffer // self.workers if self.workers else USUAL_PREFETCH
        self.obstacles = notes_of(site, OBSTACLE)
        self.setting = notes_of(site, SETTING).get("")
        start = sums_of(site.part("start"))
        self.epochs = max(1, start.items or loop.timings.passes)
        self.is_rebuilt = start.loaders > max(1, thresholds.MOSTLY * self.epochs)

    @functools.cached_property
    def plain(self) -> changes.Loader:
        behind = lanes.upstream(self.site)
        sharding = [each for each in behind if each.definition.shards]
        return changes.Loader(
            self.site.key,
            self.workers,
            behind=frozenset(each.key for each in behind),
            repeated=frozenset(each.key for shard in sharding for each in lanes.upstream(shard)),
            pinning=frozenset(each.key for each in self.site.inputs if each.definition.pins),
            batch=lanes.batch_of(self.site),
            epochs=self.epochs,
            forks=self.definition.start_method in (None, "fork"),
            resident_bytes=self.definition.resident,
            burst=lanes.burst_of(self.site),
            refill=self._refill(),
        )

    def _refill(self) -> tuple[float, float, float]:
        """What the first epoch computed beyond the later ones may have gone into a cache."""
        if self.workers or self.loop.later_passes is None:
            return 0, 0, 0
        later = self.loop.later_passes.measured(self.loop.root.key)
        whole, rest = (sum(c.cpu for c in e.flow.costs()) for e in (self.loop.measured, later))
        ns = max(0.0, whole - rest) * self.epochs
        return (ns, ns, ns / 2) if "cache" in self.obstacles else (ns / 2, 0, 0)

    def knows(self, keyword: str) -> bool:
        """Does whatever builds the loader let the user set this?"""
        return self.setting not in LIBRARIES or keyword in LIBRARIES[self.setting][1]

    @property
    def sizes_itself(self) -> bool:
        return self.definition.own and not choices.is_given(self.site)

    def takes(self, options: dict[str, Any]) -> bool:
        """Ours chooses how far to read ahead, and unless it was told, how many workers to have."""
        if self.sizes_itself or (self.definition.own and self.definition.iterable):
            return options.keys() == {"persistent_workers"}
        return not (self.definition.own and "prefetch_factor" in options)

    def worded(self, options: dict[str, Any]) -> str:
        form, names = LIBRARIES.get(self.setting or "", ("DataLoader({})", {}))
        shown = (name for name in options if self.knows(name))
        text = form.format(", ".join(f"{names.get(name, name)}={options[name]}" for name in shown))
        is_named = self.setting and self.setting not in LIBRARIES and ":" not in self.setting
        return f"{text}, by {self.setting}" if is_named and "num_workers" in options else text

    def change(self, options: dict[str, Any], flow: Flow) -> None:
        workers, stay = options.get("num_workers", self.workers), options.get("persistent_workers")
        if workers != self.workers:
            changes.set_loader_workers(flow, self.plain, workers, bool(stay))
        if stay and workers:
            changes.keep_workers(flow, self.plain)
        if factor := options.get("prefetch_factor"):
            changes.set_buffer(flow, self.site.key, workers * factor)

    def ruled_out(self, options: dict[str, Any]) -> str | None:
        workers, found = options.get("num_workers", self.workers), self.obstacles
        if workers and not self.workers:
            for kind in (kind for kind in _NO_WORKERS if kind in found):
                return _NO_WORKERS[kind].format(found[kind])
        if self.workers and not workers and found.keys() & {"worker_init_fn", "worker_info"}:
            return "the dataset is written to run in a worker"
        if options.get("persistent_workers") and "epochs" in found:
            return f"workers that stay would miss what {found['epochs']} changes between epochs"
        return None

    def needs(self, options: dict[str, Any]) -> tuple[str, str] | None:
        """An action's name, and what has to be done before these keywords are safe."""
        workers = options.get("num_workers", self.workers)
        if workers != self.workers and (need := self._for_a_stream(workers)):
            return "shard_for_workers", need
        if options.get("persistent_workers") and self.is_rebuilt:
            return "reuse_loader", "built once and not in each epoch"
        need = self._for_first_workers(workers) if workers and not self.workers else None
        need = need or self._room(workers, options.get("prefetch_factor") or self.prefetch)
        return ("prepare_for_workers", need) if need else None

    def _for_a_stream(self, workers: int) -> str | None:
        if max(workers, self.workers) < 2:
            return None
        if not any(each.definition.shards for each in (self.site, *lanes.upstream(self.site))):
            return "making sure that each worker yields only its own shard"
        if "drop_last" in self.obstacles and self.definition.iterable:
            return "if drop_last may then leave out other samples, as it does so in each worker"
        return None

    def _for_first_workers(self, workers: int) -> str | None:
        found = self.obstacles
        if "handle" in found and "worker_init_fn" not in found:
            return f"once each worker opens {found['handle']} for itself"
        if "generator" in found and "worker_init_fn" not in found:
            return f"with a worker_init_fn that seeds {found['generator']}"
        if "epochs" in found and self.definition.iterable:
            return f"once it is the loop and not the dataset that changes {found['epochs']}"
        if not self.plain.forks:
            return "if the dataset can be pickled and the script has a __main__ guard"
        return None

    def _room(self, workers: int, prefetch: int) -> str | None:
        batch, start = self.plain.batch, self.site.part("start") or self.site
        if self.definition.own or workers * prefetch <= self.workers * self.prefetch:
            return None
        under_way = workers * prefetch + HELD_BY_THE_LOOP + 2 * (self.plain.burst - 1)
        ranks = max(process.local_ranks or 1 for process, _ in start.by_process)
        wanted = round(thresholds.SHARED_ROOM * ranks * under_way * batch.shared_bytes)
        descriptors = round(under_way * batch.tensors) + thresholds.SPARE_DESCRIPTORS
        for limits in (Limits(*row[:2]) for row in lanes.kept_by(self.site, LIMITS)):
            if 0 < limits.shared_bytes < wanted:
                return (
                    f"once /dev/shm has {size(wanted)} free and not {size(limits.shared_bytes)} "
                    "(docker run --shm-size)"
                )
            if 0 < limits.descriptors < descriptors:
                return f"once ulimit -n is {descriptors:,} and not {limits.descriptors:,}"
        return None
