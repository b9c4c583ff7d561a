"""Tries each change on the model of a loop, and chooses among them."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from instrument.diagnosis import changes, model, state, thresholds, windows
from instrument.diagnosis.advice import cures, for_loaders, for_stages
from instrument.diagnosis.advice.loaders import Loader, loader_of
from instrument.diagnosis.advice.remedies import Change, Remedy, Trial
from instrument.diagnosis.findings import is_first_pass_only
from instrument.diagnosis.measuring import OF_WORKERS, Measured
from instrument.diagnosis.model import Flow, Run
from instrument.diagnosis.prices import HIGH, LIKELY, LOW
from instrument.diagnosis.scope import ALWAYS
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import SiteSummary


class Tried(NamedTuple):
    trial: Trial
    gain: float  # for the loop itself, with what the others lose, in a longer run


class Advisor:
    """`rivals` are the same loop on the next worst ranks."""

    def __init__(self, judged: Judged, rivals: list[Judged]) -> None:
        self.judged, self.rivals = judged, rivals
        self._runs: dict[str, Run] = {}

    @functools.cached_property
    def is_silent(self) -> bool:
        """Where a finding has the advice, or no gain can be promised."""
        judged = self.judged
        if judged.cause is None or judged.hung or judged.device_is_unasked:
            return True
        crowded = judged.cause.kind == "stage" and any(state.oversubscribed(judged))
        return crowded or is_first_pass_only(judged)

    @functools.cached_property
    def culprit(self) -> SiteSummary:
        cause = self.judged.cause
        return self.judged.scope.catalog.sites[(cause and cause.site) or self.judged.root.key]

    @functools.cached_property
    def loader(self) -> Loader | None:
        site = loader_of(self.judged.root, self.culprit)
        return None if site is None else Loader(self.judged, site)

    @functools.cached_property
    def remedies(self) -> list[Remedy]:
        """Our own loader comes last, and only if it should gain more than any keywords."""
        found = self._for_the_loader_as_it_is()
        if self.is_silent or self.loader is None:
            return found
        ours = self._best(self._tried(for_loaders.own_loader(self.loader)))
        most = max((each.speedup for each in found if each.options), default=1.0)
        return [*found, ours] if ours and ours.speedup >= thresholds.WORTHWHILE * most else found

    def _for_the_loader_as_it_is(self) -> list[Remedy]:
        """Keywords are easier to try, so a cure comes before them only if sure to gain more."""
        if self.is_silent or (cause := self.judged.cause) is None:
            return []
        allowed = [each for each in self.tried if not each.trial.ruled_out]
        ready = [each for each in allowed if not each.trial.needs]
        # Over many epochs this beats doing without workers, which a short run would favour.
        keeping = [e for e in allowed if e.trial.keeps_workers and cause.kind in OF_WORKERS]
        setting = self._best(keeping) or self._best(ready + allowed)
        cure = self.loader and self._best(self._tried(cures.trials(self.loader, self.culprit)))
        if setting and cure:
            gains_more = (cure.low if setting.options else cure.speedup) > setting.speedup
            return [cure, setting] if gains_more else [setting, cure]
        last = for_stages.last_resorts(self.judged, self.culprit, cause)
        found = setting or cure or self._best(self._tried(last))
        # What loses nothing in a long run may still spare this one most of its start-up.
        harmless = (each.trial for each in ready if each.gain >= thresholds.NEARLY_AS_GOOD)
        found = found or self._best([Tried(each, self.gain(each, LOW)) for each in harmless])
        return [found] if found else []

    @functools.cached_property
    def tried(self) -> list[Tried]:
        """The settings, the plainest first."""
        return self._tried(self._trials())

    def _trials(self) -> Iterator[Trial]:
        site, kind = self.culprit, self.judged.cause and self.judged.cause.kind
        if kind == "gc":
            text = "Try gc.freeze() and gc.set_threshold(100_000) before the loop"
            yield Trial("collect_less", site, 100_000, changes.collect_less, text)
        if self.loader is not None:
            if trial := for_loaders.sharding_first(self.loader, site):
                yield trial
                return
            yield from for_loaders.trials(self.loader)
        if kind == "stage" and site.is_stage:
            yield from for_stages.trials(self.judged.measured, site, self.loader is not None)

    def _tried(self, trials: Iterable[Trial]) -> list[Tried]:
        return [Tried(each, self._gains(each, LIKELY, lasting=True)[0]) for each in trials]

    def _best(self, tried: list[Tried]) -> Remedy | None:
        """Of those that cannot lose, the first that gets nearly the most gain."""
        worthwhile = (each for each in tried if each.gain >= thresholds.WORTHWHILE)
        safe = [each for each in worthwhile if self.gain(each.trial, LOW) >= 1]
        enough = thresholds.NEARLY_AS_GOOD * max((each.gain for each in safe), default=0)
        trial = next((each.trial for each in safe if each.gain >= enough), None)
        if trial is None:
            return None
        low, likely, high = (self.gain(trial, outlook) for outlook in (LOW, LIKELY, HIGH))
        following = _next(_changed(self.judged.measured, trial.change), self.culprit.key)
        return Remedy(
            *(trial.action, trial.stage.name, trial.amount, likely, trial.text),
            next_bottleneck=following and self.judged.scope.catalog.sites[following].name,
            options=trial.options,
            low=min(low, likely),
            high=max(high, likely),
            loop_speedup=self._gains(trial, LIKELY, lasting=False)[0],
        )

    def gain(self, trial: Trial, outlook: int) -> float:
        """For the whole run."""
        return self._gains(trial, outlook, lasting=False)[1]

    def _gains(self, trial: Trial, outlook: int, lasting: bool) -> tuple[float, float]:
        """For the loop, and for the whole run."""
        judged, run = self.judged, self._run(self.judged.root.key)
        changed = _changed(judged.measured, trial.change, outlook)
        own_ns = judged.measured.accounts.total_ns
        uneven = self._unevenness(trial.change, outlook, changed)
        alone = model.gain(own_ns, run.saved_ns(changed, lasting, uneven))
        held_back = max(1.0, self._slowest_rival(trial.change, outlook) / changed.period())
        saved = own_ns * (1 - 1 / _doubted(max(min(1.0, alone), alone / held_back), outlook))
        elsewhere = 0.0
        for key, change in trial.elsewhere.items():
            theirs = _changed(judged.scope.measured(key), change, outlook)
            elsewhere += self._run(key).saved_ns(theirs, lasting)
        for_loop = model.gain(own_ns, saved + min(0.0, elsewhere))
        return for_loop, model.gain(run.total_ns, saved + elsewhere)

    def _run(self, key: str) -> Run:
        if key not in self._runs:
            is_own = key == self.judged.root.key
            self._runs[key] = (self.judged if is_own else Judged(self.judged.scope, key)).run()
        return self._runs[key]

    @functools.cached_property
    def _parts(self) -> list[Measured]:
        """The run in parts, if some of them wait far longer than others."""
        scope, root, flow = self.judged.scope, self.judged.root, self.judged.measured.flow
        if scope.during != ALWAYS or self.judged.measured.handed_on:
            return []
        threads = max(count for _, count in flow.lane.walk())
        count = thresholds.PARTS_OF_A_RUN
        fewest = max(2 * windows.fewest_steps(threads), self.judged.measured.steps // (2 * count))
        cuts = windows.windows(scope, root, fewest)
        ends = [cuts[len(cuts) * part // count].start_ns for part in range(count)] if cuts else []
        spans = list(itertools.pairwise(sorted({*ends, *(each.end_ns for each in cuts[-1:])})))
        waits = [windows.stretch(root, *span, 1.0).wait_a_step for span in spans]
        if len(waits) < 2 or max(waits) <= thresholds.UNEVEN * min(waits):
            return []
        parts = [scope.between(*span, root).measured(root.key) for span in spans]
        return parts if all(_shape(each.flow) == _shape(flow) for each in parts) else []

    def _unevenness(self, change: Change, outlook: int, changed: Flow) -> float:
        if not self._parts:
            return 1.0
        before = sum(each.steps * each.flow.period() for each in self._parts)
        after = sum(e.steps * _changed(e, change, outlook).period() for e in self._parts)
        return after / before * self.judged.measured.flow.period() / changed.period()

    def predict(self, faster: Mapping[str, float], pooled: str, workers: int | None) -> float:
        """For a step. `workers` is for the pool or DataLoader that runs the site `pooled`."""
        judged = self.judged

        def change(flow: Flow) -> None:
            changes.speed_up(flow, faster)
            if workers is not None:
                for_stages.set_workers(flow, judged, judged.scope.catalog.sites[pooled], workers)

        now = judged.measured.flow.period()
        period = _changed(judged.measured, change).period()
        period = max(period, min(now, self._slowest_rival(change, LIKELY)))
        return model.step_gain(period / now, judged.wait_fraction, judged.unexplained)

    def _slowest_rival(self, change: Change, outlook: int) -> float:
        """The other ranks' step after the same change. They spent own time waiting for this one."""
        own, periods = self.judged.measured.flow, [0.0]
        for each in self.rivals:
            flow = each.measured.flow.clone(outlook)
            if not each.measured.collective_ns:  # or that wait is out of its flow already
                flow.loop = dataclasses.replace(min(flow.loop, own.loop, key=lambda c: c.service))
            if _shape(flow) == _shape(own):
                change(flow)
            periods.append(flow.period())
        return max(periods)


def _changed(measured: Measured, change: Change, outlook: int = LIKELY) -> Flow:
    change(flow := measured.flow.clone(outlook))
    return flow


def _doubted(gain: float, outlook: int) -> float:
    power = thresholds.DOUBT_POWERS[outlook] if gain > 1 else 1
    return float(gain**power * thresholds.DOUBT_FACTORS[outlook])


def _shape(flow: Flow) -> set[str | None]:
    return {cost.site for cost in flow.costs()}


def _next(flow: Flow, changed: str) -> str | None:
    """The stage that would cost a step the most after a change, if it outweighs the loop."""
    times = [
        (cost.service / threads, cost.site)
        for lane, threads in flow.lane.walk()
        for cost in lane.costs
        if cost.site not in (None, changed) and cost.kind != "startup"
    ]
    time, site = max(times, default=(0.0, None))
    return site if time > thresholds.NEXT_BOTTLENECK * flow.period() else None
