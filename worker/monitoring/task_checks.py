"""Finds the tasks that wait or are stuck, for `doctor` and the metrics. It reads only Redis."""

from collections.abc import Iterator

from worker import clock
from worker.contracts.base import Finding, failed, ok, warning
from worker.model.base import DAY
from worker.model.dataset import some_of
from worker.model.waiting import Waiting, waiting_for
from worker.services import Services
from worker.store import keys, workers
from worker.store.restarts import unknown_dags

_PAGE = 500
_OVERDUE_S = 30
_REMEDIES = {
    Waiting.RETRY: "Fix the service that the error names.",
    Waiting.KILL: "If this lasts, check the schedd with `taskworker schedds`.",
    Waiting.RELEASE: "Release the DAGs with condor_release when their jobs may go on, or kill the tasks.",
    Waiting.SCHEDD: "Bring the schedd back, or give it up with `taskworker abandon`.",
    Waiting.RESULTS: "Check the artifact store and the schedd. The results stay at the schedd meanwhile.",
    Waiting.FAULT: "The workers' logs have the error. No job is harmed, and it is tried every minute.",
}
"""The other waits are normal: for a DAG slot, for a delivery, or because an action raised Wait."""


def unreachable_schedds(services: Services) -> dict[str, str]:
    """Return the error of each schedd that has a DAG of ours and does not answer."""
    stats = services.stats.get_many(services.store.watched_schedds())
    return {schedd: one.unreachable for schedd, one in stats.items() if one.unreachable}


def waiting_tasks(services: Services) -> dict[Waiting, dict[str, str]]:
    """Return the waiting tasks by kind of wait, each with its sentence."""
    store, unreachable = services.store, unreachable_schedds(services)
    stranded = store.get_many({name for schedd in unreachable for name in store.watched(schedd)})
    found: dict[Waiting, dict[str, str]] = {kind: {} for kind in Waiting}
    for record in (*store.held_up(), *stranded):
        for kind, sentence in waiting_for(record, unreachable):
            found[kind].setdefault(record.name, sentence)
    return found


def undelivered_s(services: Services) -> dict[str, float]:
    """Return, by task, how long ago a round ended whose files have yet to be delivered."""
    records = services.store.get_many(services.store.up_to(keys.TO_DELIVER, float("inf"), -1))
    ends = ((r.name, [one.ended_at for one in r.rounds if one.undelivered and one.ended_at]) for r in records)
    return {name: clock.now() - min(times) for name, times in ends if times}


def check_tasks(services: Services) -> Iterator[Finding]:
    yield _recurring(services)
    findings = [*_overdue(services), *_waiting(services), *_late(services), *_unreadable(services)]
    yield from findings or [ok("tasks", "None is held up, and every record can be read.")]
    yield from _unknown_dags(services)


def _recurring(services: Services) -> Finding:
    hung = workers.hung(services.redis)
    if not hung:
        return ok("recurring", "No recurring action hangs.")
    limit_s = services.settings.engine.recurring_time_limit_s
    named = "; ".join(
        f"{action} ({some_of([*filter(None, subjects)])})" if any(subjects) else action
        for action, subjects in sorted(hung.items())
    )
    remedy = (
        '"has not returned" in the workers\' logs says where each hangs, often on a dead mount or server.'
    )
    return failed("recurring", f"These did not return within {limit_s:g} s: {named}.", remedy)


def _overdue(services: Services) -> Iterator[Finding]:
    if names := services.store.up_to(keys.DUE, clock.now() - _OVERDUE_S, 1000):
        detail = f"The steps of {len(names)} task(s) are over {_OVERDUE_S} s overdue: {some_of(names)}."
        remedy = "Read the workers' logs."
        yield warning("steps", detail, remedy)


def _waiting(services: Services) -> Iterator[Finding]:
    for kind, tasks in waiting_tasks(services).items():
        if tasks:
            check, first = f"waiting for {kind}", min(tasks)
            detail = f"{len(tasks)} task(s): {some_of(tasks)}. The first says: {tasks[first]}"
            if kind not in _REMEDIES:
                yield ok(check, detail)
            else:
                yield (failed if kind is Waiting.FAULT else warning)(check, detail, _REMEDIES[kind])


def _late(services: Services) -> Iterator[Finding]:
    if late := [name for name, seconds in undelivered_s(services).items() if seconds > DAY]:
        detail = f"{len(late)} task(s) have waited over a day since their jobs ended: {some_of(late)}."
        yield warning("deliveries", detail, "`taskworker status NAME` says which service they wait for.")


def _unreadable(services: Services) -> Iterator[Finding]:
    names = services.store.names()
    for start in range(0, len(names), _PAGE):  # nobody else reads a task that has ended
        services.store.get_many(names[start : start + _PAGE])
    if errors := services.store.unreadable():
        detail = f"{len(errors)} task(s) cannot be read: {some_of(errors)}. {errors[min(errors)]}"
        remedy = (
            "Upgrade the workers if a newer release wrote them. Otherwise `taskworker repair NAME`, "
            "and if that is refused, `taskworker purge --unreadable NAME --yes`."
        )
        yield failed("records", detail, remedy)


def _unknown_dags(services: Services) -> Iterator[Finding]:
    dags = unknown_dags(services.redis)
    if live := [f"{dag.task} (cluster {dag.cluster} at {dag.schedd})" for dag in dags if dag.live]:
        detail = f"{len(live)} DAG(s) run for tasks that Redis does not know: {some_of(live)}."
        remedy = "Nobody fetches their outputs. Tell their users, and let them finish or remove them."
        yield warning("unknown DAGs", detail, remedy)
    elif dags:
        tasks = some_of({dag.task for dag in dags})
        yield ok("unknown DAGs", f"None runs. In the last week, ended ones were seen of {tasks}.")
