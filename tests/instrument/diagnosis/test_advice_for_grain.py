import pytest
from made_up import diagnose, process, queue, read, report, shares, slow_call, work

THREADS, PROCESSES = "ReadOptions(num_threads={})", "mp_prefetch({})"
SETTINGS = {"threads_setting": THREADS, "processes_setting": PROCESSES}
LONG = {"steps": 10_000}  # so that spawning workers pays


def pool(wait, *stages, workers, size=LONG, **fields):
    """A loop of 1 ms a step, over a pool whose workers run these stages."""
    fields = {"queue": "pool", "workers": workers, "buffer": 500} | (fields or SETTINGS)
    worker = work("worker", work_of="pool", inputs=[each.key for each in stages], **size)
    return [read(queue("pool", wait, **size, **fields), wait, 1, **size), worker, *stages]


def test_blocked_readers_get_more_threads():
    remedy = diagnose(pool(7, work("source", blocked=16, **LONG), workers=2)).remedy
    assert (remedy.action, remedy.text) == ("threads", "Try ReadOptions(num_threads=16)")
    assert remedy.speedup == pytest.approx(8, rel=0.05)


def test_blocked_reading_with_no_threads_gets_some():
    root = read(work("reader", inputs=["source"], **SETTINGS), 4, 1)
    assert diagnose([root, work("source", blocked=4)]).remedy.text == f"Try {THREADS.format(4)}"


def contended(size):
    stages = work("shuffle", 0.01, gil=140, **size), work("decode", 10, gil=10, **size)
    return process(pool(9, *stages, workers=16, size=size), cores=4)


def test_the_wait_for_the_gil_goes_to_the_stage_that_holds_it():
    found = diagnose(contended(LONG))
    assert found.bottleneck.name == "decode"
    assert (found.remedy.action, found.remedy.text) == ("processes", "Try mp_prefetch(4)")
    assert 3 < found.remedy.speedup < 4


def test_so_does_the_consumers_and_what_looks_like_blocking_in_bookkeeping():
    shuffle = work("shuffle", 0.01, blocked=40, never_blocks=True)
    sites = pool(1, shuffle, work("decode", 10, gil=10), workers=16, size={})
    sites[0] = queue("pool", 1, queue="pool", workers=16, buffer=500, **SETTINGS)
    found = diagnose([read(work("batch", 0.1, blocked=4, gil=4, inputs=["pool"]), 9.1, 1), *sites])
    assert shares(found)["stage", "decode"] > 0.9


@pytest.mark.parametrize(("ms", "named"), [(300, []), (900, ["7"])])
def test_a_long_turn_in_the_queue_for_the_gil_is_no_straggler(ms, named):
    stage = slow_call(work("decode", 1, gil=20, **LONG), ms, key="7")
    assert [each.key for each in diagnose(pool(9, stage, workers=16)).stragglers] == named


def test_a_short_run_would_not_earn_the_start_of_processes():
    assert diagnose(contended({"steps": 100})).remedy is None


@pytest.mark.parametrize(("cores", "advice"), [(8, "Try mp_prefetch(8)"), (2, "in full use")])
def test_busy_workers_get_more_processes_while_there_are_cores(cores, advice):
    fields = {"processes": True, "processes_setting": PROCESSES}
    sites = pool(9, work("decode", 20, **LONG), workers=2, **fields)
    assert advice in report(process(sites, cores=cores))
