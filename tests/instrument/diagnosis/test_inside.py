"""Lines, garbage and the state of the process, from plain numbers."""

import random

import pytest
from made_up import (
    MS,
    STEPS,
    diagnose,
    keeping,
    kinds,
    loader,
    plus,
    process,
    report,
    serial,
    shares,
    slow_call,
    work,
)
from pytest import approx

from instrument.analysis.lines import lines_of
from instrument.base.sizes import SIZING, Why
from instrument.diagnosis import symptoms
from instrument.reading import tallies
from instrument.reading.tallies import (
    LibraryThreads,
    Room,
    Samples,
    WorkerMemory,
)

MB = 1 << 20


def traced(ms, slowed, *, calls=10, usual=10):
    """A stage whose lines took `ms` when traced, of which `slowed` is the tracer's estimate."""
    (site,) = serial(1, cpu=usual)
    plus(site, traced_calls=calls, self_ns=calls * (sum(ms) - usual) * MS)
    plus(site, traced_ns=calls * sum(ms) * MS, slowed_ns=calls * sum(slowed) * MS)
    site.totals.slowest[0].duration_ns *= 2
    lines = {
        f"line:{n}::/a.py": (calls * ns * MS, calls * extra * MS)
        for n, (ns, extra) in enumerate(zip(ms, slowed, strict=True))
    }
    return keeping([site], "decode", lines)


@pytest.mark.parametrize("estimate", [6, 12, 20])
def test_what_tracing_added_is_taken_off_even_if_it_was_misjudged(estimate):
    found = diagnose(traced([6, 4 + 12], [0, estimate]))
    assert [(e.line, e.share) for e in found.bottleneck.lines] == [
        (0, approx(0.6, abs=0.03)),
        (1, approx(0.4, abs=0.03)),
    ]


def test_where_calls_vary_the_estimate_is_believed():
    varied = traced([6, 4 + 1], [0, 1], calls=1)
    plus(varied.sites[0], self_ns=900 * MS)  # one long call, which was not traced
    assert lines_of(diagnose(varied).root)[0].share == approx(0.6, abs=0.01)


def test_the_report_has_only_the_lines_that_matter():
    text = report(traced([8, 1.5, 0.5], [0, 0, 0]))
    assert " 80%  a.py:0" in text and " 15%  a.py:1" in text and "a.py:2" not in text


def with_garbage(own=5, ms=12, **counters):
    first = work("parse", cpu=10, gc_ns=2 * MS * STEPS * (ms > 2))
    (second,) = serial(own, cpu=20, inputs=["parse"])
    return [plus(second, gc_ns=ms * MS * STEPS, wait_ns=10 * MS * STEPS, **counters), first]


def test_garbage_collection_is_one_cause_with_its_own_remedy():
    found = diagnose(process(with_garbage(full_gcs=3, full_gc_ns=900 * MS), cores=1))
    expected = {("gc", "decode"): 0.46, ("stage", "decode"): 0.27, ("stage", "parse"): 0.27}
    assert shares(found) == approx(expected, abs=0.011)
    assert (found.remedy.action, found.remedy.speedup) == ("collect_less", approx(1.47, abs=0.02))
    assert "40% of its time" in found.findings[0].text
    assert "3 full collections of 300 ms" in found.findings[0].text
    assert "The wait: garbage collection 4" in report(with_garbage())
    assert "collector pauses the loading, most often in decode" in report(with_garbage())


def test_a_little_garbage_is_not_mentioned():
    assert ("gc", "decode") not in shares(diagnose(with_garbage(ms=0.2)))
    assert kinds(diagnose(with_garbage(ms=2))) == []
    assert diagnose(with_garbage(ms=2)).remedy.action == "processes"
    assert kinds(diagnose(with_garbage(own=1000))) == []


def rows(microseconds, batch, **fields):
    sites = loader(0.05, cpu=microseconds * batch / 1000, **fields)
    plus(sites[1], items=(batch - 1) * (STEPS + 1), first_items=batch - 1)
    sites[1].definition.intercepted = True
    return sites


@pytest.mark.parametrize(
    ("sites", "batched"),
    [
        (rows(8, 512), True),
        (rows(30, 512), False),
        (rows(15, 12), False),
        (rows(8, 512, iterable=True), False),
    ],
)
def test_tiny_samples_are_fetched_a_batch_at_once(sites, batched):
    remedy = diagnose(sites).remedy
    assert (remedy is not None and remedy.action == "fetch_batches") == batched
    assert not batched or (remedy.amount, remedy.speedup) == (512, approx(20, rel=0.1))


@pytest.mark.parametrize(
    ("megabytes", "leaked"),
    [
        ([100 + 10 * n for n in range(17)], 120),
        ([100 + 2 * n for n in range(17)], 0),
        ([100 + 100 * n for n in range(5)], 0),
        ([100 + 20 * min(n, 13) for n in range(17)], 0),
        ([100 + 300 * (n > 9) for n in range(17)], 0),
        ([round(900 * (1 - 0.8**n)) for n in range(17)], 0),
    ],
)
def test_a_leak_is_large_and_goes_on(megabytes, leaked):
    assert symptoms.leaked([each * MB for each in megabytes]) == leaked * MB


@pytest.mark.parametrize(
    ("free", "in_flight", "full"), [(8, 0, True), (12, 0, False), (20, 30, True), (30, 90, False)]
)
def test_what_makes_shared_memory_nearly_full(free, in_flight, full):
    assert symptoms.is_nearly_full(Room(free, 100), in_flight) == full


@pytest.mark.parametrize(
    ("worker", "cores", "crowded"),
    [
        (LibraryThreads(3, 100, 300, 200), 4, True),
        (LibraryThreads(3, 100, 300, 200), 8, False),
        (LibraryThreads(3, 100, 20, 200), 4, False),
        (LibraryThreads(3, 100, 300, 80), 4, False),
        (LibraryThreads(3, 100, 35, 50), 4, True),
    ],
)
def test_what_makes_workers_oversubscribed(worker, cores, crowded):
    assert symptoms.is_oversubscribed([worker] * 2, cores) == crowded


def test_chance_never_passes_for_duplicates():
    rng = random.Random(0)
    for _ in range(3000):
        pool, count = range(round(2 ** rng.uniform(1, 16))), rng.choice([8, 20, 64, 256])
        one, other = (rng.choices(pool, k=count) for _ in range(2))
        assert symptoms.in_common(one, other) == 0


@pytest.mark.parametrize(
    ("one", "other", "count"),
    [
        (range(8), range(50), 8),
        (range(6), range(6), 0),
        (range(100), range(80, 180), 20),
        (range(100), range(88, 180), 0),
        ([*range(100), *range(10)], range(50, 150), 50),
        ([*range(100), *range(15)], range(50, 150), 0),
    ],
)
def test_what_samples_in_common_count(one, other, count):
    assert symptoms.in_common(one, other) == count


def with_workers(*named, ranks=(None,), cores=8, **fields):
    """A starved DataLoader on each rank, and what each of its workers has tallied."""
    found = []
    for rank in ranks:
        sites = loader(5, cpu=80, workers=len(named), **fields)
        found.append(process(sites, rank=rank, cores=cores, host=str(rank)))
        for worker, each in enumerate(named):
            own = [work("Photos", steps=0, passes=0)]
            each = each(rank) if callable(each) else each
            found.append(keeping(own, "Photos", each, rank=rank, worker=worker, host=str(rank)))
    return diagnose(*found)


def texts(found):
    return " | ".join(each.text for each in found.findings)


def memory(copied, *points):
    return {tallies.MEMORY: WorkerMemory(copied * MB, 9, [n * MB for n in points]).numbers()}


def test_memory_growth_says_which_kind_it_is():
    copied = with_workers(memory(100), memory(100), memory(50))
    assert kinds(copied) == ["memory_growth"]
    assert texts(copied).startswith("2 workers grew by 209.7 MB together through copy-on-write")
    leak = with_workers(memory(0, *range(100, 190, 10)), memory(0))
    assert texts(leak).startswith("A worker grew by 62.9 MB in new memory")


def test_library_threads_take_the_place_of_a_remedy():
    crowded = {tallies.THREADS: LibraryThreads(7, 100, 700, 900)}
    found = with_workers(crowded, crowded)
    assert "16 threads compete for 8 cores" in texts(found) and found.remedy is None
    assert with_workers({}, {}).remedy is not None


def test_the_least_room_in_shared_memory_is_told():
    rooms = ({tallies.SHARED_MEMORY: Room(free, 64_000_000)} for free in (30_000_000, 2_000_000))
    assert "only 2.0 MB of 64.0 MB free" in texts(with_workers(*rooms))
    assert kinds(with_workers({tallies.SHARED_MEMORY: Room(30, 64)})) == []


def samples(start, pass_id=1):
    return {tallies.SAMPLES: Samples(pass_id, list(range(start, start + 50))).numbers()}


@pytest.mark.parametrize(
    ("workers", "ranks", "said"),
    [
        ([samples(0), samples(0)], [None], ["Workers"]),
        ([samples(0), samples(0, pass_id=2)], [None], []),
        ([samples(0), samples(0), samples(50), samples(100)], [None], []),
        ([samples(0), samples(50)], [0, 1], ["Ranks"]),
        ([samples(0), samples(0)], [0, 1], ["Workers", "Ranks"]),
        ([lambda rank: samples(50 * rank)], [0, 1], []),
    ],
)
def test_who_yields_duplicates(workers, ranks, said):
    assert [each.text.split()[0] for each in with_workers(*workers, ranks=ranks).findings] == said


@pytest.mark.parametrize(
    ("one", "other", "said"),
    [
        ([1, 2], [3, 4], ""),
        ([1, 2], [1, 2], "Workers begin"),
        ([1, 1], [2, 2], "Epochs begin"),
        ([1, 0, 0], [2, 0, 0], ""),
        ([1, 1], [1, 1], "Workers and epochs begin"),
    ],
)
def test_who_shares_a_random_state(one, other, said):
    found = with_workers({"random:rng": one}, {"random:rng": other}, ranks=[0, 1])
    assert texts(found).partition(" with")[0] == said and len(found.findings) == bool(said)


@pytest.mark.parametrize(("stored", "said"), [((4, 16, Why.GIL), True), ((0, 0, 0), False)])
def test_a_size_is_reported_once_it_has_been_chosen(stored, said):
    run = keeping(serial(1, cpu=10, auto=True), "decode", {SIZING: stored})
    assert ("decode chose" in report(run)) is said


@pytest.mark.parametrize("role", ["lookup", None])
def test_a_stragglers_number_is_an_index_only_in_a_lookup(role):
    (site,) = serial(1, cpu=10, role=role)
    assert diagnose([slow_call(site, 300, key="7")]).stragglers[0].is_index is (role == "lookup")


def test_a_stage_before_a_lookup_has_no_index():
    sites = [*serial(1, cpu=10, role="lookup", inputs=["list"]), work("list", cpu=1)]
    slow_call(sites[1], 300, key="7")
    assert [each.is_index for each in diagnose(sites).stragglers] == [False]
