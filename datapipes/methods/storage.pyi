from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

from datapipes.bases.classes import IterDataPipe, MapDataPipe
from datapipes.core.streams import StreamWrapper

_T_co = TypeVar("_T_co", covariant=True)

class StorageMethods(Generic[_T_co]):
    def in_memory_cache(self, size: float | None = None) -> IterDataPipe[_T_co]: ...
    def on_disk_cache(
        self,
        filepath_fn: Callable[[_T_co], Any] | None = None,
        hash_dict: Mapping[Any, str] | None = None,
        hash_type: str = "sha256",
        extra_check_fn: Callable[[Any], bool] | None = None,
    ) -> IterDataPipe[_T_co]: ...
    def end_caching(
        self,
        mode: str = "wb",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        same_filepath_fn: bool = False,
        skip_read: bool = False,
        timeout: float = 300,
    ) -> IterDataPipe[str]: ...
    def check_hash(
        self, hash_dict: Mapping[Any, str], hash_type: str = "sha256", rewind: bool = True
    ) -> IterDataPipe[_T_co]: ...
    def save_to_disk(
        self, mode: str = "w", filepath_fn: Callable[[Any], Any] | None = None
    ) -> IterDataPipe[str]: ...
    def read_from_http(
        self,
        timeout: float | tuple[float, float] | None = None,
        skip_on_error: bool = False,
        *,
        retries: int = 3,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]: ...
    def read_from_gdrive(
        self,
        *,
        timeout: float | tuple[float, float] | None = None,
        skip_on_error: bool = False,
        retries: int = 3,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]: ...
    def read_from_remote(
        self,
        *,
        timeout: float | tuple[float, float] | None = None,
        skip_on_error: bool = False,
        retries: int = 3,
        **kwargs: Any,
    ) -> IterDataPipe[tuple[str, StreamWrapper]]: ...
    def list_files_by_fsspec(
        self, masks: str | Sequence[str] = "", **kwargs: Any
    ) -> IterDataPipe[str]: ...
    def open_files_by_fsspec(
        self, mode: str = "r", *, kwargs_for_open: dict[str, Any] | None = None, **kwargs: Any
    ) -> IterDataPipe[tuple[str, StreamWrapper]]: ...
    def save_by_fsspec(
        self,
        mode: str = "w",
        filepath_fn: Callable[[Any], Any] | None = None,
        *,
        kwargs_for_open: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> IterDataPipe[str]: ...

class MapStorageMethods(Generic[_T_co]):
    def in_memory_cache(self) -> MapDataPipe[_T_co]: ...
