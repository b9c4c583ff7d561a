"""Epochs of a DataLoader subclass that keeps one iterator over an endless sampler.

Its own `__iter__` is all that marks them. Without that, whatever the program does between two
epochs would count as one long step.
"""

from __future__ import annotations

from typing import Any

from _native.stages.proxies import call
from instrument.adapters.dataloader import iterations
from instrument.adapters.patches import Method, Patches

_LIBRARIES = ("torch.", "torchdata.")  # whose `__iter__` is watched already


def watch(iteration: iterations.Iteration, patches: Patches) -> None:
    kind = iterations.loader_classes.get(iteration, object)
    owner = next((base for base in kind.__mro__ if "__iter__" in vars(base)), None)
    if owner is not None and not str(owner.__module__).startswith(_LIBRARIES):
        patches.replace_method(kind, "__iter__", _marking_epochs)


def _marking_epochs(original: Method) -> Method:
    def __iter__(loader: Any, /, *args: Any, **kwargs: Any) -> Any:
        iterations.expect_epoch(loader)
        return original(loader, *args, **kwargs)

    return __iter__


def begin_epoch(iteration: iterations.Iteration, taken: int) -> None:
    """`taken` counts the iterator's batches. Making it was the start of the first epoch."""
    iteration.epoch_is_due = False
    if taken < iteration.earlier:  # the subclass has reset the iterator
        iteration.earlier = 0
    elif taken > iteration.earlier:
        iteration.earlier = taken
        call(iteration.start, tuple, (), None, None, 0)
