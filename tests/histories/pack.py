"""A node whose HTCondor job runs several jobs in turn. Its POST script and its policy are the real ones."""

import re
from contextlib import chdir
from types import SimpleNamespace

from actions.dag import names
from actions.runtime import packs, postjob
from actions.runtime.job.result import heading
from tests.histories.ads import COMPLETED, HELD, IDLE, RUNNING, commands_in
from tests.histories.ledger import FULL_SPOOL, LOSSES
from tests.histories.node import EXIT_CODES, NO_ROOM, OUTPUT_NOT_SENT, STOPPED, Node, NodeJob
from tests.histories.wrapper import SITE, files_of, inputs_of
from worker.condor.dags import PACKED_JOBS

MEMORY = 50660


class Pack(Node):
    def __init__(self, dag, pack_id, specs, dag_file, description):
        super().__init__(dag, specs[pack_id])
        members = re.search(rf'(?m)^VARS Job{pack_id} .* members="(.*?)"', dag_file)[1]
        self.specs, self.commands = [specs[i] for i in members.split(",")], commands_in(description)
        self._script = re.search(rf"(?m)^SCRIPT POST Job{pack_id} post.py (.*) \$RETURN \$JOBID$", dag_file)[
            1
        ]

    @property
    def may_be_submitted(self):
        return not (self.job or self.is_over or self.given_up)

    def startable(self):
        return [spec.id for spec in (self.job.left if self.job else self.specs)]

    def _queued(self):
        return self.dag.schedd.add(PackJob, self)

    def _run_script(self):
        with chdir(self.dag.folder):
            status = packs.main([*self._script.split(), *map(str, self._returned)])
        self.given_up |= status == postjob.FAILED
        return status


class PackJob(NodeJob):
    def __init__(self, schedd, cluster, node):
        super().__init__(schedd, cluster, node)
        self.left, self._ended, self._run, self._damage = list(node.specs), [], None, None
        self.set(RequestMemory=2200, **{PACKED_JOBS: ",".join(spec.id for spec in node.specs)})

    def moves(self):
        may_start = self.matches(self.node.commands["requirements"].replace("$(requirements)", "true"))
        return (move for move in super().moves() if may_start or move != self._start)

    def _start(self):
        self.enter(RUNNING, NumJobStarts=1, NumShadowStarts=1, MachineAttrGLIDEIN_CMSSite0=SITE)
        self._event("001", "Job executing on host: <127.0.0.1:9618>", "\tSlotName: slot1_1@node")
        self.left, self._ended = list(self.node.specs), []
        self._start_next()

    def _start_next(self):
        spec = self.left[0]
        shared = {name: getattr(self, name) for name in ("dag", "schedd", "cluster", "retry")}
        self._run = _Run(**shared, id=spec.id, spec=spec, read=inputs_of(spec))
        self._fate, seconds = self.schedd.ledger.starts(self._run)
        self._ends = self.story.now + seconds

    def end(self):
        """Its present job ends. What is to become of that job's files becomes of the pack's."""
        self.schedd.ledger.ends(self._run, self._fate)
        self.schedd.changes += 1
        if self._fate == "skip":
            del self._run.read[-1]
        if self._fate in (*LOSSES, *FULL_SPOOL):
            self._damage = self._fate
        self._note_end({**EXIT_CODES, "memory": MEMORY}.get(self._fate, 0))
        del self.left[0]
        if self.left:
            return self._start_next()
        status = int(any(run.exit_code for run in self._ended))
        self._write_files(status)
        if self._damage == "full":
            self._event("012", "Job was held.", f"\t{NO_ROOM}\n\tCode {OUTPUT_NOT_SENT} Subcode 28")
        if self._damage in FULL_SPOOL:
            return self.enter(HELD, HoldReasonCode=OUTPUT_NOT_SENT, HoldReason=NO_ROOM)
        self._event("005", "Job terminated.", f"\t(1) Normal termination (return value {status})")
        self.enter(COMPLETED, ExitCode=status)
        self.node.ended(status, f"{self.cluster}.0")

    def _note_end(self, exit_code):
        run = self._run
        run.exit_code, (run.result, run.report) = exit_code, files_of(run, exit_code)
        self._ended.append(run)

    def evict(self, with_files):
        self.story.tell(self, "is evicted" if with_files else "loses its node")
        if with_files:
            self._send_back(STOPPED)
        else:
            self._forgive(may_run_again=True)
        self._event("004", "Job was evicted.", "\t(0) CPU times")
        self.enter(IDLE)

    def _send_back(self, exit_code, damage=None):
        self._note_end(exit_code)
        self._write_files(None)

    def _write_files(self, status):
        results = reports = b""
        for run in self._ended:
            results += heading(run.id)
            reports += (
                f"{run.id} {run.exit_code} {len(results)} {len(run.result)} ".encode() + run.report + b"\n"
            )
            results += run.result
        damage = "result-cut" if self._damage in FULL_SPOOL else self._damage
        for kind, name, content in (
            ("result", names.result, results),
            ("report", names.report, reports + b"{}\n"),
        ):
            if damage != f"{kind}-lost":
                arrived = content[: len(content) // 2] if damage == f"{kind}-cut" else content
                self.dag.write(f"{names.JOBS}/{name(self.id, 0)}", arrived)
        if damage:
            self._forgive(may_run_again=status != 0 or self._damage in FULL_SPOOL)

    def _forgive(self, may_run_again):
        """The successes in this slot need not count. Only an exit with 0 tells of them all the same."""
        task = self.dag.task
        for run in (run for run in self._ended if not run.exit_code):
            if task.successes.get(run.id) is run:
                del task.successes[run.id]
            task.waived[run.id].append(run)
            if may_run_again:
                task.exited_well.discard(run.id)


class _Run(SimpleNamespace):
    def __str__(self):
        return f"{self.dag} job {self.id} (in {self.cluster})"
