"""What things cost that have not run yet, in the units that were timed on the run's machine.

benchmarks/transfer.py sets the multiples beside what a DataLoader really takes.
"""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from instrument.reading.evidence import Speeds

MB, GB = 1 << 20, 1 << 30
PACKED_TENSORS = 4
LOW, LIKELY, HIGH = range(3)  # of a gain
IMPORTS = 1600  # a spawned worker's, in MiB of shared memory that could be filled meanwhile


@dataclass(frozen=True)
class Batch:
    tensors: float = 0.0
    tensor_bytes: float = 0.0
    pickled_bytes: float = 0.0
    objects: float = 0.0
    storage_bytes: float = 0.0  # a view is sent with all of its storage

    @property
    def shared_bytes(self) -> float:
        return max(self.tensor_bytes, self.storage_bytes)

    def packed(self) -> Batch:
        """The same data in a few tensors, at eight bytes a Python object."""
        size = self.tensor_bytes + self.pickled_bytes + 8 * self.objects
        return Batch(max(1, min(self.tensors, PACKED_TENSORS)), size)

    def cloned(self) -> Batch:
        return replace(self, storage_bytes=0)


@dataclass(frozen=True)
class Prices:
    """In nanoseconds of CPU time. `outlook` says for which end of a gain's range."""

    speeds: Speeds = field(default_factory=Speeds)
    outlook: int = LIKELY

    def pick(self, low: float, likely: float, high: float) -> float:
        return (low, likely, high)[self.outlook]

    @property
    def _handover(self) -> float:
        return self.speeds.handover_ns * self.pick(1.4, 1, 0.6)

    @property
    def _shared_mb(self) -> float:
        return self.speeds.shared_mb_ns * self.pick(1.4, 1, 0.6)

    def parts_of(self, batch: Batch) -> dict[str, tuple[float, float]]:
        """To receive and to send each kind of its contents."""
        each = self._handover * (1 + 3 * min(1, batch.tensors) + 2 * batch.tensors)
        shared = self._shared_mb * batch.shared_bytes / MB
        piped = self.speeds.piped_mb_ns * self.pick(1.3, 1, 0.6) * batch.pickled_bytes / MB
        objects = self.speeds.objects_ns * self.pick(2, 1, 0.6) * batch.objects / 1000
        return {
            "tensors": (each + 0.3 * shared, each + self.pick(2, 1.3, 1) * shared),
            "pickled": (0.35 * piped, 0.8 * piped),
            "objects": (objects / 2, objects / 2),
        }

    def transfer(self, batch: Batch) -> tuple[float, float]:
        receiving, sending = map(sum, zip(*self.parts_of(batch).values(), strict=True))
        return receiving, sending

    def as_one_block(self, batch: Batch) -> tuple[float, float]:
        """To receive and to send it through `datapipes.DataLoader`."""
        each = self._handover * (1 + 0.04 * batch.tensors) + self.parts_of(batch)["objects"][0]
        copying = 0.15 * self.speeds.piped_mb_ns * self.pick(2, 1, 0.5) / MB
        return each, each + copying * (batch.tensor_bytes + batch.pickled_bytes)

    def handing_over(self, batch: Batch) -> float:
        """The loop sleeps while a thread of the worker hands it each tensor."""
        return self._handover * 1.5 * batch.tensors

    def item(self, processes: bool) -> float:
        """Through a pool. How large an item is to pickle is not known."""
        return self._handover * (self.pick(1, 0.3, 0.3) if processes else 0.06)

    def fork(self) -> float:
        """In the parent, with stopping the worker."""
        return 14 * self._shared_mb

    def boot(self, resident_bytes: int, forks: bool) -> float:
        """In the worker."""
        return self._shared_mb * (28 + 12 * resident_bytes / GB if forks else IMPORTS)
