"""`pipespan diff`."""

from __future__ import annotations

import math
from dataclasses import dataclass

import click

from export.cli.messages import say
from export.cli.sources import open_profile
from instrument import Profile
from instrument.base.text import table

TOTAL = "(all stages)"
# Below any of these, a stage's change is as likely to be the scheduler's as the code's.
LEAST_OF_STAGES, LEAST_OF_LOOP, LEAST_GROWTH_NS = 0.05, 0.01, 5_000_000


@dataclass(frozen=True)
class Cost:
    ms: float  # a step or an item
    run_ns: int  # over the whole run


class Side:
    """One profile's stages by name, without first batches and waits on queues."""

    def __init__(self, path: str) -> None:
        prof = open_profile([path])
        loops = [loop for loop in prof.diagnose().loops if loop.enough_data]
        self.costs = {"item": _per_item(prof), "step": {}}
        whole = sum(cost.run_ns for cost in self.costs["item"].values())
        for loop in reversed(loops):  # a stage of several loops counts in the one that waits most
            for stage in loop.to_dict()["stages"]:
                if (cost := self.costs["item"].get(stage["name"])) is not None:
                    self.costs["step"][stage["name"]] = Cost(stage["ms_per_step"], cost.run_ns)
        if per_step := self.costs["step"]:
            per_step[TOTAL] = Cost(sum(cost.ms for cost in per_step.values()), whole)
        self.negligible_ns = max(
            LEAST_OF_STAGES * whole, LEAST_OF_LOOP * sum(loop.steady_ns for loop in loops)
        )
        if not self.costs["item"]:
            raise ValueError(f"{path} has no stage that gave an item")


def _per_item(prof: Profile) -> dict[str, Cost]:
    costs = {}
    for stage in prof.capture().catalog.stages:
        parts = [stage.totals, *([stage.work.totals] if stage.work else [])]
        ns, items = sum(part.steady_ns for part in parts), stage.totals.steady_items
        if not items:  # all its work went into the first batch
            ns, items = sum(part.sums.self_ns for part in parts), stage.totals.sums.items
        if items:
            costs[stage.name] = Cost(ns / items / 1e6, ns)
    return costs


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option(
    "--per",
    type=click.Choice(["step", "item"]),
    help="The unit. By default a step, if both have a loop.",
)
@click.option(
    "--fail-above",
    "limit",
    type=click.FloatRange(min=0),
    metavar="PCT",
    help="Exit with 1 if a stage that matters is more than PCT percent slower in B.",
)
def command(a: str, b: str, per: str | None, limit: float | None) -> None:
    """Compare profile B with profile A, stage by stage."""
    if limit is not None and math.isnan(limit):
        raise click.UsageError("--fail-above must be a number.")
    old, new = Side(a), Side(b)
    have_steps = old.costs["step"] and new.costs["step"]
    if per == "step" and not have_steps:
        raise ValueError(f"{b if old.costs['step'] else a} has too few steps; try --per item")
    per = per or ("step" if have_steps else "item")
    before, after = old.costs[per], new.costs[per]
    if limit is not None and not (before.keys() & after.keys()) - {TOTAL}:
        raise ValueError(f"{a} and {b} have no stage in common")

    rows, failed = [["stage", f"A ms/{per}", f"B ms/{per}", "change", ""]], []
    for name in sorted(after | before, key=TOTAL.__eq__):
        was, now = before.get(name), after.get(name)
        figures = [f"{cost.ms:,.3f}" if cost else "-" for cost in (was, now)]
        if was is None or now is None:
            rows.append([name, *figures, "-", "only in A" if was else "only in B"])
            continue
        change = 100 * (now.ms / was.ms - 1) if was.ms else math.inf if now.ms else 0.0
        remark = ""
        if limit is not None and change > limit:
            growth_ns = now.run_ns * (1 - was.ms / now.ms)
            remark = "negligible"
            if now.run_ns >= new.negligible_ns and growth_ns >= LEAST_GROWTH_NS:
                remark = "◀ slower"
                failed.append(f"{name} ({change:+,.0f}%)")
        rows.append([name, *figures, f"{change:+,.1f}%", remark])
    click.echo(table(rows, left=(0, 4)))
    if failed:
        say(f"more than {limit:g}% slower: {', '.join(failed)}")
        raise click.exceptions.Exit(1)
