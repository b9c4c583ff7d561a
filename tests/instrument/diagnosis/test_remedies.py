"""The advice for made-up profiles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from made_up import (
    MS,
    diagnose,
    loader,
    plus,
    process,
    queue,
    read,
    report,
    serial,
    slow_call,
    work,
)
from pytest import approx

FOREIGN = {"function": None, "chained": False, "is_pipe": False}


def advice(sites, cores=8):
    remedy = diagnose(process(sites, cores=cores)).remedy
    return remedy and (remedy.action, remedy.amount)


def pool(ms, workers, processes=False, **cost):
    fields = {"workers": workers, "buffer": 2 * workers, "processes": processes}
    root = queue("pool", ms - 1, queue="pool", function="decode", **fields)
    return [read(root, ms - 1, 1), work("decode", work_of="pool", **cost)]


@pytest.mark.parametrize(
    ("sites", "cores", "expected"),
    [
        (serial(5, blocked=40), 2, ("threads", 8)),
        (serial(5, cpu=40), 4, ("processes", 4)),
        (serial(20, blocked=10, function=None), 4, ("prefetch", 2)),
        (serial(1, cpu=40, function=None, chained=False), 4, ("faster", 2)),
        (serial(1, cpu=40, **FOREIGN), 4, None),
        (pool(20, 2, blocked=40), 2, ("threads", 32)),
        (pool(40, 4, cpu=40, gil=120), 4, ("processes", 4)),
        (pool(20, 2, cpu=40), 4, ("threads", 4)),
        (pool(20, 2, True, cpu=40), 2, None),
        (loader(5, cpu=40), 4, ("loader_workers", 4)),
        (loader(5, cpu=40), 64, ("loader_workers", 8)),
        (loader(5, blocked=40), 2, ("loader_workers", 8)),
        (loader(5, cpu=40, workers=2), 2, None),
        (loader(5, cpu=40, shards=False), 4, ("shard_for_workers", 4)),
        (loader(40, cpu=10, shards=False), 4, ("loader_workers", 1)),
        (loader(5, cpu=0.1, sampler=20), 8, None),
        (loader(5, cpu=1, workers=2, receive=20), 8, ("fewer_workers", 0)),
        (loader(5, cpu=1, workers=2, start=900, passes=3), 8, ("persistent_workers", 2)),
        (loader(1, cpu=2, steps=5), 8, None),  # starting them would take longer than all of it
    ],
)
def test_the_remedy_fits_the_cause(sites, cores, expected):
    assert advice(sites, cores) == expected


def test_a_remedy_has_its_keywords_and_its_gain():
    remedy = diagnose(process(loader(5, cpu=40, steps=1000), cores=4)).remedy
    assert (remedy.options, remedy.text) == ({"num_workers": 4}, "Try DataLoader(num_workers=4)")
    assert remedy.speedup == approx(4.5 / 1.07, rel=0.02)  # side by side, work takes longer
    assert 1 < remedy.low < remedy.speedup < 4.5 < remedy.high < 1.7 * remedy.low
    assert diagnose(loader(5, cpu=40, shards=False)).remedy.options == {}


def test_short_epochs_get_workers_that_stay():
    options = diagnose(loader(2, cpu=8, steps=20, passes=20)).remedy.options
    assert options == {"num_workers": 4, "persistent_workers": True}


def test_workers_that_stay_are_not_advised_again():
    sites = loader(5, blocked=40, workers=2, passes=3, persistent=True)
    assert diagnose(sites).remedy.options == {"num_workers": 8}


def test_a_loader_that_is_built_in_each_epoch_has_to_be_kept_first():
    sites = loader(5, cpu=1, workers=2, start=900, passes=3)
    plus(sites[2], loaders=2)
    remedy = diagnose(sites).remedy
    assert (remedy.action, remedy.options) == ("reuse_loader", {}) and "built once" in remedy.text


@pytest.mark.parametrize(
    ("contents", "advised", "described"),
    [
        ({"tensors": 113}, "packing a batch's 113 tensors", "each has 113 tensors"),
        ({"pickled_bytes": 5e7}, "returning tensors", "of arrays or text to pickle"),
        ({"objects": 1e6}, "returning tensors", "1,000,000 Python objects"),
    ],
)
def test_a_batch_that_is_slow_to_send_is_packed(contents, advised, described):
    sites = loader(5, cpu=40, workers=8, receive=40)
    plus(sites[0], weighed=1, **contents)
    assert advice(sites) == ("pack", 4) and advised in report(sites) and described in report(sites)


def test_work_before_the_sharding_point_is_moved_behind_it():
    sites = loader(5, cpu=160, workers=4, shards=False)
    sites[4].definition.inputs = ["shard"]
    sites.append(work("shard", inputs=["Photos"], shards=True))
    assert advice(sites) == ("shard_first", 4)
    assert ".sharding_filter() before it" in diagnose(sites).remedy.text
    for shards in (False, True):
        text = diagnose(loader(5, cpu=40, shards=shards)).remedy.text
        assert ("only its own shard" in text) != shards
    assert diagnose(sites).remedy.speedup == approx(4, rel=0.05)


def test_a_buffer_smaller_than_a_step_is_enlarged():
    batch = read(work("batch", inputs=["ahead"]), 7, 10)
    ahead = queue("ahead", 7, each=8, queue="prefetch", buffer=1, inputs=["read"])
    assert advice([batch, ahead, work("read", blocked=8, each=8)]) == ("buffer", 16)


def test_no_workers_shorten_one_stall():
    steady, stalling = pool(20, 2, blocked=40), pool(20, 2, blocked=1)
    plus(slow_call(stalling[1], 3900), self_ns=3900 * MS, blocked_ns=3900 * MS)
    assert diagnose(steady).predict(workers=8) == approx(4)
    assert diagnose(stalling).predict(workers=8) < 1.1
    slow_call(steady[1], 300)  # under ten times the median
    assert diagnose(steady).predict(workers=8) == approx(4)


def test_the_next_bottleneck_is_named_if_it_matters():
    def sites(ms):
        root = read(work("crop", ms, inputs=["read"]), 40 + ms, 5)
        return [root, work("read", blocked=40, function="read")]

    assert diagnose(sites(10)).remedy.next_bottleneck == "crop" and "crop is next" in report(
        sites(10)
    )
    assert diagnose(sites(0.1)).remedy.next_bottleneck is None


@pytest.mark.parametrize(
    ("sites", "cores", "words"),
    [
        (loader(5, cpu=40, workers=2), 2, "loop's 2 cores are in full use, so more workers"),
        (loader(5, cpu=40, workers=2), 2, "at half the cost, a step is about 2.0× faster"),
        (serial(5, blocked=9, **FOREIGN), 2, "no pool or buffer"),
        (
            serial(5, blocked=9, role="function", **FOREIGN),
            2,
            "calls it",
        ),
        (loader(5, cpu=0.1, sampler=20), 8, "Work out the order ahead"),
        (loader(5, cpu=400, workers=16, receive=40), 16, "Send less"),
        (loader(1, cpu=2, steps=5), 8, "Workers would not pay: starting one takes about 50 ms"),
        (serial(5, cpu=0.1, first=900, passes=3), 8, "do that work once, and not in each epoch."),
    ],
)
def test_where_nothing_helps_the_report_says_why(sites, cores, words):
    text = report(process(sites, cores=cores))
    assert words in text and "Try" not in text


@pytest.mark.parametrize(("size", "words"), [(64, "small already"), (10**7, "Send less")])
def test_only_a_large_batch_should_be_smaller(size, words):
    sites = loader(5, cpu=400, workers=16, receive=40)
    plus(sites[0], weighed=1, tensors=1, tensor_bytes=size)
    assert words in report(process(sites, cores=16))


times = st.integers(0, 60)


@given(times, times, times, times, times, st.integers(0, 8), st.integers(1, 16), st.integers(1, 4))
def test_advice_gains_a_tenth_and_no_more_than_the_wait(
    own, cpu, blocked, sampler, start, workers, cores, passes
):
    more = {"sampler": sampler, "start": 10 * start, "workers": workers, "passes": passes}
    found = diagnose(process(loader(own + 1, cpu, blocked, **more), cores=cores))
    assert not found.causes or sum(cause.share for cause in found.causes) == approx(1)
    if found.remedy is not None:
        books = found.judged.accounts
        remedy = found.remedy
        assert found.starved and 1.1 <= remedy.speedup <= 1.001 * books.total_ns / books.own_ns
        assert 1 <= remedy.low <= remedy.speedup <= remedy.high


def test_workers_in_a_prediction_are_those_of_the_pool_or_the_loader():
    threads = diagnose(pool(40, 4, cpu=40, gil=120))
    assert threads.predict(workers=8) == approx(1)  # more of them, and no processes
    assert diagnose(loader(1, blocked=80, workers=2)).predict(workers=4) == approx(2)


def test_a_pool_is_offered_for_the_function_by_name():
    assert diagnose(serial(5, blocked=40)).remedy.text == "Try .parallel_map(decode, workers=8)"


def test_halving_a_cost_is_mentioned_only_if_that_is_worthwhile():
    text = report(serial(85, blocked=15, **FOREIGN))
    assert "cheaper" in text and "half the cost" not in text
