"""The chained methods, for type checkers and editors: see the stubs beside this file.

At run time these classes are empty, and `functional_datapipe` supplies the methods.
"""

from typing import Generic, TypeVar

T_co = TypeVar("T_co", covariant=True)


class IterMethods(Generic[T_co]):
    pass


class MapMethods(Generic[T_co]):
    pass
