"""Python imports this before the program, once `pipespan run` or pipespan.pth has put it in reach.

Any Python 3 that the program starts may get here, so the syntax is old and the imports are few.
It never imports `export`, which may be a module of the program's.
"""

import os
import sys
from importlib import import_module
from importlib.machinery import PathFinder

HERE = os.path.dirname(os.path.realpath(__file__))
ROOT = os.path.dirname(os.path.dirname(os.path.dirname(HERE)))


def hand_over() -> None:
    """Leave the path, and import the `sitecustomize` that this one hides."""
    sys.path[:] = [entry for entry in sys.path if os.path.realpath(entry) != HERE]
    this = sys.modules.pop(__name__)
    try:
        import_module(__name__)
    except ImportError as error:
        if error.name != __name__:
            raise
    finally:
        sys.modules.setdefault(__name__, this)


def find_root() -> str:
    """The folder of the pipespan that the program would import, or else of this one."""
    script = sys.argv[0]
    first = "." if script in ("", "-", "-c", "-m") else os.path.realpath(script)
    first = os.path.abspath(os.path.dirname(first) if os.path.isfile(first) else first)
    spec = PathFinder.find_spec("instrument", [first, *sys.path])
    if spec is None or not spec.has_location:
        return ROOT
    package = os.path.dirname(str(spec.origin))
    if not os.path.exists(os.path.join(package, "autostart.py")):
        raise ImportError(f"its own {spec.origin} has the name of pipespan's `instrument`")
    return os.path.dirname(package)


def record() -> None:
    path = list(sys.path)
    try:
        root = find_root()
        # The core may be built for another Python: this is then some tool that the program calls.
        if PathFinder.find_spec("bell", [os.path.join(root, "_native")]) is not None:
            sys.path[:0] = [os.path.dirname(os.__file__), root]
            import_module("instrument.autostart").start()
    except Exception as error:
        del os.environ["PIPESPAN_DIR"]  # or each of its workers would fail in turn
        print(f"pipespan: this program is not recorded: {str(error)!a}", file=sys.stderr)
    finally:
        sys.path[:] = path


if __name__ == "sitecustomize":
    try:
        hand_over()
    finally:
        if os.environ.get("PIPESPAN_DIR") and hasattr(sys, "orig_argv"):  # 3.10 or newer
            record()
