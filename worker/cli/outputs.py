"""`taskworker outputs`."""

from dataclasses import asdict

import click

from worker.cli.common import json_option, note, reading, say, table
from worker.cli.many import Chosen, Outcome, for_each, takes_tasks
from worker.cli.spelling import Lenient
from worker.client.outputs import Outputs
from worker.model.lumis import count


@click.command(cls=Lenient)
@takes_tasks
@click.option("--verify", is_flag=True, help="Check each output. A job whose output is gone becomes failed.")
@json_option
def outputs(chosen: Chosen, verify: bool, as_json: bool) -> None:
    """List the outputs of a task and its recoveries, and say whether the data is whole.

    The exit status is 1 if it is not.
    """
    with reading() as client:

        def act(name: str) -> Outcome:
            found = client.outputs(name, verify=verify)
            for problem in found.problems:
                note(f"Warning: {problem}")
            if not as_json:
                say("\n".join([*[f"=== {name}"] * chosen.many, *_lines(found, name)]))
            is_sound = found.complete and not found.problems
            return Outcome(found, as_json and {"name": name, **asdict(found)}, int(not is_sound))

        names = chosen.first_tasks(client, lambda record: bool(record.counts))
        for_each(names, act, many=chosen.many, as_json=as_json)


def _lines(found: Outputs, name: str) -> list[str]:
    rows = [
        [
            file.job + ("" if file.task == name else f" of {file.task}"),
            file.name,
            "" if file.size is None else f"{file.size:,}",
            file.adler32 or "",
            "" if file.events is None else f"{file.events:,}",
            f"{count(file.lumis):,}" if file.lumis else "",
            str(len(file.inputs) or ""),
            str(file.version),
            file.location,
        ]
        for file in found.outputs
    ]
    head = ["Job", "Name", "Bytes", "Adler-32", "Events", "Lumis", "Inputs", "Version", "Location"]
    return [table([head, *rows]) if rows else "There is no accepted output.", "", found.verdict]
