"""The installed API as plain data. It runs under every release, so it keeps to public names.

Each section is given a release's folder: a stored profile has the same answers on any machine.
"""

import enum
import importlib
import inspect
import json
import re
import tempfile
from collections.abc import Sequence
from concurrent.futures import Executor
from pathlib import Path

import click
import pyarrow.parquet as pq
from click.testing import CliRunner
from released.changes import REQUIRED

import export
import instrument
from datapipes import IterDataPipe, MapDataPipe
from export.cli.main import pipespan

MODULES = (
    *("datapipes", "datapipes.iter", "datapipes.map", "datapipes.readers", "datapipes.storage"),
    *("instrument", "export"),
)
PACKAGES = ("_native", "datapipes", "export", "instrument")
BASES = (
    *(int, list, tuple, Sequence, Executor, IterDataPipe, MapDataPipe),
    *(Exception, ValueError, Warning, RuntimeWarning, UserWarning),
)
PROTOCOLS = ("__call__", "__enter__", "__exit__", "__getitem__", "__iter__", "__len__", "__next__")
# Described once, on the two base classes.
OF_EVERY_PIPE = {
    *("__getitem__", "__iter__", "functions", "named", "register_datapipe_as_function"),
    *("reset", "with_key"),
}
# These have no underscore, but are undocumented and serve only the library itself.
INTERNAL = {
    "Profile": {"capture", "from_capture"},
    "Span": {"resume", "settle", "suspend", "was_blocked"},
    "FileFormatError": {"at"},
    "events": {"by_id", "by_thread", "children_of", "origin_ns"},
    "stage row": {"of"},
    "diagnosis": {
        *("blame", "costs", "culprit", "enough_data", "flow", "root", "short_of_cores"),
        *("slowest_to_start", "step_ns"),
    },
}
INTERNAL["loop"] = INTERNAL["diagnosis"]


def names(folder):
    found = {}
    for path in MODULES:
        module = importlib.import_module(path)
        for name in module.__all__:
            if hasattr(module, name):
                found[f"{path}.{name}"] = _described(getattr(module, name))
    return found


def chained_methods(folder):
    return {
        f"{base.__name__}.{name}": {"makes": made.__name__, **_call_of(made)}
        for base in (IterDataPipe, MapDataPipe)
        for name, made in sorted(base.functions.items())
        if callable(getattr(base, name, None))
    }


def returned_objects(folder):
    prof, diagnosis = instrument.load(folder / "run"), _planted(folder)
    examples = {
        "Profile": [prof],
        "stage row": prof.stages(),
        "averages": [prof.key_averages()],
        "average": prof.key_averages(),
        "events": [prof.events()],
        "event": prof.events(),
        "time range": [prof.events()[0].time_range],
        "diagnosis": [diagnosis],
        "loop": diagnosis.loops,
        "bottleneck": [diagnosis.bottleneck],
        "remedy": [diagnosis.remedy],
        "straggler": diagnosis.stragglers,
        "slow worker": diagnosis.slow_workers,
        "slow rank": diagnosis.slow_ranks,
    }
    return {
        label: {
            "is": _bases(type(found[0])),
            "members": _members(found[0], INTERNAL.get(label, ())),
        }
        for label, found in examples.items()
        if len(found) and found[0] is not None
    }


def profile_options(folder):
    """They hide behind `**options` in the signature."""
    defaults = instrument.profile().options._asdict()
    instrument.profile(**defaults)
    return defaults


def command(folder):
    top = click.Context(pipespan, **pipespan.context_settings)
    found = {"pipespan": _usage(top)}
    for name in pipespan.list_commands(top):
        if not (each := pipespan.get_command(top, name)).hidden:
            found[f"pipespan {name}"] = _usage(click.Context(each, top, **each.context_settings))
    return found


def environment_variables(folder):
    """Those that the checkout documents. test_released_programs.py tries them."""
    pages = (Path(instrument.__file__).parent.parent / "docs").glob("*.md")
    text = " ".join(page.read_text(encoding="utf-8") for page in pages)
    return dict.fromkeys(sorted(re.findall(r"\bPIPESPAN_\w+", text)), "documented")


def json_keys(folder):
    arguments = ["report", "--json", str(folder / "summary.parquet")]
    printed = CliRunner().invoke(pipespan, arguments, catch_exceptions=False).stdout
    return {
        **dict.fromkeys(_key_paths(_planted(folder).to_dict(), "to_dict()"), "key"),
        **dict.fromkeys(_key_paths(json.loads(printed), "report --json"), "key"),
    }


def columns(folder):
    prof = instrument.load(folder / "run")
    with tempfile.TemporaryDirectory() as scratch:
        path = export.to_parquet(prof, Path(scratch, "new.parquet"))
        written, metadata = pq.read_schema(path), pq.read_metadata(path).metadata
    return {
        "Parquet": {field.name: _type(field) for field in written},
        "to_arrow": {field.name: _type(field) for field in export.to_arrow(prof).schema},
        "Parquet metadata": {key.decode(): "key" for key in sorted(metadata)},
    }


SECTIONS = {
    section.__name__: section
    for section in (
        *(names, chained_methods, returned_objects, profile_options),
        *(command, environment_variables, json_keys, columns),
    )
}


def documented(folder, checkout):
    """Only the names and members that the user docs show: all else may change freely."""
    pages = [checkout / "README.md", *(checkout / "docs").glob("*.md")]
    text = " ".join(page.read_text("utf-8") for page in pages if page.name != "architecture.md")
    code = " ".join(re.findall(r"```.*?```|`[^`\n]+`", text, re.S))
    shown = {*re.findall(r"\w+", code), *PROTOCOLS}

    def only_shown(found):
        return {name: each for name, each in found.items() if name.rpartition(".")[2] in shown}

    found = {name: section(folder) for name, section in SECTIONS.items()}
    found["names"] = only_shown(found["names"])
    for each in (*found["names"].values(), *found["returned_objects"].values()):
        if "members" in each:
            each["members"] = only_shown(each["members"])
    return found


def parameters(function, skip=0):
    """Empty where Python cannot tell, as for compiled functions."""
    try:
        found = list(inspect.signature(function).parameters.values())[skip:]
    except ValueError:
        return {}
    return {"parameters": [[p.name, p.kind.description, _default(p.default)] for p in found]}


def _planted(folder):
    """Its causes are so plain that any sound diagnosis has a remedy and each kind of outlier."""
    return export.read_parquet(folder / "summary.parquet").diagnose()


def _described(value):
    if not isinstance(value, type):
        return {"callable": callable(value), **parameters(value)}
    if issubclass(value, enum.Enum):
        return {"is": _bases(value), "members": {each.name: each.value for each in value}}
    hidden = set(INTERNAL.get(value.__name__, ()))
    for base in (IterDataPipe, MapDataPipe):
        if issubclass(value, base):
            hidden |= {*base.functions, *(() if value is base else OF_EVERY_PIPE)}
    return {"is": _bases(value), **_call_of(value), "members": _members(value, hidden)}


def _bases(cls):
    return {base.__name__: True for base in BASES if issubclass(cls, base)}


def _own_classes(cls):
    """What the standard library's classes give depends on the version of Python."""
    return [base for base in cls.__mro__ if base.__module__.partition(".")[0] in PACKAGES]


def _call_of(cls):
    """Not `inspect.signature(cls)`, which in some Pythons prefers an inherited `__new__`."""
    for base in _own_classes(cls):
        for name in ("__init__", "__new__"):
            if name in vars(base) and inspect.isfunction(function := getattr(base, name)):
                return parameters(function, skip=1)
    return {}


def _members(value, hidden):
    cls = value if isinstance(value, type) else type(value)
    found = {name for base in _own_classes(cls) for name in vars(base)}
    if value is not cls:
        found |= set(getattr(value, "__dict__", ()))
    return {
        name: _member(value, name)
        for name in sorted(found - set(hidden))
        if name in PROTOCOLS or not name.startswith("_")
    }


def _member(owner, name):
    """A field may become a property, so the two are described alike."""
    member = inspect.getattr_static(owner, name)
    if isinstance(member, classmethod | staticmethod):
        return {"callable": True, **parameters(getattr(owner, name))}
    if inspect.isfunction(member) and name not in PROTOCOLS:
        return {"callable": True, **parameters(member, skip=1)}
    return {"callable": name in PROTOCOLS or callable(member)}


def _default(value):
    if value is inspect.Parameter.empty:
        return REQUIRED
    if isinstance(value, enum.Enum):
        return value.name
    if value is None or isinstance(value, int | float | str | bytes | tuple):
        return repr(value)
    name = getattr(value, "__name__", "_")
    return "<private>" if name.startswith(("_", "<")) else name


def _usage(context):
    """As a signature, so that a new flag or argument passes only if it is optional."""
    arguments, options, flags = [], [], {}
    for each in context.command.get_params(context):
        info = each.to_info_dict()
        default = REQUIRED if each.required else repr(info["default"] or None)
        if isinstance(each, click.Argument):
            arguments.append([each.name, "positional-only", default])
            flags[f"argument {len(arguments)}"] = {"values": each.nargs}
            continue
        for flag in sorted(each.opts + each.secondary_opts):
            options.append([flag, "keyword-only", default])
            flags[flag] = {
                "values": 0 if each.is_flag else each.nargs,
                "choices": dict.fromkeys(info["type"].get("choices", ()), True),
            }
    return {"parameters": arguments + options, "takes": flags}


def _key_paths(value, path):
    if isinstance(value, dict):
        for key, inner in value.items():
            yield f"{path}.{key}"
            yield from _key_paths(inner, f"{path}.{key}")
    elif isinstance(value, list):
        for inner in value:
            yield from _key_paths(inner, f"{path}[]")


def _type(field):
    """pyarrow's versions differ in what they call a list's element."""
    return re.sub(r"\b(item|element): ", "", str(field.type))
