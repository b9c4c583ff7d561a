from typing import Generic, TypeVar

_T_co = TypeVar("_T_co", covariant=True)

class ReaderMethods(Generic[_T_co]): ...
