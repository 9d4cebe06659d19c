"""The submit descriptions of a round's nodes: Job.submit for single jobs, and Pack.submit for packs."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from actions.dag import names
from actions.dag.ads import CRAB_RETRY, for_jobs, job_ads
from actions.runtime.job.folders import OWN_FOLDER
from worker.api import Context, Expr, any_of
from worker.condor.dags import PACKED_JOBS, TOKEN
from worker.condor.writer import describe
from worker.model import exit_codes
from worker.model.ads import SubmitCommands
from worker.model.base import DAY, replace
from worker.settings.core import JobSettings
from worker.settings.stageout import StageOutSettings
from worker.sites.profiles import pack_results_mb
from worker.store.task_jobs import jobs_of_round

TOO_MUCH_OUTPUT_HOLD = 33
MACHINE_POLICY_HOLD, OUT_OF_RESOURCES_HOLD = 21, 34
MEMORY_SUBCODE, RUN_TIME_SUBCODE, DISK_SUBCODE = 102, 103, 104
"""The starter gives these, and so do HTCondor's templates for a machine's policy."""
HELD_BY_A_PERSON, JOB_POLICY_HOLD, SCHEDD_POLICY_HOLD = 1, 3, 26
_POLICY_HOLDS = f"{JOB_POLICY_HOLD}, {MACHINE_POLICY_HOLD}, {SCHEDD_POLICY_HOLD}"
TRANSIENT_HOLDS = "{6, 13, 28, 30}"
REPORT_MB = 16
RAISED_IDLE_DAYS = 7
"""An existing pool has no limits that we know of, so a raised request may be more than any slot has."""

_IN_STATE_S = "(time() - EnteredCurrentStatus)"
_HELD_BY_ITS_MACHINE = (
    f"JobStatus == 5 && member(HoldReasonCode, {{{MACHINE_POLICY_HOLD}, {OUT_OF_RESOURCES_HOLD}}})"
)
_HELD_FOR_MEMORY = (
    f"{_HELD_BY_ITS_MACHINE} && (HoldReasonSubCode =?= {MEMORY_SUBCODE} "
    f"|| HoldReasonCode == {OUT_OF_RESOURCES_HOLD} && (HoldReasonSubCode ?: 0) == 0)"
)
_HELD_FOR_RUN_TIME = f"{_HELD_BY_ITS_MACHINE} && HoldReasonSubCode =?= {RUN_TIME_SUBCODE}"
_AWAITS_ITS_EXIT_CODE = Expr(
    '(JobStatus == 4 && ExitCode =!= 0 || JobStatus == 3 && regexp("crab code=", RemoveReason ?: "")) '
    f"&& JobExitCode =?= undefined && {_IN_STATE_S} < 1800"
)
"""A failed job stays in the queue until the POST script sets JobExitCode.

The job cannot set that attribute itself, because it may set only those whose names begin with Chirp.
"""
_STARTS_ONCE: SubmitCommands = {"requirements": Expr("($(requirements)) && (MY.NumJobStarts ?: 0) == 0")}
"""HTCondor would run all jobs of an evicted pack again. It is removed instead, so finished jobs count."""


@dataclass(frozen=True)
class _Removal:
    when: str
    exit_code: int
    reason: str
    """Arguments of strcat."""
    is_transient: bool = False


def job_submit(
    context: Context,
    task: Mapping[str, Any],
    placement: SubmitCommands | None,
    *,
    has_sandbox: bool,
    has_blocks: bool,
    pack_size: int = 0,
) -> str:
    """`task` is the content of task.json. Without `placement`, each node includes its profile's file.

    With `pack_size`, the description is that of packs of up to so many jobs.
    """
    is_pack, is_chained = pack_size > 0, bool(context.request.data.input_task)
    jobs_file = names.pack("$(id)") if is_pack else "jobs.$(shard).json"
    archives = "$(archives)" if is_pack else f"../{names.INPUTS}/{names.inputs('$(id)')}"
    jobs = context.settings.jobs
    if context.settings.uses_existing_pool and _has_raised_requests(context):
        jobs = replace(jobs, max_idle_days=min(jobs.max_idle_days, RAISED_IDLE_DAYS))
    commands: SubmitCommands = {
        "universe": "vanilla",
        **job_ads(context, task),
        "executable": names.WRAPPER,
        "arguments": Expr(f"$(id) $(retry) {context.round.number} {jobs_file} {CRAB_RETRY}"),
        **_files(jobs_file, has_sandbox, [archives] * is_chained),
        "max_transfer_output_mb": _most_sent_back_mb(context.settings.stageout),
        "job_machine_attrs": "GLIDEIN_CMSSite",
        "coresize": 0,
        # $ENV reads the environment of the DAG job, on the schedd.
        "x509userproxy": Expr("$ENV(CRAB_PROXY)"),
        "use_oauth_services": Expr("$ENV(CRAB_OAUTH_SERVICE)") if jobs.token_service else None,
        f"MY.{TOKEN}": Expr('"$ENV(CRAB_TOKEN)"'),
        "MY.CRAB_DAGType": "Job",
        **for_jobs(context),
        **_removal_policy(jobs, context.settings.uses_existing_pool, is_pack),
        "leave_in_queue": _AWAITS_ITS_EXIT_CODE,
    }
    if is_pack:
        commands = {**commands, **_for_packs(context, pack_size)}
    own = "include : profile.$(profile).submit\n" if placement is None else describe(placement)
    blocks = "include : blocks.$(shard).submit\n" if has_blocks else ""
    return (
        f"{describe(commands)}{blocks}{own}{describe(_STARTS_ONCE) if is_pack else _for_retries(jobs)}queue\n"
    )


def _for_packs(context: Context, size: int) -> SubmitCommands:
    """A pack starts no further job once its results exceed their limit, so one job's come on top of that."""
    results_mb = pack_results_mb(size, context.settings) + size * REPORT_MB
    return {
        f"MY.{PACKED_JOBS}": Expr('"$(members)"'),
        "max_transfer_output_mb": results_mb + _most_sent_back_mb(context.settings.stageout),
        # These are about one job.
        **dict.fromkeys(("leave_in_queue", "MY.CRAB_localOutputFiles", "MY.CRAB_Destination")),
    }


def _has_raised_requests(context: Context) -> bool:
    """Whether a job of this round asks for more memory, disk or time than it did at first."""
    return context.round.number > 0 and any(
        (getattr(job.node.asked, field) or 0) > (getattr(job.parts[0][1].asked, field) or 0)
        for job in jobs_of_round(context)
        for field in ("memory_mb", "disk_mb", "runtime_min")
    )


def _files(jobs_file: str, has_sandbox: bool, archives: list[str]) -> SubmitCommands:
    inputs = [f"../{name}" for name in (names.TASK, jobs_file, *([names.SANDBOX] if has_sandbox else []))]
    outputs = [names.result("$(id)", "$(retry)"), names.report("$(id)", "$(retry)")]
    return {
        "initialdir": names.JOBS,
        "log": Expr("job.$(id).$(retry).log"),
        "error": Expr("job.$(id).$(retry).err"),
        "should_transfer_files": "YES",
        "transfer_input_files": Expr(", ".join(inputs + archives)),
        "transfer_output_files": Expr(", ".join(f"{OWN_FOLDER}/{name}" for name in outputs)),
        # A job that is stopped still sends its result, with the log, to the usual folder. It is not given
        # that file back when it restarts.
        "when_to_transfer_output": "ON_EXIT_OR_EVICT",
        "MY.SpoolOnEvict": False,
    }


def _most_sent_back_mb(stageout: StageOutSettings) -> int:
    """Return HTCondor's limit on what a job sends back.

    The wrapper checks max_returned_mb itself, but a job can bypass the wrapper. This limit is higher, to
    leave room for the logs and the report.
    """
    logs_mb = 2 * stageout.max_log_kb / 1024
    zip_growth = 1.01
    return math.ceil((stageout.max_returned_mb + logs_mb) * zip_growth) + REPORT_MB


def _for_retries(jobs: JobSettings) -> str:
    """Return the lines that apply only to a retry.

    They include a file in which the POST script allows the retry and lists where the job failed. A retry
    avoids those machines and sites, but only for a while: they may be the only ones that match.
    """
    seconds = min(jobs.avoid_node_s, jobs.retry_delay_s)
    elsewhere = '!stringListIMember(TARGET.Machine ?: "", MY.CRAB_FailedMachines)'
    other_site = '!stringListIMember(TARGET.GLIDEIN_CMSSite ?: "", MY.CRAB_FailedSites)'
    conditions = (
        f"({elsewhere} || time() - QDate >= {seconds:.0f}) && "
        f"({other_site} || time() - QDate >= {seconds / 2:.0f})"
    )
    avoiding = {"requirements": Expr(f"($(requirements)) && {conditions}")}
    listed = f"include : {names.JOBS}/retry.$(id).$(retry).submit\n"
    return f"if $(retry)\n{listed}{describe(avoiding) if seconds else ''}endif\n"


def _removals(jobs: JobSettings, by_the_pools_rules: bool, is_pack: bool) -> tuple[_Removal, ...]:
    """Return the conditions that remove a job. The first one that holds gives the RemoveReason.

    By the pool's rules, only the pool stops a job for its memory, and a deliberate hold lasts.
    """
    to_be_stopped, held = "JobStatus == 2", "JobStatus == 5"
    if by_the_pools_rules:
        to_be_stopped = f"{held} && member(HoldReasonCode, {{{_POLICY_HOLDS}}})"
        held = f"{held} && !member(HoldReasonCode, {{{HELD_BY_A_PERSON}, {_POLICY_HOLDS}}})"
    # MemoryUsage is a peak. So it stays high when the wrapper has stopped the one job that used too much.
    most_memory = "2 * RequestMemory" if is_pack else "RequestMemory"
    evicted = _Removal(
        "JobStatus == 1 && NumJobStarts > 0", exit_codes.OTHER_REMOVAL, '"after an eviction or a hold."'
    )
    return (
        *[evicted] * is_pack,
        _Removal(
            f"JobStatus == 5 && HoldReasonCode == {TOO_MUCH_OUTPUT_HOLD}",
            exit_codes.TOO_MUCH_OUTPUT,
            '"for its output: with its logs it sent back more than ", MaxTransferOutputMB, " MB through the '
            'schedd. Use smaller jobs, or send the outputs to a storage site."',
        ),
        _Removal(
            f"{_HELD_BY_ITS_MACHINE} && HoldReasonSubCode =?= {DISK_SUBCODE}",
            exit_codes.DISK,
            '"for disk: ", HoldReason ?: "it used more than its slot has."',
        ),
        _Removal(
            _HELD_FOR_RUN_TIME,
            exit_codes.WALL_TIME,
            '"for wall time, by the policy of its machine: ", HoldReason ?: "no reason given"',
        ),
        _Removal(
            f"{to_be_stopped} && MemoryUsage > {most_memory} || {_HELD_FOR_MEMORY}",
            exit_codes.MEMORY,
            '"for memory: it used ", MemoryUsage ?: "more", " MB, and asked for ", RequestMemory, " MB."',
        ),
        _Removal(
            f"JobStatus == 2 && {_IN_STATE_S} > MaxWallTimeMinsRun * {jobs.seconds_per_minute:g}",
            exit_codes.WALL_TIME,
            '"for wall time: it ran longer than the ", MaxWallTimeMinsRun, " min that it asked for."',
        ),
        _Removal(
            f"JobStatus == 2 && DiskUsage > {jobs.max_disk_kb}",
            exit_codes.DISK,
            f'"for disk: it used more than {jobs.max_disk_kb} KB."',
        ),
        _Removal(
            f"{held} && {_IN_STATE_S} > {jobs.max_held_min * 60:g}",
            exit_codes.OTHER_REMOVAL,
            f'"after {jobs.max_held_min:g} min on hold: ", HoldReason ?: "no reason given"',
            is_transient=True,
        ),
        _Removal(
            f"JobStatus == 1 && {_IN_STATE_S} > {jobs.max_idle_days * DAY:.0f}",
            exit_codes.IDLE,
            f'"after {jobs.max_idle_days:g} days without a slot."',
        ),
        _Removal(
            f"JobStatus == 1 && time() > x509UserProxyExpiration + {DAY}",
            exit_codes.IDLE,
            '"because its proxy expired while it was idle."',
        ),
        _Removal(
            "time() > CRAB_TaskEndTime", exit_codes.OTHER_REMOVAL, '"at the end of the life of its task."'
        ),
    )


def _removal_policy(jobs: JobSettings, by_the_pools_rules: bool, is_pack: bool) -> SubmitCommands:
    """actions.runtime.judge reads the reason, from "Removed " to the end of the [crab code=...] mark."""
    removals = _removals(jobs, by_the_pools_rules, is_pack)
    reason = '"for an unknown reason. [crab code=50669 retry=0"'
    for removal in reversed(removals):
        mark = f'" [crab code={removal.exit_code} retry={int(removal.is_transient)}"'
        reason = f"ifThenElse(({removal.when}) =?= true, strcat({removal.reason}, {mark}), {reason})"
    until_held = "max({EnteredCurrentStatus - (JobCurrentStartDate ?: EnteredCurrentStatus), 0})"
    held_s = f"ifThenElse(({_HELD_FOR_RUN_TIME}) =?= true, {until_held}, 0)"
    wall_s = f"ifThenElse(JobStatus == 2, {_IN_STATE_S}, {held_s})"
    # DiskUsage may be minutes old. A job that was held for disk has also filled what its slot gave it.
    disk_kb = "int(max({DiskUsage ?: 0, DiskProvisioned ?: 0}))"
    facts = (
        '" site=", MachineAttrGLIDEIN_CMSSite0 ?: "", " memory=", MemoryUsage ?: 0, '
        f'" wall=", {wall_s}, " disk=", {disk_kb}, "]"'
    )
    # HammerCloud looks for these words, and then does not count the removal against the site.
    proxy_note = (
        'ifThenElse((time() > x509UserProxyExpiration) =?= true, " Likely due to proxy expiration.", "")'
    )
    return {
        "periodic_remove": any_of(*(Expr(f"({removal.when}) =?= true") for removal in removals)),
        "MY.PeriodicRemoveReason": Expr(f'strcat("Removed ", {reason}, {facts}, {proxy_note})'),
        "periodic_release": Expr(f"member(HoldReasonCode, {TRANSIENT_HOLDS}) && NumShadowStarts < 4"),
    }
