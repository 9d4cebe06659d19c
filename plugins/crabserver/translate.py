"""Turns a task record into what it asks for."""

import ast
from collections.abc import Iterator
from typing import Any

from plugins.crabserver.fields import Resubmission, Submission, read_part, unknown_fields
from worker.contracts.frontend import CRABSERVER
from worker.errors import Refuse
from worker.model.jobs import Resources
from worker.model.lumis import mask_from_crabserver
from worker.model.request import (
    DataRequest,
    GpuRequest,
    OutputRequest,
    Payload,
    ResubmitRequest,
    SiteRequest,
    Submitter,
    TaskRequest,
)

_RUCIO_AREAS = ("/store/user/rucio/", "/store/group/rucio/")
_UNITS = {
    "FileBased": "files_per_job",
    "LumiBased": "lumis_per_job",
    "EventBased": "events_per_job",
    "EventAwareLumiBased": "events_per_job",
    "Automatic": "minutes_per_job",
}


def task_request(row: dict[str, Any]) -> TaskRequest:
    task = read_part(row, Submission)
    return TaskRequest(
        name=task.tm_taskname,
        user=Submitter(
            name=task.tm_username,
            dn=task.tm_user_dn,
            vo=task.tm_user_vo,
            role=task.tm_user_role,
            group=task.tm_user_group,
        ),
        payload=_payload(task),
        resources=Resources(
            memory_mb=task.tm_maxmemory,
            runtime_min=task.tm_maxjobruntime,
            cores=task.tm_numcores,
            priority=task.tm_priority,
        ),
        data=_data(task),
        sites=SiteRequest(
            whitelist=task.tm_site_whitelist,
            blacklist=task.tm_site_blacklist,
            ignore_global_blacklist=task.flag("tm_ignore_global_blacklist"),
        ),
        output=_output(task),
        extra_jdl=_extra_jdl(task.tm_extrajdl),
        remote_sandbox=task.tm_user_sandbox,
        schedd=task.tm_schedd,
        collector=task.tm_collector,
        activity=task.tm_activity,
        fail_limit=task.tm_fail_limit,
        dry_run=task.flag("tm_dry_run"),
        origin=CRABSERVER,
        warnings=tuple(_not_done(task, unknown_fields(row))),
    )


def resubmit_request(row: dict[str, Any]) -> ResubmitRequest:
    asked = read_part(row, Resubmission)
    if asked.resubmit_publication:
        raise Refuse("This TaskWorker does not publish in DBS, so there is no publication to resubmit.")
    # The server fills what the user left out from the first submission. Taken as a wish, that would
    # undo a limit that has been raised since, and the job would fail in the same way again.
    memory, runtime = asked.resubmit_maxmemory, asked.resubmit_maxjobruntime
    return ResubmitRequest(
        job_ids=tuple(map(str, asked.resubmit_jobids)),
        memory_mb=None if memory == asked.tm_maxmemory else memory,
        runtime_min=None if runtime == asked.tm_maxjobruntime else runtime,
        priority=asked.resubmit_priority,
        whitelist=asked.resubmit_site_whitelist,
        blacklist=asked.resubmit_site_blacklist,
    )


def _payload(task: Submission) -> Payload:
    job_type = {"analysis": "Analysis", "privatemc": "PrivateMC"}.get(task.tm_job_type.lower())
    if job_type is None:
        raise Refuse(f"tm_job_type must be Analysis or PrivateMC, not {task.tm_job_type[:40]!r}.")
    return Payload(
        job_type=job_type,
        script=task.tm_scriptexe,
        script_args=task.tm_scriptargs,
        output_files=task.tm_outfiles,
        edm_output_files=task.tm_edm_outfiles,
        tfile_output_files=task.tm_tfile_outfiles,
        release=task.tm_job_sw,
        scram_arch=task.tm_job_arch,
        min_microarch=task.tm_job_min_microarch,
        # The client sends "pythia" with analysis tasks too.
        generator=task.tm_generator if job_type == "PrivateMC" else None,
        one_event_mode=task.flag("tm_one_event_mode"),
        gpu=_gpu(task),
    )


def _gpu(task: Submission) -> GpuRequest | None:
    if not task.tm_user_config.requireaccelerator:
        return None
    wanted = task.tm_user_config.acceleratorparams
    if wanted is None:
        return GpuRequest()
    return GpuRequest(
        memory_mb=None if wanted.GPUMemoryMB is None else int(wanted.GPUMemoryMB),
        min_capability=wanted.GPUMinimumCapability,
        max_capability=wanted.GPUMaximumCapability,
        runtime=wanted.GPURuntime,
    )


def _data(task: Submission) -> DataRequest:
    split = task.tm_split_args
    algorithm = next((name for name in _UNITS if name.lower() == task.tm_split_algo.lower()), None)
    # An algorithm of the site's own takes whichever unit the record has.
    units = (getattr(split, key) for key in ([_UNITS[algorithm]] if algorithm else _UNITS.values()))
    return DataRequest(
        splitting=algorithm or task.tm_split_algo,
        units_per_job=next((count for count in units if count is not None), None),
        total_units=task.tm_totalunits,
        events_per_lumi=task.tm_events_per_lumi,
        dataset=task.tm_input_dataset,
        secondary_dataset=task.tm_secondary_input_dataset,
        dbs_url=task.tm_dbs_url if task.tm_input_dataset else None,
        blocks=task.tm_user_config.inputblocks,
        user_files=task.tm_user_files,
        lumi_mask=mask_from_crabserver([str(run) for run in split.runs], list(split.lumis)),
        use_parent=bool(task.tm_use_parent),
        allow_invalid=task.flag("tm_nonvalid_input_dataset"),
        partial_dataset=task.tm_user_config.partialdataset,
        ignore_locality=task.flag("tm_ignore_locality"),
    )


def _output(task: Submission) -> OutputRequest:
    output = OutputRequest(
        destination=task.tm_asyncdest,
        lfn_base=task.tm_output_lfn,
        primary_dataset=task.tm_primary_dataset,
        publish_name=task.tm_publish_name,
        publish_dbs_url=task.tm_publish_dbs_url,
        publish=task.flag("tm_publication"),
        transfer_outputs=task.flag("tm_transfer_outputs"),
        save_logs=task.flag("tm_save_logs"),
    )
    if (output.transfer_outputs or output.save_logs) and f"{output.lfn_base}/".startswith(_RUCIO_AREAS):
        raise Refuse(
            f"Data.outLFNDirBase {output.lfn_base} asks for transfers by Rucio, which this TaskWorker does "
            "not do. Choose a folder under /store/user/<you>/, to which the jobs can write themselves."
        )
    return output


def _extra_jdl(value: str | tuple[str, ...]) -> tuple[str, ...]:
    """The server stores Python's repr of a list."""
    if not isinstance(value, str):
        return value
    try:
        lines = ast.literal_eval(value.strip())
    except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
        lines = None
    if not isinstance(lines, list) or not all(isinstance(line, str) for line in lines):
        raise Refuse(f"tm_extrajdl must be a list of lines in Python's notation, not {value[:100]!r}.")
    return tuple(lines)


def _not_done(task: Submission, unknown: list[str]) -> Iterator[str]:
    """Warn of all that the record asks for and does not get."""
    if task.flag("tm_publication") or task.flag("tm_publish_groupname"):
        yield "Data.publication is switched off: this TaskWorker does not publish outputs in DBS."
    if task.tm_DDM_reqid:
        yield (
            f"This TaskWorker does not follow tape recalls (Rucio rule {task.tm_DDM_reqid[:32]}): "
            "only data that is on disk now can be read."
        )
    if task.tm_user_infiles:
        yield "tm_user_infiles is ignored: send such files with JobType.inputFiles."
    if task.tm_user_config.acceleratorparams and not task.tm_user_config.requireaccelerator:
        yield "Site.acceleratorParams is ignored, because Site.requireAccelerator is not set."
    for option in ("halt_job_on_file_boundaries", "splitOnRun"):
        if getattr(task.tm_split_args, option):
            yield f"tm_split_args.{option} is ignored: a job may span files and runs."
    if unknown:
        yield f"This TaskWorker does not know these fields, and ignores them: {', '.join(unknown)[:500]}."
