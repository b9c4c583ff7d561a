"""Where the rules about wrong data and kept batches change their minds."""

import random

import pytest

from _native.adapters.census import Census
from instrument.diagnosis import coverage, symptoms
from instrument.reading.tallies import Counted, Kept, Repeats


def counted(indices, batch=1):
    (census := Census()).add_indices(list(indices))
    found = Counted(census.count, census.count // batch, 0, census.highest, 0, census.kept())
    return Counted.of(found.numbers())


def shuffled(size, seed):
    return random.Random(seed).sample(range(size), size)


def test_a_corpus_may_have_duplicates_of_its_own():
    fair = [counted([*range(n, 6400, 16), *range((n + 1) % 16, 640, 16)]) for n in range(16)]
    assert coverage.repeated_samples(fair) is None
    wrong = [counted(shuffled(6400, n)[n::16]) for n in range(16)]
    assert coverage.repeated_samples(wrong) == pytest.approx(0.36, abs=0.03)


@pytest.mark.parametrize(
    ("ranks", "missed"),
    [
        (lambda: [range(500), range(400, 899)], None),  # they do not mean to divide 899
        (lambda: [range(500), [*range(400, 899), 999]], 0.1),
        (lambda: [range(50), [*range(45, 94), 99]], None),  # too few to tell
    ],
)
def test_missed_indices(ranks, missed):
    assert coverage.missed_indices(list(map(counted, ranks()))) == pytest.approx(missed)


def test_a_last_batch_that_is_filled_up_is_no_repeat():
    ranks = [counted(range(100), 50), counted([*range(100, 180), *range(20)], 50)]
    assert coverage.missed_indices(ranks) is None


def test_repeated_augmentation_is_a_design():
    indices = [n for n in shuffled(1200, 0) for _ in range(3)]
    assert coverage.missed_indices([counted(indices[n::4][:300]) for n in range(4)]) is None


@pytest.mark.parametrize(
    ("orders", "repeats"),
    [
        ("a", False),
        ("aa", True),
        ("abb", False),
        ("abbb", True),
        ("aaabbb", False),
        ("abab", False),
    ],
)
def test_orders_that_repeat(orders, repeats):
    found = Repeats()
    for each in orders:
        found = found.after(ord(each))
    assert symptoms.repeats_itself(found._replace(is_shuffled=True)) == repeats
    assert not symptoms.repeats_itself(found)


@pytest.mark.parametrize(
    ("change", "are_new", "trains", "keeps"),
    [
        ({}, True, True, True),
        ({}, True, False, False),
        ({}, False, True, False),
        ({"grown": 1 << 30}, False, True, True),
        ({"living": 12}, True, True, False),
        ({"size": 1 << 20}, True, True, False),
        ({"steps": 20}, True, True, False),
        ({"watched": 2, "living": 2}, True, True, False),
        ({"size": 0, "descriptors": 600, "most_descriptors": 1024}, True, False, True),
    ],
)
def test_kept_batches(change, are_new, trains, keeps):
    kept = Kept(200, 20, 20, 1 << 30)._replace(**change)
    assert symptoms.keeps_batches(kept, are_new, trains) == keeps
