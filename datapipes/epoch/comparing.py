"""Compares the streams that workers and ranks divide, and those that a resumed pass replays.

A `Tap` turns some items of a stage into facts: pairs of numbers that must be the same wherever the
stage runs. Workers leave theirs on a `Board`, and ranks pass those on through their store.
"""

from __future__ import annotations

import copy
import sys
import threading
import zlib
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

from _native.stages.proxies import as_pass
from _native.stages.stage import watch
from _native.system.errors import pass_on_interrupt
from datapipes.core import fingerprints
from datapipes.core.generators import Draws
from datapipes.epoch import jobs
from datapipes.epoch.value import ShardingError

Sink = Callable[[object, object], None]
ALL_OF_THE_FIRST, MOST_INPUTS, MOST_CHARACTERS = 256, 4096, 1 << 20
FEW = 16  # items, by which a stream is known again
NEVER = sys.maxsize
_SLOTS = 4096
_ADVICE = (
    "so dividing them would lose some and repeat others. Put sharding_filter() before it, give it "
    "the same data and seed everywhere, or drop the filter if it divides its items by itself. If "
    "it does so only among workers, use sharding_filter(SHARDING_PRIORITIES.DISTRIBUTED)."
)

ADVICE_FOR_A_SPLIT = (
    "so those that read the same file cannot divide its samples. Give the mix as many files as "
    "there are workers and ranks, or move what is random into a later .map() or .shuffle()."
)
_passes: Counter[str] = Counter()  # of this process, by channel


def number_for(value: object) -> int:
    return zlib.crc32(repr(value).encode())


class Tap:
    """Sees all of a stage's first items, and then fewer and fewer. See `watch` in `_native`.

    After a user's `map`, items may differ at random. A stage is then to blame only if it makes
    other items of the same inputs, or takes another number of inputs for them.
    """

    is_done = False

    def __init__(self, is_mapped: bool, reader: Tap | None) -> None:
        self.is_mapped, self.reader = is_mapped, reader
        self.sinks: list[Sink] = []
        self.exact: Sink | None = None  # for all of the values, unless the stage has `draws`
        self.draws: Draws | None = None
        self.twins: Twins | None = None
        self.exchange: Exchange | None = None
        self.first, self.goes_on, self.stays = ALL_OF_THE_FIRST, False, False
        self._inputs: tuple[int, int | None] | None = 0, 0  # their count and digest, if known
        self._characters, self._threads = 0, set[int]()
        self._exchange_due = 1

    def wants_inputs(self) -> bool:
        return self.is_mapped and bool(self.sinks) and self._inputs is not None

    def lose_track(self) -> None:
        """Its items now follow from something else than its inputs."""
        self.is_mapped, self._inputs = True, None

    def __call__(self, count: int, *item: Any) -> int:
        due = self._look(count, *item)
        if self.exchange is None:
            self.is_done = not due
            return due
        if not item or count >= self._exchange_due:
            self._exchange_due = self.exchange(count)
        return min(due or NEVER, self._exchange_due)

    def _look(self, count: int, *item: Any) -> int:
        if not item:
            self._say("end", count)
            return self.twins.end() if self.twins else 0
        is_early = count <= self.first and self._characters < MOST_CHARACTERS
        # How far a thread of the stage's own has read ahead is a matter of chance.
        if not is_early or self._threads - {threading.get_ident()}:
            self._inputs = None
        if self.sinks and (is_early or self.goes_on):
            self._state_facts(count, *item)
        if self.exact is not None:
            self.exact, self.draws = None if self.draws or count > FEW else self.exact, None
        if self.exact is not None:
            self.exact((count, "values"), fingerprints.of_values(*item).value)
        if self.twins and is_early:
            self._characters += self.twins.see(count, *item)
        elif self.twins:
            self.twins = None
        if self.reader is not None and not self.reader._took(*item):
            self.reader = None
        if self.reader or (is_early and (self.sinks or self.twins)):
            return count + 1
        if self.goes_on:
            return NEVER if self.is_mapped else count + 1 + count // 8
        self.sinks = []
        return NEVER if self.stays else 0

    def _state_facts(self, count: int, item: Any) -> None:
        taken, digest = self._inputs or (None, None)
        if self.is_mapped and taken:
            self._say((count, "taken"), taken)
        if (taken and digest is not None) or not self.is_mapped:
            found = fingerprints.of_identity(item)
            self._characters += found.size
            self._say((count, digest if self.is_mapped else 0), found.value)

    def _say(self, key: object, value: object) -> None:
        for sink in self.sinks:
            sink(key, value)

    def _took(self, item: Any) -> bool:
        """Notes an input, and says whether to go on doing so."""
        if self._inputs is None or self._inputs[0] >= MOST_INPUTS:
            self._inputs = None
            return False
        taken, digest = self._inputs
        self._threads.add(threading.get_ident())
        if digest is not None:
            found = fingerprints.of_values(item)
            self._characters += found.size
            is_known = found.is_whole and self._characters < MOST_CHARACTERS
            digest = number_for((digest, found.value)) if is_known else None
        self._inputs = taken + 1, digest
        return True


def first_items(
    items: Iterator[Any], seen: list[int], fingerprint: Callable[[Any], Any], otherwise: Exception
) -> Iterator[Any]:
    """The same items. The first few must be those in `seen`, which they complete."""

    def tap(count: int, *item: Any) -> int:
        if item:
            value = fingerprint(*item).value
            if count > len(seen):
                seen.append(value)
            elif seen[count - 1] != value:
                raise copy.copy(otherwise)
        return count + 1 if count < FEW else 0

    watch(items := as_pass(items, None, None, None), None, tap)
    return items


class Board:
    """A row of recent facts for each worker. A fact is one word, so nobody reads half of one.

    A row's first word says which of the loader's epochs it holds.
    """

    def __init__(self, workers: int = 0) -> None:
        self.rows, self.mine = workers or 1, 0
        if workers:
            from multiprocessing.sharedctypes import RawArray

            self.words: Any = RawArray("Q", workers * _SLOTS)
        else:
            self.words = array("Q", bytes(8 * _SLOTS))

    def begin(self, worker: int, epoch: int) -> None:
        self.mine = worker * _SLOTS
        self.words[self.mine : self.mine + _SLOTS] = [0] * _SLOTS
        self.words[self.mine] = epoch

    def say(self, key: object, value: object, stage: int) -> list[bool]:
        """For each neighbour that has stated this fact too, whether it agrees."""
        tag, words = number_for(key), self.words
        slot = 1 + zlib.adler32(repr(key).encode()) % (_SLOTS - 1)
        word = tag << 32 | min(stage, 255) << 24 | number_for(value) >> 8
        words[self.mine + slot] = word
        rows = {(self.mine + step) % (self.rows * _SLOTS) for step in (-_SLOTS, _SLOTS)}
        others = [words[row + slot] for row in rows - {self.mine} if words[row] == words[self.mine]]
        return [other == word for other in others if other >> 32 == tag]

    def sink(self, prefix: object, stage: int, name: str, advice: str = _ADVICE) -> Sink:
        def compare(key: object, value: object) -> None:
            if not all(self.say((prefix, key), value, stage)):
                raise ShardingError(f"{name} yields other items in another worker, {advice}")

        return compare

    def first_row(self, epoch: int) -> array[int]:
        row = self.words[:_SLOTS]
        return array("Q", filter(None, row[1:]) if row[0] == epoch else ())


class Twins:
    """Raises if a stage with no sharding filter after it yields the same in two workers."""

    def __init__(self, board: Board, prefix: object, name: str) -> None:
        self.board, self.prefix, self.name = board, prefix, name
        self.seen: list[int] = []
        self.is_whole, self.has_unknown = True, False

    def see(self, count: int, item: Any) -> int:
        found = fingerprints.of_values(item)
        self.seen.append(found.value)
        self.is_whole &= found.is_whole
        self.has_unknown |= found.has_unknown
        # A few labels may be the same by chance.
        if count.bit_count() == 1 and len(set(self.seen)) >= 4:
            self._compare(count, self.seen)
        return found.size

    def end(self) -> int:
        """Workers that each shuffle all of the items have the same ones in the end."""
        if self.seen and (self.is_whole or len(set(self.seen)) >= 4):
            self._compare("end", sorted(self.seen))
        return 0

    def _compare(self, key: object, value: object) -> None:
        # The value is a part of the key, so that other ranks find nothing to compare.
        is_same = self.board.say((self.prefix, key, number_for(value)), 0, 0)
        if is_same and not (jobs.was_asked or self.has_unknown):
            raise same_in_every_worker(self.name)


def same_in_every_worker(name: str) -> ShardingError:
    return ShardingError(
        f"{name} has no sharding stage after it, so each of the DataLoader's workers yields every "
        "sample of it. Add .sharding_filter() before the costly stages."
    )


class Exchange:
    """Compares a rank's facts with its neighbours' after 1, 2, 4, ... steps. It never waits."""

    def __init__(self, channel: str, board: Board, turn: int, names: Callable[[int], str]) -> None:
        self.channel, self.board, self.turn, self.names = channel, board, turn, names
        _passes[channel] += 1
        self.passes = _passes[channel]
        self._heard: dict[tuple[int, int], dict[int, int]] = {}  # their steps at each of ours

    def __call__(self, count: int) -> int:
        """Returns the count of steps at which to compare again."""
        mine = self.board.first_row(self.turn)
        try:
            others = self._swap(mine, count) if mine else []
        except Exception as error:  # the job's own collectives will say what became of the store
            pass_on_interrupt(error)
            return NEVER
        known = {word >> 32: word for word in mine}
        stages = [w >> 24 & 255 for row in others for w in row if known.get(w >> 32, w) != w]
        if stages:
            raise ShardingError(
                f"{self.names(min(stages))} yields other items on another rank, {_ADVICE} If it "
                "counts epochs by itself, all ranks must make the same passes."
            )
        return 2 * count

    def _swap(self, mine: array[int], count: int) -> list[array[int]]:
        if (found := jobs.neighbours()) is None:
            return []
        (store, me, ranks), rows = found, []
        store.set(f"pipespan/{self.channel}/{me}", bytes(array("Q", [self.passes, count]) + mine))
        for rank in ranks:
            if store.check([key := f"pipespan/{self.channel}/{rank}"]):
                passes, steps, *row = array("Q", store.get(key))
                (heard := self._heard.setdefault((rank, passes), {}))[count] = steps
                if self._is_in_this_epoch(passes, heard):
                    rows.append(array("Q", row))
        return rows

    def _is_in_this_epoch(self, passes: int, heard: dict[int, int]) -> bool:
        """A row may be left from an earlier epoch, and a rank may have made more passes."""
        if passes == self.passes:
            return len(set(heard.values())) > 1 or (passes == 1 and max(heard.values()) > 2)
        return sum(mine <= 16 and mine / 2 <= theirs <= mine for mine, theirs in heard.items()) > 2
