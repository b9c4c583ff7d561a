"""A change that could be made, and the remedy that it becomes once it has been judged."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from instrument.diagnosis.model import Flow
from instrument.reading.catalog import SiteSummary

Change = Callable[[Flow], None]


@dataclass(frozen=True)
class Remedy:
    """docs/diagnosis.md lists the actions. The gains are for the whole run that was recorded."""

    action: str
    stage: str
    amount: int
    speedup: float
    text: str
    next_bottleneck: str | None  # None: the loop's own work, or the same stage again
    options: dict[str, Any] = field(hash=False)  # DataLoader keywords, if they need nothing else
    low: float
    high: float
    loop_speedup: float  # of this loop alone


@dataclass(frozen=True)
class Trial:
    action: str
    stage: SiteSummary
    amount: int
    change: Change
    text: str
    options: dict[str, Any] = field(default_factory=dict)
    needs: str | None = None  # what has to be done first
    ruled_out: str | None = None  # why it would fail, or change the samples
    keeps_workers: bool = False
    # The other loops that the same setting would change, by their outermost stages.
    elsewhere: dict[str, Change] = field(default_factory=dict)
