"""What differs between two descriptions in plain data, leaving out what was only added."""

import math

POSITIONAL = ("positional-only", "positional or keyword")
VARIADIC = ("variadic positional", "variadic keyword")
REQUIRED = None  # in place of a default, which is always text


def breaks(old, new, path=""):
    """A line for each removal or change. A dict may gain keys, and a list must keep its length."""
    if isinstance(old, dict) and isinstance(new, dict):
        for key, value in old.items():
            inner = f"{path} > {key}" if path else key
            if key not in new:
                yield f"{inner}: removed"
            elif key == "parameters":
                yield from (f"{path}: {line}" for line in _broken_calls(value, new[key]))
            else:
                yield from breaks(value, new[key], inner)
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for index, (was, now) in enumerate(zip(old, new, strict=True)):
            yield from breaks(was, now, f"{path}[{index}]")
    elif not _same(old, new):
        yield f"{path}: was {old!r}, is {new!r}"


def assert_kept(old, new):
    __tracebackhide__ = True
    if lines := list(breaks(old, new)):
        raise AssertionError("\n".join([f"{len(lines)} changed since the release:", *lines]))


def _same(old, new):
    if isinstance(old, float) and isinstance(new, float):  # a sum may be taken in another order
        return math.isclose(old, new)
    return old == new and isinstance(old, bool) == isinstance(new, bool)


def _broken_calls(old, new):
    """Each parameter is `[name, kind, default]`."""
    old, new = _as_callers_see(old), _as_callers_see(new)
    for key, (name, kind, default, position) in old.items():
        if key not in new:
            yield f"parameter {name} was removed"
            continue
        _, new_kind, new_default, new_position = new[key]
        if new_kind != kind:
            yield f"parameter {name} was {kind}, is {new_kind}"
        elif new_position != position:
            yield f"parameter {name} moved from position {position} to {new_position}"
        if default is not REQUIRED and new_default != default:
            yield f"parameter {name} had the default {default}, has {new_default or 'none'}"
    for key, (name, kind, default, _) in new.items():
        if key not in old and default is REQUIRED and kind not in VARIADIC:
            yield f"parameter {name} is new and required"


def _as_callers_see(parameters):
    """No call can spell the name of `*args`, `**kwargs` or a positional-only parameter."""
    seen = {}
    for index, (name, kind, default) in enumerate(parameters):
        key = kind if kind in VARIADIC else index if kind == "positional-only" else name
        seen[key] = name, kind, default, index if kind in (*POSITIONAL, VARIADIC[0]) else None
    return seen
