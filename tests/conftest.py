import gc
import os
import re
import signal
import subprocess
import sys
import sysconfig
import textwrap
from multiprocessing import active_children

import pytest
from clock_free import is_clock_free
from hypothesis import HealthCheck, settings

import instrument
from instrument.writing import registry

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


# A shell ignores SIGINT in its background jobs, and the tests' children would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Otherwise a free-threaded Python says on stderr that it has turned the GIL on for us.
if sysconfig.get_config_var("Py_GIL_DISABLED"):
    os.environ["PYTHON_GIL"] = "1"

os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
os.environ["ENABLE_PYGRAIN_PROMETHEUS_TELEMETRY"] = "false"

PEERS = re.compile(
    r"^(import|from) "
    r"(torch|duckdb|moto|oracle|loopback_ray|webdataset|datasets|prometheus|grain|jax|pandas)",
    re.M,
)


def pytest_addoption(parser):
    parser.addoption(
        "--without-peers",
        action="store_true",
        help="leave out the test files that import torch, or another peer",
    )
    parser.addoption(
        "--clock-free", action="store_true", help="leave out the tests that wait or start programs"
    )


def pytest_collection_modifyitems(config, items):
    if config.getoption("--clock-free"):
        items[:] = filter(is_clock_free, items)


def pytest_collection_finish():
    """With every peer imported, a full collection would stall some timed test by 0.3 s."""
    gc.collect()
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    if collection_path.suffix != ".py":
        return None
    if not collection_path.match("test_*.py"):  # shared code, which must be imported only once
        return True
    without_peers = config.getoption("--without-peers")
    return True if without_peers and PEERS.search(collection_path.read_text()) else None


@pytest.fixture(autouse=True)
def nothing_left_recording():
    yield
    instrument.clear_observers()
    if registry.active():
        gc.collect()  # a dropped progress bar closes its own profile
    left = registry.active()
    for session in left:
        registry.stop(session)
    assert not left, "the test left a profile open"


@pytest.fixture(autouse=True, scope="module")
def no_workers_for_later_files():
    """A loader that is left to the collector stalls a later test by five seconds a worker."""
    yield
    for child in active_children():
        child.terminate()
        child.join(5)


@pytest.fixture
def no_profiling_warning(recwarn):
    """An "error" filter would not do: under one, our warnings are printed and never raised."""
    yield
    assert not [str(w.message) for w in recwarn if w.category is instrument.ProfilingWarning]


@pytest.fixture
def python(tmp_path):
    """Runs source text as a script in `tmp_path`, and returns the finished process."""

    def run(source, *args, check=True, env=None, timeout=150, launcher=(sys.executable,)):
        script = tmp_path / "script.py"
        script.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [*launcher, script, *map(str, args)],
            cwd=tmp_path,
            env={**os.environ, **(env or {})},
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or result.returncode == 0, result.stdout + result.stderr
        return result

    return run
