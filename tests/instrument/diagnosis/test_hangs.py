"""What counts as a hang, and which rank is to blame, on made-up stalls."""

import made_up
import pytest

from instrument.reading.stalls import Place, Stall, Standing
from instrument.reading.tallies import Tallies, Tally

S = 1_000_000_000
OWN = Place("/code/train.py", "main", 40, True, "step(batch)")
C10D = "/env/site-packages/torch/distributed/distributed_c10d.py"


def stall(*stack, seconds=8, **fields):
    fields = {"sites": [], "is_busy": False, "is_still": True, "is_background": False} | fields
    return Stall(
        1, "MainThread", True, since_ns=100 * S, ns=seconds * S, stack=[*stack, OWN], **fields
    )


def loading(**fields):
    return stall(sites=["decode"], in_a_stage=True, sample="cat.jpg", **fields)


def within(collective):
    return stall(Place(C10D, collective, 1))


def process(*stalls, state="running", last=100, steps=30, passes=0, step_ms=5, **fields):
    sites = made_up.serial(step_ms, cpu=1, steps=steps - 1)
    made_up.plus(sites[0], exhausted=passes - sites[0].totals.sums.exhausted)
    return made_up.process(sites, standing=Standing(state, last * S, list(stalls)), **fields)


def headline(*processes):
    first = made_up.profile(*processes).report().partition("\n\n")[0]
    return first if first.startswith(("HUNG", "DIED")) else ""


@pytest.mark.parametrize(
    ("made", "is_hung"),
    [
        (process(loading()), True),
        (process(loading(), step_ms=4000), False),
        (process(loading(is_background=True)), False),
        (process(loading(), worker=0), False),
        (process(loading(was_cut_short=True, was_interrupted=True), state="finished"), True),
        (process(loading(was_cut_short=True), state="failed"), False),
        (process(loading(was_cut_short=True, seconds=60), state="failed"), True),
        (process(stall()), False),
        (process(stall(), state="killed"), True),
        (process(stall(is_still=False), state="killed"), False),
        (process(stall(is_still=False, seconds=11), state="killed"), True),
        (process(stall(was_cut_short=True), state="failed"), False),
        (process(stall(Place("/env/torch/autograd/graph.py", "run", 1)), rank=0), False),
    ],
)
def test_a_hang_is_an_unusual_stall_that_holds_up_a_loop(made, is_hung):
    assert bool(headline(made)) == is_hung


def test_a_loaders_timeout_is_a_hang_if_it_leaves_a_worker_stuck():
    main = process(loading(was_cut_short=True), state="failed")
    assert headline(main, process(loading(), state="killed", worker=1))


@pytest.mark.parametrize(
    ("other", "said"),
    [
        (process(loading(), rank=1), "waits for its data: blocked for 8.0 s in decode, on sample"),
        (process(state="finished", rank=1), "has exited."),
        (process(state="failed", rank=1), "has ended with an exception."),
        (process(state="killed", rank=1), "has died."),
        (process(state="killed", last=107, rank=1), "is not stuck: it goes on loading."),
        (process(last=99, rank=1), "has loaded nothing since"),
        (process(stall(is_busy=True), rank=1), "is busy outside any collective, at train.py:40."),
        (
            process(within("barrier"), steps=20, passes=1, rank=1),
            "has ended its pass over decode after 20 steps, while rank 0 is still in its own "
            "after 30. It waits in barrier, at train.py:40.",
        ),
    ],
)
def test_the_rank_that_others_wait_for_is_named_with_what_it_does(other, said):
    waiting = [process(within("all_reduce"), rank=number) for number in (0, 2)]
    lead, reason = headline(*waiting, other).split("\n")
    assert lead == "HUNG: Ranks 0 and 2 have waited 8.0 s in all_reduce for rank 1."
    assert reason.startswith(f"Rank 1 {said}")


def test_with_no_rank_to_blame_it_says_what_is_known():
    ranks = [process(within(name), rank=n) for n, name in enumerate(["barrier", "broadcast"])]
    assert "rank 0 in barrier at train.py:40; rank 1 in broadcast at" in headline(*ranks)
    assert "for a rank that is not in this profile" in headline(ranks[0])


def test_a_wait_for_a_gpu_counts_as_a_collective_only_if_another_rank_explains_it():
    synchronizing = process(stall(is_busy=True), rank=0)
    assert "may be a collective for rank 1" in headline(synchronizing, process(loading(), rank=1))
    assert not headline(synchronizing, process(stall(is_busy=True), rank=1))


def test_a_large_job_fits_on_a_screen():
    ranks = [process(within("all_reduce"), rank=number) for number in range(200)]
    report = made_up.profile(*ranks, process(loading(), rank=200)).report()
    assert "Ranks 0, 1, 2, 3, 4, 5, 6 and 193 more have waited" in report
    assert report.count("thread MainThread") == 3 and "and 198 more: `pipespan where`" in report


def test_a_worker_is_not_given_the_sample_of_the_one_before_it():
    worker = process(state="killed", worker=2)
    parent = process(tallies=Tallies({"": {f"died:{worker.pid}": Tally("", [3, 0])}}))
    for pid, sample in ((worker.pid, " Its last sample was 17."), (worker.pid + 1, "")):
        worker.tallies = Tallies({"": {"latest lookup": Tally("", [pid, 17, 0])}})
        died = f"DIED: worker 2, pid {worker.pid} exited with status 3.{sample}"
        assert headline(parent, worker) == died
