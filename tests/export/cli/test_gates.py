"""`diff --fail-above` and `report --fail-on`, on made-up runs."""

import ast
import time
from pathlib import Path

import made_up
import pytest
import torch
from click.testing import CliRunner
from command import pipespan, refused
from made_up import keeping, loader, over_time, read, serial, work

import export
import instrument
from export.cli import diff, main, report
from instrument.diagnosis import findings
from instrument.diagnosis.samples import samples_a_step
from instrument.reading.tallies import SAMPLES, TRAINS, Samples


@pytest.fixture
def run(tmp_path):
    """Runs a command on made-up profiles, and gives its status and its output."""

    def invoke(command, profiles, *options):
        paths = [
            str(export.to_parquet(made_up.profile(*each), tmp_path / f"{at}.parquet"))
            for at, each in enumerate(profiles)
        ]
        result = CliRunner().invoke(
            main.pipespan, [command.command.name, *paths, *options], catch_exceptions=False
        )
        return result.exit_code, result.output

    return invoke


@pytest.fixture
def gate(run):
    return lambda old, new, *more: run(diff, [[old], [new]], "--fail-above", "20", *more)


def batches(size, workers=0, sample=10, own=12, fixed=0, one_call=False, **fields):
    """A DataLoader. A sample takes `sample` ms, and receiving or sampling a batch `fixed` ms."""
    steps = 1600 // size
    once = {"receive" if workers else "sampler": fixed}
    sites = loader(own, blocked=sample * size, workers=workers, steps=steps, **once, **fields)
    if one_call:
        sites[0].definition.batch_size = size
    else:
        passes = fields.get("passes", 1)
        sites[1] = work("Photos", blocked=sample * size, each=size, steps=steps, passes=passes)
    return sites


@pytest.mark.parametrize("options", [(), ("--per", "item"), ("--per", "step")])
def test_lost_workers_fail_though_no_stage_is_slower(gate, options):
    status, said = gate(batches(4, workers=4), batches(4), *options)
    assert status == 1 and "slower: (the wait" in said and said.count("◀") == 1
    assert gate(batches(4), batches(4, workers=4), *options)[0] == 0


@pytest.mark.parametrize("one_call", [False, True], ids=["__getitem__", "__getitems__"])
@pytest.mark.parametrize("workers", [0, 4])
@pytest.mark.parametrize("own", [lambda size: 12, lambda size: 3 * size], ids=["fixed", "growing"])
@pytest.mark.parametrize("sizes", [(4, 16), (16, 2), (1, 8)], ids=str)
def test_another_batch_size_alone_passes_and_hides_nothing(gate, sizes, own, workers, one_call):
    def sized(size, **changes):
        return batches(
            size, **{"workers": workers, "own": own(size), "fixed": 4} | changes, one_call=one_call
        )

    status, said = gate(*map(sized, sizes))
    assert status == 0 and "ms/sample" in said and "{} in A and {} in B".format(*sizes) in said
    # One call for a smaller batch may be all fixed cost, until it takes longer than it did.
    slower = 16 * (sizes[0] / sizes[1] if one_call and sizes[0] > sizes[1] else 1)
    worse = {"workers": 1} if workers else {"sample": slower}
    assert gate(sized(sizes[0]), sized(sizes[1], **worse))[0] == 1


def test_a_cost_for_each_batch_is_told_as_the_batch_size(gate):
    status, said = gate(batches(16, sample=0.1, fixed=8), batches(2, sample=0.1, fixed=8))
    assert status == 0 and "from the batch size" in said


def test_a_larger_batch_may_take_longer_to_come_first(gate):
    def sized(size, boot):
        return batches(size, workers=4, own=3 * size, boot=boot, passes=3)

    assert gate(sized(4, 200), sized(16, 800))[0] == 0
    assert gate(sized(4, 200), sized(4, 800))[0] == 1


def test_start_up_is_compared_only_if_both_runs_show_that_it_recurs(gate):
    def epochs(count, start):
        return over_time(*([batches(4, workers=2, start=start)] for _ in range(count)))

    assert gate(epochs(1, 3000), epochs(3, 3000))[0] == 0
    assert gate(epochs(3, 10), epochs(3, 3000))[0] == 1


@pytest.mark.parametrize(("own", "status"), [(9.8, 0), (8, 1)])
def test_a_wait_that_stays_slight_is_negligible(gate, own, status):
    assert gate(batches(4, workers=4), batches(4, workers=4, own=own))[0] == status


def test_each_loop_is_compared_with_its_own(gate):
    def both(workers):
        held = loader(12, blocked=40, workers=workers, name="DataLoader#2", dataset="Held")
        return batches(4, workers=2) + held

    status, said = gate(both(4), both(0))
    assert status == 1 and "slower: (the wait for DataLoader#2) (from 0)\n" in said


def test_a_loop_is_followed_when_its_last_stage_is_another(gate):
    ahead = read(made_up.queue("ahead", 0, queue="prefetch", buffer=4, inputs=["decode"]), 0, 20)
    assert gate([ahead, work("decode", blocked=15)], serial(20, blocked=15))[0] == 1


def test_samples_are_counted_after_filters_and_shards():
    def loop(size, source, **traits):
        root = read(work("batch", 1, inputs=["keep"]), 3, 1)
        kept = work("keep", 1, each=size, inputs=["source"], **traits)
        return made_up.diagnose([root, kept, work("source", 1, each=source)])

    assert samples_a_step(loop(1, 10), loop(8, 80)) == (1, 8)
    assert samples_a_step(loop(1, 4, shards=True), loop(1, 1, shards=True)) == (1, 1)


def test_a_dataset_that_makes_whole_batches_has_its_samples_counted():
    class Rows:
        def __len__(self):
            return 48

        def __getitems__(self, indices):
            time.sleep(0.001)
            return indices

    def recorded(**options):
        with instrument.profile(mode="summary") as prof:
            list(torch.utils.data.DataLoader(Rows(), **options))
        return prof.diagnose()

    by_sampler = recorded(batch_sampler=torch.utils.data.BatchSampler(range(48), 8, False))
    assert samples_a_step(recorded(batch_size=2), by_sampler) == (2, 8)


def duplicates():
    same = {SAMPLES: Samples(1, list(range(50))).numbers()}
    own = [work("Photos", steps=0, passes=0)]
    return [loader(50, cpu=1, workers=2), *(keeping(own, "Photos", same, worker=n) for n in (0, 1))]


@pytest.mark.parametrize(
    ("processes", "conditions", "named"),
    [
        (duplicates(), ["data"], "duplicates"),
        (duplicates(), ["starved", "duplicates"], "duplicates"),
        (duplicates(), ["starved, same_order,coverage"], None),
        ([serial(5, cpu=20)], ["starved,data"], "starved (decode waited 80%)"),
        ([serial(5, cpu=20)], ["data"], None),
        ([loader(1, cpu=10, no_core=30)], ["data"], None),
        ([loader(1, cpu=10, no_core=30)], ["busy_host"], "busy_host"),
    ],
)
@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_report_fails_on_what_it_is_told_to(run, processes, conditions, named, form):
    status, said = run(report, [processes], *form, *(f"--fail-on={each}" for each in conditions))
    assert status == bool(named) and said.endswith(f"failed on {named}\n") == bool(named)
    assert said.startswith(run(report, [processes], *form)[1])


@pytest.mark.parametrize(("steps", "status"), [(5, 0), (100, 1)])
def test_a_starved_validation_loop_fails_only_if_it_costs_the_run(run, steps, status):
    sites = serial(50, cpu=1) + serial(1, cpu=20, label="held", steps=steps)
    assert (
        run(report, [[keeping(sites, "decode", {TRAINS: [9, 0]})]], "--fail-on=starved")[0]
        == status
    )


def test_a_starved_rank_fails_beside_a_fed_one_that_waits_longer(run):
    ranks = [made_up.process(serial(100, cpu=9), rank=0), made_up.process(serial(5, cpu=5), rank=1)]
    assert run(report, [ranks], "--fail-on=starved")[0] == 1


def test_what_cannot_be_judged_does_not_pass(run):
    for sites, condition in (serial(5, cpu=5, steps=2), "starved"), ([work("idle")], "data"):
        with pytest.raises(ValueError, match="cannot judge"):
            run(report, [[sites]], "--fail-on", condition)


def test_an_unknown_kind_is_refused_with_the_known_ones():
    result = pipespan("report", "anything", "--fail-on", "data,duplicate")
    refused(result, "'duplicate'", "starved", "duplicates", "skipped_batches")


def test_every_kind_of_finding_can_be_asked_for():
    sources = (path.read_text() for path in Path(findings.__file__).parent.rglob("*.py"))
    calls = (n for text in sources for n in ast.walk(ast.parse(text)) if isinstance(n, ast.Call))
    firsts = [call.args[0] for call in calls if getattr(call.func, "id", "") == "Finding"]
    made = {each.value for each in firsts if isinstance(each, ast.Constant)}
    assert "gc" in made and made <= findings.AFFECTS.keys()
