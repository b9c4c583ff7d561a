"""A closer look at two early fetches: what they read and decode, and what they keep of that."""

from __future__ import annotations

import functools
import sys
import threading
from collections import Counter
from collections.abc import Callable
from typing import Any

import psutil

from _native.stages import running, tallies
from _native.system.clock import now_ns
from _native.system.errors import pass_on_interrupt
from instrument.adapters.dataloader import obstacles
from instrument.adapters.patches import Method, Patches
from instrument.adapters.weighing import Block, weigh
from instrument.base import machine
from instrument.base.warning import left_out
from instrument.reading.evidence import FETCHED, Fetched
from instrument.stage import Stage

LOOKED_AT = (1, 2)  # the first also imports and opens
LAST = 5  # by then the loop has let go of their batches


def _guarded(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def guarded(self: FirstFetches, *args: Any) -> Any:
        try:
            return method(self, *args)
        except Exception as error:
            pass_on_interrupt(error)
            self.patches.undo()
            self.number = LAST + 1
            left_out("what a DataLoader's first fetches read and keep", error)
            return True

    return guarded


class FirstFetches:
    @classmethod
    def begin(cls, loader: Stage, in_a_worker: bool) -> FirstFetches | None:
        """For a pass. Each process looks once."""
        start = loader.part("start")
        if not running.is_recording() or tallies.get(start, FETCHED):
            return None
        tallies.put(start, FETCHED, Fetched())
        return cls(start, in_a_worker)

    def __init__(self, start: Stage, in_a_worker: bool) -> None:
        self.start, self.number = start, 0
        self.changes = None if in_a_worker else obstacles.Changes(start)
        self.patches, self.sums = Patches(), Counter[str]()
        self.blocks: list[Block] = []
        self.began_at = self.read_before = 0

    @_guarded
    def before(self, dataset: object) -> None:
        if self.number not in LOOKED_AT:
            return
        if self.changes is not None:
            self.changes.before_fetch(dataset)
        self.patches, self.thread = Patches(), threading.get_ident()
        if (images := sys.modules.get("PIL.ImageFile")) is not None:
            self.patches.wrap(images.ImageFile, "load", self._load)
        for name in ("imread", "imdecode") * hasattr(sys.modules.get("cv2"), "imdecode"):
            self.patches.wrap(sys.modules["cv2"], name, self._decode)
        self.read_before, self.began_at = _bytes_read(), now_ns()

    def _load(self, original: Method, image: Any, *args: Any, **kwargs: Any) -> Any:
        began, is_encoded = now_ns(), bool(vars(image).get("tile"))
        result = original(image, *args, **kwargs)
        self._count_image(began, vars(image).get("_size", ()) * is_encoded)
        return result

    def _decode(self, original: Method, *args: Any, **kwargs: Any) -> Any:
        began, image = now_ns(), original(*args, **kwargs)
        self._count_image(began, getattr(image, "shape", ()))
        return image

    def _count_image(self, began: int, shape: tuple[int, ...]) -> None:
        if len(shape) >= 2 and threading.get_ident() == self.thread:
            self.sums.update(decoded_pixels=shape[0] * shape[1], decoding_ns=now_ns() - began)

    @_guarded
    def note_samples(self, samples: object) -> None:
        if self.number not in LOOKED_AT:
            return
        fetch_ns, read_bytes = now_ns() - self.began_at, _bytes_read() - self.read_before
        found = weigh(samples)
        self.blocks += found.blocks.values()
        self.sums.update(
            fetches=1,
            samples=len(samples) if type(samples) is list else 1,
            fetch_ns=fetch_ns,
            read_bytes=read_bytes,
            sample_bytes=round(found.tensor_bytes + found.pickled_bytes + 8 * found.numbers),
            numbers=round(found.numbers),
            kept_pixels=round(found.pixels),
        )

    @_guarded
    def after(self, dataset: object) -> bool:
        """True once it has seen enough."""
        self.patches.undo()
        if self.number in LOOKED_AT and self.changes is not None:
            self.changes.after_fetch(dataset)
        self.number += 1
        self.sums["dropped_bytes"] = round(sum(e.size for e in self.blocks if e.is_freed()))
        tallies.put(self.start, FETCHED, Fetched(**self.sums))
        return self.number > LAST


def _bytes_read() -> int:
    """Only Linux counts what comes from the page cache."""
    return int(machine.own_process().io_counters().read_chars) if psutil.LINUX else 0
