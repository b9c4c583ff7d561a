"""Token sequences into rows of one length."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.place import Place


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
    """

    _yields = "batches"
    _holds_items = True

    def __init__(
        self,
        datapipe: Iterable[Sequence[Any]],
        length: int,
        separator: Any = None,
        *,
        split: bool = True,
        pad: Any = None,
        boundaries: bool = False,
        drop_last: bool = False,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.length = arguments.count("length", length)
        if not split and pad is None:
            raise ValueError("split=False leaves room at the end of rows: give a pad token")
        self.separator, self.split, self.pad, self.boundaries = separator, split, pad, boundaries
        self.drop_last = drop_last

    def _open_pass(self, at: Place) -> Iterator[Any]:
        done = at.get("extra", 0)
        drop_last = self.drop_last or (at.epoch.old is not None and self.pad is None)  # as it began
        return at.run(self.datapipe, lambda items, marks: self._rows(items, marks, done, drop_last))

    def _counts_items(self) -> bool:
        return True

    def _rows(
        self, documents: Iterator[Any], marks: RestartPoints, done: int, drop_last: bool
    ) -> Iterator[Any]:
        """`done` tokens of the first document are in earlier rows."""
        length = self.length
        row: list[Any] = []
        pieces: list[int] = []
        for document in documents:
            tokens = self._tokens(document)
            if row and not self.split and len(row) + len(tokens) > length:
                marks.note(0, held=1, ahead=1)
                yield self._finished(row, pieces)
                row, pieces = [], []
            while done < len(tokens):
                piece = tokens[done : done + length - len(row)]
                row += piece
                pieces.append(len(piece))
                done += len(piece)
                if len(row) == length:
                    goes_on = done < len(tokens)
                    marks.note(done * goes_on, held=goes_on, ahead=1)
                    yield self._finished(row, pieces)
                    row, pieces = [], []
            done = 0
        if row and not drop_last:
            yield self._finished(row, pieces)

    def _tokens(self, document: Any) -> list[Any]:
        if type(document) is not list:
            is_text = isinstance(document, str) or hasattr(document, "keys")
            if is_text or not isinstance(document, Iterable) or getattr(document, "ndim", 1) != 1:
                raise TypeError(
                    f"pack needs a flat sequence of tokens for each document, not a "
                    f"{type(document).__name__}. Tokenize first, and pass on only the ids."
                )
            document = document.tolist() if hasattr(document, "tolist") else list(document)
        if self.separator is None or not document:
            return document  # type: ignore[no-any-return]
        return [*document, self.separator]

    def _finished(self, row: list[Any], pieces: list[int]) -> Any:
        room = 0 if self.pad is None else self.length - len(row)
        row += [self.pad] * room
        if not self.boundaries:
            return row
        documents: list[int] = []
        positions: list[int] = []
        for number, size in enumerate(pieces, 1):
            documents += [number] * size
            positions += range(size)
        padding = [0] * room
        return {"tokens": row, "documents": documents + padding, "positions": positions + padding}
