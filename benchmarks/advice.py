"""Applies what the report says, and times both sides without the profiler.

Each program is recorded once. Its first remedy with keywords is then applied, in turn with the
program as it is. Where the report has no remedy, a grid of settings is tried. Advice that needs a
change to the code cannot be applied, and is counted apart. Run it as `make exam-advice`.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
import re
import statistics
import sys
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import published
from harness import heading, table, target

import export

FIELD = Path(__file__).resolve().parent / "field"
HARM, MISSED_GAIN, OTHER_DATA = 0.95, 1.15, 0.05
Run = dict[str, Any] | None  # None if it failed


@dataclass
class Score:
    name: str
    said: str = "not starved"
    low: float = 0
    high: float = 0
    gains: list[float] = field(default_factory=list)  # of every round
    fault: str = ""
    kind: str = "none"  # or "applied", "grid" or "apart"

    @property
    def gain(self) -> float:
        return statistics.median(self.gains) if self.gains else 0


def runs_of(program: Path, plan: list[Any], folder: Path) -> list[Run]:
    command = [sys.executable, FIELD / "applying.py", program, json.dumps(plan)]
    output = published.run(command, folder, f"{time.monotonic_ns()}.txt")
    return [json.loads(each) for each in re.findall(r"^RUN (.*)$", output, re.M)]


def changes_for(loaders: list[Any], options: dict[str, Any]) -> list[Any]:
    places = (":".join((each.definition.line or "").split(":")[:2]) for each in loaders)
    return [[e.definition.dataset, at, options] for e, at in zip(loaders, places, strict=True)]


def compare(score: Score, program: Path, changes: list[Any], rounds: int, folder: Path) -> None:
    order = [side for n in range(rounds) for side in ([[], changes] if n % 2 else [changes, []])]
    runs = list(zip(order, runs_of(program, order, folder), strict=True))
    plain, changed = ([run for side, run in runs if bool(side) is each] for each in (False, True))
    for before, after in zip(plain, changed, strict=True):
        if before is None or after is None or not after["applied"]:
            score.fault = "FAILED" if before and not after else "NOT MEASURED"
            if before and after:  # its loader is built in another process
                score.kind = "apart"
            return
        score.gains.append(before["seconds"] / after["seconds"])
        is_alike = abs(after["distinct"] - before["distinct"]) <= OTHER_DATA * before["distinct"]
        score.fault = score.fault if is_alike else "OTHER DATA"


def best_of_grid(program: Path, loader: Any, folder: Path) -> dict[str, Any]:
    """Only settings that give the same data count."""
    grid = [
        {"num_workers": workers, "persistent_workers": stay}
        | ({} if workers else {"prefetch_factor": None})
        for workers, stay in itertools.product((0, 1, 2, 4), (False, True))
        if workers or not stay
    ]
    plan = [[], *(changes_for([loader], options) for options in grid)]
    plain, *runs = runs_of(program, plan, folder)
    alike = [
        (run["seconds"], at)
        for at, run in enumerate(runs)
        if run and plain and abs(run["distinct"] / max(1, plain["distinct"]) - 1) <= OTHER_DATA
    ]
    return grid[min(alike, default=(0, 0))[1]]


def examine(program: Path, rounds: int, scratch: Path) -> Score:
    score, folder = Score(program.stem), published.emptied(scratch / program.stem)
    published.run([sys.executable, "-m", "pipespan_command", "run", program], folder, "run.txt")
    found = export.read_parquet(next(folder.glob("*.parquet"))).diagnose()
    starved = [loop for loop in found.loops if loop.starved]
    if not starved:
        return score
    loop = max(starved, key=lambda each: each.wait_ns)
    loader = loop.advisor.loader
    remedy = next((each for each in loop.remedies if each.options), None)
    if remedy is not None:
        trial = next(e.trial for e in loop.advisor.tried if e.trial.text == remedy.text)
        sharers = [each.root for each in found.loops if each.root.key in trial.elsewhere]
        score.kind, score.said = "applied", remedy.text.removeprefix("Try ")
        score.low, score.high = remedy.low, remedy.high
        compare(
            score, program, changes_for([loader.site, *sharers], remedy.options), rounds, folder
        )
    elif loop.remedies or loader is None or len(loop.ranks) > 1:
        score.kind, score.said = (
            "apart",
            " and ".join(e.action for e in loop.remedies) or "a reason",
        )
    else:
        options = best_of_grid(program, loader.site, folder)
        score.kind, score.said = "grid", f"nothing helps; the grid's best is {options}"
        compare(score, program, changes_for([loader.site], options), rounds, folder)
    return score


def row(score: Score) -> list[str]:
    promised = f"{score.low:.2f} to {score.high:.2f}" if score.low else "-"
    rounds = " ".join(f"{each:.2f}" for each in score.gains)
    return [score.name, score.said, promised, f"{rounds} {score.fault}".strip() or "-"]


def show(scores: list[Score]) -> None:
    heading("What the report said, and what it gained in each round")
    table(["program", "advice", "promised", "measured"], [row(each) for each in scores])
    applied, grids, apart = (
        [e for e in scores if e.kind == k] for k in ("applied", "grid", "apart")
    )
    print(f"{len(applied)} applied, {len(grids)} told that nothing helps, {len(apart)} apart")
    harmful = [each for each in applied if each.fault or each.gain < HARM]
    target("remedies that slow a run, fail or change its data", len(harmful), at_most=0)
    if applied:
        within = [each.low <= each.gain <= each.high for each in applied]
        target(f"gains within their range, {sum(within)}", statistics.mean(within), at_least=0.8)
        widths = [each.high / each.low for each in applied]
        target("the median of high over low", statistics.median(widths), at_most=1.4)
    missed = [each for each in grids if each.gain >= MISSED_GAIN and not each.fault]
    target("told that nothing helps, where the grid gains 15%", len(missed), at_most=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", nargs="*", type=Path, help="by default, published and planted")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--scratch", type=Path, default=published.ROOT / "build/advice")
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = os.pathsep.join([str(published.ROOT), str(FIELD)])
    published.TIMEOUT *= 3
    everything = [published.PROGRAMS / f"{name}.py" for name in published.NAMES]
    scores = []
    for program in options.programs or everything + sorted(FIELD.glob("planted/*.py")):
        try:
            scores.append(examine(program.absolute(), options.rounds, options.scratch.absolute()))
        except published.RunFailed as error:
            scores.append(Score(program.stem, f"NOT RUN: {error}"))
        print("  ".join(row(scores[-1])), file=sys.stderr, flush=True)
    show(scores)


if __name__ == "__main__":
    main()
