"""Each lock is held by another thread at the fork, and then needed in the child."""

from textwrap import dedent

import pytest

START = """
import os, signal, sys, threading
from datapipes import IterableWrapper

def in_a_worker(function):
    def bounded(item):
        signal.alarm(20)
        return function()

    pipe = IterableWrapper([0]).parallel_map(bounded, 1, "process", start_method="fork")
    return list(pipe)[0]

def elsewhere(function, *args):
    threading.Thread(target=function, args=args, daemon=True).start()

def hold(lock):
    held = threading.Event()
    elsewhere(lambda: (lock.acquire(), held.set(), threading.Event().wait()))
    held.wait()
"""


@pytest.fixture
def program(python):
    return lambda source: python(START + dedent(source), timeout=60)


def test_numpys_generator_and_tqdm(program):
    program("""
        import numpy, tqdm
        hold(numpy.random.get_bit_generator().lock)
        hold(tqdm.std.TqdmDefaultWriteLock.th_lock)
        assert in_a_worker(lambda: [numpy.random.randint(1) for _ in tqdm.trange(2)]) == [0, 0]
    """)


def test_standard_streams_and_a_log_that_are_blocked(program):
    program("""
        import logging, select
        (silent, _), (unread, full) = os.pipe(), os.pipe()
        sys.stdin, log = open(silent), open(full, "w")
        logging.basicConfig(stream=log)
        elsewhere(sys.stdin.readline)
        elsewhere(logging.error, "x" * (1 << 20))
        select.select([unread], [], [])

        def logs():
            os.dup2(os.open("log", os.O_CREAT | os.O_WRONLY), full)
            logging.error("from the worker")

        in_a_worker(logs)
        assert open("log").read() == "ERROR:root:from the worker\\n"
        os._exit(0)
    """)


def test_an_import_that_is_under_way(program, tmp_path):
    (tmp_path / "slow.py").write_text(
        "import __main__, os, time\n__main__.begun.set()\ntime.sleep(0.3)\nPID = os.getpid()"
    )
    program("""
        import datapipes.pools.processes
        begun = threading.Event()
        elsewhere(__import__, "slow")
        begun.wait()
        assert in_a_worker(lambda: __import__("slow").PID) == os.getpid()
    """)


def test_a_pipeline_that_runs_within_an_import(program, tmp_path):
    (tmp_path / "train.py").write_text(
        "from datapipes import IterableWrapper\n"
        "def name(item): return __import__('train').name.__name__\n"
        "pool = IterableWrapper([0]).parallel_map(name, 1, 'process', start_method='fork')\n"
        "assert list(pool.prefetch(1)) == ['name']"
    )
    program("""
        from datapipes.pools import forking
        forking.IMPORT_TIMEOUT_S = 1000
        import train
    """)


def test_a_worker_leaves_the_parents_garbage_alone(program):
    program("""
        import gc

        class Scratch:
            def __del__(self):
                os.unlink("scratch")

        gc.disable()
        open("scratch", "w").close()
        garbage = Scratch()
        garbage.cycle = garbage
        del garbage
        in_a_worker(gc.collect)
        assert os.path.exists("scratch")
    """)


def test_two_pools_do_not_fork_at_once(program):
    program("""
        import time
        from concurrent.futures import ThreadPoolExecutor
        import datapipes.pools.processes
        forking, counts = [], []

        def before():
            forking.append(1)
            time.sleep(0.05)
            counts.append(len(forking))

        os.register_at_fork(before=before, after_in_parent=forking.pop)
        with ThreadPoolExecutor(4) as threads:
            assert list(threads.map(in_a_worker, [int] * 4)) == [0] * 4
        assert counts == [1] * 4
    """)


def test_processes_are_refused_among_greenlets(python):
    source = """
        from gevent import monkey
        monkey.patch_all()
        from datapipes import IterableWrapper
        print(*IterableWrapper([-1]).parallel_map(abs, 1).prefetch(1))
        list(IterableWrapper([-1]).parallel_map(abs, 1, "process"))
    """
    ended = python(source, check=False)
    assert ended.stdout == "1\n" and "once gevent has patched" in ended.stderr
