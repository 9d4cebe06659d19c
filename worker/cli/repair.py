"""`taskworker repair`: rebuilds a task whose data in Redis is damaged, from whatever is left of it."""

from contextlib import suppress

import click

from worker import clock
from worker.cli.common import say
from worker.client.client import Client
from worker.client.names import request_name
from worker.contracts.storage import Unreadable, Write
from worker.engine import steps
from worker.engine.commands import new_record
from worker.errors import Refuse
from worker.model.base import load, replace
from worker.model.history import summed_up, with_jobs
from worker.model.jobs import JobState, Node, Nodes, Plan, as_ranges
from worker.model.record import Record, Round, RoundCopy, RoundState
from worker.model.request import TaskRequest
from worker.model.states import Command, Status
from worker.schedds.task_dags import ask_schedds
from worker.services import Services
from worker.store.bundle import ROUND, member_of
from worker.store.repair import can_read, put_back_copies, readable_jobs, replace_record
from worker.store.restarts import Restarts

_MOST_ROUNDS = 200
"""How many round numbers are searched for jobs when the record, which lists the rounds, is lost."""
_WHAT_FOLLOWS = (
    "The task goes on from the copy of its record. If the copy is lost too, the task is rebuilt from the "
    "schedds and then killed, because it is no longer known whether its user had killed it."
)
_KILLED = (
    "Its record and the copy were damaged, so the task was rebuilt and killed. `resubmit` lets it go on."
)


@click.command()
@click.argument("name")
@click.option("--yes", is_flag=True, help="Do not ask.")
def repair(name: str, yes: bool) -> None:
    """Repair a task whose record is damaged. NAME is its whole name, as `doctor` gives it."""
    services = click.get_current_context().with_resource(Client()).services
    if not yes:
        click.confirm(f"{_WHAT_FOLLOWS} Go on?", abort=True)
    say(f"{name}: {rebuild(services, name)}")


def rebuild(services: Services, name: str) -> str:
    """Repair the task, and return a sentence that says what was done."""
    store = services.store
    if can_read(store.snapshot, name) and can_read(store.request, name):
        raise Refuse(f"The record of {name} can be read, and needs no repair.")
    put_back_copies(services.redis, store, name)
    try:
        request = store.request(name)
    except Unreadable as error:
        raise _beyond_repair(name, f"{error}, and it has no copy.") from None
    if not can_read(store.require, name):
        _rebuild_and_kill(services, request)
        return _KILLED
    services.dispatcher.update_and_wake(name, lambda record: _with_all_jobs(services, request, record))
    return "It is repaired, and goes on from where it stood."


def _beyond_repair(name: str, why: str) -> Refuse:
    return Refuse(f"{why} `taskworker purge --unreadable {name} --yes` gives the task up.")


def _with_all_jobs(services: Services, request: TaskRequest, record: Record) -> Write:
    """Jobs that can be read stay as they are. The others are read from their schedd once more."""
    settings, repaired, some_ran = services.settings, {}, False
    for round_ in record.rounds:
        with suppress(Unreadable):
            if len(services.store.nodes(record.name, [round_.number]).get(round_.number, ())) >= round_.size:
                continue
        number, left = round_.number, readable_jobs(services.redis, record.name, round_.number)
        planned = _as_planned(services, request, round_)
        repaired[number] = jobs = {job_id: left.get(job_id, node) for job_id, node in planned.items()}
        record = record.with_round(number, size=len(jobs), jobs=as_ranges(jobs))
        if round_.part:
            record = record.with_round(number, ids=summed_up(round_, jobs).ids)
        if round_.state is RoundState.PLANNED and not jobs:
            record = steps.follow(steps.cancel_planned(record, "Its jobs could not be read."), settings)
        if round_.cluster is not None:
            state = RoundState.STARTED if round_.state is RoundState.ENDED else round_.state
            record = record.with_round(number, state=state, ids=None, journal_at=(0, 0), seen="")
            record, some_ran = with_jobs(record, number, jobs, jobs), True
    record = record.with_event("An operator repaired the task.")
    if some_ran and record.ended:
        record = replace(record, status=Status.SUBMITTED)
        if record.kill or record.recovered_as:  # no job of it may start
            record = steps.begin(replace(record, kill=Status.KILLED), Command.KILL, settings)
        else:
            record = steps.follow(record, settings)
    return Write(steps.wake(record, settings), nodes=repaired, corrects=True)


def _as_planned(services: Services, request: TaskRequest, round_: Round) -> Nodes:
    """Return a round's jobs as planned. Return none if they are unknown and the round was never sent."""
    artifacts = services.artifacts.of(request.name)
    if round_.bundle and round_.layout > 1:
        with artifacts.open(round_.bundle) as packed:
            return load(member_of(packed, ROUND), RoundCopy).nodes
    if round_.part:
        return artifacts.load(round_.part, RoundCopy).nodes
    if len(jobs := artifacts.load(round_.plan, Plan).jobs) == round_.size:
        return {job.id: Node(asked=job.resources or request.resources) for job in jobs}
    if round_.cluster is None:
        return {}
    raise _beyond_repair(request.name, f"Nothing says which jobs round {round_.number} had.")


def _rebuild_and_kill(services: Services, request: TaskRequest) -> None:
    name = request.name
    Restarts(services.redis).note_behind([name])
    dags, silent = ask_schedds(services, name, request.collector)
    if silent:
        raise Refuse(
            f"Nothing was changed: {', '.join(sorted(silent))} does not answer, and may have a DAG of the "
            "task. Try again when it does, or after `taskworker abandon`."
        )
    at_schedds = {dag.get("CRAB_Attempt", 0) for _, dag in dags}
    if gone := _rounds_with_successes(services, name) - at_schedds:
        raise _beyond_repair(
            name,
            f"Jobs of round {min(gone)} have succeeded, and no schedd has its DAG, so they would run again. "
            "Nothing was changed.",
        )

    def fresh(created: float | None) -> Record:
        record = new_record(request, services.settings).with_event(_KILLED)
        record = record.with_warnings([_KILLED], until_resubmit=True)
        created = created or record.created
        # The clock gives a step number and a lease above those of any old message or running step.
        numbered = replace(record, turns=int(clock.now()), lease=int(clock.now()))
        dated = replace(numbered, created=created, expires=record.expires - record.created + created)
        return steps.stop(_with_relatives(services, dated), Status.KILLED, services.settings)

    services.dispatcher.publish(replace_record(services.redis, services.store, name, fresh))


def _with_relatives(services: Services, record: Record) -> Record:
    """Restore the links between a task and its recovery. An old recovery is recognised by its name."""
    others = services.store.get_many(services.store.names(user=record.user))
    origin_of = {other.recovered_as: other.name for other in others}
    recovery_name = f"{request_name(record.name)[:92]}_recover"
    recoveries = (
        other.name
        for other in others
        if other.recovers == record.name
        or (
            not (other.recovers or other.name in origin_of)
            and request_name(other.name) == recovery_name
            and other.created > record.created
        )
    )
    return replace(record, recovers=origin_of.get(record.name), recovered_as=next(recoveries, None))


def _rounds_with_successes(services: Services, name: str) -> set[int]:
    found = set()
    for number in range(_MOST_ROUNDS):
        nodes = readable_jobs(services.redis, name, number)
        with suppress(Unreadable):
            nodes = services.store.nodes(name, [number]).get(number, {})
        if any(node.state is JobState.FINISHED for node in nodes.values()):
            found.add(number)
    return found
