import pytest
from made_up import diagnose, loader, process

from instrument.diagnosis.cores import left_by_others, share_of_host
from instrument.diagnosis.model import Cost, Flow, Lane


def ranks(*cpus, **fields):
    return [
        process([], rank=rank, cpus=tuple(own), **{"cores": len(own)} | fields)
        for rank, own in enumerate(cpus)
    ]


@pytest.mark.parametrize(
    ("everyone", "cores"),
    [
        (ranks(range(8)), 8),
        (ranks(range(8), range(8)), 4),
        (ranks(range(4), range(4, 8)), 4),
        (ranks(range(4), range(2, 6)), 3),
        (ranks(range(8), local_ranks=4), 2),
        (ranks(range(64), range(64), cores=6), 3),
        (ranks(range(32), range(32, 64), cores=6), 3),
        (ranks(range(64), cores=0.5), 0.5),
        (ranks(*[range(2)] * 8), 1),
        ([*ranks(range(8)), process([], rank=1, host="another")], 8),
        ([*ranks(range(8), range(8)), process([])], 4),  # a launcher only waits
    ],
)
def test_a_ranks_share_of_its_host(everyone, cores):
    assert share_of_host(everyone[0], everyone) == pytest.approx(cores)


@pytest.mark.parametrize(
    ("workers", "cpu", "no_core", "left"),
    [
        (3, 100, 200, 1),
        (3, 250, 50, None),  # it got most of what it wanted
        (16, 400, 1200, None),  # its own workers fill the cores
        (16, 100, 1500, 1),
        (16, 100, 100, None),  # many threads that wake together
        (3, 5, 5, None),  # too little to matter
    ],
)
def test_a_busy_host_is_told_from_too_many_workers(workers, cpu, no_core, left):
    behind = Lane("pool", workers, costs=[Cost(cpu=cpu, no_core=no_core)])
    assert left_by_others(Flow(Cost(), Lane(feeders=[behind]), 4), 100) == left


def test_a_busy_host_does_not_rule_out_workers_for_work_that_mostly_blocks():
    sites = loader(1, cpu=4, blocked=40, no_core=6)
    diagnosis = diagnose(process(sites, cores=1))
    assert diagnosis.judged.measured.flow.cores == pytest.approx(0.4)  # 4 ms of the 10 it asked for
    assert diagnosis.remedy.action == "loader_workers" and diagnosis.remedy.low > 2
