"""Tells the objects of other libraries, without importing any."""

from __future__ import annotations

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and issubclass(type(value), kind)


def is_our_loader(value: object) -> bool:
    return is_instance(value, "datapipes.loading.loader", "DataLoader")


def is_loader(value: object) -> bool:
    is_ours = is_our_loader(value)
    return is_ours or is_instance(value, "torch.utils.data", "DataLoader")


def is_tensor(value: object) -> bool:
    return is_instance(value, "torch", "Tensor")


def is_array(value: object) -> bool:
    return is_instance(value, "numpy", "ndarray") or is_tensor(value)
