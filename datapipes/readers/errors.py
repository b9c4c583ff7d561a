"""The error that every reader raises for a file that it cannot read."""

from __future__ import annotations

from instrument.base.urls import without_secrets


class FileFormatError(ValueError):
    """A file is broken or ambiguous. The message names the file, the place and the cause.

    >>> raise FileFormatError.at("a.csv", "line 3", "a quote is never closed")
    Traceback (most recent call last):
    datapipes.readers.errors.FileFormatError: 'a.csv', line 3: a quote is never closed
    """

    # Not `__init__`: pickle and the DataLoader build an error again from its message alone.
    @classmethod
    def at(cls, name: object, place: str | None, cause: object) -> FileFormatError:
        where = repr(str(name)) if place is None else f"{str(name)!r}, {place}"
        return cls(without_secrets(f"{where}: {cause}"))
