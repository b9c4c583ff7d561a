from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Executor
from typing import Any, Generic, Literal, TypeVar, overload

from datapipes.bases.classes import DataChunk, IterDataPipe, MapDataPipe
from datapipes.iter.sharding import ShardingFilter
from datapipes.iter.shuffling import Shuffler
from datapipes.map.shuffling import Shuffler as MapShuffler

_T_co = TypeVar("_T_co", covariant=True)
_R = TypeVar("_R")

class CoreMethods(Generic[_T_co]):
    @overload
    def map(
        self, fn: Callable[[_T_co], _R], input_col: None = None, output_col: None = None
    ) -> IterDataPipe[_R]: ...
    @overload
    def map(
        self, fn: Callable[..., Any], input_col: Any, output_col: Any = None
    ) -> IterDataPipe[Any]: ...
    def filter(
        self, filter_fn: Callable[..., Any], input_col: Any = None
    ) -> IterDataPipe[_T_co]: ...
    def flatmap(
        self, fn: Callable[..., Iterable[_R]] | None = None, input_col: Any = None
    ) -> IterDataPipe[_R]: ...
    def apply(
        self, fn: Callable[..., Iterable[_R]], *args: Any, **kwargs: Any
    ) -> IterDataPipe[_R]: ...
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[..., Any] = ...
    ) -> IterDataPipe[DataChunk[_T_co]]: ...
    def unbatch(self, unbatch_level: int = 1) -> IterDataPipe[Any]: ...
    def shuffle(
        self, *, buffer_size: int = 10000, unbatch_level: int = 0, seed: int | None = None
    ) -> Shuffler[_T_co]: ...
    def concat(self, *datapipes: IterDataPipe[_R]) -> IterDataPipe[_T_co | _R]: ...
    def mux(self, *datapipes: Iterable[_R]) -> IterDataPipe[_T_co | _R]: ...
    def zip(self, *datapipes: IterDataPipe[Any]) -> IterDataPipe[tuple[Any, ...]]: ...
    def fork(
        self,
        num_instances: int,
        buffer_size: int = 1000,
        copy: Literal["shallow", "deep"] | None = None,
    ) -> list[IterDataPipe[_T_co]]: ...
    def demux(
        self,
        num_instances: int,
        classifier_fn: Callable[[_T_co], int | None],
        drop_none: bool = False,
        buffer_size: int = 1000,
    ) -> list[IterDataPipe[_T_co]]: ...
    def sharding_filter(
        self, sharding_group_filter: int | None = None
    ) -> ShardingFilter[_T_co]: ...
    def pack(
        self,
        length: int,
        separator: Any = None,
        *,
        split: bool = True,
        pad: Any = None,
        boundaries: bool = False,
        drop_last: bool = False,
        fields: Sequence[Any] | None = None,
    ) -> IterDataPipe[Any]: ...
    def skip_errors(
        self, limit: int = 100, errors: type[Exception] | tuple[type[Exception], ...] = ...
    ) -> IterDataPipe[_T_co]: ...
    def prefetch(self, buffer_size: int | Literal["auto"] = 10) -> IterDataPipe[_T_co]: ...
    def parallel_map(
        self,
        fn: Callable[[_T_co], _R],
        workers: int | Literal["auto"] | None = None,
        kind: Literal["thread", "process", "auto"] = "thread",
        executor: Executor | None = None,
        ordered: bool = True,
        *,
        buffer_size: int | None = None,
        start_method: str | None = None,
        seed: int | None = None,
    ) -> IterDataPipe[_R]: ...
    def threadpool_map(
        self,
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
        scheduled_tasks: int = 128,
        max_workers: int | None = None,
        **threadpool_kwargs: Any,
    ) -> IterDataPipe[Any]: ...
    def progress(self, **tqdm_options: Any) -> IterDataPipe[_T_co]: ...

class MapCoreMethods(Generic[_T_co]):
    def map(self, fn: Callable[[_T_co], _R] = ...) -> MapDataPipe[_R]: ...
    def batch(
        self, batch_size: int, drop_last: bool = False, wrapper_class: Callable[..., Any] = ...
    ) -> MapDataPipe[DataChunk[_T_co]]: ...
    def concat(self, *datapipes: MapDataPipe[_R]) -> MapDataPipe[_T_co | _R]: ...
    def zip(self, *datapipes: MapDataPipe[Any]) -> MapDataPipe[tuple[Any, ...]]: ...
    def shuffle(
        self, *, indices: Sequence[Any] | None = None, seed: int | None = None
    ) -> MapShuffler[_T_co]: ...
