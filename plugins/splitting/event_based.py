"""EventBased: jobs that generate events."""

from plugins.data.choosing import without_dataset
from plugins.splitting.common import plan_of, units_per_job
from worker.api import (
    Dataset,
    JobSpec,
    Refuse,
    Split,
    SplittingAlgorithm,
    TaskRequest,
    check_job_count,
    in_bulk,
)
from worker.api import lumis as lumi_sets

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
        check_job_count(-(-left // per_job), self.settings.limits.max_jobs, "Raise unitsPerJob.")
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
