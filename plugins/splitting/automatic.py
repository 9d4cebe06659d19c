"""Automatic splitting: probes measure the speed, processing jobs are sized from it, and tails do the rest.

It keeps no state of its own. The ledger says what is left to do.
"""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from plugins.settings import DataSettings
from plugins.splitting.common import plan_of, reachable, selected_lumis, site_groups
from plugins.splitting.files_and_events import jobs_of_files
from plugins.splitting.lumis import LumiSequence
from worker.api import (
    DATASET,
    Context,
    DataFile,
    DataRequest,
    Dataset,
    Evidence,
    JobHistory,
    JobState,
    Ledger,
    LumiRanges,
    Refuse,
    Resources,
    Split,
    SplittingAlgorithm,
    Stage,
    TaskRequest,
    check_job_count,
    evidence_of,
    from_ranges,
    in_bulk,
    replace,
    work,
)
from worker.api import lumis as lumi_sets

NAME = "Automatic"
PROBE_FILES = 100
"""More than a probe can read in its time."""
TAILS_AT = (0.5, 0.8, 1.0)
"""Tails start when these fractions of the processing jobs have ended."""
TAIL_ALLOWANCE = 5
"""A tail job may run this many times its target. It is never told to stop, and gets the slowest lumis."""


@dataclass(frozen=True)
class _Speed:
    """The measured speed of jobs. Units are events, or lumis if the catalogue has no event counts."""

    unit: str
    units_per_s: float
    bytes_per_unit: float
    memory_mb: int
    """The most memory that any of the measured jobs requested."""

    def __str__(self) -> str:
        return f"{self.units_per_s:.4g} {self.unit} per second"


class Automatic(SplittingAlgorithm):
    @in_bulk()
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        data, automatic = request.data, self.settings.of(DataSettings).automatic
        minutes = self._minutes(data)
        selection = lumi_sets.Selection(data.lumi_mask, data.run_ranges)
        # Whatever would stop the processing stage is refused now, before any probe has run.
        warnings = LumiSequence(dataset, selection, data.total_units, _has_events(dataset)).warnings
        if minutes < (data.units_per_job or 0):
            warnings.append(f"Data.unitsPerJob is lowered to {minutes} minutes, to fit the longest run time.")
        selected = selected_lumis(reachable(dataset), selection)
        files = [file for file in reachable(dataset) if file.lfn in selected]
        files = [file for file in files if file.events] or files
        probes = min(automatic.probes, self.settings.limits.max_jobs)
        jobs, lumi_counts = jobs_of_files(_samples(files, probes), selected, "0-")
        asked = self._resources(request.resources, automatic.probe_min + automatic.overhead_min)
        asked = replace(asked, per_slot=1)  # the next stage waits for all of them
        stop = self._seconds(automatic.probe_min)
        jobs = [replace(job, resources=asked, ramp_down_s=stop, keep_outputs=False) for job in jobs]
        return Split(plan_of(NAME, jobs, lumi_counts, "probe"), warnings)

    def next_stage(self, context: Context, jobs: Mapping[str, JobHistory]) -> Stage | None:
        probes = [job for job in jobs.values() if job.id.startswith("0-")]
        processing = [job for job in jobs.values() if "-" not in job.id]
        tails = [job for job in jobs.values() if "-" in job.id and not job.id.startswith("0-")]
        if processing:
            return self._tail(context, jobs, probes, processing, tails)
        if all(job.state.final for job in probes) and any(job.state is JobState.FINISHED for job in probes):
            return self._processing(context, jobs, probes)
        return None

    def _processing(
        self, context: Context, jobs: Mapping[str, JobHistory], probes: list[JobHistory]
    ) -> Stage:
        data, automatic = context.request.data, self.settings.of(DataSettings).automatic
        dataset = _dataset(context)
        speed = _measured(probes, _evidence(context, jobs))
        if speed is None:
            raise Refuse(
                "The probe jobs finished without processing any event, so jobs cannot be sized. Check what "
                "the script writes to progress.json, or choose another Data.splitting."
            )
        minutes = self._minutes(data)
        per_job = self._units(speed, automatic.fill * minutes)
        selection = lumi_sets.Selection(data.lumi_mask, data.run_ranges)
        sequence = LumiSequence(dataset, selection, data.total_units, _has_events(dataset))
        sizing = f"the probes did {speed}, which gives {per_job:,} {speed.unit} per job"
        remedy = f"That is because {sizing}. Raise unitsPerJob, or select fewer lumis."
        limit = self.settings.limits.max_jobs_from(context.request.origin)
        check_job_count(sequence.count_jobs(per_job), limit, remedy)
        specs, lumi_counts = sequence.jobs(per_job)
        asked = self._resources(context.request.resources, minutes + automatic.overhead_min, speed.memory_mb)
        specs = [
            replace(job, resources=asked, ramp_down_s=self._seconds(minutes), retries=0) for job in specs
        ]
        return Stage(plan_of(NAME, specs, lumi_counts, "processing"), sizing, _unsuccessful(probes))

    def _tail(
        self,
        context: Context,
        jobs: Mapping[str, JobHistory],
        probes: list[JobHistory],
        processing: list[JobHistory],
        tails: list[JobHistory],
    ) -> Stage | None:
        automatic = self.settings.of(DataSettings).automatic
        ended = [job for job in processing if job.state.final]
        last = max((int(job.id.partition("-")[0]) for job in tails), default=0)
        number = last + 1
        if len(ended) < len(processing):
            number = sum(len(ended) >= part * len(processing) for part in TAILS_AT)
            if number <= last or len(processing) <= automatic.early_tails_above:
                return None
        # Tails do not take over a killed job. Only its user's `resubmit` runs that work again.
        killed = from_ranges(context.record.killed_jobs)
        task = _evidence(context, jobs)
        ended = [job for job in ended if job.state is JobState.FINISHED or job.id not in killed]
        ended = [job for job in ended if not (task.may_have_stored(job.id) or job.id in task.lost)]
        owed = Ledger([task]).owed(task)
        left = work.total(owed[job.id] for job in ended if job.id in owed)
        if not work.lumis_of(left):
            return None
        speed = _measured(ended, task) or _measured(probes, task)
        assert speed, "the processing jobs were sized from the probes"
        minutes = max(
            automatic.shortest_tail_min, automatic.tail_fraction * self._minutes(context.request.data)
        )
        dataset = task.input.dataset
        files = [
            _part(file, left[work.Source(file.lfn)])
            for file in dataset.files
            if work.Source(file.lfn) in left
        ]
        sequence = LumiSequence(replace(dataset, files=files), lumi_sets.Selection(), 0, _has_events(dataset))
        per_job = self._units(speed, minutes)
        # Tail jobs are short, so there may be more than limits.max_jobs. Double their size until they fit.
        limit = max(self.settings.limits.max_jobs_from(context.request.origin), sequence.count_jobs(2**63))
        while sequence.count_jobs(per_job) > limit:
            per_job, minutes = per_job * 2, minutes * 2
        specs, lumi_counts = sequence.jobs(per_job, f"{number}-")
        # A job reads its lumis from all its files. Split a job that would read a finished part again.
        exact = (
            part
            for spec in specs
            for part in task.input.jobs_for(spec, work.common(task.input.given(spec), left))
        )
        specs = [replace(spec, id=f"{number}-{index}") for index, spec in enumerate(exact, 1)]
        allowed = max(TAIL_ALLOWANCE * minutes, minutes + automatic.overhead_min)
        asked = self._resources(context.request.resources, allowed, speed.memory_mb)
        plan = plan_of(NAME, [replace(job, resources=asked) for job in specs], lumi_counts, "tail")
        replaced = tuple(job for job in _unsuccessful(ended) if job not in context.record.excused)
        return Stage(
            plan,
            f"{lumi_sets.count(work.lumis_of(left)):,} lumi(s) were left over, and jobs did {speed}",
            replaced,
        )

    def _minutes(self, data: DataRequest) -> int:
        """Return the run time to aim for."""
        automatic, longest = self.settings.of(DataSettings).automatic, self.settings.limits.max_runtime_min
        minutes = data.units_per_job or automatic.default_min
        if minutes < automatic.shortest_min:
            raise Refuse(
                f"With Automatic splitting, Data.unitsPerJob is the minutes per job: at least "
                f"{automatic.shortest_min}, not {minutes}. For other units, set Data.splitting."
            )
        return minutes if minutes < longest else max(longest - automatic.overhead_min, longest // 2, 1)

    def _seconds(self, minutes: float) -> int:
        return max(1, round(minutes * self.settings.jobs.seconds_per_minute))

    def _units(self, speed: _Speed, minutes: float) -> int:
        units = speed.units_per_s * minutes * self.settings.jobs.seconds_per_minute
        if speed.bytes_per_unit:
            units = min(
                units, self.settings.of(DataSettings).automatic.max_output_mb * 1e6 / speed.bytes_per_unit
            )
        return max(1, int(units))

    def _resources(self, usual: Resources, minutes: float, memory_mb: int = 0) -> Resources:
        runtime = min(round(minutes), self.settings.limits.max_runtime_min)
        return replace(usual, runtime_min=runtime, memory_mb=max(usual.memory_mb, memory_mb))


def _dataset(context: Context) -> Dataset:
    return context.artifacts.load(context.record.artifacts[DATASET], Dataset)


def _evidence(context: Context, jobs: Mapping[str, JobHistory]) -> Evidence:
    return evidence_of(context.record, context.request, jobs, context.artifacts)


def _part(file: DataFile, lumis: LumiRanges) -> DataFile:
    return replace(
        file, lumis=lumis, events=-(-file.events * lumi_sets.count(lumis) // lumi_sets.count(file.lumis))
    )


def _has_events(dataset: Dataset) -> bool:
    return any(file.events for file in reachable(dataset))


def _unsuccessful(jobs: Sequence[JobHistory]) -> tuple[str, ...]:
    return tuple(job.id for job in jobs if job.state is not JobState.FINISHED)


def _samples(files: list[DataFile], probes: int) -> list[list[DataFile]]:
    """Return the files of each probe: a shuffled but repeatable sample, all at the same sites."""
    shuffled = sorted(files, key=lambda file: hashlib.sha256(file.lfn.encode()).digest())
    groups = sorted(site_groups(shuffled), key=len, reverse=True)[:probes]
    shares = [1] * len(groups)
    for _ in range(min(probes, sum(map(len, groups))) - len(groups)):
        shares[max(range(len(groups)), key=lambda index: len(groups[index]) / (shares[index] + 1))] += 1
    return [
        group[start::share][:PROBE_FILES]
        for group, share in zip(groups, shares, strict=True)
        for start in range(share)
    ]


def _measured(jobs: Sequence[JobHistory], task: Evidence) -> _Speed | None:
    """Return the mean speed of the finished jobs that processed anything."""
    by_events = _has_events(task.input.dataset)
    rates, sizes, memory = [], [], 0
    for job in jobs:
        done = task.accepted.get(job.id) or task.probes.get(job.id)
        if done is None or done.attempt.wall_s is None:
            continue
        attempt, spec, seconds = done.attempt, done.spec, max(done.attempt.wall_s, 0.001)
        units: float = lumi_sets.count(work.lumis_of(done.read))
        if by_events:
            estimate = (spec.events or 0) * units / lumi_sets.count(spec.lumis)
            units = estimate if attempt.events is None else attempt.events
        if units:
            rates.append(units / seconds)
            sizes.append((attempt.output_bytes or 0) / units)
            memory = max(memory, job.node.asked.memory_mb)
    return _Speed("events" if by_events else "lumis", fmean(rates), fmean(sizes), memory) if rates else None
