"""Runs a program as a child that gets this process's streams and signals, and gives its status.

The child stays in the process group, so the terminal and job control treat it as ever. A signal to
the group, as Ctrl-C is, reaches it without help, and only one to this process alone is passed on.
"""

from __future__ import annotations

import contextlib
import os
import resource
import signal
import subprocess
import sys
from typing import NoReturn

from export.cli import signal_probe

PASSED_ON = {
    *(signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT, signal.SIGABRT),
    *(signal.SIGUSR1, signal.SIGUSR2, signal.SIGALRM, signal.SIGXCPU, signal.SIGWINCH),
}


def supervise(argv: list[str]) -> int:
    """The exit status, or minus the signal. From then on, only SIGINT of those above acts."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, PASSED_ON)
    try:
        # First, while the signals that were ignored, as under nohup, still are. Python itself
        # ignores the two that are reset.
        pid = os.posix_spawn(
            argv[0], argv, os.environ, setsigmask=mask, setsigdef=(signal.SIGPIPE, signal.SIGXFSZ)
        )
        probe = subprocess.Popen(
            [sys.executable, "-I", "-S", signal_probe.__file__, str(pid)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
        )
        arrivals = _listen()
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    _leave_streams()

    while not (ended := os.waitpid(pid, os.WNOHANG))[0]:
        for number in dict.fromkeys(os.read(arrivals, 256)):
            with contextlib.suppress(ProcessLookupError):
                if number in PASSED_ON and not (
                    _saw(probe, number) and os.getpgid(pid) == os.getpgrp()
                ):
                    os.kill(pid, number)
    with probe:
        probe.kill()
    signal.signal(signal.SIGINT, signal.default_int_handler)
    return os.waitstatus_to_exitcode(ended[1])


def exit_as(status: int) -> NoReturn:
    """End as the program did: a shell stops its script only if its child died of Ctrl-C."""
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # or this core could replace the program's
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    # A container's first process survives its own signal. Python's exit would make it 120 if stderr
    # is a closed pipe.
    os._exit(status if status >= 0 else 128 - status)


def _listen() -> int:
    """A pipe that gives each signal's number."""
    arrivals, wakeup = os.pipe()
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    for number in (*PASSED_ON, signal.SIGCHLD):
        signal.signal(number, lambda *_: None)
    return arrivals


def _leave_streams() -> None:
    """So that when the program closes stdin or stdout, the other end notices."""
    with open(os.devnull, "r+b") as nothing:
        for stream in filter(None, (sys.stdin, sys.stdout)):
            os.dup2(nothing.fileno(), stream.fileno())


def _saw(probe: subprocess.Popen[bytes], number: int) -> bool:
    assert probe.stdin is not None and probe.stdout is not None
    try:
        probe.stdin.write(bytes([number]))
        return probe.stdout.read(1) == signal_probe.YES
    except OSError:
        return False
