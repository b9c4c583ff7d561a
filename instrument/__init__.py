"""Start and stop recording, mark spans of your own, and read the profile.

>>> import instrument
>>> prof = instrument.enable()
>>> with instrument.record_function("step"):
...     pass
>>> instrument.disable() is prof
True
>>> prof.key_averages()[0].count
1
"""

from typing import TYPE_CHECKING

from _native.running import set_key
from _native.span import Span, begin
from instrument import loaders as _loaders  # noqa: F401 (it hooks itself in)
from instrument.ambient import current_tags, is_enabled, propagate, recording, tags
from instrument.iterating import iterate
from instrument.notices import ProfilingWarning
from instrument.profiles import Profile, disable, enable, load
from instrument.scheduling import schedule
from instrument.spans import end, end_on
from instrument.writing.observers import (
    ObservedSpan,
    add_observer,
    clear_observers,
    remove_observer,
)

if TYPE_CHECKING:
    from instrument.adapters.ray_executor import RayExecutor
else:

    def __getattr__(name):
        if name != "RayExecutor":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from instrument.adapters.ray_executor import RayExecutor  # concurrent.futures is slow

        return RayExecutor


profile = Profile
record_function = Span

__all__ = [
    "ObservedSpan",
    "Profile",
    "ProfilingWarning",
    "RayExecutor",
    "Span",
    "add_observer",
    "begin",
    "clear_observers",
    "current_tags",
    "disable",
    "enable",
    "end",
    "end_on",
    "is_enabled",
    "iterate",
    "load",
    "profile",
    "propagate",
    "record_function",
    "recording",
    "remove_observer",
    "schedule",
    "set_key",
    "tags",
]
