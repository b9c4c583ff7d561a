"""Whole programs that take turns on the machine, 20 ms each.

A machine's speed changes within one epoch, so alternating epochs cannot show a difference of 1%.
Here each runner is a process group, and all but one are stopped at any moment. Two runners of one
program differ by a few percent with where their memory lies, so the roles go round.
"""

from __future__ import annotations

import contextlib
import multiprocessing
import os
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from multiprocessing.connection import Connection

TURN_S = 0.02

# Takes a role, prepares on entry, and gives the work that is to be timed. The work must compute
# rather than sleep, as a sleep goes on while its process is stopped.
Program = Callable[[str], AbstractContextManager[Callable[[], object]]]


def _perform(load: Callable[[], Program], connection: Connection) -> None:
    os.setpgid(0, 0)
    program = load()
    connection.send("loaded")
    while role := connection.recv():
        with program(role) as work:
            connection.send("ready")
            connection.recv()
            work()
            connection.send("done")
            connection.recv()


class _Runner:
    def __init__(self, load: Callable[[], Program]) -> None:
        self.connection, theirs = multiprocessing.Pipe()
        self.process = multiprocessing.get_context("fork").Process(
            target=_perform, args=(load, theirs)
        )
        self.process.start()
        theirs.close()
        self.connection.recv()
        self.seconds, self.done = 0.0, True

    def signal(self, number: int) -> None:
        assert self.process.pid is not None
        os.killpg(self.process.pid, number)

    def get_set(self, role: str) -> None:
        self.connection.send(role)
        self.signal(signal.SIGCONT)
        self.connection.recv()
        self.signal(signal.SIGSTOP)
        self.connection.send("go")
        self.seconds, self.done = 0.0, False

    def take_turn(self) -> None:
        start = time.perf_counter()
        self.signal(signal.SIGCONT)
        self.done = self.connection.poll(TURN_S)
        self.signal(signal.SIGSTOP)
        self.seconds += time.perf_counter() - start
        if self.done:
            self.connection.recv()
            self.connection.send("clear up")

    def dismiss(self) -> None:
        with contextlib.suppress(OSError):
            self.connection.send(None)
            self.signal(signal.SIGCONT if self.done else signal.SIGKILL)
        self.process.join()


def in_turns(
    load: Callable[[], Program], roles: Sequence[str], rounds: int
) -> Iterator[dict[str, float]]:
    """For each round, the seconds for which each role had the machine until its work was done.

    In a round, each runner takes each role once.
    """
    with contextlib.ExitStack() as stack:
        runners = []
        for _ in roles:
            runners.append(_Runner(load))
            stack.callback(runners[-1].dismiss)
        for _ in range(rounds):
            seconds = dict.fromkeys(roles, 0.0)
            for shift in range(len(roles)):
                cast = dict(zip([*roles[shift:], *roles[:shift]], runners, strict=True))
                _race(cast)
                for role, runner in cast.items():
                    seconds[role] += runner.seconds
            yield seconds


def _race(cast: dict[str, _Runner]) -> None:
    for role, runner in cast.items():
        runner.get_set(role)
    while running := [runner for runner in cast.values() if not runner.done]:
        for runner in running:
            runner.take_turn()
