"""Who is starved, and by what, in made-up profiles."""

import pytest
from made_up import (
    MS,
    STEPS,
    diagnose,
    kinds,
    loader,
    over_time,
    plus,
    process,
    profile,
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

from instrument.reading.tallies import Tallies, Tally


@pytest.mark.parametrize(("wait", "starved"), [(9, False), (11, True)])
def test_a_loop_is_starved_above_a_tenth(wait, starved):
    found = diagnose(serial(100 - wait, cpu=wait))
    assert (found.starved, found.wait_fraction) == (starved, approx(wait / 100))
    assert (found.bottleneck is not None, found.bound is not None) == (starved, starved)
    assert ("gain little" in report(serial(100 - wait, cpu=wait))) is not starved


@pytest.mark.parametrize(("wait", "verdict"), [(9.7, "NOT STARVED"), (10.3, "STARVED")])
def test_a_wait_near_a_tenth_shows_on_which_side_it_is(wait, verdict):
    text = report(serial(100 - wait, cpu=wait))
    assert text.startswith(f"{verdict}: the loop waited for data {wait}% of")


@pytest.mark.parametrize(
    ("sites", "why"),
    [
        ([], "instrument.iterate"),
        (serial(5, cpu=5, steps=3), "there were 3. Record more"),
        (serial(0.001, cpu=0.001), "ran for only 200 µs"),
    ],
)
def test_too_little_data_says_why_and_what_to_do(sites, why):
    found = diagnose(sites)
    assert (found.starved, found.wait_fraction, found.remedy) == (None, None, None)
    assert why in found.why_no_verdict and why in report(sites)
    assert diagnose(serial(5, cpu=5, steps=4)).why_no_verdict is None


def test_a_loop_that_takes_only_first_items_is_judged_by_them():
    run = over_time(*[[loader(0, blocked=30, steps=0)] for _ in range(10)])
    found = diagnose(run)
    assert found.starved and (found.bottleneck.name, found.bound) == ("Photos", "blocked")


@pytest.mark.parametrize(
    ("sites", "cause", "words"),
    [
        (loader(5, cpu=20), ("stage", "Photos"), "Photos (data.py:7) is computing."),
        (loader(5, blocked=40, workers=2), ("stage", "Photos"), "is blocked"),
        (loader(5, cpu=1, sampler=20), ("sampler", "Sampler(Photos)"), "however many workers"),
        (loader(5, cpu=1, workers=2, receive=20), ("transfer", "DataLoader"), "slow to pass"),
        (
            loader(5, cpu=1, workers=2, start=900, boot=1, passes=3),
            ("startup", "DataLoader"),
            "Start-up takes 900 ms in each epoch: 900 ms for starting workers.",
        ),
    ],
)
def test_each_kind_of_cause(sites, cause, words):
    found = diagnose(sites)
    assert found.starved and (found.causes[0].kind, found.causes[0].stage) == cause
    assert found.causes[0].share > 0.9 and sum(each.share for each in found.causes) == approx(1)
    assert words in report(sites) and "unexplained" not in report(sites)
    assert (found.bound is None) == (cause[0] == "startup")


def behind_a_prefetch(ms, waited, **more):
    root = queue("ahead", waited, queue="prefetch", buffer=8, inputs=["read"])
    return [read(root, waited, 5, **more), work("read", blocked=ms, function="read")]


def test_a_wait_that_nothing_measured_is_blamed_on_nobody():
    sites = behind_a_prefetch(2, waited=20)
    found = diagnose(sites)
    assert shares(found) == {("unexplained", None): 0.9, ("stage", "read"): 0.1}
    assert (found.starved, found.bottleneck, found.remedy) == (True, None, None)
    assert "90% of the wait is unexplained" in report(sites)
    assert found.predict(faster={"read": 100}) < 1.1
    assert "25% of the wait is unexplained" in report(behind_a_prefetch(15, waited=20))


def test_start_up_that_came_once_is_told_but_not_counted():
    sites = loader(5, cpu=1, workers=2, start=2000)
    assert diagnose(sites).starved is False and diagnose(sites).first_batch_ns == 2000 * MS
    assert "Later steps hardly wait, but waiting for first batches took 80%" in report(sites)
    assert "Apart from that, waiting" in report(loader(5, cpu=40, workers=2, start=2000))
    assert "first batches" not in report(loader(5, cpu=1, workers=2, start=100))


def test_only_the_start_up_of_later_epochs_is_taken_to_recur():
    def epochs(*starts):
        return over_time(*([loader(5, cpu=1, workers=2, start=ms)] for ms in starts))

    assert diagnose(epochs(2000, 1, 1)).starved is False
    assert diagnose(epochs(2000, 500, 500)).wait_fraction == approx(0.5, abs=0.01)


@pytest.mark.parametrize(
    ("counters", "fields", "words"),
    [
        ({"init_ns": 3000 * MS}, {}, "500 ms for worker_init_fn"),
        ({"open_ns": 3000 * MS}, {}, "500 ms for the dataset's __iter__"),
        ({}, {"start_method": "spawn"}, "500 ms for the new workers' imports"),
        ({}, {}, "epoch: 500 ms for the new workers' first batch."),
    ],
)
def test_start_up_is_broken_down(counters, fields, words):
    sites = loader(5, cpu=1, workers=2, boot=501, passes=3, **fields)  # 1 ms is the first batch
    plus(sites[2], **counters)
    assert words in report(sites)


def test_a_slow_first_call_is_named_as_the_start_up():
    sites = loader(5, cpu=1, workers=2, boot=501, passes=3)
    plus(sites[1], first_ns=3000 * MS, self_ns=3000 * MS)
    assert shares(diagnose(sites)) == {("startup", "Photos"): 1, ("stage", "Photos"): 0}
    assert "500 ms for the first call of Photos" in report(sites)
    plus(sites[1], first_items=2997, items=2997)
    assert "for Photos to make the 1,000 items that are read ahead" in report(sites)


def test_workers_that_make_one_batch_each_do_not_read_ahead():
    sites = loader(5, cpu=1, workers=2, boot=501, passes=3)
    plus(sites[1], first_ns=3000 * MS, self_ns=3000 * MS)
    plus(sites[1], first_items=sites[1].totals.steady_items)
    text = report(sites)
    assert "for the new workers' first batch" in text and "read ahead" not in text


def test_stopping_workers_is_no_start_up():
    sites = loader(5, cpu=1, workers=2, passes=3)
    plus(sites[0], last_wait_ns=900 * MS)
    stop = site("stop", work_of="DataLoader", part="stop", self_ns=900 * MS, total_ns=900 * MS)
    found = diagnose([*sites, stop])
    assert found.causes[0].kind == "shutdown" and found.remedy.action == "persistent_workers"
    assert "Stopping the workers takes 300 ms in each epoch." in report([*sites, stop])


def test_making_the_first_batch_is_no_start_up():
    sites = loader(50, cpu=90, no_core=90, workers=4, boot=180, steps=10, passes=3)
    assert shares(diagnose(process(sites, cores=2))) == {("stage", "Photos"): 1}
    assert "Start-up" not in report(process(sites, cores=2))


def test_filling_shared_memory_in_collate_is_transfer():
    def sites(size):
        made = loader(1, cpu=1, workers=1)
        plus(made[0], weighed=1, tensors=1, tensor_bytes=size, wait_ns=20 * MS * STEPS)
        plus(made[0], **dict.fromkeys(("queue_wait_ns", "blocked_ns", "self_ns"), 20 * MS * STEPS))
        made[4].definition.inputs.append("Collate(default_collate)")
        return [*made, work("Collate(default_collate)", 20)]

    assert diagnose(sites(10**7)).causes[0].kind == "transfer"
    assert "each has 1 tensor with 10" in report(sites(10**7))
    assert diagnose(sites(100)).causes[0].kind == "stage"


def test_one_pinning_thread_can_hold_up_many_workers():
    sites = loader(1, cpu=4, workers=4, inputs=[])
    plus(sites[0], **dict.fromkeys(("queue_wait_ns", "blocked_ns", "wait_ns"), 19 * MS * STEPS))
    sites[0].definition.inputs = ["pin_memory"]
    found = diagnose([*sites, work("pin_memory", 20, relay=True)])
    assert shares(found) == {("transfer", "pin_memory"): 1}
    assert (found.remedy.action, found.remedy.speedup) == ("faster", approx(2, abs=0.1))


def test_a_loader_behind_a_prefetch_still_pays_for_its_starts():
    inner = loader(0, cpu=1, workers=2)
    inner[0] = queue("DataLoader", 0, queue="loader", workers=2, buffer=4, processes=True)
    plus(inner[2], self_ns=2500 * MS)
    root = read(queue("ahead", 20, queue="prefetch", buffer=8, inputs=["DataLoader"]), 20, 5)
    assert diagnose([root, *inner]).causes[0].kind == "startup"


def test_threads_that_take_the_gil_from_the_loop_starve_it():
    def sites(gil):
        root = queue("pool", 0, queue="pool", workers=4, buffer=8)
        return [read(root, 0, 20, own_gil=15), work("decode", 15, gil=gil, work_of="pool")]

    found = diagnose(sites(40))
    assert (found.wait_fraction, found.bound) == (approx(0.75), "gil")
    assert diagnose(sites(0)).starved is False


def test_a_pool_that_could_not_begin_its_tasks_lacked_the_gil():
    root = read(queue("pool", 10, queue="pool", workers=2, buffer=4), 10, 2)
    decode = work("decode", 12, work_of="pool", held_up_ns=12 * MS * STEPS)
    assert diagnose([root, decode]).bound == "gil"


def test_a_user_span_inside_a_stage_changes_nothing():
    plain, divided = serial(5, blocked=20), serial(5, blocked=20)
    plus(divided[0], self_ns=-1900 * MS, inner_ns=1900 * MS)
    assert diagnose(plain).to_dict() == diagnose(divided).to_dict()


def test_the_worst_rank_decides():
    ranks = [process(loader(50, cpu=1), rank=n, host=str(n)) for n in (0, 1, 3)]
    ranks.append(process(loader(10, blocked=41), rank=2, host="2"))
    found = diagnose(*ranks)
    assert (found.rank, found.starved, found.bottleneck.name) == (2, True, "Photos")
    assert {n: each.starved for n, each in found.ranks.items()} == {n: n == 2 for n in range(4)}
    assert found.to_dict()["ranks"]["2"]["wait_fraction"] == found.wait_fraction == approx(41 / 51)
    assert found.predict(faster={"Photos": 41}) == approx(51 / 11)
    assert "on rank 2" in report(*ranks) and "1 of the 4 is starved" in report(*ranks)
    assert "rank" not in report(ranks[0]).split("\n")[0]


def test_the_next_worst_rank_limits_a_gain():
    slowest = process(loader(10, blocked=90), rank=0)
    other = process(loader(20, sampler=80), rank=1)
    assert diagnose(slowest).remedy.speedup > 4
    assert diagnose(slowest, other).predict(faster={"Photos": 100}) == approx(100 / 90)
    assert diagnose(slowest, other).remedy.speedup == approx(100 / 90, abs=0.01)


def test_a_rank_with_too_little_data_does_not_decide():
    brief = process(loader(1, blocked=500, steps=2), rank=0)
    assert diagnose(brief, process(loader(10, blocked=20), rank=1)).rank == 1


def test_each_loader_is_named():
    training = loader(50, cpu=1, line="train.py:9: training = DataLoader")
    validation = loader(1, cpu=30, name="DataLoader#2", dataset="Held", line="train.py:10")
    text = report(training + validation)
    assert text.startswith("DataLoader#2 over Held (train.py:10):\nSTARVED")
    assert "DataLoader over Photos (train.py:9: training = DataLoader):\nNOT STARVED" in text
    assert report(training).startswith("NOT STARVED")


def test_a_gain_is_for_the_whole_run_with_its_other_loops():
    def run(*others):
        return over_time([loader(1, blocked=30) + [each for other in others for each in other]])

    alone, both = run(), run(serial(31))
    assert diagnose(alone).remedy.speedup > 5 and 1.6 < diagnose(both).remedy.speedup < 2


def test_waiting_for_a_second_pipeline_in_the_same_loop_counts():
    def sites(first):
        one, two = serial(20, cpu=first), serial(first, cpu=20, label="labels")
        return [plus(*one, loop_wait_ns=20 * MS * STEPS), *two]

    assert shares(diagnose(sites(30))) == {("stage", "decode"): 0.6, ("stage", "labels"): 0.4}
    assert [loop.starved for loop in diagnose(sites(1)).loops] == [True, False]


def wrapped(share, **counters):
    gaps = {"gaps": 10, "gaps_ns": 1000, "wrapper_ns": 1000 * share} | counters
    wrapper = site("mix", work_of="DataLoader", part="wrapper", source="/t.py:4", **gaps)
    return [*loader(40, cpu=1), wrapper]


def test_a_wrapper_beside_a_loop_that_works_is_loading():
    found = diagnose(wrapped(0.75))
    assert found.starved and shares(found)["stage", "mix"] == 0.97 and kinds(found) == []
    assert "mix (t.py:4) works between the loader and the model" in report(wrapped(0.75))


@pytest.mark.parametrize("sites", [wrapped(0.99), wrapped(0.75, gaps_with_a_module=1)])
def test_a_wrapper_that_may_be_the_loop_gets_a_finding_and_no_blame(sites):
    found = diagnose(sites)
    assert found.starved is False and "gain little" not in report(sites)
    assert "mix (t.py:4)" in found.findings[0].text
    assert "If it is loading, loop over instrument.iterate(mix(...))" in found.findings[0].text


@pytest.mark.parametrize("sites", [wrapped(0.05), wrapped(0.75, gaps_with_training=1)])
def test_a_light_wrapper_or_one_that_trains_is_not_mentioned(sites):
    assert (diagnose(sites).starved, kinds(diagnose(sites))) == (False, [])


@pytest.mark.parametrize(
    ("label", "line"),
    [
        ("Prefetcher.next", "iterate(iter(wrapper.next, None))"),
        ("Mixer.__iter__", "iterate(Mixer(...))"),
        ("<genexpr>", "iterate(...)"),
    ],
)
def test_the_line_that_settles_it_fits_the_wrapper(label, line):
    sites = wrapped(0.99)
    sites[-1].definition.label = label
    assert line in diagnose(sites).findings[0].text


def on_a_thread(**counters):
    sites = loader(0.01, blocked=20)
    plus(sites[0], **counters)
    return [*sites, site("fill", work_of="DataLoader", part="thread", worker_starts=1)]


@pytest.mark.parametrize(("waited", "fraction"), [(0, 0), (1500, 0.75), (1990, 1)])
def test_a_loader_on_a_thread_is_judged_by_the_loop_that_it_feeds(waited, fraction):
    found = diagnose(on_a_thread(taker_ns=2000 * MS, taker_wait_ns=waited * MS))
    assert found.wait_fraction == approx(fraction, abs=0.001)
    assert not waited or found.bottleneck.name == "Photos"


def test_a_consumer_that_is_not_seen_gets_no_verdict():
    found = diagnose(on_a_thread(looks=10, looks_while_main_ran=9))
    assert found.starved is None and "fill reads DataLoader on a thread" in found.findings[0].text
    assert diagnose(on_a_thread(looks=10, looks_while_main_ran=1)).starved
    training = loader(20, blocked=20)
    plus(training[0], looks=10, looks_while_main_ran=9)
    assert diagnose(training).starved


def test_a_busy_host_is_a_finding():
    found = diagnose(loader(1, cpu=10, no_core=30))
    assert kinds(found) == ["busy_host"] and "got 0.2 of their 8 cores" in found.findings[0].text
    assert "and waiting for a free core" in report(loader(1, cpu=10, no_core=30))
    assert "free core" not in report(loader(1, cpu=10, no_core=1))
    assert found.remedy is None
    assert kinds(diagnose(loader(1, cpu=10, no_core=30, steps=2))) == []


@pytest.mark.parametrize(
    ("own", "counters", "starved", "found"),
    [
        (5, {}, True, []),
        (5, {"looks_with_cuda": 1}, True, ["gpu_unchecked"]),
        (500, {"looks_with_cuda": 1}, False, []),
        (5, {"looks_with_cuda": 1, "gpu_checked_ns": 100, "gpu_idle_ns": 95}, True, []),
        (5, {"looks_with_cuda": 1, "gpu_checked_ns": 100, "gpu_idle_ns": 5}, False, ["gpu_ahead"]),
    ],
)
def test_a_wait_counts_only_while_the_gpu_is_idle(own, counters, starved, found):
    sites = loader(own, cpu=20)
    plus(sites[0], **counters)
    assert (diagnose(sites).starved, kinds(diagnose(sites))) == (starved, found)


def test_with_a_device_that_was_not_asked_no_gain_is_promised():
    sites = loader(5, blocked=20)
    assert diagnose(sites).remedy is not None
    plus(sites[0], looks_with_cuda=1)
    first, *rest = report(sites).splitlines()
    assert "its device was not asked" in first and "faster" not in "".join(rest)
    assert diagnose(sites).remedy is None


def checked(kind, idle):
    return site(kind, work_of="DataLoader", part=kind, gpu_checked_ns=100, gpu_idle_ns=idle)


@pytest.mark.parametrize(("idle", "starved"), [(0, False), (90, True)])
def test_first_batches_and_wrappers_count_by_their_own_checks(idle, starved):
    starting = loader(10, blocked=1, steps=40, passes=4, boot=300)
    for sites, kind in (starting, "opening"), (wrapped(0.75), "around"):
        plus(sites[0], looks_with_cuda=1, gpu_checked_ns=100, gpu_idle_ns=0)
        assert diagnose([*sites, checked(kind, idle)]).starved is starved


def stepping(traced_ms):
    """Of 95 ms of its own in each step, the traced steps show these."""
    sites = loader(95, blocked=5)
    plus(sites[0], gaps=10, gaps_ns=10 * MS * sum(traced_ms.values()))
    named = {f"step:{name}": ("save()", [10 * MS * ms]) for name, ms in traced_ms.items()}
    return process(sites, tallies=Tallies({"DataLoader": {n: Tally(*t) for n, t in named.items()}}))


def test_a_fed_loop_is_told_where_its_step_goes():
    run = stepping({"forward:0:": 30, "backward:7:/t.py": 45, "other:9:/t.py": 20})
    parts = diagnose(run).step_parts
    assert [part.kind for part in parts] == ["backward", "forward", "other", "data"]
    assert [part.share for part in parts] == approx([0.45, 0.3, 0.2, 0.05], abs=0.005)
    assert [(line.line, line.text) for line in parts[2].lines] == [(9, "save()")]
    assert "other 20%, data 5%.\n   20%  t.py:9  save()" in report(run)


def test_time_that_the_traced_steps_missed_is_not_the_models():
    shares = {part.kind: part.share for part in diagnose(stepping({"forward:0:": 30})).step_parts}
    assert shares == approx({"other": 0.65, "forward": 0.3, "data": 0.05}, abs=0.005)


def windows(*waits):
    return [loader(10, blocked=ms, steps=20) for ms in waits]


def test_a_slowdown_has_its_step_and_cause():
    prof = profile(over_time(windows(*[0.5] * 5, *[30] * 5)))
    (finding,) = prof.diagnose().findings
    assert (finding.kind, finding.step) == ("slowdown", 101) and "mostly for Photos" in finding.text
    history = prof.history()
    assert [each.bottleneck for each in history] == [None] * 5 + ["Photos"] * 5
    assert [each.first_step for each in history] == [0, *range(21, 200, 20)]
    assert [each.end_ns for each in history[:-1]] == [each.start_ns for each in history[1:]]
    assert history[-1].wait_fraction == approx(0.75)


def test_an_early_stall_does_not_blur_the_figures_of_a_slowdown():
    (finding,) = diagnose(over_time(windows(40, *[1] * 7, *[10] * 12))).findings
    assert "has waited 10 ms" in finding.text and finding.text.endswith("before that 1.0 ms.")


def test_the_start_of_workers_belongs_to_the_epoch_that_follows():
    def epoch():
        starting = loader(0, steps=0, passes=0)
        plus(starting[2], first_wait_ns=MS)
        return starting, loader(10, blocked=5, steps=20)

    run = over_time(*([sites] for _ in range(2) for sites in epoch()))
    run.history.moments[1::2] = [each._replace(begins=None) for each in run.history.moments[1::2]]
    assert [(each.epoch, each.first_step) for each in profile(run).history()] == [(0, 0), (1, 21)]


def test_windows_too_short_to_judge_are_joined():
    brief = [loader(10, blocked=5, steps=2) for _ in range(9)]
    assert [each.steps for each in profile(over_time(brief)).history()] == [5, 6, 8]


def test_a_cold_first_epoch_is_told_apart_and_gets_no_remedy():
    run = over_time(windows(40, 40), windows(0.5, 0.5), windows(0.5, 0.5))
    found = diagnose(run)
    assert [each.starved for each in found.passes] == [True, False, False]
    assert [each.epoch for each in found.history()] == [0, 0, 1, 1, 2, 2]
    assert kinds(found) == ["slow_first_pass"] and found.remedy is None
    assert "Only the first epoch is slow: it waited 80%" in found.findings[0].text
    assert "MOSTLY IN THE FIRST EPOCH" in report(run) and "cheaper" not in report(run)
    assert (found.passes[0].passes, found.passes[0].history(), kinds(found.passes[0])) == ([],) * 3


def test_later_epochs_that_are_starved_too_keep_the_remedy():
    found = diagnose(over_time(windows(90, 90), windows(20, 20), windows(20, 20)))
    assert found.findings[0].text.startswith("The first epoch") and found.remedy is not None


def test_later_epochs_that_are_starved_by_another_stage_keep_the_remedy():
    def epoch(reading):
        return [loader(10, blocked=reading, sampler=12, steps=20)]

    run = over_time(epoch(90), epoch(4), epoch(4))
    found = diagnose(run)
    assert found.remedy is not None and "MOSTLY" not in report(run)
    assert found.findings[0].text.startswith(
        "The first epoch is slower: a step waited 102 ms, mostly for Photos, and in later ones "
        "16 ms, mostly for Sampler(Photos)."
    )


def test_a_first_epoch_that_is_slower_throughout_is_no_cold_cache():
    run = over_time(*([loader(own, blocked=4 * own, steps=20)] for own in (14, 3, 3)))
    assert kinds(diagnose(run)) == [] and diagnose(run).remedy and "MOSTLY" not in report(run)
    idle = over_time(*([loader(ms / 1000, blocked=ms, steps=20)] for ms in (50, 10, 10)))
    assert kinds(diagnose(idle)) == ["slow_first_pass"]


def test_a_first_epochs_figure_is_that_of_its_own_diagnosis():
    def epoch(ms):
        return [loader(10, blocked=ms, steps=20, boot=12)]

    found = diagnose(over_time(epoch(20), epoch(0.1), epoch(0.1)))
    first, later, _ = (f"{each.wait_fraction:.0%}" for each in found.passes)
    assert f"waited {first} of its time, mostly for Photos, and the later ones {later}." in (
        found.findings[0].text
    )


@pytest.mark.parametrize("passes", [[[40, 40], [1, 1], [1, 1]], [[1] * 5 + [40] * 5]])
def test_a_wait_that_the_device_hid_has_no_trend(passes):
    run = over_time(*(windows(*waits) for waits in passes))
    plus(run.sites[0], looks_with_cuda=1, gpu_checked_ns=100, gpu_idle_ns=1)
    assert not {"slow_first_pass", "slowdown"} & set(kinds(diagnose(run)))


def test_a_loop_that_slowed_down_late_is_not_told_that_loading_would_gain_little():
    text = report(over_time(windows(*[0.1] * 30, *[6] * 4)))
    assert text.startswith("NOT STARVED") and "slowed down" in text and "gain little" not in text


def test_a_slowdown_is_found_after_a_cold_first_epoch():
    run = over_time(windows(*[200] * 6), windows(1, 1, 1), windows(20, 20, 20))
    assert kinds(diagnose(run)) == ["slow_first_pass", "slowdown"]


def test_even_epochs_have_no_finding():
    assert kinds(diagnose(over_time(windows(20, 21), windows(22, 20)))) == []


@pytest.mark.parametrize(
    ("usual", "ms", "item", "key", "found"),
    [
        (10, 50, 13, None, True),
        (10, 25, 13, None, False),
        (0.01, 0.5, 13, None, False),
        (10, 50, 0, None, False),
        (10, 50, 0, "a.jpg", True),
    ],
)
def test_what_makes_a_straggler(usual, ms, item, key, found):
    sites = [slow_call(*serial(5, cpu=usual), ms, item, key)]
    assert [each.stalled for each in diagnose(sites).stragglers] == [True] * found


@pytest.mark.parametrize(
    ("rank", "ms", "found"),
    [(0, 2, False), (0, 15, False), (0, 30, True), (1, 15, True), (1, 2, False)],
)
def test_a_straggler_is_long_beside_a_step(rank, ms, found):
    healthy, starved = serial(40, cpu=1, each=10), serial(10, cpu=31, each=310)
    slow_call((healthy, starved)[rank][0], ms, key="7")
    assert bool(diagnose(process(healthy, rank=0), process(starved, rank=1)).stragglers) == found


@pytest.mark.parametrize(
    ("key", "sample"),
    [
        ("7", "index 7"),
        ("7,8", "indices 7, 8"),
        ("...5,6,7,8,9", "indices 6, 7, 8, …"),
        ("a", "key a"),
    ],
)
def test_a_batch_of_indices_is_named_briefly(key, sample):
    sites = [slow_call(*serial(5, cpu=1, role="lookup"), 300, key=key)]
    assert diagnose(sites).stragglers[0].sample == sample


@pytest.mark.parametrize(("wait_at", "stalled"), [(1100, True), (1295, False), (5000, False)])
def test_a_straggler_stalled_the_loop_only_if_that_waited_for_it(wait_at, stalled):
    sites = behind_a_prefetch(2, waited=0)
    slow_call(sites[1], 300, key="a.jpg", at=1000)
    slow_call(sites[0], abs(1300 - wait_at), at=wait_at)
    assert [each.stalled for each in diagnose(sites).stragglers] == [stalled]
    assert "a.jpg took 300 ms" in report(sites) and ("stalled" in report(sites)) == stalled


@pytest.mark.parametrize(
    ("ms", "besides", "slow"), [(20, 0, [2]), (13, 0, []), (20, 100, []), (10, 0, [])]
)
def test_what_makes_a_worker_slow(ms, besides, slow):
    workers = [
        process([work("decode", ms if n == 2 else 10), work("crop", besides)], worker=n)
        for n in range(3)
    ]
    assert [each.worker for each in diagnose(*workers).slow_workers] == slow


def test_a_few_first_steps_alone_are_too_little():
    assert (
        diagnose(over_time(*[[loader(0, blocked=30, steps=0)] for _ in range(4)])).starved is None
    )


def test_a_pool_has_stragglers_and_a_branch_that_only_waited_has_none():
    root = read(queue("pool", 10, queue="pool", workers=2, buffer=4), 10, 2)
    decode = slow_call(work("decode", 12, work_of="pool"), 500, key="a.jpg")
    assert [(each.stage, each.key) for each in diagnose([root, decode]).stragglers] == [
        ("pool", "a.jpg")
    ]
    assert diagnose([slow_call(read(queue("branch", 10), 10, 2), 500)]).stragglers == []
