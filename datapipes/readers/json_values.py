"""Pipes that read JSON and JSON Lines."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, streams
from datapipes.core.failures import Kinds, failed
from datapipes.readers import encodings, text
from datapipes.readers.errors import FileFormatError
from datapipes.readers.lines import TextReader
from datapipes.resuming.expanding import Spot
from datapipes.resuming.place import Place
from instrument import set_key


def _decoder(options: dict[str, Any]) -> Callable[[str], Any]:
    """`json.loads` with these options, which would otherwise build a decoder at each call."""
    import json

    options = dict(options)
    return (options.pop("cls", None) or json.JSONDecoder)(**options).decode


def _explained(name: str, line: int | None, error: Any) -> FileFormatError:
    if isinstance(error, RecursionError):
        return FileFormatError.at(name, f"line {line}" if line else None, "nested too deeply")
    found = error.doc[error.pos : error.pos + 20]
    cause = f"not valid JSON: {error.msg} (found {repr(found) if found else 'the end'})"
    if line is None and error.msg == "Extra data":
        cause += ". For a value on each line, use parse_jsonl"
    elif line is not None and error.doc.strip() in ("{", "["):
        cause += ". For one value over many lines, use parse_json_files"
    return FileFormatError.at(name, f"line {line or error.lineno}, column {error.colno}", cause)


@functional_datapipe("parse_json_files")
class JsonParser(Resumable[tuple[str, Any]]):
    """Yields `(name, value)` for each `(name, stream)`. `kwargs` are those of `json.loads`.

    >>> from io import StringIO
    >>> list(JsonParser([("a.json", StringIO('{"size": 1.5}'))], parse_float=str))
    [('a.json', {'size': '1.5'})]
    """

    _one_for_one = _catches_errors = True

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        encoding: str | None = None,
        **kwargs: Any,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        encodings.check(encoding)
        _decoder(kwargs)
        self.encoding, self.kwargs = encoding, kwargs

    def _open_pass(self, at: Place) -> Iterator[tuple[str, Any]]:
        return self._values(at.input(self.source_datapipe), at.catches)

    def _values(self, items: Iterable[Any], catches: Kinds) -> Iterator[Any]:
        from json import JSONDecodeError

        decode = _decoder(self.kwargs)
        for name, stream in map(streams.named, items):
            set_key(name)
            content = text.read(name, stream, self.encoding)
            try:
                # The decoder counts only LFs for an error's line.
                value = decode(content if "\n" in content else content.replace("\r", "\n"))
            except (JSONDecodeError, RecursionError) as error:
                yield failed(name, _explained(name, None, error), catches)
            else:
                yield name, value

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)


@functional_datapipe("parse_jsonl")
class JsonLinesParser(TextReader):
    r"""Yields the value on each line of each `(name, stream)`. `kwargs` are `json.loads`'s.

    >>> from io import StringIO
    >>> list(JsonLinesParser([("a.jsonl", StringIO('{"id": 1}\n\n{"id": 2}'))]))
    [{'id': 1}, {'id': 2}]

    Blank lines are passed over. With `return_path`, the items are `(name, value)`.
    """

    _takes_any_items = _holds_items = _catches_errors = True
    _yields = "records"

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path)
        _decoder(kwargs)
        self.kwargs = kwargs

    def _read(self, item: object, spot: Spot) -> Iterator[Any]:
        from json import JSONDecodeError

        decode, return_path = _decoder(self.kwargs), self.return_path
        name, stream = streams.named(item)
        try:
            first, lines = self._from_spot(name, stream, spot)
            for number, line in enumerate(lines, first):
                if not line or line.isspace():
                    continue
                set_key(name, number)
                try:
                    value = decode(line)
                except (JSONDecodeError, RecursionError) as error:
                    yield failed(f"{name}:{number}", _explained(name, number, error), spot.catches)
                else:
                    yield (name, value) if return_path else value
        finally:
            streams.close(stream)
