import os

import pytest

from instrument.base import machine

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
        ("4:memory:/\n", {"cpu.max": "200 100"}, []),
        ("0::/\n", {"cpu.max": "200 0"}, []),
        ("", {}, []),
    ],
)
def test_quotas_of_both_cgroup_versions(tmp_path, groups, files, quotas):
    named = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (named | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert list(machine.quotas(str(tmp_path))) == quotas


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs affinity")
def test_cores_follow_the_affinity():
    allowed = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(allowed)])
    try:
        assert machine.allowed_cores() == [min(allowed)] and machine.cores() <= 1
    finally:
        os.sched_setaffinity(0, allowed)
