"""A process's tallies: named rows of numbers, and what each name's numbers mean."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from _native.adapters.census import MOST_KEPT
from _native.lines.literals import without_literals
from instrument.reading.stored_json import clean, expect
from instrument.writing.lines import EVERY_LINE as EVERY_LINE
from instrument.writing.watching import STOPPED as STOPPED

MEMORY, THREADS, SHARED_MEMORY, SAMPLES = "memory", "threads", "shared memory", "samples"
# Of a loop's outermost stage: the steps that were seen to run a backward pass or an optimizer, and
# those that ran a model without either.
TRAINS = "trains"
# Of a worker: its pid, and of the key that it last looked up the number, the size and the text.
LATEST_LOOKUP = "latest lookup"
ORDER, CONTENTS, SHARE, STALL, KEPT = "order", "contents", "share", "stall", "kept"  # see below
# These begin a name:
DIED = "died:"  # and a child's pid: its exit status or minus its signal, and its peak bytes or 0
INDICES = "indices:"  # and the epoch: a `Counted`
CHANGED = "changed:"  # and a path in the dataset: before which epoch; or the last one looked at
DESCRIPTOR = "descriptor:"  # and the path of an inherited handle that was used: 1 for a connection
DRAWS = "draws:"  # as RANDOM, for a loader without workers
RANDOM = "random:"  # and the generator: a digest of its state for each epoch, or 0
LINE = "line:"  # number:transform:file: its time, and tracing's part of that; the note is its text
STEP = "step:"  # kind:number:file: the loop's own time in the traced gaps; the note is its text
UNDER = "under:"  # depth:module:function: and a library's line as above: the function's time there
# EVERY_LINE, and profile:number:first line:function:file: hits and time
WHOLE_PROCESS = ""  # in place of a site's key
# The kinds of part that hold a device's checks: of first batches, and of the code around a loader.
OPENING, AROUND = "opening", "around"

MEMORY_POINTS, MOST_SAMPLES, RANDOM_EPOCHS = 32, 256, 4


class WorkerMemory(NamedTuple):
    copied: int  # bytes of what it inherited
    looks: int
    points: list[int]  # its anonymous bytes, at even distances through its work

    @classmethod
    def of(cls, numbers: Sequence[int]) -> WorkerMemory:
        copied, looks, *points = [*numbers, 0, 0]
        return cls(copied, looks, [each for each in points if each])

    def numbers(self) -> list[int]:
        return [self.copied, self.looks, *self.points, *[0] * (MEMORY_POINTS - len(self.points))]


class LibraryThreads(NamedTuple):
    busy: int = 0
    own_ns: int = 0  # CPU time of the worker's own thread
    their_ns: int = 0
    no_core_ns: int = 0  # of them all


class Room(NamedTuple):
    free: int = 0
    size: int = 0


class Samples(NamedTuple):
    pass_id: int  # the same in all workers of one pass
    digests: list[int]

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Samples:
        pass_id, count, *digests = [*numbers, 0, 0]
        return cls(pass_id, digests[:count])

    def numbers(self) -> list[int]:
        unused = [0] * (MOST_SAMPLES - len(self.digests))
        return [self.pass_id, len(self.digests), *self.digests, *unused]


class Repeats(NamedTuple):
    """Under ORDER: of a loader's indices, or of the samples of a stream's first worker."""

    passes: int = 0
    alike: int = 0  # the latest ones in a row that began with `order`
    order: int = 0
    is_shuffled: int = 0  # or meant to be; asked once two are alike

    def after(self, order: int) -> Repeats:
        if self.passes and order == self.order:
            return self._replace(passes=self.passes + 1, alike=self.alike + 1)
        return Repeats(self.passes + 1, 1, order)


class Counted(NamedTuple):
    """Under INDICES and CONTENTS: one reader's pass, as a `Census` has counted it."""

    items: int
    batches: int
    opening: int  # a digest of its beginning
    highest: int  # index
    divided: int  # the indices that the sampler deals out to all ranks, if it says so
    kept: list[int]

    @classmethod
    def of(cls, numbers: Sequence[int]) -> Counted:
        items, batches, opening, highest, divided, *kept = [*numbers, 0, 0, 0, 0, 0]
        return cls(items, batches, opening, highest, divided, [each for each in kept if each > 0])

    def numbers(self) -> list[int]:
        return [*self[:5], *self.kept, *[0] * (MOST_KEPT - len(self.kept))]

    @property
    def times(self) -> dict[int, int]:
        """How often each of the kept digests came."""
        return dict(divmod(each, 256) for each in self.kept)


class RankShare(NamedTuple):
    """Under SHARE."""

    ranks: int = 0  # in the job
    has_twins: int = 0  # some are meant to read the same samples
    number: int = -1  # of the share, where it was named


class Stall(NamedTuple):
    """Under STALL: the loop's latest step has not ended."""

    ns: int = 0
    has_failed: int = 0  # in a collective


class Kept(NamedTuple):
    """Under KEPT: what is left of a loop's batches, at the latest look."""

    steps: int = 0
    watched: int = 0  # batches
    living: int = 0  # of those
    size: int = 0  # of all that live, in bytes
    first_is_kept: int = 0  # a few steps after it came
    # Only where most of them live:
    grown: int = 0  # the process, in bytes
    descriptors: int = 0  # that they hold
    most_descriptors: int = 0  # that the process may have


class Tally(NamedTuple):
    note: str
    numbers: list[int]


@dataclass(frozen=True, eq=False)
class Tallies:
    by_site: dict[str, dict[str, Tally]] = field(default_factory=dict)

    def numbers(self, site: str, name: str) -> list[int]:
        found = self.by_site.get(site, {}).get(name)
        return [] if found is None else found.numbers

    def beginning(self, site: str, prefix: str) -> Iterator[tuple[str, Tally]]:
        """With the rest of their names."""
        for name, tally in self.by_site.get(site, {}).items():
            if name.startswith(prefix):
                yield name.removeprefix(prefix), tally

    def to_json(self) -> dict[str, Any]:
        return {
            site: {name: list(tally) for name, tally in named.items()}
            for site, named in self.by_site.items()
        }

    @classmethod
    def from_json(cls, value: Any) -> Tallies:
        return cls(
            {
                site: {clean(n): _tally(n, e) for n, e in expect(named, dict, "tallies").items()}
                for site, named in expect(value, dict, "tallies").items()
            }
        )

    @classmethod
    def from_journal(cls, raw: dict[str, Any], keys: list[str], profile: str) -> Tallies:
        """A journal may serve other profiles too, whose `with_lines` is their own."""
        by_site: dict[str, dict[str, Tally]] = {}
        for site, name, note, numbers in raw["tallies"]:
            key = keys[site] if 0 <= site < len(keys) else WHOLE_PROCESS
            if not name.startswith(EVERY_LINE) or name.startswith(f"{EVERY_LINE}{profile}:"):
                by_site.setdefault(key, {})[name] = Tally(_shown(name, note), numbers)
        return cls(by_site)


def _shown(name: str, note: str) -> str:
    """Earlier releases stored a line with its strings and comments."""
    return without_literals(note) if name.startswith(LINE) else note


def _tally(name: str, value: Any) -> Tally:
    note, numbers = expect(value, list, "a tally")
    return Tally(
        _shown(name, clean(expect(note, str, "a tally's note"))),
        [expect(each, int, "a tally's number") for each in expect(numbers, list, "a tally")],
    )
