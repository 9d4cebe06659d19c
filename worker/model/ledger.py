"""The ledger: which accepted attempt has read which input, and so what is missing or doubled.

It is derived from the plans and the jobs' reports whenever it is needed, and is never stored.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from operator import itemgetter

from worker.errors import Refuse
from worker.model import work as works
from worker.model.base import ArtifactRef, LumiRanges
from worker.model.dataset import some_of
from worker.model.event_counts import Count, miscounted
from worker.model.history import JobHistory
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt, JobSpec, JobState
from worker.model.lumis import count, difference, union
from worker.model.outputs import stores_files
from worker.model.record import Record
from worker.model.request import TaskRequest
from worker.model.work import Input, Work


@dataclass(frozen=True, eq=False)
class Evidence:
    """What is stored about one task that the ledger is derived from."""

    record: Record
    request: TaskRequest
    jobs: Mapping[str, JobHistory]
    input: Input
    specs: Mapping[str, JobSpec]
    """What each job was given in its latest round. Probe jobs keep no output, and are left out."""
    first_specs: Mapping[str, JobSpec]
    """What each job was given in its first round. A rerun gets less if others have done part of it."""
    probe_specs: Mapping[str, JobSpec]
    reports: Mapping[str, JobReport]
    """The reports of the finished jobs."""
    lost: Mapping[str, str]
    """The finished jobs that cannot be counted, with the reason, such as a lost report."""
    source: "Ledger | None" = None
    """For a chained task: the ledger of the task whose outputs it reads. None if that has been deleted."""
    withdrawn: frozenset[str] = frozenset()
    """The input files that are no longer among those outputs, and that nothing has replaced."""
    source_is_replaced: bool = False
    """Whether the input task's sample has got a new task by --again since this one was submitted."""
    settled: Sequence[Work] = ()
    """In a brief ledger: what the jobs have read that the other fields leave out. What two of those have
    read is in two of these parts."""
    settled_jobs: int = 0

    def given(self, job_id: str) -> Work:
        """Return the work that a job was given in its latest round."""
        return self.input.given(self.specs[job_id])

    def first_round(self, job_id: str) -> int:
        return self.jobs[job_id].parts[0][0].number

    @cached_property
    def in_planned_order(self) -> list[str]:
        return sorted(self.specs, key=self.first_round)

    def may_have_stored(self, job_id: str) -> bool:
        """Whether a job that is not counted may have left its outputs at the storage site.

        If another job did its work, the site would hold that data twice. Only a rerun replaces the files.
        """
        job = self.jobs[job_id]
        may_have_succeeded = job.once_succeeded or any(node.may_have_succeeded for _, node in job.parts)
        return stores_files(self.request) and may_have_succeeded and job_id not in self.reports

    @cached_property
    def selected(self) -> Work:
        given = [*self.settled, *(self.input.given(spec) for spec in self.first_specs.values())]
        return self.without_withdrawn(self.input.selected(given))

    def without_withdrawn(self, work: Work) -> Work:
        return (
            {s: lumis for s, lumis in work.items() if s.file not in self.withdrawn}
            if self.withdrawn
            else work
        )

    @cached_property
    def accepted(self) -> dict[str, "Accepted"]:
        """The attempts whose outputs count, by job id."""
        return self._finished(self.specs)

    @cached_property
    def probes(self) -> dict[str, "Accepted"]:
        """The finished probe jobs. They show how fast the program is, and cover no input."""
        return self._finished(self.probe_specs)

    def without_miscounted(self) -> "Evidence":
        """Count jobs as lost if their events show that they misread their input. They have to run again."""
        if self.request.payload.one_event_mode:
            return self
        counts = {
            job_id: Count(one.spec, one.read, one.attempt.events)
            for job_id, one in self.accepted.items()
            if one.attempt.events is not None and one.is_held_to_its_count
        }
        wrong = miscounted(self.input, counts)
        reports = {job_id: report for job_id, report in self.reports.items() if job_id not in wrong}
        return replace(self, reports=reports, lost={**self.lost, **wrong}) if wrong else self

    def _finished(self, specs: Mapping[str, JobSpec]) -> dict[str, "Accepted"]:
        return {
            job_id: Accepted(self, job, spec, attempt, report, self.input.read(spec, report, attempt.events))
            for job_id, spec in specs.items()
            if (report := self.reports.get(job_id)) and (attempt := (job := self.jobs[job_id]).last_attempt)
        }


@dataclass(frozen=True, eq=False)
class Accepted:
    """An attempt whose outputs count."""

    task: Evidence
    job: JobHistory
    spec: JobSpec
    attempt: Attempt
    report: JobReport
    read: Work

    @cached_property
    def unasked(self) -> Work:
        return self.task.input.read_unasked(self.spec, self.report)

    @property
    def lacks_events(self) -> bool:
        """Whether it counts fewer events than its whole files have, or than it was to generate."""
        events = self.attempt.events
        return events is not None and events < self.task.input.events_in(self.spec, self.read)

    @property
    def is_held_to_its_count(self) -> bool:
        """Whether its count of events comes from a progress.json that names no lumis.

        The count in a framework report is not checked, since NanoAOD tools count after their preselection.
        Nor is that of a format 2 job, known by its lack of `returned`: it could count after a filter.
        The wrapper itself checks the count of generated events.
        """
        is_new = self.report.returned is not None
        return is_new and self.report.lumis is None and works.GENERATED not in self.read

    @property
    def is_in_doubt(self) -> bool:
        """Whether its report lists some input files and leaves out others, which so count as unread.

        It may have read them even so: a script that runs cmsRun once a file keeps only the last report.
        """
        named = {*self.report.skipped, *(file.lfn for file in self.report.inputs)}
        unread = self.task.input.given(self.spec).keys() - self.read.keys()
        return bool(self.report.inputs) and any(source.file and source.file not in named for source in unread)

    @property
    def is_settled(self) -> bool:
        """Whether it has read exactly what its job was first given, and shares no count with others."""
        task, files = self.task, self.task.input.files
        if self.unasked or self.spec != task.first_specs[self.job.id] or self.read != task.given(self.job.id):
            return False
        if self.attempt.events is None or not self.is_held_to_its_count:
            return True
        own = (s.job or lumis == (files[s.file].lumis or works.WHOLE) for s, lumis in self.read.items())
        return all(own) and not self.lacks_events

    @property
    def sandbox(self) -> ArtifactRef | None:
        """The user's files as the attempt had them; None if they came from the front end."""
        return self.job.round.sandbox or self.task.request.sandbox


@dataclass(frozen=True)
class Ledger:
    """A task and its recoveries, as one piece of work."""

    tasks: Sequence[Evidence]
    """The task first, then each recovery."""
    deleted: str | None = None
    """A recovery that has been deleted. What it did is unknown, and so is not counted."""
    to_exclude: frozenset[str] = frozenset()
    """The files that a recovery will exclude, while it is being made."""

    def from_task(self, index: int) -> "Ledger":
        """Return the ledger of one of the recoveries, and those after it."""
        return Ledger(self.tasks[index:], self.deleted) if index else self

    @cached_property
    def accepted(self) -> list[Accepted]:
        """The attempts whose outputs count, of all the tasks."""
        return [attempt for task in self.tasks for attempt in task.accepted.values()]

    @cached_property
    def selected(self) -> Work:
        """All the input that the tasks are to process."""
        work = works.total(task.selected for task in self.tasks)
        return works.without(work, self.excluded) if self.excluded else work

    @cached_property
    def excluded(self) -> Work:
        """What is neither read nor missing, because the user has excluded its file."""
        names = self.to_exclude.union(*(task.request.excluded for task in self.tasks))
        parts = [task.input.excluded() for task in self.tasks]
        for task in self.tasks if names else ():
            parts.append({source: lumis for source, lumis in task.selected.items() if source.file in names})
        return works.without(works.total(parts), self.covered) if any(parts) else {}

    @cached_property
    def covered(self) -> Work:
        """The input that accepted attempts have read."""
        return works.total(self._read)

    @property
    def _read(self) -> list[Work]:
        return [*(part for task in self.tasks for part in task.settled), *(a.read for a in self.accepted)]

    @cached_property
    def missing(self) -> Work:
        """The selected input that no accepted attempt has read."""
        return works.without(self.selected, self.covered)

    @cached_property
    def doubled(self) -> Work:
        """What is in the outputs of more than one accepted attempt."""
        twice = works.repeated(self._read)
        return works.total([twice, *(works.common(a.unasked, self.covered) for a in self.accepted)])

    @cached_property
    def unselected(self) -> Work:
        """What accepted attempts say they have read, although the task's mask leaves it out."""
        return works.without(works.total(attempt.unasked for attempt in self.accepted), self.selected)

    def jobs_beyond_their_mask(self, task: Evidence) -> list[str]:
        """Return the jobs that say they have read lumis which they were not given."""
        return [job_id for job_id, attempt in task.accepted.items() if attempt.unasked]

    @cached_property
    def left_out(self) -> Work:
        """The part of `missing` that no site has, and that Data.partialDataset allows to leave out."""
        files = {
            file.lfn: file.sites == () and task.request.data.partial_dataset
            for task in self.tasks
            for file in task.input.dataset.files
        }
        return {source: lumis for source, lumis in self.missing.items() if files.get(source.file)}

    @property
    def complete(self) -> bool:
        """Whether all that was selected is in the outputs, once, and nothing else."""
        has_work = bool(self.selected) or self.tasks[0].request.only_excludes
        return has_work and not (self.missing or self.doubled or self.unselected or self.input_fault)

    @property
    def with_sources(self) -> list["Ledger"]:
        """This ledger, that of the task whose outputs it reads, and so on."""
        return [self, *(source.with_sources if (source := self.tasks[0].source) else ())]

    @property
    def is_outdated(self) -> bool:
        """Whether --again has replaced its input task, or that of a task before it."""
        return any(ledger.tasks[0].source_is_replaced for ledger in self.with_sources)

    @property
    def is_sound(self) -> bool:
        """Whether nothing is wrong with the data, apart from what Data.partialDataset has left out."""
        is_faulty = self.doubled or self.unselected or works.without(self.missing, self.left_out)
        return not (is_faulty or self.is_outdated)

    @cached_property
    def input_fault(self) -> str:
        """For a chained task: say what keeps the outputs that it reads from being whole, if anything does."""
        source, name = self.tasks[0].source, self.tasks[0].request.data.input_task
        if self.tasks[0].source_is_replaced:
            return f"Its input task {name} has since been replaced by --again, so this needs a new task too."
        if not name or (source and source.complete):
            return ""
        if not source:
            return f"Its input task {name} has been deleted."
        why = source.verdict().removeprefix("The data is not whole").lstrip(".: ")
        return f"The outputs of {source.tasks[0].record.name} are not whole either: {why}"

    def owed(self, task: Evidence) -> dict[str, Work]:
        """Return what is missing of a task's work, each part under the last job that was given it."""
        left, owed = works.without(self.missing, self._recovered(task)), {}
        for job_id in reversed(task.in_planned_order if left else []):
            if part := works.common(task.given(job_id), left):
                owed[job_id] = part
                left.update(works.without({source: left.pop(source) for source in part}, part))
        return dict(reversed(owed.items()))

    def shares(self, task: Evidence) -> dict[str, Work]:
        """Return what each job is to read if it runs again: its work, less what later jobs were given."""
        taken, shares = self._recovered(task), {}
        for _, ids in groupby(reversed(task.in_planned_order), task.first_round):
            given = {job_id: task.without_withdrawn(task.given(job_id)) for job_id in ids}
            shares.update({job_id: works.without(work, taken) for job_id, work in given.items()})
            taken = works.total([taken, *given.values()])
        return shares

    def _recovered(self, task: Evidence) -> Work:
        later = self.tasks[self.tasks.index(task) + 1 :]
        return works.total([self.excluded, *(recovery.selected for recovery in later)])

    def version_of(self, attempt: Accepted) -> int:
        """Return 1 for the user's files as first submitted, and one more for each change that was sent."""
        return self._sandboxes.index(attempt.sandbox) + 1

    @cached_property
    def _sandboxes(self) -> list[ArtifactRef | None]:
        """In the order in which they were sent. A task can get new files after its recovery has."""
        sent = [(task.record.created, task.request.sandbox) for task in self.tasks]
        rounds = (round_ for task in self.tasks for round_ in task.record.rounds if round_.sandbox)
        sent += [(round_.spooled_at or math.inf, round_.sandbox) for round_ in rounds]
        return list(dict.fromkeys(sandbox for _, sandbox in sorted(sent, key=itemgetter(0))))

    def verdict(self) -> str:
        """Say whether the data is whole, or what keeps it from being so."""
        excluded = f" Excluded: {described(self.excluded)}." if self.excluded else ""
        for source in (source for source in self.with_sources[1:] if source.excluded):
            excluded += f" Excluded from {source.tasks[0].record.name}: {described(source.excluded)}."
        if self.tasks[0].request.only_excludes:
            return "This recovery needs no job, since it excludes all that was missing."
        if self.complete:
            few = [attempt.job.id for attempt in self.accepted if attempt.lacks_events]
            doubt = f" But job(s) {some_of(few)} count fewer events than they were given." * bool(few)
            # A merge's own input is the unmerged files, but its user counts what those were made from.
            held = (self.tasks[0].source if self.tasks[0].request.payload.merge else None) or self
            return f"The data is whole: the outputs hold {amount(held.selected)}, each once.{doubt}{excluded}"
        if not (self.selected or self.input_fault):
            return "The data is not whole: the task has no jobs."
        faults = [f"Missing: {described(self.missing)}."] if self.missing else []
        if self.left_out:
            faults.append(f"No site has {amount(self.left_out)}, and Data.partialDataset leaves that out.")
        if self.doubled:
            faults.append(f"Read more than once: {described(self.doubled)}.")
        if self.unselected:
            faults.append(f"Read although not selected: {described(self.unselected)}.")
        if self.deleted:
            faults.append(f"The recovery {self.deleted} has been deleted, so its work is not counted.")
        if outdated := [why for task in self.tasks if task.source for why in task.lost.values()]:
            faults.append(
                f"The outputs of {len(outdated)} job(s) do not count. For the first, {outdated[0]}."
            )
        return " ".join(["The data is not whole.", *faults, self.input_fault]).strip() + excluded


def amount(work: Work) -> str:
    """Return a text such as "12 lumi(s) of 3 file(s)"."""
    lumis, files, jobs = count(works.lumis_of(work)), len(works.files_of(work)), len(_jobs_of(work))
    parts = [f"the work of {jobs:,} job(s)"] * bool(jobs) + [f"{lumis:,} lumi(s)"] * bool(lumis)
    return " of ".join([*parts, f"{files:,} file(s)"] if files and not jobs else parts)


def described(work: Work) -> str:
    """As `amount`, with the first few names."""
    names: Iterable[str] = works.files_of(work) or [f"job {job}" for job in _jobs_of(work)]
    return amount(work) + (f" ({some_of(list(names), 3)})" if names else "")


def _jobs_of(work: Work) -> set[str]:
    return {source.job for source in work if source.job}


@dataclass(frozen=True)
class LumiReport:
    """What a task and its recoveries have processed, and what they have not."""

    processed: LumiRanges
    missing: LumiRanges | None
    """None if nobody knows which lumis the input has."""
    missing_files: list[str]
    events: int
    """As far as the finished jobs say."""
    jobs: int
    finished_jobs: int
    complete: bool
    """Whether all that was selected has been processed, once."""
    verdict: str
    """The same in a sentence, with what is missing or doubled."""
    recoveries: list[str]
    """The recovery tasks that are counted."""
    excluded: LumiRanges
    """The lumis of `excluded_files` that were selected and not read, as far as they are known."""
    excluded_files: list[str]
    ledger: Ledger = field(repr=False, compare=False)
    """What it was worked out from."""


def lumi_report(ledger: Ledger, *, only_failed: bool = False) -> LumiReport:
    """With `only_failed`, what is missing is the work of the failed jobs, and not that of running ones."""
    first = ledger.tasks[0]
    name = first.record.name
    if not first.jobs:
        raise Refuse(f"{name} is {first.record.status} and has no jobs to report on.")
    if ledger.selected and all(source.job and not source.file for source in ledger.selected):
        raise Refuse(
            f"{name} was not split by files, lumis or events, so there is nothing to report. "
            f"`taskworker outputs {name}` says whether every job has its output."
        )
    missing = _of_failed_jobs(ledger) if only_failed else ledger.missing
    lumis_known = first.input.dataset.lumis_known and not any(source.job for source in ledger.selected)
    # The parts of one lumi may lie in two files. It is processed when both have been read.
    unread = works.total([ledger.missing, ledger.excluded])
    processed = difference(works.lumis_of(ledger.covered), works.lumis_of(unread))
    return LumiReport(
        processed=processed if lumis_known else union(a.report.lumis or {} for a in ledger.accepted),
        missing=works.lumis_of(missing) if lumis_known else None,
        missing_files=works.files_of(missing),
        events=sum(accepted.attempt.events or 0 for accepted in ledger.accepted),
        jobs=sum(len(task.specs.keys() - {*task.record.excused}) for task in ledger.tasks),
        finished_jobs=len(ledger.accepted),
        complete=ledger.complete,
        verdict=ledger.verdict(),
        recoveries=[task.record.name for task in ledger.tasks[1:]],
        excluded=works.lumis_of(ledger.excluded),
        excluded_files=works.files_of(ledger.excluded),
        ledger=ledger,
    )


def _of_failed_jobs(ledger: Ledger) -> works.Work:
    return works.total(
        work
        for task in ledger.tasks
        for job_id, work in ledger.owed(task).items()
        if task.jobs[job_id].state is JobState.FAILED
    )
