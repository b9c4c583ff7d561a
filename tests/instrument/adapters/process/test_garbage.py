import gc

from workloads import by_name

import instrument
from datapipes import IterableWrapper


def collect_now_and_then(item):
    if item % 10 == 9:
        gc.collect()


def test_collections_are_a_cause_and_no_samples_fault():
    heap = [[n] for n in range(300_000)]
    with instrument.profile() as prof:
        list(IterableWrapper(range(40)).map(collect_now_and_then))
    found, stage = prof.diagnose(), by_name(prof)["Mapper(collect_now_and_then)"]
    assert (found.causes[0].kind, found.remedy.action) == ("gc", "collect_less") and heap
    assert "with 4 full collections" in prof.report()
    assert stage.max_ns < stage.self_ns / 8  # each of the four took about a quarter


def test_the_callback_is_there_only_while_a_profile_is_open():
    before = list(gc.callbacks)
    with instrument.profile():
        assert len(gc.callbacks) == len(before) + 1
    assert gc.callbacks == before
    with instrument.profile():
        gc.callbacks[:] = before
    assert gc.callbacks == before
