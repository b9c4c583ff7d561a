"""Keeps an iterator that outlives the program from ending it with tracebacks.

Python empties the modules before it drops the last objects, so a `finally` may find that the names
it needs are gone. It has nothing to do that the end of the process does not do. Closing iterators
earlier is not safe: a daemon thread may be in the middle of one of their files.
"""

import os
import sys
from typing import Any

from instrument.base.locations import ROOT


def ignore_emptied_modules() -> None:
    """At exit. Errors of the program's own finalizers are still shown, as are real ones of ours."""
    ours = tuple(os.path.join(ROOT, name, "") for name in ("datapipes", "instrument"))
    symptoms = (AttributeError, ImportError, NameError, TypeError)
    earlier, is_finalizing = sys.unraisablehook, sys.is_finalizing

    def hook(unraisable: Any) -> None:  # it uses no global name
        traceback = unraisable.exc_traceback
        is_ours = traceback and traceback.tb_frame.f_code.co_filename.startswith(ours)
        if not (is_ours and is_finalizing() and unraisable.exc_type in symptoms):
            earlier(unraisable)

    sys.unraisablehook = hook
