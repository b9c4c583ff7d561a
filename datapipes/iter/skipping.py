"""Passing over the samples that fail."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.failures import Allowance, Failed
from datapipes.core.graph import own_methods, registered, streams_of
from datapipes.core.pipe import is_pipe
from datapipes.resuming.place import Place

T = TypeVar("T")


@functional_datapipe("skip_errors")
class ErrorSkipper(Resumable[T]):
    """Passes over the samples for which a stage before it raises one of `errors`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["1", "x", "3"]).map(int).skip_errors(limit=1))
    [1, 3]

    Each is logged by its key and counted in the report. If more than `limit` fail in one pass, the
    next error is raised. It covers `map`, `parallel_map`, `routed_decode` and a bad line of JSON or
    CSV, also across `filter`, `shuffle`, `prefetch` and `sharding_filter`. Other errors are raised.
    """

    _keeps_keys = _takes_any_items = True
    _free_settings = ("limit",)

    def __init__(
        self,
        datapipe: Iterable[T],
        limit: int = 100,
        errors: type[Exception] | tuple[type[Exception], ...] = Exception,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.limit = arguments.count("limit", limit, least=0)
        self.errors = errors if isinstance(errors, tuple) else (errors,)
        if not all(isinstance(e, type) and issubclass(e, Exception) for e in self.errors):
            raise TypeError(f"errors must be classes of Exception, not {errors!r}")
        before: Any = datapipe
        while _is_built_in(before) and before._passes_failures and not before._catches_errors:
            before = next(iter(streams_of(before)), None)
        if not (_is_built_in(before) and before._catches_errors):
            raise TypeError(
                f"skip_errors cannot go on after an error in {type(before).__name__}, which would "
                "end its pass. Put it after the map, routed_decode or parser that fails"
            )

    def _open_pass(self, at: Place) -> Iterator[T]:
        allowance = Allowance(self.limit, registered(self))

        def is_whole(item: Any) -> bool:
            if type(item) is Failed:
                allowance.spend(item)
            return type(item) is not Failed

        at.caught_before = self.errors
        items, marks = at.follow(self.datapipe)
        return at.select(combinators.Filter(items, is_whole, bool, id, marks), marks.given)


def _is_built_in(pipe: Any) -> bool:
    return is_pipe(pipe) and not own_methods(pipe)
