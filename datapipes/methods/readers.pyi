from collections.abc import Callable, Sequence
from typing import Any, Generic, TypeVar

from datapipes.base import IterDataPipe
from datapipes.readers.decoding import Handler, RoutedDecoder
from datapipes.streams import StreamWrapper

_T_co = TypeVar("_T_co", covariant=True)

class ReaderMethods(Generic[_T_co]):
    def list_files(
        self,
        masks: str | Sequence[str] = "",
        *,
        recursive: bool = False,
        abspath: bool = False,
        non_deterministic: bool = False,
        length: int = -1,
    ) -> IterDataPipe[str]: ...
    def open_files(
        self, mode: str = "r", encoding: str | None = None, length: int = -1
    ) -> IterDataPipe[tuple[str, StreamWrapper]]: ...
    def read_from_stream(self, chunk: int | None = None) -> IterDataPipe[tuple[str, Any]]: ...
    def routed_decode(
        self, *handlers: Handler, key_fn: Callable[[str], Any] = ...
    ) -> RoutedDecoder: ...
    def readlines(
        self,
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = True,
    ) -> IterDataPipe[Any]: ...
