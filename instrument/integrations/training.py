"""What the trainers' callbacks share."""

from __future__ import annotations

import json
import logging
import sys
import time
from collections import Counter
from types import SimpleNamespace
from typing import Any

from instrument.base.text import printable
from instrument.base.warning import describe, warn_once
from instrument.diagnosis.metrics import Meter
from instrument.profiles import Profile

PATIENCE_S = 5.0  # for the other ranks' totals; they may have no such callback
# Wrong data is looked for at this step of the first epochs and at each fourfold one, then at times.
FIRST_CHECK, CHECKED_EPOCHS, CHECK_EVERY_S = 8, 4, 300.0
MOST_RANKS_CHECKED = 16  # while the job runs
_runs: Counter[str] = Counter()


class Recording:
    """One profile for each run of training. `profile` stays, to be exported afterwards."""

    _logger = "pipespan"  # the trainer's own

    def __init__(self, **options: Any) -> None:
        """`options` are those of `instrument.profile`. By default it keeps only totals."""
        self.options = {"mode": "summary", **options}
        self.profile = Profile(**self.options)
        self._is_on = False
        self._meter, self._finder = Meter(), Meter()
        self._is_finding = False
        self._checks = _Checks()

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recording.__init__(self, **state["options"])

    def _begin(self) -> None:
        self.profile.disable()  # the last run may have ended in an error
        self.profile, self._is_on = Profile(**self.options).enable(), True
        self._meter, self._finder, self._checks = Meter(), Meter(), _Checks()

    def _epoch_begins(self) -> None:
        self._checks.begin_epoch()
        self._training_goes_on()

    def _training_goes_on(self) -> None:
        """An epoch begins or a validation has ended: the next loop to run is the training's."""
        if self._is_on:
            self.profile._read(self._finder)
            self._is_finding = True

    def _stepped(self) -> None:
        if self._is_on and self._is_finding and (loop := self.profile._read(self._finder).loop):
            self._meter.loops.add(loop)
            self._is_finding = False
        if self._is_on and self._checks.is_due():
            try:
                self._log_wrong_data()
            except Exception as error:
                warn_once("checks", f"wrong data is not logged: {describe(error)}")

    def _log_wrong_data(self) -> None:
        """Once for each kind, by the first rank. It has what the others sent last."""
        whole = _with_other_ranks(self.profile, patience_s=0, most=MOST_RANKS_CHECKED)
        for finding in whole.diagnose().findings if whole is not None else ():
            if finding.affects == "data" and finding.kind not in self._checks.logged:
                self._checks.logged.add(finding.kind)
                logging.getLogger(self._logger).warning(
                    "pipespan found wrong data (%s): %s", finding.kind, printable(finding.text)
                )

    def _metrics(self) -> dict[str, float]:
        """Those of the training loop, if it has taken anything since the last."""
        if not self._is_on:
            return {}
        reading = self.profile._read(self._meter)
        return reading.flat() if reading.steps else {}

    def _end(self, is_first_rank: bool, gather: bool = True) -> None:
        if not self._is_on:
            return
        self._is_on = False
        self.profile.disable()
        try:
            _runs["ended"] += gather
            whole = _with_other_ranks(self.profile, PATIENCE_S) if gather else self.profile
            if is_first_rank and whole is not None:
                print(whole.report(), flush=True)
        except Exception as error:
            warn_once("verdict", f"there is no verdict on this run: {describe(error)}")


class _Checks:
    """When to look for wrong data, which takes a whole diagnosis."""

    def __init__(self) -> None:
        self.logged: set[str] = set()
        self.epochs = self.steps = 0
        self.due, self.last_at = FIRST_CHECK, time.monotonic()

    def begin_epoch(self) -> None:
        self.epochs += 1
        if self.epochs <= CHECKED_EPOCHS or self.epochs.bit_count() == 1:
            self.steps, self.due = 0, FIRST_CHECK

    def is_due(self) -> bool:
        self.steps += 1
        if self.steps < self.due and time.monotonic() < self.last_at + CHECK_EVERY_S:
            return False
        self.due, self.last_at = max(self.due, 4 * self.steps), time.monotonic()
        return True


def _with_other_ranks(
    profile: Profile, patience_s: float, most: int | None = None
) -> Profile | None:
    """Through the process group's store, as a collective call would hang if one rank missed it.

    None on all ranks but the first. Only the `most` first take part, if that is given.
    """
    from instrument.reading.capture import Capture
    from instrument.reading.totals import Process

    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return profile
    folder = f"pipespan/{'totals' if most is None else 'so far'}/{_runs['ended']}"
    keys = [f"{folder}/{n}" for n in range(c10d.get_world_size())][:most]
    if (rank := c10d.get_rank()) >= len(keys):
        return None
    store, processes = c10d._get_default_store(), profile.capture().processes
    if rank:
        store.set(keys[rank], json.dumps([each.to_json() for each in processes]))
        return None
    deadline = time.monotonic() + patience_s
    while keys[1:] and time.monotonic() < deadline and not store.check(keys[1:]):
        time.sleep(0.02)
    for key in (key for key in keys[1:] if store.check([key])):
        processes += map(Process.from_json, json.loads(store.get(key)))
    source: Any = SimpleNamespace(processes=processes, batches=lambda catalog: ())
    return Profile.from_capture(Capture([source]))
