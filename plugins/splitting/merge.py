"""Merge: each job gets files of one kind, in the order of the jobs that made them, up to a size."""

import math

from plugins.splitting.common import plan_of
from worker.api import (
    MB,
    DataFile,
    Dataset,
    JobSpec,
    Refuse,
    Split,
    SplittingAlgorithm,
    TaskRequest,
    check_job_count,
    replace,
)

MAX_FILES = 500
"""A job's command names them all, and hadd has them all open."""
RETURNED_SHARE = 0.8
"""Of stageout.max_returned_mb. A merged file can be somewhat larger than its parts."""
USUAL_DISK_MB = 1000


class Merge(SplittingAlgorithm):
    def split(self, request: TaskRequest, dataset: Dataset) -> Split:
        if not (merge := request.payload.merge):
            raise Refuse("Data.splitting Merge is for the task that a [Merge] section adds.")
        asked_mb = size_mb = request.data.units_per_job or merge.max_size_mb
        if any(file.origin and file.origin.result for file in dataset.files):
            size_mb = min(asked_mb, RETURNED_SHARE * self.settings.stageout.max_returned_mb)
        groups = _groups(dataset.files, size_mb * MB)
        check_job_count(
            len(groups), self.settings.limits.max_jobs_from(request.origin), "Raise Merge.maxSizeMB."
        )
        warnings = []
        if size_mb < asked_mb and len(groups) > len(_groups(dataset.files, asked_mb * MB)):
            warnings.append(f"Merged files come back through the schedd, and so have at most {size_mb:g} MB.")
        # A job holds its inputs and its output.
        disk_mb = math.ceil(2.2 * max(sum(file.size for file in group) for group in groups) / MB)
        resources = None
        if disk_mb > (request.resources.disk_mb or USUAL_DISK_MB):
            resources = replace(
                request.resources, disk_mb=min(disk_mb, self.settings.jobs.max_disk_kb // 1024)
            )
        jobs = [
            JobSpec(id=str(number), files=tuple(file.lfn for file in group), resources=resources)
            for number, group in enumerate(groups, 1)
        ]
        return Split(plan_of("Merge", jobs, [0] * len(jobs)), warnings)


def _groups(files: list[DataFile], most: float) -> list[list[DataFile]]:
    """A file that is larger than `most` is alone in its group."""
    kinds: dict[str, list[DataFile]] = {}
    for file in files:
        kinds.setdefault(file.origin.output if file.origin else "", []).append(file)
    groups: list[list[DataFile]] = []
    for alike in kinds.values():
        size = math.inf
        for file in alike:
            if size + file.size > most or len(groups[-1]) == MAX_FILES:
                groups.append([])
                size = 0
            groups[-1].append(file)
            size += file.size
    return groups
