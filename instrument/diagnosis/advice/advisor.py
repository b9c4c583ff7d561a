"""Judges changes to one loop."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Mapping

from instrument.diagnosis import changes, model, state
from instrument.diagnosis.advice import remedies
from instrument.diagnosis.advice.remedies import Change, Remedy
from instrument.diagnosis.findings import is_first_pass_only
from instrument.diagnosis.model import Flow
from instrument.diagnosis.verdict import Judged


class Advisor:
    """`rivals` are the same loop on the next worst ranks."""

    def __init__(self, judged: Judged, rivals: list[Judged]) -> None:
        self.judged, self.rivals = judged, rivals

    @functools.cached_property
    def is_silent(self) -> bool:
        """Where a finding has the advice, or no gain can be promised."""
        judged = self.judged
        if judged.cause is None or judged.hung or judged.device_is_unasked:
            return True
        crowded = judged.cause.kind == "stage" and any(state.oversubscribed(judged))
        return crowded or is_first_pass_only(judged)

    @functools.cached_property
    def remedies(self) -> list[Remedy]:
        judged = self.judged
        if judged.cause is None or self.is_silent:
            return []
        run = judged.run()

        def gain(change: Change, lasting: bool) -> float:
            changed = self._changed(change)
            alone = run.gain(changed, lasting)
            held_back = max(1.0, self._slowest_rival(change) / changed.period())
            return max(min(1.0, alone), alone / held_back)

        sites = judged.scope.catalog.sites
        found = remedies.best_remedy(judged.measured, sites, judged.cause, gain)
        return [found] if found else []

    def predict(self, faster: Mapping[str, float], pooled: str, workers: int | None) -> float:
        judged = self.judged

        def change(flow: Flow) -> None:
            changes.speed_up(flow, faster)
            if workers is not None:
                site = judged.scope.catalog.sites[pooled]
                remedies.set_workers(flow, judged.measured, site, workers)

        flow = judged.measured.flow
        period = max(
            self._changed(change).period(), min(flow.period(), self._slowest_rival(change))
        )
        return model.step_gain(period / flow.period(), judged.wait_fraction, judged.unexplained)

    def _changed(self, change: Change) -> Flow:
        flow = self.judged.measured.flow.clone()
        change(flow)
        return flow

    def _slowest_rival(self, change: Change) -> float:
        """The other ranks' step after the same change. They spent own time waiting for this one."""
        own, periods = self.judged.measured.flow, [0.0]
        for each in self.rivals:
            flow = each.measured.flow.clone()
            if not each.measured.collective_ns:  # or that wait is out of its flow already
                flow.loop = dataclasses.replace(min(flow.loop, own.loop, key=lambda c: c.service))
            if _shape(flow) == _shape(own):
                change(flow)
            periods.append(flow.period())
        return max(periods)


def _shape(flow: Flow) -> set[str | None]:
    return {cost.site for cost in flow.costs()}
