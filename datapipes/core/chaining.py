"""Chained methods: `pipe.batch(4)` for `Batcher(pipe, 4)`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from importlib import import_module
from types import MethodType
from typing import Any, ClassVar

from datapipes.core.pipe import Pipe

# torch refuses a second pipe under one of its own names. Code written for it is free to use others.
_TAKEN = {
    "IterDataPipe": "batch collate concat demux filter fork groupby list_files map mux open_files "
    "read_from_stream reset routed_decode sharding_filter shuffle unbatch zip",
    "MapDataPipe": "batch concat map shuffle zip",
}


class Functions:
    """A class's `functions`: what each of its chained methods makes."""

    def __init__(self) -> None:
        self.known: dict[str, Callable[..., Any]] = {}

    def __get__(self, pipe: object, owner: type) -> dict[str, Callable[..., Any]]:
        for member in list(vars(_base_of(owner)).values()):
            if type(member) is _MethodToImport:
                import_module(member.path[0])
        return self.known


class Chainable(Pipe):
    functions: ClassVar[Functions]

    @classmethod
    def register_datapipe_as_function(
        cls, function_name: str, cls_to_register: type, enable_df_api_tracing: bool = False
    ) -> None:
        """Make `pipe.function_name(...)` mean `cls_to_register(pipe, ...)`."""
        base, path = _base_of(cls), _path(cls_to_register)
        earlier = getattr(vars(base).get(str(function_name)), "path", None)
        if _is_built_in(path) and earlier not in (None, path):
            return  # the user's has taken the name before this module was imported
        # A notebook cell that runs again defines the same class again.
        if earlier != path and _is_taken(base, str(function_name), earlier):
            raise ValueError(f"{base.__name__}.{function_name} is taken")
        cls.register_function(function_name, cls_to_register)

    @classmethod
    def register_function(cls, function_name: str, function: Callable[..., Any]) -> None:
        """Make `pipe.function_name(...)` mean `function(pipe, ...)`, whatever it meant before."""
        if not isinstance(function_name, str) or not function_name.isidentifier():
            raise ValueError(f"a method's name must be an identifier, not {function_name!r}")
        base = _base_of(cls)
        functions = vars(base)["functions"]
        getattr(functions, "known", functions)[function_name] = function
        setattr(base, function_name, _ChainedMethod(function_name, function))

    @classmethod
    def _declare_methods(cls, methods: Iterable[tuple[str, str, str]]) -> None:
        for name, module, class_name in methods:
            setattr(cls, name, _MethodToImport(name, (module, class_name)))


def _is_taken(base: type, name: str, earlier: tuple[object, object] | None) -> bool:
    if earlier is not None and not _is_built_in(earlier):
        return True
    is_machinery = name.startswith(("_", "register_", "functions")) and hasattr(base, name)
    return is_machinery or name in _TAKEN.get(base.__name__, "").split()


def _is_built_in(path: tuple[object, object]) -> bool:
    return str(path[0]).startswith("datapipes.")


def _base_of(cls: type) -> type:
    return next(each for each in cls.__mro__ if "functions" in vars(each))


def _path(cls: object) -> tuple[object, object]:
    return getattr(cls, "__module__", None), getattr(cls, "__qualname__", None)


class _MethodToImport:
    """A built-in method, until its pipe's module is imported and registers it."""

    def __init__(self, name: str, path: tuple[str, str]) -> None:
        self.name, self.path = name, path

    def __get__(self, pipe: object, owner: type) -> Callable[..., Any]:
        cls = getattr(import_module(self.path[0]), self.path[1])
        return _ChainedMethod(self.name, cls).__get__(pipe, owner)


class _ChainedMethod:
    def __init__(self, name: str, make: Callable[..., Any]) -> None:
        def method(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            return make(self, *args, **kwargs)

        method.__name__ = method.__qualname__ = self.name = name
        method.__doc__ = make.__doc__
        vars(method)["__wrapped__"] = make  # where `help` finds the parameters
        self.method, self.path = method, _path(make)

    def __get__(self, pipe: object, owner: type) -> Callable[..., Any]:
        if pipe is not None:
            return MethodType(self.method, pipe)
        # A dataclass would take the method for the default of a field called `shuffle`.
        if self.name in getattr(owner, "__annotations__", ()):
            raise AttributeError(self.name)
        return self.method
