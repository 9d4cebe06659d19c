"""A campaign's page: one page of its samples, and the jobs, progress and failures of all of them."""

import hashlib
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate

from worker import clock
from worker.client.campaign import by_message
from worker.engine.campaign_view import (
    CampaignView,
    FailedJobs,
    SampleView,
    failed_jobs,
    samples_of,
    view_of_samples,
)
from worker.model.bulk import in_bulk
from worker.model.history import shown_state
from worker.model.jobs import JobState
from worker.model.record import Record
from worker.monitoring.pages.listing import Paged, paged
from worker.services import Services
from worker.store.campaigns import Sample
from worker.store.job_fields import any_jobs

MAX_CAUSES = 10
PLOTTED_JOBS = 500


@dataclass(frozen=True)
class SampleFilter:
    """The fields are the page's query parameters."""

    status: str = ""
    cause: str = ""


@dataclass
class SharedCause:
    key: str
    text: str
    samples: list[str] = field(default_factory=list)
    jobs: float = 0
    """0 if the samples have failed without failed jobs."""
    is_estimate: bool = False


@dataclass(frozen=True)
class Progress:
    start: float
    end: float
    path: str
    """For SVG, in percent of the time and of all jobs."""
    read: int
    """The number of finished jobs from which it is drawn."""


@dataclass(frozen=True)
class CampaignDetails:
    campaign: CampaignView
    samples: Mapping[str, Sample]
    warnings: list[str]
    statuses: list[tuple[str, int]]
    counts: Counter[str]
    progress: Progress | None
    causes: list[SharedCause]
    more_causes: int
    chosen: SampleFilter
    rows: Paged[tuple[str, SampleView]]


@in_bulk()
def campaign_details(services: Services, name: str, chosen: SampleFilter, page: int) -> CampaignDetails:
    samples = samples_of(services, name)
    failed = failed_jobs(services, samples)
    campaign = view_of_samples(services, name, samples, failed)
    counts = Counter[str]()
    for sample in campaign.samples.values():
        counts.update(sample.counts)
    causes = _causes(campaign, failed)
    with_cause = {sample for cause in causes if cause.key == chosen.cause for sample in cause.samples}
    rows = [
        (label, sample)
        for label, sample in campaign.samples.items()
        if chosen.status in ("", sample.status) and (not chosen.cause or label in with_cause)
    ]
    tasks = [task for sample in samples.values() for task in sample.tasks]
    return CampaignDetails(
        campaign=campaign,
        samples=samples,
        warnings=by_message((label, text) for label, s in campaign.samples.items() for text in s.warnings),
        statuses=Counter(sample.status for sample in campaign.samples.values()).most_common(),
        counts=counts,
        progress=_progress(services, tasks, counts, campaign.ended) if counts else None,
        causes=causes[:MAX_CAUSES],
        more_causes=len(causes[MAX_CAUSES:]),
        chosen=chosen,
        rows=paged(rows, page),
    )


def _causes(campaign: CampaignView, failed: Mapping[str, FailedJobs]) -> list[SharedCause]:
    """The jobs that were read of a sample stand for all its failed jobs."""
    causes: dict[str, SharedCause] = {}
    for label, sample in campaign.samples.items():
        if found := failed.get(label):
            for cause in found.causes:
                shared = causes.get(key := cause.key) or causes.setdefault(key, SharedCause(key, cause.text))
                shared.samples.append(label)
                shared.jobs += len(cause.jobs) * found.total / found.read
                shared.is_estimate |= found.read < found.total
        elif sample.cause and sample.ended:
            key = hashlib.sha256(ascii(sample.cause).encode()).hexdigest()[:12]
            causes.setdefault(key, SharedCause(key, sample.cause)).samples.append(label)
    return sorted(causes.values(), key=lambda cause: (-len(cause.samples), -cause.jobs))


def _progress(services: Services, tasks: Sequence[Record], counts: Counter[str], has_ended: bool) -> Progress:
    """Each job knows when it finished, so nothing else is stored. The curve ends at the true count."""
    start = min(task.created for task in tasks)
    rounds = [(task.name, round_) for task in tasks for round_ in task.rounds if round_.stage != "probe"]
    share = PLOTTED_JOBS / max(counts.total(), PLOTTED_JOBS)
    read = any_jobs(services.redis, [(name, r.number, math.ceil(r.size * share)) for name, r in rounds])
    ends = sorted(
        ((node.attempts and node.attempts[-1].ended) or node.since, round_.size / len(nodes))
        for (_, round_), nodes in zip(rounds, read, strict=True)
        for node in nodes.values()
        if shown_state(node) is JobState.FINISHED
    )
    end = max(r.ended_at or start for _, r in rounds) if has_ended and rounds else start
    end = end if end > start else max(clock.now(), start + 1)
    top = counts[JobState.FINISHED] / counts.total() * 100
    weights = list(accumulate(weight for _, weight in ends))
    steps = {
        round(min(max((when - start) / (end - start), 0), 1) * 100, 1): 100 - top * weight / weights[-1]
        for (when, _), weight in zip(ends, weights, strict=True)
    }
    path = "".join(f"H{x:g}V{y:.1f}" for x, y in steps.items())
    return Progress(start, end, f"M0,100{path}H100V{100 - top:.1f}", len(ends))
