"""A progress bar that also says whether the loop is waiting, and for what."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from time import perf_counter
from typing import Any, TypeVar

import instrument
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.graph import registered
from datapipes.resuming.place import Place
from instrument.base.warning import describe, warn_once

T = TypeVar("T")

REFRESH_S = 0.5
WINDOW_S = 30.0  # "present" means in this window, which began at most this long ago


@functional_datapipe("progress")
class ProgressBar(Resumable[T]):
    """Shows a tqdm bar with the rate, the share of time spent waiting, and the bottleneck.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(3)).progress(desc="train", disable=True))
    [0, 1, 2]

    Put it last. While the bar shows, it keeps a summary profile of its own open.
    """

    _leaves_items_alone = True
    _free_settings = ("tqdm_options",)
    _keeps_keys = _one_for_one = True

    def __init__(self, datapipe: Iterable[T], **tqdm_options: Any) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.tqdm_options = tqdm_options

    def _open_pass(self, at: Place) -> Iterator[T]:
        return self._shown(at.input(self.datapipe), at.demand.start)

    def _shown(self, items: Iterable[T], done: int) -> Iterator[T]:
        from tqdm.auto import tqdm

        options = {"initial": done, **self.tqdm_options}
        if "total" not in options:
            with contextlib.suppress(TypeError):
                options["total"] = len(self)
        with tqdm(**options) as bar:
            if bar.disable:
                yield from items
                return
            gauge = _Gauge(registered(self).label)
            try:
                asked = refreshed = perf_counter()
                for item in items:
                    now = perf_counter()
                    gauge.waited += now - asked
                    if now - refreshed > REFRESH_S:
                        bar.set_postfix_str(gauge.read(), refresh=False)
                        refreshed = now
                    bar.update()
                    yield item
                    asked = perf_counter()
                bar.set_postfix_str(gauge.read(), refresh=False)
            finally:
                gauge.close()

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)


# A new profile for each window or epoch would leave one more journal in any profile around it.
_spare_profiles: list[instrument.Profile] = []
after_fork = _spare_profiles.clear


class _Gauge:
    def __init__(self, label: str) -> None:
        self.label, self.blamed = label, ""
        try:
            self.profile = _spare_profiles.pop()
        except IndexError:
            self.profile = instrument.profile(mode="summary")
        self._begin_window()
        self.profile.enable()

    def _begin_window(self) -> None:
        self.before = self.profile.capture()
        self.since, self.waited = perf_counter(), 0.0

    def read(self) -> str:
        from instrument.base.text import printable
        from instrument.diagnosis.results import Diagnosis

        elapsed = perf_counter() - self.since
        share = self.waited / elapsed
        try:
            for loop in reversed(Diagnosis(self.profile.capture().totals_since(self.before)).loops):
                if loop.enough_data and any(s.definition.label == self.label for s in loop.costs):
                    self.blamed = f", bottleneck {loop.culprit.name}" if loop.culprit else ""
                    share = loop.wait_fraction or 0.0
            if elapsed > WINDOW_S:
                self._begin_window()
        except Exception as error:
            warn_once("progress", f"the progress bar has no diagnosis: {describe(error)}")
        return printable(f"waiting {share:.0%}{self.blamed}")

    def close(self) -> None:
        _spare_profiles.append(self.profile.disable())
