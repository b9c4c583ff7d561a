"""Is the diagnosis right? Seeded pipelines with a planted cause, each remedy applied and timed."""

from __future__ import annotations

import copy
import random
import statistics
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from harness import heading, table, target, timed
from torch.utils.data import DataLoader

import instrument
from datapipes import IterableWrapper
from instrument.diagnosis.advice.remedies import Remedy

STEPS = 50
SEEDS = 3


@dataclass
class Work:
    """A stage that sleeps or computes for `ms` an item."""

    name: str
    ms: float
    computes: bool = False
    workers: int = 0
    kind: str = "thread"

    def __call__(self, item: int) -> int:
        if self.computes:
            until = time.thread_time() + self.ms / 1000
            while time.thread_time() < until:
                for _ in range(300):
                    pass
        else:
            time.sleep(self.ms / 1000)
        return item


@dataclass
class Plan:
    """`stages` are Work, or ("prefetch", size), ("keep one in", n) or ("fork", Work, Work)."""

    stages: list[Any]
    loop_ms: float
    culprit: str | None
    bound: str | None
    batch: int = 1
    loader_workers: int | None = None
    prefetch_last: int = 0
    work: dict[str, Work] = field(init=False)

    def __post_init__(self) -> None:
        flat = [each for s in self.stages for each in (s if isinstance(s, tuple) else (s,))]
        self.work = {each.name: each for each in flat if isinstance(each, Work)}

    def build(self) -> Any:
        def apply(pipe: Any, work: Work) -> Any:
            mapped = pipe.parallel_map(work, work.workers, work.kind) if work.workers else None
            return (pipe.map(work) if mapped is None else mapped).named(work.name)

        pipe: Any = IterableWrapper(range(10**6)).sharding_filter()
        for stage in self.stages:
            if isinstance(stage, Work):
                pipe = apply(pipe, stage)
            elif stage[0] == "prefetch":
                pipe = pipe.prefetch(stage[1])
            elif stage[0] == "keep one in":
                pipe = pipe.filter(lambda item, n=stage[1]: item % n == 0)
            else:
                left, right = pipe.fork(2)
                pipe = apply(left, stage[1]).zip(apply(right, stage[2]))
        pipe = pipe.batch(self.batch)
        if self.prefetch_last:
            pipe = pipe.prefetch(self.prefetch_last)
        if self.loader_workers is None:
            return pipe
        return DataLoader(pipe, None, num_workers=self.loader_workers, collate_fn=list)

    def run(self) -> float:
        """Seconds a step, once the queues have settled."""
        skipped = 2 + 2 * (self.loader_workers or 0)
        for step, _ in enumerate(self.build()):
            if step == skipped:
                start = time.perf_counter()
            elif step == skipped + STEPS:
                return (time.perf_counter() - start) / STEPS
            time.sleep(self.loop_ms / 1000)
        raise AssertionError("the source ran out")

    def changed(self, remedy: Remedy) -> Plan:
        plan, action = copy.deepcopy(self), remedy.action
        if action in ("threads", "processes"):
            work = plan.work[remedy.stage]
            work.workers, work.kind = remedy.amount, "thread" if action == "threads" else "process"
        elif action in ("loader_workers", "fewer_workers"):
            plan.loader_workers = remedy.amount
        elif action == "prefetch":
            plan.prefetch_last = remedy.amount
        elif action == "buffer":
            plan.stages = [
                ("prefetch", remedy.amount) if isinstance(s, tuple) and s[0] == "prefetch" else s
                for s in plan.stages
            ]
        else:
            plan.work[remedy.stage].ms /= remedy.amount
        return plan


def families(vary: Callable[[float], float]) -> dict[str, Plan]:
    def sleeps(name: str, ms: float, workers: int = 0, kind: str = "thread") -> Work:
        return Work(name, vary(ms), False, workers, kind)

    def computes(name: str, ms: float, workers: int = 0, kind: str = "thread") -> Work:
        return Work(name, vary(ms), True, workers, kind)

    def plan(stages: list[Any], loop_ms: float, *cause: Any, **more: Any) -> Plan:
        return Plan(stages, vary(loop_ms), *(cause or (None, None)), **more)

    ahead = ("prefetch", 8)
    return {
        "serial, blocked": plan([computes("a", 0.5), sleeps("b", 3)], 4, "b", "blocked", batch=4),
        "serial, computing": plan([sleeps("a", 0.5), computes("b", 4)], 3, "b", "cpu", batch=3),
        "behind a prefetch": plan([sleeps("a", 14), ahead, sleeps("b", 4)], 3, "a", "blocked"),
        "hidden by a prefetch": plan([sleeps("a", 10), ahead, sleeps("b", 6)], 10, "b", "blocked"),
        "prefetch too small": plan([sleeps("a", 1), ("prefetch", 1)], 10, "a", "blocked", batch=8),
        "beside 8 threads": plan([sleeps("a", 24, 8), sleeps("b", 8)], 2, "b", "blocked"),
        "too few threads": plan([sleeps("a", 2), sleeps("b", 24, 2)], 2, "b", "blocked"),
        "threads on the GIL": plan([computes("a", 8, 4)], 3, "a", "gil", batch=2),
        "brief work on the GIL": plan([computes("a", 2, 2)], 2, "a", "gil", batch=6),
        "too few processes": plan([computes("a", 12, 1, "process")], 2, "a", "cpu"),
        "too few cores": plan([computes("a", 16, 6, "process")], 2, "a", "cpu"),
        "DataLoader, no workers": plan(
            [sleeps("a", 3), computes("b", 0.4)], 4, "a", "blocked", batch=4, loader_workers=0
        ),
        "DataLoader, blocked": plan(
            [computes("a", 0.3), sleeps("b", 6)], 4, "b", "blocked", batch=4, loader_workers=2
        ),
        "DataLoader, computing": plan(
            [computes("a", 4), sleeps("b", 0.3)], 2, "a", "cpu", batch=4, loader_workers=1
        ),
        "fork": plan([sleeps("a", 3), ("fork", sleeps("b", 2), sleeps("c", 9))], 3, "c", "blocked"),
        "filter": plan([sleeps("a", 2), ("keep one in", 6), sleeps("b", 5)], 3, "a", "blocked"),
        "fed by a prefetch": plan([sleeps("a", 6), ahead], 12),
        "fed by workers": plan([sleeps("a", 3)], 14, batch=4, loader_workers=2),
        "fed, being cheap": plan([computes("a", 0.3)], 12),
    }


def examine(label: str, plan: Plan) -> tuple[bool, bool, list[float], list[object]]:
    with instrument.profile() as prof:
        start = time.perf_counter_ns()
        before = plan.run()
        whole = time.perf_counter_ns() - start
    found = prof.diagnose()
    blamed = found.bottleneck and found.bottleneck.name
    right = (found.starved, blamed) == (plan.culprit is not None, plan.culprit)
    errors, row = [], [label, f"{blamed or found.verdict}{'' if right else ' (WRONG)'}"]
    row.append(f"{found.bound or '-'}{'' if found.bound == plan.bound else ' (WRONG)'}")
    if found.remedy is None or blamed not in plan.work:
        return right, found.bound == plan.bound, errors, [*row, "-", "-", "-"]
    halved = Remedy("faster", blamed, 2, found.predict(faster={blamed: 2}), "", None)
    row.append(f"{found.remedy.action} {found.remedy.amount}")
    for remedy in (found.remedy, halved):
        changed = plan.changed(remedy)
        # A remedy's gain is for the whole run, and a prediction's for a step.
        gain = before / changed.run() if remedy is halved else whole / timed(changed.run)
        errors.append(abs(remedy.speedup / gain - 1))
        row.append(f"{remedy.speedup:.2f} / {gain:.2f}")
    return right, found.bound == plan.bound, errors, row


def main() -> None:
    results = []
    for seed in range(SEEDS):
        chance = random.Random(seed)
        plans = families(lambda ms, chance=chance: ms * chance.uniform(0.85, 1.15))
        results += [examine(f"{name} {seed}", plan) for name, plan in plans.items()]
    heading(f"Diagnosis of {len(results)} planted causes")
    header = ["pipeline", "blamed", "bound", "remedy", "predicted / measured", "if 2× faster"]
    table(header, sorted(row for *_, row in results))
    target(
        "right verdict and bottleneck, %", 100 * statistics.mean(r[0] for r in results), at_least=95
    )
    print(f"       right bound, %: {100 * statistics.mean(r[1] for r in results):.0f}")
    for index, what in enumerate(("the remedy", "a stage twice as fast")):
        errors = [100 * result[2][index] for result in results if result[2]]
        target(f"median error for {what}, %", statistics.median(errors), at_most=10)
        over = sum(error > 10 for error in errors)
        print(f"       worst: {max(errors):.0f}%; over 10%: {over} of {len(errors)}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()
