"""What this process has of its machine: cores within its affinity and quotas, and memory."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterator

from _native.system.errors import pass_on_interrupt


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores() -> float:
    return min([len(allowed_cores()), *quotas()])


def quotas(root: str = "/") -> Iterator[float]:
    """In cores, for this process's group and each one above it."""
    groups = _words(os.path.join(root, "proc/self/cgroup")) or ["0::/"]
    for _, controllers, path in (each.split(":", 2) for each in groups if each.count(":") > 1):
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if controllers else ["cpu.max"]
        steps = [step for step in path.split("/") if step]
        # A container sees its own group as the top, whatever the path says.
        for depth in range(len(steps) + 1):
            folder = os.path.join(root, "sys/fs/cgroup", controllers, *steps[:depth])
            words = [word for name in names for word in _words(os.path.join(folder, name))]
            if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
                yield int(words[0]) / int(words[1])


def resident_bytes() -> int:
    """The memory that a fork has to copy the page tables of; 0 where it is unknown."""
    pages = _words("/proc/self/statm")
    return int(pages[1]) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def anonymous_bytes(pid: int | str = "self") -> int:
    """Resident memory that is of no file, and not shared memory; 0 where it is unknown."""
    pages = _words(f"/proc/{pid}/statm")
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else 0


def available_bytes() -> int:
    """What the host, and this process's group, can still give it. A guess where that is unknown."""
    sizes = dict(itertools.pairwise(_words("/proc/meminfo")))
    found = [int(sizes["MemAvailable:"]) << 10] if "MemAvailable:" in sizes else []
    own = next((each[3:] for each in _words("/proc/self/cgroup") if each.startswith("0::")), "")
    for folder, limit, use in (
        (f"/sys/fs/cgroup{own}", "memory.max", "anon"),
        ("/sys/fs/cgroup", "memory.max", "anon"),
        ("/sys/fs/cgroup/memory", "memory.limit_in_bytes", "total_rss"),
    ):
        if (most := "".join(_words(f"{folder}/{limit}"))).isdecimal():
            used = dict(itertools.pairwise(_words(f"{folder}/memory.stat"))).get(use, 0)
            found.append(max(0, int(most) - int(used)))
    return min(found, default=os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2)


def dirty_bytes(pid: int | str = "self") -> tuple[int, int]:
    """Written pages that are this process's alone, and those that it shares."""
    sizes = dict(itertools.pairwise(_words(f"/proc/{pid}/smaps_rollup")))
    return int(sizes.get("Private_Dirty:", 0)) << 10, int(sizes.get("Shared_Dirty:", 0)) << 10


def thread_times() -> dict[int, tuple[int, int]]:
    """How long each thread has run, and waited for a core. Empty where it is unknown."""
    threads = os.listdir("/proc/self/task") if os.path.isdir("/proc/self/task") else []
    times = {int(each): _words(f"/proc/self/task/{each}/schedstat") for each in threads}
    return {thread: (int(ns[0]), int(ns[1])) for thread, ns in times.items() if ns}


def _words(path: str) -> list[str]:
    try:
        with open(path, "rb", buffering=0) as file:
            return file.read().decode(errors="replace").split()
    except OSError as error:
        pass_on_interrupt(error)  # a TimeoutError is one
        return []
