"""Whole programs that take turns on the machine, a few milliseconds each.

A machine's speed changes within one epoch, so alternating epochs cannot show a difference of 1%.
Here each contender is a process group, and all but one are stopped at any moment.
"""

from __future__ import annotations

import itertools
import multiprocessing
import os
import random
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

TURN_S = 0.02

# Prepares on entry, and gives the work that is to be timed. It must compute rather than sleep,
# as a sleep goes on while its process is stopped.
Program = Callable[[], AbstractContextManager[Callable[[], object]]]


def _perform(program: Program, connection: Connection) -> None:
    os.setpgid(0, 0)
    with program() as work:
        connection.send(None)
        connection.recv()
        work()
        connection.send(None)
        connection.recv()  # its clearing up must not run beside the others' work


class _Contender:
    def __init__(self, program: Program) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_perform, args=(program, theirs)
        )
        self.process.start()
        theirs.close()
        self.seconds, self.done = 0.0, False

    def signal(self, number: int) -> None:
        assert self.process.pid is not None
        os.killpg(self.process.pid, number)

    def get_set(self) -> None:
        self.connection.recv()
        self.signal(signal.SIGSTOP)
        self.connection.send(None)

    def take_turn(self, seconds: float) -> None:
        start = time.perf_counter()
        self.signal(signal.SIGCONT)
        self.done = self.connection.poll(seconds)
        self.seconds += time.perf_counter() - start
        if self.done:
            self.connection.recv()
        else:
            self.signal(signal.SIGSTOP)


def in_turns(programs: Mapping[str, Program]) -> dict[str, float]:
    """The seconds for which each program had the machine before its work was done."""
    names = random.sample(list(programs), len(programs))
    contenders = {name: _Contender(programs[name]) for name in names}
    try:
        for each in contenders.values():
            each.get_set()
        for each in itertools.cycle(contenders.values()):
            if all(other.done for other in contenders.values()):
                break
            if not each.done:
                each.take_turn(TURN_S)
    except BaseException:
        for each in contenders.values():
            each.signal(signal.SIGKILL)
        raise
    for each in contenders.values():
        each.connection.send(None)
        each.process.join()
    return {name: contenders[name].seconds for name in programs}
