"""The cores and the memory that a process's self-sizing stages divide among themselves."""

from __future__ import annotations

import weakref

from instrument.base import machine, topology

SHARE_OF_MEMORY = 0.25  # of what is free
SMALLEST_PROCESS_BYTES = 32 << 20

_claims: weakref.WeakSet[Claim] = weakref.WeakSet()
after_fork = _claims.clear


def _processes(ranks: int | None) -> int:
    """Those that run the same pipeline for `ranks`."""
    worker = topology.loader_worker()
    return (ranks or 1) * (1 if worker is None else worker.total)


def worker_bytes() -> int:
    """A fork copies some of its parent in time."""
    return max(SMALLEST_PROCESS_BYTES, machine.anonymous_bytes() // 4)


class Claim:
    """One running stage's part. It keeps `cores` and `memory` at what it uses."""

    def __init__(self) -> None:
        self.cores, self.memory = 0.0, 0
        self.all_cores = machine.cores() / _processes(machine.ranks_on_these_cores())
        free = machine.available_bytes() / _processes(machine.local_ranks())
        self.all_memory = round(SHARE_OF_MEMORY * free)
        _claims.add(self)

    def _others(self) -> list[Claim]:
        return [each for each in list(_claims) if each is not self]

    def cores_left(self) -> float:
        """Never less than an even part, or the first to grow would keep everything."""
        others = self._others()
        rest = self.all_cores - sum(each.cores for each in others)
        return max(rest, self.all_cores / (1 + len(others)))

    def memory_left(self) -> int:
        others = self._others()
        rest = self.all_memory - sum(each.memory for each in others)
        return max(rest, self.all_memory // (1 + len(others)))

    def release(self) -> None:
        _claims.discard(self)
