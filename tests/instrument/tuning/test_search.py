"""The tuner's choices and figures, against made-up loaders."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instrument.tuning import results, stretches
from instrument.tuning.gains import gain
from instrument.tuning.search import SIZES, Search
from instrument.tuning.settings import Limits, Setting
from instrument.tuning.stretches import Epoch, Rhythm, Stretch

ROOMY = Limits(cores=8, memory=10**12, shared_memory=10**12)
EPOCH = Epoch(1000)


def loader(blocked=0, cpu=0, step=1, transfer=0.1, start=0, **found):
    """Milliseconds a batch; `start` is for each worker, spread over an epoch's batches."""

    def measure(setting):
        if setting is None:
            period, own, startup = step, 0, 0
        elif not (workers := setting.workers):
            period, own, startup = blocked + cpu + step, cpu, 0
        else:
            period = max((blocked + cpu) / workers, cpu / ROOMY.cores, step + transfer)
            own, startup = transfer, start * workers * (not setting.persistent)
        times = {"wait": period - step, "own_cpu": own, "workers_cpu": cpu, "period": period}
        times = {name: each / 1000 for name, each in times.items()}
        return Stretch(setting, startup=startup, **times, **found)

    return measure


def searched(measure, workers=0, limits=ROOMY, noise=0.0, seed=0, **known):
    known = {"has_seen_an_epoch_end": True, **known}
    search, luck = Search(Setting(workers), limits, EPOCH, 30, **known), random.Random(seed)
    while (order := search.order(0.01)) and search.spent < search.seconds:
        found = measure(order.setting)._replace(batches=order.batches)
        search.stretches.append(found._replace(period=found.period * luck.lognormvariate(0, noise)))
        search.spent += min(order.seconds, 1)
    return search


@pytest.mark.parametrize(
    ("measure", "first", "best"),
    [
        (loader(blocked=60, step=10), 0, Setting(6)),
        (loader(cpu=80), 2, Setting(8)),
        (loader(blocked=20, step=10), 32, Setting(32)),  # fewer would gain nothing
        (loader(cpu=1, transfer=20), 4, Setting(0)),
        (loader(blocked=40, step=10, start=2), 4, Setting(4, persistent=True)),
    ],
)
def test_the_cheapest_of_the_fastest(measure, first, best):
    assert searched(measure, first).best() == best


def test_a_faster_setting_that_was_timed_only_once_is_mentioned():
    measure, search = loader(blocked=20, step=10), Search(Setting(0), ROOMY, EPOCH, 30)
    search.stretches += [measure(Setting(n))._replace(batches=50) for n in (0, 1, 0, 1, 0, 2, 0)]
    assert search.best() == Setting(1)
    assert "faster with 2 workers" in results.summarise(search, None).notes[0]


def test_each_candidate_follows_the_loader_as_it_is():
    order = [each.setting for each in searched(loader(blocked=60, step=10)).stretches]
    before = [order[at - 1] for at, each in enumerate(order) if each not in (None, Setting(0))]
    assert len(before) >= 4 and set(before) == {Setting(0)}


def test_prefetching_and_threads_are_tried_where_there_is_a_sign():
    def uneven(setting):
        found = loader(cpu=80, is_uneven=True, has_library_threads=True)(setting)
        if setting is None:
            return found
        faster = (1.3 if setting.prefetch >= 4 else 1) * (1.5 if setting.threads == 1 else 1)
        return found._replace(period=found.period / faster)

    assert searched(uneven, 8).best() == Setting(8, threads=1, prefetch=8)
    assert {each[1:3] for each in searched(loader(cpu=80), 8).tried()} == {(0, 2)}


def test_the_queue_gets_room_for_a_burst():
    assert searched(loader(blocked=40, step=10), 2, burst=16).tried()[1] == Setting(2, prefetch=8)


@pytest.mark.parametrize(
    "limits",
    [ROOMY._replace(memory=445), ROOMY._replace(shared_memory=45), ROOMY._replace(most_workers=4)],
)
def test_no_trial_passes_a_limit(limits):
    search = searched(loader(blocked=99, worker_bytes=100), 1, limits._replace(batch_bytes=5))
    assert search.best().workers == max(each.workers for each in search.tried()) == 4


def test_too_little_shared_memory_is_named():
    limits = ROOMY._replace(shared_memory=32 << 20, batch_bytes=37 << 20)
    found = results.summarise(searched(loader(blocked=99), 0, limits), None)
    assert len(found.trials) == 1 and "/dev/shm" in str(found)


def test_a_search_that_was_cut_short_says_so():
    search = searched(loader(cpu=80), 2)
    search.stretches = [each for each in search.stretches if each.setting in (None, search.own)]
    assert "no time to try 8 workers" in results.summarise(search, None).notes[0]


def test_a_setting_that_is_ruled_out_later_is_not_chosen():
    search = searched(loader(blocked=40, step=10, start=2), 4)
    search.limits = search.limits._replace(may_persist=False)
    assert not search.best().persistent


def test_a_setting_that_fails_is_not_chosen():
    def fails_above_four(setting):
        found = loader(blocked=99)(setting)
        return found._replace(error="no") if setting and setting.workers > 4 else found

    assert searched(fails_above_four, 1).best() == Setting(4)


def test_a_stretch_that_met_a_stall_is_repeated():
    measure, stalls = loader(blocked=10, step=10), [0.03]

    def stalling(setting):
        found = measure(setting)
        return found._replace(period=stalls.pop()) if setting == Setting(1) and stalls else found

    assert searched(stalling, limits=ROOMY._replace(most_workers=1)).best() == Setting(1)


def test_luck_is_not_taken_for_a_gain():
    def all_alike(setting):
        return Stretch(setting, 0.02, wait=0.01) if setting else Stretch(None, 0.01)

    searches = [searched(all_alike, noise=0.15, seed=seed) for seed in range(40)]
    assert sum(each.leader() != each.own for each in searches) >= 4
    assert sum(each.best() != each.own for each in searches) <= 2


def test_the_noise_covers_the_true_gain():
    luck = random.Random(0)

    def some(period, count):
        return [Stretch(None, period * luck.gauss(1, 0.05), batches=20) for _ in range(count)]

    found = [gain(some(0.02, 6), some(0.01, 3), EPOCH) for _ in range(400)]
    assert 0.93 < sum(abs(each.speedup - 2) <= each.noise for each in found) / 400 < 0.995
    assert gain(some(0.02, 6), some(0.01, 1), EPOCH).noise == math.inf


def test_a_loop_that_does_not_wait_is_told_so():
    found = results.summarise(searched(loader(blocked=20, step=30), 2), None)
    assert "not the problem" in found.verdict and len(found.trials) == 1
    assert (found.speedup, found.ceiling) == pytest.approx((1, 30.1 / 30))


@given(
    st.sampled_from([0, 5, 200]),
    st.sampled_from([0.1, 8, 100]),
    st.sampled_from([0.1, 10, 50]),
    st.sampled_from([0.1, 5]),
    st.sampled_from([0, 0.5]),
    st.sampled_from([0, 2, 16]),
)
def test_near_the_grid_s_best_in_a_few_trials(blocked, cpu, step, transfer, start, first):
    measure = loader(blocked, cpu, step, transfer, start)
    search = searched(measure, first)
    grid = [Setting(0), *(Setting(n, persistent=True) for n in SIZES)]
    fastest = min(EPOCH.seconds(measure(each)) for each in grid)
    assert 0.9 * EPOCH.seconds(measure(search.best())) < fastest
    assert len(search.tried()) <= 10


def simulated(batches, workers, burst, load, step, prefetch=2, start=0.7):
    """When each batch arrives, how long it was waited for, and when the loop ends."""
    now, idle, ready, arrivals, waits = start * bool(workers), [start] * workers, [], [], []

    def send():
        worker = len(ready) % workers
        idle[worker] = max(idle[worker], now) + load
        ready.append(idle[worker])

    for _ in range(workers * prefetch):
        send()
    for number in range(batches):
        waits.append(max(0, ready[number] - now) if workers else load)
        arrivals.append(now := now + waits[-1])
        if workers:
            send()
        now += step * burst * ((number + 1) % burst == 0)
    return arrivals, waits, now


@pytest.mark.parametrize("workers", [0, 1, 3, 4])
@pytest.mark.parametrize("burst", [1, 4, 16])
@pytest.mark.parametrize("load", [0.005, 0.1])
def test_a_short_stretch_tells_what_a_whole_epoch_takes(workers, burst, load):
    rhythm = Rhythm(workers, burst)
    arrivals, waits, _ = simulated(rhythm.batches_for(0), workers, burst, load, 0.02)
    found = stretches.timed(None, rhythm, arrivals, waits, 0.02 * burst)
    whole = simulated(192, workers, burst, load, 0.02)[2]
    assert Epoch(192).seconds(found) == pytest.approx(whole, rel=0.05)


@pytest.mark.parametrize(
    ("gaps", "burst"),
    [
        ([9, 0.05, 0.04, 0.06, 0.05], 1),
        ([0, 0, 0, 9] + [0, 0.002, 0, 0.2] * 3, 4),
        ([0.01, 0.01, 0.5, 0.01, 0.4, 0.01, 0.01, 0.01, 0.01, 0.6], 1),  # stalls
        ([1e-5] * 9, 1),
    ],
)
def test_bursts(gaps, burst):
    assert stretches.burst_of(gaps) == burst


def test_ranks_go_at_the_slowest_s_pace_and_fail_together():
    starved, other = Stretch(None, 0.9, 0, 5, wait=0.5), Stretch(None, 1.0, 0, 5)
    assert stretches.of_all_ranks([other, starved], EPOCH) == starved._replace(period=1.0)
    assert stretches.of_all_ranks([other, Stretch(None, error="no")], EPOCH).error == "no"
