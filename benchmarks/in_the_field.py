"""The diagnosis on the programs in field/planted: are the first cause and the findings right?"""

from __future__ import annotations

import argparse
import ast
import os
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import heading, table, target

import export

FIELD = Path(__file__).parent / "field"
STATES = {"memory_growth", "oversubscribed", "duplicates", "same_random"}


@dataclass
class Score:
    name: str
    truth: str
    answer: str
    right: bool
    unexplained: float
    inside: dict[str, bool]  # whether the findings are right, where there are any


def truth_of(program: Path) -> dict[str, Any]:
    for node in ast.parse(program.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "TRUTH":
            return ast.literal_eval(node.value)
    raise ValueError(f"{program} has no TRUTH")


def is_right(truth: dict[str, Any], found: Any, report: str) -> bool:
    if truth["cause"] is None:
        return found.starved is False
    if truth["cause"] == "startup" and "waiting for first batches" in report:  # as in one epoch
        return True
    if not found.starved or truth.get("rank", found.rank) != found.rank:
        return False
    first = found.causes[0]
    kind = "startup" if first.kind == "shutdown" else first.kind
    named = any(name in (first.stage or "") for name in truth["where"])
    return kind == truth["cause"] and (named or not truth["where"])


def looked_inside(truth: dict[str, Any], found: Any) -> dict[str, bool]:
    states = STATES & {each.kind for each in found.findings}
    scores = {f"false {kind}": False for kind in states - {truth.get("finding")}}
    if "finding" in truth:
        scores[truth["finding"]] = truth["finding"] in states
    return scores


def recorded(program: Path) -> Any:
    command = [Path(sys.executable).with_name("pipespan"), "run", program]
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"PYTHONPATH": str(FIELD)}
        done = subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True)
        if done.returncode:
            sys.exit(f"{program} failed:\n{done.stderr}")
        prof = export.read_parquet(next(Path(folder).glob("*.parquet")))
        return prof.diagnose(), prof.report()


def score(program: Path) -> Score:
    truth, (found, report) = truth_of(program), recorded(program)
    first = found.causes[:1]
    return Score(
        program.stem,
        " ".join([truth["cause"] or "fed", *truth["where"][:1]]),
        f"{first[0].kind} {first[0].stage}" if found.starved or truth["cause"] else found.verdict,
        is_right(truth, found, report),
        sum(cause.share for cause in found.causes if cause.kind == "unexplained"),
        looked_inside(truth, found),
    )


def show(name: str, scores: list[Score]) -> None:
    heading(f"{name}: {sum(each.right for each in scores)} of {len(scores)} right")
    rows = [
        [
            *(each.name, each.truth, each.answer if each.right else f"WRONG: {each.answer}"),
            ", ".join(name if right else f"WRONG: {name}" for name, right in each.inside.items()),
            f"{each.unexplained:.0%}",
        ]
        for each in scores
    ]
    columns = ["program", "planted", "first cause", "inside", "unexplained"]
    table(columns, rows)
    if inside := [right for each in scores for right in each.inside.values()]:
        print(f"findings: {sum(inside)} of {len(inside)} right")
    target("first cause right, %", 100 * statistics.mean(s.right for s in scores), at_least=90)
    target(
        "median unexplained, %", 100 * statistics.median(s.unexplained for s in scores), at_most=10
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="*", help="a pattern for the programs' names")
    programs = FIELD.absolute().glob(f"planted/{parser.parse_args().only}.py")
    show("Planted causes", [score(each) for each in sorted(programs)])
