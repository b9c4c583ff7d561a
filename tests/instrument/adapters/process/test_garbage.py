import gc
import time

from booking import site_of

import instrument
from datapipes import IterableWrapper


def test_collections_are_timed_and_are_no_samples_fault():
    def collect_now_and_then(item):
        if item % 10 == 9:
            start = time.thread_time_ns()
            gc.collect()
            computed.append(time.thread_time_ns() - start)

    heap, computed = [[n] for n in range(300_000)], []
    gc.disable()
    try:
        with instrument.profile() as prof:
            list(IterableWrapper(range(40)).map(collect_now_and_then))
    finally:
        gc.enable()
    totals = site_of(prof, "Mapper(collect_now_and_then)").totals
    sums = totals.sums
    assert sums.full_gcs == 4 and sums.full_gc_ns == sums.gc_ns > sum(computed) / 2 and heap
    assert totals.max_ns <= sums.self_ns - sums.gc_ns


def test_the_callback_is_there_only_while_a_profile_is_open():
    before = list(gc.callbacks)
    with instrument.profile():
        assert len(gc.callbacks) == len(before) + 1
    assert gc.callbacks == before
    with instrument.profile():
        gc.callbacks[:] = before
    assert gc.callbacks == before
