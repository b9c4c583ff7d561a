"""The user's own threads and wrappers between a loader and the loop."""

import concurrent.futures
import ctypes
import functools
import queue
import sys
import threading
import time

import pytest
from workloads import compute, nap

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


@pytest.mark.parametrize("ahead", [by_a_target, BySubclass, by_an_executor])
def test_a_prefetch_thread_is_judged_by_the_loop_that_it_feeds(ahead):
    assert trained(lambda: ahead(loader(0.004)), 0.03).starved is False
    starved = trained(lambda: ahead(loader(0.03)), 0.01)
    assert starved.bottleneck.name == "read" and 0.3 < starved.wait_fraction < 0.8


def test_a_queue_that_cannot_be_timed_gets_no_verdict():
    found = trained(lambda: by_a_target(loader(0.02, 40), queue.SimpleQueue()), 0.025)
    assert found.starved is None and "instrument.iterate" in found.findings[0].text


def test_a_loop_that_runs_on_a_thread_is_the_loop():
    with instrument.profile() as prof, concurrent.futures.ThreadPoolExecutor() as pool:
        pool.submit(lambda: [nap(item, 0.01) for item in loader(0.02)]).result()
    assert prof.diagnose().bottleneck.name == "read"


def test_conditions_are_restored():
    before = dict(vars(threading.Condition))
    trained(lambda: by_a_target(loader()), 0)
    assert dict(vars(threading.Condition)) == before


def mixed(source):
    for item in source:
        yield nap(item, 0.03)


class Mixer:
    def __init__(self, source):
        self.source = iter(source)

    def __iter__(self):
        return self

    def __next__(self):
        return nap(next(self.source), 0.03)


def passed_on(source):
    yield from source


@pytest.mark.parametrize(
    ("wrap", "name"),
    [
        (mixed, "mixed"),
        (Mixer, "__next__"),
        (lambda source: (nap(item, 0.03) for item in source), "<genexpr>"),
        (lambda source: passed_on(mixed(passed_on(source))), "mixed"),
    ],
)
def test_a_slow_wrapper_is_found_with_its_place(wrap, name):
    found = trained(lambda: wrap(loader()), 0.01)
    assert found.starved and found.causes[0].stage.endswith(name) and found.wait_fraction < 0.85
    (text,) = [each.text for each in found.findings if each.kind == "wrapped"]
    assert "(test_around_the_loader.py:" in text


def test_a_light_wrapper_is_not_mentioned():
    found = trained(lambda: passed_on(loader()), 0.1)
    assert found.starved is False and "wrapped" not in [each.kind for each in found.findings]


def test_a_generator_that_may_be_the_loop_is_settled_by_the_line_that_is_given():
    found = trained(lambda: (compute(item, 0.02) for item in loader()), 0)
    assert found.starved is False and "instrument.iterate(...)" in found.findings[0].text
    assert trained(lambda: instrument.iterate(mixed(loader())), 0).starved


def test_a_generator_of_losses_is_the_loop():
    def losses():
        for item in loader():
            yield nap(float(item), 0.02)

    found = trained(losses, 0.005)
    assert found.starved is False and "wrapped" not in [each.kind for each in found.findings]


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
