"""What a recorded stage costs, over its cost at an earlier commit, which is built beside this one.

Both run in processes of their own, in turn. Two processes of one program differ by a few percent
for life, so there are several pairs.
"""

from __future__ import annotations

import argparse
import functools
import os
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

from harness import Results, heading, mean, show, table, target

ROOT = Path(__file__).resolve().parent.parent
# The mode, and how many items pass first. A profile samples more while it is young.
CASES = {
    "trace": "trace 1500000",
    "summary": "summary 1500000",
    "off": "off 0",
    "trace, from the start": "trace 0",
    "summary, from the start": "summary 0",
}
PROGRAM = """
import collections, contextlib, itertools, sys, time
import instrument
from datapipes import IterableWrapper

def identity(item):
    return item

profile, case = contextlib.ExitStack(), None
for line in sys.stdin:
    mode, first = line.split()
    if line != case or first == "0":
        profile.close()
        case, pipe = line, IterableWrapper(range(10**9))
        for _ in range(5):
            pipe = pipe.map(identity)
        if mode != "off":
            profile.enter_context(instrument.profile(mode=mode))
        items = iter(pipe)
        collections.deque(itertools.islice(items, int(first)), maxlen=0)
    start = time.thread_time_ns()
    collections.deque(itertools.islice(items, 200_000), maxlen=0)
    print((time.thread_time_ns() - start) / 1e6, flush=True)
profile.close()
"""


def built(commit: str) -> Path:
    folder = ROOT / "build" / f"at-{commit}"
    if not (done := folder / "built").exists():
        folder.mkdir(parents=True, exist_ok=True)
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
        command = [sys.executable, "setup.py", "--quiet", "build_ext", "--inplace"]
        subprocess.run(command, cwd=folder, check=True, stdout=subprocess.DEVNULL)
        done.touch()
    return folder


def start(folder: Path) -> subprocess.Popen[str]:
    """Without `site`, so that the installed pipespan is out of sight."""
    paths = [str(folder), *(each for each in sys.path if each.endswith("site-packages"))]
    env, pipe = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}, subprocess.PIPE
    command = [sys.executable, "-S", "-c", PROGRAM]
    return subprocess.Popen(command, cwd=folder, env=env, stdin=pipe, stdout=pipe, text=True)


def cost(process: subprocess.Popen[str], case: str) -> float:
    print(CASES[case], file=process.stdin, flush=True)
    return float(process.stdout.readline())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("commit", nargs="?", default="198bd9a", help="by default the first release")
    parser.add_argument("--pairs", type=int, default=8)
    options = parser.parse_args()
    folder, found = built(options.commit), defaultdict(list)
    for _ in range(options.pairs):
        with start(ROOT) as now, start(folder) as then:
            for case in CASES:
                sides = {"now": now, "then": then}
                results = Results(
                    {k: functools.partial(cost, v, case) for k, v in sides.items()}, 7
                )
                found[case].append((*map(results.median, sides), results.ratio("now", "then")))
    rows, ratios = [], {}
    for case, pairs in found.items():
        now_ns, then_ns, ratios[case] = map(mean, zip(*pairs, strict=True))
        rows.append([case, f"{now_ns[0]:.1f}", f"{then_ns[0]:.1f}", show(ratios[case])])
    heading(f"Five identity maps, CPU time for each stage and item, beside {options.commit}")
    table(["recording", "ns", "ns then", "ratio"], rows)
    target("a traced stage", ratios["trace"][0], at_most=0.9)
    target("totals only", ratios["summary"][0], at_most=0.9)


if __name__ == "__main__":
    main()
