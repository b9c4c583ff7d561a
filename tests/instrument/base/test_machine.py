import os
import sys

import pytest

from instrument.base import machine, topology

V1 = {"cpu,cpuacct/job/cpu.cfs_period_us": "100000\n"}


@pytest.mark.parametrize(
    ("groups", "files", "quotas"),
    [
        ("0::/\n", {"cpu.max": "150000 100000\n"}, [1.5]),
        ("0::/\n", {"cpu.max": "max 100000\n"}, []),
        ("0::/pod/job\n", {"pod/cpu.max": "400 100", "pod/job/cpu.max": "600 100"}, [4, 6]),
        ("0::/as/the/host/has/it\n", {"cpu.max": "200 100"}, [2]),
        ("3:cpu,cpuacct:/job\n", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "50000"}, [0.5]),
        ("3:cpu,cpuacct:/job\n", V1 | {"cpu,cpuacct/job/cpu.cfs_quota_us": "-1"}, []),
        ("3:cpuacct,cpu:/\n", {"cpu/cpu.cfs_quota_us": "3", "cpu/cpu.cfs_period_us": "1"}, [3]),
        ("4:memory:/\n", {"cpu.max": "200 100"}, []),
        ("0::/\n", {"cpu.max": "200 0"}, []),
        ("", {}, []),
    ],
)
def test_quotas_of_both_cgroup_versions(tmp_path, groups, files, quotas):
    assert list(machine.quotas(made_up_root(tmp_path, groups, files))) == quotas


def made_up_root(folder, groups, files):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return str(folder)


@pytest.mark.parametrize(
    ("groups", "files", "room"),
    [
        ("0::/job/task", {"job/memory.max": "90", "job/task/memory.max": "max"}, [90]),
        ("0::/", {"memory.max": "90", "memory.stat": "anon 10\nfile 70\nshmem 50"}, [30]),
        ("0::/", {"memory.max": "max", "memory.high": "9", "memory.stat": "anon 10"}, [0]),
        (
            "4:memory:/job/task\n0::/",
            {
                "memory/job/memory.limit_in_bytes": "90",
                "memory/job/memory.stat": "rss 1\ntotal_rss 10\ntotal_shmem 20\ntotal_cache 50",
            },
            [60],
        ),
        (
            "4:memory:/as/the/host/has/it",
            {
                "memory/memory.limit_in_bytes": "9000",
                "memory/memory.stat": "hierarchical_memory_limit 90\ntotal_rss 10",
            },
            [80],
        ),
        ("", {}, []),
    ],
)
def test_memory_limits_of_both_cgroup_versions(tmp_path, groups, files, room):
    assert list(machine.room_in_groups(made_up_root(tmp_path, groups, files))) == room


def test_the_tightest_limit_decides(monkeypatch):
    monkeypatch.setattr(machine, "room_in_groups", lambda: [1 << 60, 5, 9])
    assert machine.available_bytes() == 5


SRUN = {"SLURM_STEP_TASKS_PER_NODE": "4(x2),2", "SLURM_CPUS_ON_NODE": "8"}


@pytest.mark.parametrize(
    ("variables", "rank", "ranks", "on_these_cores"),
    [
        ({}, None, None, None),
        ({"LOCAL_WORLD_SIZE": "3", **SRUN}, None, 3, 3),
        ({"WORLD_SIZE": "4", "LOCAL_RANK": "1", "MASTER_ADDR": "127.0.0.1"}, None, 4, 4),
        ({"LOCAL_RANK": "1", "MASTER_ADDR": "localhost"}, (1, 2), 2, 2),
        ({"LOCAL_RANK": "1", "NODE_RANK": "2", "MASTER_ADDR": "first"}, (9, 12), 4, 4),
        ({"MASTER_ADDR": "first"}, (9, 12), None, None),
        (SRUN | {"SLURM_NODEID": "1"}, None, 4, 4),
        (SRUN | {"SLURM_NODEID": "2"}, None, 2, 2),
        (SRUN | {"SLURM_CPUS_ON_NODE": "32"}, None, 4, 1),
        ({"SLURM_STEP_TASKS_PER_NODE": "1", "MASTER_ADDR": "localhost"}, (0, 2), 2, 2),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "4"}, None, 4, 2),
    ],
)
def test_ranks_of_each_launcher(monkeypatch, variables, rank, ranks, on_these_cores):
    monkeypatch.setattr(os, "environ", dict(variables))
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(machine, "allowed_cores", lambda: range(8))
    monkeypatch.setattr(topology, "rank", lambda: rank and topology.Share(*rank))
    monkeypatch.delitem(sys.modules, "torch.cuda", raising=False)
    assert (machine.local_ranks(), machine.ranks_on_these_cores()) == (ranks, on_these_cores)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has this clock")
def test_the_main_threads_clock_among_greenlets(python):
    python("""
        from gevent import get_hub, monkey
        monkey.patch_all()
        import time
        from instrument.base import machine
        before = time.thread_time_ns()
        seen = get_hub().threadpool.apply(machine.main_thread_cpu_ns)
        assert before <= seen <= time.thread_time_ns()
    """)


def test_a_loop_in_a_greenlet_is_recorded(python):
    python("""
        from gevent import monkey, spawn
        monkey.patch_all()
        import warnings
        import instrument
        from datapipes import IterableWrapper
        with warnings.catch_warnings(record=True) as heard, instrument.profile() as prof:
            warnings.simplefilter("always")
            spawn(list, IterableWrapper(range(100))).get()
        assert not heard, heard[0].message
        assert sum(event.outcome == "ok" for event in prof.events()) == 100
    """)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert machine.allowed_cores() == [min(allowed)] and machine.cores() <= 1
    finally:
        os.sched_setaffinity(0, allowed)
