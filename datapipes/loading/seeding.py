"""The global generators of Python, numpy and torch, as a loader lends them to a dataset."""

from __future__ import annotations

import _random
import contextlib
import ctypes
import functools
import operator
import random
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

from _native.recording import ambient
from datapipes.core import peers
from instrument.base import topology

T = TypeVar("T")
_WORD = (1 << 32) - 1


class Generator(NamedTuple):
    seed: Callable[[int], object]
    state: Callable[[], Any]
    restore: Callable[[Any], object]
    is_same: Callable[[Any, Any], bool] = operator.eq


@functools.cache
def every() -> tuple[Generator, ...]:
    """numpy and torch have the same algorithm, so they take different halves of a seed."""
    python = owner_of(0)
    state = _Cached(random.getstate, lambda: (_bytes_of(python, _random.Random), python.gauss_next))
    found = [Generator(lambda seed: random.seed(seed & (1 << 64) - 1), state, random.setstate)]
    with contextlib.suppress(ImportError):
        from numpy import random as numpy

        state = _Cached(functools.partial(numpy.get_state, legacy=False), _bytes_of_numpys)
        found.append(Generator(lambda s: numpy.seed(s >> 32 & _WORD), state, _restore_numpy, _same))
    if (torch := sys.modules.get("torch")) is not None:
        its = torch.default_generator
        found.append(
            Generator(
                lambda s: its.manual_seed(s & _WORD), its.get_state, its.set_state, torch.equal
            )
        )
    return tuple(found)


class _Cached:
    """A state takes far longer to read than the bytes that show it to be the last one."""

    def __init__(self, read: Callable[[], Any], probe: Callable[[], object]) -> None:
        self._read, self._probe = read, probe
        self._last: tuple[object, Any] = object(), None

    def __call__(self) -> Any:
        if (last := self._last)[0] != (probe := self._probe()):
            last = self._last = probe, self._read()
        return last[1]


def _bytes_of(value: object, kind: type) -> bytes:
    start = object.__basicsize__
    return ctypes.string_at(id(value) + start, kind.__basicsize__ - start)


def _bytes_of_numpys() -> object:
    numpy = sys.modules["numpy.random"]
    front = numpy.mtrand._rand
    if type(bits := front._bit_generator) is not numpy.MT19937:  # its state may lie elsewhere
        return object()
    return _bytes_of(front, type(front)), _bytes_of(bits, type(bits))


def _restore_numpy(state: dict[str, Any]) -> None:
    if state["bit_generator"] == "MT19937":  # it reads the words one by one, and a list faster
        state = state | {"state": state["state"] | {"key": state["state"]["key"].tolist()}}
    sys.modules["numpy.random"].set_state(state)


def _same(one: dict[str, Any], other: dict[str, Any]) -> bool:
    return one["has_gauss"] == other["has_gauss"] and all(
        a.tobytes() == b.tobytes() if hasattr(a, "tobytes") else a == b
        for a, b in zip(one["state"].values(), other["state"].values(), strict=True)
    )


def seed_all(seed: int, generators: Sequence[Generator] | None = None) -> None:
    for each in every() if generators is None else generators:
        each.seed(seed)


def is_beside_the_loop() -> bool:
    """On a thread that reads ahead, a generator cannot be borrowed: the loop may be drawing."""
    return bool(ambient.get().background) and topology.worker() is None


def seeded(seed: int, function: Callable[..., T], *args: Any) -> T:
    """A call with random numbers of its own."""
    if is_beside_the_loop():
        return function(*args)
    outer = Saved(None if topology.worker() is None else ())
    try:
        seed_all(seed)
        return function(*args)
    finally:
        outer.restore()


def owner_of(place: int) -> Any:
    """The object behind that one of `every()`."""
    if place:
        return sys.modules["torch"].default_generator if place > 1 else sys.modules["numpy.random"]
    return random.seed.__self__  # type: ignore[attr-defined]


def plain(state: Any) -> Any:
    """A generator's state as JSON has it."""
    if peers.is_tensor(state):
        return ctypes.string_at(state.data_ptr(), state.numel()).hex()
    if type(state) is dict:
        return {key: plain(value) for key, value in state.items()}
    return state.tolist() if hasattr(state, "tolist") else state


def tensor_of(state: str) -> Any:
    torch = sys.modules["torch"]
    return torch.frombuffer(bytearray.fromhex(state), dtype=torch.uint8)


class Saved:
    def __init__(self, generators: Sequence[Generator] | None = None) -> None:
        self._states = [(e, e.state()) for e in (every() if generators is None else generators)]

    def moved(self, among: Sequence[Generator] | None = None) -> list[Generator]:
        states = [(e, then, e.state()) for e, then in self._states if among is None or e in among]
        return [e for e, then, now in states if now is not then and not e.is_same(then, now)]

    def before_moving(self) -> list[Any]:
        """The places in `every()` of those that have moved, with what they were."""
        moved = self.moved()
        return [[every().index(e), plain(state)] for e, state in self._states if e in moved]

    def restore(self, only: Sequence[Generator] | None = None) -> None:
        for each, state in self._states:
            if only is None or each in only:
                each.restore(state)


class Stream:
    """Random numbers of its own for code that is called again and again, such as an iterator."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._own: Saved | None = None

    def run(self, function: Callable[..., T], *args: Any) -> T:
        if is_beside_the_loop():
            return function(*args)
        outer = Saved()
        try:
            if self._own is None:
                seed_all(self._seed)
            else:
                self._own.restore()
            return function(*args)
        finally:
            self._own = Saved()
            outer.restore()
