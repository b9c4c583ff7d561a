"""The exam: pipespan's answers on the programs in field/published, against py-spy's.

`published.py truth [NAME...]` stores the truths, and never runs pipespan.
`published.py [NAME...]` runs pipespan and scores it. field/published/README.md has the method.
"""

from __future__ import annotations

import argparse
import ast
import hashlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import stacks
from harness import heading, table, target

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "benchmarks/field/published/programs"
TRUTHS = PROGRAMS.parent / "truths.json"
NAMES = sorted(path.stem for path in PROGRAMS.glob("*.py") if path.stem != "exam")
# sorted(random.Random(0).sample(NAMES, len(NAMES) // 3)), drawn before pipespan ran on any.
HELD_OUT = [
    "flax_grain",
    "lightning_validation",
    "litdata_stream",
    "pyg_graphs",
    "sb3_dqn_frames",
    "sentence_transformers_encode",
    "sentence_transformers_train",
    "ultralytics_train",
]

CACHE = Path(os.environ.get("PUBLISHED_DATA") or Path(tempfile.gettempdir(), "pipespan-published"))
WITHIN = 0.08
TIMEOUT = 300


class RunFailed(Exception):
    pass


@dataclass
class Score:
    name: str
    truth: float
    wait: float | None = None  # None without a verdict
    cause: bool | None = None  # None where there is rightly no cause to name
    same: bool = False
    answer: str = ""

    @property
    def close(self) -> bool:
        return self.wait is not None and abs(self.wait - self.truth) <= WITHIN


def labels_of(name: str) -> dict[str, Any]:
    for node in ast.parse((PROGRAMS / f"{name}.py").read_text()).body:
        if isinstance(node, ast.Assign) and ast.unparse(node.targets[0]) == "FRAMES":
            return ast.literal_eval(node.value)
    raise ValueError(f"{name} has no FRAMES")


def version_of(name: str) -> str:
    """Truths hold line numbers and a result, so an edit to the program outdates them."""
    sources = (PROGRAMS / f"{name}.py").read_bytes() + (PROGRAMS / "exam.py").read_bytes()
    return hashlib.sha256(sources).hexdigest()[:12]


def emptied(folder: Path) -> Path:
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    return folder


def run(command: list[Any], folder: Path, log: str, check: bool = True) -> str:
    """Returns the command's output, which stays in `folder` with its errors."""
    env = os.environ | {"PYTHONHASHSEED": "0", "PUBLISHED_DATA": str(CACHE)}
    env.pop("PYTHONDONTWRITEBYTECODE", None)  # or the imports would take longer than the loops
    env.pop("PIPESPAN_DIR", None)
    paths = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    env["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in paths if path)
    output, errors = folder / log, (folder / log).with_suffix(".err")
    with output.open("w") as out, errors.open("w") as err:
        child = subprocess.Popen(
            command, cwd=folder, env=env, stdout=out, stderr=err, start_new_session=True
        )
        try:
            child.wait(TIMEOUT)
        except subprocess.TimeoutExpired:
            raise RunFailed(f"no end after {TIMEOUT} s: see {errors}") from None
        finally:
            if child.poll() is None:
                os.killpg(child.pid, signal.SIGKILL)
    if check and child.returncode:
        raise RunFailed(f"exit status {child.returncode}: see {errors}")
    return output.read_text()


def result_in(output: str, folder: Path) -> str:
    if not (found := re.findall(r"^RESULT (\w+)$", output, re.M)):
        raise RunFailed(f"no RESULT: see {folder}")
    return found[-1]


def kept_result(name: str) -> Path:
    """Results depend on the processor, so they are kept with the data and not with the truths."""
    (CACHE / "results").mkdir(parents=True, exist_ok=True)
    return CACHE / "results" / f"{name}-{version_of(name)}"


def plain_result(name: str, environment: Path, scratch: Path) -> str:
    if not (kept := kept_result(name)).exists():
        folder = emptied(scratch / "plain" / name)
        output = run([environment / "bin/python", PROGRAMS / f"{name}.py"], folder, "output.txt")
        kept.write_text(result_in(output, folder))
    return kept.read_text()


def take_truth(name: str, environment: Path, scratch: Path) -> dict[str, Any]:
    kept, labels, program = kept_result(name), labels_of(name), PROGRAMS / f"{name}.py"
    if not any(kept.parent.glob(f"{name}-*")):  # a first run makes the data and fills caches
        plain_result(name, environment, scratch)
    folder = emptied(scratch / "truth" / name)
    spy = [environment / "bin/py-spy", "record", "--idle", "--full-filenames"]
    spy += ["--rate", str(stacks.RATE), "--format", "speedscope", "--output", "samples.json"]
    spy += ["--subprocesses"] if "workers" in labels else []
    # py-spy may fail to reap a program that has ended, so its status says nothing.
    output = run([*spy, "--", environment / "bin/python", program], folder, "output.txt", False)
    result = result_in(output, folder)
    if kept.exists() and kept.read_text() != result:
        raise RunFailed(f"the result differs from that of an earlier plain run, in {kept}")
    kept.write_text(result)
    try:
        found = stacks.truth(stacks.read_threads(folder / "samples.json", program), labels)
    except (OSError, ValueError) as error:
        raise RunFailed(f"{error}: see {folder}") from None
    taken, lost = map(int, re.findall(r"Samples: (\d+) Errors: (\d+)", output)[-1])
    return {"version": version_of(name), "lost": round(lost / (taken + lost), 3), **found}


def store_truths(names: list[str], environment: Path, scratch: Path) -> None:
    failed = []
    for name in names:
        start = time.monotonic()
        try:
            found = take_truth(name, environment, scratch)
        except RunFailed as error:
            print(f"{name:24} FAILED, {error}", flush=True)
            failed.append(name)
            continue
        truths = (json.loads(TRUTHS.read_text()) if TRUTHS.exists() else {}) | {name: found}
        ordered = {each: truths[each] for each in NAMES if each in truths}
        TRUTHS.write_text(json.dumps(ordered, indent=1) + "\n")
        told = f"waits {found['wait']:4.0%} of {found['seconds']:4.1f} s"
        told = "held out" if name in HELD_OUT else told
        took = f"{found['lost']:.1%} of samples lost, {time.monotonic() - start:.0f} s"
        print(f"{name:24} {told} ({took})", flush=True)
    if failed:
        sys.exit(f"No new truth for {', '.join(failed)}")


def folded(name: str) -> str:
    return name.lower().replace("_", "")


def is_right(line: dict[str, Any], cause: dict[str, Any]) -> bool:
    if f"{stacks.short(line['file'])}:{line['line']}" not in cause["lines"]:
        return False
    # The members of a chain of transforms share one line, so the member has to be large too.
    member = folded((line.get("transform") or "").partition("#")[0])
    held = [
        share
        for function, share in cause["functions"].items()
        if member in folded(function.partition(":")[2]).split(".")
    ]
    return not member or max(held, default=0) >= stacks.LARGE


def judge(score: Score, report: dict[str, Any], truth: dict[str, Any]) -> None:
    # In every program the main loop is the one that runs longest.
    loop = max(report.get("loops") or [report], key=lambda each: each.get("steady_ns") or 0)
    if loop["starved"] is None:
        score.answer = "NO VERDICT"
        return
    score.wait = loop["wait_fraction"]
    if not loop["starved"]:
        score.answer = "not starved"
        return
    stages = (each for each in loop["stages"] if each["name"] == loop["bottleneck"])
    lines = next(stages, {}).get("lines")
    score.answer = f"{loop['bottleneck']}, no line"
    score.cause = bool(lines) and "cause" in truth and is_right(lines[0], truth["cause"])
    if lines:
        place = f"{stacks.short(lines[0]['file'])}:{lines[0]['line']}"
        score.answer = f"{loop['bottleneck']}, {place} {lines[0].get('transform') or ''}".strip()


def examine(name: str, truth: dict[str, Any], environment: Path, scratch: Path) -> Score:
    score = Score(name, truth["wait"], cause=False if "cause" in truth else None)
    pipespan = [environment / "bin/python", "-m", "pipespan_command"]
    folder = emptied(scratch / "reports" / name)
    try:
        expected = plain_result(name, environment, scratch)
        output = run([*pipespan, "run", "-o", "runs", PROGRAMS / f"{name}.py"], folder, "run.txt")
        score.same = result_in(output, folder) == expected
        if profiles := sorted(folder.glob("runs/*.parquet")):
            run([*pipespan, "report", *profiles], folder, "report.txt")
            report = run([*pipespan, "report", "--json", *profiles], folder, "report.json")
            judge(score, json.loads(report), truth)
        else:
            score.answer = "NO VERDICT, and no profile"
    except RunFailed as error:
        score.answer = f"FAILED, {error}"
    return score


def row(score: Score) -> list[str]:
    marks = {True: "yes", False: "NO", None: "-"}
    wait = "-" if score.wait is None else f"{score.wait:.0%}"
    checks = [marks[each] for each in (score.close, score.cause, score.same)]
    return [score.name, f"{score.truth:.0%}", wait, *checks, score.answer]


def targets(title: str, scores: list[Score]) -> None:
    causes = [score.cause for score in scores if score.cause is not None]
    for claim, passed, least in (
        ("a verdict", [score.wait is not None for score in scores], 1),
        ("the wait within 8 points", [score.close for score in scores], 0.9),
        ("the first cause and its line", causes, 0.9),
        ("the same result", [score.same for score in scores], 1),
    ):
        if passed:
            counted = f"{title}, {claim}, {sum(passed)} of {len(passed)}"
            target(counted, sum(passed) / len(passed), at_least=least)


def sit_exam(names: list[str], environment: Path, scratch: Path) -> None:
    truths = json.loads(TRUTHS.read_text()) if TRUTHS.exists() else {}
    if stale := [name for name in names if truths.get(name, {}).get("version") != version_of(name)]:
        sys.exit(f"The truth comes first: run `published.py truth {' '.join(stale)}`")
    groups: dict[str, list[Score]] = {}
    for title, held_out in (("open", False), ("held out", True)):
        for name in (name for name in names if (name in HELD_OUT) == held_out):
            score = examine(name, truths[name], environment, scratch)
            groups.setdefault(title, []).append(score)
            print("  ".join(row(score)), file=sys.stderr, flush=True)
    header = ["program", "py-spy", "pipespan", "within 8", "cause", "same result", "answer"]
    for title, scores in groups.items():
        heading(f"Published programs, {title}")
        table(header, [row(score) for score in scores])
        targets(title, scores)
    if len(groups) > 1:
        print()
        targets("all", [score for scores in groups.values() for score in scores])
    print(f"\nThe reports are in {scratch / 'reports'}", file=sys.stderr)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="[truth] NAME", help="by default, all")
    parser.add_argument("--held-out", action="store_true", help="run the held-out programs too")
    parser.add_argument("--environment", type=Path, default=ROOT / "build/published")
    parser.add_argument("--scratch", type=Path, default=ROOT / "build/exam", help="for the reports")
    options = parser.parse_intermixed_args()
    environment, scratch = options.environment.absolute(), options.scratch.absolute()
    truth = options.names[:1] == ["truth"]
    names = options.names[1:] if truth else options.names
    allowed = [name for name in NAMES if truth or options.held_out or name not in HELD_OUT]
    if unknown := set(names) - set(NAMES):
        parser.error(f"no program {', '.join(sorted(unknown))}; there are {', '.join(NAMES)}")
    if kept_back := set(names) - set(allowed):
        parser.error(f"only --held-out runs {', '.join(sorted(kept_back))}")
    if not (environment / "bin/python").exists():
        parser.error(f"no environment at {environment}: run `make build/published/installed`")
    (store_truths if truth else sit_exam)(names or allowed, environment, scratch)


if __name__ == "__main__":
    main()
