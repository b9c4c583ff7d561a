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
from instrument.base import hooks, locations

_DEEPEST, _WIDEST = 5, 64


def is_iterable(loader: Any) -> bool:
    return isinstance(loader.dataset, sys.modules["torch.utils.data"].IterableDataset)


def has_same_samples_with_any_workers(loader: Any) -> bool:
    """An iterable dataset has to divide them itself, and each worker drops its own last batch."""
    dataset = loader.dataset
    if not is_iterable(loader):
        return True
    if loader.drop_last:
        return False
    for knows in hooks.divides_among_workers:
        if (answer := knows(dataset)) is not None:
            return answer
    if type(dataset).__module__.partition(".")[0] == "datasets":
        return True
    methods = (each for base in type(dataset).__mro__ for each in vars(base).values())
    functions = filter(None, map(locations.python_function, filter(callable, methods)))
    return {"get_worker_info", "num_workers"} <= {n for f in functions for n in f.__code__.co_names}


def may_persist(loader: Any) -> bool:
    """Workers that stay would not hear of a dataset's own `set_epoch`."""
    method = getattr(type(loader.dataset), "set_epoch", None)
    reaches_them = str(getattr(method, "__module__", "")).startswith(("datapipes.", "datasets."))
    return method is None or reaches_them


def copy_of(loader: Any, options: dict[str, Any]) -> Any:
    """A loader with these options, and with a sampler and a dataset of its own."""
    copied, dataset = copy.copy(loader), loader.dataset
    try:
        own = copy.deepcopy(dataset) if is_iterable(loader) else copy.copy(dataset)
        memo = {id(dataset): own}
        parts = copy.deepcopy(
            {name: vars(loader)[name] for name in ("sampler", "batch_sampler")}, memo
        )
    except Exception as error:
        pass_on_interrupt(error)
        raise ValueError(
            f"the loader's dataset or sampler cannot be copied, so trials would use it up: {error}"
        ) from error
    vars(copied).update(parts, dataset=own, _iterator=None, **options)
    if not copied.num_workers:
        vars(copied).update(timeout=0, _DataLoader__multiprocessing_context=None)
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
