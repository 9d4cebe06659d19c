"""The real engine, with a queue in memory for Celery and a loop for the housekeeper."""

import itertools
import tempfile
import time
from contextlib import ExitStack, nullcontext, suppress
from functools import cache, partial
from types import SimpleNamespace
from unittest.mock import patch

import structlog
from redis import RedisError

from tests.histories.schedd import gateway
from tests.histories.wrapper import DOOR, STORAGE
from worker.contracts.hooks import Delivery, Pending
from worker.contracts.registry import DELIVERIES, RECURRING
from worker.engine.app import START
from worker.engine.lease import Lease
from worker.engine.runner import run_step
from worker.errors import TaskWorkerError
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings

SCHEDDS = ("north", "south")
OFTEN = ("LookAtSchedds", "CatchUp", "CollectResults", "Deliver", "Admit", "Reconcile")
SELDOM = ("SweepStrays", "TidySpools", "Expire")
MESSAGES_AT_ONCE = 200


@cache
def settings(retry_delay_s, round_jobs, **jobs):
    """The defaults, but for limits that a few small tasks can reach."""
    chosen = {
        "collector": "collector.invalid",
        "sites": {"survey_slots": False},  # The model has no slots, and a survey's lock expires in real time.
        "redis_url": "unix:///unused",
        "schedds": {"weights": dict.fromkeys(SCHEDDS, 1), "max_dags": 2},
        "jobs": {"max_live_rounds": 2, "retry_delay_s": retry_delay_s, **jobs},
        "limits": {"max_round_jobs": round_jobs},
        "stageout": {"endpoints": {STORAGE: DOOR}},
    }
    return convert(chosen, Settings)


def taking_over(story, folder):
    """Give the whole process this history's clock and log, and take out all that chance would decide."""
    tokens = (f"{number:024x}" for number in itertools.count(1))
    stack = ExitStack()
    for patched in (
        patch.object(time, "time", lambda: story.now),
        patch.object(time, "monotonic", lambda: story.now),
        patch.object(tempfile, "tempdir", str(folder)),
        patch("secrets.token_hex", lambda _: next(tokens)),
        # Time passes within a step only while its process is frozen, and then no thread renews the lease.
        patch.object(Lease, "renewed", lambda _: nullcontext()),
        patch("worker.engine.dispatch.chain", lambda *links, app: app.message(links)),
        patch("actions.creator._programs", lambda **_: b""),
        patch("worker.store.ledger.ThreadPoolExecutor", lambda _: nullcontext(SimpleNamespace(map=map))),
    ):
        stack.enter_context(patched)
    stack.callback(structlog.configure, **structlog.get_config())
    structlog.configure(processors=[partial(_logged, story)], wrapper_class=_LOGGER)
    return stack


_LOGGER = structlog.make_filtering_bound_logger("warning")


def _logged(story, _logger, _level, event):
    story.tell("log", event["event"])
    if event.get("exc_info"):
        story.require(False, f"The service has a bug: {structlog.processors.format_exc_info(0, 0, event)}")
    raise structlog.DropEvent


class Courier(Delivery):
    """Needs two calls for every job."""

    def applies(self, request):
        return request.user.name == "bob"

    def deliver(self, record, request, jobs):
        delivered = self.tasks[record.name].delivered
        new = {job.id for job in jobs if (job.id, "begun") not in delivered}
        delivered.update((job.id, "begun" if job.id in new else "done") for job in jobs)
        return dict.fromkeys(new, Pending("Under way.", 30))


class Broker:
    """The part of a Celery app that the dispatcher uses. A message is when it is due, and its links."""

    def __init__(self, story, faults):
        self._story, self._faults = story, faults
        self.messages = []

    def signature(self, action, arguments, **_options):
        link = SimpleNamespace(action=action, arguments=arguments)
        link.apply_async = partial(self.send, (link,))
        return link

    def message(self, links):
        return SimpleNamespace(apply_async=partial(self.send, links))

    def send(self, links, countdown=0):
        send = partial(self.messages.append, (self._story.now + countdown, links))
        self._faults.call("redis", send, lambda _: RedisError("Connection reset"))

    def take(self):
        due = next((message for message in self.messages if message[0] <= self._story.now), None)
        if due:
            self.messages.remove(due)
        return due and due[1]


class Service:
    def __init__(self, world, chosen, helpers):
        self._world, self._story, self._faults = world, world.story, world.faults
        self.broker = Broker(world.story, world.faults)
        self.worker, self.client = (self._services(chosen, helpers, in_worker) for in_worker in (True, False))
        self._running = set()

    def _services(self, chosen, helpers, in_worker):
        services = Services(chosen, in_worker=in_worker)
        courier = Courier(services)
        courier.tasks = self._world.ledger.tasks
        services._plugins[DELIVERIES.group, "courier"] = courier
        services.hooks = lambda kind: {"courier": courier} if kind is DELIVERIES else {}
        services.redis, services.artifacts = self._world.redis, self._world.store
        services.condor = gateway(services, helpers)
        services.dispatcher.app = self.broker
        services.dispatcher.backlog = lambda: len(self.broker.messages)
        return services

    def serve(self, most=None):
        """Handle the messages that are due."""
        for _ in range(most or MESSAGES_AT_ONCE):
            if not (links := self.broker.take()):
                return
            action, name = links[0].action, links[0].arguments[0]
            self._faults.perform(action, partial(self._handle, links), None if action == START else name)
        self._story.require(most, "A step keeps running again, with no pause.")

    def _handle(self, links):
        """As worker/engine/tasks.py has Celery do."""
        link, services = links[0], self.worker
        with suppress(RedisError):
            if link.action == START:
                record = services.store.get(*link.arguments)
                if record and record.step and not record.step.actions:
                    services.dispatcher.publish(record)
                return None
            outcome = self._run(link)
            self._story.tell(f"{link.action} of {link.arguments[0].partition('_crab_')[2]}", outcome.text)
            if outcome.text.startswith("dropped"):
                return "dropped"
            self._world.step_has_ended(self._faults.runs[-1], outcome)
            if outcome.retry_in is not None:
                self.broker.send(links, outcome.retry_in)
            elif outcome.next_action and links[1:]:
                self.broker.send(links[1:])

    def _run(self, link):
        try:
            return run_step(self.worker, link.action, *link.arguments)
        finally:
            run = self._faults.runs[-1]
            if self._world.ledger.tasks[run.task].unknown:
                self._world.check_after(run)

    def recur(self, name):
        action = self.worker.plugin(RECURRING, name)
        for subject in action.subjects(self.worker):
            if (name, subject) not in self._running:  # the housekeeper's lock
                self._running.add((name, subject))
                self._faults.perform(name, partial(self._recur, name, action, subject))
                self._running.remove((name, subject))

    def _recur(self, name, action, subject):
        try:
            action.run(self.worker, subject)
        except (TaskWorkerError, RedisError) as error:
            self._story.tell(name, str(error))

    def command(self, verb, *arguments):
        """Return the record, or None if the user was given an error or nothing."""
        return self.as_user(verb, partial(getattr(self.client.commands, verb), *arguments))

    def as_user(self, verb, do):
        def ask():
            try:
                return do()
            except (TaskWorkerError, RedisError) as error:
                self._story.tell(verb, str(error))

        return self._faults.perform("command", ask)
