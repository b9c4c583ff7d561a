"""What changes in a dataset while persistent workers go on with their copies of it."""

from __future__ import annotations

import re

from _native.stages import tallies
from instrument.adapters.dataloader import bytecode
from instrument.adapters.dataloader.dataset_state import Container, State, state_of
from instrument.reading.tallies import CHANGED
from instrument.stage import Stage

MOST_PATHS = 16


class Changes:
    """The training process has one, and so has a worker: what changes there too is not stale."""

    def __init__(self, stage: Stage, dataset: object) -> None:
        self.before = state_of(dataset).without_objects()
        self.stage, self.epochs = stage, 0
        self.told: set[str] = set()
        tallies.put(stage, CHANGED, [0])

    def before_epoch(self, dataset: object) -> None:
        self.epochs += 1
        now = state_of(dataset)
        paths = [each for each in now.changed_since(self.before) if each not in self.told]
        if paths := [each for each in paths if not _may_be_a_cache(self.before, now, each)]:
            codes = bytecode.reading_code(now.classes)
            read = {name for code in codes for name in bytecode.names_read(code).attributes}
            for path in paths:
                is_read = set(re.findall(r"\.([^_\W]\w*|_[^_\W]\w*)", path)) <= read
                if is_read and len(self.told) < MOST_PATHS:
                    self.told.add(path)
                    tallies.put(self.stage, CHANGED + path, [self.epochs])
        tallies.put(self.stage, CHANGED, [self.epochs])


def _may_be_a_cache(before: State, now: State, path: str) -> bool:
    """A dict or set that has grown, as a tokenizer's do when the training process uses it too."""
    was, value = before.values[path], now.values[path]
    if type(was) is not Container or type(value) is not Container:
        return False
    return not value.sample and value.size > was.size
