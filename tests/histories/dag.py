"""The DAG job, with what bootstrap.sh and DAGMan do. Its policy is that of the real description."""

import re
import tarfile
from functools import partial

import msgspec

from actions.dag import names
from tests.histories.ads import (
    BY_POLICY,
    BY_USER,
    COMPLETED,
    HELD,
    IDLE,
    REMOVED,
    RUNNING,
    SPOOLING,
    Job,
    commands_in,
    constant,
)
from tests.histories.node import Node
from tests.histories.pack import Pack
from worker.api import JobSpec
from worker.condor.dags import ROUND_ENDED, TOKEN

_READ = (names.DAG, "Job.submit", "Pack.submit", names.PACKS, "policy.json", "jobs.", names.TASK)
REFUSAL = "This round has ended and does not run again."


class Dag(Job):
    def __init__(self, schedd, cluster, commands):
        super().__init__(schedd, cluster, commands)
        self.folder = schedd.folder / str(cluster)
        self.set(Iwd=str(self.folder))
        self.task = schedd.ledger.tasks[self.values["CRAB_ReqName"]]
        self.token = self.values[TOKEN]
        self.nodes = []
        self.has_files = self.has_process = self.has_rescue_file = self.has_run = False
        self.signal = None
        """One that DAGMan has yet to act on."""
        self.posts_from = 0
        self.post_fault = None
        self.abandoned = self.disturbed = False
        """Disturbed: an operator has removed it or one of its jobs, or a POST script has died."""
        self._staged = False
        self.task.dags.append(self)

    def __str__(self):
        return f"{self.task} round {self.values['CRAB_Attempt']} ({self.schedd.name} {self.cluster})"

    @property
    def may_go_on(self):
        """Whether DAGMan runs, or would after at most a release."""
        startable = self.status not in (REMOVED, COMPLETED) and not self.values.get(ROUND_ENDED)
        return self.has_process or (self.has_files and startable and not self.has_rescue_file)

    def startable(self):
        """Return the jobs that it runs, or may yet start."""
        may_go_on = self.may_go_on
        nodes = (node for node in self.nodes if node.is_live or (may_go_on and node.may_be_submitted))
        return [job_id for node in nodes for job_id in node.startable()]

    def spool(self, folder):
        with tarfile.open(folder / names.BUNDLE) as bundle:
            files = {
                m.name: bundle.extractfile(m).read().decode() for m in bundle if m.name.startswith(_READ)
            }
        (self.folder / names.JOBS).mkdir(parents=True)
        (self.folder / "killed").mkdir()
        (self.folder / names.DAG).touch()
        (self.folder / "policy.json").write_text(files["policy.json"])
        self.stageout = msgspec.json.decode(files[names.TASK])["body"]["stageout"]
        text = files[names.DAG]
        self.node_commands = commands_in(files["Job.submit"])
        self.defer_status, self.defer_s = map(int, re.search(r"DEFER (\d+) (\d+) POST", text).groups())
        self.retries, self.unless_exit = map(
            int, re.search(r"ALL_NODES (\d+) UNLESS-EXIT (\d+)", text).groups()
        )
        bodies = [msgspec.json.decode(files[name])["body"] for name in files if name.startswith("jobs.")]
        by_id = {s.id: s for body in bodies for s in msgspec.convert(body, list[JobSpec], str_keys=True)}
        self.own_retries = {job_id: int(n) for job_id, n in re.findall(r"(?m)^RETRY Job(\S+) (\d+)", text)}
        if names.PACKS in files:
            (self.folder / names.PACKS).write_text(files[names.PACKS])
        self.nodes = [
            Pack(self, job_id, by_id, text, files[file])
            if file == "Pack.submit"
            else Node(self, by_id[job_id])
            for job_id, file in re.findall(r"(?m)^JOB Job(\S+) (\S+)", text)
        ]
        self.has_files = self._staged = True
        self.story.tell(self, f"has its files, for jobs {[node.id for node in self.nodes]}")
        self.schedd.ledger.tally["DAGs"] += 1

    def write(self, name, content):
        if self.cluster in self.schedd.queue:
            with open(f"{self.folder}/{name}", "ab") as file:
                file.write(content.encode() if isinstance(content, str) else content)

    def moves(self):
        if self._staged and self.status == HELD:
            yield self._end_spooling
        if self.status <= RUNNING and self.policy("periodic_hold"):
            yield partial(self.hold, None, BY_POLICY, constant(self.commands["periodic_hold_reason"]))
        if self.status == IDLE and not self.has_process:
            yield self._start
        # Before it gets round to a signal, DAGMan may go on with its nodes.
        if self.signal:
            yield self._obey
        for node in self.nodes:
            if self.has_process:
                yield from node.moves()
        if self.has_process and not self.signal and all(node.is_over for node in self.nodes):
            yield self._finish
        if (
            self.status == HELD
            and self.values["HoldReasonCode"] != SPOOLING
            and self.policy("periodic_remove")
        ):
            yield partial(self.remove, "The job attribute PeriodicRemove evaluated to TRUE")
        if not self.has_process:
            yield from super().moves()

    def _end_spooling(self):
        self._staged = False
        self.release()

    def _start(self):
        self.enter(RUNNING, NumJobStarts=self.values["NumJobStarts"] + 1, CurrentHosts=1)
        if self.has_rescue_file or self.values.get(ROUND_ENDED):
            self.write(names.DAG_ERRORS, REFUSAL)
            return self._exit(1)
        self.story.tell(self, "DAGMan starts")
        if not self.has_run:
            for name in (
                names.NODE_STATE,
                names.journal(0),
                names.DAGMAN_LOG,
                names.DAG_ERRORS,
                names.NODES_LOG,
            ):
                self.write(name, "")
        self.has_process = self.has_run = True
        for node in self.nodes:
            node.recover()

    def _finish(self):
        states = [node.state for node in self.nodes]
        self.set(DAG_NodesDone=states.count("done"), DAG_NodesFailed=states.count("failed"))
        self.has_rescue_file = "failed" in states
        self._exit(int(self.has_rescue_file))

    def _exit(self, code):
        self.story.tell(self, f"exits with {code}")
        self._lose_process()
        self.set(ExitCode=code, ExitBySignal=False)
        if self.policy("on_exit_hold"):
            reason = constant(self.commands["on_exit_hold_reason"])
            self.enter(HELD, HoldReasonCode=BY_POLICY, HoldReason=reason)
        else:
            self.enter(COMPLETED if self.policy("on_exit_remove") else IDLE)

    def _obey(self):
        if self.signal == "SIGUSR1":
            self.has_rescue_file = True
            self._remove_nodes("DAG Abort: DAG is exiting and writing rescue file.")
        self.story.tell(self, f"DAGMan ends on {self.signal}")
        self._lose_process()

    def _lose_process(self):
        self.has_process, self.signal = False, None
        self.set(CurrentHosts=0)
        self.schedd.changes += 1

    def _remove_nodes(self, reason):
        for node in self.nodes:
            if node.is_live:
                node.job.remove(reason)

    def hold(self, signal, code=BY_USER, reason="via condor_hold (by user operator)"):
        """`signal` is one that an operator has set in place of the DAG's own."""
        signal = signal or self.commands["hold_kill_sig"]
        self.story.tell(self, f"is held with {signal}: {reason}")
        self.enter(HELD, HoldReasonCode=code, HoldReason=reason)
        if self.has_process:
            self.signal = self.signal or signal

    def release(self):
        self.story.tell(self, "is released")
        self.enter(
            IDLE, LastHoldReasonCode=self.values["HoldReasonCode"], HoldReasonCode=None, HoldReason=None
        )

    def remove(self, reason):
        self.story.tell(self, f"is removed: {reason}")
        super().remove(reason)
        self._remove_nodes("removed because <OtherJobRemoveRequirements> fired")
        if self.has_process:
            self.signal = self.signal or "SIGUSR1"

    def force_out(self):
        """condor_rm -forcex, which takes the spool folder along."""
        if self.has_process:
            self._obey()
        self.leave()

    def leave(self):
        self.story.tell(self, "leaves the queue")
        super().leave()

    def kill_dagman(self):
        self.story.tell(self, "DAGMan is killed")
        self._lose_process()
        if self.status == RUNNING:
            self.set(ExitBySignal=True)
            self.enter(COMPLETED if self.policy("on_exit_remove") else IDLE)

    def lose_schedd(self):
        if self._staged:  # it forgets that the files have come
            self._staged = self.has_files = False
        if self.has_process:
            self._lose_process()
        if self.status == RUNNING:
            self.enter(IDLE, HoldReasonCode=SPOOLING)
