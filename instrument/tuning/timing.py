"""Times one stretch of a running loop."""

from __future__ import annotations

import operator
import sys
import threading
from time import monotonic, thread_time
from typing import Any

from _native.system.errors import pass_on_interrupt
from instrument.base import machine
from instrument.base.warning import describe
from instrument.tuning import stretches
from instrument.tuning.readers import Reader, Usage
from instrument.tuning.search import Order
from instrument.tuning.settings import Setting
from instrument.tuning.sources import Source, Streamed
from instrument.tuning.stretches import Rhythm, Stretch

MEMORY_CHECK_S = 0.25


class Timing:
    """If a trial fails, the loop gets the rest of its batches from the loader as it is."""

    def __init__(self, source: Source, order: Order, burst: int, is_whole: bool) -> None:
        self.source, self.setting, self.count = source, order.setting, order.batches
        self.rhythm = Rhythm(order.setting.workers if order.setting else 0, burst)
        self.is_whole = is_whole  # it is all of an epoch
        self.taken = 0
        self.error: str | None = None
        self._reader: Reader | None = None
        self._arrivals, self._waits = list[float](), list[float]()
        self._cpu, self._scheduled = 0.0, _scheduled()
        self._marks = self.rhythm.window(self.count) or ()
        self._made = self._began = self._checked = monotonic()
        self._least_free = machine.available_bytes() // 10
        self._first_batch: str | None = None
        self._checks_shares = False

    def open(self, patience: float, is_kept: bool, batches_differ: bool) -> None:
        assert self.setting is not None
        is_own, source = self.setting == self.source.own, self.source
        self._checks_shares = (
            batches_differ
            and isinstance(source, Streamed)
            and not is_own
            and self.setting.workers > 1
        )
        try:
            self._reader = reader = source.open(self.setting, None if is_own else patience)
            if self.setting.persistent and not is_kept and not reader.taken:
                source.warm(reader)
            self._began = reader.began
        except Exception as error:
            self._fail(error)

    def hold(self, room: int, filler: Setting, patience: float) -> None:
        try:
            self.source.hold(self.count, room, filler, patience)
        except Exception as error:
            self._fail(error)
        if len(self.source.held) < self.count and not self.rhythm.window(len(self.source.held)):
            is_cut_by_the_end = self.source.length is not None
            self.error = self.error or (
                None if is_cut_by_the_end else "too few batches fit in memory"
            )
        self._marks = self.rhythm.window(len(self.source.held)) or ()
        self._began = monotonic()

    def _fail(self, error: Exception) -> None:
        pass_on_interrupt(error)
        if self.setting == self.source.own:
            raise error
        self.error = describe(error).strip().rpartition("\n")[2]
        self.source.abort()

    def take(self) -> Any:
        self.taken += 1
        if self.error or (self.setting is None and not self.source.held):
            return self.source.take()
        began, cpu = monotonic(), thread_time()
        try:
            self._check_memory(began)
            batch = self.source.take()
        except StopIteration:
            raise
        except Exception as error:
            self._fail(error)
            return self.source.take()
        if self._reader is not None and self.source.reader is not self._reader:
            return batch  # a stream has begun again
        self._waits.append(monotonic() - began)
        self._cpu += thread_time() - cpu
        if len(self._arrivals) in self._marks:
            _wait_for_the_device()
        self._arrivals.append(monotonic() - self._began)
        if self._checks_shares and self.taken <= 2:
            self._check_shares(repr(batch))
        return batch

    def _check_memory(self, now: float) -> None:
        if now > self._checked + MEMORY_CHECK_S:
            self._checked = now
            if machine.available_bytes() < self._least_free and self.setting != self.source.own:
                raise MemoryError("the trial was stopped, as memory ran short")

    def _check_shares(self, batch: str) -> None:
        """A dataset may ask for its worker's number, and still not divide its samples."""
        if batch == self._first_batch:
            self._fail(ValueError("two workers gave the same batch"))
        self._first_batch = batch

    def leave_out(self, seconds: float) -> None:
        self._began += seconds

    def finish(self, step: float, is_kept: bool) -> Stretch:
        """With no `batches` if it was too short to say anything."""
        reader, count = self._reader, len(self._arrivals)
        usage = reader.usage() if reader and not self.error else Usage()
        closing = monotonic()
        is_at_end = self.source.is_at_end()
        if is_at_end:
            self.source.end()
        else:
            self.source.close()
        now = monotonic()
        if self.error or not (self.rhythm.window(count) or (count and self.is_whole)):
            return Stretch(self.setting, seconds=now - self._made, error=self.error)
        found = stretches.timed(self.setting, self.rhythm, self._arrivals, self._waits, step)
        # On a busy host, the wait for a core would pass for I/O, which more workers could hide.
        ran, queued = map(operator.sub, _scheduled(), self._scheduled)
        startup = 0.0
        if reader is not None and not is_kept:
            startup = found.startup + self.source.missed_startup(reader, self._arrivals[0])
            if not reader.setting.persistent:
                # Midway, workers first finish their batches, so their start stands for their stop.
                startup += now - closing if is_at_end else min(now - closing, reader.opening_s)
        return found._replace(
            startup=max(0.0, startup),
            own_cpu=self._cpu / count * (1 if self.rhythm.workers else 1 + queued / max(1, ran)),
            workers_cpu=usage.cpu / max(count, reader.taken if reader else 0),
            has_library_threads=usage.other_threads_cpu
            > max(usage.cpu / 3, self._arrivals[-1] / 10),
            worker_bytes=usage.worker_bytes or machine.anonymous_bytes() // 8,
            seconds=now - self._made,
        )


def _scheduled() -> tuple[int, int]:
    return machine.thread_times().get(threading.get_native_id(), (0, 0))


def _wait_for_the_device() -> None:
    """Or the host's clock would miss the steps that it has only queued."""
    if threading.current_thread() is not threading.main_thread():  # the device is a thread's own
        return
    torch, jax = sys.modules["torch"], sys.modules.get("jax")
    for device in (torch.cuda, getattr(torch, "xpu", None)):
        if device is not None and device.is_initialized():
            device.synchronize()
    if torch.backends.mps.is_available():
        torch.mps.synchronize()
    if jax is not None and sys.modules["jax._src.xla_bridge"].backends_are_initialized():
        jax.block_until_ready(jax.live_arrays())
