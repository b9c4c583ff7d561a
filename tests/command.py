"""The `pipespan` command of this checkout, as a process."""

import contextlib
import os
import signal
import subprocess
import sys

import pipespan_command

PIPESPAN = (sys.executable, pipespan_command.__file__)


def pipespan(*args, env=None, **options):
    return subprocess.run(
        [*PIPESPAN, *map(str, args)],
        env={**os.environ, **(env or {})},
        timeout=150,
        **{"capture_output": True, "text": True, **options},
    )


@contextlib.contextmanager
def started(*argv, **options):
    """A process in a group of its own, none of which outlives the block."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen(
        list(map(str, argv)), text=True, start_new_session=True, **{**pipes, **options}
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)


def refused(result, *words):
    """One line that has these words, and the status of trouble."""
    assert (result.returncode, result.stdout) == (2, ""), result.stderr
    (line,) = result.stderr.splitlines()
    assert line.startswith("pipespan: ") and all(word in line for word in words), line


def items(prof):
    return {stage.name: stage.items for stage in prof.stages()}
