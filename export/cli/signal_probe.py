"""A small process that tells the supervisor whether a signal went to their whole group.

No system call says so. This one starts with the signals blocked, so those that reach it stay
pending. It also passes on the signal that the supervisor cannot: SIGKILL.
"""

import contextlib
import os
import signal
import sys
import time

YES, NO = b"y", b"n"
# A job manager signals a job's processes one by one.
PATIENCE_S = 0.05


def answer_questions(program: int) -> None:
    with contextlib.suppress(BrokenPipeError):
        while question := os.read(0, 1):
            number = question[0]
            if number not in signal.sigpending():
                time.sleep(PATIENCE_S)
            if seen := number in signal.sigpending():
                signal.sigwait([number])
            os.write(1, YES if seen else NO)
    with contextlib.suppress(ProcessLookupError):
        os.kill(program, signal.SIGKILL)


if __name__ == "__main__":
    answer_questions(int(sys.argv[1]))
