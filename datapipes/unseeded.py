"""Finds randomness in the user's code that workers, ranks or a resumed run would not repeat."""

from __future__ import annotations

import functools
import sys
from collections.abc import Iterator
from itertools import pairwise
from types import CodeType, FunctionType
from typing import Any

from datapipes.core.graph import own_methods
from datapipes.core.pipe import Pipe
from instrument.base import locations

_SEEDING = {"seed", "manual_seed", "set_seed", "setstate", "set_state"}
_GENERATORS = {"Random", "default_rng", "RandomState", "SystemRandom"}
_TORCH_DRAWS = {"randperm", "rand", "randint", "multinomial", "bernoulli"}


def deciding_functions(pipe: Pipe) -> list[FunctionType]:
    """The user's functions in `pipe` that decide which items come, or in what order."""
    function = None if pipe._one_for_one else vars(pipe).get(pipe._function_attribute or "")
    if (junction := pipe._junction()) is not None:
        function = vars(junction).get("classifier_fn")
    found = map(locations.python_function, [function, *own_methods(pipe)])
    return [each for each in found if each and locations.is_users(each)]


def seeds_itself(pipe: Pipe) -> bool:
    codes = (code for each in deciding_functions(pipe) for code in _nested(each.__code__))
    return "_loader_seeds" in vars(pipe) or any(_SEEDING & set(code.co_names) for code in codes)


def in_code(pipe: Pipe) -> bool:
    """Do those functions name a global generator, or make one with no seed?"""
    if is_random_sampler(vars(pipe).get("iterable", vars(pipe).get("sampler"))):
        return True
    found = (_draws(each.__code__) for each in deciding_functions(pipe))
    return any(found) and not seeds_itself(pipe)


def is_random_sampler(source: Any) -> bool:
    if type(source).__name__ == "DataLoader":
        source = source.sampler
    is_torchs = type(source).__module__.startswith("torch.") and "Random" in type(source).__name__
    return is_torchs and getattr(source, "generator", None) is None


def holds_generator(pipe: Pipe) -> bool:
    return any(type(each).__name__ in ("Generator", "RandomState") for each in vars(pipe).values())


def global_states() -> list[object]:
    """Something that changes whenever a global generator is used."""
    found: list[object] = []
    if (random := sys.modules.get("random")) is not None:
        found.append(random.getstate())
    if (numpy := sys.modules.get("numpy.random")) is not None:
        state = numpy.get_state(legacy=False)["state"]
        found.append([getattr(part, "tobytes", part.__repr__)() for part in state.values()])
    if (torch := sys.modules.get("torch")) is not None:
        found.append(torch.get_rng_state().tolist())
    return found


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for each in code.co_consts:
        if type(each) is CodeType:
            yield from _nested(each)


@functools.lru_cache(256)
def _draws(function: CodeType) -> bool:
    names = {name for code in _nested(function) for name in code.co_names}
    if names & _GENERATORS:
        return any(map(_makes_one_unseeded, _nested(function)))
    if "torch" in names and names & _TORCH_DRAWS:
        keywords = (each for code in _nested(function) for each in code.co_consts)
        return not any(type(each) is tuple and "generator" in each for each in keywords)
    return "random" in names and "random" in _globals_and_modules(function)


def _instructions(code: CodeType) -> list[Any]:
    import dis

    return [each for each in dis.get_instructions(code) if each.opname != "PUSH_NULL"]


def _makes_one_unseeded(code: CodeType) -> bool:
    return any(
        one.argval in _GENERATORS and "CALL" in then.opname and not then.arg
        for one, then in pairwise(_instructions(code))
        if type(one.argval) is str
    )


def _globals_and_modules(function: CodeType) -> set[str]:
    """`random` and `np.random` count, and `self.rng.random` does not."""
    found = set()
    for code in _nested(function):
        for one, then in pairwise(_instructions(code)):
            if one.opname in ("LOAD_GLOBAL", "IMPORT_NAME"):
                found.add(one.argval)
                if one.argval in ("np", "numpy") and type(then.argval) is str:
                    found.add(then.argval)
    return found
