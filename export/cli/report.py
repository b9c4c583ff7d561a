"""`pipespan report`."""

from __future__ import annotations

import dataclasses
import json
from collections.abc import Iterator
from typing import Any

import click

from export.cli.messages import say
from export.cli.sources import open_profile, profiles_argument
from instrument import Profile
from instrument.diagnosis import thresholds
from instrument.diagnosis.findings import AFFECTS
from instrument.diagnosis.report import text_of
from instrument.diagnosis.results import Diagnosis, Loop


def _conditions(context: click.Context, option: object, values: tuple[str, ...]) -> list[str]:
    named = [each.strip() for value in values for each in value.split(",")]
    for each in named:
        if each not in ("starved", "data", *AFFECTS):
            kinds = ", ".join(sorted(AFFECTS))
            raise click.BadParameter(f"{each!r} is not starved, data or one of these: {kinds}.")
    return named


@click.command("report")
@profiles_argument
@click.option("--json", "as_json", is_flag=True, help="The diagnosis and every stage, as JSON.")
@click.option(
    "--fail-on",
    "conditions",
    multiple=True,
    callback=_conditions,
    metavar="WHAT",
    help="Exit with 1 for `starved`, for wrong `data`, or for a finding's kind. May be repeated.",
)
def command(paths: tuple[str, ...], as_json: bool, conditions: list[str]) -> None:
    """Say whether the loop is starved, and by what."""
    prof = open_profile(paths)
    diagnosis = Diagnosis(capture := prof.capture())
    if as_json:
        click.echo(json.dumps(_as_json(diagnosis, prof), indent=2))
    else:
        click.echo(text_of(diagnosis, capture))
    if met := list(dict.fromkeys(_met(diagnosis, conditions))):
        say(f"failed on {', '.join(met)}")
        raise click.exceptions.Exit(1)
    # A gate must not pass what it could not look at.
    if (conditions and not diagnosis.loops) or (
        "starved" in conditions and not diagnosis.enough_data
    ):
        raise ValueError(f"--fail-on cannot judge this profile. {diagnosis.why_no_verdict}")


def _met(diagnosis: Diagnosis, conditions: list[str]) -> Iterator[str]:
    for each in diagnosis.findings if conditions else ():
        if each.kind in conditions or each.affects in conditions:
            yield each.kind
    for loop in _starved(diagnosis) if "starved" in conditions else ():
        yield f"starved ({loop.name} waited {loop.wait_fraction:.0%})"


def _starved(diagnosis: Diagnosis) -> list[Loop]:
    """A brief validation loop nearly always waits, which must not fail every run."""
    least = thresholds.STARVED_ABOVE * sum(loop.steady_ns for loop in diagnosis.loops)
    starved = [loop for loop in diagnosis.loops if loop.starved]
    return starved if diagnosis.starved or sum(e.wait_ns for e in starved) > least else []


def _as_json(diagnosis: Diagnosis, prof: Profile) -> dict[str, Any]:
    answer = diagnosis.to_dict()
    answer["history"] = [dataclasses.asdict(window) for window in diagnosis.history()]
    # The diagnosis knows only the stages of its own loop.
    in_loop = {stage["name"]: stage for stage in answer["stages"]}
    unknown = dict.fromkeys(
        ("ms_per_step", "share_of_wait", "workers", "call_p50_ns", "call_max_ns")
    )
    answer["stages"] = [
        dataclasses.asdict(row) | in_loop.get(row.name, unknown) for row in prof.stages()
    ]
    return answer
