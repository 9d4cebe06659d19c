"""Which failures count against a task's destination."""

import pytest

from actions.following.destination import with_attempts
from worker.api import Attempt, Command, JobState, Node, Record, Resources, Round, RoundState, Settings
from worker.model.outputs import temporary_sites_artifact
from worker.model.record import Step
from worker.reading import convert

FULL, RETRIED, SUCCESS = (JobState.FAILED, 60323), (JobState.COOLOFF, 60307), (JobState.FINISHED, 0)


def is_stopped_by(endings, limit=3, **fields):
    settings = convert({"stageout": {"failure_limit": limit}}, Settings)
    round_ = Round(number=0, plan="0" * 64, size=9, state=RoundState.STARTED)
    fields["step"] = Step(command=Command.SUBMIT, turn=1)
    record = Record(name="task", user="alice", created=0, expires=1, rounds=(round_,), **fields)
    for job_id, (state, *codes) in enumerate(endings, 1):
        attempts = tuple(Attempt(retry=retry, exit_code=code) for retry, code in enumerate(codes))
        before, after = Node(asked=Resources()), Node(asked=Resources(), state=state, attempts=attempts)
        record = with_attempts(record, 0, {str(job_id): before}, {str(job_id): after}, settings)
    assert len(record.warnings) == record.rounds[0].starts_no_jobs
    return record.rounds[0].starts_no_jobs


@pytest.mark.parametrize(
    ("endings", "stopped"),
    [
        ([FULL] * 5, True),
        ([FULL, FULL, SUCCESS, FULL, FULL], False),
        ([RETRIED] * 5, False),
        ([(*RETRIED, 60403)] * 3, True),
        ([(JobState.FAILED, 8001)] * 5, False),
    ],
)
def test_only_failures_to_store_count_in_a_row_and_a_first_try_is_forgiven(endings, stopped):
    assert is_stopped_by(endings) == stopped
    assert not is_stopped_by(endings, limit=0)


def test_a_copy_in_temporary_storage_says_nothing_of_the_destination():
    assert is_stopped_by([FULL, FULL, SUCCESS, FULL], artifacts={temporary_sites_artifact(0): "0" * 64})
