"""A DAG's node and its jobs. The POST script is the real one, and works on real files."""

import os
from contextlib import chdir
from functools import partial

from actions.dag import names
from actions.runtime import postjob
from tests.histories.ads import COMPLETED, HELD, IDLE, RUNNING, Job
from tests.histories.ledger import FULL_SPOOL
from tests.histories.wrapper import SITE, files_of, inputs_of
from worker.condor.dags import TOKEN

EXIT_CODES = {"passing": 8001, "final": 8002}
STOPPED = 50669
OUTPUT_NOT_SENT = 12
NO_ROOM = "Transfer output files failure at access point: (errno 28) No space left on device"
_LIVE = (IDLE, RUNNING, HELD)
_KEPT = ("periodic_remove", "leave_in_queue", "MY.CRAB_DAGType", "MY.CRAB_ReqName", "MY.CRAB_TaskEndTime")


def _event_text(story, code, cluster, text):
    return f"{code} ({cluster:03d}.000.000) {story.stamp} {text}\n...\n"


class Node:
    """DAGMan's event log keeps all of this across its restarts."""

    def __init__(self, dag, spec):
        self.dag, self.spec, self.id = dag, spec, spec.id
        self.commands, self.retries = dag.node_commands, dag.own_retries.get(spec.id, dag.retries)
        self.state = "ready"
        """Then queued and post, and again from the start, or done or failed."""
        self.retry = 0
        self.job = None
        self.given_up = False
        """The POST script has said so, whether or not DAGMan has heard it."""
        self._returned = None
        self._deferred_until = 0

    @property
    def is_over(self):
        return self.state in ("done", "failed")

    @property
    def is_live(self):
        return self.job is not None and self.job.status in _LIVE

    @property
    def may_be_submitted(self):
        return not (self.is_over or self.given_up or (self.job and self.job.values.get("ExitCode") == 0))

    def startable(self):
        return [self.id]

    def recover(self):
        self._deferred_until = 0

    def moves(self):
        if self.state == "ready":
            yield self._submit
        if self.state == "post" and self.dag.story.now >= max(self._deferred_until, self.dag.posts_from):
            yield self._post

    def ended(self, returned, condor_id):
        self.state, self._returned = "post", (returned, condor_id)

    def _submit(self):
        dag = self.dag
        if self.retry and not self._retry_file(self.retry).exists():
            return self.ended(postjob.SUBMIT_FAILED, "-1.-1")
        if dag.schedd.refusal:
            tried = f"{dag.story.stamp} Submitting HTCondor Node Job{self.id} job(s)...\n"
            failed = f"{dag.story.stamp} Failed to submit job Job{self.id}: SCHEDD:2:{dag.schedd.refusal}\n"
            dag.write(names.DAGMAN_LOG, tried + failed)
            return self.ended(postjob.SUBMIT_FAILED, "-1.-1")
        self.state = "queued"
        self.job = self._queued()

    def _queued(self):
        return self.dag.schedd.add(NodeJob, self)

    def _retry_file(self, retry):
        return self.dag.folder / names.JOBS / f"retry.{self.id}.{retry}.submit"

    def _post(self):
        dag = self.dag
        fault, dag.post_fault = dag.post_fault, None
        status = None if fault == "before" else self._run_script()
        dag.story.tell(
            dag, f"POST of job {self.id}: {status}" + (f", dies {fault} its work" if fault else "")
        )
        dag.schedd.changes += 1
        if fault:
            dag.disturbed, status = True, -9
        if status == dag.defer_status:
            self._deferred_until = dag.story.now + dag.defer_s
            return
        end = f"(1) Normal termination (return value {status})"
        end = "(0) Abnormal termination (signal 9)" if fault else end
        cluster = int(self._returned[1].partition(".")[0])
        text = f"POST Script terminated.\n\t{end}\n    DAG Node: Job{self.id}"
        dag.write(names.NODES_LOG, _event_text(dag.story, "016", cluster, text))
        if status in (0, dag.unless_exit) or self.retry == self.retries:
            self.state = "failed" if status else "done"
        else:
            self.state, self.retry = "ready", self.retry + 1

    def _run_script(self):
        dag, leave = self.dag, self._retry_file(self.retry + 1)
        had_leave = leave.exists()
        with chdir(dag.folder):
            status = postjob.post(self.id, self.retry, self.retries, *self._returned)
        if not had_leave and leave.exists():
            os.utime(leave, (dag.story.now, dag.story.now))
        if status and self.job:
            self.job.set(JobExitCode=1, LeaveJobInQueue=False)
        self.given_up |= status == postjob.FAILED
        return status


class NodeJob(Job):
    def __init__(self, schedd, cluster, node):
        super().__init__(
            schedd, cluster, {name: text for name, text in node.commands.items() if name in _KEPT}
        )
        self.node, self.dag, self.id, self.retry = node, node.dag, node.id, node.retry
        self.spec, self.read = node.spec, inputs_of(node.spec)
        self.result = self.report = None
        self.set(CRAB_Id=node.id, RequestMemory=2000, **{TOKEN: node.dag.token})
        self.enter(IDLE)
        self._event("000", "Job submitted from host: <127.0.0.1:9618>", schedd.node_line.format(self.id))

    def __str__(self):
        return f"{self.dag} job {self.id} ({self.cluster})"

    def enter(self, status, **values):
        super().enter(status, **values)
        self.set(LeaveJobInQueue=self.policy("leave_in_queue"))

    def _event(self, code, title, detail):
        text = _event_text(self.story, code, self.cluster, f"{title}\n{detail}")
        self.dag.write(names.NODES_LOG, text)
        self.dag.write(f"{names.JOBS}/job.{self.id}.{self.retry}.log", text)

    def moves(self):
        if self.status == IDLE:
            yield self._start
        if self.status == RUNNING and self.story.now >= self._ends:
            yield self.end
        if self.status in _LIVE and self.policy("periodic_remove"):
            yield partial(self.remove, self.evaluate(self.node.commands["MY.PeriodicRemoveReason"]))
        yield from super().moves()

    def _start(self):
        self._fate, seconds = self.schedd.ledger.starts(self)
        self._ends = self.story.now + seconds
        self.enter(RUNNING, NumJobStarts=1, MachineAttrGLIDEIN_CMSSite0=SITE)
        self._event("001", "Job executing on host: <127.0.0.1:9618>", "\tSlotName: slot1_1@node")

    def end(self):
        self.schedd.ledger.ends(self, self._fate)
        if self._fate == "memory":
            self.set(MemoryUsage=2001)
            assert self.policy("periodic_remove")
            return self.remove(self.evaluate(self.node.commands["MY.PeriodicRemoveReason"]))
        if self._fate == "skip":
            del self.read[-1]
        exit_code = EXIT_CODES.get(self._fate, 0)
        self._send_back(exit_code, "result-cut" if self._fate in FULL_SPOOL else self._fate)
        if self._fate == "full":
            self._event("012", "Job was held.", f"\t{NO_ROOM}\n\tCode {OUTPUT_NOT_SENT} Subcode 28")
        if self._fate in FULL_SPOOL:
            return self.enter(HELD, HoldReasonCode=OUTPUT_NOT_SENT, HoldReason=NO_ROOM)
        status = exit_code % 256
        self._event("005", "Job terminated.", f"\t(1) Normal termination (return value {status})")
        self.enter(COMPLETED, ExitCode=status)
        self.node.ended(status, f"{self.cluster}.0")

    def _send_back(self, exit_code, damage=None):
        self.result, self.report = files_of(self, exit_code)
        for kind, name, content in (
            ("result", names.result, self.result),
            ("report", names.report, self.report),
        ):
            if damage != f"{kind}-lost":
                arrived = content[: len(content) // 2] if damage == f"{kind}-cut" else content
                self.dag.write(f"{names.JOBS}/{name(self.id, self.retry)}", arrived)

    def remove(self, reason):
        was = self.status
        super().remove(reason)
        if was == RUNNING:
            self._send_back(STOPPED)
            self._event("004", "Job was evicted.", "\t(0) CPU times")
        if was in _LIVE:
            self.story.tell(self, f"is removed: {reason}")
            self._event("009", "Job was aborted.", f"\t{reason}")
            self.node.ended(postjob.REMOVED, f"{self.cluster}.0")
