"""Turns crabserver's task record, also one in a file, into a TaskRequest or a ResubmitRequest."""

import ast
import json
import re
from collections.abc import Iterator
from typing import Any

from plugins.crabserver.clients import sandbox_too_large
from plugins.crabserver.fields import (
    UNIT_FIELDS,
    Resubmission,
    Submission,
    read_heading,
    read_part,
    unknown_fields,
)
from plugins.crabserver.store import CRABSERVER
from plugins.formats.crab.request import JOB_TYPES, Prepared, request_of
from plugins.formats.crab.schema import Accelerator, CrabFile, Data, Debug, General, JobType, Site, User
from worker.api import (
    LOCAL,
    MB,
    Command,
    Mistakes,
    Refuse,
    ResubmitRequest,
    Submitter,
    TaskFile,
    TaskFormat,
    TaskRequest,
    check_json,
    check_sandbox,
    lumis,
    quoted,
    replace,
)


def task_request(row: dict[str, Any], *, can_publish: bool = False) -> TaskRequest:
    """Translate a SUBMIT record. It holds a CRAB configuration, so it takes the same path as a task file."""
    task = read_part(row, Submission)
    if task.tm_job_type.lower() not in JOB_TYPES:
        raise Refuse(f"tm_job_type must be Analysis or PrivateMC, not {quoted(task.tm_job_type, 40)}.")
    prepared = Prepared(
        release=task.tm_job_sw,
        scram_arch=task.tm_job_arch,
        microarch=task.tm_job_min_microarch,
        edm_outputs=task.tm_edm_outfiles,
        tfile_outputs=task.tm_tfile_outfiles,
        lumi_mask=lumis.mask_from_crabserver(
            list(map(str, task.tm_split_args.runs)), list(task.tm_split_args.lumis)
        ),
        warnings=tuple(_ignored_fields(task, unknown_fields(row))),
        can_publish=can_publish,
    )
    user, mistakes = Submitter(name=task.tm_username, dn=task.tm_user_dn, vo=task.tm_user_vo), Mistakes()
    request = request_of(_configuration(task), task.tm_taskname, user, prepared, mistakes)
    mistakes.refuse()
    return replace(
        request, remote_sandbox=task.tm_user_sandbox, dry_run=task.flag("tm_dry_run"), origin=CRABSERVER
    )


def resubmit_request(row: dict[str, Any]) -> ResubmitRequest:
    asked = read_part(row, Resubmission)
    if asked.resubmit_publication:
        raise Refuse("crabserver itself resubmits publications: use `crab resubmit --publication`.")
    # crabserver fills the values that the user left out from the first submission. Applying those would undo
    # a limit that has been raised since, and the job would fail in the same way again.
    memory, runtime = asked.resubmit_maxmemory, asked.resubmit_maxjobruntime
    return ResubmitRequest(
        job_ids=tuple(map(str, asked.resubmit_jobids)),
        memory_mb=None if memory == asked.tm_maxmemory else memory,
        runtime_min=None if runtime == asked.tm_maxjobruntime else runtime,
        priority=asked.resubmit_priority,
        whitelist=asked.resubmit_site_whitelist,
        blacklist=asked.resubmit_site_blacklist,
    )


def _configuration(task: Submission) -> CrabFile:
    return CrabFile(
        general=General(
            transferOutputs=task.flag("tm_transfer_outputs"),
            transferLogs=task.flag("tm_save_logs"),
            activity=task.tm_activity,
            failureLimit=task.tm_fail_limit,
        ),
        job_type=JobType(
            pluginName=task.tm_job_type,
            scriptExe=task.tm_scriptexe,
            scriptArgs=task.tm_scriptargs,
            outputFiles=task.tm_outfiles,
            maxMemoryMB=task.tm_maxmemory,
            numCores=task.tm_numcores,
            maxJobRuntimeMin=task.tm_maxjobruntime,
            priority=task.tm_priority,
            eventsPerLumi=task.tm_events_per_lumi,
            generator=task.tm_generator,
        ),
        data=_data(task),
        site=_site(task),
        user=User(voGroup=task.tm_user_group, voRole=task.tm_user_role),
        debug=Debug(
            extraJDL=_extra_jdl(task.tm_extrajdl),
            scheddName=task.tm_schedd,
            collector=task.tm_collector,
            oneEventMode=task.flag("tm_one_event_mode"),
        ),
    )


def _data(task: Submission) -> Data:
    field = UNIT_FIELDS.get(task.tm_split_algo.lower())
    # For a site's own algorithm, take whichever of these fields is set.
    units = (getattr(task.tm_split_args, key) for key in ([field] if field else UNIT_FIELDS.values()))
    return Data(
        splitting=task.tm_split_algo,
        unitsPerJob=next((count for count in units if count is not None), None),
        totalUnits=task.tm_totalunits,
        inputDataset=task.tm_input_dataset,
        secondaryInputDataset=task.tm_secondary_input_dataset,
        inputDBS=task.tm_dbs_url,
        inputBlocks=task.tm_user_config.inputblocks,
        userInputFiles=task.tm_user_files,
        useParent=bool(task.tm_use_parent),
        allowNonValidInputDataset=task.flag("tm_nonvalid_input_dataset"),
        partialDataset=task.tm_user_config.partialdataset,
        ignoreLocality=task.flag("tm_ignore_locality"),
        outLFNDirBase=task.tm_output_lfn,
        outputPrimaryDataset=task.tm_primary_dataset,
        outputDatasetTag=task.tm_publish_name,
        publication=task.flag("tm_publication"),
        publishDBS=task.tm_publish_dbs_url,
    )


def _site(task: Submission) -> Site:
    gpu = task.tm_user_config.acceleratorparams
    return Site(
        whitelist=task.tm_site_whitelist,
        blacklist=task.tm_site_blacklist,
        ignoreGlobalBlacklist=task.flag("tm_ignore_global_blacklist"),
        storageSite=task.tm_asyncdest,
        requireAccelerator=task.tm_user_config.requireaccelerator,
        acceleratorParams=None
        if gpu is None
        else Accelerator(
            GPUMemoryMB=None if gpu.GPUMemoryMB is None else int(gpu.GPUMemoryMB),
            GPUMinimumCapability=gpu.GPUMinimumCapability,
            GPUMaximumCapability=gpu.GPUMaximumCapability,
            GPURuntime=gpu.GPURuntime,
        ),
    )


def _extra_jdl(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """Return the lines of extraJDL. crabserver stores them as Python's repr of a list."""
    if not isinstance(value, str):
        return value
    try:
        lines = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        lines = None
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise Refuse(f"tm_extrajdl must be a list of lines in Python's notation, not {quoted(value, 100)}.")
    return tuple(lines)


def _ignored_fields(task: Submission, unknown: list[str]) -> Iterator[str]:
    """Yield a warning for each thing that the record asks for and we do not do."""
    if task.tm_user_infiles:
        yield "tm_user_infiles is ignored: send such files with JobType.inputFiles."
    for option in ("halt_job_on_file_boundaries", "splitOnRun"):
        if getattr(task.tm_split_args, option):
            yield f"tm_split_args.{option} is ignored: a job may span files and runs."
    if unknown:
        yield f"This TaskWorker does not know these fields, and ignores them: {', '.join(unknown)[:500]}."


_RECORD_KEY = re.compile(r'"tm_task(name|_command)"\s*:', re.IGNORECASE)


class RecordFormat(TaskFormat):
    """Reads a task record from a file, and its sandbox from beside it. crabserver never hears of the task."""

    def recognises(self, file: TaskFile) -> bool:
        return file.text.lstrip().startswith("{") and bool(_RECORD_KEY.search(file.text))

    def read(self, file: TaskFile) -> TaskRequest:
        check_json(file.text, str(file.path))
        try:
            row = json.loads(file.text)
        except (ValueError, RecursionError) as error:
            raise Refuse(f"{file.path} is not valid JSON: {error}.") from None
        heading = read_heading(row)
        command = heading.command()
        if command is not Command.SUBMIT:
            options = _as_options(resubmit_request(row)) if command is Command.RESUBMIT else ""
            raise Refuse(
                f"This record is a {command} command, and describes no new task. "
                f"It means: taskworker {command.lower()} {heading.tm_taskname}{options}"
            )
        request = task_request(row)
        local = replace(request, origin=LOCAL, remote_sandbox=None)
        if request.remote_sandbox is None:
            return local
        sandbox = file.path.with_name(request.remote_sandbox)
        if not sandbox.is_file():
            warning = f"The jobs have no sandbox: there is no {sandbox.name} beside the record."
            return replace(local, warnings=(*local.warnings, warning))
        if sandbox.stat().st_size > self.settings.limits.max_sandbox_mb * MB:
            raise sandbox_too_large(self.settings.limits.max_sandbox_mb)
        check_sandbox(sandbox, self.settings.limits)
        return replace(local, sandbox=file.artifacts.put_file(sandbox))


def _as_options(request: ResubmitRequest) -> str:
    options = {
        "jobids": ",".join(request.job_ids) or None,
        "maxmemory": request.memory_mb,
        "maxjobruntime": request.runtime_min,
        "priority": request.priority,
        "sitewhitelist": request.whitelist and repr(",".join(request.whitelist)),
        "siteblacklist": request.blacklist and repr(",".join(request.blacklist)),
    }
    return "".join(f" --{name} {value}" for name, value in options.items() if value not in (None, ()))
