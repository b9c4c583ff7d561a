"""The two kinds of pipe, and the decorator that makes a pipe a chained method."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import MethodType
from typing import Any, ClassVar, Generic, TypeVar

from datapipes.methods import IterMethods, MapMethods
from datapipes.pipe import Pipe
from datapipes.timing import wrap_methods

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
C = TypeVar("C", bound=type)


class DataChunk(list[T]):
    """A batch: a list that `unbatch` opens."""

    @property
    def items(self) -> list[T]:
        return list(self)

    def raw_iterator(self) -> Iterator[T]:
        return iter(self)

    def as_str(self, indent: str = "") -> str:
        return f"{indent}[{', '.join(map(str, self))}]"


class _Chainable(Pipe):
    functions: ClassVar[dict[str, Callable[..., Any]]]

    @classmethod
    def register_datapipe_as_function(cls, function_name: str, cls_to_register: type) -> None:
        """Make `pipe.function_name(...)` mean `cls_to_register(pipe, ...)`."""
        if not isinstance(function_name, str) or not function_name.isidentifier():
            raise ValueError(f"a method's name must be an identifier, not {function_name!r}")
        base = next(each for each in cls.__mro__ if "functions" in vars(each))
        earlier = cls.functions.get(function_name)
        # A notebook cell that runs again defines the same class again.
        if hasattr(base, function_name) and _path(earlier) != _path(cls_to_register):
            raise ValueError(f"{base.__name__}.{function_name} is taken")
        cls.functions[function_name] = cls_to_register
        setattr(base, function_name, _ChainedMethod(function_name, cls_to_register))


def _path(cls: object) -> tuple[object, object]:
    return getattr(cls, "__module__", None), getattr(cls, "__qualname__", None)


class _ChainedMethod:
    def __init__(self, name: str, cls: type) -> None:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return cls(self, *args, **kwargs)

        method.__name__ = method.__qualname__ = self.name = name
        method.__doc__ = cls.__doc__
        self.method = method

    def __get__(self, pipe: object, owner: type) -> Callable[..., Any]:
        if pipe is not None:
            return MethodType(self.method, pipe)
        # A dataclass would take the method for the default of a field called `shuffle`.
        if self.name in getattr(owner, "__annotations__", ()):
            raise AttributeError(self.name)
        return self.method


class IterDataPipe(_Chainable, IterMethods[T_co], Generic[T_co]):
    """A pipe to iterate over. Define `__iter__`, and each item becomes a span.

    >>> class Squares(IterDataPipe[int]):
    ...     def __iter__(self):
    ...         for number in range(5):
    ...             yield number * number
    >>> list(Squares().batch(2))
    [[0, 1], [4, 9], [16]]

    `__iter__` may also return any iterator, or `self` if the class has `__next__`.
    """

    functions: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_methods(cls, "__iter__", "__next__")

    def __iter__(self) -> Iterator[T_co]:
        if not hasattr(type(self), "__next__"):
            raise NotImplementedError(f"{type(self).__name__} must define __iter__")
        return self  # type: ignore[return-value]

    def reset(self) -> None:
        """Called at each `iter()`, for a subclass that keeps state between items."""


class MapDataPipe(_Chainable, MapMethods[T_co], Generic[T_co]):
    """A pipe to index. Define `__getitem__`, and each lookup becomes a span keyed by its index.

    >>> class Squares(MapDataPipe[int]):
    ...     def __getitem__(self, index):
    ...         return index * index
    >>> Squares().map(str)[7]
    '49'
    """

    functions: ClassVar[dict[str, Callable[..., Any]]] = {}

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_methods(cls, "__getitem__")

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __iter__(self) -> Iterator[T_co]:
        """By index up to `len()`, or with no length up to the first IndexError."""
        try:
            length = len(self)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            length = None
        index = 0
        while index != length:
            try:
                item = self[index]
            except IndexError:
                if length is None:
                    return
                raise
            yield item
            index += 1


def functional_datapipe(name: str) -> Callable[[C], C]:
    """Let a pipe class be chained as `.name(...)`, its source being its first argument.

    >>> from datapipes import IterableWrapper
    >>> @functional_datapipe("doubled")
    ... class Doubler(IterDataPipe[int]):
    ...     def __init__(self, source):
    ...         self.source = source
    ...     def __iter__(self):
    ...         return (2 * number for number in self.source)
    >>> list(IterableWrapper([1, 2]).doubled())
    [2, 4]
    """

    def register(cls: C) -> C:
        if not (isinstance(cls, type) and issubclass(cls, IterDataPipe | MapDataPipe)):
            raise TypeError("functional_datapipe decorates an IterDataPipe or MapDataPipe class")
        cls.register_datapipe_as_function(name, cls)
        return cls

    return register
