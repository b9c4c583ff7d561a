"""Threads that are not Python's. `_thread` makes such: `threading` never hears of them."""

import _thread
import hashlib
import threading
import time

import pytest
from booking import site_of

from datapipes import IterableWrapper
from instrument import profile

BLOCK = bytes(1 << 18)  # hashing it releases the GIL


class Library:
    """Computes on a thread of its own, and keeps how long that took."""

    def __init__(self):
        self.computed_ns = 0

    def compute(self, done):
        while time.thread_time() < 0.01:
            hashlib.sha256(BLOCK)
        self.computed_ns += time.thread_time_ns()
        done.release()

    def decode(self, item):
        done = _thread.allocate_lock()
        done.acquire()
        _thread.start_new_thread(self.compute, (done,))
        while not done.acquire(timeout=0.001):  # it wakes often, as a waiter for the GIL does
            pass
        time.sleep(0.0002)


def cpu_ns(prof, name):
    sums = site_of(prof, name).totals.sums
    return sums.self_ns - sums.off_cpu_ns


@pytest.mark.parametrize("prefetch", [False, True])
def test_their_work_is_the_computing_of_the_stage_that_waits_for_it(prefetch):
    library = Library()
    pipe = IterableWrapper(range(20)).map(library.decode).named("decode")
    pipe = pipe.map(lambda item: time.sleep(0.005)).named("sleep")
    with profile() as prof:
        list(pipe.prefetch(2) if prefetch else pipe)
    assert cpu_ns(prof, "decode") > 0.6 * library.computed_ns
    assert cpu_ns(prof, "sleep") < 0.2 * library.computed_ns
    if prefetch:
        assert cpu_ns(prof, "Prefetcher") < 0.2 * library.computed_ns
    else:
        assert site_of(prof, "decode").totals.sums.gil_ns < 0.1 * library.computed_ns


def test_a_python_threads_work_is_its_own():
    stop = threading.Event()

    def compute():
        while not stop.is_set():
            hashlib.sha256(BLOCK)

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        with profile() as prof:
            list(IterableWrapper([0.01] * 20).map(time.sleep).named("sleep"))
    finally:
        stop.set()
        thread.join()
    assert cpu_ns(prof, "sleep") < 0.2 * 20 * 10e6


@pytest.mark.parametrize("prefetch", [False, True])
def test_threads_that_the_loop_leaves_at_work_do_not_make_a_sleep_computing(prefetch):
    pipe = IterableWrapper([0.01] * 40).map(time.sleep).named("sleep")
    stop, ended, block = [], _thread.allocate_lock(), bytes(1 << 25)

    def compute():
        while not stop:
            hashlib.sha256(block)
        ended.release()

    ended.acquire()
    _thread.start_new_thread(compute, ())
    try:
        with profile() as prof:
            for _ in pipe.prefetch(2) if prefetch else pipe:
                sum(range(20_000))
    finally:
        stop.append(True)
        ended.acquire()
    assert cpu_ns(prof, "sleep") < 0.4 * 40 * 10e6
