"""Keeps trials from changing the user's loader, its samples or any random state."""

from __future__ import annotations

import contextlib
import copy
import random
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from _native.system.errors import pass_on_interrupt
from instrument.tuning.sources import is_iterable

_DEEPEST, _WIDEST = 5, 64


def copy_of(loader: Any, iterator_for: Callable[[Any], Any]) -> Any:
    """A loader with its own sampler and dataset, whose iterators come from `iterator_for`."""
    copied, values = object.__new__(type(loader)), vars(loader)
    if "base_dataloader" in values:  # accelerate's
        inner = copy_of(loader.base_dataloader, iterator_for)
        if getattr(values.get("state"), "num_processes", 1) > 1:
            return inner  # it would wait for the other ranks with each batch
        vars(copied).update(values, base_dataloader=inner, rng_types=None)
        return copied
    dataset = loader.dataset
    try:
        own = copy.deepcopy(dataset) if is_iterable(loader) else copy.copy(dataset)
        memo = {id(dataset): own}
        parts = copy.deepcopy({name: values[name] for name in ("sampler", "batch_sampler")}, memo)
    except Exception as error:
        pass_on_interrupt(error)
        raise ValueError(
            f"the loader's dataset or sampler cannot be copied, so trials would use it up: {error}"
        ) from error
    iterators = sys.modules["torch.utils.data.dataloader"]._BaseDataLoaderIter
    kept = [name for name, value in values.items() if isinstance(value, iterators)]
    vars(copied).update(values | dict.fromkeys(kept), **parts, dataset=own)
    vars(copied)["_get_iterator"] = partial(iterator_for, copied)
    vars(copied).update({name: iterator_for(copied) for name in kept if name != "_iterator"})
    return copied


@contextlib.contextmanager
def random_state_kept(loader: Any) -> Iterator[None]:
    torch, numpy = sys.modules["torch"], sys.modules.get("numpy.random")
    roots = [random._inst, torch.default_generator, loader]
    roots += [numpy.mtrand._rand] if numpy else []
    roots += torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    restorers = list(_restorers(roots, set(), _DEEPEST))
    try:
        yield
    finally:
        for restore in restorers:
            restore()


def _restorers(things: Any, seen: set[int], depth: int) -> Iterator[Callable[[], object]]:
    for thing in things:
        if id(thing) in seen or isinstance(thing, type | type(sys)):
            continue
        seen.add(id(thing))
        kind = type(thing)
        if kind is random.Random:
            yield partial(thing.setstate, thing.getstate())
        elif kind.__name__ in ("Generator", "RandomState") and hasattr(kind, "get_state"):
            yield partial(thing.set_state, thing.get_state())
        elif kind.__name__ == "Generator" and hasattr(kind, "bit_generator"):
            yield partial(setattr, thing.bit_generator, "state", thing.bit_generator.state)
        elif depth:
            inside = thing if kind in (list, tuple, dict) else getattr(thing, "__dict__", ())
            if len(inside) <= _WIDEST:
                yield from _restorers(
                    list(inside.values() if type(inside) is dict else inside), seen, depth - 1
                )
