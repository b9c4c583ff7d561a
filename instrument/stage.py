"""A stage's identity, which must agree between a process and its workers."""

from __future__ import annotations

import heapq
import itertools
import json
import os
import weakref
from collections.abc import Callable, Iterable
from typing import Any

from _native import stage as native
from _native.journal import Site
from instrument import origins
from instrument.portable import portable

try:
    from _blake2 import blake2b  # hashlib would load OpenSSL
except ImportError:
    from hashlib import blake2b

_births = itertools.count()
_TOKEN = os.urandom(8)
_NATIVE_STATE = ("name", "scope", "inputs", "keeps_keys", "quiet")


def digest(*words: object, size: int = 10) -> str:
    text = "\0".join(map(str, words)).encode("utf-8", "backslashreplace")
    return blake2b(text, digest_size=size).hexdigest()


class _Twins:
    """Numbers for live stages that are otherwise alike.

    A number is given again once its stage is gone, so a pipeline that is rebuilt each epoch
    keeps its rows, while two that exist side by side get their own.
    """

    __slots__ = ("__weakref__", "free", "given")

    def __init__(self) -> None:
        self.free: list[int] = []
        self.given = itertools.count()

    def take(self) -> int:
        try:
            return heapq.heappop(self.free)
        except IndexError:
            return next(self.given)


class _Lease:
    __slots__ = ("number", "twins")

    def __init__(self, twins: _Twins) -> None:
        self.twins, self.number = twins, twins.take()

    def __del__(self, push: Callable[..., None] = heapq.heappush) -> None:
        push(self.twins.free, self.number)


_twins: weakref.WeakValueDictionary[str, _Twins] = weakref.WeakValueDictionary()


class Stage(native.Stage):
    """A pipe, loader or function as a profile sees it. Call `seat` before its first span.

    Pickled to another process it is the same stage. A copy in this process is a new one.
    """

    key: str | None = None
    shape = ""  # the stage and all before it, whichever lines of code made them
    # For seeds: its class and its number among that class, and the shape of the whole pipeline.
    position: tuple[str, int] = ("", 0)
    pipeline = ""
    given_name: str | None = None
    work: Stage | None = None
    functions: tuple[Callable[..., Any], ...] = ()  # for `with_lines`

    def __init__(self, origin: str | None = None) -> None:
        self.origin = origins.caller() if origin is None else origin
        self.born = next(_births)

    def seat(
        self,
        label: str,
        inputs: Iterable[Stage] = (),
        *,
        source: str | None = None,
        scope: str = "datapipe",
        variant: object = "",
        **traits: Any,
    ) -> Stage:
        """Fix the stage's place: after `inputs`, which are seated already.

        `variant` tells apart siblings with one label. docs/architecture.md lists the `traits`.
        """
        self.name = self.label = self.given_name or label
        self.inputs, self.scope = tuple(inputs), scope
        input_keys = [stage.key for stage in self.inputs]
        likeness = digest(self.label, variant, os.path.basename(self.origin), *input_keys)
        self._lease = _Lease(_twins.setdefault(likeness, _Twins()))
        self.shape = digest(self.label, variant, *(stage.shape for stage in self.inputs))
        self.definition = {
            "shape": self.shape,
            "label": self.label,
            "scope": scope,
            "inputs": input_keys,
            "source": source or self.origin or None,
            "born": self.born,
            **traits,
        }
        self.key = f"stage:{digest(likeness, self._lease.number)}"
        self.reset_site()
        return self

    def seat_work(self, label: str) -> Stage:
        """What this stage's workers record their calls under, so that its items count once."""
        if self.work is None:
            work = Stage(self.key).seat(
                label, scope="function", variant=self.shape, work_of=self.key
            )
            work.quiet, work.key_fn = True, self.key_fn
            work.functions, self.work = self.functions, work
        return self.work

    def describe(self) -> Site:
        if self.key is None:
            raise ValueError("a stage was used before it was seated")
        return Site(self.key, json.dumps(self.definition).encode(), True)

    def unseated(self) -> Stage:
        """A new stage with the settings that the user gave this one."""
        stage = Stage(self.origin)
        stage.given_name, stage.key_fn = self.given_name, self.key_fn
        return stage

    def __deepcopy__(self, memo: dict[int, Any]) -> Stage:
        return self.unseated()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_lease"}
        state.update(
            {name: getattr(self, name) for name in _NATIVE_STATE},
            key_fn=portable(self.key_fn),
            functions=(),
        )
        return _restore, ((_TOKEN, os.getpid()), state)


def _restore(process: tuple[bytes, int], state: dict[str, Any]) -> Stage:
    stage = Stage("")
    for name, value in state.items():
        setattr(stage, name, value)
    return stage.unseated() if process == (_TOKEN, os.getpid()) else stage
