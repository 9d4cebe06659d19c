"""The buttons: kill, resubmit, drain and resume. `Commands` decides what is allowed."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from worker.client.campaign import BySample, Campaign, can_be_killed, needs_resubmit
from worker.client.chained import revive_merge
from worker.client.client import Client
from worker.contracts.storage import Write
from worker.engine.commands import Commands
from worker.errors import Refuse, TaskWorkerError, quoted
from worker.model.bulk import in_bulk
from worker.model.history import JobHistory
from worker.model.job_ids import IdSet, typed_ids
from worker.model.jobs import JobState
from worker.model.record import Change, Record
from worker.model.request import ResubmitRequest, TaskRequest
from worker.model.states import NOTHING_RUNS, Command, Status
from worker.monitoring.pages.wording import several
from worker.schedds.availability import last_known
from worker.services import Services
from worker.store.campaigns import Sample
from worker.store.space import FreeSpace
from worker.store.task_jobs import TaskJobs


def kill(services: Services, name: str, operator: str) -> None:
    _OperatorsClient(services, _killed_by(services, operator)).kill(name)


def resubmit(services: Services, name: str, operator: str, wish: ResubmitRequest) -> None:
    """Unlike the command, this reads no ledger, and so works while the artifact store is out of reach."""
    signed = _signed(operator, "a resubmission")
    if services.store.require(name).status is Status.SUBMITFAILED and wish == ResubmitRequest():
        record = services.commands.restart(name, also=signed)
    else:
        record = services.commands.resubmit(name, wish, also=signed)
    revive_merge(services, record)


def _killed_by(services: Services, operator: str) -> Change:
    """Without the warning, a task's user would see a bare KILLED, and resubmit."""
    warning = f"The operator {operator} killed the task. Ask {services.settings.contact} why."

    def signed(record: Record) -> Record:
        record = _signed(operator, "a kill")(record)
        has_ended_meanwhile = record.status in NOTHING_RUNS
        return record if has_ended_meanwhile else record.with_warnings([warning], until_resubmit=True)

    return signed


def named_jobs(services: Services, name: str, text: str) -> tuple[str, ...]:
    record = services.store.require(name)
    return typed_ids(text, "Jobs", record, TaskJobs(services.store, record).ids()) if text else ()


def _signed(operator: str, what: str) -> Change:
    text = f"The operator {operator} asked for {what} in Flower."
    # A kill of a task that is being killed changes nothing.
    return lambda record: record if record.kill and not record.ended else record.with_event(text)


class _OperatorsClient(Client):
    """With it the buttons do what the commands do, and so reach a task's recoveries and its merge."""

    def __init__(
        self, services: Services, also: Change, warn: Callable[[str], None] = lambda _: None
    ) -> None:
        super().__init__(services.settings, warn)
        self.services, self._signed = services, also

    def _also(self, record: Record) -> Record:
        return self._signed(record)


def for_campaign(services: Services, name: str, operator: str, wish: ResubmitRequest | None) -> list[str]:
    """Resubmit a campaign, or with no wish kill it, as the command does. Return a summary and warnings."""
    warnings: list[str] = []
    signed = _signed(operator, "a resubmission") if wish else _killed_by(services, operator)
    campaign = Campaign(_OperatorsClient(services, signed, warnings.append), name)
    done: BySample[Any] = (
        campaign.resubmit(memory_mb=wish.memory_mb, runtime_min=wish.runtime_min) if wish else campaign.kill()
    )
    summary = f"{'Resubmitted' if wish else 'Asked for a kill of'} {several(len(done), 'sample')}."
    refused = f" That has failed for {several(len(done.errors), 'sample')}." * bool(done.errors)
    return [summary + refused, *warnings]


def offered_for(samples: Mapping[str, Sample]) -> set[str]:
    """Return the requests for which a campaign has a sample."""
    tasks = [task for sample in samples.values() for task in (*sample.tasks, *sample.merges)]
    found = {
        "kill": any(can_be_killed(task) and (task.ended or not task.kill) for task in tasks),
        "resubmit": any(sample.current and needs_resubmit(sample.current) for sample in samples.values()),
    }
    return {word for word, applies in found.items() if applies}


def set_drained(services: Services, schedd: str, operator: str, drained: bool) -> None:
    if schedd not in {status.offer.name for status in last_known(services.as_the_workers())}:
        raise Refuse(f"There is no schedd named {quoted(schedd)}.")
    services.stats.set_drained(schedd, drained, f"The operator {operator}, in Flower,")


class _DryDispatcher:
    """A dispatcher that works out what a request would change, and neither writes nor sends it."""

    in_worker = False

    def __init__(self, record: Record) -> None:
        self._record = record

    def update_and_wake(
        self, name: str, change: Callable[[Record], Record | Write], known: Record | None = None
    ) -> Record:
        changed = change(self._record)
        return changed.record if isinstance(changed, Write) else changed

    def actions_for(self, command: Command, request: TaskRequest) -> tuple[str, ...]:
        return ()

    def publish(self, record: Record) -> None:
        pass

    def backlog(self) -> int:
        return 0


class _OnASample(Commands):
    """A few jobs of each state show whether any can run again, unless earlier requests have taken some."""

    index: TaskJobs | None = None

    def _jobs(self, record: Record, ids: Sequence[str], *states: JobState) -> dict[str, JobHistory]:
        if not (jobs := self.index) or record.resubmits or record.recovered_as:
            return super()._jobs(record, ids, *states)
        ids = [job_id for state in jobs.counts for job_id in jobs.ids(state)[-5:]]
        return jobs.read([*ids, *IdSet.of_ranges(record.incomplete_jobs)[:5]])


@in_bulk()
def offered(services: Services, record: Record, jobs: TaskJobs | None) -> set[str]:
    """Return the requests that would be accepted now, and would change something."""
    room = FreeSpace(services.redis, services.settings)
    commands = _OnASample(services.settings, services.store, _DryDispatcher(record), lambda *_: None, room)
    commands.index = jobs
    requests: dict[str, Callable[[str], Record]] = {
        "kill": commands.kill,
        "resubmit": lambda name: commands.resubmit(name, ResubmitRequest()),
        "restart": commands.restart,
    }
    found = set()
    for word, ask in requests.items():
        with suppress(TaskWorkerError):
            if ask(record.name) != record:
                found.add(word)
    return found
