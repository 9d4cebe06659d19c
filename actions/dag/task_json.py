"""Builds task.json: what the job wrapper must know of the task, and where the outputs go."""

import re
import shlex
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import msgspec

from worker.api import LOCAL, Context, JobSpec, Payload, Refuse, TaskRequest, fields_of, quoted, replace
from worker.contracts.registry import DELIVERIES
from worker.model.outputs import (
    CLAIMS,
    claim_of,
    output_kinds,
    rucio_destination,
    task_folder,
    temporary_folder,
    temporary_sites_artifact,
    through_rucio,
)
from worker.model.request import OutputFolder
from worker.settings.core import JobSettings
from worker.settings.stageout import StageOutSettings
from worker.sites.storage import check_site, folder_url, permitted_root, temporary_places
from worker.store.task_jobs import jobs_of_round

_CRAB_ARGUMENT = re.compile(r'[\w+.,:?/"-]+ ?= ?[\w=.,:?/"()-]+', re.ASCII)
"""The only form of scriptArgs that crabserver accepts."""


def task_description(context: Context) -> dict[str, Any]:
    """Return all that the wrapper needs to know of the task. Needs no server."""
    request, settings = context.request, context.settings.stageout
    payload = request.payload
    outputs = list(dict.fromkeys(_inside(name, "The output file") for name in payload.all_outputs))
    if any("\0" in argument for argument in payload.script_args):
        raise Refuse("scriptArgs holds a NUL character, which no program can be given.")
    return {
        "name": request.name,
        "script": payload.script and _inside(payload.script, "The script"),
        "script_args": _script_words(payload),
        "scram_arch": payload.scram_arch,
        "token": _token(payload, context.settings.jobs),
        "outputs": outputs,
        "kinds": output_kinds(payload),
        "transfer_outputs": request.output.transfer_outputs,
        "cmssw": _cmssw(request, settings),
        "stageout": destination(context, outputs if request.output.transfer_outputs else []),
        "input_transfer": _transfer_settings(context) if request.data.input_task else None,
        "merge": payload.merge and {"commands": payload.merge.commands},
        "shared_disk": _shared_disk(context),
        "max_log_kb": settings.max_log_kb,
        "max_returned_mb": settings.max_returned_mb,
        **_model_defaults(),
    }


@cache
def _model_defaults() -> dict[str, Any]:
    """Return JobSpec's defaults. The jobs file leaves them out, and the wrapper cannot import JobSpec."""
    return {
        "job_defaults": _defaults(JobSpec),
        "part_defaults": {
            name: _defaults(next(option for option in kind.__args__ if fields_of(option)))
            for name, kind in fields_of(JobSpec).items()
            if fields_of(kind)
        },
    }


def _shared_disk(context: Context) -> object:
    shared = context.request.shared_disk
    if not (shared and context.settings.uses_existing_pool):
        return None
    return {
        **msgspec.structs.asdict(shared),
        "python": shared.python and msgspec.structs.asdict(shared.python),
    }


def _script_words(payload: Payload) -> list[str]:
    """Split arguments of CRAB's form as CRAB's shell does: at spaces, and without their quotes."""
    words = []
    for argument in payload.script_args:
        as_in_crab = payload.release and _CRAB_ARGUMENT.fullmatch(argument) and argument.count('"') % 2 == 0
        words += shlex.split(argument) if as_in_crab else [argument]
    return words


def _token(payload: Payload, jobs: JobSettings) -> dict[str, object] | None:
    series = re.match(r"CMSSW_([0-9]{1,9})_", payload.release or "")
    if not jobs.token_service or (series and int(series[1]) < jobs.token_min_release):
        return None
    return {"service": jobs.token_service, "sites": jobs.token_sites}


def _cmssw(request: TaskRequest, settings: StageOutSettings) -> dict[str, object] | None:
    payload = request.payload
    if not payload.release:
        return None
    if not re.fullmatch("CMSSW_[A-Za-z0-9_-]+", payload.release):
        raise Refuse(f"The release {quoted(payload.release)} is not a name such as CMSSW_14_0_7.")
    return {
        "release": payload.release,
        "scram_arch": payload.scram_arch,
        "setup": settings.cms_setup,
        "lhe": (payload.generator or "").lower() == "lhe",
        "events_per_lumi": request.data.events_per_lumi,
        "one_event_mode": payload.one_event_mode,
        "publish": request.output.publish and request.output.transfer_outputs and request.origin != LOCAL,
    }


def _inside(name: str, what: str) -> str:
    path = PurePosixPath(name)
    if path.is_absolute() or ".." in path.parts or not path.parts or not name.isprintable():
        raise Refuse(f"{what} {quoted(name)} must be a file name within the job's folder.")
    return str(path)


def _defaults(kind: type[msgspec.Struct]) -> dict[str, object]:
    return {
        field.encode_name: field.default_factory() if callable(field.default_factory) else field.default
        for field in msgspec.structs.fields(kind)
        if not field.required
    }


def destination(context: Context, outputs: list[str]) -> dict[str, object] | None:
    request, settings = context.request, context.settings.stageout
    output = request.output
    if not output.destination or not (outputs or output.save_logs):
        return None
    if output.folder:
        return {**_transfer_settings(context), **_in_folder(context, output.folder, outputs)}
    if not settings.has_storage:
        # Only a first round is refused. A later round returns its outputs through the schedd, like the first.
        if not context.settings.is_personal and not context.round.number:
            raise Refuse(
                f"storageSite {quoted(output.destination)} cannot be served, because this TaskWorker is set "
                "up with no storage sites. Its operator can add them in stageout.endpoints or "
                "stageout.siteconf. Without a storageSite, outputs come back for `taskworker getoutput`."
            )
        warning = (
            f"Nothing is sent to {output.destination}, because this TaskWorker is set up with no storage "
            "sites. Outputs and logs come back through the schedd; `taskworker getoutput` fetches them."
        )
        context.task.update(lambda record: record.with_warnings([warning]))
        return None
    lfn = task_folder(request, outputs)
    where: dict[str, object]
    if through_rucio(request):
        where = {"url": None, "temporary": _temporary_storage(context, rucio_destination(request))}
    else:
        check_site(output.destination, settings)
        where = {"url": folder_url(output.destination, lfn, settings), "temporary": None}
    return {**_transfer_settings(context), "lfn": lfn, "folder": None, **where}


def _in_folder(context: Context, folder: OutputFolder, outputs: list[str]) -> dict[str, object]:
    """The paths are only passed on to the nodes."""
    for name in outputs:
        if name.startswith(CLAIMS):
            raise Refuse(f"The output file {quoted(name)} has a name that is reserved in the task's folder.")
    return {
        "url": None,
        "command": (),
        "folder": {
            "path": folder.path,
            "claim": claim_of(folder),
            "recovery": folder.recovery,
            "within": permitted_root(context.request, context.settings),
        },
    }


def _transfer_settings(context: Context) -> dict[str, object]:
    output, settings = context.request.output, context.settings.stageout
    return {
        "site": output.destination,
        "save_logs": output.save_logs,
        "command": settings.command,
        "rename_command": settings.rename_command,
        "remove_command": settings.remove_command,
        "timeout_s": settings.timeout_s,
        "stall_s": settings.stall_s,
        "retries": settings.retries,
        "retry_pause_s": settings.retry_pause_s,
        "token_domains": settings.token_domains,
    }


def _temporary_storage(context: Context, site: str) -> dict[str, object]:
    request = context.request
    deliveries = context.services.hooks(DELIVERIES).values()
    if not any(delivery.moves_files and delivery.applies(request) for delivery in deliveries):
        raise Refuse(
            f"outLFNDirBase {quoted(request.output.lfn_base or '')} asks for transfers by Rucio, "
            "for which this TaskWorker is not set up. Choose a folder outside the rucio area."
        )
    lfn = temporary_folder(request)
    places = temporary_places(site, lfn, context.settings.stageout)
    # Stored with the round, because the jobs' reports are checked against it even if the settings change.
    temporary_sites = {name: temporary_site for name, (temporary_site, _) in places.items()}
    noted = {temporary_sites_artifact(context.round.number): context.artifacts.save(temporary_sites)}
    context.task.update(lambda record: replace(record, artifacts={**record.artifacts, **noted}))
    jobs = jobs_of_round(context) if context.round.number else ()
    return {
        "lfn": lfn,
        "places": places,
        # These jobs have succeeded before, so Rucio may have registered their files. They need new names.
        "again": [
            job.id
            for job in jobs
            if any(attempt.exit_code == 0 for _, node in job.parts for attempt in node.attempts)
        ],
    }
