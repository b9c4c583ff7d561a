"""Whether workers would give what the loop's own process gives. None of the dataset's code runs."""

from __future__ import annotations

import io
import itertools
import sys
from collections.abc import Sequence
from typing import Any

from datapipes.core.pipe import is_pipe
from datapipes.epoch import jobs
from datapipes.loading.open_files import Decoy
from datapipes.loading.watching import Watch
from datapipes.pools import children
from instrument.adapters.dataloader.dataset_state import Container, state_of
from instrument.adapters.dataloader.randomness import digest_of

_NEED_THREADS = ("queue", "concurrent", "asyncio")  # which a fork leaves behind


def against_any_workers(context: Any) -> str | None:
    if context is None and sys.platform != "linux":
        return "forking is not safe on this system, and no multiprocessing_context was given"
    return children.against_starting_any()


class Look:
    """A dataset at one moment."""

    def __init__(self, *subjects: object) -> None:
        self.state = state_of(*subjects)
        self._draws = {path: digest_of(each) for path, each in self.state.generators.items()}

    def held(self) -> str | None:
        """Something that two processes cannot share."""
        others = (path for path, value in self.state.objects.items() if _is_bound_here(value))
        path = next(itertools.chain(self.state.opened, others), None)
        return path and f"{path} is an open file, connection or iterator"

    def has_iterators(self) -> bool:
        return any(hasattr(type(each), "__next__") for each in self.state.objects.values())

    def against_a_fork(self) -> str | None:
        """Where nothing can be tried first, what might change as it is used counts too."""
        values = self.state.values.items()
        empty = (path for path, value in values if type(value) is Container and not value.size)
        path = next(itertools.chain(self.state.generators, empty), None)
        return self.held() or (path and f"{path} may change as the dataset is read")

    def changed_since(self, earlier: Look) -> str | None:
        drawn = [path for path, now in self._draws.items() if earlier._draws.get(path) != now]
        return next(iter(drawn + self.state.changed_since(earlier.state)), None)

    def has_drawn(self) -> bool:
        """One of its generators, since this look."""
        return any(digest_of(e) != self._draws[path] for path, e in self.state.generators.items())

    def counted_since(self, earlier: Look) -> str | None:
        """A number that is new has had a default until now."""
        numbers = (path for path, value in self.state.values.items() if type(value) in (int, float))
        return next((path for path in numbers if path not in earlier.state.values), None)

    def against_workers(self, earlier: Look) -> str | None:
        path = self.changed_since(earlier)
        return self.held() or (path and f"{path} changes as the dataset is read")


class Guard:
    """In a worker that "auto" has started: would the loop's process have made the same batch?"""

    def __init__(self, subjects: Sequence[object], sockets: dict[int, int]) -> None:
        self._subjects, self._look = subjects, Look(*subjects)
        self._watch = Watch(self._look.state.objects)
        self._watch.writes.after_fork()
        self._decoy = Decoy(sockets) if sockets else None
        self._batches = 0
        self._obstacle: str | None = None

    def initialized(self) -> None:
        """After `worker_init_fn`, which may well ask for its worker and seed a generator."""
        jobs.was_asked = jobs.was_consulted = False
        if path := self._watch.change():
            self._obstacle = f"worker_init_fn changes {path}"

    def after_batch(self) -> str | None:
        self._batches += 1
        if self._obstacle is not None:
            return self._obstacle
        if jobs.was_consulted:
            return "the dataset asks which worker it is in"
        if self._decoy is not None and self._decoy.was_used():
            return "the dataset uses a connection that the program has opened"
        if path := self._watch.writes.written():
            return f"{path} changes as the dataset is read"
        if self._batches.bit_count() == 1 or self._watch.replaced() or self._look.has_drawn():
            return Look(*self._subjects).against_workers(self._look)
        return None


def _is_bound_here(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        is_standard = any(value is each for each in (sys.stdout, sys.stderr, sys.stdin))
        return kind.__module__ == "_io" and not (is_standard or value.closed or kind is io.BytesIO)
    is_an_iterator = hasattr(kind, "__next__") and not is_pipe(value)
    return is_an_iterator or str(kind.__module__).partition(".")[0] in _NEED_THREADS
