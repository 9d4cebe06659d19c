"""Makes a new task of the work that an ended one has not done."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from worker import clock
from worker.client.early_checks import foreseen_warnings, judging_settings
from worker.client.names import request_name
from worker.client.submitting import Checked, enqueue
from worker.client.view import TaskView
from worker.contracts.artifacts import Artifacts
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.dataset import DATASET, Dataset
from worker.model.history import JobHistory
from worker.model.jobs import JobState
from worker.model.request import LOCAL, ResubmitRequest, TaskRequest, task_name
from worker.model.states import Status
from worker.planning import scratch_artifacts
from worker.services import Services
from worker.store.lumi_report import lumi_report, specs_of
from worker.store.sandbox import sandbox_of

SUFFIX = "_recover"
_BY_LUMIS = ("lumibased", "eventawarelumibased", "automatic")


def recover(
    services: Services, view: TaskView, wish: ResubmitRequest, units_per_job: int | None
) -> tuple[str, tuple[str, ...]]:
    """Return the new task's name, and its warnings."""
    record, stored = view.record, services.artifacts.of(view.record.name)
    _check_can_be_recovered(view)
    request = services.store.request(record.name)
    request = replace(
        _what_is_missing(request, view, stored),
        name=task_name(record.user, request_name(record.name)[: 100 - len(SUFFIX)] + SUFFIX, clock.now()),
        sandbox=sandbox_of(request, record),
        remote_sandbox=None,
        # A front end's is where the old task ran, not where its user wanted it.
        schedd=request.schedd if request.origin == LOCAL else None,
        origin=LOCAL,
        dry_run=False,
        warnings=(),
    )
    request = _as_wished(request, wish, units_per_job)
    settings = judging_settings(services.settings, may_start_a_worker=False)
    with scratch_artifacts() as (artifacts, folder):
        folder.mkdir(exist_ok=True)
        files = [Path(folder, ref) for ref in (request.sandbox, request.data.catalog) if ref]
        for file in files:
            stored.get_file(file.name, file)
        warnings = foreseen_warnings(request, settings, artifacts)
        return enqueue(services, Checked(request, files), record).name, warnings


def _check_can_be_recovered(view: TaskView) -> None:
    record = view.record
    if record.ended and (waiting := [job.id for job in view.jobs.values() if job.node.deliveries]):
        raise Refuse(
            f"The files of {len(waiting)} job(s) are still on their way. Wait for them, or give up their "
            f"transfers with `taskworker kill {record.name} --jobids {','.join(waiting)} --transfers --wait`."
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
    if any(round_.adopted and not round_.token for round_ in record.rounds):
        raise Refuse("The task ran in a DAG whose results we cannot read, so what it lacks is not known.")


def _what_is_missing(request: TaskRequest, view: TaskView, artifacts: Artifacts) -> TaskRequest:
    data, jobs = request.data, [job for job in view.jobs.values() if job.round.stage != "probe"]
    unfinished = [job for job in jobs if job.state is not JobState.FINISHED]
    algorithm = "" if request.jobs else data.splitting.lower()
    if len(unfinished) == len(jobs):
        return request
    if algorithm in _BY_LUMIS:
        if missing := lumi_report(request, view.record, view.jobs, artifacts).missing:
            return replace(request, data=replace(data, lumi_mask=missing, run_ranges=(), total_units=0))
    elif algorithm == "filebased":
        if files := _missing_files(request, view, unfinished, artifacts):
            return replace(request, data=replace(data, user_files=files, total_units=0))
    elif view.is_staged:
        raise Refuse(f"Only {data.splitting} splitting itself knows what its stages have left undone.")
    elif unfinished:
        # Split anew, they would count from 1 again, and repeat the seeds and events of finished jobs.
        specs = specs_of(unfinished, artifacts)
        return replace(request, jobs=tuple(specs[job.id] for job in unfinished))
    raise Refuse("There is nothing to recover: the task has done all its work.", "nothing_missing")


def _missing_files(
    request: TaskRequest, view: TaskView, unfinished: list[JobHistory], artifacts: Artifacts
) -> tuple[str, ...]:
    """By whole files, since a lumi can lie in two of which one is done."""
    specs = specs_of(unfinished, artifacts)
    files = [name for job in unfinished for name in specs[job.id].files]
    if request.data.total_units <= 0:
        dataset = artifacts.load(view.record.artifacts[DATASET], Dataset)
        lacking = set(lumi_report(request, view.record, view.jobs, artifacts).missing_files)
        files += [file.lfn for file in dataset.files if file.sites == () and file.lfn in lacking]
    return tuple(dict.fromkeys(files))


def _as_wished(request: TaskRequest, wish: ResubmitRequest, units_per_job: int | None) -> TaskRequest:
    if units_per_job is not None and request.jobs:
        raise Refuse("These jobs keep their numbers and their work, so unitsPerJob cannot be changed.")
    asked, sites = (
        _given(wish, "memory_mb", "runtime_min", "priority"),
        _given(wish, "whitelist", "blacklist"),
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


def _given(wish: ResubmitRequest, *fields: str) -> Mapping[str, Any]:
    return {field: value for field in fields if (value := getattr(wish, field)) is not None}
