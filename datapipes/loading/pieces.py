"""The parts of an epoch over a pipe, and how they are dealt to another number of ranks.

A piece is a share of the epoch as that began, or some of its blocks of items. Any process can run
any piece. So no count of samples is needed, and no index.
"""

from __future__ import annotations

import pickle
from collections.abc import Sequence
from typing import Any, NamedTuple

from datapipes.epoch.jobs import Job
from instrument.base.topology import Share

WHOLE = 1 << 48
# Multiples of the golden ratio fall evenly into every interval, so a piece can be cut again.
_GOLDEN = round(WHOLE * (5**0.5 - 1) / 2)
_SLIVER = 32  # a rank gets no cut that is less than this part of its due


class Snapshot(NamedTuple):
    position: int
    state: Any  # of the share's iterator; pickled until somebody asks for it


class Piece(NamedTuple):
    job: Job
    epoch: dict[str, Any]  # see `Epoch.to_state`
    seed: int  # for what the user's code draws
    common_seed: int  # for the pipes that it builds
    block: int  # items that are seeded, and dealt, together
    origin: int = 0  # the position from which blocks count
    low: int = 0
    high: int = WHOLE
    position: int = 0  # in the share; its own items before that have been given
    skip: int = 0  # and so many more, which filled a batch with other pieces' last ones
    dealt_at: int = 0
    snapshot: Snapshot | None = None
    carried: Any = None  # into this epoch: see `datapipes.loading.carried`

    @property
    def key(self) -> tuple[int, int, int]:
        return self.job.rank.number, self.job.worker.number, self.low

    @property
    def turn(self) -> tuple[int, tuple[int, int, int]]:
        """The piece with the lowest gives the next batch."""
        return self.position - self.dealt_at, self.key

    @property
    def is_cut(self) -> bool:
        return self.high - self.low < WHOLE

    @property
    def is_exact(self) -> bool:
        """Nothing that has been given depends on what its share does from the snapshot on."""
        at = self.snapshot.position if self.snapshot else 0
        return at == self.position and not (self.skip or self.is_cut)

    def owns(self, position: int) -> bool:
        return self.low <= (position - self.origin) // self.block * _GOLDEN % WHOLE < self.high


def dealt(pieces: Sequence[Piece], rank: Share) -> list[Piece]:
    """All ranks get as much, and at most two of a rank's pieces are cut for that."""
    total = sum(each.high - each.low for each in pieces)
    first, last = (total * number // rank.total for number in (rank.number, rank.number + 1))
    least, before, mine = total // rank.total // _SLIVER, 0, []
    for piece in sorted(pieces, key=lambda each: each.key):
        size = piece.high - piece.low
        low, high = (_snapped(each - before, size, least) for each in (first, last))
        if piece.skip:  # it is at its end, and that count would not hold for a part of it
            low, high = 0, size * (low == 0 < high)
        if low < high:
            cut = piece._replace(low=piece.low + low, high=piece.low + high)
            mine.append(cut._replace(dealt_at=piece.position))
        before += size
    return mine


def _snapped(cut: int, size: int, least: int) -> int:
    return 0 if cut < min(least, size / 2) else size if size - cut < least else cut


def to_plain(piece: Piece) -> dict[str, Any]:
    snapshot = piece.snapshot
    if snapshot is not None and type(snapshot.state) is bytes:
        snapshot = snapshot._replace(state=pickle.loads(snapshot.state))
    job = [list(each) if type(each) is Share else each for each in piece.job]
    return piece._asdict() | {"job": job, "snapshot": snapshot and list(snapshot)}


def from_plain(plain: dict[str, Any]) -> Piece:
    rank, worker, *rest = plain["job"]
    snapshot = plain["snapshot"] and Snapshot(*plain["snapshot"])
    return Piece(**plain)._replace(job=Job(Share(*rank), Share(*worker), *rest), snapshot=snapshot)
