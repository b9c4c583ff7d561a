from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Generic, TypeVar, overload

from datapipes.bases.classes import DataChunk, IterDataPipe, MapDataPipe
from datapipes.iter.bucketing import BucketBatcher, InBatchShuffler
from datapipes.iter.interleaving import ShuffledFlatMapper
from datapipes.iter.splitting import SplitterIterator

_T_co = TypeVar("_T_co", covariant=True)
_R = TypeVar("_R")

class CatalogueMethods(Generic[_T_co]):
    def map_batches(
        self, fn: Callable[[list[Any]], Iterable[_R]], batch_size: int, input_col: Any = None
    ) -> IterDataPipe[_R]: ...
    def async_map_batches(
        self,
        async_fn: Callable[..., Awaitable[Any]],
        batch_size: int,
        input_col: Any = None,
        output_col: Any = None,
        max_concurrency: int = 32,
        flatten: bool = True,
    ) -> IterDataPipe[Any]: ...
    def shuffled_flatmap(
        self,
        fn: Callable[..., Iterable[_R]] | None = None,
        input_col: Any = None,
        buffer_size: int = 100,
        *,
        seed: int | None = None,
    ) -> ShuffledFlatMapper[_R]: ...
    def drop(self, indices: Hashable | list[Any]) -> IterDataPipe[Any]: ...
    def slice(
        self, index: Hashable | list[Any], stop: int | None = None, step: int | None = None
    ) -> IterDataPipe[Any]: ...
    def flatten(self, indices: Hashable | list[Any] | None = None) -> IterDataPipe[Any]: ...
    def enumerate(self, starting_index: int = 0) -> IterDataPipe[tuple[int, _T_co]]: ...
    def add_index(self, index_name: str = "index") -> IterDataPipe[dict[Any, Any]]: ...
    def header(self, limit: int | None = 10) -> IterDataPipe[_T_co]: ...
    def takewhile(self, predicate: Callable[[_T_co], object]) -> IterDataPipe[_T_co]: ...
    def take_while(self, predicate: Callable[[_T_co], object]) -> IterDataPipe[_T_co]: ...
    def unique_everseen(self, key: Callable[[_T_co], Any] | None = None) -> IterDataPipe[_T_co]: ...
    def cycle(self, count: int | None = None) -> IterDataPipe[_T_co]: ...
    def repeat(self, times: int) -> IterDataPipe[_T_co]: ...
    def set_length(self, length: int) -> IterDataPipe[_T_co]: ...
    def shard_expand(self) -> IterDataPipe[str]: ...
    def groupby(
        self,
        group_key_fn: Callable[[_T_co], Any],
        *,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> IterDataPipe[Any]: ...
    def lines_to_paragraphs(
        self, joiner: Callable[[list[Any]], Any] = ...
    ) -> IterDataPipe[tuple[str, Any]]: ...
    def windowed(
        self, n: int, fillvalue: Any = None, step: int = 1
    ) -> IterDataPipe[tuple[Any, ...]]: ...
    def split_at(
        self, pred: Callable[[_T_co], object], maxsplit: int = -1, keep_separator: bool = False
    ) -> IterDataPipe[list[_T_co]]: ...
    def collate(
        self, conversion: Callable[[Any], Any] = ..., collate_fn: Callable[[Any], Any] | None = None
    ) -> IterDataPipe[Any]: ...
    def rows2columnar(
        self, column_names: Sequence[Any] | None = None
    ) -> IterDataPipe[dict[Any, list[Any]]]: ...
    def in_batch_shuffle(self, *, seed: int | None = None) -> InBatchShuffler[Any]: ...
    def bucketbatch(
        self,
        batch_size: int,
        drop_last: bool = False,
        batch_num: int = 100,
        bucket_num: int = 1,
        sort_key: Callable[[Any], Iterable[Any]] | None = None,
        use_in_batch_shuffle: bool = True,
        *,
        seed: int | None = None,
    ) -> BucketBatcher[_T_co]: ...
    def max_token_bucketize(
        self,
        max_token_count: float,
        len_fn: Callable[[_T_co], float] = ...,
        min_len: float = 0,
        max_len: float | None = None,
        buffer_size: int = 1000,
        include_padding: bool = False,
    ) -> IterDataPipe[DataChunk[_T_co]]: ...
    def mux_longest(self, *datapipes: Iterable[_R]) -> IterDataPipe[_T_co | _R]: ...
    def zip_longest(
        self, *datapipes: IterDataPipe[Any], fill_value: Any = None
    ) -> IterDataPipe[tuple[Any, ...]]: ...
    def zip_with_iter(
        self,
        ref_datapipe: IterDataPipe[Any],
        key_fn: Callable[[_T_co], Any],
        ref_key_fn: Callable[[Any], Any] | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Callable[[_T_co, Any], Any] | None = None,
    ) -> IterDataPipe[Any]: ...
    def zip_with_map(
        self,
        map_datapipe: MapDataPipe[Any],
        key_fn: Callable[[_T_co], Any],
        merge_fn: Callable[[_T_co, Any], Any] | None = None,
        keep_key: bool = False,
    ) -> IterDataPipe[Any]: ...
    def unzip(
        self,
        sequence_length: int,
        buffer_size: int = 1000,
        columns_to_skip: Sequence[int] | None = None,
    ) -> list[IterDataPipe[Any]]: ...
    def round_robin_demux(
        self, num_instances: int, buffer_size: int = 1000
    ) -> list[IterDataPipe[_T_co]]: ...
    @overload
    def random_split(
        self,
        weights: Mapping[Any, float],
        seed: int,
        total_length: int | None = None,
        target: None = None,
    ) -> list[SplitterIterator[_T_co]]: ...
    @overload
    def random_split(
        self,
        weights: Mapping[Any, float],
        seed: int,
        total_length: int | None = None,
        target: str | int = ...,
    ) -> SplitterIterator[_T_co]: ...
    def to_map_datapipe(
        self, key_value_fn: Callable[[_T_co], Any] | None = None
    ) -> MapDataPipe[Any]: ...
    def pin_memory(
        self, device: Any = None, pin_memory_fn: Callable[[Any, Any], Any] = ...
    ) -> IterDataPipe[_T_co]: ...
    def fullsync(self, timeout: float = 1800) -> IterDataPipe[_T_co]: ...

class MapCatalogueMethods(Generic[_T_co]):
    def to_iter_datapipe(self, indices: Iterable[Any] | None = None) -> IterDataPipe[_T_co]: ...
    def unzip(
        self, sequence_length: int, columns_to_skip: Sequence[int] | None = None
    ) -> list[MapDataPipe[Any]]: ...
