"""How tensors and Arrow arrays are pickled. Left to themselves, views take all of their base along.

numpy's views need no help.
"""

from __future__ import annotations

import copy
import pickle
import sys
from typing import Any

MOST_WASTED = 4096  # bytes of its base that a view may take along


def reduced(value: Any) -> Any:
    """A pickler's `reducer_override`."""
    kind = type(value)
    if issubclass(kind, getattr(sys.modules.get("torch"), "Tensor", ())):
        return _reduced_tensor(value)
    if issubclass(kind, getattr(sys.modules.get("pyarrow"), "Array", ())):
        return _reduced_array(value)
    return NotImplemented


def _reduced_array(array: Any) -> Any:
    """Tables and batches are pickled as their arrays."""
    arrow = sys.modules["pyarrow"]
    try:
        if array.get_total_buffer_size() > array.nbytes + MOST_WASTED:
            return arrow.concat_arrays([array]).__reduce__()
    except arrow.ArrowException:  # not every type can be measured
        pass
    return NotImplemented


def _reduced_tensor(tensor: Any) -> Any:
    torch = sys.modules["torch"]
    for name in "__torch_dispatch__", "__reduce_ex__":  # a `Parameter` comes here again as its data
        if getattr(type(tensor), name) is not getattr(torch.Tensor, name):
            return NotImplemented
    if tensor.layout is not torch.strided or tensor.is_nested:
        return NotImplemented
    is_special = tensor.requires_grad or tensor.is_quantized or vars(tensor)
    if type(tensor) is torch.Tensor and tensor.is_cpu and not is_special:
        return _reduced_plain(tensor.resolve_conj().resolve_neg())
    if tensor.untyped_storage().nbytes() <= _unexpanded(tensor.detach()).nbytes + MOST_WASTED:
        return NotImplemented
    smaller = copy.copy(tensor)  # it has the type, the attributes and the same storage
    smaller.data = _compact(tensor.detach())
    return smaller.__reduce_ex__(5)


def _reduced_plain(tensor: Any) -> Any:
    """torch's own way also copies the data several times."""
    import ctypes

    if not tensor.is_contiguous() and _extent(tensor) > _unexpanded(tensor).numel():
        tensor = _compact(tensor)
    size = _extent(tensor) * tensor.element_size()
    data: Any = (ctypes.c_ubyte * size).from_address(tensor.data_ptr())
    data.tensor = tensor  # which keeps the memory alive, and see `is_of_a_tensor`
    layout = tensor.dtype, tuple(tensor.shape), tensor.stride()
    return _tensor_from, (pickle.PickleBuffer(data) if size else b"", *layout)


def is_of_a_tensor(buffer: memoryview) -> bool:
    return hasattr(buffer.obj, "tensor")


def _extent(tensor: Any) -> int:
    """How many elements of its storage lie from its first to its last."""
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return 1 + sum((size - 1) * stride for size, stride in steps) if tensor.numel() else 0


def _unexpanded(tensor: Any) -> Any:
    return tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]


def _compact(tensor: Any) -> Any:
    return _unexpanded(tensor).clone().expand(tensor.shape)


def _tensor_from(data: Any, dtype: Any, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    """It owns its storage, so it can be resized, and is no view."""
    import torch

    storage = data if type(data) is torch.UntypedStorage else filled(None, data)
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, shape, strides)


def filled(storage: Any, data: Any) -> Any:
    """`storage`, or a new one for None, with a copy of `data` in it."""
    import ctypes

    import torch

    if storage is None:
        storage = torch.UntypedStorage(len(data), device="cpu")
    if len(data):
        memory = (ctypes.c_ubyte * len(data)).from_address(storage.data_ptr())
        memoryview(memory).cast("B")[:] = data
    return storage


def is_reusable(storage: Any) -> bool:
    """No tensor has it, and it is as it was made: numpy, for one, fixes its size for good."""
    users = getattr(sys.modules["torch"]._C, "_storage_Use_Count", None)
    is_unused = users is not None and users(storage._cdata) == 1
    return is_unused and storage.resizable() and not storage.is_shared()
