"""DAGJob.jdl: the scheduler-universe job that runs DAGMan."""

from fnmatch import fnmatchcase

from actions.dag import names
from actions.dag.ads import for_operators, identity
from worker.api import Context, Expr, Nodes
from worker.condor import writer
from worker.condor.dags import BUNDLE, COLLECTED, KILLED_JOBS, KILLED_JOBS_SENT, TOKEN, killed_jobs_text
from worker.condor.extra_jdl import ExtraJdl
from worker.condor.gateway import HERE
from worker.condor.vocabulary import DAG_ATTRIBUTES, DAG_LABEL
from worker.condor.writer import describe
from worker.model.ads import SubmitCommands
from worker.model.base import DAY
from worker.model.jobs import from_ranges

COLLECTING_S = 7 * DAY
"""How long a DAG may stay in the queue after its task's lifetime, so that its results can be copied."""
COLLECTED_STAYS_S = 30 * DAY
"""On an existing pool, where a task lives far longer, a collected DAG leaves the queue at this age."""

_PER_SUBMISSION = "# Added for each submission: the token, the schedd's own set-up and the proxy.\n"


def dag_job(
    context: Context, nodes: Nodes, extra: ExtraJdl, lumi_mask_file: str | None, *, has_sandbox: bool
) -> str:
    """Return the part of the description that is the same at every schedd."""
    jobs = context.settings.jobs
    inputs = [names.BUNDLE, names.DESCRIPTION, *([names.SANDBOX] if has_sandbox else [])]
    inputs += [names.INPUTS] if context.request.data.input_task else []
    gone = f"CRAB_TaskEndTime + ifThenElse({COLLECTED} =?= true, 0, {COLLECTING_S})"
    if context.settings.uses_existing_pool:
        gone = f"ifThenElse({COLLECTED} =?= true, QDate + {COLLECTED_STAYS_S}, {gone})"
    commands: SubmitCommands = {
        "universe": "scheduler",
        "initialdir": HERE,
        "executable": f"{HERE}/{names.BOOTSTRAP}",
        "arguments": f"-MaxIdle {jobs.max_idle} -MaxPost {jobs.max_post}",
        "should_transfer_files": "YES",
        "transfer_input_files": ",".join(inputs),
        "transfer_output_files": names.NODE_STATE,
        "output": "dag.out",
        "error": names.DAG_ERRORS,
        "MY.Requirements": True,
        "priority": max(node.asked.priority for node in nodes.values()),
        "remove_kill_sig": "SIGUSR1",
        # With any other signal, DAGMan would remove its jobs. With SIGKILL they keep running during a hold,
        # and DAGMan finds them again when it is released.
        "hold_kill_sig": "SIGKILL",
        # From HTCondor 25.10 on, a scheduler job that exits with an error code cannot start for five minutes.
        # DAGMan exits with 3 when it is restarted. Any other such code puts it on hold, so it cannot loop.
        "MY.DisableCoolDown": True,
        # If DAGMan is killed, its job stays in the queue. It restarts, and finds its nodes still running.
        "on_exit_remove": Expr("ExitBySignal =!= true && ExitCode =!= undefined && ExitCode <= 2"),
        "on_exit_hold": Expr(
            "ExitBySignal =!= true && (ExitCode =?= 1 || ExitCode =?= 2 || ExitCode > 3) =?= true"
        ),
        "on_exit_hold_reason": Expr('"The round has ended with failed jobs."'),
        # The nodes' periodic_remove takes them out of the queue at the same time.
        "periodic_hold": Expr("JobStatus <= 2 && time() > CRAB_TaskEndTime"),
        "periodic_hold_reason": Expr('"The task has reached the end of its life."'),
        "periodic_remove": Expr(f"JobStatus == 5 && time() > {gone}"),
        # A DAG that has started stays in the queue. So a DAG that is missing from it never started.
        "leave_in_queue": Expr(f"NumJobStarts > 0 && time() < {gone}"),
        # The schedd copies this into the nodes' RemoveReason, where HammerCloud looks for "condor_rm".
        "MY.OtherJobRemoveRequirements": Expr(
            r'"DAGManJobId =?= $(Cluster) && isString(\"as by condor_rm\")"'
        ),
        "MY.CRAB_DAGType": "BASE",
        **identity(context),
        # CRAB's TaskWorker renews no proxy at a schedd where a DAG lacks this. An unknown DN it skips.
        "MY.CRAB_UserDN": context.request.user.dn or "unknown",
        **for_operators(context, nodes, lumi_mask_file),
        **_labels(context, extra),
    }
    return describe(commands) + _PER_SUBMISSION


def _labels(context: Context, extra: ExtraJdl) -> SubmitCommands:
    """Return the user's attributes for the DAG job.

    That job runs on the schedd, so a name that is not on the allow-list gets a prefix and cannot take effect.
    """
    allowed = (*DAG_ATTRIBUTES, *map(str.lower, context.settings.extra_jdl.dag_attributes))
    labels = {}
    for command, value in extra.commands.items():
        name = command.removeprefix("MY.")
        # The jobs' Request* and Require* attributes could keep DAGMan from starting on a small schedd.
        if name != command and not name.lower().startswith(("request", "require")):
            keeps_its_name = any(fnmatchcase(name.lower(), pattern) for pattern in allowed)
            labels[command if keeps_its_name else f"MY.{DAG_LABEL}{name}"] = value
    return labels


def _killed_jobs(context: Context) -> str | None:
    """Return the jobs that the user killed after the round was planned and before it was submitted."""
    killed = from_ranges(context.record.killed_jobs)
    return (killed and killed_jobs_text(killed & context.round_jobs()[1].keys())) or None


def for_submission(description: str, context: Context, token: str, setup: str, *, has_proxy: bool) -> str:
    variables: dict[str, str | Expr] = {
        "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin",
        **context.settings.schedds.environment,
        "CONDOR_ID": Expr("$(Cluster).$(Process)"),
        "CRAB_TOKEN": token,
        "CRAB_CONDOR_SETUP": setup,
        "CRAB_OAUTH_SERVICE": context.settings.jobs.token_service or "",
    }
    commands: SubmitCommands = {
        f"MY.{TOKEN}": token,
        f"MY.{BUNDLE}": context.round.bundle if context.round.layout > 1 else None,
        **dict.fromkeys((f"MY.{KILLED_JOBS}", f"MY.{KILLED_JOBS_SENT}"), _killed_jobs(context)),
        "MY.RemoteCondorSetup": setup,
        "environment": writer.environment(variables),
        "x509userproxy": f"{HERE}/{names.PROXY}" if has_proxy else None,
        "delegate_job_GSI_credentials_lifetime": 0 if has_proxy else None,
    }
    common = description.rpartition(_PER_SUBMISSION)[0]
    return f"{common}{_PER_SUBMISSION}{describe(commands)}queue\n"
