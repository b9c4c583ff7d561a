"""A wait for another rank goes to that rank and its cause."""

from made_up import diagnose, kinds, loader, process, read, report, slow_call, work
from pytest import approx

import instrument
from datapipes import IterableWrapper
from datapipes.iter import FullSync


def synced(rank, own, reading, waiting):
    sync = work("FullSync", blocked=waiting, collective=True, inputs=["read"])
    sites = [work("read", blocked=reading, function="read"), read(sync, reading + waiting, own)]
    return process(sites, rank=rank, host=str(rank))


def waits(loop):
    return [(each.rank, each.kind, each.stage, round(each.share, 2)) for each in loop.waits_for]


def test_a_slow_step_on_another_rank_starves_nobody():
    ranks = synced(0, 49, 0, 1), synced(1, 19, 0, 31)
    found = diagnose(*ranks)
    assert [each.starved for each in (found, *found.ranks.values())] == [False] * 3
    assert waits(found.ranks[1]) == [(0, "step", None, 0.6)] and waits(found.ranks[0]) == []
    assert "Rank 1 waits 60% of the time in fullsync, mostly for the slower step on rank 0" in (
        report(*ranks)
    )


def test_a_slow_stage_on_another_rank_is_the_cause():
    ranks = synced(0, 19, 30, 1), synced(1, 9, 0, 41), synced(2, 9, 0, 41)
    found = diagnose(*ranks)
    assert (found.rank, found.bottleneck.name, found.wait_fraction) == (0, "read", approx(0.6))
    assert waits(found.ranks[2]) == [(0, "stage", "read", 0.6), (0, "step", None, 0.2)]
    assert found.to_dict()["ranks"]["1"]["waits_for"][0]["stage"] == "read"
    assert "Ranks 1 and 2 wait 80% of the time in fullsync, mostly for read on rank 0" in (
        report(*ranks)
    )
    assert found.predict(faster={"read": 30}) == approx(49 / 20)


def test_a_ranks_own_slower_step_limits_the_gain():
    found = diagnose(synced(0, 10, 40, 0.1), synced(1, 40, 0, 10.1))
    assert found.predict(faster={"read": 40}) == approx(50 / 40)


def test_waiting_in_fullsync_makes_no_slow_rank_and_no_straggler():
    ranks = synced(0, 49, 0, 1), synced(1, 49, 0, 1), synced(2, 19, 0, 31)
    slow_call(ranks[2].sites[1], 900)
    assert (diagnose(*ranks).slow_ranks, diagnose(*ranks).stragglers) == ([], [])


def test_a_wait_that_no_rank_explains_is_pointed_out():
    alone, in_turn = [synced(1, 20, 0, 30)], [synced(n, 20, 0, 30) for n in (0, 1)]
    assert diagnose(*alone).starved is diagnose(*in_turn).starved is False
    assert "This rank waits 60% of the time in fullsync" in report(*alone)
    assert "Every rank waits 60% of the time in fullsync" in report(*in_turn)


def test_a_small_difference_is_no_wait_for_a_rank():
    assert diagnose(synced(0, 49, 0, 1), synced(1, 48.5, 0, 1.5)).ranks[1].waits_for == []
    found = diagnose(synced(0, 49, 0, 1), synced(1, 46, 0, 4))
    assert waits(found.ranks[1]) == [(0, "step", None, 0.06)] and "collective" not in kinds(found)


def test_fullsync_is_such_a_stage_where_its_source_is_timed_apart():
    with instrument.profile() as prof:
        list(IterableWrapper(range(3)).fullsync().named("after a pipe"))
        list(FullSync(range(3)).named("after a range"))
    stages = prof.capture().catalog.stages
    assert [each.name for each in stages if each.definition.collective] == ["after a pipe"]


def ddp(own, **other):
    return [
        process(loader(10, blocked=40), rank=0, host="0"),
        process(loader(own, blocked=1, **other), rank=1, host="1"),
    ]


def test_own_time_that_a_starved_rank_lacks_is_a_wait_for_it():
    found = diagnose(*ddp(49))
    assert waits(found.ranks[1]) == [(0, "stage", "Photos", 0.78)] and found.waits_for == []
    assert "Rank 1 waits up to 78% of the time in collectives, mostly for Photos on rank 0" in (
        report(*ddp(49))
    )


def test_ranks_that_are_out_of_step_or_computing_wait_for_nobody():
    computing = ddp(49)
    root = computing[1].sites[0].totals
    root.sums = root.sums._replace(loop_blocked_ns=0)
    for ranks in (ddp(30), ddp(49, steps=50), computing):
        found = diagnose(*ranks)
        assert found.ranks[1].waits_for == [] and "collective" not in kinds(found)
