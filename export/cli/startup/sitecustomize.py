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
COMMAND = "pipespan_command.py"
# A process that imports none of these has nothing to record.
LIBRARIES = ("instrument", "torch", "datasets", "webdataset", "ray")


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
    root = ROOT
    for name, sign in (("_native", "system/changes.pyi"), ("instrument", "autostart.py")):
        spec = PathFinder.find_spec(name, [first, *sys.path])
        if spec is not None and spec.has_location:
            package = os.path.dirname(str(spec.origin))
            if not os.path.exists(os.path.join(package, sign)):
                raise ImportError(f"its own {spec.origin} has the name of pipespan's `{name}`")
            root = os.path.dirname(package)
    for name in ("_native", "instrument", "datapipes", "export"):
        own = PathFinder.find_spec(name, [first])
        if own is not None and not own.has_location and has_modules(os.path.join(first, name)):
            say(f"the folder {name} has no __init__.py, so pipespan's `{name}` may hide it")
    return root


def has_modules(folder: str) -> bool:
    return any(name.endswith(".py") for name in os.listdir(folder))


def say(message: str) -> None:
    print(f"pipespan: {ascii(message)[1:-1]}", file=sys.stderr)


class OnFirstUse:
    """A finder that starts recording when one of the LIBRARIES is first imported."""

    waits = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> object:
        if not self.waits or name not in LIBRARIES:
            return None
        from importlib.util import find_spec

        self.waits = False
        if name != "instrument":
            record(True)
            return find_spec(name)  # again, as recording has added a finder
        spec = find_spec(name)
        if spec is not None and spec.loader is not None and spec.has_location:
            run = spec.loader.exec_module

            def run_then_record(module):  # type: ignore[no-untyped-def]
                run(module)
                record(True)

            spec.loader.exec_module = run_then_record  # type: ignore[method-assign]
        return spec


def was_started_by_the_program() -> bool:
    reporter = os.environ.get("_PIPESPAN_RUN", "").partition(":")[0]
    by_the_command = os.environ.pop("_PIPESPAN_FIRST", None)
    return reporter not in ("", str(os.getpid())) and not by_the_command


def record(is_a_child: bool = False) -> None:
    if os.path.basename(sys.argv[0]) in ("pipespan", COMMAND) or not os.environ.get("PIPESPAN_DIR"):
        return
    path = list(sys.path)
    try:
        root = find_root()
        # The core may be built for another Python: this is then some tool that the program calls.
        if PathFinder.find_spec("changes", [os.path.join(root, "_native/system")]) is not None:
            sys.path[:0] = [os.path.dirname(os.__file__), root]
            report = [sys.executable, os.path.join(root, COMMAND), "finish"]
            import_module("instrument.autostart").start(report, is_a_child)
    except Exception as error:
        os.environ.pop("PIPESPAN_DIR", None)  # or each of its workers would fail in turn
        say(f"this program is not recorded: {error}")
    finally:
        sys.path[:] = path


def tune() -> None:
    path = list(sys.path)
    try:
        root = find_root()
        if PathFinder.find_spec("changes", [os.path.join(root, "_native/system")]) is not None:
            sys.path[:0] = [os.path.dirname(os.__file__), root]
            import_module("instrument.tuning.program").start()
    except Exception as error:
        say(f"this program cannot be tuned: {error}")
        os._exit(2)  # or it would train to its end
    finally:
        sys.path[:] = path


if __name__ == "sitecustomize":
    try:
        hand_over()
    finally:
        if os.environ.get("_PIPESPAN_TUNE"):
            tune()
        elif os.environ.get("PIPESPAN_DIR") and hasattr(sys, "orig_argv"):  # 3.10 or newer
            if was_started_by_the_program():
                sys.meta_path.insert(0, OnFirstUse())  # type: ignore[arg-type]
            else:
                record()
