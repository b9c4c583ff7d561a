"""Ranks tell each other before a step whether they have a batch for it."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from _native.stages.proxies import call
from instrument.stage import Stage

T = TypeVar("T")


class Ballot:
    """Over a gloo group of its own. `who` names it in errors."""

    def __init__(self, who: str, timeout: float) -> None:
        self._who, self._timeout = who, timeout
        self._group: tuple[Any, Any] | None = None  # the job's group, and ours within it

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_group": None}

    def group(self) -> Any:
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_initialized():
            raise RuntimeError(
                f"{self._who} needs torch.distributed.init_process_group() to have run"
            )
        if self._group is None or self._group[0] is not dist.group.WORLD:
            timeout = timedelta(seconds=self._timeout)
            self._group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout)
        return self._group[1]

    def take(self, function: Callable[[], T], stage: Stage | None = None) -> tuple[list[T], int]:
        """This rank's next item, if it has one, and how many have one. `stage` times the wait."""
        timed: Any = (lambda f, args: f(*args)) if stage is None else functools.partial(call, stage)
        if self._group is None:
            timed(self.group, ())
        try:
            items = [function()]
        except StopIteration:
            items = []
        except Exception:
            with contextlib.suppress(RuntimeError):  # the source's own error says more
                self._count(0, 1)
            raise
        return items, timed(self._count, (len(items), 0))

    def _count(self, ready: int, failed: int) -> int:
        torch = sys.modules["torch"]
        votes = torch.tensor([ready, failed], dtype=torch.int32, device="cpu")
        torch.distributed.all_reduce(votes, group=self.group())
        ready, failed = votes.tolist()
        if failed:
            raise RuntimeError(f"{self._who}: the source of another rank raised an error")
        return int(ready)
