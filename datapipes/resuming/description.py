"""What a state says of its pipeline, its data and its job, so that others can be refused."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core.graph import sources_first
from datapipes.core.pipe import Pipe
from datapipes.epoch import ranks
from datapipes.epoch.seeds import EpochSeeds
from instrument.base import locations, topology
from instrument.base.text import printable
from instrument.base.urls import without_secrets
from instrument.stage import digest

_PLAIN = (int, float, str, bytes, bool, type(None))
_MOST_NAMED, _MOST_DIGESTED = 200, 100_000


def of_job() -> dict[str, Any]:
    rank, worker = ranks.share(quiet=True), topology.loader_worker()
    return {
        "ranks": 1 if rank is None else max(1, rank.total),
        "workers": 0 if worker is None else worker.total,
        "rank": 0 if rank is None else rank.number,
        "worker": 0 if worker is None else worker.number,
    }


def job_difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    for key in ("ranks", "workers"):
        if then.get(key) != now.get(key):
            return f"the state was taken with {then[key]} {key}, and there are now {now[key]}"
    for key in ("rank", "worker"):
        if then.get(key) != now.get(key):
            return f"the state is that of {key} {then[key]}, and this is {key} {now[key]}"
    return None


def of_pipeline(root: Pipe) -> dict[str, dict[str, Any]]:
    pipes = list(sources_first([root]))
    numbers = {id(pipe): number for number, (pipe, _) in enumerate(pipes)}
    return {
        str(numbers[id(pipe)]): {
            "pipe": type(pipe).__name__,
            "inputs": ", ".join(str(numbers[id(each)] + 1) for each in inputs),
            **dict(_settings(pipe)),
            **_data(pipe),
        }
        for pipe, inputs in pipes
    }


def _settings(pipe: Pipe) -> Iterator[tuple[str, Any]]:
    """A user's own attributes may be anything, such as a count of calls, so they are left out."""
    if not type(pipe).__module__.startswith("datapipes."):
        return
    yield from pipe._other_settings().items()
    for name, value in vars(pipe._junction() or pipe).items():
        if type(value) is EpochSeeds:
            yield "seed", value.seed
        elif name.startswith("_") or name in pipe._free_settings:
            continue
        elif type(value) in (int, float, str, bool, type(None)):
            yield name, value
        elif name.endswith(("fn", "key", "pred", "predicate", "joiner")) and callable(value):
            yield name, locations.name_of(value).partition(" ")[0]
        elif type(value) in (list, tuple) and value and all(type(each) in _PLAIN for each in value):
            yield name, repr(value) if len(value) < 20 else digest(*value)


def _data(pipe: Pipe) -> dict[str, Any]:
    try:
        listed = pipe._listed()
    except Exception as error:  # the pass itself will say why
        pass_on_interrupt(error)
        return {}
    if listed is None:
        return {}
    if type(listed) is range:
        return {"items": repr(listed)}
    found: dict[str, Any] = {"number of items": len(listed)}
    if isinstance(listed, list | tuple | str) and listed:
        names = list(map(_text, listed[:: 1 + len(listed) // _MOST_DIGESTED]))
        found["digest"] = digest("\n".join(names))
        if len(listed) <= _MOST_NAMED and all("/" in name or "." in name for name in names):
            found["names"] = "\n".join(name[-300:] for name in names)
    return found


def _text(item: Any) -> str:
    if isinstance(item, str | os.PathLike):
        text = str(item)
        return without_secrets(text) if "://" in text else text
    if type(item) is tuple:
        return " ".join(map(_text, item))
    return repr(item) if type(item) in _PLAIN else ""


def pipeline_difference(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    was, has = ([each[str(number)] for number in range(len(each))] for each in (then, now))
    for number, (old, new) in enumerate(zip_longest(was, has, fillvalue={"pipe": "missing"}), 1):
        if old["pipe"] != new["pipe"]:
            return (
                f"the state is from another pipeline: stage {number} was {old['pipe']}, "
                f"and is now {new['pipe']}"
            )
    for number, (old, new) in enumerate(zip(was, has, strict=True), 1):
        stage = f"stage {number}, {new['pipe']}"
        if old.get("names") != new.get("names") and "names" in old and "names" in new:
            return f"the files of {stage}, have changed: {_changes(old['names'], new['names'])}"
        for key in old:
            if key in new and old[key] != new[key]:
                if key == "digest":
                    return f"the items of {stage}, are other ones or in another order"
                return f"in {stage}, {key} was {old[key]!r}, and is now {new[key]!r}"
    return None


def _changes(then: str, now: str) -> str:
    was, has = then.split("\n"), now.split("\n")
    parts = [*_named(was, has, "gone"), *_named(has, was, "new")]
    return printable("; ".join(parts)) or "they are in another order"


def _named(these: Sequence[str], others: Sequence[str], what: str) -> Iterator[str]:
    if only := [name for name in these if name not in others]:
        more = f" and {len(only) - 1} more are" if len(only) > 1 else " is"
        yield f"{only[0]!r}{more} {what}"
