"""Makes jobs for input that no accepted attempt has read."""

from collections.abc import Mapping
from itertools import count

from worker.model.base import replace
from worker.model.jobs import JobSpec
from worker.model.ledger import Evidence
from worker.model.work import Work


def jobs_for(task: Evidence, work: Mapping[str, Work], keeping_ids: set[str]) -> list[tuple[str, JobSpec]]:
    """Return (old job id, new job) for the missing work, which `work` has by the id of the old job.

    A job in `keeping_ids` runs again itself, so that its new output takes the old one's place. The work of
    any other goes to a job with a new id, whose output stands beside the old one.
    """
    numbers = {stage: count(highest + 1) for stage, highest in highest_numbers(task).items()}
    planned = []
    for job_id, part in work.items():
        old = task.specs[job_id]
        stage, dash, _ = job_id.rpartition("-")
        for index, spec in enumerate(task.input.jobs_for(old, part)):
            if index or job_id not in keeping_ids:
                new_id = f"{stage}{dash}{next(numbers[stage])}"
                spec = replace(spec, id=new_id, rest_of=old.rest_of or job_id)
            # Without ramp_down_s, or this job too could stop early and leave input unread.
            planned.append((job_id, replace(spec, ramp_down_s=None)))
    return planned


def highest_numbers(task: Evidence) -> dict[str, int]:
    """Return the highest job number of each stage. No id is used twice: programs take seeds from it."""
    highest = {"": task.request.ids_above}
    for job_id in task.jobs:
        stage, _, number = job_id.rpartition("-")
        highest[stage] = max(highest.get(stage, 0), int(number))
    return highest
