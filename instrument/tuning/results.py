"""What tuning has found, as values and as text."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from instrument.base import text
from instrument.tuning import gains
from instrument.tuning.gains import EQUAL, Gain
from instrument.tuning.search import Search
from instrument.tuning.settings import Setting

SMALL = 1.15  # a ceiling that may be higher does not clear the loader


@dataclass(frozen=True)
class Trial:
    """All the stretches of one setting."""

    options: dict[str, Any]  # DataLoader keywords
    batches_per_second: float  # over an epoch, with its start; 0 if that is unknown
    seconds: float  # that the trial took
    error: str | None
    speedup: float | None
    noise: float | None  # None after a single stretch
    stretches: int
    loader: str = "torch"  # or "datapipes", whose DataLoader takes the same keywords


@dataclass(frozen=True)
class Tuning:
    """Gains are measured against the loader as it was. A noise is half of a 95% interval."""

    options: dict[str, Any]
    speedup: float
    noise: float
    ceiling: float | None  # the gain if loading were free
    ceiling_noise: float | None
    verdict: str
    notes: list[str]  # why something was not tried
    trials: list[Trial] = field(repr=False)
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return "\n".join(filter(None, [self._table, self.verdict, *self.notes]))

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""

        def plain(options: dict[str, Any]) -> dict[str, Any]:
            return {k: repr(v) if callable(v) else v for k, v in options.items()}

        trials = [vars(each) | {"options": plain(each.options)} for each in self.trials]
        public = {name: value for name, value in vars(self).items() if name[0] != "_"}
        return public | {"options": plain(self.options), "trials": trials}


def summarise(search: Search, worker_init_fn: Callable[[int], object] | None) -> Tuning:
    best, ceiling = search.best(), search.ceiling()
    gain, options = search.gain(best) or Gain(1, 0), best.options(worker_init_fn)
    is_cleared = ceiling is not None and best == search.own and _clears_the_loader(ceiling)
    return Tuning(
        options,
        gain.speedup,
        gain.noise,
        ceiling.speedup if ceiling else None,
        _noise(ceiling),
        _verdict(search, options, is_cleared),
        [] if is_cleared else _notes(search),
        [_trial(search, each, worker_init_fn) for each in search.tried()],
        _table(search),
    )


def _clears_the_loader(ceiling: Gain) -> bool:
    return not ceiling.is_real and ceiling.speedup + ceiling.noise < SMALL


def _is_open(gain: Gain | None) -> bool:
    return gain is not None and SMALL < gain.speedup + gain.noise < math.inf


def _noise(gain: Gain | None) -> float | None:
    return gain.noise if gain and math.isfinite(gain.noise) else None


def rate(search: Search, setting: Setting | None) -> float:
    if search.error(setting) or not (stretches := search.of(setting)):
        return 0.0
    return search.epoch.batches / gains.epoch_seconds(stretches, search.epoch)


def _trial(search: Search, setting: Setting, start: Callable[[int], object] | None) -> Trial:
    gain = search.gain(setting)
    return Trial(
        setting.options(start),
        rate(search, setting),
        sum(each.seconds for each in search.stretches if each.setting == setting),
        search.error(setting),
        gain.speedup if gain else None,
        _noise(gain),
        len(search.of(setting)),
        "datapipes" if setting.is_ours else "torch",
    )


def name(search: Search, setting: Setting | None) -> str:
    return f"{setting or 'free loading'}{' (as it is)' * (setting == search.own)}"


def _shown(gain: Gain) -> str:
    noise = f"± {gain.noise:.2f}" if math.isfinite(gain.noise) else "(timed once)"
    return f"{gain.speedup:.2f}× {noise}"


def _table(search: Search) -> str:
    rows = [["setting", "stretches", "batches a second", "gain"]]
    for setting in [*search.tried(), *[None] * bool(search.ceiling())]:
        if search.of(setting) and (gain := search.gain(setting)):
            figures = str(len(search.of(setting))), f"{rate(search, setting):,.1f}"
            rows.append([name(search, setting), *figures, _shown(gain) * (setting != search.own)])
    return f"{text.table(rows, left=(0, 3))}\n" if rows[1:] else ""


def _verdict(search: Search, options: dict[str, Any], is_cleared: bool) -> str:
    ceiling, gain = search.ceiling(), search.gain(search.best())
    free = f"Free loading would gain {_shown(ceiling)}." if ceiling else ""
    if gain and search.best() != search.own:
        keywords = ", ".join(f"{name}={value!r}" for name, value in options.items())
        verdict = f"Use DataLoader(..., {keywords}), which gains {_shown(gain)}."
    elif is_cleared:
        verdict = "The loader is not the problem: keep its settings."
    elif len(search.of(search.own)) < 2 and search.order(1.0) is not None:
        verdict = "Too few steps were timed to compare settings. Tune for longer."
    elif search.leader() != search.own or any(
        _is_open(search.gain(e)) for e in search.tried() if not e.is_ours
    ):
        verdict = "No gain was larger than its noise: keep the settings, or tune for longer."
    elif search.tried()[1:]:
        verdict = "No other setting was clearly faster: keep the settings."
    else:
        verdict = "No other setting was tried: keep the settings."
    return " ".join(filter(None, [verdict, _for_our_loader(search, gain), free]))


def _for_our_loader(search: Search, best: Gain | None) -> str:
    gain = search.gain(ours) if (ours := search.ours()) else None
    if not (ours and gain and best and gain.is_real) or gain.speedup < EQUAL * best.speedup:
        return ""
    keywords = f"num_workers={ours.workers}{', persistent_workers=True' * ours.persistent}"
    return f"With `from datapipes import DataLoader` and {keywords}, the gain is {_shown(gain)}."


def _notes(search: Search) -> list[str]:
    notes, limits, best = list(search.limits.reasons), search.limits, search.best()
    for setting in [*search.tried(), None]:
        if error := search.error(setting):
            notes.append(f"The trial of {name(search, setting)} failed: {error}")
    ceiling, gain = search.ceiling(), search.gain(best)
    leading = search.gain(leader := search.leader())
    if best != search.own and gain and leading and leading.speedup > EQUAL * gain.speedup:
        notes.append(f"It may be faster with {leader}, but that is not certain. Tune for longer.")
    if not ceiling or not gain or ceiling.speedup < SMALL * gain.speedup:
        return notes
    if untried := search.untried():
        return [*notes, f"There was no time to try {untried}. Tune for longer."]
    latest, more = search.of(best)[-1], best.with_workers(best.workers + 1)
    if best.workers < limits.most_workers and not search.has_room_for(more):
        room = f"{text.size(min(limits.shared_memory, limits.memory))} of /dev/shm and memory"
        notes.append(
            f"There is no room for more workers: a batch has {text.size(limits.batch_bytes)}, and"
            f" they may use {room}, which is half of what is free."
        )
    elif latest.workers_cpu + latest.own_cpu > limits.cores * latest.period / 2:
        notes.append("Loading keeps most cores busy. `pipespan run` shows what it spends them on.")
    return notes
