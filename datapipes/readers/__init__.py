"""Pipes that read files, a module for each family of formats."""

from datapipes.readers.decoding import (
    ImageHandler,
    RoutedDecoder,
    basichandlers,
    handle_extension,
    imagehandler,
)
from datapipes.readers.errors import FileFormatError
from datapipes.readers.files import FileLister, FileOpener, StreamReader
from datapipes.readers.lines import LineReader

__all__ = [
    "FileFormatError",
    "FileLister",
    "FileOpener",
    "ImageHandler",
    "LineReader",
    "RoutedDecoder",
    "StreamReader",
    "basichandlers",
    "handle_extension",
    "imagehandler",
]
