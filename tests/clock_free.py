"""Which tests `make test-quick` runs: those that wait for nothing and start no other program."""

import types
from pathlib import Path

TESTS = str(Path(__file__).parent)
WAITS_OR_STARTS = {
    *("sleep", "thread_time", "monotonic", "perf_counter", "setitimer", "alarm"),
    *("subprocess", "multiprocessing", "sync_playwright", "ThreadingHTTPServer"),
}


def is_clock_free(item):
    """Going by the names that the test, its fixtures and the tests' shared functions use."""
    if not hasattr(item, "function"):  # a docstring's example
        return True
    fixtures = item._fixtureinfo.name2fixturedefs.values()
    pending = [item.function, *(each.func for overloads in fixtures for each in overloads)]
    seen = set()
    while pending:
        function = pending.pop()
        if function in seen or not function.__code__.co_filename.startswith(TESTS):
            continue
        seen.add(function)
        names = set(names_in(function.__code__))
        if names & WAITS_OR_STARTS:
            return False
        used = map(function.__globals__.get, names)
        pending += [each for each in used if isinstance(each, types.FunctionType)]
    return True


def names_in(code):
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from names_in(constant)
