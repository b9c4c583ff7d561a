from collections.abc import Callable, Iterable, Sequence
from typing import Any, Generic, TypeVar

from datapipes.bases.classes import IterDataPipe
from datapipes.core.streams import StreamWrapper
from datapipes.readers.archives import CompressionType, Named
from datapipes.readers.decoding import Handler, RoutedDecoder
from datapipes.readers.tfrecord import Spec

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
    def parse_csv(
        self,
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        skip_blank_rows: bool = True,
        **fmtparams: Any,
    ) -> IterDataPipe[Any]: ...
    def parse_csv_as_dict(
        self,
        *,
        skip_lines: int | None = None,
        decode: bool = True,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        skip_blank_rows: bool = True,
        fieldnames: Iterable[Any] | None = None,
        **fmtparams: Any,
    ) -> IterDataPipe[Any]: ...
    def parse_json_files(
        self, *, encoding: str | None = None, **kwargs: Any
    ) -> IterDataPipe[tuple[str, Any]]: ...
    def parse_jsonl(
        self,
        *,
        skip_lines: int = 0,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        **kwargs: Any,
    ) -> IterDataPipe[Any]: ...
    def load_from_tar(self, mode: str = "r:*", length: int = -1) -> IterDataPipe[Named]: ...
    def load_from_zip(self, length: int = -1) -> IterDataPipe[Named]: ...
    def load_from_bz2(self, length: int = -1) -> IterDataPipe[Named]: ...
    def load_from_xz(self, length: int = -1) -> IterDataPipe[Named]: ...
    def decompress(self, file_type: str | CompressionType | None = None) -> IterDataPipe[Named]: ...
    def extract(self, file_type: str | CompressionType | None = None) -> IterDataPipe[Named]: ...
    def webdataset(self) -> IterDataPipe[dict[str, Any]]: ...
    def load_from_tfrecord(
        self, spec: Spec | None = None, length: int = -1, *, checksums: bool = True
    ) -> IterDataPipe[dict[str, Any]]: ...
    def read_parquet(
        self, columns: Iterable[str] | None = None, batch_size: int | None = None
    ) -> IterDataPipe[Any]: ...
