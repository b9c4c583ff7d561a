"""Which of several stages is blamed, and what would be gained, in made-up profiles."""

import re

import pytest
from made_up import (
    MS,
    STEPS,
    diagnose,
    keeping,
    loader,
    over_time,
    plus,
    process,
    queue,
    read,
    report,
    serial,
    shares,
    site,
    slow_call,
    work,
)
from pytest import approx


def verdict(sites):
    found = diagnose(sites)
    return found.starved, found.bottleneck and found.bottleneck.name, found.bound


def test_the_costliest_stage_of_a_chain_with_its_line_and_its_gain():
    sites = [
        read(work("batch", inputs=["nap"]), 80.1, 20),
        work("nap", blocked=80, each=2, inputs=["light"], function="nap", source="/code/a.py:3"),
        work("light", 0.1, each=2),
    ]
    found = diagnose(sites)
    assert verdict(sites) == (True, "nap", "blocked") and found.remedy.action == "threads"
    assert found.predict(faster={"nap": 2}) == approx(1 / (1 - 0.4), rel=0.01)
    assert found.predict(faster={"light": 100}) < 1.01
    assert 1.1 < found.predict(workers=2) < found.predict(workers=8)
    for text in ("STARVED", "nap (a.py:3) is blocked", ".parallel_map(nap"):
        assert text in report(sites)


def test_a_cheap_item_counts_as_often_as_a_step_needs_it():
    late = read(work("late", blocked=16, each=2, inputs=["early"]), 64, 0)
    assert shares(diagnose([late, work("early", blocked=48, each=12)])) == {
        ("stage", "early"): 0.75,
        ("stage", "late"): 0.25,
    }


def after_a_queue(after, behind, own, workers=None):
    """A stage on the loop's thread, which reads from a prefetch or from a pool of `workers`."""
    waited = max(0, behind / (workers or 1) - after - own)
    root = read(work("after", blocked=after, inputs=["queue"]), after + waited, own)
    if workers is None:
        ahead = queue("queue", waited, queue="prefetch", buffer=4, inputs=["behind"])
        return [root, ahead, work("behind", blocked=behind)]
    pool = queue("queue", waited, queue="pool", workers=workers, buffer=2 * workers, function="f")
    return [root, pool, work("f", blocked=behind, work_of="queue")]


def test_a_well_fed_loop_blames_nobody():
    sites = after_a_queue(0, 100, own=150)
    assert verdict(sites) == (False, None, None)
    assert "NOT STARVED" in report(sites) and "bottleneck" not in report(sites)


def test_only_work_that_delays_the_loop_is_blamed():
    assert verdict(after_a_queue(15, 20, own=20))[1] == "after"
    assert verdict(after_a_queue(15, 50, own=2))[1] == "behind"


def test_a_pool_is_judged_by_its_capacity():
    assert verdict(after_a_queue(12, 40, 0, workers=8))[1] == "after"
    found = diagnose(after_a_queue(12, 40, 0, workers=1))
    assert (found.bottleneck.name, found.remedy.next_bottleneck) == ("queue", "after")


@pytest.mark.parametrize(("source", "pool", "blamed"), [(120, 1, "source"), (1, 120, "pool")])
@pytest.mark.parametrize(("own", "waited"), [(0, 120), (60, 100)], ids=["busy", "in bursts"])
def test_a_slow_source_is_told_from_the_pool_that_it_feeds(source, pool, blamed, own, waited):
    for_source = waited * (source > pool)
    sites = [
        read(work("batch", inputs=["pool"]), waited, own),
        queue("pool", waited - for_source, each=12, queue="pool", buffer=2, inputs=["reader"]),
        work("map", blocked=pool, each=12, work_of="pool"),
        queue("reader", for_source, each=12, queue="prefetch", buffer=2, inputs=["source"]),
        work("source", blocked=source, each=12),
    ]
    assert verdict(sites)[1] == blamed


def in_a_pool(workers, waited, processes=False, **cost):
    fields = {"workers": workers, "buffer": 2 * workers, "processes": processes}
    root = read(queue("pool", waited, queue="pool", function="f", **fields), waited, 0)
    return [root, work("f", work_of="pool", **cost)]


@pytest.mark.parametrize(
    ("sites", "bound"),
    [
        (serial(0, cpu=20), "cpu"),
        (in_a_pool(4, 20, cpu=20, gil=60), "gil"),
        (in_a_pool(4, 8, cpu=1, blocked=31), "blocked"),
        (in_a_pool(4, 60, cpu=20, gil=150, no_core=40, blocked=30), "gil"),
        (in_a_pool(4, 80, cpu=7, gil=40, no_core=60, blocked=213), "blocked"),
    ],
)
def test_computing_blocking_and_the_gil_are_told_apart_on_a_busy_host_too(sites, bound):
    assert diagnose(sites).bound == bound


def test_too_few_cores_is_not_io():
    run = process(in_a_pool(8, 5, processes=True, cpu=10, no_core=28, blocked=2), cores=2)
    assert diagnose(run).bound == "cpu" and "waiting for a free core" in report(run)
    assert diagnose(run).predict(workers=16) == approx(1)


@pytest.mark.parametrize(
    ("fields", "advice"),
    [
        ({"flattens": True}, "workers=8).flatmap()"),
        ({"function": "<lambda> a.py:3"}, "parallel_map(fn,"),
        ({"function": None, "chained": False}, "DataLoader workers"),
    ],
)
def test_advice_fits_the_kind_of_pipe(fields, advice):
    assert advice in diagnose(serial(5, blocked=40, **fields)).remedy.text


def test_the_report_names_the_transform_that_a_line_ran():
    (stage,) = serial(1, cpu=10)
    plus(stage, traced_calls=10, traced_ns=100 * MS)
    run = keeping([stage], "decode", {"line:4:Blur:/a.py": (100 * MS, 0)})
    assert re.search(r"100%  a.py:4 .* \(in Blur\)", report(run))


def test_a_slow_first_batch_starves_nothing():
    sites = serial(100, cpu=0.1, first=5000)
    assert verdict(sites)[0] is False and "waiting for first batches" in report(sites)


def test_work_that_a_shuffle_moves_into_the_first_batch_is_named():
    root = read(work("shuffle", 0.01, inputs=["decode"], steps=9), 0.01, 5, first=480, steps=9)
    sites = [root, work("decode", blocked=480, each=60, steps=0)]
    assert "for decode to make the 60 items" in report(sites) and "gain little" not in report(sites)


def test_a_start_that_kept_workers_made_once_is_no_verdict():
    def epoch(boot):
        return [loader(250, cpu=1, workers=2, boot=boot, steps=9, persistent=True)]

    run = over_time(epoch(1500), epoch(0))
    assert diagnose(run).starved is False and "came only once" in report(run)


def test_workers_that_stay_open_an_iterable_dataset_again():
    def remedy(**counters):
        sites = loader(2, cpu=0.1, workers=1, boot=500, steps=9, passes=3, iterable=True)
        plus(sites[2], **counters)
        return diagnose(sites).remedy

    assert remedy(init_ns=1500 * MS).options == {"persistent_workers": True}
    assert remedy(open_ns=1500 * MS) is None


@pytest.mark.parametrize("workers", [0, 2])
def test_making_an_order_in_each_epoch_is_the_samplers_and_gets_no_workers(workers):
    sites = loader(2, cpu=0.01, workers=workers, boot=600, passes=3)
    plus(sites[3], first_ns=1800 * MS, self_ns=1800 * MS)
    found = diagnose(sites)
    assert found.starved and shares(found)["sampler", "Sampler(Photos)"] == 1
    assert found.remedy is None


@pytest.mark.parametrize(("making", "sending", "kind"), [(1, 40, "transfer"), (40, 38, "stage")])
def test_a_wait_inside_pickling_counts_only_where_it_sets_the_pace(making, sending, kind):
    sites = loader(2, blocked=40, workers=1)
    sites[1] = work("Photos", blocked=making)
    sites.append(work("send", blocked=sending, work_of="DataLoader", part="send"))
    first = diagnose(sites).causes[0]
    assert first.kind == kind and first.share > 0.9


def pinning(making, workers):
    """Pinning a batch takes 20 ms."""
    wait = max(20, making / workers) if workers else 20 + making
    sites = loader(0, blocked=making, workers=workers)
    more = (wait * STEPS * MS) - sites[0].totals.sums.wait_ns
    counters = ("wait_ns", "queue_wait_ns", "blocked_ns", "self_ns") if workers else ("wait_ns",)
    plus(sites[0], **dict.fromkeys(counters, more))
    sites[0].definition.inputs.append("pin_memory")
    return [*sites, work("pin_memory", blocked=20, relay=True)]


@pytest.mark.parametrize("workers", [0, 2])
def test_slow_pinning_is_blamed_and_no_workers_are_offered(workers):
    sites = pinning(0.1, workers)
    found = diagnose(sites)
    assert verdict(sites) == (True, "pin_memory", "blocked")
    assert "One thread pins every batch" in found.remedy.text
    assert found.predict(workers=8) < 1.1 < found.remedy.speedup


def test_slower_workers_are_blamed_and_pinning_bounds_what_more_would_gain():
    found = diagnose(pinning(80, 2))
    assert (found.bottleneck.name, found.remedy.next_bottleneck) == ("Photos", "pin_memory")
    assert found.predict(workers=16) == approx(2, rel=0.01)


def test_a_thread_whose_results_the_main_thread_only_collects_is_the_loop():
    sites = loader(10, blocked=20)
    plus(sites[0], taker_ns=3000 * MS, taker_wait_ns=2999 * MS)
    sites.append(site("train", work_of="DataLoader", part="thread", worker_starts=1))
    assert diagnose(sites).wait_fraction == approx(2 / 3)


def test_stragglers_come_worst_first_with_their_keys_and_steps():
    root = slow_call(read(work("crop", 1, inputs=["read"]), 2, 5), 90, 7, "b.jpg")
    sites = [root, slow_call(work("read", 1), 400, 3, "a.jpg")]
    assert [(e.stage, e.key, e.step, e.duration_ns) for e in diagnose(sites).stragglers] == [
        ("read", "a.jpg", 3, 400 * MS),
        ("crop", "b.jpg", 7, 90 * MS),
    ]
    assert "key a.jpg took 400 ms in read and stalled step 3" in report(sites)


def test_one_straggler_makes_no_slow_worker():
    steady, stalled = (work("decode", 30, steps=11) for _ in "ab")
    plus(slow_call(stalled, 2000), self_ns=2000 * MS)
    found = diagnose(process([steady], worker=0), process([stalled], worker=1))
    assert [each.worker for each in found.stragglers] == [1] and found.slow_workers == []


def test_a_slow_rank_is_named():
    ranks = [process(serial(0, blocked=ms), rank=n, host=str(n)) for n, ms in enumerate([5, 5, 40])]
    assert [each.rank for each in diagnose(*ranks).slow_ranks] == [2]
    assert "Slow: rank 2 takes 8.0× as long as its peers in decode" in report(*ranks)
