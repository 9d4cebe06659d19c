"""Reads some of a task's jobs, in a time that does not grow with the number of the others."""

import random
import re
from collections import defaultdict
from collections.abc import Collection, Sequence

from worker.contracts.storage import TaskStore
from worker.model.history import JobHistory, job_histories
from worker.model.job_ids import IdSet
from worker.model.jobs import JobState
from worker.model.record import UNCOLLECTED, UNDELIVERED, Record, Round, RoundState
from worker.model.states import Status

HANDED_ON = "handed on"
"""The state shown for a failed job whose work a later stage has taken over."""
_PADDED = re.compile(r"\b0\d")
"""A splitter may give an id such as 007, which an IdSet would take for 7."""


def history_of(store: TaskStore, record: Record, job_id: str) -> JobHistory | None:
    nodes = {round_.number: store.jobs(record.name, round_.number, [job_id]) for round_ in record.rounds}
    return job_histories(record, nodes).get(job_id)


class TaskJobs:
    """Knows each job's state from the record. If that does not add up, as for an old task, it reads all jobs.

    Making one, and reading, may raise Unreadable.
    """

    def __init__(self, store: TaskStore, record: Record) -> None:
        self._store, self._record = store, record
        self._in_round = [IdSet.of(round_.jobs.split(",")) for round_ in record.rounds]
        self._all: dict[str, JobHistory] | None = None
        self._ids: Sequence[str] = ()
        self._by_state: dict[str, Sequence[str]] = {}
        is_padded = any(_PADDED.search(round_.jobs) for round_ in record.rounds)
        if record.shows_jobs and (is_padded or not self._follow_from_record()):
            self._read_all()

    @property
    def counts(self) -> dict[str, int]:
        return {str(state): len(ids) for state, ids in self._by_state.items() if ids}

    def ids(self, state: str = "") -> Sequence[str]:
        """In order. Without a state, all of them."""
        return self._by_state.get(state, ()) if state else self._ids

    def read(self, ids: Collection[str]) -> dict[str, JobHistory]:
        if self._all is not None:
            return {job_id: self._all[job_id] for job_id in ids}
        wanted, name = IdSet.of(ids), self._record.name
        asked = {number: (own & wanted)[:] for number, own in enumerate(self._in_round)}
        nodes = {number: self._store.jobs(name, number, own) for number, own in asked.items()}
        if any(len(nodes[number]) < len(own) for number, own in asked.items()):
            self._store.snapshot(name)  # says what is damaged
        return job_histories(self._record, nodes)

    def sample(self, state: str, size: int) -> list[JobHistory]:
        """Return the jobs in a state, or `size` of them, drawn at random but alike each time."""
        ids = self.ids(state)
        places = sorted(random.Random(0).sample(range(len(ids)), min(size, len(ids))))
        return list(self.read([ids[place] for place in places]).values())

    def _follow_from_record(self) -> bool:
        record, seen = self._record, IdSet()
        by_state: dict[str, IdSet] = defaultdict(IdSet)
        for round_, own in reversed(list(zip(record.rounds, self._in_round, strict=True))):
            if len(own) != round_.size:
                return False
            left, seen = own - seen, seen | own
            for state, ids in self._states_in(round_):
                by_state[state] |= left & ids
                left -= ids
            by_state[self._as_shown(round_, JobState.FINISHED if round_.ids is not None else None)] |= left
        if {state: len(ids) for state, ids in by_state.items() if ids} != record.counts:
            return False
        by_state[HANDED_ON] = IdSet.of(record.excused) & by_state[JobState.FAILED]
        by_state[JobState.FAILED] -= by_state[HANDED_ON]
        self._ids, self._by_state = seen, dict(by_state)
        return True

    def _states_in(self, round_: Round) -> list[tuple[str, IdSet]]:
        """A job that has succeeded has no state among them, so its files decide. They come last."""
        tags = {tag: IdSet.of(text.split(",")) for tag, text in (round_.ids or {}).items()}
        states = [(self._as_shown(round_, state), tags[state]) for state in JobState if state in tags]
        return states + [(JobState.TRANSFERRING, tags[t]) for t in (UNCOLLECTED, UNDELIVERED) if t in tags]

    def _as_shown(self, round_: Round, state: JobState | None) -> str:
        """None is for a round that no poll has seen."""
        if round_.state in (RoundState.CANCELLED, RoundState.ABANDONED) and not (state and state.final):
            return JobState.KILLED if self._record.kill is Status.KILLED else JobState.FAILED
        return state or JobState.UNSUBMITTED

    def _read_all(self) -> None:
        self._all = job_histories(*self._store.snapshot(self._record.name))
        by_state, excused = defaultdict(list), set(self._record.excused)
        for job in self._all.values():
            is_handed_on = job.state is JobState.FAILED and job.id in excused
            by_state[HANDED_ON if is_handed_on else job.state].append(job.id)
        self._ids, self._by_state = list(self._all), dict(by_state)
