"""Lists the accepted outputs of a task and its recoveries, and checks that they are still there."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import PurePosixPath

from worker.engine.outcome import remedy, update_from_ledger
from worker.model import work as works
from worker.model.base import LumiRanges
from worker.model.chain import made_from
from worker.model.job_report import FileKind, OutputFile, ReturnedFile
from worker.model.ledger import Accepted, Ledger
from worker.model.outputs import of_recovery
from worker.model.request import LOCAL
from worker.results.output_folder import lost_folder, problems_of
from worker.results.stored_outputs import Presence, StoredOutputs
from worker.services import Services
from worker.store.ledger import ledger_of
from worker.store.recoveries import first_task
from worker.store.results import DamagedResult, stored_contents, unlike_report

IN_THE_STORE = "artifact store"
_SOME_LOST = "The data is not whole: some outputs are lost."
_STORED_IN_FORMAT_1 = re.compile(r"Stored at \S+ in (\S+): (.*)")
"""A job of format 1 named its stored files only in this message. Later jobs list them in their report."""


@dataclass(frozen=True)
class Output:
    """A file that an accepted attempt has made."""

    task: str
    job: str
    name: str
    """As `getoutput` writes it, or as it is called at the storage site."""
    location: str
    """Where it is at the storage site, or "artifact store" for a file that `getoutput` fetches."""
    size: int | None
    adler32: str | None
    """`size` and `adler32` are None only for a file that a job of format 1 wrote to a storage site."""
    events: int | None
    """The events in the file if cmsRun reports them, otherwise the events that the job has read."""
    lumis: LumiRanges
    inputs: list[str]
    """The files that it was made from."""
    version: int
    """The version of the user's script and files: 1 as submitted, and one more for each --send-files."""
    merged: list[str] = field(default_factory=list)
    """For a merged file: the names of the files in it. `events`, `lumis` and `inputs` are theirs together."""


@dataclass(frozen=True)
class Missing:
    """Input that is in no accepted output."""

    file: str | None
    """None for generated events, and for a job without input."""
    lumis: LumiRanges | None
    """None for all of a file whose lumis are not known."""
    job: str | None
    """The last job that was given it, or its first part."""


@dataclass(frozen=True)
class Outputs:
    """The outputs of a task and its recoveries."""

    complete: bool
    """Whether they hold all the selected input, once."""
    missing: list[Missing]
    outputs: list[Output]
    verdict: str
    """The same in words, with what to type."""
    problems: list[str] = field(default_factory=list)
    """Outputs that were found lost or damaged, or could not be checked."""
    excluded: list[str] = field(default_factory=list)
    """The input files that the user has excluded. They do not count as missing."""
    notices: list[str] = field(default_factory=list)
    """When Rucio may delete the outputs, and how to keep them longer."""


def family_of(services: Services, name: str) -> tuple[Ledger, Ledger]:
    """Return two ledgers: from the first task of this one's chain of recoveries on, and from this task on."""
    whole = ledger_of(services, first_task(services.store, services.store.require(name)))
    names = [task.record.name for task in whole.tasks]
    if name not in names:  # the recovery has been refused meanwhile
        whole, names = ledger_of(services, name), [name]
    return whole, whole.from_task(names.index(name))


def fetched_name(family: Ledger, attempt: Accepted, name: str) -> str:
    """A recovery numbers its jobs anew. Where an earlier task has that number, a name gets "_recoverN"."""
    if attempt.task.request.output.folder:  # The job has named its files so.
        return name
    index, job_id = family.tasks.index(attempt.task), attempt.job.id
    if not any(job_id in task.jobs and task.jobs[job_id].once_succeeded for task in family.tasks[:index]):
        return name
    return of_recovery(name, index)


def stored_files(attempt: Accepted) -> list[OutputFile]:
    return [file for file in attempt.report.outputs if file.kind is not FileKind.LOG]


def stored_names(attempt: Accepted) -> list[str]:
    """Return the LFNs of the outputs that an attempt has written to a storage site."""
    if attempt.report.outputs or attempt.report.returned is not None:
        return [file.lfn for file in stored_files(attempt)]
    said = _STORED_IN_FORMAT_1.match(attempt.attempt.message)
    return [said[1] + name for name in said[2].split(", ")] if said else []


def chosen_attempts(ledger: Ledger, ids: Sequence[str]) -> list[Accepted]:
    """Return the accepted attempts of these jobs of the ledger's first task. With no ids, return all."""
    own = ledger.tasks[0].accepted
    return [own[job_id] for job_id in ids if job_id in own] if ids else ledger.accepted


def verdict_and_remedy(ledger: Ledger) -> str:
    """Say whether the data is whole, and what to type if it is not."""
    return f"{ledger.verdict()} {remedy(ledger)}".strip()


def lost_outputs_verdict(name: str) -> str:
    """The verdict for a task whose ledger still counts outputs that have turned out to be lost."""
    return f"{_SOME_LOST} After `taskworker outputs {name} --verify`, their jobs can be resubmitted."


def outputs_of(services: Services, name: str, *, verify: bool = False) -> Outputs:
    verified = _verify(services, name) if verify else None
    return outputs_in(services, *family_of(services, name), verified)


def outputs_in(
    services: Services, family: Ledger, ledger: Ledger, verified: tuple[list[str], bool] | None = None
) -> Outputs:
    """The two ledgers are those of `family_of`."""
    problems, is_damaged = verified or ([], False)
    outputs = []
    places = {task: StoredOutputs(services, task.request) for task in ledger.tasks}
    for attempt in ledger.accepted:
        try:
            outputs += _listed(services, family, attempt, places[attempt.task])
        except DamagedResult as error:
            problems.append(f"The result of job {_job_label(attempt)} is lost or damaged: {error}.")
            is_damaged = True
    problems += problems_of(family)
    verdict = verdict_and_remedy(ledger)
    if is_damaged:
        verdict = _SOME_LOST if verified else lost_outputs_verdict(ledger.tasks[0].record.name)
    elif lost_folder(family):
        verdict, is_damaged = "The outputs cannot be found.", True
    excluded = [name for one in ledger.with_sources for name in works.files_of(one.excluded)]
    notices = [task.record.rule_notice for task in ledger.tasks if task.record.output_rules]
    is_whole = ledger.complete and not is_damaged
    return Outputs(is_whole, _missing(ledger), outputs, verdict, problems, excluded, notices)


def _listed(services: Services, family: Ledger, attempt: Accepted, stored: StoredOutputs) -> list[Output]:
    inputs, lumis, counted = made_from(attempt)
    lumis = lumis or attempt.report.lumis or {}
    parts = attempt.spec.files if attempt.task.request.payload.merge else ()
    merged = [name.partition("/")[2] for name in parts if works.Source(name) in attempt.read]
    task, version = attempt.task.record.name, family.version_of(attempt)

    def output(name: str, location: str, file: OutputFile | ReturnedFile | None) -> Output:
        is_counted = file is not None and (file.events or file.lumis)
        events = file.events if file and is_counted else counted
        size, adler32 = (file.size, file.adler32) if file else (None, None)
        return Output(
            task, attempt.job.id, name, location, size, adler32, events, lumis, inputs, version, merged
        )

    returned, files = _returned(services, attempt), stored_files(attempt)
    return [
        *(output(fetched_name(family, attempt, file.name), IN_THE_STORE, file) for file in returned),
        *(output(PurePosixPath(file.lfn).name, stored.location(file), file) for file in files),
        *(output(PurePosixPath(lfn).name, lfn, None) for lfn in stored_names(attempt) if not files),
    ]


def _returned(services: Services, attempt: Accepted) -> list[ReturnedFile]:
    """Return the files that came back through the schedd. Up to format 2, only the archive lists them."""
    if attempt.report.returned is not None or not attempt.attempt.result:
        return list(attempt.report.returned or ())
    found = stored_contents(services.artifacts.of(attempt.task.record.name), attempt.attempt.result)
    return [ReturnedFile(name=name, size=size, adler32=adler32) for name, (size, adler32) in found.items()]


def _missing(ledger: Ledger) -> list[Missing]:
    owed = (item for task in ledger.tasks for item in reversed(ledger.owed(task).items()))
    jobs = {source: job_id for job_id, work in owed for source in work}
    own = [
        Missing(source.file or None, None if lumis == works.WHOLE else lumis, jobs.get(source))
        for source, lumis in ledger.missing.items()
    ]
    earlier = _missing(ledger.tasks[0].source) if ledger.tasks[0].source else []
    return [*own, *(dataclasses.replace(part, job=None) for part in earlier)]


def _verify(services: Services, name: str) -> tuple[list[str], bool]:
    """Fail each job with a lost output. Return the problems, and whether the ledger still counts such a job.

    Jobs of a front end's task are not failed: crabserver keeps a file's first checksum, so a rerun would not
    match it.
    """
    problems: list[str] = []
    ledger, still_counts = ledger_of(services, name), False
    for index, task in enumerate(ledger.tasks):
        gone, is_local = {}, task.record.origin == LOCAL
        with StoredOutputs(services, task.request) as stored:
            for job_id, attempt in task.accepted.items():
                if why := _why_gone(services, attempt) or _why_gone_from_storage(attempt, stored, problems):
                    gone[job_id] = why
                    problems.append(f"Job {_job_label(attempt)}{' now counts as failed' * is_local}: {why}.")
        update_from_ledger(services, ledger.from_task(index), gone if is_local else {})
        still_counts |= bool(gone) and not is_local
    return problems, still_counts


def _why_gone(services: Services, attempt: Accepted) -> str | None:
    if attempt.report.all_at_storage or not attempt.attempt.result:
        return None
    try:
        found = stored_contents(services.artifacts.of(attempt.task.record.name), attempt.attempt.result)
    except DamagedResult as error:
        return f"its result has since been lost or damaged: {error}"
    return unlike_report(found, attempt.report)


def _why_gone_from_storage(attempt: Accepted, stored: StoredOutputs, problems: list[str]) -> str | None:
    """A file that cannot be checked is added to `problems`, and does not count as gone."""
    for file in stored_files(attempt):
        checked = stored.check(file)
        if checked.presence is Presence.UNKNOWN:
            problems.append(f"{file.lfn} could not be checked: {checked.reason}.")
        elif checked.presence is not Presence.PRESENT:
            return f"its output {file.lfn} is {checked.presence}: {checked.reason}"
    if stored_names(attempt) and not stored_files(attempt):
        problems.append(f"The outputs of job {_job_label(attempt)} have no checksum to be checked against.")
    return None


def _job_label(attempt: Accepted) -> str:
    return f"{attempt.job.id} of {attempt.task.record.name}"
