"""Pins batches and copies them to a device. On a GPU, a thread and a stream of its own do that."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator, Mapping, MutableMapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from instrument.adapters.stages import attributes

DEEPEST = 12


def mover_for(device: Any, pins: bool) -> Mover | None:
    torch = sys.modules.get("torch")
    if torch is None or (device is None and not pins):
        return None
    if device is not None:
        return Mover(torch, torch.device(device), copies=True)
    usable = (e for e in ("cuda", "xpu") if hasattr(torch, e) and getattr(torch, e).is_available())
    return next((Mover(torch, torch.device(each), copies=False) for each in usable), None)


class Mover:
    def __init__(self, torch: Any, device: Any, copies: bool) -> None:
        self._torch, self._device, self._copies = torch, device, copies
        self._backend = getattr(torch, device.type) if device.type in ("cuda", "xpu") else None
        self._thread = ThreadPoolExecutor(1, "DataLoader copy")
        if self._backend is not None:
            if device.index is None:  # a new thread would take device 0
                self._device = torch.device(device.type, self._backend.current_device())
            self._stream = self._backend.Stream(self._device) if copies else None

    def begin(self, batch: Any) -> Any:
        return self._thread.submit(self._moved, batch)

    def finish(self, batch: Any, is_begun: bool) -> Any:
        batch, event = batch.result() if is_begun else self._moved(batch)
        if event is not None and self._backend is not None:
            (stream := self._backend.current_stream(self._device)).wait_event(event)
            for tensor in self._tensors(batch, DEEPEST):
                # Its memory belongs to our stream, which could reuse it while the step still runs.
                with contextlib.suppress(NotImplementedError):  # a sparse one
                    tensor.record_stream(stream)
        return batch

    def _moved(self, batch: Any) -> tuple[Any, Any]:
        if self._backend is None:
            return self._copied(batch, {}), None
        with self._backend.device(self._device):
            batch = self._pinned(batch)
            if self._stream is None:
                return batch, None
            with self._backend.stream(self._stream):
                return self._copied(batch, {"non_blocking": True}), self._stream.record_event()

    def _pinned(self, batch: Any) -> Any:
        if (
            next(self._tensors(batch, DEEPEST), None) is not None
        ):  # a dataset on the device cannot be pinned
            return batch
        return sys.modules["torch.utils.data._utils.pin_memory"].pin_memory(batch)

    def _copied(self, value: Any, how: dict[str, bool]) -> Any:
        if isinstance(value, self._torch.Tensor):
            return value.to(self._device, **how)
        if isinstance(value, MutableMapping):
            clone = copy.copy(value)
            clone.update({key: self._copied(each, how) for key, each in value.items()})
            return clone
        if callable(getattr(value, "to", None)):
            return value.to(self._device)
        if isinstance(value, list | tuple):
            members = [self._copied(each, how) for each in value]
            return getattr(type(value), "_make", type(value))(members)
        return value

    def _tensors(self, value: Any, depth: int) -> Iterator[Any]:
        """Those on the device, also within objects."""
        if isinstance(value, self._torch.Tensor):
            yield from [value] * (value.device.type == self._device.type)
        elif depth and not isinstance(value, str | bytes | int | float | type):
            is_listed = isinstance(value, list | tuple)
            members = value.values() if isinstance(value, Mapping) else attributes(value).values()
            for each in value if is_listed else members:
                yield from self._tensors(each, depth - 1)
