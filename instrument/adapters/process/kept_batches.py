"""Whether the batches that a loop was given are still in memory, by weak references to some."""

from __future__ import annotations

import itertools
import resource
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from _native.stages import running, tallies
from instrument.adapters.stages import attributes
from instrument.base import machine
from instrument.reading.tallies import KEPT, Kept
from instrument.stage import Stage

MOST_BATCHES, MOST_TENSORS, DEEPEST = 32, 8, 3
IN_USE = 2  # steps, for which a loop may well hold a batch


class _Storage(NamedTuple):
    # torch's own, to the memory itself, which outlives a tensor in its views. Python's weak
    # reference to a storage is never cleared in torch 2.4.
    reference: Any
    size: int
    is_shared: bool  # then it holds a descriptor


class _Batch(NamedTuple):
    step: int
    storages: list[_Storage]


class KeptBatches:
    """Of one loop. The batches that it watches are spread evenly over the loop's looks."""

    def __init__(self) -> None:
        self.batches: list[_Batch] = []
        self.looks = self.stride = 1
        self.resident = 0
        self.last_step = -2
        self.first_is_kept: bool | None = None

    def is_due(self, stage: Stage) -> bool:
        """The core looks again at once after a batch was asked for. That look is passed over."""
        step = running.steps_taken(stage)
        if step <= self.last_step + 1 or "torch" not in sys.modules:
            return False
        self.looks, self.last_step = self.looks + 1, step
        return self.looks % self.stride == 0

    def add(self, stage: Stage, batch: object) -> None:
        step, self.resident = self.last_step, self.resident or machine.resident_bytes()
        if len(self.batches) == MOST_BATCHES:
            self.batches, self.stride = self.batches[::2], 2 * self.stride
        known = {each.reference.cdata for old in self.batches for each in old.storages}
        # A view of the dataset's own tensor is no new memory.
        new = [each for each in _storages(batch) if each.reference.cdata not in known]
        self._store(stage, step, [each for each in self.batches if each.step < step - IN_USE])
        self.batches.append(_Batch(step, new))

    def _store(self, stage: Stage, step: int, old: list[_Batch]) -> None:
        living = [[each for each in one.storages if not each.reference.expired()] for one in old]
        if not living:
            return
        if self.first_is_kept is None:
            self.first_is_kept = bool(living[0])
        storages = list(itertools.chain(*living))
        steps = step - old[0].step
        found = Kept(
            steps,
            len(old),
            sum(map(bool, living)),
            sum(each.size for each in storages) * steps // len(old),
            first_is_kept=self.first_is_kept,
        )
        if 2 * found.living > found.watched:
            shared = sum(each.is_shared for each in storages) * steps // len(old)
            found = found._replace(
                grown=machine.resident_bytes() - self.resident,
                descriptors=min(shared, machine.open_descriptors()),
                most_descriptors=min(resource.getrlimit(resource.RLIMIT_NOFILE)[0], 1 << 62),
            )
        tallies.put(stage, KEPT, found)


def _storages(batch: object) -> list[_Storage]:
    torch = sys.modules["torch"]
    found = {}
    with torch._C.DisableTorchFunction():
        for tensor in itertools.islice(_tensors(batch, torch.Tensor, DEEPEST), MOST_TENSORS):
            if tensor.is_cpu and tensor.layout is torch.strided and not tensor.is_nested:
                storage = tensor.untyped_storage()
                weak = torch.multiprocessing.reductions.StorageWeakRef(storage)
                found[weak.cdata] = _Storage(weak, storage.nbytes(), storage.is_shared())
    return list(found.values())


def _tensors(value: Any, tensor: type, depth: int) -> Iterator[Any]:
    """Arrays are left out, as numpy refuses to resize one that has a weak reference."""
    kind = type(value)
    if kind is tensor:
        yield value
    elif depth:
        base: Any = next((each for each in (list, tuple) if issubclass(kind, each)), None)
        named = value if issubclass(kind, dict) else attributes(value)
        members = base.__iter__(value) if base else dict.values(named)
        for member in list(itertools.islice(members, MOST_TENSORS)):
            yield from _tensors(member, tensor, depth - 1)
