"""Hands the jobs that have succeeded to the delivery plugins, task by task."""

import time
from collections.abc import Mapping, Sequence
from functools import partial

from actions.dag.dag_job import COLLECTING_S
from actions.following.destination import with_deliveries
from worker import clock
from worker.api import (
    JobState,
    Lost,
    Node,
    Nodes,
    Pending,
    Record,
    RecurringAction,
    Services,
    Settings,
    Succeeded,
    replace,
)
from worker.contracts.registry import DELIVERIES
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.each_task import record_errors
from worker.model.base import read_only
from worker.model.history import ids_with, with_jobs
from worker.model.jobs import from_ranges, job_order
from worker.model.record import UNDELIVERED
from worker.model.waiting import Waiting, with_wait_reason
from worker.store import keys
from worker.store.ledger import accepted_report

AT_ONCE = 6
JOBS_PER_CALL = 200
RUN_S = 20
"""After this long, a task with more to deliver goes to the back of the queue."""
LONGEST_PAUSE_S = 3600

Outcomes = Mapping[str, Pending | Lost]


class Deliver(RecurringAction):
    essential = True

    def period(self, settings: Settings) -> float:
        return min(settings.schedds.look_interval_s, 1)

    def subjects(self, services: Services) -> Sequence[str]:
        return services.store.up_to(keys.TO_DELIVER, clock.now(), AT_ONCE)

    def run(self, services: Services, subject: str) -> None:
        records = services.store.get_many([subject])
        if not records:
            return services.store.put_off(subject, keys.TO_DELIVER)
        pause_s = 3 * services.settings.schedds.look_interval_s
        # Postpone the task first, so that it blocks no other if its plugin hangs.
        record = services.store.update(subject, partial(replace, deliver_at=clock.now() + pause_s))
        with record_errors(services, subject, Waiting.DELIVERY, "The jobs' files cannot be delivered yet"):
            _deliver(services, record)


def _deliver(services: Services, record: Record) -> None:
    name, given_up, deadline = record.name, _given_up(record), time.monotonic() + RUN_S
    waiting = {
        round_.number: sorted(ids_with(round_, UNDELIVERED), key=job_order) for round_ in record.rounds
    }
    notes: list[str] = []
    next_at = clock.now() + LONGEST_PAUSE_S
    for number, ids in waiting.items():
        for start in range(0, len(ids), JOBS_PER_CALL):
            if time.monotonic() > deadline:
                next_at = clock.now()
                break
            for node in _batch(services, name, number, ids[start : start + JOBS_PER_CALL]).values():
                if node.deliveries:
                    next_at = min(next_at, node.deliver_at)
                    notes += [node.note] if node.note else []

    def rescheduled(record: Record) -> Record:
        came_since = any(
            ids_with(r, UNDELIVERED).difference(waiting.get(r.number, ())) for r in record.rounds
        )
        note = f"{len(notes)} job(s) wait for their files to be delivered. {notes[0]}" if notes else ""
        due = clock.now() if came_since or _given_up(record) != given_up else next_at
        return replace(with_wait_reason(record, Waiting.DELIVERY, note), deliver_at=due)

    services.store.update(name, rescheduled)


def _given_up(record: Record) -> list[str]:
    return [round_.transfers_given_up for round_ in record.rounds]


def _batch(services: Services, name: str, number: int, ids: list[str]) -> Nodes:
    """Pass these jobs to each of their deliveries that is due, and return their new state."""
    record = services.store.require(name)
    given_up = from_ranges(record.rounds[number].transfers_given_up)
    for plugin in record.rounds[number].deliveries:
        due = {
            job_id: node
            for job_id, node in services.store.jobs(name, number, ids).items()
            if node.deliveries[:1] == (plugin,) and (node.deliver_at <= clock.now() or job_id in given_up)
        }
        if due:
            outcomes = _outcomes(services, record, number, plugin, due)
            change = partial(_with_outcomes, services, number, plugin, list(due), outcomes)
            record = services.dispatcher.update_and_wake(name, change)
    return services.store.jobs(name, number, ids)


def _outcomes(services: Services, record: Record, number: int, plugin: str, nodes: Nodes) -> Outcomes:
    if plugin in services.settings.hooks.disabled:
        return {}
    if clock.now() > record.expires + COLLECTING_S:
        return dict.fromkeys(nodes, Lost(f"{plugin} did not deliver its files during the task's life."))
    artifacts = services.artifacts.of(record.name)
    jobs, lost = [], {}
    for job_id, node in nodes.items():
        if isinstance(report := accepted_report(artifacts, node.attempts[-1]), str):
            lost[job_id] = Lost(f"The job succeeded, but {report}.")
        else:
            jobs.append(Succeeded(job_id, number, node.attempts[-1], report))
    if lost:
        # A store that is not mounted lacks every file. Then this raises Retry, and no job fails.
        artifacts.get(record.rounds[number].plan)
    if not jobs:
        return lost
    request = read_only(services.store.request(record.name))
    return {**services.plugin(DELIVERIES, plugin).deliver(read_only(record), request, jobs), **lost}


def _with_outcomes(
    services: Services, number: int, plugin: str, ids: list[str], outcomes: Outcomes, record: Record
) -> Write:
    before = services.store.jobs(record.name, number, ids)
    killed = from_ranges(record.killed_jobs)
    after = {
        job_id: _after(node, outcomes.get(job_id), JobState.KILLED if job_id in killed else JobState.FAILED)
        for job_id, node in before.items()
        if node.deliveries[:1] == (plugin,)
    }
    # A transfer gets as long to recover as a job does before its retry.
    lasting = clock.now() - services.settings.jobs.retry_delay_s
    for job_id, node in after.items():
        if isinstance(outcome := outcomes.get(job_id), Pending) and outcome.failing and node.since <= lasting:
            after[job_id] = replace(node, was_stuck=True)
    record = with_jobs(record, number, before, after)
    record = with_deliveries(record, number, before, after, services.settings)
    if any(node.state is JobState.FAILED for node in after.values()):
        record = steps.wake(record, services.settings)
    if not any(round_.undelivered for round_ in record.rounds):
        record = with_wait_reason(record, Waiting.DELIVERY, "")
    return Write(steps.wake_for_files(record, services.settings), jobs={number: after})


def _after(node: Node, outcome: Pending | Lost | None, if_lost: JobState) -> Node:
    if isinstance(outcome, Pending):
        return replace(node, note=outcome.note[:500], deliver_at=clock.now() + outcome.seconds)
    if isinstance(outcome, Lost):
        return replace(node, state=if_lost, note=outcome.reason[:500], deliveries=(), since=clock.now())
    return replace(node, deliveries=node.deliveries[1:], note="", deliver_at=0)
