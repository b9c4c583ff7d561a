"""The diagnosis on the programs in field/: is the first cause right, and does the advice help?

Each round records a program with `pipespan run`. The first round's answer is scored,
and its remedy is applied in every round. The predicted and the real gain are medians
over the rounds.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import heading, table, target

import export
from instrument.base.literals import without_literals

FIELD = Path(__file__).parent / "field"
STATES = {"memory_growth", "oversubscribed", "duplicates", "same_random"}


@dataclass
class Score:
    name: str
    truth: str
    answer: str
    right: bool
    unexplained: float
    inside: dict[str, bool]  # whether the line and the findings are right, where there are any
    advice: str = "-"
    predicted: float | None = None
    measured: float | None = None


def truth_of(program: Path) -> dict[str, Any]:
    for node in ast.parse(program.read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "TRUTH":
            return ast.literal_eval(node.value)
    raise ValueError(f"{program} has no TRUTH")


def loop_seconds(folder: Path, command: list[Any], advice: object = None) -> float:
    """Runs the program, unless `folder` has the result of that already."""
    if not (folder / "seconds").exists():
        folder.mkdir(parents=True, exist_ok=True)
        env = {"PYTHONPATH": str(FIELD), "FIELD_ADVICE": json.dumps(advice) if advice else ""}
        done = subprocess.run(
            command, cwd=folder, env=os.environ | env, capture_output=True, text=True, timeout=300
        )
        if done.returncode:
            sys.exit(f"{command} failed:\n{done.stderr}")
        (folder / "seconds").write_text(re.findall(r"^LOOP (\S+)", done.stdout, re.M)[0])
    return float((folder / "seconds").read_text())


def is_right(truth: dict[str, Any], found: Any, report: str) -> bool:
    if truth["cause"] is None:
        return found.starved is False
    told = found.starved or "waiting for first batches" in report  # as for a single epoch
    if not told or truth.get("rank", found.rank) != found.rank:
        return False
    first = found.causes[0]
    kind = "stage" if truth["cause"] == "wrapped" else truth["cause"]
    named = any(name in (first.stage or "") for name in truth["where"])
    return first.kind == kind and (named or not truth["where"])


def looked_inside(truth: dict[str, Any], found: Any) -> dict[str, bool]:
    states = STATES & {each.kind for each in found.findings}
    scores = {f"false {kind}": False for kind in states - {truth.get("finding")}}
    if "finding" in truth:
        scores[truth["finding"]] = truth["finding"] in states
    if "line" in truth:
        lines = found.bottleneck.lines if found.bottleneck else []
        scores["line"] = bool(lines) and without_literals(truth["line"]) in lines[0].text
    return scores


def applied(program: Path, found: Any) -> tuple[list[Any], object]:
    """Advice that is no keyword of a DataLoader is taken as the program's own fix."""
    remedy = found.remedy
    options = remedy.options
    if remedy.action == "shard_for_workers":  # every program does
        options = {"num_workers": remedy.amount}
    if not options:
        return [sys.executable, program, "--fix"], None
    dataset = next(site for site in found.costs if site.name == remedy.stage).definition.dataset
    alike = [loop for loop in found.loops if loop.root.definition.dataset == dataset]
    batches = found.steps // found.epochs if len(alike) > 1 else None
    return [sys.executable, program], [dataset, batches, options]


def recorded(program: Path, folder: Path) -> tuple[float, Any]:
    seconds = loop_seconds(folder, [Path(sys.executable).with_name("pipespan"), "run", program])
    return seconds, export.read_parquet(next(folder.glob("*.parquet")))


def score(program: Path, scratch: Path, rounds: int) -> Score:
    prof = recorded(program, scratch / "0")[1]
    truth, found = truth_of(program), prof.diagnose()
    first = found.causes[:1]
    result = Score(
        program.stem,
        " ".join([truth["cause"] or "fed", *truth["where"][:1]]),
        f"{first[0].kind} {first[0].stage}" if found.starved or truth["cause"] else found.verdict,
        is_right(truth, found, prof.report()),
        sum(cause.share for cause in found.causes if cause.kind == "unexplained"),
        looked_inside(truth, found),
    )
    if (remedy := found.remedy) is not None:
        command, advice = applied(program, found)
        label = hashlib.sha256(repr(advice).encode()).hexdigest()[:8]
        predictions, gains = [], []
        for number in range(rounds):
            seconds, prof = recorded(program, scratch / str(number))
            gains.append(seconds / loop_seconds(scratch / f"{label}-{number}", command, advice))
            for again in (loop.remedy for loop in prof.diagnose().loops if loop.remedy):
                if (again.stage, again.text) == (remedy.stage, remedy.text):
                    predictions.append(again.speedup)
        result.advice = f"{remedy.action} {remedy.amount}" + " (--fix)" * (not advice)
        result.predicted, result.measured = map(statistics.median, (predictions, gains))
    return result


def show(name: str, scores: list[Score]) -> None:
    heading(f"{name}: {sum(each.right for each in scores)} of {len(scores)} right")
    rows = [
        [
            *(each.name, each.truth, each.answer if each.right else f"WRONG: {each.answer}"),
            ", ".join(name if right else f"WRONG: {name}" for name, right in each.inside.items()),
            *(f"{each.unexplained:.0%}", each.advice),
            f"{each.predicted:.2f} / {each.measured:.2f}" if each.measured else "-",
        ]
        for each in scores
    ]
    columns = ["program", "planted", "first cause", "inside", "unexplained", "remedy"]
    table([*columns, "predicted / real"], rows)
    if inside := [right for each in scores for right in each.inside.values()]:
        print(f"lines and findings: {sum(inside)} of {len(inside)} right")
    target("first cause right, %", 100 * statistics.mean(s.right for s in scores), at_least=90)
    target(
        "median unexplained, %", 100 * statistics.median(s.unexplained for s in scores), at_most=10
    )
    if advised := [(s.predicted, s.measured) for s in scores if s.predicted and s.measured]:
        errors = [abs(predicted / measured - 1) for predicted, measured in advised]
        target("median error of predicted gains, %", 100 * statistics.median(errors), at_most=15)
        target("least gain of a remedy", min(measured for _, measured in advised), at_least=1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--sets", nargs="+", default=["programs", "unseen", "unseen_inside"])
    parser.add_argument("--only", default="*", help="a pattern for the programs' names")
    parser.add_argument("--keep", type=Path, help="keep the runs here, and use those that it has")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary:
        scratch, everything = (arguments.keep or Path(temporary)).absolute(), []
        for name in arguments.sets:
            programs = sorted((FIELD / name).absolute().glob(f"{arguments.only}.py"))
            scores = [score(each, scratch / each.stem, arguments.rounds) for each in programs]
            if scores:
                show(name, scores)
            everything += scores
        if len(arguments.sets) > 1:
            show("all", everything)
