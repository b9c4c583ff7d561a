"""Runs one setting for a short time, and leaves no process behind."""

from __future__ import annotations

import contextlib
import multiprocessing
import signal
import statistics
import threading
from collections.abc import Callable, Iterator
from itertools import pairwise
from time import monotonic
from typing import Any

from instrument.base import machine
from instrument.diagnosis import lanes
from instrument.profiles import Profile
from instrument.tuning.search import SIZES, Outcome

GRACE_S = 0.25  # for workers to finish their batch
FEWEST_ROUNDS = 3  # of a batch from each worker


class Run:
    """`seconds` is how long to measure, and `deadline` when to give up."""

    def __init__(
        self, loader: Any, step: Callable[[Any], object] | None, seconds: float, deadline: float
    ) -> None:
        self.loader, self.step, self.seconds, self.deadline = loader, step, seconds, deadline
        self.workers, self.worker_bytes = int(loader.num_workers), 0
        self.least_free = machine.available_bytes() // 10
        self._iterator: Any = None
        if self.workers:
            vars(loader)["timeout"] = max(0.1, deadline - monotonic())

    def measure(self) -> Outcome:
        with self._cleaning_up(), Profile(mode="summary", sample_lines=False) as prof:
            if self.loader.persistent_workers:  # its later epochs are what counts
                self._epoch(until=0)
            until = monotonic() + self.seconds
            epochs = [self._epoch(until)]
            while epochs[-1][1] and monotonic() < until:
                epochs.append(self._epoch(until))
        return self._outcome(epochs, prof)

    def _epoch(self, until: float) -> tuple[list[float], bool]:
        """The time of its start, of each step's end and of its end, and whether it was whole."""
        times, checked = [monotonic()], 0.0
        fewest = 1 + FEWEST_ROUNDS * max(1, self.workers) if until else 1
        self._iterator = iter(self.loader)
        for batch in self._iterator:
            if self.step is not None:
                self.step(batch)
            del batch
            times.append(now := monotonic())
            if now > checked + 0.1:
                checked = now
                if machine.available_bytes() < self.least_free:
                    raise MemoryError("the trial was stopped, as memory ran short")
            # The first batch's wait does not count towards the time to measure.
            is_enough = len(times) > fewest and now > until + (times[1] - times[0]) * bool(until)
            if is_enough or now + (now - times[-2]) > self.deadline:
                for worker in getattr(self._iterator, "_workers", ())[:1]:
                    self.worker_bytes = machine.dirty_bytes(worker.pid)[0]
                return times, False
        return [*times, monotonic()], True

    @contextlib.contextmanager
    def _cleaning_up(self) -> Iterator[None]:
        before = set(multiprocessing.active_children())
        try:
            yield
        except RuntimeError as error:
            if str(error).startswith("DataLoader worker"):  # from a signal, but no interrupt
                raise RuntimeError(str(error)) from None
            raise
        finally:
            with _deaths_unheard():
                iterator, self._iterator = self._iterator, None
                workers = getattr(iterator, "_workers", None)
                if workers is None and self.workers:  # it has failed while they were started
                    workers = set(multiprocessing.active_children()) - before
                _stop(iterator, list(workers or ()))

    def _outcome(self, epochs: list[tuple[list[float], bool]], prof: Profile) -> Outcome:
        whole = [times for times, is_whole in epochs if is_whole]
        times = whole[0][:-1] if whole else epochs[0][0]
        if len(times) < 2:
            raise ValueError("the loader has no batches")
        # Workers deliver together, so whole rounds are timed.
        size = max(1, self.workers)
        rounds = times[1::size][1:] if len(times) > 1 + 3 * size else times[1::size]
        period = (times[-1] - times[0]) / (len(times) - 1)
        if len(rounds) > 1:
            period = (rounds[-1] - rounds[0]) / (size * (len(rounds) - 1))
        first = times[1] - times[0]
        if whole:
            batches, seconds = (
                len(times) - 1,
                statistics.median(each[-1] - each[0] for each in whole),
            )
        else:
            batches = _length(self.loader) or 10_000
            seconds = first + max(0, batches - size) * period
        startup = max(0.0, 1 - batches * period / seconds) if self.workers else 0.0
        gaps = [later - earlier for earlier, later in pairwise(times[1:])] or [period]
        return _explained(prof, self.workers)._replace(
            rate=batches / seconds,
            startup=startup,
            is_uneven=max(gaps) > 2.5 * size * period,
            worker_bytes=self.worker_bytes or machine.anonymous_bytes() // 8,
        )


def _length(loader: Any) -> int | None:
    try:
        return len(loader)
    except (TypeError, NotImplementedError):
        return None


def _explained(prof: Profile, workers: int) -> Outcome:
    loop = next(
        (
            each
            for each in prof.diagnose().loops
            if each.root and each.root.definition.queue == "loader"
        ),
        None,
    )
    if loop is None or loop.root is None or loop.judged is None or not loop.enough_data:
        return Outcome(0, wait=1)
    batch, judged = lanes.batch_of(loop.root), loop.judged
    return Outcome(
        0,
        wait=sum(judged.accounts.waits.values()) / (judged.accounts.total_ns or 1),
        gains={size: loop.predict(workers=size) for size in SIZES if size not in (0, workers)},
        moves_more_than_it_makes=any(e.kind in ("transfer", "startup") for e in loop.causes[:1]),
        has_library_threads=any(each.kind == "oversubscribed" for each in loop.findings),
        batch_bytes=round(batch.tensor_bytes + batch.pickled_bytes),
    )


@contextlib.contextmanager
def _deaths_unheard() -> Iterator[None]:
    """torch's SIGCHLD handler raises wherever the main thread is."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            stack.callback(
                signal.signal, signal.SIGCHLD, signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            )
        yield


def _stop(iterator: Any, workers: list[Any]) -> None:
    """torch waits five seconds for each busy worker, and takes its own SIGTERM for a clean exit."""

    def terminate() -> None:
        for worker in workers:
            worker.terminate()

    timer = threading.Timer(GRACE_S, terminate)
    timer.start()
    try:
        if hasattr(iterator, "_shutdown_workers"):
            iterator._shutdown_workers()
    finally:
        timer.cancel()
        timer.join()
        terminate()
        for worker in workers:
            worker.join(1)
            worker.kill()
            worker.join()
