"""A catalog's stages with what their counters gained in a stretch of time."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from dataclasses import replace

from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.counters import Counters
from instrument.reading.history import History
from instrument.reading.totals import Totals


class Excerpt(Catalog):
    """Histograms and slowest calls stay those of the whole run."""

    def __init__(self, whole: Catalog, during: range) -> None:
        self._whole, self.processes = whole, []
        self.sites = _Gains(whole, during)

    @property
    def whole(self) -> Catalog:
        return self._whole

    @functools.cached_property
    def stages(self) -> list[SiteSummary]:
        return [self.sites[stage.key] for stage in self._whole.stages]


class _Gains(Mapping[str, SiteSummary]):
    """A site is worked out when it is asked for, so that other loops cost nothing."""

    def __init__(self, whole: Catalog, during: range) -> None:
        self._whole, self._during = whole.sites, during
        self._made: dict[str, SiteSummary] = {}

    def __iter__(self) -> Iterator[str]:
        return iter(self._whole)

    def __len__(self) -> int:
        return len(self._whole)

    def __getitem__(self, key: str) -> SiteSummary:
        made, new, pending = self._made, [], [self._whole[key]]
        while pending:
            if (site := pending.pop()).key not in made:
                made[site.key] = self._gain(site)
                new.append(made[site.key])
                pending += [*site.inputs, *site.parts, *filter(None, [site.work])]
        for site in new:
            site.inputs = [made[each.key] for each in site.inputs]
            site.parts = [made[each.key] for each in site.parts]
            site.work = site.work and made[site.work.key]
        return made[key]

    def _gain(self, site: SiteSummary) -> SiteSummary:
        start, end, parts = self._during.start, self._during.stop, []
        for process, totals in site.by_process:
            sums = process.history.gain(start, end, site.key, totals.sums)
            timeless = replace(process, sites=[], history=History(), waits=())
            parts.append((timeless, Totals(sums, totals.histogram, totals.slowest)))
        sums = Counters.summed(totals.sums for _, totals in parts)
        return replace(site, totals=replace(site.totals, sums=sums), by_process=parts)
