"""CRAB's names for the folders, files and datasets of a task's outputs at a storage site."""

from worker.model.lfn import (
    MAX_LENGTH,
    base_folder,
    continuations,
    first_file,
    job_files,
    job_folder,
    rucio_destination,
    task_folder,
    temporary_folder,
    through_rucio,
)
from worker.model.output_datasets import NO_HASH, dataset_of, tag_of
from worker.model.reported_files import MAX_EVENTS, keepers_artifact, name_in_folder, report_fault

__all__ = [
    "MAX_EVENTS",
    "MAX_LENGTH",
    "NO_HASH",
    "base_folder",
    "continuations",
    "dataset_of",
    "first_file",
    "job_files",
    "job_folder",
    "keepers_artifact",
    "name_in_folder",
    "report_fault",
    "rucio_destination",
    "tag_of",
    "task_folder",
    "temporary_folder",
    "through_rucio",
]
