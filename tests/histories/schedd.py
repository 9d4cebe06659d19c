"""A schedd as the gateway's helper process sees it: each of its calls, with their quirks."""

import subprocess
from contextlib import contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path

from tests.histories.ads import COMPLETED, HELD, REMOVED, SPOOLING, Job, commands_in, constant
from tests.histories.dag import Dag
from tests.histories.node import NodeJob
from worker.condor.gateway import Gateway
from worker.condor.processes import CallFailed

NODE_LINES = {
    "north": "    DAG Node: Job{}",
    "south": '    [ DAGNodeName = "Job{}"; JobBatchName = "RunJobs.dag+1" ]',
}
"""How each schedd names the node in a submit event: as HTCondor does before 25.11, and since."""


class Tidier(Job):
    """The job that frees spool folders. Its script is the real one."""

    def spool(self, folder):
        subprocess.run([folder / "tidy.sh"], cwd=folder, check=True)
        self.enter(COMPLETED)


class Schedd:
    def __init__(self, name, story, ledger, folder):
        self.name, self.story, self.ledger, self.folder = name, story, ledger, folder
        self.node_line = NODE_LINES[name]
        self.queue, self.history = {}, []
        self.outage = None
        """While it is "down" nothing runs. While it is "silent" all goes on, and calls time out."""
        self.refusal = None
        """The reason for which it refuses every node."""
        self.late_calls = []
        self.changes = 0
        self._clusters = 0
        self._unspooled = {}

    def add(self, kind, *arguments):
        self._clusters += 1
        job = self.queue[self._clusters] = kind(self, self._clusters, *arguments)
        return job

    def _matching(self, constraint):
        return [job for job in self.queue.values() if job.matches(constraint)]

    def moves(self):
        if self.outage != "down":
            for job in list(self.queue.values()):
                if job.cluster in self.queue:
                    yield from job.moves()
        if self.late_calls and not self.outage:
            yield self._serve_late

    def _serve_late(self):
        with suppress(CallFailed, FileNotFoundError):
            self.late_calls.pop(0)()

    def go_down(self):
        self.outage = "down"
        self.late_calls.clear()
        for job in self.queue.values():
            if isinstance(job, Dag):
                job.lose_schedd()

    def on_query(self, constraint, projection):
        return [job.shown(projection) for job in self._matching(constraint)]

    def on_history(self, constraint, projection, older):
        ads = []
        for job in reversed(self.history):
            if job.matches(older):
                return ads, True
            ads += [job.shown(projection)] * job.matches(constraint)
        return ads, False

    def on_submit(self, description, folder):
        commands = commands_in(description)
        job = self.add(Dag if "MY.CRAB_DAGType" in commands else Tidier, commands)
        job.enter(HELD, HoldReasonCode=SPOOLING, HoldReason="Spooling input data files")
        self._unspooled[job.cluster] = Path(folder)
        return job.cluster

    def on_spool(self, cluster):
        job = self.queue.get(cluster)
        if job and job.status == HELD:  # after a removal it reports success all the same
            job.spool(self._unspooled.pop(cluster))

    def on_remove(self, constraint, reason):
        jobs = [job for job in self._matching(constraint) if job.status != REMOVED]
        for job in jobs:
            if isinstance(job, Dag | NodeJob):
                self.ledger.service_removes(job, reason)
        for job in jobs:
            if job.status != REMOVED:
                job.remove(reason)
        return len(jobs)

    def on_edit(self, constraint, attribute, value):
        for job in self._matching(constraint):
            job.set(**{attribute: constant(value)})
            self.changes += 1

    def on_fetch(self, constraint, files, folder):
        dags = self._matching(constraint)
        if not dags:
            raise CallFailed("Unable to edit jobs matching constraint")
        for name in constant(files).split(","):
            if not (dags[0].folder / name).exists():
                raise CallFailed(f"reading from file {name}: (errno 2) No such file or directory")
            Path(folder, Path(name).name).write_bytes((dags[0].folder / name).read_bytes())


class Helpers:
    """Stands in for the processes in which the bindings run."""

    def __init__(self, schedds, faults):
        self._schedds, self._faults = schedds, faults

    @contextmanager
    def borrowed(self):
        yield self

    def side_by_side(self, call, subjects):
        """In turn, so that a seed always gives the same history."""
        return [call(subject) for subject in subjects]

    def call(self, name, arguments, _deadline_s):
        if name == "with_collector":
            return [{"Name": name} for name in self._schedds] * (arguments[1].__name__ == "_schedd_ads")
        schedd, run = self._schedds[arguments[0]["Name"]], self._faults.runs[-1]

        def error(timed_out):
            self._faults.trouble(schedd.name, run)
            return CallFailed("no answer" if timed_out else "Failed to connect", timed_out=timed_out)

        def do():
            if schedd.outage:
                raise error(schedd.outage == "silent")
            return getattr(schedd, f"on_{name}")(*arguments[1:])

        if name == "submit" and run.task:
            schedd.ledger.decides(run)
        answer = self._faults.call("schedd", do, error, schedd.late_calls.append)
        if name == "query":
            run.heard.add(schedd.name)
        return answer


def gateway(services, helpers):
    """The real one, with its marking of silent schedds and its search for missing files."""
    real = Gateway(services.settings, lambda: services.stats, partial(_location, services))
    real._helpers = helpers
    real._slot = lambda schedd: nullcontext()
    return real


def _location(services, schedd):
    return services.directory.location(schedd)
