"""All that can happen in a history. A task, DAG or job is named by a number, which wraps around."""

import random
import shutil
import tempfile
from collections import Counter
from functools import partial
from pathlib import Path
from unittest.mock import patch

from tests.histories.ads import COMPLETED, HELD, REMOVED, RUNNING, SPOOLING
from tests.histories.audit import Audit
from tests.histories.checks import Checks
from tests.histories.faults import Faults
from tests.histories.ledger import Ledger, Task
from tests.histories.pack import PackJob
from tests.histories.schedd import Helpers, Schedd
from tests.histories.service import OFTEN, SCHEDDS, SELDOM, Service, settings, taking_over
from tests.histories.storage import Client, Store
from tests.histories.story import DAY, HOUR, MINUTE, Story
from tests.histories.wrapper import OUTPUT, STORAGE, event_name
from worker.api import JobState, Resources, ResubmitRequest, RoundState, Status, replace
from worker.cli.repair import rebuild
from worker.client.recovery import recover
from worker.client.submit import Checked, enqueue
from worker.client.view import view_of
from worker.condor.dags import KILLED, ROUND_ENDED
from worker.contracts.services import FolderTaken
from worker.engine.cleanup import Cleanup
from worker.model.request import DataRequest, OutputRequest, Payload, Submitter, TaskRequest, task_name
from worker.store import keys

MOST_TASKS, MOST_RECOVERIES = 4, 3


def _pick(items, number):
    """Return a list of at most one. The newest is number 0."""
    items = list(items)
    return items and [items[-1 - number % len(items)]]


def _work(name, user, plots, generates, per_slot=1):
    """Return a request, its inputs, and the plots by input. Each job gets two events or two files."""
    numbers = range(1, 2 * len(plots) + 1)
    if generates:
        inputs = [event_name(number) for number in numbers]
        data = DataRequest(
            splitting="EventBased", units_per_job=2, total_units=len(inputs), events_per_lumi=1
        )
    else:
        width = len(str(len(numbers)))  # the splitter takes files in the order of their names
        inputs = [f"/store/model/{name.rpartition('_')[2]}/{number:0{width}}.root" for number in numbers]
        data = DataRequest(splitting="FileBased", units_per_job=2, user_files=tuple(inputs))
    payload = Payload(
        job_type="PrivateMC" if generates else "Analysis", script="job.sh", output_files=(OUTPUT,)
    )
    request = TaskRequest(name=name, user=Submitter(name=user), payload=payload, data=data)
    if per_slot > 1:
        request = replace(
            request, resources=Resources(runtime_min=min(600, 2000 // per_slot), per_slot=per_slot)
        )
    return request, inputs, {last: plot.split() for last, plot in zip(inputs[1::2], plots, strict=True)}


class World:
    def __init__(self, server, retry_delay_s=900, round_jobs=10_000, **jobs):
        self.server, self.story = server, Story()
        self._folder = Path(tempfile.mkdtemp(dir=Path(server.socket).parent))
        self.settings = replace(settings(retry_delay_s, round_jobs, **jobs), home=str(self._folder / "home"))
        self.ledger = Ledger(self.story, self.settings.engine.max_crashes)
        self.faults = Faults(self.story, self.happen, self.ledger.troubled)
        self.schedds = {name: Schedd(name, self.story, self.ledger, self._folder / name) for name in SCHEDDS}
        self.redis, self.store = Client(server, self.faults), Store(self.story, self.faults)
        self.service = Service(self, self.settings, Helpers(self.schedds, self.faults))
        self.checks, self.audit = Checks(self), Audit(self, self._folder / "fetched")
        self._copy = None
        server.ask("FLUSHALL")
        server.started = 0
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

    def submit(self, plots, schedd=None, user="alice", output_bytes=100, generates=False, per_slot=1):
        if len(self.ledger.tasks) < MOST_TASKS:
            name = f"270115_080000:{user}_crab_task{len(self.ledger.tasks)}"
            request, inputs, plots = _work(name, user, plots, generates, per_slot)
            task = self.ledger.tasks[name] = Task(name, inputs, plots, output_bytes, self.story.now)
            task.accepted = bool(self.service.command("submit", replace(request, schedd=schedd)))

    def submit_alike(self, *plots_of_each):
        """Tasks that ask for one folder at the storage site: they have one tag, and come in one second.

        The second packs its jobs.
        """
        self.wait(1)
        now, output = self.story.now, OutputRequest(destination=STORAGE, publish_name="v1")
        for plots, per_slot in zip(plots_of_each, (1, 3), strict=False):
            if len(self.ledger.tasks) < MOST_TASKS:
                name = task_name("alice", f"task{len(self.ledger.tasks)}", now)
                request, *work = _work(name, "alice", plots, False, per_slot)
                self._enqueues(
                    "submit",
                    partial(enqueue, self.service.client, Checked(replace(request, output=output), [])),
                    lambda name, work=work: Task(name, *work, 100, self.story.now),
                )

    def _enqueues(self, verb, command, task_named):
        """For a command that chooses its task's name, which is known only as that is submitted."""
        commands, tasks = self.service.client.commands, self.ledger.tasks

        def submit(request, recovers):
            task = tasks[request.name] = task_named(request.name)
            try:
                record = type(commands).submit(commands, request, recovers=recovers)
            except FolderTaken:
                del tasks[request.name]
                raise
            task.accepted = True
            self.ledger.tally["recoveries" if recovers else "tasks for one folder"] += 1
            return record

        with patch.object(commands, "submit", submit):
            self.service.as_user(verb, command)

    def kill(self, number):
        for task in _pick(self.ledger.tasks.values(), number):
            task.kill_asked = True
            record = self.service.command("kill", task.name)
            task.kill_accepted |= bool(
                record and record.status not in (Status.COMPLETED, Status.SUBMITFAILED)
            )

    def kill_waiting_job(self, number):
        jobs = ((name, job) for name, jobs in self.checks.jobs.items() for job in jobs.values())
        waiting = (
            (name, job.id)
            for name, job in jobs
            if job.round.state is RoundState.WAITING and not self.ledger.tasks[name].unknown
        )
        for name, job_id in _pick(waiting, number):
            self.ledger.tasks[name].kill_asked = True
            self.ledger.tally["waiting jobs killed"] += 1
            with self.faults.suspended():
                self.service.client.commands.kill_jobs(name, [job_id])

    def resubmit(self, number):
        records = self.checks.records.values()
        wanting = (
            r for r in records if {JobState.FAILED, JobState.KILLED} & {*r.counts} or r.incomplete_jobs
        )
        for record in _pick(wanting, number):
            self._asks_for_more(record)
            self.service.command("resubmit", record.name, ResubmitRequest())

    def force(self, number):
        jobs = ((name, job) for name, jobs in self.checks.jobs.items() for job in jobs.values())
        for name, job in _pick(((name, job) for name, job in jobs if job.state is JobState.FINISHED), number):
            self.ledger.tasks[name].waive(job.id)
            self._asks_for_more(self.checks.records[name])
            self.service.command("resubmit", name, ResubmitRequest(job_ids=(job.id,), force=True))

    def recover(self, number):
        ended = (r for r in self.checks.records.values() if r.status in (Status.FAILED, Status.KILLED))
        for record in _pick(ended if len(self.ledger.tasks) < MOST_TASKS + MOST_RECOVERIES else (), number):
            self.wait(1)  # its name has the time
            old = self.ledger.tasks[record.name]
            self._enqueues("recover", partial(self._recover, old), partial(self._recovery, old))

    def _recover(self, old):
        client, warn = self.service.client, partial(self.story.tell, old)
        recover(
            client, view_of(client, old.name), ResubmitRequest(), warn, units_per_job=None, send_files=False
        )

    def _recovery(self, old, name):
        """It is to read what the outputs lack at this moment."""
        read = self.audit.read_by(old)
        rest = [each for each in old.inputs if each not in read]
        return Task(name, rest, old.plots, old.output_bytes, self.story.now, old.first)

    def fetch(self, number):
        for record in _pick(self.checks.records.values(), number):
            self.audit.check(self.ledger.tasks[record.name], record)

    def restart(self):
        for record in list(self.checks.records.values()):
            if record.status is Status.SUBMITFAILED:
                self._asks_for_more(record)
                self.service.command("restart", record.name)

    def _asks_for_more(self, record):
        """That ends a kill which is complete, or which a restore has undone."""
        task = self.ledger.tasks[record.name]
        task.resubmitted = True
        if record.ended or not record.kill:
            task.kill_accepted = task.kill_confirmed = False
        task.must_be_killed &= not record.ended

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
                self._counts_as_a_kill(dag)
                dag.remove("via condor_rm (by user operator)")
            if force:
                dag.force_out()

    def _counts_as_a_kill(self, dag):
        """The task must end as KILLED if its record has the round as live, and nothing else intervenes."""
        task, record = dag.task, self.checks.records.get(dag.task.name)
        task.kill_asked = True
        if record and not (record.kill or task.unknown or dag.values.get(ROUND_ENDED)):
            is_live = any(round_.token == dag.token for round_ in record.live_rounds)
            task.must_be_killed |= is_live and dag.may_go_on and self.story.now < record.expires

    def remove_job(self, number):
        for job in _pick(self._running_jobs(), number):
            job.dag.disturbed = True
            job.remove("via condor_rm (by user operator)")

    def abandon(self, number):
        live = [(r.name, x.schedd) for r in self.checks.records.values() for x in r.live_rounds]
        for name, schedd in _pick(live, number):
            self.ledger.tasks[name].abandoned = True
            self.service.command("abandon", name, schedd)

    def purge(self, number):
        purger = Cleanup(self.service.client)

        def do():
            for chain in _pick(purger.dispensable(0), number):
                for record in chain:
                    self.ledger.tasks[record.name].purged = True
                self.ledger.tally["tasks purged"] += len(purger.delete(chain, "an operator purged it"))

        self.service.as_user("purge", do)

    def repair(self, number, part):
        """A task's record or its jobs are damaged, and at once repaired."""
        for record in _pick(self.checks.records.values() if not self.store.down else (), number):
            name, task = record.name, self.ledger.tasks[record.name]
            if part == "record":
                self.server.ask("HSET", keys.task(name), "record", "damaged")
            elif jobs := [(r, i) for r, nodes in self.checks.nodes[name].items() for i in nodes] * (
                not task.files_deleted
            ):
                for round_number, job_id in jobs:
                    self.server.ask("HSET", keys.jobs(name, round_number), job_id, "damaged")
                task.kill_asked |= bool(record.recovered_as)
            else:
                return
            with self.faults.suspended():
                self.story.tell(task, rebuild(self.service.client, name))
                self.checks.read(afresh=True)
            self.ledger.tally["repairs"] += 1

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
        task.accepted, task.must_be_killed = record is not None, False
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
        for job_id in (
            i for wish in (record.resubmits if record else ()) if wish.force for i in wish.job_ids
        ):
            task.waive(job_id)
        if record and task.name not in self.store.files and record.rounds:
            task.files_deleted = True
            self.ledger.excuse(task, "it had been deleted before a restore")

    # Faults.

    def _running_jobs(self):
        nodes = (node for dag in self._within_reach(bool) for node in dag.nodes)
        return (node.job for node in nodes if node.job and node.job.status == RUNNING)

    def end_job(self, number):
        for job in _pick(self._running_jobs(), number):
            job.end()

    def evict(self, number, with_files=True):
        for job in _pick((job for job in self._running_jobs() if isinstance(job, PackJob)), number):
            job.evict(with_files)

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
