"""Groups the files of an archive into samples."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.streams import StreamWrapper
from datapipes.readers.errors import FileFormatError
from datapipes.resuming.place import Place
from instrument import set_key

_NO_SAMPLE = (
    "a file with no name.extension belongs to no sample. Leave it out with .filter(), or rename it "
    "with .map(), before .webdataset()"
)


@functional_datapipe("webdataset")
class WebDataset(Resumable[dict[str, Any]]):
    """Makes a dict of each run of `(path, data)` pairs whose paths differ only in extension.

    >>> list(WebDataset([("a.tar/1.JPG", b"..."), ("a.tar/1.cls", 7), ("a.tar/2.cls", 3)]))
    [{'__key__': 'a.tar/1', '.jpg': b'...', '.cls': 7}, {'__key__': 'a.tar/2', '.cls': 3}]

    The extension is all from the name's first dot, in lower case. A file with none, or with
    nothing before it, belongs to no sample and is an error. Only macOS's `.DS_Store` and `._name`
    files are passed over.

    Two files with the same extension in one sample are an error.
    """

    _holds_items = True
    _yields = "records"

    def __init__(self, source_datapipe: Iterable[tuple[str, Any]]) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)

    def _open_pass(self, at: Place) -> Iterator[dict[str, Any]]:
        return at.run(self.source_datapipe, self._samples)

    def _samples(self, files: Iterator[Any], marks: RestartPoints) -> Iterator[dict[str, Any]]:
        sample: dict[str, Any] = {}
        current = None
        for path, data in files:
            if not isinstance(path, str):
                raise TypeError(f"webdataset needs (path, data) pairs; {path!r:.80} is no path")
            path = path.replace("\\", "/")
            start = path.rfind("/") + 1
            if (dot := path.find(".", start)) <= start:
                StreamWrapper.close_streams(data)
                if path.startswith((".DS_Store", "._"), start):
                    continue
                raise FileFormatError.at(path, None, _NO_SAMPLE)
            key, extension = path[:dot], path[dot:].lower()
            if key != current:
                if sample:
                    marks.note(held=1, ahead=1)
                    set_key(current)
                    yield sample
                sample, current = {"__key__": key}, key
            if extension in sample:
                raise FileFormatError.at(path, None, f"its sample already has a {extension} file")
            sample[extension] = data
        if sample:
            set_key(current)
            yield sample
