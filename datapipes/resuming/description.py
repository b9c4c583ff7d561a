"""What a state says of its pipeline and its data, so that others can be refused.

Data and arguments other than plain settings are kept as digests, so a state shows no sample.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from itertools import islice, zip_longest
from types import FunctionType, MethodType
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core import fingerprints, peers
from datapipes.core.graph import own_methods, readers_of, sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.epoch.seeds import Seeds
from datapipes.epoch.upstream import upstream_of
from datapipes.resuming import folders
from datapipes.resuming.accepting import accepted, how_to_accept
from datapipes.resuming.demand import ResumeError
from instrument.base import locations
from instrument.base.text import printable
from instrument.base.urls import without_secrets
from instrument.stage import digest

_MOST_NAMED, MOST_DIGESTED, _AT_ONCE = 200, 100_000, 500
_DIGEST = "#"
_ONLY_THE_LOADERS = ". Only the size of a datapipes.DataLoader's own batches can change"


def of_pipeline(root: Pipe) -> list[dict[str, Any]]:
    pipes = list(sources_first([root]))
    numbers = {id(pipe): number for number, (pipe, _) in enumerate(pipes, 1)}
    return [
        {
            "pipe": type(pipe).__name__,
            "inputs": ", ".join(str(numbers[id(each)]) for each in inputs),
            **dict(_settings(pipe)),
            **_replayed_mix(pipe, root),
            **_data(pipe),
        }
        for pipe, inputs in pipes
    ]


def of_maps(pipes: list[Pipe]) -> list[dict[str, Any]]:
    return [{"pipe": type(each).__name__, **dict(_settings(each))} for each in pipes]


def _replayed_mix(pipe: Pipe, root: Pipe) -> dict[str, str]:
    """A mix that is read again from its start cannot be told when its weights changed."""
    weights = vars(pipe).get("weights") if pipe._merges else None
    later = readers_of(pipe, root) if weights else ()
    if any(own_methods(each) or upstream_of(each).tangled for each in later):
        return {"the weights, which a later stage would replay,": _digest_of(weights)}
    return {}


def _settings(pipe: Pipe) -> Iterator[tuple[str, Any]]:
    """A user's own attributes may be anything, such as a count of calls, so they are left out."""
    if not type(pipe).__module__.startswith("datapipes."):
        return
    yield from pipe._other_settings().items()
    for name, value in vars(pipe._junction() or pipe).items():
        if type(value) is Seeds:
            yield "seed", value.seed
        elif name.startswith("_") or name in pipe._free_settings or is_pipe(value):
            continue
        elif type(value) in (int, float, bool, type(None)) or (
            type(value) is str
            and len(value) < 40
            and name not in ("datapipe", "sequence")
            and value == without_secrets(value)
        ):
            yield name, value
        elif callable(value):
            yield name, _name_of(value)
            yield f"what {name} was given", _digest_of(_given_to(value))
        else:
            yield name, _digest_of(value)


def _name_of(function: Any) -> str:
    return locations.name_of(function).partition(" ")[0]


def _given_to(function: Any) -> Any:
    if isinstance(function, functools.partial):
        return [function.func, function.args, sorted(function.keywords.items())]
    function = function.__func__ if type(function) is MethodType else function
    if type(function) is FunctionType:  # a default that can change is the function's own memory
        defaults = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        return [each for each in defaults if not isinstance(each, list | dict | set)]
    return None


def _other(value: Any) -> Any:
    if is_pipe(value):
        return None
    return [_name_of(value), _given_to(value)] if callable(value) else type(value).__name__


def _digest_of(data: Any) -> str:
    if peers.is_instance(data, "pandas", "Series") or peers.is_instance(data, "pandas", "Index"):
        data = data.to_numpy()
    if not isinstance(data, list | tuple | dict):
        return _DIGEST + fingerprints.of_data(data, MOST_DIGESTED, _other)
    every = data.items() if isinstance(data, dict) else data
    items = islice(every, 0, None, 1 + len(data) // MOST_DIGESTED)
    parts = iter(lambda: list(islice(items, _AT_ONCE)), [])
    return _DIGEST + digest(*(fingerprints.of_data(part, 64, _other) for part in parts))


def listed_in(pipe: Pipe) -> Any:
    try:
        return pipe._listed()
    except Exception as error:  # the pass itself will say why
        pass_on_interrupt(error)
        return None


def _data(pipe: Pipe) -> dict[str, Any]:
    if (listed := listed_in(pipe)) is None:
        return {}
    if type(listed) is range:
        return {"items": repr(listed)}
    found = {"number of items": len(listed), "contents": _digest_of(listed)}
    found |= folders.described(listed)
    # A pipe with inputs has listed files, whose names are no samples and say what has changed.
    if len(listed) <= _MOST_NAMED and next(pipe._stage_inputs(), None) is not None:
        found["names"] = "\n".join(without_secrets(str(name))[-300:] for name in listed)
    return found


def require_same(
    then: list[dict[str, Any]], now: list[dict[str, Any]], unit: str = "stage"
) -> None:
    for number, (old, new) in enumerate(zip_longest(then, now, fillvalue={"pipe": "missing"}), 1):
        if old["pipe"] != new["pipe"]:
            raise ResumeError(
                f"the state is from another pipeline: {unit} {number} was {old['pipe']}, "
                f"and is now {new['pipe']}"
            )
    moved: set[str] = set()  # stages that name the folder, which the later one's files speak for
    for old, new in zip(then, now, strict=True):
        if _has_same_names(old, new):
            moved.update(new["inputs"].split(", "))
    for number, (old, new) in enumerate(zip(then, now, strict=True), 1):
        if _has_moved(old, new) or (str(number) in moved and folders.FILES not in old):
            old = {key: value for key, value in old.items() if key != "contents"}
            new = {key: value for key, value in new.items() if key != "names"}
        if difference := _difference(old, new, f"{unit} {number}, {new['pipe']}"):
            raise ResumeError(difference)


def _has_same_names(old: dict[str, Any], new: dict[str, Any]) -> bool:
    return folders.NAMES in old and old[folders.NAMES] == new.get(folders.NAMES)


def _has_moved(old: dict[str, Any], new: dict[str, Any]) -> bool:
    if not _has_same_names(old, new):
        return False
    is_known = folders.FILES in old and old[folders.FILES] == new.get(folders.FILES)
    return is_known or "folder" in accepted.get()


def _difference(old: dict[str, Any], new: dict[str, Any], stage: str) -> str | None:
    if old.get("contents", new.get("contents")) != new.get("contents"):
        if _has_same_names(old, new):
            return (
                f"the files of {stage}, are in another folder, and do not show that they are the "
                f"same. {how_to_accept('folder')}"
            )
        if "names" in old and "names" in new:
            return f"the files of {stage}, have changed: {_changes(old['names'], new['names'])}"
    for key in old:
        if (
            key not in new
            or key in ("names", folders.NAMES, folders.FILES)
            or repr(old[key]) == repr(new[key])
            or old[key] == new[key]
        ):
            continue
        if key == "contents":
            return f"the items of {stage}, are other ones or in another order"
        if key == "weights":
            if not str(old[key]).startswith(_DIGEST):  # version 1 has no place for the old ones
                return f"in {stage}, the weights were {old[key]}, and are now {new[key]}"
            if key in accepted.get():
                continue
            return f"in {stage}, weights has changed. {how_to_accept(key)}"
        if any(str(each[key]).startswith(_DIGEST) for each in (old, new)):
            return f"in {stage}, {key} has changed"
        change = f"in {stage}, {key} was {old[key]!r}, and is now {new[key]!r}"
        return change + _ONLY_THE_LOADERS * (key == "batch_size")
    return None


def _changes(then: str, now: str) -> str:
    was, has = without_secrets(then).split("\n"), now.split("\n")
    parts = [*_named(was, has, "gone"), *_named(has, was, "new")]
    return printable("; ".join(parts)) or "they are in another order"


def _named(these: Sequence[str], others: Sequence[str], what: str) -> Iterator[str]:
    if only := [name for name in these if name not in others]:
        more = f" and {len(only) - 1} more are" if len(only) > 1 else " is"
        yield f"{only[0]!r}{more} {what}"
