"""Makes a new task of the work that an ended one has not done."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from worker import clock
from worker.client.chained import with_merge_command
from worker.client.changed_files import repacked_sandbox
from worker.client.names import request_name
from worker.client.submit import Checked, enqueue, expected_warnings, settings_for_checks
from worker.client.view import TaskView
from worker.engine.outcome import update_from_ledger
from worker.engine.readers import tell_readers
from worker.errors import Refuse
from worker.file_lists import exclusions
from worker.model import work as works
from worker.model.base import replace
from worker.model.dataset import some_of
from worker.model.exclusion import files_fitting
from worker.model.gaps import request_for_missing
from worker.model.job_ids import for_a_command
from worker.model.ledger import Ledger
from worker.model.request import LOCAL, ResubmitRequest, TaskRequest, task_name
from worker.model.states import Status
from worker.planning import scratch_artifacts
from worker.results.output_folder import make_way_for_recovery
from worker.results.outputs import verdict_and_remedy
from worker.services import Services
from worker.store.ledger import ledger_of
from worker.store.recoveries import RECOVERY_SUFFIX
from worker.store.sandbox import sandbox_of


def recover(
    services: Services,
    view: TaskView,
    changes: ResubmitRequest,
    warn: Callable[[str], None],
    *,
    units_per_job: int | None,
    send_files: bool,
    exclude_files: Iterable[str] = (),
    merge_command: str | Iterable[str] | None = None,
) -> str:
    """Return the new task's name."""
    record, stored = view.record, services.artifacts.of(view.record.name)
    _check_can_be_recovered(view)
    services.commands.require_not_recovered(record)
    ledger = update_from_ledger(services, ledger_of(services, record.name))
    request = _what_is_missing(_excluding(ledger, exclude_files, warn), view, warn)
    if merge_command is not None:
        request = with_merge_command(request, merge_command)
    if own := request.output.folder:
        request = replace(
            request, output=replace(request.output, folder=replace(own, recovery=own.recovery + 1))
        )
    stem = request_name(record.name)[: 100 - len(RECOVERY_SUFFIX)]
    settings = settings_for_checks(services.settings, may_start_a_worker=False)
    with scratch_artifacts() as (artifacts, folder):
        folder.mkdir(exist_ok=True)
        repacked = repacked_sandbox(services, record, artifacts, warn, send=send_files)
        request = replace(
            _with_changes(request, changes, units_per_job),
            name=task_name(record.user, stem + RECOVERY_SUFFIX, clock.now()),
            sandbox=repacked or sandbox_of(request, record),
            remote_sandbox=None,
            merge=None,  # The first task's merge covers its recoveries.
            # In a front end's task, `schedd` is where the task ran, and not a choice of its user.
            schedd=request.schedd if request.origin == LOCAL else None,
            origin=LOCAL,
            dry_run=False,
            warnings=(),
        )
        files = [Path(folder, ref) for ref in (request.sandbox, request.data.catalog, request.dataset) if ref]
        for file in files:
            if file.name != repacked:
                stored.get_file(file.name, file)
        for warning in () if request.only_excludes else expected_warnings(request, settings, artifacts):
            warn(warning)
        name = enqueue(services, Checked(request, files), record).name
    tell_readers(services, services.store.require(name))
    if moved := make_way_for_recovery(ledger.tasks[0]):
        warn(moved)
    return name


def _check_can_be_recovered(view: TaskView) -> None:
    record = view.record
    if record.ended and (waiting := [job.id for job in view.jobs.values() if job.node.deliveries]):
        ids = for_a_command(waiting)
        raise Refuse(
            f"The files of {len(waiting)} job(s) are still on their way. Wait for them, or give up their "
            f"transfers with `taskworker kill {record.name} --jobids {ids} --transfers --wait`."
        )
    if not record.ended or not all(job.state.final for job in view.jobs.values()):
        raise Refuse(
            "The task has not ended, so its jobs may yet do what is missing. "
            f"Wait for it, or stop it with `taskworker kill {record.name} --wait`."
        )
    if record.status in (Status.SUBMITFAILED, Status.KILLFAILED):
        again = "resubmit" if record.status is Status.SUBMITFAILED else "kill"
        raise Refuse(f"The task is {record.status}. Use `taskworker {again} {record.name}`.")
    if not view.jobs or record.status in (Status.SUBMITREFUSED, Status.UPLOADED):
        raise Refuse(f"The task is {record.status} and has run no job, so there is nothing to recover.")


def _excluding(ledger: Ledger, typed: Iterable[str], warn: Callable[[str], None]) -> Ledger:
    """Only what is missing can be excluded. What a job has read stays in its output."""
    what = "--excludefiles"
    if not (entries := exclusions(typed, Path, what)):
        return ledger
    sources = (source for source in ledger.selected if not source.job)
    fitting = files_fitting(entries, {source.file for source in sources if source.file}, what)
    named = {name for names in fitting.values() for name in names}
    if not (bad := named.intersection(works.files_of(ledger.missing))):
        raise Refuse(
            f"{what} fits none of the files that are missing, so nothing was recovered. {ledger.verdict()}",
            "excludes_nothing",
        )
    if unused := [entry for entry, names in fitting.items() if not names]:
        warn(f"In {what}, no file of the input fits {some_of(unused, 3)}.")
    if read := named.intersection(works.files_of(ledger.covered)):
        warn(f"What has been read of {some_of(read, 3)} stays in the outputs.")
    ledger = dataclasses.replace(ledger, to_exclude=frozenset(bad))
    if not ledger.selected:
        raise Refuse(f"{what} leaves out all of the task's input.")
    return ledger


def _what_is_missing(ledger: Ledger, view: TaskView, warn: Callable[[str], None]) -> TaskRequest:
    task, name = ledger.tasks[0], view.record.name
    if ledger.doubled or ledger.unselected:
        raise Refuse(f"A recovery cannot mend this. {verdict_and_remedy(ledger)}")
    if task.specs and not (ledger.missing or ledger.to_exclude):
        raise Refuse("There is nothing to recover: the task has done all its work.", "nothing_missing")
    if ids := for_a_command(job_id for job_id in ledger.owed(task) if task.may_have_stored(job_id)):
        danger = f"Job(s) {ids} may have left outputs at the storage site. A recovery would double that data."
        if not view.has_expired:
            raise Refuse(f"{danger} `taskworker resubmit {name} --jobids {ids}` replaces them.")
        warn(f"{danger} `taskworker outputs {name}` lists the files that count.")
    return request_for_missing(ledger)


def _with_changes(request: TaskRequest, changes: ResubmitRequest, units_per_job: int | None) -> TaskRequest:
    if request.only_excludes:
        return request
    if units_per_job is not None and request.jobs:
        raise Refuse("These jobs keep their numbers and their work, so unitsPerJob cannot be changed.")
    asked, sites = (
        _given(changes, "memory_mb", "disk_mb", "runtime_min", "priority"),
        _given(changes, "whitelist", "blacklist"),
    )
    return replace(
        request,
        resources=replace(request.resources, **asked),
        sites=replace(request.sites, **sites),
        data=request.data if units_per_job is None else replace(request.data, units_per_job=units_per_job),
        jobs=tuple(
            replace(job, resources=job.resources and replace(job.resources, **asked, **sites))
            for job in request.jobs
        ),
    )


def _given(changes: ResubmitRequest, *fields: str) -> Mapping[str, Any]:
    return {field: value for field in fields if (value := getattr(changes, field)) is not None}
