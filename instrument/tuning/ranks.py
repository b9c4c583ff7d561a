"""Lets the ranks of a job tell each other what they have measured, so that all decide alike.

They use the job's key-value store. A collective could be out of order with those of the program.
"""

from __future__ import annotations

import json
import pickle
import sys
from time import monotonic, sleep
from typing import Any, TypeVar

T = TypeVar("T")
JOINING_S = 5.0  # a rank that reads no batches, as when the first reads for all, never comes
PATIENCE_S = 120.0


class Ranks:
    """With no store, this process is alone. `name` is the same on all ranks, and used once."""

    def __init__(self, store: Any = None, rank: int = 0, total: int = 1, name: str = "") -> None:
        self._store, self._rank, self._total, self._name = store, rank, total, name
        self._members = [rank] if store is None else []
        self._meetings = 0

    @classmethod
    def of_this_job(cls, name: str) -> Ranks:
        distributed = sys.modules["torch"].distributed
        if not distributed.is_available() or not distributed.is_initialized():
            return cls()
        store = distributed.distributed_c10d._get_default_store()
        return cls(store, distributed.get_rank(), distributed.get_world_size(), name)

    @property
    def is_alone(self) -> bool:
        return len(self._members) == 1

    def join(self) -> bool:
        """False if the others have begun without this rank."""
        if not self._members:
            self._store.set(self._key(self._rank), b"here")
            self._wait([self._key(rank) for rank in range(self._total)], JOINING_S)
            present = [rank for rank in range(self._total) if self._store.check([self._key(rank)])]
            agreed = self._store.compare_set(self._key("members"), "", json.dumps(present))
            self._members = json.loads(agreed)
        return self._rank in self._members

    def exchange(self, mine: T) -> list[T]:
        """Each member's value, in the same order for all. Raises TimeoutError."""
        if self.is_alone:
            return [mine]
        self._meetings += 1
        self._store.set(self._key(self._rank), pickle.dumps(mine))
        keys = [self._key(rank) for rank in self._members]
        if not self._wait(keys, PATIENCE_S):
            raise TimeoutError("the ranks do not take their batches in step")
        return [pickle.loads(self._store.get(key)) for key in keys]

    def _key(self, last: object) -> str:
        return f"pipespan-tune/{self._name}/{self._meetings}/{last}"

    def _wait(self, keys: list[str], seconds: float) -> bool:
        """The store's own `wait` would keep other threads from using it."""
        until = monotonic() + seconds
        while not (has_all := bool(self._store.check(keys))) and monotonic() < until:
            sleep(0.002)
        return has_all
