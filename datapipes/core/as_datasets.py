"""Makes every pipe an instance of torch's `Dataset`, once the program has imported torch.

`Dataset` takes no virtual subclasses. It becomes a base of each pipe's class, and not of
`MapDataPipe` itself, as `class Mine(Dataset, MapDataPipe)` could then not be written.
"""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Any, Generic

from datapipes.core.pipe import Pipe

_dataset: type | None = None


def adopt_all(data: ModuleType) -> None:
    global _dataset
    _dataset = data.Dataset
    pending = Pipe.__subclasses__()
    while pending:
        adopt(kind := pending.pop())
        pending += type.__subclasses__(kind)


def adopt(kind: type) -> None:
    is_a_base = kind.__module__ in ("datapipes.bases.classes", "datapipes.core.chaining")
    if _dataset is None or is_a_base or _dataset in kind.__mro__:
        return
    bases = [base for base in kind.__bases__ if base is not Generic]
    with contextlib.suppress(TypeError):  # its other bases allow no such order or layout
        kind.__bases__ = (*bases, _dataset)


def is_placeholder(method: object) -> bool:
    """Is this `Dataset.__getitem__`, which only raises?"""
    return _dataset is not None and method is vars(_dataset)["__getitem__"]


def joined(name: str, pipe: Pipe, other: object) -> Any:
    data = sys.modules.get("torch.utils.data")
    return NotImplemented if data is None else getattr(data, name)([pipe, other])
