"""Reads some of a task's jobs, in a time that does not grow with the number of the others."""

import random
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from itertools import islice
from typing import TYPE_CHECKING

from worker.contracts.storage import TaskStore
from worker.model.history import JobHistory, job_histories
from worker.model.job_ids import IdSet, is_job_id
from worker.model.jobs import JobState
from worker.model.record import UNCOLLECTED, UNDELIVERED, Record, Round, RoundState
from worker.model.states import Status

if TYPE_CHECKING:
    from worker.contracts.actions import Context

HANDED_ON = "handed on"
"""The state shown for a failed job whose work a later stage has taken over."""
BATCH = 5000
_UNENDED = {state for state in JobState if not state.final}


def state_to_show(job: JobHistory, excused: Collection[str]) -> str:
    return HANDED_ON if job.state is JobState.FAILED and job.id in excused else job.state.value


def history_of(store: TaskStore, record: Record, job_id: str) -> JobHistory | None:
    nodes = {round_.number: store.jobs(record.name, round_.number, [job_id]) for round_ in record.rounds}
    return job_histories(record, nodes).get(job_id)


class TaskJobs:
    """Knows each job's state from the record. If that does not add up, as for an old task, it reads all jobs.

    Making one, and reading, may raise Unreadable.
    """

    def __init__(self, store: TaskStore, record: Record) -> None:
        self._store, self._record = store, record
        self._in_round = [IdSet.of_ranges(round_.jobs) for round_ in record.rounds]
        self._all: dict[str, JobHistory] | None = None
        self._ids: Sequence[str] = ()
        self._by_state: dict[str, Sequence[str]] = {}
        if record.shows_jobs and not self._follow_from_record():
            self._read_all()

    @property
    def counts(self) -> dict[str, int]:
        return _counts(self._by_state)

    def ids(self, state: str = "") -> Sequence[str]:
        """In order. Without a state, all of them."""
        return self._by_state.get(state, ()) if state else self._ids

    def read(self, ids: Collection[str]) -> dict[str, JobHistory]:
        if self._all is not None:
            return {job_id: self._all[job_id] for job_id in ids}
        wanted, name = IdSet.of(ids), self._record.name
        asked = {number: list(own & wanted) for number, own in enumerate(self._in_round)}
        nodes = {number: self._store.jobs(name, number, own) for number, own in asked.items()}
        if any(len(nodes[number]) < len(own) for number, own in asked.items()):
            self._store.snapshot(name)  # says what is damaged
        return job_histories(self._record, nodes)

    def chosen(self, ids: Collection[str], *states: str) -> dict[str, JobHistory]:
        """Read the jobs that are in one of these states, and those of `ids` that exist."""
        known = filter(is_job_id, ids)
        return self.read({*self.among(IdSet.of(known)), *(i for state in states for i in self.ids(state))})

    def among(self, wanted: IdSet, state: str = "") -> IdSet:
        ids = self.ids(state)
        return wanted & (ids if isinstance(ids, IdSet) else IdSet.of(ids))

    def in_batches(self) -> Iterator[dict[str, JobHistory]]:
        """Read all jobs, some thousands at a time."""
        ids = iter(self._ids)
        while batch := list(islice(ids, BATCH)):
            yield self.read(batch)

    def sample(self, state: str, size: int) -> list[JobHistory]:
        return list(self.read(self.drawn(state, size)).values())

    def drawn(self, state: str, size: int) -> list[str]:
        """Return the jobs in a state, or `size` of them, drawn at random but alike each time."""
        ids = self.ids(state)
        places = sorted(random.Random(0).sample(range(len(ids)), min(size, len(ids))))
        return [ids[place] for place in places]

    def _follow_from_record(self) -> bool:
        by_state = _ids_by_state(self._record, self._in_round)
        if by_state is None or _counts(by_state) != self._record.counts:
            return False
        self._ids = reduce(IdSet.__or__, self._in_round, IdSet())
        by_state[HANDED_ON] = IdSet.of(self._record.excused) & by_state[JobState.FAILED]
        by_state[JobState.FAILED] -= by_state[HANDED_ON]
        self._by_state = dict(by_state)
        return True

    def _read_all(self) -> None:
        self._all = job_histories(*self._store.snapshot(self._record.name))
        by_state, excused = defaultdict(list), set(self._record.excused)
        for job in self._all.values():
            by_state[state_to_show(job, excused)].append(job.id)
        self._ids, self._by_state = list(self._all), dict(by_state)


def jobs_of_round(context: "Context") -> list[JobHistory]:
    """Return the jobs of the round in preparation, with their earlier rounds."""
    record, round_ = context.record, context.round
    if record.is_large:
        return list(TaskJobs(context.services.store, record).read(IdSet.of_ranges(round_.jobs)).values())
    return [job for job in context.histories().values() if job.round.number == round_.number]


def counts_by_ids(record: Record) -> dict[str, int] | None:
    """Count the jobs in each state by the rounds' sets of ids. None if some round lacks them."""
    by_state = _ids_by_state(record, [IdSet.of_ranges(round_.jobs) for round_ in record.rounds])
    return None if by_state is None else _counts(by_state)


def _counts(by_state: Mapping[str, Sequence[str]]) -> dict[str, int]:
    return {str(state): len(ids) for state, ids in by_state.items() if ids}


def _ids_by_state(record: Record, in_round: Sequence[IdSet]) -> dict[str, IdSet] | None:
    by_state: dict[str, IdSet] = defaultdict(IdSet)
    seen, killed = IdSet(), IdSet.of_ranges(record.killed_jobs)
    for round_, own in reversed(list(zip(record.rounds, in_round, strict=True))):
        if len(own) != round_.size:
            return None
        left, seen = own - seen, seen | own
        for state, ids in _states_in(round_, own):
            ids, left = left & ids, left - ids
            if round_.state in (RoundState.CANCELLED, RoundState.ABANDONED) and state in _UNENDED:
                state, of_the_user = JobState.FAILED, ids if record.kill is Status.KILLED else ids & killed
                by_state[JobState.KILLED] |= of_the_user
                ids -= of_the_user
            by_state[JobState.TRANSFERRING if state in (UNCOLLECTED, UNDELIVERED) else state] |= ids
    return by_state


def _states_in(round_: Round, own: IdSet) -> list[tuple[str, IdSet]]:
    """The first that has a job counts. One that has succeeded has no state in `ids`, so its files decide."""
    if round_.ids is None:  # no poll has seen it
        return [(JobState.UNSUBMITTED, own)]
    tags = [tag for tag in (*JobState, UNCOLLECTED, UNDELIVERED) if tag in round_.ids]
    return [*((tag, IdSet.of_ranges(round_.ids[tag])) for tag in tags), (JobState.FINISHED, own)]
