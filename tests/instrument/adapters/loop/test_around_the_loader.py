"""The user's own threads and wrappers between a loader and the loop."""

import concurrent.futures
import ctypes
import functools
import queue
import sys
import threading
import time

import pytest
from booking import assert_sleeps, least_ns, until_main_waits
from workloads import eventually, nap

import instrument
from datapipes import IterableWrapper

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def loader(seconds=0.0, size=24):
    return IterableWrapper(range(size)).map(functools.partial(nap, seconds=seconds)).named("read")


def trained(batches, step_s):
    with instrument.profile() as prof:
        for _ in batches():
            time.sleep(step_s)
    return prof.diagnose()


def by_a_target(source, items=None):
    items = queue.Queue(4) if items is None else items

    def fill():
        for item in source:
            items.put(item)
        items.put(None)

    threading.Thread(target=fill).start()
    return iter(items.get, None)


class BySubclass(threading.Thread):
    def __init__(self, source):
        super().__init__()
        self.source, self.items = source, queue.Queue(2)
        self.start()

    def run(self):
        for item in self.source:
            self.items.put(item)
        self.items.put(None)

    def __iter__(self):
        return iter(self.items.get, None)


def by_an_executor(source):
    source = iter(source)
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        coming = pool.submit(next, source, None)
        while (item := coming.result()) is not None:
            coming = pool.submit(next, source, None)
            yield item


def in_turns(ahead, before_reading):
    """An item is read only once the loop is done with the one before."""

    def read(item):
        if item:
            eventually(lambda: len(done) == item)
            before_reading()
        return nap(item, 0.02)

    done = []
    pipe = IterableWrapper(range(10)).map(read).named("read")  # it outlives the thread
    with instrument.profile() as prof:
        for item in ahead(pipe):
            done.append(nap(item, 0.01))
    return prof.diagnose()


@pytest.mark.parametrize("ahead", [by_a_target, BySubclass, by_an_executor])
def test_a_prefetch_thread_is_timed_by_the_loop_that_it_feeds(ahead):
    found = in_turns(ahead, until_main_waits)
    sums = found.root.totals.sums
    assert sums.taker_wait_ns >= 9 * least_ns(0.02)
    assert sums.taker_ns - sums.taker_wait_ns >= 9 * least_ns(0.01)
    assert found.root.part("thread") is not None
    assert_sleeps(found, "read", 0.02)


def test_behind_a_queue_that_cannot_be_timed_the_main_thread_is_seen_to_work():
    found = in_turns(lambda source: by_a_target(source, queue.SimpleQueue()), lambda: None)
    sums = found.root.totals.sums
    assert sums.taker_ns == 0 < sums.looks_while_main_ran < sums.looks


def test_a_loop_that_runs_on_a_thread_is_the_loop():
    with instrument.profile() as prof, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: [nap(item, 0.01) for item in loader(0.02)]).result()
    found = prof.diagnose()
    assert not found.judged.measured.handed_on
    assert found.judged.accounts.own_ns >= 24 * least_ns(0.01)
    assert_sleeps(found, "read", 0.02)


def test_conditions_are_restored():
    before = dict(vars(threading.Condition))
    trained(lambda: by_a_target(loader()), 0)
    assert dict(vars(threading.Condition)) == before


def mixed(source):
    for item in source:
        yield nap(item, 0.01)


class Mixer:
    def __init__(self, source):
        self.source = iter(source)

    def __iter__(self):
        return self

    def __next__(self):
        return nap(next(self.source), 0.01)


def passed_on(source):
    yield from source


def wrappers_of(found):
    return [each for each in found.root.parts if each.definition.part == "wrapper"]


def assert_leave_the_loop_its_time(found, step_s):
    timed = [each.totals.sums for each in wrappers_of(found)]
    outside = timed[0].gaps_ns - sum(each.wrapper_ns for each in timed)
    assert outside >= timed[0].gaps * least_ns(step_s) > 0


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (mixed, "mixed"),
        (Mixer, "__next__"),
        (lambda source: (nap(item, 0.01) for item in source), "<genexpr>"),
        (lambda source: passed_on(mixed(passed_on(source))), "mixed"),
    ],
)
def test_a_slow_wrapper_is_found_with_its_place(wrap, name):
    found = trained(lambda: wrap(loader()), 0.005)
    (wrapper,) = [each for each in wrappers_of(found) if each.name.endswith(name)]
    sums = wrapper.totals.sums
    assert sums.wrapper_ns >= sums.gaps * least_ns(0.01) > 0 and not sums.gaps_with_training
    assert wrapper.definition.source.startswith(f"{__file__}:")
    assert_leave_the_loop_its_time(found, 0.005)


def test_a_light_wrapper_does_not_get_the_loops_time():
    assert_leave_the_loop_its_time(trained(lambda: passed_on(loader()), 0.01), 0.01)


def test_a_wrapper_becomes_a_stage_by_the_line_that_is_given():
    found = trained(lambda: instrument.iterate(mixed(loader())), 0)
    assert_sleeps(found, "mixed", 0.01)
    assert wrappers_of(found) == []


def test_a_generator_of_losses_is_the_loop():
    def losses():
        for item in loader():
            yield nap(float(item), 0.02)

    found = trained(losses, 0.005)
    (sums,) = [each.totals.sums for each in wrappers_of(found)]
    assert sums.gaps_with_training == sums.gaps > 0
    assert "wrapped" not in [each.kind for each in found.findings]


def test_another_profiler_keeps_its_hook():
    def hook(frame, event, argument):
        pass

    with instrument.profile():
        for item in passed_on(loader()):
            if item == 6:
                sys.setprofile(hook)
            assert item < 6 or sys.getprofile() is hook
    assert sys.getprofile() is hook
    sys.setprofile(None)


def test_no_hook_is_left_after_a_break():
    with instrument.profile():
        for item in passed_on(loader()):
            if item == 6:
                break
    assert sys.getprofile() is None


def test_a_profiler_in_c_keeps_its_hook():
    events = []
    argument = ctypes.c_void_p
    hook = ctypes.PYFUNCTYPE(ctypes.c_int, argument, argument, ctypes.c_int, argument)(
        lambda *_: events.append(0) or 0
    )
    ctypes.pythonapi.PyEval_SetProfile(hook, None)
    try:
        trained(lambda: (item for item in loader()), 0)
        events.clear()
        nap(0, 0)
        assert events
    finally:
        sys.setprofile(None)
