"""Makes spans and tags do nothing in the code that `torch.compile` traces, recording or not."""

from __future__ import annotations

import contextlib
import sys
from types import ModuleType
from typing import Any

from _native.recording.span import Span
from instrument.base import compiling


def _no_span(name: str, args: Any = None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def introduce(dynamo: ModuleType) -> None:
    compiling.is_tracing = sys.modules["torch"].compiler.is_dynamo_compiling
    for package in (
        "instrument.writing",
        "instrument.adapters.dataloader",
        "instrument.adapters.loop",
    ):
        dynamo.trace_rules.add(package)  # never compiled, even if called from compiled code
    if hasattr(dynamo, "substitute_in_graph"):  # from torch 2.5
        dynamo.substitute_in_graph(Span, is_embedded_type=True, skip_signature_check=True)(_no_span)
