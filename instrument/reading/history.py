"""What a process's counters were at moments in its past."""

from __future__ import annotations

import bisect
import functools
import itertools
from array import array
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from _native.journal.totals import HISTORY_COUNTERS
from instrument.reading.counters import Counters
from instrument.reading.stored_json import expect, optional


class Moment(NamedTuple):
    at: int
    ended: int  # the last outermost call before it; nothing was counted from then until `at`
    begins: str | None  # the site whose pass begins here


@dataclass(frozen=True, eq=False)
class History:
    moments: list[Moment] = field(default_factory=list)
    ended: int = 0
    columns: dict[str, dict[str, list[int]]] = field(default_factory=dict)  # by site and counter
    whole: bool = True  # if not, a counter may lack its column for want of room

    def gain(self, start_ns: int, end_ns: int, key: str, final: Counters) -> Counters:
        """What a site's counters gained in that time, on their way to `final`."""
        return self._at(end_ns, key, final).less(self._at(start_ns, key, final))

    @functools.cached_property
    def starts(self) -> dict[str | None, list[int]]:
        """By site, when its passes began."""
        found: dict[str | None, list[int]] = {}
        for moment in self.moments:
            found.setdefault(moment.begins, []).append(moment.at)
        return found

    def times_around_steps(self, key: str) -> list[int]:
        """The first and last moments, and those between which that loop is known to step."""
        known = self.columns.get(key, {})
        columns = [known[name] for name in ("first_steps", "steps") if name in known]
        times, at = [moment.at for moment in self.moments[:1] + self.moments[-1:]], 0
        for _, alike in itertools.groupby(zip(*columns, strict=True)):
            first, at = at, at + len(list(alike))
            times += [self.moments[first].at, self.moments[at - 1].at]
        return times

    def _at(self, time: int, key: str, final: Counters) -> Counters:
        """Counters are taken to have grown evenly between two moments."""
        index = bisect.bisect_right(self.moments, time, key=_time_of) - 1
        if index < 0:
            return final.less(final)
        is_last = index == len(self.moments) - 1
        until = self.ended if is_last else self.moments[index + 1].ended
        progress = _progress(time, self.moments[index].at, until)
        overall = _progress(time, self.moments[0].at, self.ended)
        columns, values = self.columns.get(key, {}), []
        for name, end in zip(HISTORY_COUNTERS, final, strict=False):
            if (column := columns.get(name)) is not None:
                before, after = column[index], end if is_last else column[index + 1]
                values.append(before + round(progress * (after - before)))
            else:
                values.append(round(end * (progress * is_last if self.whole else overall)))
        return Counters(*values, *final[len(values) :])

    def without(self, start_ns: int, end_ns: int, finals: dict[str, Counters]) -> History:
        """As if nothing had been counted in that time."""
        columns = {}
        for key in self.columns.keys() & finals.keys():
            lost = [
                self.gain(start_ns, min(max(start_ns, each.at), end_ns), key, finals[key])
                for each in self.moments
                if each.at < end_ns
            ]
            lost += [self.gain(start_ns, end_ns, key, finals[key])] * (
                len(self.moments) - len(lost)
            )
            columns[key] = {
                name: [at - getattr(gone, name) for at, gone in zip(column, lost, strict=True)]
                for name, column in self.columns[key].items()
                if name in HISTORY_COUNTERS
            }
        return History(self.moments, self.ended, columns, self.whole)

    def to_json(self) -> dict[str, Any]:
        return {
            "moments": [list(moment) for moment in self.moments],
            "ended": self.ended,
            "whole": self.whole,
            "gains": {
                key: {name: _gains(column) for name, column in columns.items()}
                for key, columns in self.columns.items()
            },
        }

    @classmethod
    def from_json(cls, value: Any) -> History:
        value = expect(value, dict, "a history")
        moments = sorted(
            map(_moment, expect(value.get("moments", []), list, "moments")), key=_time_of
        )
        columns = {
            key: {
                name: _column(gains, len(moments))
                for name, gains in expect(counters, dict, "a site's history").items()
            }
            for key, counters in expect(value.get("gains", {}), dict, "gains").items()
        }
        ended = expect(value.get("ended", 0), int, "ended")
        return cls(moments, ended, columns, expect(value.get("whole", True), bool, "whole"))

    @classmethod
    def from_journal(cls, raw: dict[str, Any], keys: list[str]) -> History:
        """`raw` is from `_native.journal.totals.parse`, and `keys` names its sites."""
        places = sorted(raw["moments"], key=lambda place: raw["moments"][place]["at"])
        moments = [
            Moment(m["at"], m["ended"], keys[m["begins"]] if 0 <= m["begins"] < len(keys) else None)
            for m in map(raw["moments"].get, places)
        ]
        columns: dict[str, dict[str, list[int]]] = {}
        for site, name, values in raw["columns"]:
            columns.setdefault(keys[site], {})[name] = [values[place] for place in places]
        ended = max((site["ended"] for site in raw["sites"]), default=0)
        return cls(moments, ended, columns, raw["history_is_whole"])


def _progress(time: int, start: int, end: int) -> float:
    return float(time > start) if end <= start else min(1.0, (time - start) / (end - start))


def _time_of(moment: Moment) -> int:
    return moment.at


def _moment(value: Any) -> Moment:
    at, ended, begins = expect(value, list, "a moment")
    return Moment(
        expect(at, int, "a moment"), expect(ended, int, "a moment"), optional(begins, str, "a pass")
    )


def _gains(column: list[int]) -> list[int]:
    return [after - before for before, after in itertools.pairwise([0, *column])]


def _column(gains: Any, length: int) -> list[int]:
    try:
        column = list(itertools.accumulate(array("q", expect(gains, list, "a counter's history"))))
    except (TypeError, OverflowError) as error:
        raise ValueError(f"a counter's history is damaged: {error}") from error
    if len(column) != length:
        raise ValueError("a counter's history has the wrong length")
    return column
