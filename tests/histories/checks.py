"""What must hold after every event."""

from collections import Counter, defaultdict

from worker.api import JobState, RoundState, Status, job_histories
from worker.model.history import count_states
from worker.model.id_ranges import from_ranges
from worker.model.record import UNCOLLECTED, UNDELIVERED
from worker.store import keys

_NOT_INDEXES = (keys.LAST_SEATED, keys.UNKNOWN_DAGS, keys.FOLDERS)


class Checks:
    def __init__(self, world):
        self._world, self._ledger, self._require = world, world.ledger, world.story.require
        self.records, self.nodes, self.jobs = {}, {}, {}
        """As Redis had them after the last event."""
        self._indexes = {}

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

    def _take_note(self, task, record):
        committed = {round_.token for round_ in record.rounds if round_.cluster is not None}
        task.unknown = {dag for dag in task.unknown if dag.token not in (*committed, *record.disowned_tokens)}
        given_up = {round_.token for round_ in record.rounds if round_.state is RoundState.ABANDONED}
        for dag in task.dags:
            if dag.token in (*given_up, *record.disowned_tokens) and not dag.abandoned:
                self._require(task.abandoned or task.excuse, f"{dag} was given up, and no operator said so.")
                self._abandoned(task, dag)
        task.kill_confirmed |= record.status is Status.KILLED and not task.shown_killed
        task.shown_killed = record.status is Status.KILLED
        self._require(task.kill_asked or record.kill is not Status.KILLED, f"Nobody asked to kill {task}.")

    def _abandoned(self, task, dag):
        """Its successes count only as far as the service had seen them."""
        dag.abandoned = True
        nodes = self.nodes[task.name].get(dag.values["CRAB_Attempt"], {})
        for job_id, job in list(task.successes.items()):
            if job.dag is dag and (job_id not in nodes or nodes[job_id].state is not JobState.FINISHED):
                del task.successes[job_id]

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
            else:
                self._require(job.state is not JobState.FINISHED, f"Job {job.id} of {task} is not finished.")
            if job.state is JobState.FINISHED and job.id in task.successes:
                self._result_is_stored(task, record, job)

    def _result_is_stored(self, task, record, job):
        run, attempt = task.successes[job.id], job.node.attempts[-1]
        if attempt.result is None and (run.dag.abandoned or run.dag.cluster not in run.schedd.queue):
            told = any("results are no longer" in warning for warning in record.warnings)
            self._require(told, f"The result of {run} is lost, and the user is not told.")
        else:
            stored = self._world.store.files.get(task.name, {}).get(attempt.result)
            self._require(stored == run.result, f"{run} is finished, with the result {stored}.")
        if record.user == "bob":
            self._require((job.id, "done") in task.delivered, f"{run} is finished, and was not delivered.")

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
