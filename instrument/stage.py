"""A stage's identity, which must agree between a process and its workers."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from _native.journal.writer import Site
from _native.stages import stage as native
from _native.stages.leases import Lease
from instrument.base import locations
from instrument.base.portable import portable
from instrument.base.urls import without_secrets

if TYPE_CHECKING:
    from typing_extensions import Self

try:
    from _blake2 import blake2b  # hashlib would load OpenSSL
except ImportError:
    from hashlib import blake2b

_births = itertools.count()
_settings: dict[str, dict[tuple[Any, ...], int]] = {}
_TOKEN = os.urandom(8)
_NATIVE_STATE = (
    *("name", "scope", "inputs", "keeps_keys", "quiet", "aside", "marks_passes", "code_file"),
)


def digest(*words: object, size: int = 10) -> str:
    text = "\0".join(map(str, words)).encode("utf-8", "backslashreplace")
    return blake2b(text, digest_size=size).hexdigest()


class Stage(native.Stage):
    """A pipe, loader or function as a profile sees it. Call `register` before its first span.

    Pickled to another process it is the same stage. A copy in this process is a new one.
    """

    key: str | None = None
    shape = ""  # the stage and all before it, whichever lines of code made them
    given_name: str | None = None
    work: Stage | None = None
    functions: tuple[Callable[..., Any], ...] = ()  # for `with_lines`

    def __init__(self, origin: str | None = None) -> None:
        self.origin = locations.caller() if origin is None else origin
        self.born = next(_births)

    def register(
        self,
        label: str,
        inputs: Iterable[Stage] = (),
        *,
        source: str | None = None,
        scope: str = "datapipe",
        variant: object = "",
        **traits: Any,
    ) -> Stage:
        """Fix the stage's place: after `inputs`, which are registered already.

        `variant` tells apart siblings with one label. docs/architecture.md lists the `traits`.
        """
        self.name = self.label = without_secrets(self.given_name or label)
        self.inputs, self.scope = tuple(inputs), scope
        input_keys = [stage.key for stage in self.inputs]
        likeness = digest(self.label, variant, os.path.basename(self.origin), *input_keys)
        if traits.get("queue"):  # built again with other workers, it must not add to the old totals
            tried = _settings.setdefault(likeness, {})
            setting = tuple(map(traits.get, ("workers", "buffer", "processes", "persistent")))
            if number := tried.setdefault(setting, len(tried)):
                likeness = digest(likeness, number)
        self._lease = Lease(likeness)
        self.shape = digest(self.label, variant, *(stage.shape for stage in self.inputs))
        self.definition = {
            "shape": self.shape,
            "label": self.label,
            "scope": scope,
            "inputs": input_keys,
            "source": source or self.origin or None,
            "born": self.born,
            **traits,
        }
        self.code_file = None if traits.get("queue") else _file_of(source)
        self.key = f"stage:{digest(likeness, self._lease.number)}"
        self.reset_site()
        return self

    def register_work(self, label: str) -> Stage:
        """What this stage's workers record their calls under, so that its items count once."""
        if self.work is None:
            work = Stage(self.key).register(
                label, scope="function", variant=self.shape, work_of=self.key
            )
            work.quiet, work.key_fn = True, self.key_fn
            if self.definition.get("queue") == "pool":
                work.code_file = _file_of(self.definition["source"])
            work.functions, self.work = self.functions, work
        return self.work

    def register_part(self, kind: str, label: str, source: str | None = None) -> Stage:
        """Something that is done for this stage, and is no stage itself.

        `kind` is "start", "stop", "sampler", "send", "receive", "thread", "wrapper", "preparing",
        "ranks", or for a device's checks "opening" or "around".
        """
        parts: dict[tuple[str, str, str | None], Stage] = vars(self).setdefault("parts", {})
        if (kind, label, source) not in parts:
            variant = self.shape, kind, os.path.basename(source or "")
            part = Stage(self.key).register(
                label, scope="function", variant=variant, work_of=self.key, part=kind
            )
            part.definition["source"] = source
            if kind == "ranks":
                part.definition["collective"] = True
            part.quiet, part.aside = True, kind in ("start", "stop")
            part.marks_passes = kind == "start"
            part.code_file = _file_of(source) if kind == "sampler" else None
            parts[kind, label, source] = part
        return parts[kind, label, source]

    def part(self, kind: str) -> Stage:
        """The part of that kind which has been registered."""
        parts: dict[tuple[str, str, str | None], Stage] = vars(self)["parts"]
        return next(part for key, part in parts.items() if key[0] == kind)

    def describe(self) -> Site:
        if self.key is None:
            raise ValueError("a stage was used before it was registered")
        locations.foreign_beginnings()  # before the stage's lines are traced
        return Site(self.key, json.dumps(self.definition).encode(), True)

    def unregistered(self) -> Self:
        """A new stage with the settings that the user gave this one."""
        stage = type(self)(self.origin)
        stage.given_name, stage.key_fn = self.given_name, self.key_fn
        return stage

    def __deepcopy__(self, memo: dict[int, Any]) -> Stage:
        return self.unregistered()

    def __reduce__(self) -> tuple[Any, ...]:
        state = {name: value for name, value in vars(self).items() if name != "_lease"}
        state.update(
            {name: getattr(self, name) for name in _NATIVE_STATE},
            key_fn=portable(self.key_fn),
            functions=(),
        )
        return _restore, ((_TOKEN, os.getpid()), state, type(self))


def _file_of(source: str | None) -> str | None:
    return source.rpartition(":")[0] if source else None


def _restore(process: tuple[bytes, int], state: dict[str, Any], kind: type[Stage]) -> Stage:
    stage = kind("")
    for name, value in state.items():
        setattr(stage, name, value)
    return stage.unregistered() if process == (_TOKEN, os.getpid()) else stage
