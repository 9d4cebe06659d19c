"""The states that follow from a record are those of its jobs."""

import random
from collections import Counter

import pytest

from worker.model.base import replace
from worker.model.history import count_states, job_histories, with_jobs
from worker.model.jobs import Attempt, JobState, Node, Resources, as_ranges
from worker.model.record import Record, Round, RoundState
from worker.store.task_jobs import HANDED_ON, TaskJobs

IDS = [*map(str, range(1, 40)), "0-1", "0-2", "1-1", "1-2", "1-3", "2-1"]


class Store:
    def __init__(self, record, nodes):
        self.record, self.nodes, self.read = record, nodes, 0

    def jobs(self, name, number, ids):
        self.read += len(ids)
        return {job_id: self.nodes[number][job_id] for job_id in ids}

    def snapshot(self, name):
        self.read += 1000
        return self.record, self.nodes


def drawn(seed, ids=IDS):
    draw, nodes = random.Random(seed), {}
    record = Record(name="t", user="u", created=0, expires=0, excused=tuple(draw.sample(ids, 3)))
    for number in range(draw.randint(1, 4)):
        own = draw.sample(ids, draw.randint(3, len(ids)))
        state = draw.choice(list(RoundState))
        round_ = Round(number=number, plan="0" * 64, size=len(own), jobs=as_ranges(own), state=state)
        record = replace(record, rounds=(*record.rounds, round_))
        nodes[number] = dict.fromkeys(own, Node(asked=Resources()))
        if draw.random() < 0.8:  # a poll has seen it
            for job_id in own:
                attempt = Attempt(retry=0, exit_code=0, awaited=draw.choice([{}, {}, {"result": 1}]))
                state = draw.choice([*JobState, *[JobState.FINISHED] * 5])
                nodes[number][job_id] = Node(asked=Resources(), state=state, attempts=(attempt,))
            record = with_jobs(record, number, nodes[number], {})
    return replace(record, counts=count_states(job_histories(record, nodes))), nodes


def check(jobs, record, nodes):
    whole = job_histories(record, nodes)
    states = {
        job.id: HANDED_ON if job.state is JobState.FAILED and job.id in record.excused else job.state
        for job in whole.values()
    }
    assert list(jobs.ids()) == list(whole) and jobs.counts == Counter(states.values())
    for state in (*JobState, HANDED_ON):
        assert jobs.ids(state)[:] in ([i for i in states if states[i] == state], ())
        assert [states[job.id] for job in jobs.sample(state, 2)] == [state] * min(2, len(jobs.ids(state)))
    assert jobs.read(jobs.ids()[1:9]) == {job_id: whole[job_id] for job_id in list(whole)[1:9]}


def test_no_job_is_read_to_know_the_state_of_each():
    for seed in range(60):
        store = Store(*drawn(seed))
        jobs = TaskJobs(store, store.record)
        assert store.read == 0, seed
        check(jobs, store.record, store.nodes)


@pytest.mark.parametrize("fault", ["old", "miscounted", "padded"])
def test_a_record_that_does_not_tell_is_not_believed(fault):
    record, nodes = drawn(1, ["01", "002", "3"] if fault == "padded" else IDS)
    if fault == "old":
        record = record.with_round(0, jobs="")
    if fault == "miscounted":
        record = record.with_round(len(record.rounds) - 1, ids={"held": record.rounds[-1].jobs})
    check(TaskJobs(Store(record, nodes), record), record, nodes)
