"""What iterable and map-style pipes share: a stage, a name, a key, and pickling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, ClassVar

from instrument.portable import portable
from instrument.stage import Stage

if TYPE_CHECKING:
    from typing_extensions import Self


class Pipe:
    # Set by a pipe whose every item comes from the input item that it took last.
    _keeps_keys: ClassVar[bool] = False
    # The attribute that holds the user's function, which then shows in the stage's name.
    _function_attribute: ClassVar[str | None] = None
    # Set by a pipe that shares one pass over its source with others.
    _is_branch: ClassVar[bool] = False
    # Set by a pipe that yields each of its inputs' items as they are.
    _merges: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        pipe = super().__new__(cls)
        vars(pipe)["_stage"] = Stage()  # here, as subclasses need not call super().__init__()
        return pipe

    def named(self, name: str) -> Self:
        """Give this pipe's stage a name, and return the pipe."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        stage = vars(self)["_stage"] = stage_of(self).unseated()
        stage.given_name = name
        return self

    def with_key(self, fn: Callable[[Any], object]) -> Self:
        """Let `fn(item)` name each sample in profiles, from this pipe on, and return the pipe.

        `fn` runs only while recording.
        """
        if not callable(fn):
            raise TypeError(f"fn must be callable, not {type(fn).__name__}")
        stage_of(self).key_fn = fn
        return self

    def _stage_inputs(self) -> Iterator[Pipe]:
        return pipes_in(self)

    def _has_one_order(self) -> bool:
        """Would every worker and rank yield its items in the same order?"""
        return True

    def _stage_traits(self) -> dict[str, Any]:
        """More arguments for `Stage.seat`."""
        return {}

    def __getstate__(self) -> Any:
        state = {name: portable(value) for name, value in vars(self).items()}
        slots = {
            name: getattr(self, name)
            for base in type(self).__mro__
            for name, member in vars(base).items()
            if type(member).__name__ == "member_descriptor" and hasattr(self, name)
        }
        return (state, slots) if slots else state

    def __copy__(self) -> Self:
        import copy

        # Pickling's protocol, which honours a subclass's own state, then a stage of its own.
        pipe: Self = copy._reconstruct(self, None, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        vars(pipe).update({k: v for k, v in vars(self).items() if portable(v) is not v})
        vars(pipe)["_stage"] = stage_of(self).unseated()
        return pipe


def stage_of(pipe: Pipe) -> Stage:
    stage: Stage | None = vars(pipe).get("_stage")
    if stage is None:  # a subclass's `__setstate__` replaced the whole dictionary
        stage = vars(pipe)["_stage"] = Stage("")
    return stage


def is_pipe(value: object) -> bool:
    return issubclass(type(value), Pipe)  # isinstance() could run a `__class__` property


def pipes_in(holder: object) -> Iterator[Pipe]:
    """The pipes among an object's attributes. A container whose first item is no pipe is data."""
    for value in list(getattr(holder, "__dict__", {}).values()):
        if is_pipe(value):
            yield value
        elif type(value) in (list, tuple, dict):
            for items in (value, value.values()) if type(value) is dict else (value,):
                if is_pipe(next(iter(items), None)):
                    yield from filter(is_pipe, items)
