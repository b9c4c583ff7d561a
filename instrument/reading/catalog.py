"""A profile's sites across all its processes, each with one name and one place in the graph."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from instrument.reading.totals import Definition, Process, SiteTotals, Totals


@dataclass(eq=False)
class Site:
    key: str
    index: int
    name: str
    definition: Definition
    totals: Totals
    by_process: list[tuple[Process, Totals]] = field(repr=False)
    inputs: list[Site] = field(default_factory=list, repr=False)
    work: Site | None = field(default=None, repr=False)  # its workers' spans

    @property
    def is_stage(self) -> bool:
        return self.definition.stage_id is not None


class Catalog:
    def __init__(self, processes: Iterable[Process]) -> None:
        found: dict[str, list[tuple[Process, SiteTotals]]] = defaultdict(list)
        for process in processes:
            for site in process.sites:
                found[site.key].append((process, site))

        def birth(key: str) -> tuple[int, str]:
            return min(site.definition.born for _, site in found[key]), key

        self.sites: dict[str, Site] = {}
        self._names: set[str] = set()
        self._clashes: Counter[str] = Counter()
        for index, key in enumerate(sorted(found, key=birth)):
            definition = found[key][0][1].definition
            parts = [(process, site.totals) for process, site in found[key]]
            totals = Totals.merged(part for _, part in parts)
            self.sites[key] = Site(key, index, self._name(definition), definition, totals, parts)
        self._connect({key: [site.caller for _, site in found[key]] for key in self.sites})
        self.stages = [site for site in self.sites.values() if site.is_stage]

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
            if site.definition.work_of in self.sites:
                self.sites[site.definition.work_of].work = site
        # A pipe that its consumer holds in a closure, or makes on the way, shows only in calls.
        declared = {each.key for site in self.sites.values() for each in site.inputs}
        for site in self.sites.values():
            caller = next((key for key in callers[site.key] if key in self.sites), None)
            if site.is_stage and site.key not in declared and caller not in (None, site.key):
                self.sites[caller].inputs.append(site)
