"""What must hold after every event."""

from collections import Counter, defaultdict

from actions.dag.dag_job import COLLECTING_S
from worker.api import JobState, RoundState, Status, job_histories
from worker.model.history import count_states
from worker.model.jobs import from_ranges
from worker.model.record import UNCOLLECTED, UNDELIVERED
from worker.store import keys

_NOT_INDEXES = (keys.LAST_DAG_SLOT, keys.UNKNOWN_DAGS, keys.FOLDERS, keys.DISCARDED)


class Checks:
    def __init__(self, world):
        self._world, self._ledger, self._require = world, world.ledger, world.story.require
        self.records, self.nodes, self.jobs = {}, {}, {}
        """As Redis had them after the last event."""
        self._indexes, self._audited = {}, {}

    def read(self, afresh=False):
        """Return the entries of the indexes, and the keys of jobs."""
        revisions, scores, job_keys = self._world.server.overview()
        for name in [name for name in self.records if afresh or name not in revisions]:
            del self.records[name], self.nodes[name], self.jobs[name], self._indexes[name]
        for name, revision in sorted(revisions.items()):
            if name not in self.records or self.records[name].revision != revision:
                record, self.nodes[name] = self._world.service.worker.store.snapshot(name)
                self.records[name], self._indexes[name] = record, keys.indexes(record)
                self.jobs[name] = job_histories(record, self.nodes[name])
                self._summaries_agree(record)
        return scores, job_keys

    def all(self):
        self._indexes_agree(*self.read())
        for task in self._ledger.tasks.values():
            if record := self.records.get(task.name):
                self._take_note(task, record)
            if not task.excuse:
                self._one_dag_for_each_job(task)
                if record and not task.unknown:
                    self._shown_truly(task, record)
            if record and record.status is Status.COMPLETED and self._audited.get(task) != record.turns:
                self._audited[task] = record.turns
                self._world.audit.check(task, record)

    def _take_note(self, task, record):
        committed = {round_.token for round_ in record.rounds if round_.cluster is not None}
        task.unknown = {dag for dag in task.unknown if dag.token not in (*committed, *record.disowned_tokens)}
        given_up = {round_.token for round_ in record.rounds if round_.state is RoundState.ABANDONED}
        for dag in task.dags:
            if dag.token in (*given_up, *record.disowned_tokens) and not dag.abandoned:
                self._require(task.abandoned or task.excuse, f"{dag} was given up, and no operator said so.")
                dag.abandoned = True
        self._waive_what_is_out_of_reach(task, record)
        task.kill_confirmed |= record.status is Status.KILLED and not task.shown_killed
        task.shown_killed = record.status is Status.KILLED
        self._require(task.kill_asked or record.kill is not Status.KILLED, f"Nobody asked to kill {task}.")

    def _waive_what_is_out_of_reach(self, task, record):
        """The successes of a DAG that is gone or given up count only as far as they had been collected."""
        too_late = self._world.story.now > record.expires + COLLECTING_S
        for job_id, run in list(task.successes.items()):
            if too_late or run.dag.abandoned or run.dag.cluster not in run.schedd.queue:
                node = self.nodes[task.name].get(run.dag.values["CRAB_Attempt"], {}).get(job_id)
                if not node or node.state is not JobState.FINISHED or node.uncollected:
                    task.waive(job_id)

    def _one_dag_for_each_job(self, task):
        startable = [dag.startable() for dag in task.counted_dags]
        times = Counter(job_id for ids in startable for job_id in ids)
        for job_id, count in times.items():
            self._require(count == 1, f"Job {job_id} of {task} can be started by {count} DAGs.")
            self._require(
                job_id not in task.successes, f"Job {job_id} of {task} can run after it has succeeded."
            )
        self._require(
            not (times and task.kill_confirmed and not task.unknown and self._is_killed(task)),
            f"{task} can start jobs after a confirmed kill.",
        )
        live = sum(dag.may_go_on and not dag.signal for dag in task.counted_dags)
        self._require(live <= self._world.settings.jobs.max_live_rounds, f"{task} has {live} live DAGs.")

    def _is_killed(self, task):
        return task.name in self.records and self.records[task.name].status is Status.KILLED

    def _shown_truly(self, task, record):
        for job in self.jobs[task.name].values():
            if job.id in task.successes:
                lost = job.state in (JobState.FAILED, JobState.KILLED)
                self._require(not lost, f"Job {job.id} of {task} succeeded, and is shown as {job.state}.")
            if job.state is JobState.FINISHED:
                self._files_are_stored(task, record, job)

    def _files_are_stored(self, task, record, job):
        runs = [task.successes[job.id]] if job.id in task.successes else task.waived[job.id]
        files, attempt = self._world.store.files.get(task.name, {}), job.node.attempts[-1]
        stored = files.get(attempt.result), files.get(attempt.report)
        self._require(
            stored in [(run.result, run.report) for run in runs],
            f"Job {job.id} of {task} is finished without the result and report of a run that counts.",
        )
        if record.user == "bob":
            self._require((job.id, "done") in task.delivered, f"Job {job.id} of {task} was not delivered.")

    def _summaries_agree(self, record):
        name, counts = record.name, count_states(self.jobs[record.name])
        self._require(
            record.counts == counts, f"{name} has the counts {record.counts} for the jobs {counts}."
        )
        for round_ in record.rounds:
            nodes = self.nodes[name].get(round_.number, {})
            self._require(
                len(nodes) == round_.size, f"Round {round_.number} of {name} has {len(nodes)} jobs."
            )
            if round_.ids is not None:
                ids = {tag: set(from_ranges(text)) for tag, text in round_.ids.items()}
                self._require(
                    ids == _ids_of(nodes), f"{name} has the ids {ids} for the jobs {_ids_of(nodes)}."
                )

    def _indexes_agree(self, scores, job_keys):
        stored = {entry: score for entry, score in scores.items() if entry[0] not in _NOT_INDEXES}
        wanted = {entry: score for entries in self._indexes.values() for entry, score in entries.items()}
        if stored != wanted:
            self._require(False, f"The indexes differ from the records in {stored.items() ^ wanted.items()}.")
        rounds = {keys.jobs(name, r.number) for name, record in self.records.items() for r in record.rounds}
        self._require(job_keys <= rounds, "Redis has the jobs of a round that is gone.")


def _ids_of(nodes):
    ids = defaultdict(set)
    for job_id, node in nodes.items():
        if node.state is not JobState.FINISHED:
            ids[node.state.value].add(job_id)
        if any(attempt.awaited for attempt in node.attempts):
            ids[UNCOLLECTED].add(job_id)
        elif node.deliveries:
            ids[UNDELIVERED].add(job_id)
    return ids
