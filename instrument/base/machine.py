"""What this process has of its machine: cores, memory, and the ranks that it shares them with.

psutil knows nothing of control groups or of a thread's wait for a core, and finds dirty pages only
by parsing every mapping, so those are read here. It is slow to import, and is loaded on first use.
"""

from __future__ import annotations

import functools
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Iterator
from typing import Any

from _native.system.errors import pass_on_interrupt
from instrument.base import topology


def allowed_cores() -> list[int]:
    if hasattr(os, "sched_getaffinity"):
        return sorted(os.sched_getaffinity(0))
    return list(range(os.cpu_count() or 1))


def cores() -> float:
    return min([len(allowed_cores()), *quotas()])


def quotas(root: str = "/") -> Iterator[float]:
    """In cores, for this process's group and each one above it."""
    for folder, is_v1 in _groups("cpu", root):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if is_v1 else ["cpu.max"]
        words = [word for name in names for word in _words(os.path.join(folder, name))]
        if len(words) == 2 and all(word.isdecimal() and int(word) for word in words):
            yield int(words[0]) / int(words[1])


def available_bytes() -> int:
    """What the host, and every group that this process is in, can still give it."""
    import psutil

    try:
        host = psutil.virtual_memory().available
    except OSError as error:  # there is no /proc
        pass_on_interrupt(error)
        host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2
    return min([host, *room_in_groups()])


def room_in_groups(root: str = "/") -> Iterator[int]:
    """In bytes, under each limit. Cached files can be dropped, but shared memory cannot."""
    for folder, is_v1 in _groups("memory", root):
        names = ["memory.limit_in_bytes"] if is_v1 else ["memory.max", "memory.high"]
        words = [word for name in names for word in _words(os.path.join(folder, name))]
        if limits := [int(word) for word in words if word.isdecimal()]:
            sizes = dict(itertools.pairwise(_words(os.path.join(folder, "memory.stat"))))
            kept = ("total_rss", "total_shmem") if is_v1 else ("anon", "shmem")
            if "hierarchical_memory_limit" in sizes:  # of groups above a container's view
                limits.append(int(sizes["hierarchical_memory_limit"]))
            yield max(0, min(limits) - sum(int(sizes.get(name, 0)) for name in kept))


def _groups(controller: str, root: str) -> Iterator[tuple[str, bool]]:
    """The folders of this process's group and of those above it, and whether each is cgroup v1."""
    groups = _words(os.path.join(root, "proc/self/cgroup")) or ["0::/"]
    for _, controllers, path in (each.split(":", 2) for each in groups if each.count(":") > 1):
        if controllers and controller not in controllers.split(","):
            continue
        top = os.path.join(root, "sys/fs/cgroup", controllers)
        if controllers and not os.path.isdir(top):  # "cpuacct,cpu" is mounted as "cpu,cpuacct"
            top = os.path.join(root, "sys/fs/cgroup", controller)
        steps = [step for step in path.split("/") if step]
        # A container sees its own group as the top, whatever the path says.
        for depth in range(len(steps) + 1):
            yield os.path.join(top, *steps[:depth]), bool(controllers)


def local_ranks() -> int | None:
    """How many ranks of this job are on this host, if that can be told."""
    return _number("LOCAL_WORLD_SIZE") or _tasks_on_host() or _ranks_by_position()


def ranks_on_these_cores() -> int | None:
    """Slurm and MPI may have given each rank cores of its own, which are not divided again."""
    if _number("LOCAL_WORLD_SIZE") or not (tasks := _tasks_on_host()):
        return local_ranks()
    of_job = _number("SLURM_CPUS_ON_NODE") or os.cpu_count() or 1
    return min(tasks, math.ceil(tasks * len(allowed_cores()) / of_job))


def _tasks_on_host() -> int:
    """Those of mpirun or srun; 0 for a single one, which may be a launcher itself."""
    tasks = _number("OMPI_COMM_WORLD_LOCAL_SIZE") or _number("MPI_LOCALNRANKS")
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")  # such as "4(x2),3"
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", listed) if listed else []
    by_node = [int(count) for count, nodes in runs for _ in range(int(nodes or 1))]
    if not tasks and (node := _number("SLURM_NODEID")) < len(by_node):
        tasks = by_node[node]
    return tasks if tasks > 1 else 0


def _ranks_by_position() -> int | None:
    """Lightning's launchers and `torch.multiprocessing.spawn` give no count for the host."""
    rank = topology.rank()
    world = (rank.total if rank else 0) or _number("WORLD_SIZE")
    if not world:
        return None
    if rank is not None and "LOCAL_RANK" in os.environ and (node := _number("NODE_RANK")):
        return max(1, (rank.number - _number("LOCAL_RANK")) // node)
    if os.environ.get("MASTER_ADDR") in ("127.0.0.1", "localhost", "::1"):  # no other host has it
        return world
    # On the first of several hosts, each GPU is taken to have a rank.
    cuda = sys.modules.get("torch.cuda")
    if cuda is not None and getattr(cuda, "is_initialized", bool)():
        return min(world, int(cuda.device_count()))
    return None


def _number(variable: str) -> int:
    text = os.environ.get(variable, "")
    return int(text) if text.isdecimal() else 0


def resident_bytes() -> int:
    """The memory that a fork has to copy the page tables of; 0 where it is unknown."""
    return int(getattr(_memory_of(None), "rss", 0))


def anonymous_bytes(pid: int | None = None) -> int:
    """Resident memory that is of no file, and not shared memory; 0 where it is unknown."""
    memory = _memory_of(pid)
    return int(memory.rss - memory.shared) if hasattr(memory, "shared") else 0


def open_descriptors() -> int:
    """0 where it is unknown."""
    try:
        return len(os.listdir("/dev/fd"))
    except OSError as error:
        pass_on_interrupt(error)
        return 0


def own_process() -> Any:
    """psutil's, which takes longer to make than to ask."""
    return _process(os.getpid())


@functools.lru_cache(maxsize=1)
def _process(pid: int) -> Any:
    import psutil

    return psutil.Process(pid)


def _memory_of(pid: int | None) -> Any:
    import psutil

    try:
        return (own_process() if pid is None else psutil.Process(pid)).memory_info()
    except (psutil.Error, OSError, ValueError) as error:
        pass_on_interrupt(error)
        return None


def dirty_bytes(pid: int | str = "self") -> tuple[int, int]:
    """Written pages that are this process's alone, and those that it shares."""
    sizes = dict(itertools.pairwise(_words(f"/proc/{pid}/smaps_rollup")))
    return int(sizes.get("Private_Dirty:", 0)) << 10, int(sizes.get("Shared_Dirty:", 0)) << 10


def main_thread_cpu_ns() -> int | None:
    """None where it is unknown.

    `pthread_getcpuclockid` takes a thread's `ident` for an address, and under gevent that is a
    greenlet's. Linux names the same clock by the thread's number, which here is the process's.
    """
    if sys.platform != "linux":
        return None
    try:
        return time.clock_gettime_ns(~os.getpid() << 3 | 6)
    except OSError as error:
        pass_on_interrupt(error)
        return None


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
