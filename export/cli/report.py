"""`pipespan report`."""

from __future__ import annotations

import dataclasses
import json

import click

from export.cli.sources import open_profile, profiles_argument


@click.command("report")
@profiles_argument
@click.option("--json", "as_json", is_flag=True, help="The diagnosis and every stage, as JSON.")
def command(paths: tuple[str, ...], as_json: bool) -> None:
    """Say whether the loop is starved, and by what."""
    prof = open_profile(paths)
    if not as_json:
        click.echo(prof.report())
        return
    diagnosis = prof.diagnose()
    answer = diagnosis.to_dict()
    answer["history"] = [dataclasses.asdict(window) for window in diagnosis.history()]
    # The diagnosis knows only the stages of its own loop.
    in_loop = {stage["name"]: stage for stage in answer["stages"]}
    unknown = {"ms_per_step": None, "share_of_wait": None}
    answer["stages"] = [
        dataclasses.asdict(row) | in_loop.get(row.name, unknown) for row in prof.stages()
    ]
    click.echo(json.dumps(answer, indent=2))
