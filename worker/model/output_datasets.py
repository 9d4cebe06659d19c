"""CRAB's names for the datasets of a task's outputs. DBS and Rucio must get the same."""

from worker.model.job_report import FileKind, OutputFile
from worker.model.request import TaskRequest

NO_HASH = "0" * 32
"""Ends a dataset's name in place of the hash of a CMSSW configuration."""


def dataset_of(request: TaskRequest, file: OutputFile) -> str | None:
    """Return the dataset in which a file is to be published."""
    if not request.output.publish or file.kind is not FileKind.EDM:
        return None
    _, _, area, folder, *_ = file.lfn.split("/")
    owner = folder if area == "group" else request.user.name
    module = [file.module_label or "unknown"] if len(request.payload.edm_output_files) > 1 else []
    name = "-".join([owner, tag_of(request), *module, file.pset_hash or NO_HASH])
    return f"/{request.output.primary_dataset}/{name}/USER"


def tag_of(request: TaskRequest) -> str:
    """Return the task's outputDatasetTag, without the hash at its end."""
    return (request.output.publish_name or "crab-").rpartition("-")[0]
