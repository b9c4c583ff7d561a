"""`num_workers="auto"` for one pass: it measures the steps, and watches what would be unsafe."""

from __future__ import annotations

import math
from time import perf_counter, process_time
from typing import Any

from datapipes.loading import seeding
from datapipes.loading.fetching import Fetcher
from datapipes.loading.pacing import Pace, Stretch
from datapipes.loading.passes import Lasting, Settings
from datapipes.loading.safety import Look
from datapipes.loading.samplers import Source
from datapipes.loading.watching import Watch
from datapipes.pools.budget import Claim, worker_bytes
from datapipes.pools.sizing import Room
from instrument.adapters.weighing import weigh
from instrument.base.sizes import Why

STRETCH_S, FIRST_STRETCH_S, FEWEST_STEPS = 0.1, 0.004, 4
PLAIN_LOAD_S = 0.004  # a batch that takes longer goes to workers before any step has been timed
PATIENCE_S, PATIENCE_IN_BATCHES = 10.0, 20


class Automatic:
    def __init__(
        self, settings: Settings, lasting: Lasting, fetcher: Fetcher, source: Source
    ) -> None:
        self._settings, self._lasting = settings, lasting
        self._fetcher, self._source = fetcher, source
        # Only a worker can be timed out, and only there can a thread's dataset be seeded.
        needs_workers = bool(settings.timeout) or seeding.is_beside_the_loop()
        self._pace = lasting.pace = lasting.pace or Pace(needs_workers)
        self.stay(source.obstacle)
        self._claim: Claim | None = None
        self._watch: Watch | None = None
        self._unforked: Watch | None = None
        self._began = self._ended = self._ended_cpu = self._busy = self._cpu = 0.0
        self._unsettled, self._bytes = self._pace.workers + 1, 0

    @property
    def workers(self) -> int:
        return 0 if self._lasting.obstacle else self._pace.workers

    @property
    def why(self) -> Why:
        return Why.UNSAFE if self._lasting.obstacle else self._pace.why

    @property
    def patience(self) -> float:
        """A library's locks or threads may not survive a fork."""
        is_forked = self._settings.context.get_start_method() == "fork"
        return max(PATIENCE_S, PATIENCE_IN_BATCHES * self._pace.load) if is_forked else math.inf

    @property
    def is_studying(self) -> bool:
        return self._fetcher.recipe.learnt is None and self._lasting.obstacle is None

    def usual_workers(self, batches: dict[bool, int]) -> int:
        return self._pace.latest if batches[True] >= max(1, batches[False]) else 0

    def stay(self, obstacle: str | None) -> None:
        self._lasting.obstacle = self._lasting.obstacle or obstacle

    def studied(self, made: Any, calls: int) -> None:
        """`made` are the first samples or batches, and a batch takes so many calls."""
        study, learnt = self._fetcher.study, self._fetcher.recipe.learnt
        if study is None or learnt is None:
            return
        self._fetcher.study = None
        if (unsendable := weigh(made).unsendable) is not None:
            self.stay(f"a batch holds {unsendable}, which a worker cannot send")
        suits_threads = self._fetcher.recipe.may_use_threads and not (
            study.drawn or study.depends_on_order
        )
        if suits_threads and study.obstacle is not None:
            self._lasting.has_threads = True
        else:
            self.stay(study.obstacle)
        scale = calls / (study.calls - 1)
        cpu = study.cpu * scale
        load = max(cpu, study.seconds * scale / min(calls, learnt.threads))
        if (load > PLAIN_LOAD_S or self._pace.needs_workers) and self._lasting.obstacle is None:
            self._pace.estimate(load, cpu, self._batches(), self._room())
            self._unsettled = self._pace.workers + 1

    def _batches(self) -> float:
        return math.inf if self._settings.is_persistent else self._source.length

    def _room(self) -> Room:
        claim = self._claim = self._claim or Claim()
        each = 1 + worker_bytes() * (not self._lasting.has_threads) + 2 * self._bytes
        claim.memory = each * self._pace.workers
        return Room(claim.cores_left(), claim.memory_left() // each)

    def _look(self) -> Look:
        sampler = self._source.subject
        return Look(*self._fetcher.subjects, *[sampler] * (sampler is not None))

    def before_fork(self) -> int:
        """Returns how many workers there may ever be."""
        self._watch = self._unforked = Watch((look := self._look()).state.objects)
        if self._settings.is_persistent:
            self._lasting.forked_from = look, self._watch
        return self._pace.most

    def after_launch(self) -> None:
        if self._unforked is not None:
            self._unforked.writes.after_fork()
            self._unforked = None

    @property
    def fewest_workers(self) -> int:
        """Until the epoch's last batch has been given."""
        return int(self._watch is not None and self._watch.writes.needs_a_worker)

    def is_stale(self) -> bool:
        """Have workers that stayed missed a change between epochs?"""
        look, self._watch = self._lasting.forked_from
        is_changed = self._watch is not None and self._watch.change(everywhere=True)
        return bool(is_changed or self._look().changed_since(look))

    def begin_step(self, has_pool: bool) -> bool:
        """Returns whether the workers have to go."""
        self._began = perf_counter()
        self.stay(self._fetcher.obstacle)
        if has_pool and self._watch is not None and (path := self._watch.change()) is not None:
            self.stay(f"the loop changes {path} during an epoch")
        return has_pool and bool(
            self._lasting.obstacle or not (self._pace.workers or self._pace.kept)
        )

    def look_before_fetch(self) -> Look | None:
        count = self._lasting.batches[False]
        is_due = count > 1 and count.bit_count() == 1 and self._lasting.obstacle is None
        return Look(*self._fetcher.subjects) if is_due and not self._lasting.has_threads else None

    def fetched(self, batch: Any, before: Look | None, seconds: float, cpu: float) -> None:
        if before is not None:
            self.stay(Look(*self._fetcher.subjects).against_workers(before))
            self._unsettled = max(1, self._unsettled)
        self.studied(batch, 1)
        self.worked(seconds, cpu)

    def worked(self, seconds: float, cpu: float) -> None:
        self._busy, self._cpu = self._busy + seconds, self._cpu + cpu

    def end_step(self, waited: float, from_workers: bool, size: int) -> bool:
        """Returns whether it has chosen anew."""
        if self._lasting.obstacle is not None:
            return False
        pace, now, cpu = self._pace, perf_counter(), process_time()
        step = Stretch(
            now - self._ended,
            1,
            now - self._began,
            waited,
            self._busy,
            self._cpu,
            cpu - self._ended_cpu - self._cpu * (from_workers and self._lasting.has_threads),
        )
        self._ended, self._ended_cpu, self._busy, self._cpu, self._bytes = now, cpu, 0.0, 0.0, size
        if self._unsettled or self.is_studying or from_workers != bool(pace.workers):
            self._unsettled = max(0, self._unsettled - 1)
            return False
        stretch = pace.add(step)
        shortest = FIRST_STRETCH_S if pace.why is Why.STARTING and not pace.workers else STRETCH_S
        if stretch.seconds < shortest or stretch.steps < max(FEWEST_STEPS, 2 * pace.workers):
            return False
        before, room = pace.workers, self._room()
        pace.update(self._batches(), room)
        if self._claim is not None:
            self._claim.cores = stretch.cpu / stretch.seconds
        self._unsettled = 0 if pace.workers in (before, 0) else max(before, pace.workers) + 1
        return True

    def close(self) -> None:
        self._watch = None
        self.stay(self._fetcher.obstacle)
        if self._claim is not None:
            self._claim.release()
