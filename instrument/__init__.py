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

from importlib import import_module
from typing import TYPE_CHECKING

from _native.recording.span import Span, begin
from _native.stages.running import set_key
from instrument import wiring
from instrument.api.context import current_tags, is_enabled, propagate, recording, tags
from instrument.api.iterating import iterate
from instrument.api.scheduling import schedule
from instrument.api.spans import end, end_on
from instrument.base.warning import ProfilingWarning
from instrument.profiles import Profile, disable, enable, load
from instrument.writing.observers import (
    ObservedSpan,
    add_observer,
    clear_observers,
    remove_observer,
)

# Imported on first use, as they load a framework or are slow to load.
_ELSEWHERE = {
    "LightningCallback": "integrations.lightning",
    "PrometheusCollector": "integrations.prometheus",
    "RayExecutor": "adapters.ray.executor",
    "TrainerCallback": "integrations.transformers",
    "serve_metrics": "integrations.prometheus",
    "tune": "tuning.tuner",
}

if TYPE_CHECKING:
    from instrument.adapters.ray.executor import RayExecutor
    from instrument.integrations.lightning import LightningCallback as LightningCallback
    from instrument.integrations.prometheus import PrometheusCollector as PrometheusCollector
    from instrument.integrations.prometheus import serve_metrics as serve_metrics
    from instrument.integrations.transformers import TrainerCallback as TrainerCallback
    from instrument.tuning.tuner import tune
else:

    def __getattr__(name):
        if name not in _ELSEWHERE:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_ELSEWHERE[name]}"), name)


wiring.connect()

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
    "tune",
]
