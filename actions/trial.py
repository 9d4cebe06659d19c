"""Tries a schedd for `taskworker doctor`, with the files of a task's DAG. docs/schedds.md has the points.

The trial job is the DAG job, and runs bootstrap.sh up to the start of DAGMan. In DAGMan's place it runs the
POST script, and submits a node and a tidying job, both held.
"""

import math
import re
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from io import BytesIO
from pathlib import Path

from actions.dag import names
from actions.dag.dag_job import for_submission
from actions.dag.files import runtime_file
from actions.dag.tidy_job import LIST, SCRIPT, TIDIES, TIDY_JOB
from worker.api import CREDENTIALS, DAY, Ad, Context, Expr, Finding, Retry, TaskWorkerError, all_of, equals
from worker.condor.dags import TOKEN, JobStatus, awaits_spool
from worker.condor.gateway import ScheddError
from worker.condor.writer import describe
from worker.contracts.base import failed, ok, skipped, warning
from worker.errors import printable
from worker.model.ads import SubmitCommands
from worker.store.bundle import fragment, member_of

PROGRAMS = (
    *("comm", "env", "grep", "gzip", "head", "ls", "mkdir", "mv", "rm", "sed", "sort", "tar", "touch"),
    *("python3", "condor_dagman", "condor_q", "condor_qedit", "condor_submit", "condor_version"),
)
"""What our scripts on the schedd run, besides /bin/bash."""

ENDS = "CRAB_TrialEnds"
"""Only trial jobs have it: the time after which they leave the queue."""
CLOCK_TOLERANCE_S = 60
MAX_QUOTED = 600

_PROXY_END = "x509UserProxyExpiration"
_DAGS_RUNNING = "TotalSchedulerJobsRunning"
_FAILED_STARTS = "NumJobCoolDowns"
_FINDINGS = "trial.out"
_PAGE = "See docs/schedds.md."
_WATCHED = ("JobStatus", "HoldReason", "HoldReasonCode", "NumJobStarts", "RemoveReason", "QDate", "User")
_AT_THE_COMMIT = re.compile("(Unable|Failed) to commit")
"""A schedd applies its transforms and submit requirements at the commit. It checks most owners earlier."""
_OF_THE_OWNER = re.compile("Setting (job owner|owner|OsUser) to|OS (account|user)")
_Said = dict[str, tuple[bool, str]]
"""By its name in trial.sh: whether a command succeeded, and its output."""


def try_schedd(context: Context, ad: Ad) -> list[Finding]:
    trial = _Trial(context, ad)
    with tempfile.TemporaryDirectory(prefix="taskworker-") as folder:
        try:
            return list(trial.run(Path(folder)))
        finally:
            trial.remove()


class _Trial:
    def __init__(self, context: Context, ad: Ad) -> None:
        self._context, self._ad, self._schedd = context, ad, ad["Name"]
        self._condor = context.services.condor
        self._deadline_s = context.settings.schedds.call_deadline_s
        self._needs_proxy = CREDENTIALS.load(context.settings.credentials.plugin).needed
        self._has_proxy = False
        self._cluster: int | None = None
        self._user: str | None = None

    def run(self, folder: Path) -> Iterator[Finding]:
        check, description = f"schedd {self._schedd}", self._write_files(folder)
        before = time.time()
        try:
            with self._condor.submit(self._schedd, description, folder) as submission:
                self._cluster, after = submission.cluster, time.time()
                submission.spool()
            job, closed = self._wait()
            said, errors = self._read(folder) if job.get("NumJobStarts") else ({}, "")
        except ScheddError as error:
            yield self._call_failed(check, error)
            return
        queued = job.get("QDate", before)
        if abs(skew_s := queued - min(max(queued, before), after)) > CLOCK_TOLERANCE_S:
            problem = (
                f"Its clock is {abs(skew_s):.0f} s {'ahead of' if skew_s > 0 else 'behind'} this host's."
            )
            yield warning(check, problem, "Run NTP on both hosts.")
        else:
            yield ok(check, "It accepts the DAG job and its files.")
        yield self._scripts(job, closed, said, errors)
        yield self._nodes(said)

    def remove(self) -> None:
        """Also remove what a killed doctor has left: a job that awaits its files has no periodic_remove."""
        if self._cluster is None:
            return
        with suppress(Retry):  # the jobs then leave by themselves
            self._condor.remove(self._schedd, self._own_jobs, "The trial is over")
        if self._user:
            with suppress(Retry):
                left = all_of(Expr(f"time() > {ENDS}"), equals("User", self._user))
                self._condor.remove(self._schedd, left, "The trial is over")

    @property
    def _own_jobs(self) -> Expr:
        return equals("CRAB_Trial", self._context.request.name)

    @property
    def _trial_job(self) -> Expr:
        return all_of(Expr(f"ClusterId == {self._cluster}"), self._own_jobs)

    def _write_files(self, folder: Path) -> str:
        """Gather the files to be spooled, and return the trial job's description."""
        context, round_ = self._context, self._context.round
        assert round_.bundle and round_.description
        # Without CRAB's two types and our token, no TaskWorker takes these jobs for a task's.
        marks: SubmitCommands = {
            "MY.CRAB_DAGType": "Trial",
            f"MY.{TOKEN}": Expr("undefined"),
            "MY.CRAB_Trial": context.request.name,
            f"MY.{ENDS}": Expr(f"QDate + {math.ceil(4 * self._deadline_s) + 30}"),
            "periodic_remove": Expr(f"time() > {ENDS}"),
        }
        never_runs: SubmitCommands = {**marks, "hold": True, "leave_in_queue": False}
        bundle = context.artifacts.get(round_.bundle)
        members = {
            "node.submit": _changed(_first_node(bundle), {**never_runs, **_AS_A_NODE}),
            "tidy.submit": _changed(describe(TIDY_JOB), {**never_runs, "MY.Requirements": False}),
            SCRIPT: runtime_file(SCRIPT).decode(),
            LIST: "",
        }
        added = fragment((name, text.encode()) for name, text in members.items())
        (folder / names.BUNDLE).write_bytes(added + bundle)
        (folder / names.BOOTSTRAP).write_bytes(self._script())
        (folder / names.BOOTSTRAP).chmod(0o755)
        if proxy := self._proxy():
            self._has_proxy = True
            (folder / names.PROXY).touch(0o600)
            (folder / names.PROXY).write_bytes(proxy.read_bytes())
        common, setup = context.artifacts.get(round_.description).decode(), self._ad.get("RemoteCondorSetup")
        description = _changed(
            for_submission(common, context, "", setup or "", has_proxy=self._has_proxy),
            {
                **marks,
                "output": _FINDINGS,
                "on_exit_remove": True,
                "on_exit_hold": False,
                "leave_in_queue": Expr(f"JobStatus == 4 && time() <= {ENDS}"),
            },
        )
        (folder / names.DESCRIPTION).write_text(description, encoding="utf-8")
        return description

    def _script(self) -> bytes:
        programs = [*PROGRAMS, *(["condor_store_cred"] if self._context.settings.jobs.token_service else [])]
        before_dagman, _ = runtime_file(names.BOOTSTRAP).split(b"\nexec condor_dagman ")
        listed = f"CRAB_TRIAL_PROGRAMS='{' '.join(programs)}'\n".encode()
        return runtime_file("trial.sh") + listed + before_dagman + b"\nin_place_of_dagman\n"

    def _proxy(self) -> Path | None:
        """Return the proxy of the user who runs doctor. A service's own account seldom has one."""
        context = self._context
        try:
            plugin = context.services.plugin(CREDENTIALS, context.settings.credentials.plugin)
            return plugin.obtain(context.request.user).proxy
        except TaskWorkerError:
            return None

    def _wait(self) -> tuple[Ad, str | None]:
        """Return the trial job's last ad and, if the schedd starts no DAG at present, the reason."""
        job = self._job()
        self._user = job.get("User")
        closed = self._why_closed()
        give_up, pause_s = time.monotonic() + self._deadline_s, 0.2
        while _is_under_way(job) and not (closed or job.get(_FAILED_STARTS)) and time.monotonic() < give_up:
            time.sleep(pause_s)
            job, pause_s = self._job(), min(pause_s * 1.1, 2)
        return job, closed

    def _job(self) -> Ad:
        return next(
            iter(self._condor.query(self._schedd, self._trial_job, [*_WATCHED, _PROXY_END, _FAILED_STARTS])),
            {},
        )

    def _why_closed(self) -> str | None:
        if self._ad.get("StartSchedulerUniverse") is False:
            return "START_SCHEDULER_UNIVERSE is false"
        limit = self._ad.get("MaxRunningSchedulerJobsPerOwner")
        if limit is None or limit > self._ad.get(_DAGS_RUNNING, 0):
            return None
        dags = Expr(f"JobUniverse == 7 && JobStatus == 2 && {ENDS} =?= undefined")
        running = self._condor.query(self._schedd, all_of(dags, equals("User", self._user or "")), ["User"])
        return f"MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER is {limit}" if len(running) >= limit else None

    def _read(self, folder: Path) -> tuple[_Said, str]:
        """Return what trial.sh has found, and the errors of bootstrap.sh."""
        files = (_FINDINGS, names.DAG_ERRORS)
        self._condor.fetch(self._schedd, self._trial_job, files, folder, self._deadline_s)
        output, errors = (
            path.read_text("utf-8", "replace") if (path := folder / name).exists() else "" for name in files
        )
        lines = re.findall(r"(?m)^trial (\w+) (\d+) (.*)", output)
        return {name: (status == "0", _shortened(text)) for name, status, text in lines}, _shortened(errors)

    def _call_failed(self, check: str, error: ScheddError) -> Finding:
        reason = str(error).partition(" failed: ")[2]
        if error.silent or error.timed_out or "Failed to connect" in reason:
            return failed(check, error, "Check that it runs, and its load. Its SchedLog says more.")
        if self._cluster is not None:
            proxy = ", and that it can receive a proxy" if self._has_proxy else ""
            remedy = f"Check that its SPOOL has room{proxy}. Its SchedLog says more. {_PAGE}"
            return failed(check, error, remedy)
        remedy = (
            "Log in under the name of a Unix account on the schedd's machine, other than root and condor. "
            "`condor_qusers` there shows whether that user is disabled."
        )
        return self._refusal(check, "the DAG job", reason, remedy)

    def _refusal(self, check: str, what: str, reason: str, usual_remedy: str) -> Finding:
        problem = f"It refuses {what}: {reason}"
        if "MAX_JOBS_" in reason:
            return skipped(check, f"Its queue is full at present: {reason}")
        if not _AT_THE_COMMIT.search(reason) or _OF_THE_OWNER.search(reason):
            return failed(check, problem, f"{usual_remedy} {_PAGE}")
        if self._needs_proxy and not self._has_proxy and re.search("(?i)proxy|x509|voms", reason):
            return skipped(check, f"{problem} (unlike a task, the trial has no proxy)")
        remedy = f"Have its submit requirements and job transforms admit {what}."
        if self._context.settings.uses_existing_pool:
            remedy = (
                f"Put what it asks for in the settings' [task_defaults]. Or ask its admin to admit {what}."
            )
        return failed(check, problem, f"{remedy} {_PAGE}")

    def _scripts(self, job: Ad, closed: str | None, said: _Said, errors: str) -> Finding:
        check = f"scripts {self._schedd}"
        if job.get("JobStatus") != JobStatus.COMPLETED:
            return self._did_not_end(check, job, closed, errors)
        path = "or add their folder to PATH in schedds.environment"
        if missing := said.get("missing", (True, ""))[1]:
            problem = f"It lacks {', '.join(missing.split())} in {said['path'][1]}."
            return failed(check, problem, f"Install them on the schedd's machine, {path}.")
        if "python" not in said:
            remedy = f"Check that program, and any script that it advertises as RemoteCondorSetup. {_PAGE}"
            return failed(check, f"The DAG job ends before DAGMan starts: {errors or 'no message.'}", remedy)
        python = said["python"][1]
        if not said["post"][0]:
            remedy = f"Install Python 3.6 or later as python3, and an env that knows -S, {path}."
            return failed(check, f"The POST script fails with {python}: {said['post'][1]}", remedy)
        if not said["tools"][0]:
            problem = f"A DAG job cannot use condor_q and condor_qedit: {said['tools'][1]}"
            return failed(check, problem, f"Let {self._user} log in on the schedd's machine, by FS. {_PAGE}")
        return ok(check, f"It has every program, and the POST script runs on {python}.")

    def _did_not_end(self, check: str, job: Ad, closed: str | None, errors: str) -> Finding:
        status, waited = job.get("JobStatus"), f"{self._deadline_s:g} s"
        if status == JobStatus.HELD and not awaits_spool(job):
            remedy = f"Check our account there, its SPOOL and its SYSTEM_PERIODIC_HOLD. {_PAGE}"
            return failed(check, f"It holds the DAG job: {job.get('HoldReason')}", remedy)
        if job.get(_FAILED_STARTS):
            remedy = f"Check /bin/bash, and that programs may run in its SPOOL. {_PAGE}"
            return failed(
                check, "It cannot execute the DAG job's script. Only its SchedLog says why.", remedy
            )
        if not _is_under_way(job):
            problem = f"It removed the DAG job: {job.get('RemoveReason', 'its history has the reason.')}"
            return failed(check, problem, "Check its SYSTEM_PERIODIC_REMOVE, and its SchedLog.")
        # A service's operators may have closed the schedd themselves. One user has no other.
        if closed and self._context.settings.uses_existing_pool and not self._ad.get(_DAGS_RUNNING):
            problem = f"It runs no DAG, and starts none: {closed}. So tasks would wait."
            return warning(check, problem, "Ask its admin to allow jobs of the scheduler universe.")
        if closed:
            return skipped(check, f"It starts no further DAG at present: {closed}.")
        if job.get("NumJobStarts"):
            remedy = "Unless it is overloaded, check any script that it advertises as RemoteCondorSetup."
            return warning(check, f"The trial job has not ended after {waited}. {errors}".strip(), remedy)
        if self._ad.get("StartSchedulerUniverse") is None:  # the expression depends on the job
            problem = f"It has not started the DAG job within {waited}."
            return warning(check, problem, "Have its START_SCHEDULER_UNIVERSE admit the DAG job.")
        return skipped(check, f"The trial job is idle after {waited}. If it is not busy, see its SchedLog.")

    def _nodes(self, said: _Said) -> Finding:
        check = f"nodes {self._schedd}"
        if "tidy" not in said:
            return skipped(check, "The trial job did not get that far.")
        if not said["node"][0]:
            remedy = f"Make condor_submit work for {self._user} on the schedd's machine."
            return self._refusal(check, "a DAG's nodes", said["node"][1], remedy)
        if not said["tidy"][0]:
            problem = f"It refuses the tidying job, which frees spool folders: {said['tidy'][1]}"
            return warning(check, problem, f"Have it admit jobs with {TIDIES} = true. {_PAGE}")
        if self._needs_proxy and (problem := self._why_no_renewal()):
            remedy = "Take it out of PROTECTED_JOB_ATTRS, SECURE_JOB_ATTRS and IMMUTABLE_JOB_ATTRS."
            return warning(check, f"We cannot set a job's {_PROXY_END}: {problem}", remedy)
        return ok(check, "It accepts a DAG's nodes.")

    def _why_no_renewal(self) -> str:
        """Try the edit on the trial job, since the schedd has removed the node at that job's end."""
        later = int(time.time()) + DAY
        try:
            # An immutable attribute can still be set once.
            for end in (later - 1, later):
                self._condor.edit(self._schedd, self._trial_job, _PROXY_END, end)
            job = self._job()
        except ScheddError as error:
            return str(error)
        return "" if job.get(_PROXY_END) == later else "it ignores the edit."


_AS_A_NODE: SubmitCommands = {
    "MY.DAGManJobId": Expr("$ENV(CRAB_TRIAL_CLUSTER)"),
    "MY.DAGNodeName": "Job1",
    "requirements": Expr("false && ($(requirements))"),
}


def _first_node(bundle: bytes) -> str:
    """Return Job.submit, with the macros that DAGMan would put in front of it."""
    dag, description = (member_of(BytesIO(bundle), name).decode() for name in (names.DAG, "Job.submit"))
    values = " ".join(re.findall("(?m)^VARS .*", dag)).replace("$(RETRY)", "0")
    return (
        "".join(f"{name} = {value}\n" for name, value in re.findall(r'(\w+)="(.*?)"', values)) + description
    )


def _changed(description: str, commands: SubmitCommands) -> str:
    """Of two lines with the same command, the later one counts."""
    return description.removesuffix("queue\n") + describe(commands) + "queue\n"


def _is_under_way(job: Ad) -> bool:
    return bool(job) and (job["JobStatus"] in (JobStatus.IDLE, JobStatus.RUNNING) or awaits_spool(job))


def _shortened(text: str) -> str:
    text = printable(" ".join(text.split()))
    return text if len(text) <= MAX_QUOTED else f"...{text[-MAX_QUOTED:]}"
