"""Other profilers beside ours on published programs: what each adds, and what it names.

A tool names the cause if its own summary has the costliest innermost function of loading, by the
stored truth, or a line on the way to it. viztracer has no summary, so its whole trace is searched.
Run it in the exam's environment, as `make exam-peers`. TraceML starts torchrun, whose store
listens on every interface, so on a shared network run it in a namespace of its own.
"""

from __future__ import annotations

import argparse
import atexit
import json
import re
import runpy
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import published
from harness import Results, heading, table

NAMES = ["pyg_graphs", "timm_randaugment", "trainer_images"]
BIN = Path(sys.executable).parent
# What comes before the script, and the file that has the tool's answer besides its output.
TOOLS: dict[str, tuple[list[Any], str]] = {
    "plain": ([sys.executable], ""),
    "pipespan": ([BIN / "pipespan", "run"], ""),
    "py-spy": (
        [BIN / "py-spy", "record", "-s", "-f", "raw", "-o", "stacks", "--", sys.executable],
        "stacks",
    ),
    "torch.profiler": ([sys.executable], "table"),
    "viztracer": ([BIN / "viztracer", "--quiet", "-o", "trace.json"], "trace.json"),
    "TraceML": ([BIN / "traceml", "run", "--mode", "summary"], ""),
}
SCRIPT = """
import sys
sys.path.insert(0, {benchmarks!r})
import other_profilers
other_profilers.run_timed({program!r}, {with_torchs})
"""


def run_timed(program: str, with_torchs: bool) -> None:
    """Writes the seconds from the first batch that is asked for to the last."""
    sys.path.insert(0, str(Path(program).parent))
    import exam  # noqa: F401 (it sets the number of threads)
    import torch
    from torch.utils.data.dataloader import _BaseDataLoaderIter as Iterator

    begin, end, times = Iterator.__init__, Iterator._next_index, []

    def noting(method: Any) -> Any:
        return lambda *args: (times.append(time.perf_counter()), method(*args))[1]

    Iterator.__init__, Iterator._next_index = noting(begin), noting(end)
    if with_torchs:
        (profiler := torch.profiler.profile()).start()
        atexit.register(_write_table, profiler)
    runpy.run_path(program, run_name="__main__")
    Path("seconds").write_text(str(times[-1] - times[0]))


def _write_table(profiler: Any) -> None:
    profiler.stop()
    Path("table").write_text(profiler.key_averages().table("cpu_time_total", row_limit=20))


def names_the_cause(answer: str, cause: dict[str, Any]) -> bool:
    places = [*cause["lines"], *list(cause["innermost"])[:1]]
    found = (re.search(r"([^/]+\.py):(\d+)", each) for each in places)
    if any(each and re.search(rf"{re.escape(each[0])}\b", answer) for each in found):
        return True
    deepest = [name for name, share in cause["functions"].items() if share >= 0.5][-1]
    return deepest.partition(":")[2] in answer


def compare(name: str, rounds: int, scratch: Path) -> dict[str, str]:
    cause = json.loads(published.TRUTHS.read_text())[name]["cause"]
    named: dict[str, bool] = {}

    def seconds(tool: str) -> float:
        folder, (command, file) = published.emptied(scratch / name / tool), TOOLS[tool]
        program, here = published.PROGRAMS / f"{name}.py", Path(__file__).resolve().parent
        with_torchs = tool == "torch.profiler"
        script = SCRIPT.format(benchmarks=str(here), program=str(program), with_torchs=with_torchs)
        (folder / "train.py").write_text(script)
        answer = published.run([*command, "train.py"], folder, "output.txt", check=False)
        answer += (folder / (file or "output.err")).read_text()
        named[tool] = names_the_cause(answer, cause)
        return float((folder / "seconds").read_text())

    results = Results({tool: lambda t=tool: seconds(t) for tool in TOOLS}, rounds, warm_up=False)
    plain = statistics.median(results.costs["plain"])
    print(name, f"{plain:.1f} s", results.costs, file=sys.stderr, flush=True)
    return {
        tool: f"{results.ratio(tool, 'plain'):.2f}, {'named' if named[tool] else 'not named'}"
        for tool in list(TOOLS)[1:]
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=NAMES)
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--scratch", type=Path, default=published.ROOT / "build/peers")
    options = parser.parse_args()
    found = [compare(name, options.rounds, options.scratch.absolute()) for name in options.names]
    heading("The loop's time over its plain time, and whether the cause is named")
    table(["tool", *options.names], [[t, *(each[t] for each in found)] for t in found[0]])


if __name__ == "__main__":
    main()
