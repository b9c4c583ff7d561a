"""`pipespan diff`."""

from __future__ import annotations

import math

import click

from export.cli.messages import say
from export.cli.sources import open_profile
from instrument.base.text import printable, table
from instrument.diagnosis.comparison import Comparison, Row, Side

_REMARKS = {"slower": "◀ slower", "negligible": "negligible", "batch size": "from the batch size"}


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option(
    "--per",
    type=click.Choice(["step", "sample", "item"]),
    help="The unit. By default a step, or a sample if the batch size differs.",
)
@click.option(
    "--fail-above",
    "limit",
    type=click.FloatRange(min=0),
    metavar="PCT",
    help="Exit with 1 if the wait, or a stage that matters, is more than PCT percent longer in B.",
)
def command(a: str, b: str, per: str | None, limit: float | None) -> None:
    """Compare profile B with profile A: each stage, and the loop's wait."""
    if limit is not None and math.isnan(limit):
        raise click.UsageError("--fail-above must be a number.")
    old, new = _side(a), _side(b)
    if per in ("step", "sample") and not (old.loops and new.loops):
        raise ValueError(f"{b if old.loops else a} has too few steps; try --per item")
    if limit is not None and not old.an_item.keys() & new.an_item.keys():
        raise ValueError(f"{a} and {b} have no stage in common")

    comparison = Comparison(old, new, per)
    rows, unit = comparison.rows(), comparison.per
    heading = ["stage", f"A ms/{unit}", f"B ms/{unit}", "change", ""]
    click.echo(table([heading, *(_cells(row, limit) for row in rows)], left=(0, 4)))
    for pair in comparison.resized:
        sizes = f"{pair.sizes[0]:,.4g} in A and {pair.sizes[1]:,.4g} in B"
        click.echo(printable(f"Samples in a step of {pair.new.name}: {sizes}."))
    if limit is None:
        return
    if not comparison.pairs:
        say(f"the wait was not compared: {b if old.loops else a} has too few steps")
    if failed := [row for row in rows if row.judged(limit) == "slower"]:
        named = ", ".join(f"{row.name} ({_change(row, 0)})" for row in failed)
        say(f"more than {limit:g}% slower: {named}")
        raise click.exceptions.Exit(1)


def _side(path: str) -> Side:
    side = Side(open_profile([path]).capture())
    if not side.an_item:
        raise ValueError(f"{path} has no stage that gave an item")
    return side


def _cells(row: Row, limit: float | None) -> list[str]:
    times = ["-" if ns is None else f"{ns / 1e6:,.3f}" for ns in (row.before, row.after)]
    if row.change is None:
        return [row.name, *times, "-", "only in A" if row.after is None else "only in B"]
    verdict = None if limit is None else row.judged(limit)
    return [row.name, *times, _change(row, 1), _REMARKS[verdict] if verdict else ""]


def _change(row: Row, digits: int) -> str:
    return "from 0" if row.change == math.inf else f"{row.change:+,.{digits}f}%"
