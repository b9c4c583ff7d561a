"""Tells a DataLoader's running workers what their parent records, and under which tags."""

from __future__ import annotations

import functools
from typing import Any

from instrument.api import context
from instrument.api.context import Setting
from instrument.base.warning import describe, warn_once
from instrument.base.worker_messages import send
from instrument.writing import registry


def follow(setting: Setting) -> None:
    """In a worker: take on the parent's profiles, recording switch and tags."""
    try:
        registry.catch_up()
        context.inherit(setting)
    except Exception as error:
        warn_once(
            "worker update", f"a DataLoader worker does not follow its parent: {describe(error)}"
        )


def send_setting(iterator: Any, setting: Setting) -> None:
    send(iterator, functools.partial(follow, setting))
