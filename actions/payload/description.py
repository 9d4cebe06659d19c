"""Writes task.json."""

import re
import shlex
from functools import cache
from pathlib import PurePosixPath
from typing import Any

import msgspec

from actions.payload.destination import destination
from worker.api import LOCAL, Context, JobSpec, Payload, Refuse, TaskRequest, fields_of, quoted
from worker.model.reported_files import output_kinds
from worker.settings.core import JobSettings
from worker.settings.stageout import StageOutSettings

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
