"""Faults that the service once had. Each can be put back, to show that the histories find it."""

from unittest.mock import patch

from worker.engine import steps
from worker.model.base import replace
from worker.model.work import Input


def only_the_journal_decides():
    """A job that has exited with 0 is taken to have failed if its DAG stops before its POST script."""
    return patch("actions.following.rounds.from_event_log", lambda *_, over: ([], []))


def crashes_add_up():
    """Good runs of a step do not wipe out the crashes before them."""
    recovered = steps._recovered
    return patch.object(steps, "_recovered", lambda step: replace(recovered(step), crashes=step.crashes))


def errors_share_one_count():
    """A schedd's errors use up the attempts that are meant for errors of another kind."""
    retry_in = steps.retry_in
    return patch.object(steps, "retry_in", lambda *arguments, at_schedd=False: retry_in(*arguments))


def an_exit_with_0_is_enough():
    """Collection stores whatever has arrived, and checks nothing."""
    return patch("actions.following.collect._Arrival._fault", lambda _: None)


def skipped_input_counts_as_read():
    """A job that has succeeded is credited with all that it was given."""
    return patch.object(Input, "read", lambda self, spec, *_: self.given(spec))


def recover_redoes_finished_jobs():
    """A recovery is given input that the task has already read."""
    return patch("worker.client.recovery.request_for_missing", lambda ledger: ledger.tasks[0].request)


def folders_are_not_claimed():
    """Tasks with one tag and time stamp write to one folder at the storage site."""
    return patch("worker.store.folders.stores_files", lambda _: False)


OLD_FAULTS = (
    *(only_the_journal_decides, crashes_add_up, errors_share_one_count),
    *(an_exit_with_0_is_enough, skipped_input_counts_as_read, recover_redoes_finished_jobs),
    folders_are_not_claimed,
)
