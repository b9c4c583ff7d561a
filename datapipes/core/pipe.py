"""What iterable and map-style pipes share: a stage, a name, a key, and pickling."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from types import FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, ClassVar, Literal

from datapipes.core.peers import is_our_loader
from instrument.base.portable import portable
from instrument.stage import Stage

if TYPE_CHECKING:
    from typing_extensions import Self


class PipeStage(Stage):
    """A pipe's stage. What pipespan keeps about a pipe is here, and not in the user's object."""

    upstream: Any = None  # see `datapipes.epoch.upstream`
    seeds: Any = None  # of a pipe that has none of its own
    sharded_by_hand = seeded_by_hand = 0  # the process in which the user called that method
    last_size, chose_processes = 0, False  # of a self-sizing stage
    is_own_iterator = False
    place: Any = None  # of a pipe that is
    watched_calls: Any = None
    resumed_at: int | None = None
    reader: Any = None  # the pass of a user's pipe that reads this one, weakly

    def __reduce__(self) -> tuple[Any, ...]:
        restore, (process, state, kind) = super().__reduce__()
        kept = {name: value for name, value in state.items() if name not in _OF_THIS_PROCESS}
        return restore, (process, kept, kind)


_OF_THIS_PROCESS = ("upstream", "place", "watched_calls", "reader")


class Pipe:
    # Set by a pipe whose every item comes from the input item that it took last.
    _keeps_keys: ClassVar[bool] = False
    # The attribute that holds the user's function, which then shows in the stage's name.
    _function_attribute: ClassVar[str | None] = None
    _is_indexed: ClassVar[bool] = False
    # Set by a pipe that shares one pass over its source with others.
    _is_branch: ClassVar[bool] = False
    # Set by a pipe that yields each of its inputs' items as they are.
    _merges: ClassVar[bool] = False
    # Set by a pipe that yields one item for each that it takes.
    _one_for_one: ClassVar[bool] = False
    # Set by a pipe that yields all of its inputs' items, in another order or again.
    _rearranges: ClassVar[bool] = False
    # Set by a pipe that only selects or reorders its one input's items, with no code of the user's.
    _leaves_items_alone: ClassVar[bool] = False
    # Set by a pipe of those kinds whose result depends on which items came before.
    _by_position: ClassVar[bool] = False
    # Set by another pipe that is as good for any subset of its input, such as a filter or a reader.
    _takes_any_items: ClassVar[bool] = False
    # What a pipe's items are, if workers that read the same file may divide them. Unlike records,
    # pieces such as lines may belong together.
    _yields: ClassVar[Literal["records", "pieces", "batches"] | None] = None
    # Set by a pipe that has taken more from its input than it has passed on, between two items.
    _holds_items: ClassVar[bool] = False
    _notes_holdings: ClassVar[bool] = False  # see `datapipes.resuming.holdings`
    # Set by a pipe that opens other pipes with `iter()`, or that its function builds.
    _opens_other_pipes: ClassVar[bool] = False
    # Set by a pipe that may pass over an input more than once, or not at all.
    _opens_inputs_itself: ClassVar[bool] = False
    # Set by a pipe that yields a `Failed` for an error that its place `catches`.
    _catches_errors: ClassVar[bool] = False
    # Set by a pipe that passes on a `Failed` from its one input.
    _passes_failures: ClassVar[bool] = False
    # Attributes that may change between taking a state and loading it.
    _free_settings: ClassVar[tuple[str, ...]] = ()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        pipe = super().__new__(cls)
        vars(pipe)["_stage"] = PipeStage()  # here, as subclasses need not call super().__init__()
        return pipe

    def named(self, name: str) -> Self:
        """Give this pipe's stage a name, and return the pipe."""
        if not isinstance(name, str):
            raise TypeError(f"name must be a str, not {type(name).__name__}")
        stage = vars(self)["_stage"] = stage_of(self).unregistered()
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

    def _is_random(self) -> bool:
        """Does it draw an order from its seeds, as it is set now?"""
        return False

    def _seeds_users_code(self) -> bool:
        """Does it need the seed of the whole pass?"""
        return False

    def _iterates_users_code(self) -> bool:
        """Do its items come from an object that may yield others each time?"""
        return False

    def _counts_items(self) -> bool:
        """After a sharding filter, would other shares make it pass on other samples?"""
        return False

    def _is_endless(self) -> bool:
        return False

    def _levels(self) -> frozenset[Any]:
        """Among whom it divides its items: see `datapipes.epoch.shares`."""
        return frozenset()

    def _comes_divided(self) -> frozenset[Any]:
        """Of a source: among whom its object divides the items by itself."""
        return frozenset()

    def _changes_items(self) -> bool:
        """May code of the user's, other than a mapped function, change its items at random?"""
        return self._is_indexed

    def _count(self, limit: int) -> int | None:
        """How many items a pass has, where lists say so. It may stop counting at `limit`."""
        listed = self._listed()
        return None if listed is None else len(listed)

    def _pipes_within(self) -> list[Pipe]:
        """Those that it reads through a loader, which are no inputs of its own."""
        return []

    def _junction(self) -> Any:
        """Of a branch: what it shares with the others."""

    def _listed(self) -> Any:
        """Of a source: its items, if they can be had cheaply and with no effect on a pass."""

    def _own_counters(self) -> list[Any]:
        """What a pass leaves for the next, beside seeds: see `epoch.upstream.Counter`."""
        return []

    def _other_settings(self) -> dict[str, Any]:
        """What a state must agree with, beside the pipe's plain attributes."""
        return {}

    def _stage_traits(self) -> dict[str, Any]:
        """More arguments for `Stage.register`."""
        return {}

    def __getstate__(self) -> Any:
        state = {name: portable(value) for name, value in vars(self).items()}
        slots = {
            name: getattr(self, name)
            for base in type(self).__mro__
            for name, member in vars(base).items()
            if type(member) is MemberDescriptorType and hasattr(self, name)
        }
        return (state, slots) if slots else state

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        import copy

        kind = type(self)
        if not _is_copied_plainly(kind):
            return copy._reconstruct(self, memo, *self.__reduce_ex__(4))  # type: ignore[attr-defined,no-any-return]
        pipe = memo[id(self)] = object.__new__(kind)
        vars(pipe).update(
            (name, value if type(value) in _ATOMS else copy.deepcopy(value, memo))
            for name, value in vars(self).items()
        )
        return pipe

    def __copy__(self) -> Self:
        import copy

        # Pickling's protocol, which honours a subclass's own state, then a stage of its own.
        pipe: Self = copy._reconstruct(self, None, *self.__reduce_ex__(4))  # type: ignore[attr-defined]
        vars(pipe).update({k: v for k, v in vars(self).items() if portable(v) is not v})
        vars(pipe)["_stage"] = stage_of(self).unregistered()
        return pipe


_ATOMS = frozenset({int, float, str, bool, type(None), FunctionType})
_COPY_HOOKS = ("__new__", "__getstate__", "__setstate__", "__reduce__", "__reduce_ex__")


def _is_copied_plainly(kind: type) -> bool:
    """Is all of such a pipe in its dictionary, with no say of its own in how it is copied?"""
    if "_is_copied_plainly" not in vars(kind):
        hooks = all(getattr(kind, name, None) is getattr(Pipe, name, None) for name in _COPY_HOOKS)
        slots = any(vars(base).get("__slots__") for base in kind.__mro__)
        plain = hooks and not slots and kind.__basicsize__ == Pipe.__basicsize__
        kind._is_copied_plainly = plain  # type: ignore[attr-defined]
    return kind._is_copied_plainly  # type: ignore[attr-defined,no-any-return]


def stage_of(pipe: Pipe) -> PipeStage:
    stage: PipeStage | None = vars(pipe).get("_stage")
    if stage is None:  # a subclass's `__setstate__` replaced the whole dictionary
        stage = vars(pipe)["_stage"] = PipeStage("")
    return stage


def has_own(thing: object, *methods: str) -> bool:
    """Does the user's class define all of these?"""
    if not hasattr(type(thing), methods[0]):
        return False
    found = [getattr(type(thing), name, None) for name in methods]
    modules = [str(getattr(each, "__module__", "datapipes.")) for each in found]
    return all(map(callable, found)) and not any(m.startswith("datapipes.") for m in modules)


def has_state(thing: object) -> bool:
    return is_our_loader(thing) or has_own(thing, "state_dict", "load_state_dict")


def is_pipe(value: object) -> bool:
    return issubclass(type(value), Pipe)  # isinstance() could run a `__class__` property


def pipes_of(dataset: Any) -> list[Pipe]:
    """The dataset itself, or the pipes that it holds."""
    return [dataset] if is_pipe(dataset) else list(pipes_in(dataset))


def pipes_in(holder: object) -> Iterator[Pipe]:
    """The pipes among an object's attributes. A container whose first item is no pipe is data."""
    for value in list(getattr(holder, "__dict__", {}).values()):
        if is_pipe(value):
            yield value
        elif type(value) in (list, tuple, dict):
            for items in (value, value.values()) if type(value) is dict else (value,):
                if is_pipe(next(iter(items), None)):
                    yield from filter(is_pipe, items)
