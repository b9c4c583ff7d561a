"""Starts the `pipespan` command, also as `python pipespan_command.py` in a checkout.

The command lives in `export`, but cannot be entered by that name: it may be the user's `export.py`.
"""

import os
import sys


def main() -> None:
    # The standard library stays first, as site-packages may hold old backports of it.
    sys.path[:0] = [os.path.dirname(os.__file__), os.path.dirname(os.path.abspath(__file__))]
    from export.cli import main as command

    command.main()


if __name__ == "__main__":
    main()
