"""All that can happen in a history. A task, DAG or job is named by a number, which wraps around."""

import random
import shutil
import tempfile
from collections import Counter
from pathlib import Path

from tests.histories.ads import COMPLETED, HELD, REMOVED, RUNNING, SPOOLING
from tests.histories.checks import Checks
from tests.histories.faults import Faults
from tests.histories.ledger import Ledger, Task
from tests.histories.schedd import Helpers, Schedd
from tests.histories.service import OFTEN, SCHEDDS, SELDOM, Service, settings, taking_over
from tests.histories.storage import Client, Store
from tests.histories.story import DAY, HOUR, MINUTE, Story
from tests.histories.wrapper import OUTPUT
from worker.api import JobState, ResubmitRequest, RoundState, Status
from worker.condor.dags import KILLED
from worker.model.request import DataRequest, Payload, Submitter, TaskRequest

MOST_TASKS = 4


def _pick(items, number):
    """Return a list of at most one. The newest is number 0."""
    items = list(items)
    return items and [items[-1 - number % len(items)]]


def _work(jobs, generates):
    """Each job gets two events to generate, or two files."""
    payload = Payload(
        job_type="PrivateMC" if generates else "Analysis", script="job.sh", output_files=(OUTPUT,)
    )
    if generates:
        return DataRequest(splitting="EventBased", units_per_job=2, total_units=2 * jobs), payload
    files = tuple(f"/store/model/{number}.root" for number in range(1, 2 * jobs + 1))
    return DataRequest(splitting="FileBased", units_per_job=2, user_files=files), payload


class World:
    def __init__(self, server, retry_delay_s=900):
        self.server, self.story, self.settings = server, Story(), settings(retry_delay_s)
        self._folder = Path(tempfile.mkdtemp(dir=Path(server.socket).parent))
        self.ledger = Ledger(self.story, self.settings.engine.max_crashes)
        self.faults = Faults(self.story, self.happen, self.ledger.troubled)
        self.schedds = {name: Schedd(name, self.story, self.ledger, self._folder / name) for name in SCHEDDS}
        self.redis, self.store = Client(server, self.faults), Store(self.story, self.faults)
        self.service = Service(self, self.settings, Helpers(self.schedds, self.faults))
        self.checks = Checks(self)
        self._copy = None
        server.ask("FLUSHALL")
        random.seed(0)
        self._patches = taking_over(self.story, self._folder)

    def close(self):
        self._patches.close()
        shutil.rmtree(self._folder)

    def happen(self, event, *arguments):
        """Carry out one of the methods below, and check the guarantees."""
        self.story.tell("EVENT", (event, *arguments))
        if self.faults.runs:
            self.check()
        getattr(self, event)(*arguments)
        self.check()
        if not self.faults.runs:
            self.story.raise_if_broken()

    def check(self):
        with self.faults.suspended():
            self.checks.all()

    def check_after(self, run):
        """For a step of a task whose record was behind."""
        with self.faults.suspended():
            self.checks.read()
        record = self.checks.records.get(run.task)
        if run.name == "DagmanKiller" and record and record.ended:
            self.ledger.decides(run)
        self.check()

    def step_has_ended(self, run, outcome):
        task = self.ledger.tasks[run.task]
        if outcome.retry_in is not None:
            # The gateway does not even call a schedd that it has marked as silent.
            if schedd := outcome.error.schedd:
                self.faults.trouble(schedd)
        elif outcome.error:
            self.ledger.gives_up(task, outcome.text, task.created + self.settings.limits.lifetime_days * DAY)
        elif outcome.text.startswith("Submitted round"):
            task.sent_a_dag()
        if not (outcome.error or run.troubles):
            task.had_a_good_step()

    @property
    def dags(self):
        return [
            dag for task in self.ledger.tasks.values() for dag in task.dags if dag.cluster in dag.schedd.queue
        ]

    # Time, and the service's own work.

    def wait(self, seconds):
        self.story.now += seconds
        for run in self.faults.runs:
            self.faults.trouble("death", run)

    def pool(self):
        """The schedds do all that they can."""
        for schedd in self.schedds.values():
            while sum(move() or 1 for move in schedd.moves()):
                pass

    def nudge(self, number):
        """They do just one thing."""
        for move in _pick((move for schedd in self.schedds.values() for move in schedd.moves()), number):
            move()

    def serve(self, most=None):
        self.service.serve(most)

    def recur(self, action):
        self.service.recur(action)

    def work(self, seconds=0):
        """Time passes, and everybody has a go."""
        if seconds:
            self.wait(seconds)
        self.serve()
        self.pool()
        for action in OFTEN + SELDOM * (seconds >= HOUR):
            self.recur(action)
        self.serve()
        self.pool()

    # Users.

    def submit(self, plots, schedd=None, user="alice", output_bytes=100):
        if len(self.ledger.tasks) < MOST_TASKS:
            name = f"270115_080000:{user}_crab_task{len(self.ledger.tasks)}"
            task = self.ledger.tasks[name] = Task(name, plots, output_bytes, self.story.now)
            data, payload = _work(len(plots), generates=len(self.ledger.tasks) % 2 == 0)
            request = TaskRequest(
                name=name, user=Submitter(name=user), payload=payload, data=data, schedd=schedd
            )
            task.accepted = bool(self.service.command("submit", request))

    def kill(self, number):
        for task in _pick(self.ledger.tasks.values(), number):
            task.kill_asked = True
            record = self.service.command("kill", task.name)
            task.kill_accepted |= bool(
                record and record.status not in (Status.COMPLETED, Status.SUBMITFAILED)
            )

    def resubmit(self, number):
        records = self.checks.records.values()
        for record in _pick((r for r in records if {JobState.FAILED, JobState.KILLED} & {*r.counts}), number):
            self._asks_for_more(record)
            self.service.command("resubmit", record.name, ResubmitRequest())

    def restart(self):
        for record in list(self.checks.records.values()):
            if record.status is Status.SUBMITFAILED:
                self._asks_for_more(record)
                self.service.command("restart", record.name)

    def _asks_for_more(self, record):
        """That ends a kill which is complete, or which a restore has undone."""
        if record.ended or not record.kill:
            task = self.ledger.tasks[record.name]
            task.kill_accepted = task.kill_confirmed = False

    # Operators.

    def _within_reach(self, condition):
        return (dag for dag in self.dags if dag.schedd.outage != "down" and condition(dag))

    def hold(self, number, signal=None):
        for dag in _pick(self._within_reach(lambda dag: dag.status <= RUNNING), number):
            dag.hold(signal)

    def release(self, number):
        held = self._within_reach(lambda dag: dag.status == HELD and dag.values["HoldReasonCode"] != SPOOLING)
        for dag in _pick(held, number):
            # A second release wipes out the sign that a hold has interrupted it.
            record = self.checks.records.get(dag.task.name)
            is_read = record and any(r.token == dag.token and not r.live for r in record.rounds)
            dag.disturbed |= dag.values["NumJobStarts"] > 1 and dag.has_rescue_file and not is_read
            dag.release()

    def remove(self, number, force=False):
        for dag in _pick(
            self._within_reach(lambda dag: force or dag.status not in (REMOVED, COMPLETED)), number
        ):
            dag.disturbed = True
            if dag.status != REMOVED:
                dag.remove("via condor_rm (by user operator)")
            if force:
                dag.force_out()

    def remove_job(self, number):
        for job in _pick(self._running_jobs(), number):
            job.dag.disturbed = True
            job.remove("via condor_rm (by user operator)")

    def abandon(self, number):
        live = [(r.name, x.schedd) for r in self.checks.records.values() for x in r.live_rounds]
        for name, schedd in _pick(live, number):
            self.ledger.tasks[name].abandoned = True
            self.service.command("abandon", name, schedd)

    def back_up(self):
        self.server.back_up()
        troubles = {name: Counter(task.troubles) for name, task in self.ledger.tasks.items()}
        self._copy = list(self.service.broker.messages), troubles

    def restore(self):
        """The workers are stopped for it."""
        if self._copy:
            self.server.restore()
            self.service.broker.messages[:], troubles = self._copy
            self.ledger.tally["restores"] += 1
            self.checks.read(afresh=True)
            for task in self.ledger.tasks.values():
                task.troubles = Counter(troubles.get(task.name, ()))
                self._set_back(task, self.checks.records.get(task.name))
            with self.faults.suspended():
                self.service.worker.directory.refresh("")

    def _set_back(self, task, record):
        task.accepted = record is not None
        # The copy may show a kill that its user has since ended with a resubmission.
        task.shown_killed = bool(record and record.status is Status.KILLED)
        task.unknown = {dag for dag in task.dags if dag.has_files}
        rounds = {round_.token: round_ for round_ in record.rounds} if record else {}
        for dag in task.dags:
            known = rounds.get(dag.token)
            if dag.abandoned and not (known and known.state is RoundState.ABANDONED):
                self.ledger.excuse(task, "a restore undid an abandon")
            if (
                dag.has_run
                and dag.cluster not in dag.schedd.queue
                and (not known or known.live or known.uncollected)
            ):
                self.ledger.excuse(task, "a DAG had left the queue before a restore")
        if not (record and record.kill):
            # Only a DAG that the kill has removed still tells of it, unless the copy has its end.
            said = any(
                dag.has_run and str(dag.values.get("RemoveReason")).startswith(KILLED)
                for dag in self.dags
                if dag.task is task and (dag.token not in rounds or rounds[dag.token].live)
            )
            task.kill_confirmed &= said
            task.kill_accepted = task.kill_confirmed
        if record and task.name not in self.store.files and record.rounds:
            self.ledger.excuse(task, "it had expired before a restore")

    # Faults.

    def _running_jobs(self):
        nodes = (node for dag in self._within_reach(bool) for node in dag.nodes)
        return (node.job for node in nodes if node.job and node.job.status == RUNNING)

    def end_job(self, number):
        for job in _pick(self._running_jobs(), number):
            job.end()

    def delay_posts(self, number):
        for dag in _pick((dag for dag in self.dags if dag.may_go_on), number):
            dag.posts_from = self.story.now + 20 * MINUTE

    def break_post(self, number, when):
        for dag in _pick((dag for dag in self.dags if dag.may_go_on), number):
            dag.post_fault = when

    def kill_dagman(self, number):
        for dag in _pick((dag for dag in self.dags if dag.has_process), number):
            dag.kill_dagman()

    def outage(self, what, kind="down"):
        if what == "store":
            self.store.down = True
        elif kind == "down":
            self.schedds[what].go_down()
        else:
            self.schedds[what].outage = kind

    def mend(self):
        self.store.down = False
        for schedd in self.schedds.values():
            schedd.outage = None

    def lose_messages(self):
        self.service.broker.messages.clear()

    def repeat_messages(self):
        self.service.broker.messages += self.service.broker.messages[:10]

    def lay(self, name, *traps):
        self.faults.lay(name, traps)
