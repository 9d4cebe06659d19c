"""Turns work that is not covered into jobs."""

from collections.abc import Mapping
from itertools import count

from worker.model.base import replace
from worker.model.jobs import JobSpec
from worker.model.ledger import Evidence
from worker.model.work import Work


def jobs_for(task: Evidence, work: Mapping[str, Work], keeping_ids: set[str]) -> list[tuple[str, JobSpec]]:
    """Return jobs that do this work of some of a task's jobs, each with the id of the job that had it.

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
            # A job that stopped early would leave yet another rest.
            planned.append((job_id, replace(spec, ramp_down_s=None)))
    return planned


def highest_numbers(task: Evidence) -> dict[str, int]:
    """By the stage in a job's id. Programs take their seeds from the id, so none is used for two jobs."""
    highest = {"": task.request.ids_above}
    for job_id in task.jobs:
        stage, _, number = job_id.rpartition("-")
        highest[stage] = max(highest.get(stage, 0), int(number))
    return highest
