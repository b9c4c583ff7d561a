"""`instrument.tune`."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from time import monotonic
from typing import Any

from instrument.base.text import printable
from instrument.tuning import inspection, isolation, results
from instrument.tuning.ranks import Ranks
from instrument.tuning.readers import GRACE_S
from instrument.tuning.results import Tuning
from instrument.tuning.session import Session
from instrument.tuning.sources import Source
from instrument.tuning.stand_in import StandIn


class _Over(BaseException):
    """Ends the loop, through a subclass's `except Exception`."""


def tune(
    loader: Any,
    step: Callable[[Any], object] | None = None,
    seconds: float = 30,
    *,
    progress: bool = True,
) -> Tuning:
    """Try other settings on a copy of a DataLoader for at most `seconds`, and give the best.

    `step(batch)` stands for the training step, and really runs. Without it, the result is the
    fastest way to load, which may take more workers than the loop needs.

    Settings that could change the samples are not tried, and the result's `notes` say why:

    - Another number of workers, if the dataset holds an open file or draws from a generator that no
      `worker_init_fn` seeds, or is iterable and does not divide its samples or has `drop_last`.
    - Persistent workers, if the dataset has `set_epoch`, reads its worker's seed or is changed by
      the program, or if the loader is made anew for each epoch.
    - Workers that restart, if reading changes the dataset, as a cache does.
    - Other workers and the ceiling, if loading uses a model or the step changes the dataset.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not isinstance(loader, data.DataLoader):
        raise TypeError(f"loader must be a torch DataLoader, not {type(loader).__name__}")
    if step is not None and not callable(step):
        raise TypeError(f"step must be callable, not {type(step).__name__}")
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ValueError(f"seconds must be above 0, not {seconds!r}")
    with isolation.random_state_kept(loader):
        return _Loop(loader, step, seconds, progress).run()


class _Loop:
    """Stands for the program's loop."""

    def __init__(
        self, loader: Any, step: Callable[[Any], object] | None, seconds: float, progress: bool
    ) -> None:
        deadline = monotonic() + seconds - min(GRACE_S, seconds / 10)
        self.step, self.progress = step, progress
        self.taken = self.announced = 0
        self.loader = isolation.copy_of(
            loader, lambda own: StandIn(own, self._take, lambda _: True)
        )
        inner = vars(self.loader).get("base_dataloader", self.loader)
        found = inspection.Inspection(inner, inspection.code_on_the_stack())
        if step is None:  # nothing would be left to time
            found.limits = found.limits._replace(may_load_ahead=False)
        self.session = Session(found, seconds, Ranks(), self._hear, deadline, burst=1)

    def run(self) -> Tuning:
        try:
            with contextlib.suppress(_Over):
                while True:
                    self._epoch()
        finally:
            for reader in self.session.source.readers() if self.session.source else ():
                reader.abort()
        return self.session.result()

    def _epoch(self) -> None:
        before = self.taken
        try:
            for batch in self.loader:
                if self.taken == before:
                    raise ValueError(
                        f"{type(self.loader).__name__} does not read through torch's iterators,"
                        " so its settings would take no effect"
                    )
                if self.step is not None:
                    self.step(batch)
        finally:
            # accelerate takes a loader whose epoch was cut short for the one in use.
            state = vars(self.loader).get("gradient_state")
            if state is not None and state.active_dataloader is self.loader:
                self.loader.end()
        if self.taken == before:
            raise ValueError("the loader has no batches")

    def _take(self, source: Source) -> Any:
        batch = self.session.take(source)
        self.taken += 1
        return batch

    def _hear(self, session: Session) -> None:
        search = session.search
        timed = [each for each in search.tried() if search.of(each) or search.error(each)]
        for setting in timed[self.announced :] if self.progress else ():
            self.announced += 1
            error, rate = search.error(setting), results.rate(search, setting)
            result = f"failed: {error}" if error else f"{rate:,.1f} batches a second"
            line = f"pipespan: trial {self.announced}, {setting}: {result}"
            print(printable(line), file=sys.stderr)
        if session.is_over:
            raise _Over
