"""FileBased and EventBased: each job reads a fixed number of files, or generates a fixed number of events."""

from collections.abc import Sequence
from operator import attrgetter

from plugins.data.selection import without_dataset
from plugins.splitting.common import (
    inputs_of,
    plan_of,
    reachable,
    selected_lumis,
    site_groups,
    unit_limit,
    units_per_job,
)
from worker.api import (
    DataFile,
    Dataset,
    JobSpec,
    LumiRanges,
    Refuse,
    Split,
    SplittingAlgorithm,
    TaskRequest,
    check_job_count,
    in_bulk,
    replace,
)
from worker.api import lumis as lumi_sets

MAX_COPIED_RANGES = 1_000_000
"""The limit on the lumi ranges of all jobs together, when each job gets a copy of the whole mask."""

_name = attrgetter("lfn")


class FileBased(SplittingAlgorithm):
    @in_bulk()
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        data = request.data
        per_job = units_per_job(data, "files")
        selection = lumi_sets.Selection(data.lumi_mask, data.run_ranges)
        files = reachable(dataset)
        limit = unit_limit(data.total_units, files.__len__, "files")
        selected = None
        if selection.restricts and dataset.lumis_known:
            selected = selected_lumis(files, selection)
            files = [file for file in files if file.lfn in selected]
        if limit:
            files = (files if dataset.in_given_order else sorted(files, key=_name))[:limit]
        groups = site_groups(sorted(files, key=_name))
        check_job_count(
            sum(-(-len(group) // per_job) for group in groups),
            self.settings.limits.max_jobs_from(request.origin),
        )

        batches = [
            group[start : start + per_job] for group in groups for start in range(0, len(group), per_job)
        ]
        jobs, lumi_counts = jobs_of_files(batches, selected)
        if selection.restricts and not dataset.lumis_known:
            mask = _whole_mask(selection, len(jobs))
            jobs = [replace(job, lumis=mask) for job in jobs]
        return Split(plan_of("FileBased", jobs, lumi_counts))


def jobs_of_files(
    batches: Sequence[Sequence[DataFile]], selected: dict[str, LumiRanges] | None, prefix: str = ""
) -> tuple[list[JobSpec], list[int]]:
    """Return a job for each batch, and how many lumis each has."""
    jobs, lumi_counts = [], []
    for number, batch in enumerate(batches, 1):
        lumis: LumiRanges = {}
        if selected:
            lumis = (
                selected[batch[0].lfn] if len(batch) == 1 else lumi_sets.union(selected[f.lfn] for f in batch)
            )
        events = size = 0
        for file in batch:
            taken = held = lumi_sets.count(file.lumis)
            if selected and selected[file.lfn] != file.lumis:
                taken = lumi_sets.count(selected[file.lfn])
            size += taken
            events += file.events * taken // held if held else file.events
        names, parents, blocks = inputs_of(batch)
        jobs.append(
            JobSpec(
                id=f"{prefix}{number}",
                files=names,
                parents=parents,
                blocks=blocks,
                lumis=lumis,
                events=events or None,
                sites=batch[0].sites,
            )
        )
        lumi_counts.append(size)
    return jobs, lumi_counts


def _whole_mask(selection: lumi_sets.Selection, jobs: int) -> LumiRanges:
    """Return the selection as a mask. The files' lumis are unknown, so each job applies all of it."""
    if selection.mask == {}:
        raise Refuse("The task has no jobs: Data.runRange has none of the runs of Data.lumiMask.", "no_jobs")
    if selection.mask:
        ranges = sum(map(len, selection.mask.values()))
    else:
        ranges = sum(last - first + 1 for first, last in selection.runs())
    if ranges * jobs > MAX_COPIED_RANGES:
        raise Refuse(
            f"The lumis of these files are unknown, so each of {jobs} job(s) would carry all {ranges:,} "
            f"ranges of Data.lumiMask and runRange; the limit is {MAX_COPIED_RANGES:,} in all. "
            "Select less, raise unitsPerJob, or name the files' dataset or catalog."
        )
    runs = (run for first, last in selection.runs() for run in range(first, last + 1))
    return selection.mask or {run: [lumi_sets.WHOLE_RUN] for run in runs}


EVENT_WRAP = 2**32
NO_INPUT = ("MCFakeFile",)


class EventBased(SplittingAlgorithm):
    job_type = "PrivateMC"

    @in_bulk()
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        data = request.data
        per_job, left = units_per_job(data, "events"), int(data.total_units)
        per_lumi = data.events_per_lumi or lumi_sets.EVENTS_PER_LUMI
        if left < 1:
            raise Refuse("EventBased splitting needs Data.totalUnits: the events to generate.", "no_jobs")
        if data.lumi_mask is not None or data.run_ranges:
            raise Refuse("A PrivateMC task has no input for Data.lumiMask or runRange to select from.")
        warnings = without_dataset(data, self.settings)
        check_job_count(
            -(-left // per_job), self.settings.limits.max_jobs_from(request.origin), "Raise unitsPerJob."
        )
        if min(per_job, left) > lumi_sets.MAX_NUMBER:
            raise Refuse(f"Data.unitsPerJob: one job can number at most {lumi_sets.MAX_NUMBER} events.")

        jobs: list[JobSpec] = []
        lumi_counts = []
        event = lumi = 1
        while left:
            if event + per_job > EVENT_WRAP and event + left >= EVENT_WRAP:
                event = 1
            events = per_job if per_job < left else left
            lumis = -(-events // per_lumi)
            jobs.append(
                JobSpec(
                    id=str(len(jobs) + 1),
                    files=NO_INPUT,
                    events=events,
                    first_event=event,
                    last_event=event + events - 1,
                    first_lumi=lumi,
                    first_run=1,
                )
            )
            lumi_counts.append(lumis)
            event, lumi, left = event + events, lumi + lumis, left - events
        if lumi - 1 > lumi_sets.MAX_NUMBER:
            raise Refuse(
                f"The task would number {lumi - 1} lumis, over {lumi_sets.MAX_NUMBER}. Raise eventsPerLumi."
            )
        return Split(plan_of("EventBased", jobs, lumi_counts), warnings)
