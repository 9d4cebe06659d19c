"""A real pool, and a view of it that does not go through the product's gateway."""

import signal
from contextlib import contextmanager, suppress

import psutil

from tests.support.waiting import eventually
from worker.condor.processes import CallFailed, Helpers
from worker.stack.pool import SCHEDDS, Pool

ONE, TWO = SCHEDDS

# A task can ask, through its ads, to be refused by some schedds or to have its DAG left idle.
TEST_SWITCHES = """
SUBMIT_REQUIREMENT_NAMES = Welcome
SUBMIT_REQUIREMENT_Welcome = !stringListMember(MY.Name, TARGET.TestRefusedAt ?: "")
SUBMIT_REQUIREMENT_Welcome_REASON = "this schedd takes no more today"
START_SCHEDULER_UNIVERSE = TARGET.TestStayIdle =!= true
"""
# With so few ads, a fork for each query costs more than the answer.
NO_FORKS = "COLLECTOR_QUERY_WORKERS = 0\nSCHEDD_QUERY_WORKERS = 0\n"


def _schedd(collector, name):
    import htcondor2

    return htcondor2.Schedd(collector.locate(htcondor2.DaemonType.Schedd, name))


def _ads(collector, name, constraint, projection, history):
    from worker.condor.helper import _evaluated

    schedd = _schedd(collector, name)
    ads = (
        schedd.history(constraint, projection, match=-1) if history else schedd.query(constraint, projection)
    )
    return [{**_evaluated(ad, projection), "schedd": name} for ad in ads]


def _act(collector, name, action, constraint):
    import htcondor2

    return _schedd(collector, name).act(getattr(htcondor2.JobAction, action), constraint)["TotalSuccess"]


def _edit(collector, name, constraint, attribute, value):
    _schedd(collector, name).edit(constraint, attribute, value)


def _submit(collector, name, description):
    import htcondor2

    return _schedd(collector, name).submit(htcondor2.Submit(description)).cluster()


class PoolView:
    """What tests ask of any pool. A subclass has `collector`, `process`, and helpers as `_view`."""

    schedds = SCHEDDS
    spools = "pool/spool*"
    """A pattern for the spool folders, below the top folder as the daemons see it."""

    def _call(self, function, *arguments):
        with self._view.borrowed() as helper:
            return helper.call("with_collector", (self.collector, function, arguments), 120)

    def _ask(self, schedds, *query):
        names = self.schedds if schedds is None else schedds
        return [ad for name in names for ad in self._call(_ads, name, *query)]

    def queue(self, constraint="true", projection=(), schedds=None):
        """Job ads in the queues, as dicts of values with a further key "schedd"."""
        return self._ask(schedds, constraint, list(projection), False)

    def history(self, constraint="true", projection=(), schedds=None):
        return self._ask(schedds, constraint, list(projection), True)

    def ever(self, constraint, projection=(), schedds=None):
        """Ads from queues and histories, oldest first."""
        projection = projection and (*projection, "ClusterId", "QDate")
        ads = self.queue(constraint, projection, schedds) + self.history(constraint, projection, schedds)
        unique = {(ad["schedd"], ad["ClusterId"]): ad for ad in ads}
        return sorted(unique.values(), key=lambda ad: (ad["QDate"], ad["ClusterId"]))

    def dags(self, task, schedds=None):
        return self.ever(f'CRAB_ReqName =?= "{task}" && CRAB_DAGType =?= "BASE"', schedds=schedds)

    def nodes(self, task, schedds=None):
        return self.ever(f'CRAB_ReqName =?= "{task}" && CRAB_DAGType =?= "Job"', schedds=schedds)

    def live(self, task, schedds=None):
        """The task's DAGs and jobs that are idle, running or waiting for their files."""
        state = (
            "JobStatus <= 2 || JobStatus >= 6 || HoldReasonCode =?= 16 && JobStatus == 5 || CurrentHosts > 0"
        )
        return self.queue(f'CRAB_ReqName =?= "{task}" && ({state})', ["ClusterId", "JobStatus"], schedds)

    def act(self, schedd, action, constraint):
        """`action` is Hold, Release, Remove or RemoveX."""
        return self._call(_act, schedd, action, constraint)

    def edit(self, schedd, constraint, attribute, value):
        self._call(_edit, schedd, constraint, attribute, value)

    def submit(self, schedd, description):
        return self._call(_submit, schedd, description)

    def processes(self, program):
        found = []
        for process in psutil.Process(self.process.pid).children(recursive=True):
            with suppress(psutil.Error):
                if process.name() == program[:15] or process.name() == program:
                    found.append(process)
        return found

    def schedd_process(self, schedd):
        def find():
            for process in self.processes("condor_schedd"):
                with suppress(psutil.Error):
                    is_second = "SCHEDD2" in process.cmdline()
                    if process.parent().name() == "condor_master" and is_second == (schedd == TWO):
                        return process

        return eventually(find, f"the process of {schedd}")

    def dagman_of(self, dag):
        def find():
            for process in self.processes("condor_dagman"):
                with suppress(psutil.Error):  # an earlier test's may be ending
                    if process.environ().get("CRAB_TOKEN") == dag["CRAB_SubmitToken"]:
                        return process

        return eventually(find, "DAGMan")

    @contextmanager
    def frozen(self, process):
        """Stop a daemon, given as a process or a schedd's name. It accepts connections and never answers."""
        process = self.schedd_process(process) if isinstance(process, str) else process
        process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)

    def wait_for_schedds(self):
        def answer():
            with suppress(CallFailed):
                return self.queue("false") == []

        eventually(answer, "the schedds to answer")


class RealPool(PoolView, Pool):
    def __init__(self, folder, extra_config="", system=None, node=None):
        super().__init__(folder, TEST_SWITCHES + extra_config, system, node)
        self._view = Helpers(str(self.client_config))
        self.wait_until(self.is_complete)

    def clear(self):
        """Forget all jobs, or each query would take longer with each test. Running ones go next time."""
        for schedd in SCHEDDS:
            for action, jobs in (("Remove", "JobStatus != 3"), ("RemoveX", "(CurrentHosts ?: 0) == 0")):
                with suppress(CallFailed):  # there is none
                    self.act(schedd, action, jobs)
        for history in self.folder.glob("spool*/history"):
            history.write_bytes(b"")

    def stop(self):
        self._view.stop()
        super().stop()
