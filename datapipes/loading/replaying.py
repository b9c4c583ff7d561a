"""A stream that is no pipe is resumed by reading it again."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core import fingerprints
from datapipes.loading.ledgers import Ledger
from datapipes.loading.passes import Lasting
from datapipes.resuming.accepting import how_to_accept
from datapipes.resuming.demand import ResumeError


class Replay:
    def __init__(self, ledger: Ledger, workers: int) -> None:
        self._ledger, self._workers, self._then = ledger, max(1, workers), ledger.mark
        self._now = {"batches": 0, "first": None, "readers": 1}
        ledger.mark = self._then or self._now

    def take(self, batch: Callable[[], tuple[Any, bool]], lasting: Lasting) -> tuple[Any, bool]:
        then, self._then = self._then, None
        for _ in range(then["batches"] if then else 0):
            try:
                self._counted(batch, lasting)
            except StopIteration:
                raise ResumeError("the stream ends earlier than when the state was taken") from None
            if self._ledger.is_checked:
                self._require_same(then)
        found = self._counted(batch, lasting)
        self._ledger.mark = self._now
        return found

    def _counted(self, batch: Callable[[], tuple[Any, bool]], lasting: Lasting) -> tuple[Any, bool]:
        found, now = batch(), dict[str, Any](self._now)
        if not now["batches"]:
            now |= {
                "first": _identity(found[0]),
                "readers": self._workers if lasting.divides else 1,
            }
        self._now = now | {"batches": now["batches"] + 1}
        return found

    def _require_same(self, then: dict[str, Any]) -> None:
        if then["readers"] != self._now["readers"]:
            raise ResumeError(
                f"the stream divided itself among {then['readers']} workers, and now among "
                f"{self._now['readers']}. A pipe with a sharding_filter() resumes at any size"
            )
        if then["first"] != self._now["first"]:
            raise ResumeError(
                "the stream begins otherwise than before the state was taken, so the rest of this "
                f"epoch would lose some samples and repeat others. {how_to_accept('order')}"
            )


def _identity(batch: Any) -> int | None:
    try:
        return fingerprints.of_identity(batch).value
    except Exception as error:  # nobody has asked for it
        pass_on_interrupt(error)
        return None
