"""Chooses which of a program's loaders is tuned, and tells the command what was found."""

from __future__ import annotations

import collections
import contextlib
import functools
import gc
import math
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from time import monotonic
from typing import Any

from instrument.tuning import inspection
from instrument.tuning.ranks import Ranks
from instrument.tuning.session import Session
from instrument.tuning.sources import Source, length_of
from instrument.tuning.stand_in import StandIn

FEWEST_BATCHES = 3  # of a loop that is not seen to train: a sanity check takes two


class _Here(threading.local):
    is_reading = False  # a dataset may read a loader of its own


class Loops:
    """A loader whose batches are followed by a backward pass wins. Until then, the busiest does."""

    def __init__(self, seconds: float, send: Callable[..., None]) -> None:
        self._seconds, self._send = seconds, send
        self._session: Session | None = None
        self._tuned: object = None  # the loop that has the session
        self._trains = False
        self._until = math.inf  # how long to wait for a loop that trains
        self._sessions = collections.Counter[bool]()
        self._by_loader = weakref.WeakKeyDictionary[Any, object]()
        self._numbers: dict[object, int] = {}
        self._taken = collections.Counter[object]()
        self._backward_passes = 0
        self._passes_before: dict[object, int] = {}  # each loop's latest batch
        self._here, self._lock = _Here(), threading.RLock()
        self._hear_backward_passes(sys.modules["torch"].autograd)

    def _hear_backward_passes(self, autograd: Any) -> None:
        original = autograd.backward

        @functools.wraps(original)
        def backward(*args: Any, **kwargs: Any) -> Any:
            self._backward_passes += 1
            return original(*args, **kwargs)

        autograd.backward = backward

    def iterator_for(self, loader: Any) -> StandIn:
        if loader not in self._by_loader:
            # A loader that is made anew for each epoch, in the same place, is the same loop.
            place = [(frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe())]
            kind = type(loader.dataset), loader.batch_size, loader.num_workers, length_of(loader)
            self._by_loader[loader] = self._numbers.setdefault((*kind, *place), len(self._numbers))
        return StandIn(loader, self._take, self._is_tuned)

    def _is_tuned(self, source: Source) -> bool:
        loop = self._by_loader[source.loader]
        is_evaluated = self._trains and not sys.modules["torch"].is_grad_enabled()
        return self._session is not None and loop == self._tuned and not is_evaluated

    def _take(self, source: Source) -> Any:
        if self._here.is_reading:
            return source.take()
        self._here.is_reading = True
        try:
            with self._lock:
                has_trained = self._count(source)
                self._choose(source, has_trained)
            if self._session is not None and self._is_tuned(source):
                return self._session.take(source, has_trained if self._trains else None)
            if self._session is not None:
                self._session.is_interrupted = True
            return source.take()
        finally:
            self._here.is_reading = False

    def _count(self, source: Source) -> bool:
        """Whether a backward pass has run since this loop's last batch."""
        loop, passes = self._by_loader[source.loader], self._backward_passes
        before, self._passes_before[loop] = self._passes_before.get(loop, passes), passes
        self._taken[loop] += 1
        return passes > before

    def _choose(self, source: Source, has_trained: bool) -> None:
        loop = self._by_loader[source.loader]
        if monotonic() > self._until:
            self._stop()
        if self._trains:
            return
        # Within one pass, or a look at one batch before training would count.
        trains = has_trained and source.position > 0 and sys.modules["torch"].is_grad_enabled()
        is_busiest = self._taken[loop] > max(FEWEST_BATCHES - 1, 2 * self._taken[self._tuned])
        if trains or (loop != self._tuned and is_busiest):
            self._begin(source, loop, trains)

    def _begin(self, source: Source, loop: object, trains: bool) -> None:
        if self._session is not None:
            self._session.abandon()
        self._session, self._tuned, self._trains, self._until = None, loop, trains, math.inf
        self._sessions[trains] += 1
        ranks = Ranks.of_this_job(f"{trains}-{self._sessions[trains]}")
        if ranks.join():
            found = inspection.Inspection(source.loader, inspection.code_on_the_stack())
            self._session = Session(found, self._seconds, ranks, self._hear)
            self._hear(self._session)

    def _hear(self, session: Session) -> None:
        loader, found = session.inspection.loader, session.result()
        name = f"{type(loader).__name__}({type(loader.dataset).__name__})"
        lines = [
            f"{name}, in a loop {'that trains' if self._trains else 'with no backward pass'}",
            "",
        ]
        lines.append(str(found))
        if session.search.best() != session.search.own and _is_in_the_trainer():
            keywords = [
                f"dataloader_{k}={v!r}" for k, v in found.options.items() if not callable(v)
            ]
            lines.append(f"In TrainingArguments, that is {', '.join(keywords)}.")
        self._send("result", {"text": "\n".join(lines), "loader": name, **found.to_dict()})
        if session.is_over and not self._trains and _may_train_later():
            self._until = monotonic() + 2 * self._seconds
        elif session.is_over:
            self._stop()

    def _stop(self) -> None:
        if self._session is not None and self._session.source is not None:
            self._session.source.end()
        with contextlib.suppress(OSError, ValueError, AttributeError):  # it is the program's
            sys.stdout.flush()
        self._send("stop")


def _may_train_later() -> bool:
    """This loop may be an evaluation that comes first."""
    torch = sys.modules["torch"]
    kinds = set(map(type, gc.get_objects()))
    has_optimizer = any(torch.optim.Optimizer in kind.__mro__ for kind in kinds)
    return has_optimizer or not torch.is_grad_enabled()


def _is_in_the_trainer() -> bool:
    frames = traceback.walk_stack(sys._getframe())
    return any(frame.f_globals.get("__name__") == "transformers.trainer" for frame, _ in frames)
