"""From py-spy's samples of a program to its truth. Nothing here knows of pipespan.

field/published/README.md explains the labels and the rule for a right line.
"""

from __future__ import annotations

import functools
import json
import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

RATE = 100  # samples a second
STARVED = 0.10
LARGE = 0.15  # of the loading samples, the least that a right line holds
TIE = 0.75  # of its hottest rival's samples, the least that a right line holds

ASKS_FOR_AN_ITEM = re.compile(r"^for |^yield from |\bnext\(|\.__next__\(")
PLUMBING = re.compile(
    r"/torch/(utils/data/(dataloader|dataset|_utils/fetch)|nn/modules/module)\.py$"
)


class Frame(NamedTuple):
    file: str
    function: str
    line: int

    @property
    def text(self) -> str:
        return linecache.getline(self.file, self.line).strip()


Stack = tuple[Frame, ...]  # the outermost frame first


def short(file: str) -> str:
    """A path that is the same in every checkout and environment."""
    return re.sub(r".*/(site-packages|lib/python3\.\d+|published/programs)/", "", file)


@functools.cache
def function_of(frame: Frame) -> str:
    return f"{short(frame.file)}:{frame.function}"


@functools.cache
def matches(frame: Frame, label: str) -> bool:
    file, function, *text = label.split(":", 2)
    named = f".{frame.function}".endswith(f".{function}") and frame.file.endswith(f"/{file}")
    return named and (not text or text[0] in frame.text)


def below(stack: Stack, labels: Sequence[str]) -> Stack:
    """The stack from its outermost frame that has one of the labels, or nothing."""
    for depth, frame in enumerate(stack):
        if any(matches(frame, label) for label in labels):
            return stack[depth:]
    return ()


def read_threads(speedscope: Path, program: Path) -> list[list[Stack]]:
    recorded = json.loads(speedscope.read_text())
    frames = [Frame(f["file"], f["name"], f["line"] or 0) for f in recorded["shared"]["frames"]]
    # cloudpickle drops the file's name from the code that it sends to a worker.
    frames = [f._replace(file=str(program)) if f.file == "<dynamic-code>" else f for f in frames]
    return [
        [tuple(frames[number] for number in sample) for sample in thread["samples"]]
        for thread in recorded["profiles"]
    ]


def hot_paths(stacks: list[Stack], least: float, depth: int = 0) -> Iterator[Frame]:
    """From the outside in: the hottest function called, its hottest line, and so on, with ties."""
    calls: dict[str, dict[Frame, list[Stack]]] = defaultdict(lambda: defaultdict(list))
    for stack in stacks:
        if len(stack) > depth:
            calls[function_of(stack[depth])][stack[depth]].append(stack)
    sizes = {name: sum(map(len, lines.values())) for name, lines in calls.items()}
    for name, lines in calls.items():
        if sizes[name] >= TIE * max(sizes.values()):
            for frame, under in lines.items():
                if len(under) >= max(least, TIE * max(map(len, lines.values()))):
                    yield frame
                    yield from hot_paths(under, least, depth + 1)


def right_lines(stacks: list[Stack]) -> list[Frame]:
    least = LARGE * len(stacks)
    found = list(hot_paths(stacks, least))
    innermost = Counter(stack[-1] for stack in stacks)
    for frame, count in innermost.items():
        if count >= max(least, TIE * max(innermost.values())):
            found += hot_paths([stack for stack in stacks if stack[-1] == frame], least)
    return [
        frame
        for frame in dict.fromkeys(found)
        if innermost[frame] >= least
        or not (PLUMBING.search(frame.file) or ASKS_FOR_AN_ITEM.search(frame.text))
    ]


def first_cause(stacks: list[Stack]) -> dict[str, Any]:
    def shares(names: Iterable[str], most: int | None = None) -> dict[str, float]:
        counts = Counter(names).most_common(most)
        return {name: round(count / len(stacks), 2) for name, count in counts}

    def place(frame: Frame) -> str:
        return f"{short(frame.file)}:{frame.line}"

    held = Counter(frame for stack in stacks for frame in set(stack))
    functions = shares(name for stack in stacks for name in dict.fromkeys(map(function_of, stack)))
    return {
        "samples": len(stacks),
        "functions": {name: share for name, share in functions.items() if share >= 0.02},
        "innermost": shares((f"{place(stack[-1])} {stack[-1].text}" for stack in stacks), 5),
        "lines": {
            place(frame): f"{held[frame] / len(stacks):.0%} {frame.text}"
            for frame in right_lines(stacks)
        },
    }


def truth(threads: list[list[Stack]], labels: dict[str, Any]) -> dict[str, Any]:
    def steps(thread: list[Stack]) -> list[int]:
        return [
            at
            for at, stack in enumerate(map(in_loop, thread))
            if below(stack, labels["step"]) and not below(stack, labels["loading"])
        ]

    def in_loop(stack: Stack) -> Stack:
        return () if below(stack, labels.get("apart", ())) else below(stack, labels["loop"])

    main = max(threads, key=lambda thread: len(steps(thread)))
    if not (stepping := steps(main)):
        raise ValueError("no sample has the frames of the loop and of its step")
    loop = [stack for stack in main[stepping[0] : stepping[-1] + 1] if in_loop(stack)]
    loading = [part for stack in loop if (part := below(stack, labels["loading"]))]
    found = {
        "loop": labels["title"],
        "seconds": len(loop) / RATE,
        "wait": round(len(loading) / len(loop), 3),
    }
    if found["wait"] > STARVED:
        if "workers" in labels:
            others = (stack for thread in threads if thread is not main for stack in thread)
            loading = [part for stack in others if (part := below(stack, labels["workers"]))]
        if not loading:
            raise ValueError("no sample has the frames of the workers")
        found["cause"] = first_cause(loading)
    return found
