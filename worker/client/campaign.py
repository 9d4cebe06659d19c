"""What a user can do with a campaign: the same as with a task, for each of its samples."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

from worker.engine.campaign_view import CampaignView, campaign_view, samples_of, why_lacking
from worker.errors import Fail, Refuse, TaskWorkerError
from worker.model.dataset import some_of
from worker.model.record import Record
from worker.model.states import Status
from worker.services import Services
from worker.store.campaigns import Sample, latest

if TYPE_CHECKING:
    from worker.client.fetch import Fetched
    from worker.model.ledger import LumiReport
    from worker.results.outputs import Outputs

T = TypeVar("T")


class BySample(dict[str, T]):
    """What a method has returned for each sample of a campaign."""

    def __init__(self) -> None:
        super().__init__()
        self.errors: dict[str, TaskWorkerError] = {}

    @property
    def complete(self) -> bool:
        """Whether there are no `errors`, and for `outputs`, `fetch` and `report`, all data is whole."""
        return not self.errors and all(getattr(one, "complete", True) for one in self.values())


def by_message(messages: Iterable[tuple[str, str]]) -> list[str]:
    """Turn pairs of a sample and a message into one line for each message, which names its samples."""
    samples = defaultdict(list)
    for sample, message in dict.fromkeys(messages):
        samples[message].append(sample)
    return [f"{some_of(names)}: {message}" if any(names) else message for message, names in samples.items()]


def has_failures(record: Record) -> bool:
    if record.kill or record.recovered_as or record.is_outdated:
        return False
    running = record.status is Status.SUBMITTED and record.counts.get("failed", 0) > len(record.excused)
    return running or record.status in (Status.FAILED, Status.SUBMITFAILED)


def needs_resubmit(record: Record) -> bool:
    return record.status is Status.KILLED or has_failures(record)


def can_be_killed(record: Record) -> bool:
    return not record.ended or record.status is Status.KILLFAILED


def no_job_ids(job_ids: object) -> None:
    if job_ids is not None:
        raise Refuse("--jobids needs a task, and not a campaign. A sample's task is CAMPAIGN_SAMPLE.")


class _Client(Protocol):
    warn: Callable[[str], None]

    @property
    def services(self) -> Services: ...
    def follow_samples(
        self, read: Callable[[], Iterable[Sample]], timeout_s: float | None = None
    ) -> Iterator[Record]: ...


class Campaign:
    """The [samples of one file](campaigns.md). Each method takes the arguments of the Client's of that name.

    If it fails for one sample, it warns, goes on with the others, and lists that sample in `errors`.
    """

    def __init__(self, client: _Client, name: str) -> None:
        self._client = client
        self._for_task: Any = client
        self.name = name

    def status(self) -> CampaignView:
        """Return how each sample stands."""
        return campaign_view(self._client.services, self.name)

    def wait(self, timeout_s: float | None = None, job_ids: object = None) -> CampaignView:
        """Wait until each sample has ended, or waits for an input that has failed."""
        no_job_ids(job_ids)
        for _ in self._client.follow_samples(lambda: self._samples().values(), timeout_s):
            pass
        return self.status()

    def resubmit(self, job_ids: object = None, **options: Any) -> BySample[tuple[str, ...]]:
        """Resubmit the samples that have failed jobs or were killed. Return the ids of their jobs."""

        def again(record: Record) -> tuple[str, ...]:
            never_ran = record.status is Status.SUBMITFAILED or not record.rounds
            if never_ran and any(value not in (None, False) for value in options.values()):
                self._client.warn("The task had never started, so it starts again without the options.")
            return tuple(self._for_task.resubmit(record.name, **{} if never_ran else options))

        no_job_ids(job_ids)
        self._for_task.settings_for_jobs()
        return self._act(self._current(needs_resubmit, "resubmit: no sample has failed jobs"), again)

    def recover(self, **options: Any) -> BySample[str]:
        """Recover the samples that have ended FAILED or KILLED after they ran. Return the new tasks."""

        def recover(given: dict[str, Any], record: Record) -> str | None:
            try:
                return str(self._for_task.recover(record.name, **given))
            except Refuse as refusal:
                if refusal.code != "excludes_nothing":
                    raise
                return None

        def needs_it(record: Record) -> bool:
            return record.ended and bool(record.rounds) and record.status in (Status.FAILED, Status.KILLED)

        chosen = self._current(needs_it, "recover: no sample has ended with input missing")
        done: BySample[Any] = self._act(chosen, partial(recover, options))
        if others := {sample: chosen[sample] for sample, name in done.items() if name is None}:
            if len(others) == len(chosen):
                raise Refuse("--excludefiles fits none of the missing files, so nothing was recovered.")
            later = self._act(others, partial(recover, options | {"exclude_files": ()}))
            for sample in later.errors:
                del done[sample]
            done.update(later)
            done.errors |= later.errors
        return done

    def kill(self, job_ids: object = None, **options: Any) -> BySample[Record]:
        """Stop each sample that has not ended, with its merge. Return the records."""

        def stop(tasks: list[Record]) -> Record:
            # The merge first, since the end of its input could start it.
            records: list[Record] = [self._for_task.kill(task.name, **options) for task in reversed(tasks)]
            return records[-1]

        no_job_ids(job_ids)
        chosen = {
            name: [*filter(can_be_killed, (*s.tasks, *s.merges))] for name, s in self._samples().items()
        }
        return self._act({name: tasks for name, tasks in chosen.items() if tasks}, stop)

    def outputs(self, **options: Any) -> "BySample[Outputs]":
        """Return each sample's outputs."""
        return self.each(lambda _, task: self._for_task.outputs(task, **options))

    def report(self, **options: Any) -> "BySample[LumiReport]":
        """Return each sample's processed and missing lumis."""
        return self.each(lambda _, task: self._for_task.report(task, **options))

    def fetch(
        self, out: str | os.PathLike[str] = ".", job_ids: object = None, **options: Any
    ) -> "BySample[Fetched]":
        """Write each sample's outputs to `<out>/<sample>`."""
        no_job_ids(job_ids)
        return self.each(lambda sample, task: self._for_task.fetch(task, Path(out, sample), **options))

    def fetch_logs(self, out: str | os.PathLike[str] = ".", job_ids: object = None) -> "BySample[Fetched]":
        """Write the logs of each sample's first task to `<out>/<sample>`."""
        no_job_ids(job_ids)
        return self.each(lambda sample, task: self._for_task.fetch_logs(task, Path(out, sample)))

    def each(self, act: Callable[[str, str], T]) -> BySample[T]:
        """Call `act` with the name and the first task of each sample."""

        def with_task(named: tuple[str, Sample]) -> T:
            name, sample = named
            if not (sample.task and sample.tasks):
                raise Fail(why_lacking(self._client.services, sample))
            return act(name, sample.task)

        return self._act({name: (name, sample) for name, sample in self._samples().items()}, with_task)

    def _samples(self) -> dict[str, Sample]:
        return samples_of(self._client.services, self.name)

    def _current(self, needs_it: Callable[[Record], bool], otherwise: str) -> dict[str, Record]:
        current = {name: sample.current or latest(sample.merges) for name, sample in self._samples().items()}
        if not (chosen := {name: task for name, task in current.items() if task and needs_it(task)}):
            raise Refuse(f"There is nothing to {otherwise}.")
        return chosen

    def _act(self, chosen: dict[str, Any], act: Callable[[Any], T]) -> BySample[T]:
        """The warnings come at the end, so that one which many samples share is given once."""
        done, warnings, warn = BySample[T](), list[tuple[str, str]](), self._client.warn
        try:
            for sample, what in chosen.items():
                self._client.warn = lambda text, sample=sample: warnings.append((sample, text))  # type: ignore[misc]
                try:
                    done[sample] = act(what)
                except TaskWorkerError as error:
                    done.errors[sample] = error
                    warnings.append((sample, str(error)))
        finally:
            self._client.warn = warn
            for line in by_message(warnings):
                warn(line)
        return done
