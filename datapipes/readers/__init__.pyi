from datapipes.readers.archives import (
    Bz2FileLoader,
    Decompressor,
    Extractor,
    TarArchiveLoader,
    XzFileLoader,
    ZipArchiveLoader,
)
from datapipes.readers.csv_rows import CSVDictParser, CSVParser
from datapipes.readers.decoding import (
    ImageHandler,
    RoutedDecoder,
    basichandlers,
    handle_extension,
    imagehandler,
)
from datapipes.readers.errors import FileFormatError
from datapipes.readers.files import FileLister, FileOpener, StreamReader
from datapipes.readers.json_values import JsonLinesParser, JsonParser
from datapipes.readers.lines import LineReader
from datapipes.readers.parquet import ParquetReader
from datapipes.readers.tfrecord import TFRecordLoader
from datapipes.readers.webdataset import WebDataset

__all__ = [
    "Bz2FileLoader",
    "CSVDictParser",
    "CSVParser",
    "Decompressor",
    "Extractor",
    "FileFormatError",
    "FileLister",
    "FileOpener",
    "ImageHandler",
    "JsonLinesParser",
    "JsonParser",
    "LineReader",
    "ParquetReader",
    "RoutedDecoder",
    "StreamReader",
    "TFRecordLoader",
    "TarArchiveLoader",
    "WebDataset",
    "XzFileLoader",
    "ZipArchiveLoader",
    "basichandlers",
    "handle_extension",
    "imagehandler",
]
