"""A thread that reads ahead."""

from __future__ import annotations

from collections.abc import Generator
from queue import SimpleQueue
from time import perf_counter_ns
from typing import Any

from _native.stages import running
from datapipes.core.pipe import Pipe, stage_of
from datapipes.pools.threads import Ended, Reading, Stoppable, Unwanted, join_threads, start_thread
from datapipes.resuming.place import Input
from instrument.api.context import Handover


def prefetch(pipe: Pipe, source: Input, size: int | str) -> Generator[Any, None, None]:
    handover, auto, owed = Handover(), None, 1  # credits; below one while the buffer shrinks
    if isinstance(size, str):
        from datapipes.pools.measuring import AutoBuffer

        size = (auto := AutoBuffer(stage_of(pipe))).size
    producer = _Producer(source, size, handover)
    ready, credits = producer.ready, producer.credits
    thread = start_thread("prefetch", producer.run, producer.stop)
    try:
        with Stoppable(pipe, ready):
            while True:
                occupancy, start = ready.qsize(), perf_counter_ns()
                entry = ready.get()
                if type(entry) is Ended:
                    running.waited(perf_counter_ns() - start)
                    if entry.error is not None:
                        raise entry.error
                    return
                running.delivered(entry[1], perf_counter_ns() - start, occupancy, entry[2])
                if not handover.is_current():
                    handover = Handover()
                if auto is None:
                    credits.put((handover, perf_counter_ns()))
                else:
                    owed += auto.delivered(entry[0], occupancy, entry[2] > 0)
                    for _ in range(owed):
                        credits.put((handover, perf_counter_ns()))
                    owed = min(0, owed) + 1
                yield entry[0]
    finally:
        entry = None  # an error's traceback leads back to this frame
        producer.stop(Unwanted())
        if auto is not None:
            auto.close()
        join_threads([thread])
        while not ready.empty():
            ready.get()


class _Producer:
    def __init__(self, source: Input, size: int, handover: Handover) -> None:
        self.source, self.size, self.handover = source, size, handover
        # A credit allows one more item, and says how and when the consumer gave it.
        self.credits: SimpleQueue[tuple[Handover, int]] = SimpleQueue()
        self.ready: SimpleQueue[Any] = SimpleQueue()
        self.reading, self.stopped = Reading(source.source), False

    def stop(self, error: BaseException) -> None:
        self.stopped = True
        self.ready.put(Ended(error))
        self.credits.put((self.handover, perf_counter_ns()))
        self.reading.stop()

    def run(self) -> None:
        try:
            self.reading.begin()
            self._fill()
        except Unwanted as error:
            self.ready.put(Ended(error.with_traceback(None)))  # its frames hold the source open
        except BaseException as error:
            self.ready.put(Ended(error))
        else:
            self.ready.put(Ended(None))

    def _fill(self) -> None:
        size, handover, credits, ready = self.size, self.handover, self.credits, self.ready
        stage = stage_of(pipe) if isinstance(pipe := self.source.source, Pipe) else None
        full_ns = held_up = 0
        handover.install()
        for item in self.source:
            ready.put((item, running.take_origin() if stage else None, full_ns))
            del item
            if held_up and stage:
                running.held_up(stage, held_up)
            size, full_ns, held_up = size - 1, 0, 0
            if size <= 0 or not credits.empty():
                start, was_full = perf_counter_ns(), credits.empty()
                (latest, given_at), size = credits.get(), size + 1
                if was_full:
                    full_ns, held_up = max(0, given_at - start), perf_counter_ns() - given_at
                if latest is not handover:
                    handover = latest
                    handover.install()
            if self.stopped:
                return
