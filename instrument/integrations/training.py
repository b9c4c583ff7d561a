"""What the trainers' callbacks share."""

from __future__ import annotations

import json
import sys
import time
from collections import Counter
from types import SimpleNamespace
from typing import Any

from instrument.base.warning import describe, warn_once
from instrument.diagnosis.metrics import Meter
from instrument.profiles import Profile

PATIENCE_S = 5.0  # for the other ranks' totals; they may have no such callback
_runs: Counter[str] = Counter()


class Recording:
    """One profile for each run of training. `profile` stays, to be exported afterwards."""

    def __init__(self, **options: Any) -> None:
        """`options` are those of `instrument.profile`. By default it keeps only totals."""
        self.options = {"mode": "summary", **options}
        self.profile = Profile(**self.options)
        self._is_on = False
        self._meter, self._finder = Meter(), Meter()
        self._is_finding = False

    def __getstate__(self) -> dict[str, Any]:
        return {"options": self.options}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Recording.__init__(self, **state["options"])

    def _begin(self) -> None:
        self.profile.disable()  # the last run may have ended in an error
        self.profile, self._is_on = Profile(**self.options).enable(), True
        self._meter, self._finder = Meter(), Meter()

    def _training_goes_on(self) -> None:
        """An epoch begins or a validation has ended: the next loop to run is the training's."""
        if self._is_on:
            self.profile._read(self._finder)
            self._is_finding = True

    def _stepped(self) -> None:
        if self._is_on and self._is_finding and (loop := self.profile._read(self._finder).loop):
            self._meter.loops.add(loop)
            self._is_finding = False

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
            whole = _with_other_ranks(self.profile) if gather else self.profile
            if is_first_rank:
                print(whole.report(), flush=True)
        except Exception as error:
            warn_once("verdict", f"there is no verdict on this run: {describe(error)}")


def _with_other_ranks(profile: Profile) -> Profile:
    """Through the process group's store, as a collective call would hang if one rank missed it."""
    from instrument.reading.capture import Capture
    from instrument.reading.totals import Process

    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized():
        return profile
    _runs["ended"] += 1
    store, processes = c10d._get_default_store(), profile.capture().processes
    keys = [f"pipespan/totals/{_runs['ended']}/{n}" for n in range(c10d.get_world_size())]
    if rank := c10d.get_rank():
        store.set(keys[rank], json.dumps([each.to_json() for each in processes]))
        return profile
    deadline = time.monotonic() + PATIENCE_S
    while keys[1:] and not store.check(keys[1:]) and time.monotonic() < deadline:
        time.sleep(0.02)
    for key in (key for key in keys[1:] if store.check([key])):
        processes += map(Process.from_json, json.loads(store.get(key)))
    source: Any = SimpleNamespace(processes=processes)
    return Profile.from_capture(Capture([source]))
