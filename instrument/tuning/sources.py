"""A loader's epoch whose setting can change between two batches."""

from __future__ import annotations

import abc
import collections
import contextlib
import copy
import math
import sys
from collections.abc import Iterator
from time import monotonic, sleep
from typing import Any

from _native.system.errors import pass_on_interrupt
from instrument.adapters.weighing import weigh
from instrument.tuning.own_reader import OwnReader
from instrument.tuning.readers import Reader
from instrument.tuning.settings import Setting

LONGEST_SETTLING_S = 10.0


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


def length_of(loader: Any) -> int | None:
    try:
        return len(loader)
    except Exception as error:
        pass_on_interrupt(error)
        return None


def bytes_of(batch: object) -> int:
    found = weigh(batch)
    shared = max(found.tensor_bytes, found.storage_bytes)
    return round(shared + found.pickled_bytes + 32 * found.objects)


class Source(abc.ABC):
    """`open` gives it a setting until `close`. Otherwise it has the loader's own."""

    def __init__(self, loader: Any) -> None:
        self.loader, self.own = loader, Setting.of(loader)
        self.reader: Reader | None = None
        self.position = 0  # how many batches of this epoch the loop has had
        self.epochs = 0  # that this object has begun before
        self.length: int | None = None  # of the epoch, once a reader has reached its end
        self.earlier_length: int | None = None  # of an earlier epoch that was read to its end
        self.held = collections.deque[Any]()

    @abc.abstractmethod
    def open(self, setting: Setting, patience: float | None = None) -> Reader:
        """Its `began` is the moment at which an epoch with that setting would have begun."""

    @abc.abstractmethod
    def _read(self) -> Any: ...

    @abc.abstractmethod
    def is_at_end(self) -> bool: ...

    def take(self) -> Any:
        batch = self.held.popleft() if self.held else self._read()
        self.position += 1
        return batch

    def warm(self, reader: Reader) -> None:
        """Brings workers to where they would be after an earlier epoch."""
        with contextlib.suppress(StopIteration):
            for _ in range(reader.setting.workers):
                reader.take()
        reader.restart()

    def missed_startup(self, reader: Reader, first_batch_s: float) -> float:
        """What an epoch's start would have cost more than that of this stretch did."""
        return 0.0

    def hold(self, count: int, room: int, setting: Setting, patience: float) -> None:
        """Loads the next batches into memory, within `room` bytes, and leaves no worker busy."""
        reader = self.open(setting, None if setting == self.own else patience)
        while len(self.held) < count and room > 0:
            try:
                self.held.append(self._read())
            except StopIteration:
                break
            # A loader may fill the same buffer again. A view's copy has all of its storage.
            copied = dict[Any, Any]()
            self.held[-1] = reader.pinned(copy.deepcopy(self.held[-1], copied))
            storages = sum(each.nbytes() for each in copied.get("torch", {}).values())
            room -= max(storages, bytes_of(self.held[-1]))
        self.close()

    def close(self) -> None:
        reader, self.reader = self.reader, None
        if reader is not None:
            reader.close()

    def abort(self) -> None:
        if self.reader is not None:
            self.reader.abort()
        self.close()

    def readers(self) -> list[Reader]:
        return [self.reader] if self.reader else []

    def end(self) -> None:
        self.close()

    def begin_again(self) -> None:
        """For a loader whose workers stay."""
        self.position, self.epochs, self.length = 0, self.epochs + 1, None
        self.held.clear()


class _Indices:
    """A sampler's epoch. What one reader has taken and not delivered goes to the next."""

    def __init__(self, sampler: Any) -> None:
        self.fresh, self.allowed = iter(sampler), math.inf
        self.sent, self.unsent = collections.deque[Any](), collections.deque[Any]()

    def __iter__(self) -> Iterator[Any]:
        while len(self.sent) < self.allowed and self.has_more():
            self.sent.append(self.unsent.popleft())
            yield self.sent[-1]

    def has_more(self) -> bool:
        if not self.unsent:
            with contextlib.suppress(StopIteration):
                index = next(self.fresh)
                self.unsent.append(index.copy() if type(index) is list else index)
        return bool(self.unsent)

    def take_back(self) -> None:
        self.unsent.extendleft(reversed(self.sent))
        self.sent.clear()


class Indexed(Source):
    """The loop gets exactly the sampler's batches, in their order, whatever the settings."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._indices = _Indices(loader._index_sampler)
        self._is_a_trial = False

    def open(self, setting: Setting, patience: float | None = None) -> Reader:
        self.close()
        kind = OwnReader if setting.is_ours else Reader
        self.reader = kind(self.loader, setting, self._indices, patience)
        self._is_a_trial = patience is not None
        return self.reader

    def warm(self, reader: Reader) -> None:
        self._indices.allowed = 0  # or the restart would wait for another round of batches
        with contextlib.suppress(StopIteration):
            for _ in range(len(self._indices.sent)):
                reader.take()
        self._indices.take_back()
        self._indices.allowed = math.inf
        reader.restart()

    def _read(self) -> Any:
        if self.is_at_end() and not self.held:
            self.length = self.position
            if self.reader is None:
                raise StopIteration
        reader, sent = self.reader or self.open(self.own), self._indices.sent
        try:
            batch = reader.take()
        except Exception:
            if sent and not self._is_a_trial:  # the program may pass over that batch
                sent.popleft()
            raise
        sent.popleft()
        return batch

    def is_at_end(self) -> bool:
        return not (self.held or self._indices.sent or self._indices.has_more())

    def close(self) -> None:
        super().close()
        self._indices.allowed = math.inf
        self._indices.take_back()

    def begin_again(self) -> None:
        super().begin_again()
        vars(self._indices).update(vars(_Indices(self.loader._index_sampler)))


class Streamed(Source):
    """A stream cannot be entered midway, so a trial reads it from its start.

    The loader's own reader waits meanwhile and then goes on, which finds the epoch's end.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self._own: Reader | None = None
        self._is_mixed = self._has_ended = False
        self._stated: int | None = None

    def open(self, setting: Setting, patience: float | None = None) -> Reader:
        self.close()
        if setting != self.own:
            self._mix()
            self.reader = Reader(self.loader, setting, None, patience)
        elif self._own is None:
            self.reader = self._own = Reader(self.loader, setting, None)
        else:
            self.reader = self._own
            # Batches that were made meanwhile would make the loader seem faster than it is.
            with contextlib.suppress(StopIteration):
                for _ in range(setting.workers * setting.prefetch * bool(self._own.taken)):
                    self._mix()
                    self._own.take()
            self._own.began = monotonic()
        return self.reader

    def _mix(self) -> None:
        if not self._is_mixed:
            self._is_mixed, self._stated = True, self.earlier_length or length_of(self.loader)

    def hold(self, count: int, room: int, setting: Setting, patience: float) -> None:
        super().hold(count, room, self.own, patience)

    def missed_startup(self, reader: Reader, first_batch_s: float) -> float:
        is_warm = reader.setting.persistent
        return 0.0 if is_warm else max(0.0, reader.first_batch_s - first_batch_s)

    def _read(self) -> Any:
        if self._is_used_up():
            raise StopIteration
        reader = self.reader or self.open(self.own)
        try:
            return reader.take()
        except StopIteration:
            self.length = reader.taken
            if self._stated is None or not reader.taken:
                self._has_ended = True
                raise
        # The program may count on as many batches as the loader's length says.
        self.end()
        return self._read()

    def _is_used_up(self) -> bool:
        taken = self.position + len(self.held)
        return self._has_ended or (self._stated is not None and taken >= self._stated)

    def is_at_end(self) -> bool:
        return not self.held and self._is_used_up()

    def close(self) -> None:
        if self.reader is None or self.reader is not self._own:
            super().close()
        else:
            _wait_until_idle(self.reader)
            self.reader = None

    def abort(self) -> None:
        if self.reader is not self._own:
            super().abort()

    def readers(self) -> list[Reader]:
        return [each for each in (self.reader, self._own) if each]

    def end(self) -> None:
        own, self._own = self._own, None
        self.close()
        if own is not None:
            own.close()

    def begin_again(self) -> None:
        super().begin_again()
        self._is_mixed, self._has_ended, self._stated = False, False, None


def _wait_until_idle(reader: Reader) -> None:
    """They go on until their queue is full, and would take cores from the next stretch."""
    until, used = monotonic() + LONGEST_SETTLING_S, -1.0
    while reader.workers and used != (used := reader.usage().cpu) and monotonic() < until:
        sleep(0.03)


def source_for(loader: Any) -> Source:
    return Streamed(loader) if is_iterable(loader) else Indexed(loader)
