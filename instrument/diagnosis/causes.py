"""The shares of a loop's wait. Every view takes them from here, so that they agree."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from instrument.diagnosis import accounts, wording
from instrument.diagnosis.verdict import Judged

OWN_WORK = "stage", "sampler"  # other kinds happen at a stage, but are no part of its share


@dataclass(frozen=True)
class Cause:
    kind: str  # "stage", "sampler", "transfer", "startup", "shutdown", "gc" or "unexplained"
    stage: str | None
    share: float  # of the wait that the verdict counts
    name: str  # as the report calls it


def causes_of(loop: Judged) -> list[Cause]:
    """Largest first. Without a verdict, or a wait that it counts, they divide the whole wait."""
    waits = loop.counted if loop.counted and not loop.lacks else loop.accounts.waits
    sites = loop.scope.catalog.sites
    return [
        Cause(why.kind, why.site and sites[why.site].name, share, wording.name_of(why, loop))
        for why, share in _shares(waits).items()
    ]


def own_shares(loop: Judged) -> dict[str, float]:
    """By a stage's key."""
    shares = _shares(loop.counted).items()
    return {why.site: share for why, share in shares if why.site and why.kind in OWN_WORK}


def by_name(causes: Iterable[Cause]) -> dict[str, float]:
    """Largest first. Start-up is one figure, at however many stages it was."""
    shares: dict[str, float] = defaultdict(float)
    for cause in causes:
        shares[cause.name] += cause.share
    return dict(sorted(shares.items(), key=lambda each: -each[1]))


def _shares(waits: accounts.Waits) -> accounts.Waits:
    whole = sum(waits.values())
    return {why: ns / whole for why, ns in waits.items()}
