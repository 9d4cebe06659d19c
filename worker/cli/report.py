"""`taskworker report`."""

import json
from contextlib import suppress
from pathlib import Path

import click

from worker.cli.common import FOLDER, CrabStyleCommand, json_option, note, reading, say
from worker.cli.many import ChosenTasks, Outcome, for_each, for_samples, takes_tasks, whole_or_not
from worker.client.fetch import own_folder
from worker.client.names import is_campaign
from worker.errors import Refuse
from worker.model.ledger import LumiReport
from worker.model.lumis import count
from worker.model.request import TASK_NAME
from worker.model.work import lumis_of

PROCESSED, MISSING, MISSING_FILES = "processedLumis.json", "missingLumis.json", "missingFiles.txt"
EXCLUDED, EXCLUDED_FILES = "excludedLumis.json", "excludedFiles.txt"
TO_PROCESS = "lumisToProcess.json"
FOR_CRAB = (TO_PROCESS, "notFinishedLumis.json", "failedLumis.json")
OWNER = ".report_of"


@click.command(cls=CrabStyleCommand)
@takes_tasks
@click.option("--out", "--outputdir", type=FOLDER, help="The folder to write to. By default the current one.")
@click.option(
    "--recovery",
    type=click.Choice(["notFinished", "failed"]),
    help="With failed, only the work of failed jobs counts as missing.",
)
@json_option
def report(chosen: ChosenTasks, out: Path | None, recovery: str | None, as_json: bool) -> None:
    """Write the processed and the missing lumis as mask files.

    The mask of the missing lumis can be the lumiMask of a task that does the rest.
    """
    with reading() as client:

        def act(name: str, into: Path | None = None) -> Outcome:
            if is_campaign(name):
                done = for_samples(
                    client, name, lambda s, task: act(task, chosen.folder(out, name, client) / s)
                )
                return whole_or_not(done, as_json=as_json)
            status = client.status(name).status
            found = client.report(name, only_failed=recovery == "failed")
            written = _write(found, name, into or chosen.folder(out, name, client))
            if chosen.project_folder(name, client):
                written += _write_texts(_as_crab_has_them(found, recovery), written[0].parent, name)
            if not as_json:
                say(f"{name} is {status}; {found.finished_jobs:,} of {found.jobs:,} jobs have finished.")
                _print(found, written)
            return Outcome(found, {"name": name, "status": status, **_as_json(found, written)})

        names = chosen.first_tasks(client, lambda record: bool(record.counts))
        for_each(names, act, many=chosen.many, as_json=as_json)


def _as_json(found: LumiReport, written: list[Path]) -> dict[str, object]:
    return {
        "processed": found.processed,
        "missing": found.missing,
        "processed_lumis": count(found.processed),
        "missing_lumis": None if found.missing is None else count(found.missing),
        "missing_files": found.missing_files,
        "excluded": found.excluded,
        "excluded_files": found.excluded_files,
        "events": found.events,
        "complete": found.complete,
        "recoveries": found.recoveries,
        "written": [str(path) for path in written],
    }


def _print(found: LumiReport, written: list[Path]) -> None:
    missing = "unknown, as the input's lumis were not looked up"
    if found.missing is not None:
        missing = f"{count(found.missing):,}"
    if found.recoveries:
        say(f"This includes the work of {', '.join(found.recoveries)}.")
    if found.events:
        say(f"Events read:      {found.events:,}")
    say(f"Processed lumis:  {count(found.processed):,}")
    say(f"Missing lumis:    {missing}")
    say(f"Unfinished files: {len(found.missing_files):,}")
    if found.excluded_files:
        say(f"Excluded files:   {len(found.excluded_files):,}")
    say(f"Wrote {', '.join(map(str, written))}")
    say(found.verdict)


def _move_aside(folder: Path, task: str) -> None:
    """Move another task's report into a subfolder, since scripts expect the new one in `folder` itself."""
    other = (folder / OWNER).read_text(errors="replace") if (folder / OWNER).is_file() else task
    if other != task and TASK_NAME.fullmatch(other):
        aside = own_folder(folder, other)
        aside.mkdir(exist_ok=True)
        for name in (PROCESSED, MISSING, MISSING_FILES, EXCLUDED, EXCLUDED_FILES, *FOR_CRAB):
            with suppress(FileNotFoundError):
                (folder / name).replace(aside / name)
        note(f"The report of {other} is now in {aside}.")
    (folder / OWNER).write_text(task)


def _write(found: LumiReport, task: str, folder: Path) -> list[Path]:
    texts = {
        PROCESSED: json.dumps(found.processed) + "\n",
        MISSING: None if found.missing is None else json.dumps(found.missing) + "\n",
        MISSING_FILES: "".join(f"{name}\n" for name in found.missing_files),
        EXCLUDED: json.dumps(found.excluded) + "\n" if found.excluded else None,
        EXCLUDED_FILES: "".join(f"{name}\n" for name in found.excluded_files) or None,
    }
    return _write_texts(texts, folder, task)


def _as_crab_has_them(found: LumiReport, recovery: str | None) -> dict[str, str | None]:
    """CRAB writes no empty mask, so scripts take the lack of notFinishedLumis.json for success."""
    masks = {
        f"{recovery or 'notFinished'}Lumis.json": found.missing,
        TO_PROCESS: lumis_of(found.ledger.selected),
    }
    return {name: json.dumps(mask) + "\n" if mask else None for name, mask in masks.items()}


def _write_texts(texts: dict[str, str | None], folder: Path, task: str) -> list[Path]:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        _move_aside(folder, task)
        for name, text in texts.items():
            if text is None:
                # A file from an earlier report would be mistaken for part of this one.
                (folder / name).unlink(missing_ok=True)
            else:
                (folder / name).write_text(text, encoding="utf-8")
    except OSError as error:
        raise Refuse(f"The report cannot be written to {error.filename}: {error.strerror}.") from None
    return [folder / name for name, text in texts.items() if text is not None]
