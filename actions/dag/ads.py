"""The ads that describe a task and each of its jobs, which monitoring and users' scripts read.

An ad without a value is left out. One submit description serves all jobs, so the ads that differ from job to
job contain macros and cannot be escaped. Such an ad is left out if its text has special characters.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from actions.runtime.job.outputs import numbered
from actions.uploader import front_end_of
from worker.api import Context, DataRequest, Expr, JobSpec, LumiRanges, Nodes, Refuse, TaskRequest, Value
from worker.condor.writer import describe, literal
from worker.engine.admission import UNITS
from worker.model.ads import SubmitCommands
from worker.model.lumis import WHOLE_RUN
from worker.model.outputs import task_folder
from worker.model.run_time import time_limit

MAX_MASK_TEXT = 20_000
"""Every job's ad repeats CRAB_AlgoArgs, so a longer lumi mask is left out of it."""
MAX_RUNS = 1000

_MATCHED_SITE = Expr('"$$(GLIDEIN_CMSSite:Unknown)"')
_SUCCEEDED = "JobStatus == 4 && ExitCode =?= 0"

Ads = dict[str, Value | None]


def as_attributes(ads: Ads) -> SubmitCommands:
    return {f"MY.{name}": value for name, value in ads.items()}


def identity(context: Context) -> SubmitCommands:
    """What monitoring and users' scripts find on a DAG and on each of its jobs."""
    request = context.request
    return as_attributes({**_origin(context), **_kind(request), **_work(context), **_outputs(context)})


def for_jobs(context: Context) -> SubmitCommands:
    """Return `identity` and the ads that only jobs have. The schedd fills in the site at the match."""
    resources = context.request.resources
    ads: Ads = {
        "CRAB_RequestedCores": resources.cores,
        "CRAB_RequestedMemory": resources.memory_mb,
        "PostJobPrio1": context.round.precedence,  # or a small task would wait for all older idle jobs
        **dict.fromkeys(("JOBGLIDEIN_CMSSite", "JOB_GLIDEIN_CMSSite", "JOB_CMSSite"), _MATCHED_SITE),
        # Monitoring evaluates these, so a success needs no edit. The POST script sets them after a failure.
        "CRAB_PostJobStatus": Expr(f'ifThenElse({_SUCCEEDED}, "FINISHED", "NOT RUN")'),
        "CRAB_PostJobLastUpdate": Expr(f"ifThenElse({_SUCCEEDED}, EnteredCurrentStatus, 0)"),
        # CRAB's statistics know generated events by this name.
        "CRAB_DataBlock": "MCFakeBlock" if context.request.payload.job_type == "PrivateMC" else None,
    }
    return {**identity(context), **as_attributes(ads)}


def for_operators(context: Context, nodes: Nodes, lumi_mask_file: str | None) -> SubmitCommands:
    """Return the DAG job's further ads, for operators. Each limit is the highest of the round's jobs."""
    jobs = context.settings.jobs
    asks = {node.asked for node in nodes.values()}
    minutes = time_limit(max(asked.runtime_min for asked in asks))
    return as_attributes(
        {
            "CMSGroups": ",".join(context.record.groups) or None,
            "CRAB_LumiMask": lumi_mask_file,
            "CRAB_RequestedCores": max(asked.cores for asked in asks),
            "CRAB_RequestedMemory": max(asked.memory_mb for asked in asks),
            "MaxWallTimeMins": minutes,
            "MaxWallTimeMinsRun": minutes,
            "MaxWallTimeMinsProbe": minutes if context.round.stage == "probe" else None,
            "MaxWallTimeMinsTail": minutes if context.round.stage == "tail" else None,
            "CRAB_FailedNodeLimit": failed_node_limit(context),
            "CRAB_MaxIdle": jobs.max_idle,
            "CRAB_MaxPost": jobs.max_post,
            "CRAB_DashboardTaskType": context.request.activity or "analysis",
        }
    )


def failed_node_limit(context: Context) -> int | None:
    own = context.request.fail_limit
    return own if own is not None else context.settings.jobs.failed_node_limit


def _origin(context: Context) -> Ads:
    request, user, settings = context.request, context.request.user, context.settings
    front_end = front_end_of(context)
    return {
        **(front_end.ads(context.record) if front_end else {}),
        "CRAB_ReqName": request.name,
        "CRAB_Workflow": request.name,
        "CRAB_Attempt": context.round.number,
        "CRAB_UserHN": user.name,
        "CRAB_UserDN": user.dn,
        "CRAB_UserVO": user.vo,
        "CRAB_UserRole": user.role,
        "CRAB_UserGroup": user.group,
        "CRAB_TaskWorker": settings.name,
        "CRAB_TaskSubmitTime": int(context.record.created),
        "CRAB_TaskEndTime": int(context.record.expires),
        "CRAB_TaskLifetimeDays": settings.limits.lifetime_days,
    }


def _kind(request: TaskRequest) -> Ads:
    """Return the ads by which CMS's monitoring classifies jobs. HammerCloud's count as tests."""
    payload = request.payload
    is_hammercloud = "HC" in (request.activity or "").upper()
    program = "cmsRun" if payload.release and not payload.script else "script"
    return {
        "CMS_SubmissionTool": "CRAB",
        "CMS_JobType": "Analysis",
        "CMS_Type": "Test" if is_hammercloud else "Analysis",
        "CMS_WMTool": "HammerCloud" if is_hammercloud else "User",
        "CMS_TaskType": request.activity if is_hammercloud else program,
    }


def _work(context: Context) -> Ads:
    request, data, payload = context.request, context.request.data, context.request.payload
    return {
        "CRAB_JobSW": payload.release,
        "CRAB_JobArch": payload.scram_arch,
        "CRAB_ISB": request.remote_sandbox or request.sandbox,
        "CRAB_oneEventMode": int(payload.one_event_mode),
        "DESIRED_CMSDataset": data.dataset,
        "CRAB_DBSURL": data.dbs_url,
        "CRAB_SplitAlgo": None if request.jobs else data.splitting,
        "CRAB_AlgoArgs": None if request.jobs else _algorithm_arguments(data),
        "CRAB_JobCount": _job_count(context),
        "CRAB_NumAutomJobRetries": context.settings.jobs.retries,
        "CRAB_SiteWhitelist": request.sites.whitelist,
        "CRAB_SiteBlacklist": request.sites.blacklist,
    }


def _outputs(context: Context) -> Ads:
    output, payload = context.request.output, context.request.payload
    is_kept = context.round.stage != "probe"
    return {
        "CRAB_AdditionalOutputFiles": payload.output_files,
        "CRAB_EDMOutputFiles": payload.edm_output_files,
        "CRAB_TFileOutputFiles": payload.tfile_output_files,
        "CRAB_TransferOutputs": int(output.transfer_outputs and is_kept),
        "CRAB_SaveLogsFlag": int(output.save_logs and is_kept),
        "CRAB_AsyncDest": output.destination,
        "CRAB_OutLFNDir": _output_folder(context.request),
        "CRAB_StageoutPolicy": "remote",
        "CRAB_RetryOnASOFailures": 1,
        "CRAB_PrimaryDataset": output.primary_dataset,
        "CRAB_Publish": int(output.publish),
        "CRAB_PublishName": output.publish_name,
        "CRAB_PublishDBSURL": output.publish_dbs_url,
    }


def _job_count(context: Context) -> int:
    """Count the task's jobs so far. Probe jobs count only while the task has no other jobs."""
    record = context.record
    if record.is_large:
        return sum(record.counts.values()) - record.rounds[0].size * (record.rounds[0].stage == "probe")
    if context.round.number == 0:
        return context.round.size
    jobs = context.histories().values()
    return sum(job.round.stage != "probe" for job in jobs) or len(jobs)


def _output_folder(request: TaskRequest) -> str | None:
    if request.output.folder:
        return request.output.folder.path
    if request.output.destination:
        with suppress(Refuse):  # stage-out refuses a bad name, if there is anything to store
            return task_folder(request, request.payload.all_outputs or ["none"])
    return None


def _algorithm_arguments(data: DataRequest) -> str:
    """Return the arguments as crabserver stores them: a Python dict, with lumis as first,last,first,last."""
    mask = _mask(data)
    selection = {
        "runs": [str(run) for run in mask or ()],
        "lumis": [",".join(f"{first},{last}" for first, last in ranges) for ranges in (mask or {}).values()],
    }
    arguments = {
        "halt_job_on_file_boundaries": False,
        "splitOnRun": False,
        UNITS.get(data.splitting, "events_per_job"): data.units_per_job,
    }
    fits = mask is not None and len(str(selection)) <= MAX_MASK_TEXT
    return str({**arguments, **selection} if fits else arguments)


def _mask(data: DataRequest) -> LumiRanges | None:
    """Return the lumi mask within the run ranges, or None if there are too many runs to list."""
    if data.lumi_mask:
        return {
            run: ranges
            for run, ranges in data.lumi_mask.items()
            if not data.run_ranges or any(first <= run <= last for first, last in data.run_ranges)
        }
    if sum(last - first + 1 for first, last in data.run_ranges) > MAX_RUNS:
        return None
    return {run: [WHOLE_RUN] for first, last in data.run_ranges for run in range(first, last + 1)}


CRAB_RETRY = "$INT(crab_retry)"

_is_plain = re.compile(r"[\w/#.:@+?=-]*", re.ASCII).fullmatch


def job_ads(context: Context, task: Mapping[str, Any]) -> SubmitCommands:
    """`task` is the content of task.json."""
    outputs = {name: numbered(name, "$(id)") for name in task["outputs"]}
    ads = {"CRAB_Id": "$(id)"}
    if outputs and all(map(_is_plain, outputs)):
        ads["CRAB_localOutputFiles"] = ", ".join(f"{name}={final}" for name, final in outputs.items())
    url = task["stageout"] and task["stageout"]["url"]  # None if the outputs go through Rucio
    if url and all(map(_is_plain, (url, *outputs))):
        folder = f"{task['stageout']['url']}/$(thousand:0000)"
        stored = ("log/cmsRun_$(id).log.tar.gz", *outputs.values())
        ads["CRAB_Destination"] = ", ".join(f"{folder}/{name}" for name in stored)
    front_end = front_end_of(context)
    web_folder = front_end and front_end.web_folder(context.record)
    if web_folder and _is_plain(web_folder):
        ads["CRAB_JobLogURL"] = f"{web_folder}/job_out.$(id).{CRAB_RETRY}.txt"
    return {
        "crab_retry": Expr("$(retry) + $(earlier:0)"),
        "MY.CRAB_Retry": Expr(CRAB_RETRY),
        "MY.PostJobPrio2": Expr(CRAB_RETRY),  # among jobs of one priority, retries go first
        **{f"MY.{name}": Expr(f'"{text}"') for name, text in ads.items()},
    }


def block_numbers(jobs: Sequence[JobSpec]) -> dict[str, int]:
    """Give a number to each block that is the first block of a job."""
    blocks = dict.fromkeys(job.blocks[0] for job in jobs if job.blocks)
    return {block: number for number, block in enumerate(filter(_is_plain, blocks))}


def block_file(jobs: Sequence[JobSpec], numbers: Mapping[str, int]) -> str:
    """Return the part of the submit description that gives these jobs their CRAB_DataBlock."""
    return describe(dict(_block_commands(jobs, numbers)))


def _block_commands(jobs: Sequence[JobSpec], numbers: Mapping[str, int]) -> Iterator[tuple[str, Expr]]:
    for block in block_numbers(jobs):
        yield f"block_{numbers[block]}", Expr(literal(block))
    yield "block_none", Expr("undefined")
    yield "MY.CRAB_DataBlock", Expr("$(block_$(block:none))")
