"""Text as it may be shown and stored: without the secrets of the URLs and commands in it.

Nothing marks where a URL ends in a sentence, and people leave spaces, quotes, `@` and `/` in
theirs. Where that leaves a doubt, more is left out. No pattern here scans the same text twice.
"""

from __future__ import annotations

import collections
import functools
import os
import re

_SCHEME = r"://|(?<=[A-Za-z0-9]{2}):/"  # a path that has been normalised has only one slash
_AUTHORITY = r"(?:[^/?#]|#(?![\w-]+=))*"
_PLAIN_USER = rf"(?=[^/?\s]*@|[^/?@]*:[^/]){_AUTHORITY}@"
# What follows a colon and is no port is a password, whatever it holds.
_ODD_USER = rf"[^/?#:\[]*:(?!:|\d*[/?#]|\d*\s)[^@]*@(?:[^?#\s]*@)?(?:{_AUTHORITY}@)?"
_USER = rf"({_SCHEME})(?:{_PLAIN_USER})?(?:{_ODD_USER})?"

# In an object store `#` is part of a name. On the web it may lead to a key, or only to an anchor.
_QUERY = r"\?|#(?=[^\s/#?=]*=)"
_WEB_QUERY = _QUERY + r"|#(?![a-z0-9_./-]{0,15}(?:[\s'\":,)\]>?]|$))"
_PARAMETER = r"(?P<named>[&;?#] ?[\w.%*\[\]-]+=)|[?#]"

# A command that begins the text is all of it. Another ends with its line, unless that is continued.
_COMMAND = (
    r"(?s)(?<=\Apipe:).+"
    r"|(?:(?<=['\"\t\r\n]pipe:)|(?<=pipe:)(?<![\w.-]pipe:)(?=\S))(?:\\\r?\n|[^\r\n])+"
)
_WORD = r"""(?:"[^"]*"|'[^']*'|\S)+"""
_OPERATORS = ("|", "||", "&&", ";")
_OPTION = r"-|--[a-z-]*|-[A-Za-z]|-[fsSLkq]+"  # other letters may be followed by their value
_VERB = r"s3|cp|cat|get|fs|dfs|storage"
_URL = r"""['"]?[a-z][a-z0-9+]+:/"""
_URL_AS_VALUE = r"""['"]?(?:https?|s?ftp|s3|gs|hdfs):/"""  # and not `-u me:/secret`
_FILE = r"(?=.*(?:/|\.tar))[\w./{}*~@:-]+\.[a-z][a-z0-9]{1,6}:?"

_archives: collections.deque[str] = collections.deque(maxlen=64)


def without_secrets(text: str, *, schemeless: bool = False) -> str:
    """Any text, with no user, password, query or key in its URLs and `pipe:` commands.

    With `schemeless`, a query is left out even if no scheme comes before it.

    >>> without_secrets("get('https://me:secret@example.com/a.tar?signature=secret')")
    "get('https://example.com/a.tar?...')"
    >>> without_secrets("pipe:curl -s -u me:secret https://example.com/a.tar")
    'pipe:curl -s -u ... https://example.com/a.tar'
    """
    return _cleaned(text, schemeless) if ":/" in text or "pipe:" in text or schemeless else text


def expect_members(archive: str) -> None:
    """Paths will go on from the end of this URL's query, and that part of them is no secret."""
    if ":/" in archive and "?" in _cleaned_line(archive, False):
        _archives.appendleft(os.path.normpath(archive))


@functools.lru_cache(maxsize=64)
def _cleaned(text: str, schemeless: bool) -> str:
    if "?" in text or "#" in text:
        known = [each for each in tuple(_archives) if f"{each}/" in text]
        if archive := max(known, key=len, default=""):
            address = _cleaned_line(archive, False).partition("?")[0]
            text = text.replace(archive, f"{address}?...")
    if text.isprintable():
        text = _cleaned_line(text, schemeless)
    else:
        text = re.sub(r"[^\t\r\n]+", lambda line: _cleaned_line(line[0], schemeless), text)
    return re.sub(_COMMAND, _without_arguments, text) if "pipe:" in text else text


def _cleaned_line(line: str, schemeless: bool) -> str:
    line = _without_users(line)
    if "?" in line or "#" in line:
        line = _without_queries(line, re.compile("/" if schemeless else _SCHEME))
    return line


def _without_users(line: str) -> str:
    # Up to the last @, so that no search for one is in vain.
    head, at, tail = line.rpartition("@")
    return re.sub(_USER, r"\1", head + at) + tail if at else line


def _without_queries(line: str, scheme: re.Pattern[str]) -> str:
    query = re.compile(_WEB_QUERY if re.search(r"(?i)https?:/", line) else _QUERY)
    kept: list[str] = []
    done = at = 0
    while (url := scheme.search(line, at)) and (mark := query.search(line, url.end())):
        if line.startswith("?...", mark.start()):
            at = mark.end()
            continue
        *_, url = scheme.finditer(line, url.start(), mark.start())
        at = _end_of_query(line, mark.end(), _ending(line, at, url.start()), scheme)
        if at > mark.end():
            kept += line[done : mark.start()], "?..."
            done = at
    return "".join(kept) + line[done:]


def _ending(line: str, earliest: int, scheme_end: int) -> re.Pattern[str]:
    """A quoted URL goes on to its closing quote, and one that begins the line to a remark."""
    start = max(earliest, line.rfind(" ", earliest, scheme_end) + 1)
    if (quote := max(line.rfind(each, start, scheme_end) for each in "'\"")) >= 0:
        return re.compile(line[quote] + r"(?=[.,:;)\]}>]*(?: |$)|,['\"])|$")
    return re.compile(" |$" if start else ": |$")


def _end_of_query(line: str, start: int, ending: re.Pattern[str], scheme: re.Pattern[str]) -> int:
    """Where it seems to end, unless more parameters follow before another URL's query."""

    def end_from(position: int) -> int:
        found = ending.search(line, position)
        return found.start() if found else len(line)

    end = at = end_from(start)
    parameter = re.compile(_PARAMETER)
    while found := parameter.search(line, at):
        if found[0][0] in "?#" and scheme.search(line, at, found.start()):
            break
        at = found.end()
        if found["named"]:
            end = at = end_from(at)
    return end


def _without_arguments(match: re.Match[str]) -> str:
    """Any argument may be a password, so only programs, options, URLs and files are kept."""
    kept: list[str] = []
    command, done, is_program, is_value = match[0], 0, True, False
    for found in re.finditer(_WORD, command):
        word = found[0]
        is_option = re.fullmatch(_OPTION, word) is not None
        is_source = re.match(_URL_AS_VALUE if is_value else _URL, word) or (
            not is_value and re.fullmatch(_FILE, word)
        )
        is_name = not is_value and re.fullmatch(r"[\w./-]+" if is_program else _VERB, word)
        if not (is_option or is_source or is_name or word in _OPERATORS):
            name = re.match(r"\w+=" if is_program else r"--[a-z-]+=", word)
            kept += command[done : found.start()], name[0] if name else "", "..."
            done = found.end()
        elif is_source and word.endswith(":"):  # a remark follows
            break
        is_program = word in _OPERATORS or (is_program and "=" in word)
        is_value = is_option and word != "-"
    return "".join(kept) + command[done:]
