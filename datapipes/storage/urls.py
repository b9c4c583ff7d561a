"""URLs as they may be shown in errors, warnings and profiles."""

from __future__ import annotations

from _native.system.errors import pass_on_interrupt
from instrument.base.urls import without_secrets


def public(name: object) -> str:
    """A URL without its user, password and query, where signatures go. A path stays as it is.

    >>> public("https://me:secret@example.com/a.tar?signature=secret")
    'https://example.com/a.tar?...'
    """
    return without_secrets(str(name))


def cause_of(error: BaseException) -> str:
    """What went wrong, in the words of the innermost error, with no credentials.

    An error from a signal handler is no failure of the transfer, and is raised as it is.
    """
    pass_on_interrupt(error)
    seen = {id(error)}
    while (inner := error.__cause__ or error.__context__) and id(inner) not in seen:
        if error.__suppress_context__ and error.__cause__ is None:
            break
        seen.add(id(error := inner))
    text = without_secrets(str(error), schemeless=True)  # urllib3 quotes only the path
    kind = type(error).__name__
    return text if text.startswith(kind) else f"{kind}: {text}".removesuffix(": ")
