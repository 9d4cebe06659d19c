"""taskworker report."""

import json
from pathlib import Path

import click

from worker.cli.common import FOLDER, json_option, print_json, reading, say
from worker.errors import Refuse
from worker.model.history import job_histories
from worker.model.lumis import count
from worker.store.lumi_report import LumiReport, lumi_report

PROCESSED, MISSING, MISSING_FILES = "processedLumis.json", "missingLumis.json", "missingFiles.txt"


@click.command()
@click.argument("name")
@click.option("--out", type=FOLDER, default=".", help="The folder to write to. By default the current one.")
@json_option
def report(name: str, out: Path, as_json: bool) -> None:
    """Write the processed and the missing lumis as mask files.

    The mask of the missing lumis can be the lumiMask of a task that does the rest.
    """
    with reading() as services:
        record, nodes = services.store.snapshot(name)
        request = services.store.request(name)
        found = lumi_report(request, record, job_histories(record, nodes), services.artifacts.of(name))
    written = _write(found, out)
    if as_json:
        whole = {
            "name": name,
            "status": record.status,
            "processed": found.processed,
            "missing": found.missing,
            "processed_lumis": count(found.processed),
            "missing_lumis": None if found.missing is None else count(found.missing),
            "missing_files": found.missing_files,
            "events": found.events,
            "written": [str(path) for path in written],
        }
        print_json(whole)
        return
    missing = "unknown, as the input's lumis were not looked up"
    if found.missing is not None:
        missing = f"{count(found.missing):,}"
    say(f"{name} is {record.status}; {found.finished_jobs:,} of {found.jobs:,} jobs have finished.")
    if found.events:
        say(f"Events read:      {found.events:,}")
    say(f"Processed lumis:  {count(found.processed):,}")
    say(f"Missing lumis:    {missing}")
    say(f"Unfinished files: {len(found.missing_files):,}")
    say(f"Wrote {', '.join(map(str, written))}")


def _write(found: LumiReport, folder: Path) -> list[Path]:
    texts = {
        PROCESSED: json.dumps(found.processed) + "\n",
        MISSING: None if found.missing is None else json.dumps(found.missing) + "\n",
        MISSING_FILES: "".join(f"{name}\n" for name in found.missing_files),
    }
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in texts.items():
            if text is None:
                # One from an earlier report would pass for this task's.
                (folder / name).unlink(missing_ok=True)
            else:
                (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refuse(f"The report cannot be written to {error.filename}: {error.strerror}.") from None
    return [folder / name for name, text in texts.items() if text is not None]
