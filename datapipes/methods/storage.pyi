from typing import Generic, TypeVar

_T_co = TypeVar("_T_co", covariant=True)

class StorageMethods(Generic[_T_co]): ...
