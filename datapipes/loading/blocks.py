"""A batch on its way between two processes: one block, and its large arrays beside that.

The receiver's large arrays lie where the sender has put them, and their slots are used again once
nothing refers to them. Small ones are copied out, so keeping a label never keeps its images.
"""

from __future__ import annotations

import ctypes
import os
import pickle
import sys
import weakref
from array import array
from collections.abc import Callable
from typing import Any

from datapipes.pools import transfer, views
from datapipes.pools.slots import HEAD, Slots, extent

MOST_LENT = 64  # a loop that keeps more than this gets copies, in ordinary memory


class Blocks:
    """One process packs, and others unpack."""

    def __init__(self) -> None:
        self._slots = Slots()
        self._held: dict[int, int] = {}  # by offset, the sizes of slots that arrays here lie in
        self._unsent: dict[int, int] = {}  # by address, the offsets of those that `allocate` gave

    def allocate(self, size: int) -> memoryview:
        """For the sender: memory that will not have to be copied."""
        offset = self._slots.take(size, self._held)
        self._slots.release(offset)
        view, address = self._hold(offset, size, releases=False)
        self._unsent[address] = offset
        return view

    def pack(self, value: Any) -> tuple[int, int]:
        """Returns the block's offset and size."""
        pieces, buffers = transfer.pickled(value, _reduced)
        places = array("q", [len(buffers)])
        for buffer in buffers:
            places.extend((self._place(buffer), len(buffer)))
        pieces = [places.tobytes(), *pieces]
        size = sum(map(len, pieces))
        return self._write(pieces, size), size

    def _place(self, buffer: memoryview) -> int:
        offset = self._unsent.pop(ctypes.addressof(ctypes.c_char.from_buffer(buffer)), None)
        if offset is None or self._held.get(offset) != len(buffer):
            return self._write([buffer], len(buffer))
        self._slots.mapped(offset + 1)[offset] = 1
        return offset

    def _write(self, pieces: list[Any], size: int) -> int:
        try:
            return self._slots.write(pieces, size, self._held)
        except OSError as error:
            raise MemoryError(f"there is no shared memory for {size:,} bytes: {error}") from error

    def unpack(self, offset: int, size: int, lends: bool = True) -> tuple[Any, int]:
        """The value, and how many bytes it took."""
        block = self._slots.view(offset, size)
        try:
            start = 8 + 8 * len(places := self._places(block))
            pairs = zip(places[::2], places[1::2], strict=True)
            buffers = [self._received(*each, lends) for each in pairs]
            return pickle.loads(block[start:], buffers=buffers), size + sum(places[1::2])
        finally:
            self._slots.release(offset)

    def discard(self, offset: int, size: int) -> None:
        for each in [*self._places(self._slots.view(offset, size))[::2], offset]:
            self._slots.release(each)

    def _places(self, block: memoryview) -> list[int]:
        """The offset and the size of each large array."""
        return block[8 : 8 + 16 * block[:8].cast("q")[0]].cast("q").tolist()

    def _received(self, offset: int, size: int, lends: bool) -> Any:
        if lends and len(self._held) < MOST_LENT:
            return self._hold(offset, size, releases=True)[0]
        copy = bytearray(self._slots.view(offset, size))
        self._slots.release(offset)
        return copy

    def _hold(self, offset: int, size: int, releases: bool) -> tuple[memoryview, int]:
        whole = extent(size)  # ctypes makes a class for each length
        memory = self._slots.mapped(offset + whole)
        holder = (ctypes.c_ubyte * whole).from_buffer(memory, offset)
        address, held, unsent = ctypes.addressof(holder) + HEAD, self._held, self._unsent
        pid, held[offset] = os.getpid(), size

        def let_go() -> None:
            del held[offset]
            unsent.pop(address, None)
            if releases and os.getpid() == pid:  # a forked child drops only its own reference
                memory[offset] = 0

        weakref.finalize(holder, let_go).atexit = False
        return memoryview(holder).cast("B")[HEAD : HEAD + size], address

    def close(self) -> None:
        self._slots.close(self._held.copy())


def _reduced(value: Any) -> Any:
    """An ordinary tensor goes by way of numpy, which is several times as fast."""
    torch = sys.modules.get("torch")
    if torch is None or type(value) is not torch.Tensor or vars(value):
        return views.reduced(value)
    try:
        if value.is_contiguous() and value.numel():
            data = value.numpy()
            return _tensor_of, (data.shape, data.dtype.char, pickle.PickleBuffer(data))
    except (TypeError, RuntimeError):  # numpy has no such type or layout, or autograd needs it
        pass
    return views.reduced(value)


def _tensor_of(*layout_and_data: Any) -> Any:
    return sys.modules["torch"].from_numpy(sys.modules["numpy"].ndarray(*layout_and_data))


def collate_into(allocate: Callable[[int], memoryview]) -> None:
    """In a worker, torch's and PyG's collating ask for a storage in /dev/shm. They get ours."""
    torch = sys.modules["torch"]

    def new_shared(kind: Any, size: int, *, device: Any = "cpu") -> Any:
        if size < transfer.LARGE or torch.device(device).type != "cpu":
            return torch.UntypedStorage(size, device=device)
        return torch.frombuffer(allocate(size), dtype=torch.uint8).untyped_storage()

    torch.UntypedStorage._new_shared = classmethod(new_shared)
