"""Moving batches to page-locked memory, from where a GPU copies them without the CPU."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from datapipes.bases.classes import functional_datapipe
from datapipes.core import arguments
from datapipes.iter.parallel import ParallelMapper

T = TypeVar("T")


def pin(data: Any, device: Any = None) -> Any:
    """`data` with everything in it pinned that has a `pin_memory` method.

    >>> pin({"names": ("a", "b")})
    {'names': ('a', 'b')}
    """
    torch = sys.modules.get("torch")
    if hasattr(data, "pin_memory"):
        if not (torch and isinstance(data, torch.Tensor)) and _takes_a_device(data.pin_memory):
            return data.pin_memory(device)
        if torch is None or device is None:
            return data.pin_memory()
        with torch.cuda.device(device):  # a new thread would open a context on GPU 0
            return data.pin_memory()
    pinned: Any
    if isinstance(data, Mapping):
        pinned = {key: pin(value, device) for key, value in data.items()}
    elif isinstance(data, Sequence) and not isinstance(data, str | bytes):
        pinned = [pin(value, device) for value in data]
    else:
        return data
    kind: Any = type(data)
    try:
        return getattr(kind, "_make", kind)(pinned)
    except TypeError:
        return pinned


def _takes_a_device(method: Callable[..., Any]) -> bool:
    """A batch written for torchdata does. One written for the DataLoader does not."""
    import inspect  # a tenth of the time that importing datapipes would take

    try:
        return bool(inspect.signature(method).parameters)
    except ValueError:  # written in C
        return True


@functional_datapipe("pin_memory")
class PinMemory(ParallelMapper[T]):
    """Pins each item's tensors on a thread, two items ahead. Put it after the DataLoader.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("a").pin_memory(1, lambda item, device: f"{item} for GPU {device}"))
    ['a for GPU 1']

    `pin_memory_fn(item, device)` does the work. The default one needs CUDA. With CUDA, `device`
    is by default the current one.
    """

    def __init__(
        self,
        source_datapipe: Iterable[T],
        device: Any = None,
        pin_memory_fn: Callable[[Any, Any], Any] = pin,
    ) -> None:
        source = arguments.iterable("source_datapipe", source_datapipe)
        super().__init__(source, pin, workers=1, buffer_size=2)
        self.fn: Any = arguments.function("pin_memory_fn", pin_memory_fn, takes=2)
        torch = sys.modules.get("torch")
        if torch is not None and torch.cuda.is_available():
            device = torch.cuda.current_device() if device is None else device
        elif pin_memory_fn is pin:
            raise RuntimeError("pin_memory needs torch to be imported and CUDA to be available")
        self.device = device

    def _function(self) -> Callable[[Any], Any]:
        return lambda item: self.fn(item, self.device)

    def _stage_traits(self) -> dict[str, Any]:
        return super()._stage_traits() | {"function": None}  # it is no plain map to rewrite
