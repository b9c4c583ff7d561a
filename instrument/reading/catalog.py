"""A profile's sites across all its processes, each with one name and one place in the graph."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

from instrument.base.sizes import SIZING, largest
from instrument.reading.totals import Definition, Process, SiteTotals, Totals


@dataclass(eq=False)
class SiteSummary:
    key: str
    index: int
    name: str
    definition: Definition
    totals: Totals
    by_process: list[tuple[Process, Totals]] = field(repr=False)
    inputs: list[SiteSummary] = field(default_factory=list, repr=False)
    work: SiteSummary | None = field(default=None, repr=False)  # its workers' spans
    parts: list[SiteSummary] = field(default_factory=list, repr=False)

    @property
    def is_stage(self) -> bool:
        return self.definition.stage_id is not None

    def part(self, kind: str) -> SiteSummary | None:
        return next((each for each in self.parts if each.definition.part == kind), None)


class Catalog:
    sites: Mapping[str, SiteSummary]

    def __init__(self, processes: Iterable[Process], within: Catalog | None = None) -> None:
        """A catalog of some ranks keeps the names of the one that it is `within`."""
        self.processes = list(processes)
        found: dict[str, list[tuple[Process, SiteTotals]]] = defaultdict(list)
        for process in self.processes:
            for site in process.sites:
                found[site.key].append((process, site))

        def birth(key: str) -> tuple[int, str]:
            return min(site.definition.born for _, site in found[key]), key

        sites: dict[str, SiteSummary] = {}
        self.sites = sites
        self._names: set[str] = set()
        self._clashes: Counter[str] = Counter()
        for index, key in enumerate(sorted(found, key=birth)):
            definition = found[key][0][1].definition
            parts = [(process, site.totals) for process, site in found[key]]
            if definition.auto:
                definition = _as_sized(definition, key, parts)
            totals = Totals.merged(part for _, part in parts)
            name = within.sites[key].name if within else self._name(definition)
            sites[key] = SiteSummary(key, index, name, definition, totals, parts)
        self._connect({key: [site.caller for _, site in found[key]] for key in sites})

    @property
    def whole(self) -> Catalog:
        """Over all of the time."""
        return self

    @functools.cached_property
    def stages(self) -> list[SiteSummary]:
        return [site for site in self.sites.values() if site.is_stage]

    def _name(self, definition: Definition) -> str:
        name = label = definition.label
        if definition.stage_id is not None:
            while name in self._names:
                self._clashes[label] += 1
                name = f"{label}#{self._clashes[label] + 1}"
            self._names.add(name)
        return name

    def _connect(self, callers: dict[str, list[str | None]]) -> None:
        for site in self.sites.values():
            keys = dict.fromkeys(site.definition.inputs)
            site.inputs = [self.sites[key] for key in keys if key in self.sites]
            owner = self.sites.get(site.definition.work_of or "")
            if owner is not None and site.definition.part:
                owner.parts.append(site)
            elif owner is not None:
                owner.work = site
        # A pipe that its consumer holds in a closure, or makes on the way, shows only in calls.
        declared = {each.key for site in self.sites.values() for each in site.inputs}
        for site in self.sites.values():
            caller = next((key for key in callers[site.key] if key in self.sites), None)
            if caller is not None and self.sites[caller].definition.part == "start":
                caller = self.sites[caller].definition.work_of
            consumer = self.sites.get(caller or "")
            if site.is_stage and site.key not in declared and consumer and consumer is not site:
                consumer.inputs.append(site)


def _as_sized(definition: Definition, key: str, parts: list[tuple[Process, Totals]]) -> Definition:
    rows = [row for process, _ in parts if (row := process.tallies.numbers(key, SIZING))]
    workers, buffer, _ = largest(rows)
    if definition.own and not rows:
        return definition
    kinds = [bool(row[3]) for row in rows if len(row) > 3] or [definition.processes]
    least = 0 if definition.own else 1
    return replace(
        definition, workers=max(least, workers), buffer=max(least, buffer), processes=any(kinds)
    )
