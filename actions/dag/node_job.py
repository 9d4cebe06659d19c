"""Job.submit: the one submit description of all of a round's nodes."""

from dataclasses import dataclass

from actions.dag import names
from actions.dag.task_ads import identity
from worker.condor.dags import TOKEN
from worker.condor.writer import Commands, Expr, any_of, describe
from worker.contracts.actions import Context
from worker.model import exit_codes
from worker.settings.core import JobSettings

OUT_OF_MEMORY_HOLD = 34
PASSING_HOLDS = "{6, 13, 28, 30}"
DAY = 86400

_IN_STATE_S = "(time() - EnteredCurrentStatus)"


@dataclass(frozen=True)
class _Removal:
    when: str
    exit_code: int
    reason: str
    """Arguments of strcat."""
    may_pass: bool = False


def job_submit(context: Context, placement: Commands | None, *, has_sandbox: bool) -> str:
    """Without `placement`, each node includes that of its own profile."""
    inputs = ["task.json", "jobs.$(shard).json", *([names.SANDBOX] if has_sandbox else [])]
    commands: Commands = {
        "universe": "vanilla",
        "executable": "wrapper.pyz",
        "arguments": Expr(f"$(id) $(retry) {context.round.number} jobs.$(shard).json"),
        "initialdir": names.JOBS,
        "log": Expr("job.$(id).$(retry).log"),
        "error": Expr("job.$(id).$(retry).err"),
        "should_transfer_files": "YES",
        "when_to_transfer_output": "ON_EXIT",
        "transfer_input_files": Expr(", ".join(f"../{name}" for name in inputs)),
        "transfer_output_files": Expr(f"report.$(id).$(retry).json, {names.result('$(id)', '$(retry)')}"),
        "job_machine_attrs": "GLIDEIN_CMSSite",
        # These two variables are the DAG job's, on the schedd.
        "x509userproxy": Expr("$ENV(CRAB_PROXY)"),
        f"MY.{TOKEN}": Expr('"$ENV(CRAB_TOKEN)"'),
        "MY.CRAB_DAGType": "Job",
        "MY.CRAB_Id": Expr('"$(id)"'),
        "MY.CRAB_Retry": Expr("$(retry)"),
        **identity(context),
        **_removal_policy(context.settings.jobs),
    }
    own = "include : profile.$(profile).submit\n" if placement is None else describe(placement)
    return f"{describe(commands)}{own}queue\n"


def _removal_policy(jobs: JobSettings) -> Commands:
    removals = (
        _Removal(
            f"JobStatus == 2 && MemoryUsage > RequestMemory "
            f"|| JobStatus == 5 && HoldReasonCode == {OUT_OF_MEMORY_HOLD}",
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
            f"JobStatus == 5 && {_IN_STATE_S} > {jobs.max_held_min * 60:g}",
            exit_codes.OTHER_REMOVAL,
            f'"after {jobs.max_held_min:g} min on hold: ", HoldReason ?: "no reason given"',
            may_pass=True,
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
    reason = '"for an unknown reason. [crab code=50669 retry=0"'
    for removal in reversed(removals):
        mark = f'" [crab code={removal.exit_code} retry={int(removal.may_pass)}"'
        reason = f"ifThenElse(({removal.when}) =?= true, strcat({removal.reason}, {mark}), {reason})"
    facts = (
        '" site=", MachineAttrGLIDEIN_CMSSite0 ?: "", " memory=", MemoryUsage ?: 0, '
        f'" wall=", ifThenElse(JobStatus == 2, {_IN_STATE_S}, 0), "]"'
    )
    return {
        "periodic_remove": any_of(*(Expr(f"({removal.when}) =?= true") for removal in removals)),
        "MY.PeriodicRemoveReason": Expr(f'strcat("Removed ", {reason}, {facts})'),
        "periodic_release": Expr(f"member(HoldReasonCode, {PASSING_HOLDS}) && NumShadowStarts < 4"),
    }
