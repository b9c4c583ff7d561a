"""Token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count, islice
from typing import Any

from _native.pipes.combinators import Wrap
from _native.pipes.restart_points import RestartPoints
from _native.pipes.resuming import Counted
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.demand import Demand
from datapipes.resuming.holdings import Start
from datapipes.resuming.last_inputs import LastInput
from datapipes.resuming.place import Place

Columns = dict[Any, list[Any]]  # by field; a plain document has the one field None


@functional_datapipe("pack")
class Packer(Resumable[Any]):
    """Joins documents of tokens, each followed by `separator`, into lists of `length`.

    >>> from datapipes import IterableWrapper
    >>> documents = IterableWrapper([[1, 2], [3, 4], [5]])
    >>> list(documents.pack(4, separator=9))
    [[1, 2, 9, 3], [4, 9, 5, 9]]
    >>> list(documents.pack(3, split=False, pad=0))
    [[1, 2, 0], [3, 4, 5]]
    >>> next(iter(documents.pack(6, pad=0, boundaries=True)))
    {'tokens': [1, 2, 3, 4, 5, 0], 'documents': [1, 1, 2, 2, 3, 0], 'positions': [0, 1, 0, 1, 0, 0]}

    The last row may be short, unless `pad` completes it or `drop_last` drops it. Without `split`, a
    document that does not fit begins a new row, and only one that is longer than a row is cut. With
    `boundaries`, each token also has its document's number within the row (0 for padding) and its
    place in that piece.

    Of records, all fields are packed alike, or just `fields`. Each has its own separator and pad.

    >>> records = IterableWrapper([{"ids": [1, 2], "mask": [0, 1]}, {"ids": [3], "mask": [1]}])
    >>> list(records.pack(4, pad={"ids": 9, "mask": 0}))
    [{'ids': [1, 2, 3, 9], 'mask': [0, 1, 1, 0]}]
    """

    _yields = "batches"
    _holds_items = _notes_holdings = True

    def __init__(
        self,
        datapipe: Iterable[Any],
        length: int,
        separator: Any = None,
        *,
        split: bool = True,
        pad: Any = None,
        boundaries: bool = False,
        drop_last: bool = False,
        fields: Sequence[Any] | None = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.length = arguments.count("length", length)
        if not split and pad is None:
            raise ValueError("split=False leaves room at the end of rows: give a pad token")
        if fields is not None and (isinstance(fields, str) or not fields):
            raise TypeError(f"fields must be a list of keys, not {fields!r}")
        self.separator, self.split, self.pad, self.boundaries = separator, split, pad, boundaries
        self.drop_last, self.fields = drop_last, None if fields is None else tuple(fields)

    def _open_pass(self, at: Place) -> Iterator[Any]:
        drop_last = self.drop_last or (at.epoch.old is not None and self.pad is None)  # as it began
        items, marks = at.follow(self.datapipe)
        done, (wanted, start) = at.get("extra", 0), at.demand
        known = at.holdings.saved if at.holdings else {}
        # The rows before the last known one are made singly, and the others in one run.
        first = max(known, default=0)
        early = [row for row in wanted if row < first]
        singles, needed = list(filter(None, map(known.get, early))), []
        if known and marks.given <= first <= start and len(singles) == len(early):
            marks.given, (marks.taken, done, _) = first, known[first]
            spans = (range(each[0], min(each[2] + 1, marks.taken)) for each in singles)
            needed = sorted({*chain.from_iterable(spans)})
            items.place.demand = Demand(needed, marks.taken).within(items.place.length)
            wanted = wanted[len(early) :]
        else:
            singles = []
        first = marks.given

        last = LastInput(at, items.place.demand.positions())

        def checked(document: Any) -> Columns:
            columns = self._columns(document)
            last(next(iter(columns.values())))
            return columns

        def rows() -> Iterator[Any]:
            documents = map(checked, items)
            if singles:
                documents = yield from self._singly(singles, documents, needed, marks.taken)
            made = self._rows(Counted(documents, marks, False), marks, done, drop_last)
            if at.holdings is not None:
                made = _noting(made, marks, done, at.holdings.starts)
            yield from at.select(Counted(made, marks, True), first, Demand(wanted, start))

        return Wrap(rows)

    def _counts_items(self) -> bool:
        return True

    def _singly(
        self, starts: list[Start], documents: Iterator[Columns], needed: list[int], later: int
    ) -> Any:
        """Returns the documents from `later` on."""
        numbered = zip(chain(needed, count(later)), documents, strict=False)
        read: dict[int, Columns] = {}
        for first, done, last in starts:
            read = {number: each for number, each in read.items() if number >= first}
            while last not in read and (pair := next(numbered, None)):
                read[pair[0]] = pair[1]
            yield from islice(self._rows(read.values(), RestartPoints(), done, False), 1)
        return chain([read[later]] if later in read else (), documents)

    def _rows(
        self, documents: Iterable[Columns], marks: RestartPoints, done: int, drop_last: bool
    ) -> Iterator[Any]:
        """`done` tokens of the first document are in earlier rows."""
        length, filled = self.length, 0
        row: Columns = {}
        pieces: list[int] = []
        for document in documents:
            size = len(next(iter(document.values())))
            if filled and not self.split and filled + size > length:
                marks.note(0, held=1, ahead=1)
                yield self._finished(row, pieces)
                row, pieces, filled = {}, [], 0
            if filled and row.keys() != document.keys():
                raise ValueError(f"pack got the fields {[*row]}, and then {[*document]}")
            while done < size:
                pieces.append(piece := min(size - done, length - filled))
                for field, tokens in document.items():
                    row.setdefault(field, []).extend(tokens[done : done + piece])
                done, filled = done + piece, filled + piece
                if filled == length:
                    goes_on = done < size
                    marks.note(done * goes_on, held=goes_on, ahead=1)
                    yield self._finished(row, pieces)
                    row, pieces, filled = {}, [], 0
            done = 0
        if filled and not drop_last:
            yield self._finished(row, pieces)

    def _columns(self, document: Any) -> Columns:
        if type(document) is list or not hasattr(document, "keys"):
            if self.fields is not None:
                raise TypeError(f"with fields, pack needs records, not a {type(document).__name__}")
            columns = {None: _tokens(document, "each document", "pass on only the ids")}
        else:
            advice = "choose what to pack with fields=[...]"
            fields = self.fields or document.keys()
            columns = {key: _tokens(document[key], f"the field {key!r}", advice) for key in fields}
            if len({*map(len, columns.values())}) != 1:
                sizes = {key: len(tokens) for key, tokens in columns.items()}
                raise ValueError(f"pack needs fields of one length, and got {sizes}")
        if self.separator is None or not any(columns.values()):
            return columns
        ends = _by_field("separator", self.separator, columns)
        return {field: [*tokens, ends[field]] for field, tokens in columns.items()}

    def _finished(self, row: Columns, pieces: list[int]) -> Any:
        room = 0 if self.pad is None else self.length - sum(pieces)
        if self.pad is not None:
            for field, pad in _by_field("pad", self.pad, row).items():
                row[field] += [pad] * room
        if not self.boundaries:
            return row.get(None, row)
        if taken := row.keys() & {"documents", "positions"}:
            raise ValueError(f"pack(boundaries=True) would overwrite the field {min(taken)!r}")
        documents: list[int] = []
        positions: list[int] = []
        for number, size in enumerate(pieces, 1):
            documents += [number] * size
            positions += range(size)
        padding, named = [0] * room, {"tokens": row[None]} if None in row else row
        return named | {"documents": documents + padding, "positions": positions + padding}


def _tokens(value: Any, what: str, advice: str) -> list[Any]:
    if type(value) is list:
        return value
    is_text = isinstance(value, str) or hasattr(value, "keys")
    if is_text or not isinstance(value, Iterable) or getattr(value, "ndim", 1) != 1:
        raise TypeError(
            f"pack needs a flat sequence of tokens for {what}, not a {type(value).__name__}. "
            f"Tokenize first, and {advice}."
        )
    return value.tolist() if hasattr(value, "tolist") else list(value)


def _by_field(name: str, given: Any, columns: Columns) -> dict[Any, Any]:
    if len(columns) == 1 and (None in columns or not isinstance(given, Mapping)):
        return dict.fromkeys(columns, given)
    if not isinstance(given, Mapping) or not given.keys() >= columns.keys():
        raise TypeError(f"pack's {name} must be a dict with a value for each of {[*columns]}")
    return {field: given[field] for field in columns}


def _noting(
    rows: Iterator[Any], marks: RestartPoints, done: int, starts: dict[int, Start]
) -> Iterator[Any]:
    first = marks.taken
    for row in rows:
        starts[marks.given] = first, done, marks.taken - 1
        _, first, done = marks.before(marks.given + 1)
        yield row
