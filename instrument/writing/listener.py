"""The one object that the core tells of each span, when observers or costly options want it."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import Any, Protocol

from _native.recording.observation import Observation
from instrument.base import hooks
from instrument.base.urls import without_secrets
from instrument.writing import probes
from instrument.writing.observers import Observer
from instrument.writing.session import Session


class Probe(Protocol):
    def start(self, span: Observation) -> Any: ...
    def end(self, span: Observation, context: Any) -> None: ...


class Listener:
    def __init__(self, observers: Sequence[Observer], probes: Sequence[Probe]) -> None:
        self.observers, self.probes = observers, probes

    @classmethod
    def of(cls, sessions: Sequence[Session], observers: Sequence[Observer]) -> Listener | None:
        wanted: list[Probe | None] = [make(sessions) for make in hooks.probe_makers]
        if any(session.options.record_shapes for session in sessions):
            wanted.append(probes.Shapes())
        if any(session.options.with_stack for session in sessions):
            wanted.append(probes.Stacks())
        wanted += [session.lines for session in sessions]
        if any(session.options.profile_memory for session in sessions):
            wanted.append(probes.Memory())  # last, so that it sees little of the others
        found = [probe for probe in wanted if probe is not None]
        return cls(observers, found) if observers or found else None

    def start(self, span: Observation) -> None:
        span.notes = {}
        watching: list[Any] = []
        probing: list[Any] = []
        span.state = watching, probing
        for observer in self.observers:
            if (started := observer.start(span)) is not None:
                watching.append((observer, started))
        for probe in self.probes:
            probing.append((probe, probe.start(span)))

    def end(self, span: Observation) -> None:
        (watching, probing), span.state = span.state, None
        for probe, context in reversed(probing):
            probe.end(span, context)
        for observer, started in watching:
            observer.end(span, *started)


def encode_notes(notes: dict[str, Any], limit: int) -> bytes:
    """JSON of at most `limit` bytes: the longest value is halved until it fits."""
    while len(text := as_json(notes)) > limit:
        longest = max(notes, key=lambda name: len(as_json(notes[name])))
        notes = {**notes, longest: notes[longest][: len(notes[longest]) // 2]}
    return text


def as_json(value: Any) -> bytes:
    # Two backslashes, so that a lone surrogate is read back as the text of its escape.
    text = json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    if ":/" in text or "pipe:" in text:
        text = json.dumps(_storable(value), ensure_ascii=False, separators=(",", ":"))
    try:
        return text.encode()
    except UnicodeEncodeError:
        return "".join(
            f"\\\\u{ord(char):04x}" if "\ud800" <= char <= "\udfff" else char for char in text
        ).encode()


def _storable(value: Any) -> Any:
    if isinstance(value, dict):
        return {_storable(name): _storable(each) for name, each in value.items()}
    if isinstance(value, list | tuple):
        return list(map(_storable, value))
    return without_secrets(value) if isinstance(value, str) else value
