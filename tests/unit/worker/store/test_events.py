"""Events reach every listener at least once."""

import hmac
import time

import pytest
from structlog.testing import capture_logs

from actions.recurring.listeners import TellListeners
from plugins.webhook import Webhook
from tests.support.webhook import webhook_server
from worker.api import EventKind, Retry, Settings, Submitter, TaskRequest, convert
from worker.client import local
from worker.client.connection import print_warning
from worker.services import Services
from worker.stack.supervisor import owes_events
from worker.store import keys
from worker.store.events import EventQueue
from worker.testing import Trial


def services_for(redis_url, **settings):
    return Services(convert({"redis_url": redis_url, **settings}, Settings))


def accept(services, number):
    name = f"270101_000000:alice_crab_{number}"
    services.commands.submit(TaskRequest(name=name, user=Submitter(name="alice")))
    return name


def tell(services):
    time.sleep(0.01)  # Redis counts milliseconds
    action = TellListeners()
    for subject in action.subjects(services):
        action.run(services, subject)


def test_an_event_is_owed_until_it_is_dealt_with_and_then_dropped(redis_url):
    with webhook_server() as server:
        services = services_for(redis_url, webhook={"url": server.url}, hooks={"retry_s": 0.001})
        queue = EventQueue(services.redis)
        names = [accept(services, 1), accept(services, 2)]
        server.status = 503
        tell(services)
        assert queue.owed() == {"webhook": 2}
        assert owes_events(services) and not owes_events(services_for(redis_url)), "which has no webhook"

        server.status, server.posts = 200, []
        services.commands.refuse("270101_000000:bob_crab_3", "bob", "local", "No such dataset.")
        tell(services)
        tell(services)
    heard = sorted((event["task"], event["kind"], event["reason"]) for event in server.events())
    assert heard == [
        *((name, "task_accepted", None) for name in names),
        (heard[2][0], "task_ended", "No such dataset."),
    ]
    assert queue.owed() == {"webhook": 0} and services.redis.xlen(keys.EVENTS) <= 1


def test_an_event_outlasts_an_outage_of_the_workers_and_is_never_dropped_silently(redis_url):
    with webhook_server() as server, capture_logs() as logs:
        services = services_for(redis_url, webhook={"url": server.url}, hooks={"keep_days": 1e-9})
        names = [accept(services, 1), accept(services, 2)]
        tell(services)
        assert [event["task"] for event in server.events()] == names

        server.status = 503
        lost = accept(services, 3)
        for _ in range(3):
            tell(services)
    [dropped] = [line for line in logs if line["log_level"] == "error"]
    assert dropped["listener"] == "webhook" and lost in dropped["dropped"]
    assert EventQueue(services.redis).owed() == {"webhook": 0}


def test_events_are_not_kept_for_nobody_or_for_ever(redis_url):
    services = services_for(redis_url, hooks={"keep_days": 1e-9})
    accept(services, 1)
    tell(services_for(redis_url))
    assert services.redis.xlen(keys.EVENTS) == 0

    queue = EventQueue(services.redis)
    queue.enrol(["uninstalled"])
    accept(services, 2)
    assert len(list(queue.due("uninstalled", 60))) == 1
    tell(services_for(redis_url))
    assert services.redis.xlen(keys.EVENTS) == 1
    tell(services)
    assert services.redis.xlen(keys.EVENTS) == 0 and queue.owed() == {}


def test_a_job_is_announced_once(redis_url):
    services, trial = services_for(redis_url), Trial()
    services.commands.submit(trial.request)
    failure = trial.event(EventKind.JOB_FAILED, job="1")
    services.store.announce([failure, failure, trial.event(EventKind.JOB_FAILED, task="gone")])
    assert services.redis.xlen(keys.EVENTS) == 2


def test_the_webhook_signs_and_filters_and_keeps_its_address_to_itself():
    with webhook_server() as server:
        trial = Trial(settings={"webhook": {"url": server.url, "secret": "s3", "events": ["task_ended"]}})
        webhook = trial.plugin(Webhook)
        for kind in EventKind:
            webhook.hear(trial.event(kind))
        [(headers, body)] = server.posts
        assert headers["X-Taskworker-Signature"] == "sha256=" + hmac.new(b"s3", body, "sha256").hexdigest()
        server.status = 302
        with pytest.raises(Retry, match=r"^webhook.url answered 302.$"):
            webhook.hear(trial.event(EventKind.TASK_ENDED))
    with pytest.raises(Retry, match=r"^webhook.url cannot be reached: ConnectError.$"):
        webhook.hear(trial.event(EventKind.TASK_ENDED))


def test_run_waits_for_the_listeners_and_names_one_that_stays_behind(redis_url, monkeypatch, capsys):
    services = Services(
        convert({"redis_url": redis_url, "webhook": {"url": "http://127.0.0.1:9/"}}, Settings)
    )
    services.commands.refuse("t:1", "tester", "local", "no")
    monkeypatch.setattr(local, "PATIENCE_S", 0.2)
    local.await_listeners(services, print_warning)
    assert "events have not reached webhook" in capsys.readouterr().err
    queue = EventQueue(services.redis)
    for position, _ in list(queue.due("webhook", 1000)):
        queue.settle("webhook", position)
    local.await_listeners(services, print_warning)
    assert capsys.readouterr().err == ""
