"""What has really happened to each task, kept apart from anything that the service believes."""

from collections import Counter, defaultdict

from tests.histories.ads import HELD, RUNNING
from tests.histories.story import HOUR
from tests.histories.wrapper import inputs_of

QUICK_S, SLOW_S = 20, 5 * HOUR
SUCCESSES = ("ok", "skip")
"""A job that skips leaves its last input unread."""
LOSSES = ("report-lost", "report-cut", "result-lost", "result-cut")
"""The job exits with 0, and this becomes of its files at the schedd."""
FULL_SPOOL = ("full", "full-unlogged")
"""Its report arrives and its result does not, so it is held. The event log may have no room to say so."""


class Task:
    def __init__(self, name, inputs, plots, output_bytes, created, first=None):
        self.name, self.inputs, self.output_bytes, self.created = name, inputs, output_bytes, created
        self.first = first or self
        """The task that it is a recovery of, perhaps of a recovery."""
        self.plots = plots
        """By input, how the runs that get it end, with "slow-" before it or not. Then they end ok.

        The ends are those above, and the failures passing, memory and final.
        """
        self.dags = []
        self.successes = {}
        """By job, the run that counts."""
        self.waived = defaultdict(list)
        """By job, successes that need not count: their files went before collection, or the user said so."""
        self.exited_well = set()
        self.resubmitted = self.purged = self.files_deleted = False
        self.last_fates = {}
        self.delivered = set()
        self.accepted = self.kill_asked = self.kill_accepted = self.kill_confirmed = False
        self.shown_killed = False
        self.must_be_killed = False
        """An operator has removed one of its live DAGs."""
        self.troubles = Counter()
        """Of its steps, by kind, since the last step that went well."""
        self.worn_out = self.abandoned = False
        self.unknown = set()
        """The DAGs that a restore has taken out of its record, until the record has them again."""
        self.excuse = None
        """Which of the documented limits it has met. Then a job may run twice, or a result be lost."""

    def __str__(self):
        return self.name.partition("_crab_")[2]

    def plot_of(self, job):
        return next((self.plots[name] for name in inputs_of(job.spec) if self.plots.get(name)), ["ok"])

    def waive(self, job_id):
        if run := self.successes.pop(job_id, None):
            self.waived[job_id].append(run)

    @property
    def counted_dags(self):
        return [dag for dag in self.dags if not dag.abandoned]

    def sent_a_dag(self):
        self.troubles = Counter({kind: self.troubles[kind] for kind in ("death", "store")})

    def had_a_good_step(self):
        """A schedd's tries go on counting until a DAG is sent."""
        del self.troubles["death"], self.troubles["store"]


class Ledger:
    def __init__(self, story, most_tries):
        self.story, self._most_tries = story, most_tries
        self.tasks = {}
        self.at_the_site = {}
        """The content of each file at the storage site, by its LFN."""
        self.tally = Counter()

    def excuse(self, task, why):
        if not task.excuse:
            task.excuse = why
            self.tally[f"tasks excused: {why}"] += 1
            self.story.tell(task, f"is excused: {why}")

    def troubled(self, name, kind):
        task = self.tasks[name]
        task.troubles[kind] += 1
        task.worn_out |= task.troubles[kind] >= self._most_tries

    def gives_up(self, task, reason, expires):
        if "was behind when it was recovered" in reason:
            self.tally["recoveries refused"] += 1
            return self.story.require(self.tally["restores"] or self.tally["repairs"], reason)
        no_choice = (task.abandoned and "No schedd is left" in reason) or self.story.now > expires
        self.story.require(
            no_choice or max(task.troubles.values(), default=0) >= self._most_tries,
            f"{task} was given up, with too few faults of one kind in a row: {+task.troubles}. {reason}",
        )
        self.tally["steps given up"] += 1

    def decides(self, run):
        """A step submits a DAG or confirms a kill. It has caught up only with the schedds that it heard."""
        task = self.tasks[run.task]
        if task.abandoned and any(dag.schedd.name not in run.heard for dag in task.unknown):
            self.excuse(task, "its schedd was abandoned before it had answered after a restore")

    def starts(self, job):
        """Return how the run will end, and when."""
        task = job.dag.task
        self.story.tell(job, "starts")
        self.tally["job runs"] += 1
        if not (task.excuse or job.dag.abandoned):
            self.story.require(job.id not in task.successes, f"{job} runs after it has succeeded.")
            self.story.require(not task.kill_confirmed, f"{job} starts after a confirmed kill.")
            may_repeat = task.resubmitted or task.abandoned or job.id not in task.exited_well
            self.story.require(may_repeat, f"{job} has exited with 0, and runs again unasked.")
        fate = task.plot_of(job)[0]
        return fate.removeprefix("slow-"), SLOW_S if fate.startswith("slow-") else QUICK_S

    def ends(self, job, fate):
        task = job.dag.task
        self.story.tell(job, f"ends: {fate}")
        del task.plot_of(job)[0]
        self.tally[f"job runs that end {fate}"] += 1
        if not job.dag.abandoned:
            task.last_fates[job.id] = fate
            if fate in (*SUCCESSES, *LOSSES):
                task.exited_well.add(job.id)
            if fate in SUCCESSES:
                task.successes.setdefault(job.id, job)

    def service_removes(self, job, reason):
        dag = getattr(job, "dag", job)
        task = dag.task
        never_started = dag.status == HELD and not dag.has_run and dag.values["HoldReasonCode"] == 16
        is_healthy = dag.may_go_on and dag.status in (*range(RUNNING + 1), HELD) and not never_started
        self.story.require(
            not is_healthy or task.kill_asked or dag.abandoned or task.excuse,
            f"{job} is healthy, and was removed: {reason}",
        )
