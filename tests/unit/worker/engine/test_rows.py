"""What a step's row says, where no shipped front end or action leads to it."""

import pytest

from tests.support.made_up import name_of, task
from worker.api import Settings, Status, TaskWorkerError
from worker.engine.tasks import of_ending, with_refusal
from worker.services import Services


def test_a_front_end_that_answers_with_a_name_alone_has_its_refusal_shown(redis_url):
    services = Services(Settings(redis_url=redis_url))
    refused = services.commands.refuse(name_of("refused"), "alice", "tickets", "No budget.").name
    assert with_refusal(services.store, refused) == f"{refused}: refused: No budget."
    for answer in (task(services, name_of("done"), Status.COMPLETED), "unknown", "a few words"):
        assert with_refusal(services.store, answer) == answer


def test_a_dry_run_that_stops_is_a_success_and_a_task_that_we_stopped_is_not(redis_url):
    services = Services(Settings(redis_url=redis_url))

    def ending(status, failure=None):
        name = task(services, name_of(status), status, failure=failure)
        return of_ending(services.store.require(name), "No job is live.")

    assert ending(Status.UPLOADED) == "No job is live."
    with pytest.raises(TaskWorkerError, match=r"^The task is FAILED\. Its proxy has expired\.$"):
        ending(Status.FAILED, "Its proxy has expired.")
