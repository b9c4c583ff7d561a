"""The tuner's choices, against made-up loaders."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from instrument.tuning.search import SIZES, Limits, Outcome, Search
from instrument.tuning.settings import Setting

ROOMY = Limits(cores=8, memory=10**12, shared_memory=10**12)


def loader(blocked=0, cpu=0, step=1, transfer=0.1, start=0, knows=True, **found):
    """Milliseconds a batch; `start` is for each worker, spread over an epoch's batches."""

    def period(workers, persistent=True):
        if not workers:
            return blocked + cpu + step
        steady = max((blocked + cpu) / workers, cpu / ROOMY.cores, step + transfer)
        return steady + start * workers * (not persistent)

    def measure(setting):
        now = period(setting.workers, setting.persistent)
        return Outcome(
            rate=1000 / now,
            wait=1 - step / now,
            startup=1 - period(setting.workers) / now,
            gains={n: now / period(n, setting.persistent) for n in SIZES if knows},
            moves_more_than_it_makes=transfer > blocked + cpu,
            **found,
        )

    return measure


def searched(measure, first=0, limits=ROOMY):
    search, tried = Search(Setting(first), limits), []
    for setting in search.trials():
        search.record(setting, measure(setting))
        tried.append(setting)
    return search.best(), tried


@pytest.mark.parametrize(
    ("measure", "first", "best"),
    [
        (loader(blocked=60, step=10), 0, Setting(6)),
        (loader(blocked=60, step=10, knows=False), 0, Setting(6)),
        (loader(cpu=80), 2, Setting(8)),
        (loader(blocked=20, step=10), 32, Setting(2)),
        (loader(cpu=1, transfer=20), 4, Setting(0)),
        (loader(blocked=40, step=10, start=2), 4, Setting(4, persistent=True)),
    ],
)
def test_the_cheapest_of_the_fastest(measure, first, best):
    assert searched(measure, first)[0] == best


def test_prefetching_and_threads_are_tried_where_there_is_a_sign():
    def uneven(setting):
        outcome = loader(cpu=80, is_uneven=True, has_library_threads=True)(setting)
        gain = (1.3 if setting.prefetch >= 4 else 1) * (1.5 if setting.threads == 1 else 1)
        return outcome._replace(rate=outcome.rate * gain)

    assert searched(uneven, 8)[0] == Setting(8, threads=1, prefetch=4)
    assert {each[1:3] for each in searched(loader(cpu=80), 8)[1]} == {(0, 2)}


@pytest.mark.parametrize(
    "limits",
    [ROOMY._replace(memory=440), ROOMY._replace(shared_memory=40), ROOMY._replace(most_workers=4)],
)
def test_no_trial_passes_a_limit(limits):
    best, tried = searched(loader(blocked=99, worker_bytes=100, batch_bytes=5), 1, limits)
    assert best.workers == max(each.workers for each in tried) == 4


def test_a_setting_that_fails_is_not_chosen():
    def fails_above_four(setting):
        return Outcome(0) if setting.workers > 4 else loader(blocked=99)(setting)

    assert searched(fails_above_four, 1)[0] == Setting(4)


def test_a_lucky_trial_is_repeated():
    luck = iter([1.0, 1.15])

    def lucky(setting):
        return Outcome(next(luck, 0.9 if setting.workers else 1.0), wait=0.5)

    assert searched(lucky)[0] == Setting(0)


@pytest.mark.parametrize(("stalls", "best"), [(1, Setting(6)), (2, Setting(4))])
def test_a_trial_that_met_a_stall_is_repeated_once(stalls, best):
    measure, slow = loader(blocked=60, step=10), [0.4] * stalls

    def stalling(setting):
        outcome = measure(setting)
        return outcome._replace(rate=slow.pop()) if setting.workers == 6 and slow else outcome

    assert searched(stalling)[0] == best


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
    best, tried = searched(measure, first)
    grid = [Setting(n, persistent=bool(n)) for n in SIZES]
    assert measure(best).rate > 0.9 * max(measure(each).rate for each in grid)
    assert len(set(tried)) <= 10
