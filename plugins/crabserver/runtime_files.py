"""Packs a task's `runtimefiles` in the layout that the `crab` client unpacks."""

from collections.abc import Iterator
from importlib.resources import files
from typing import IO

from msgspec.json import encode

from worker.api import DATASET, Context, Dataset, Fail, JobSpec, Plan
from worker.model.lumis import union
from worker.store.bundle import Member, files_to_run_a_job, pack, pack_into

_START = b'#!/bin/sh\nexec python3 local_run.py "$@"\n'
_ENVIRONMENT = b"""# The client calls both; the wrapper sets up all that it needs.
save_env() { :; }
setup_local_env() { :; }
"""


def write_runtime_files(context: Context, archive: IO[bytes]) -> None:
    """Covers the jobs of all stages so far."""
    pack_into(archive, _members(context))


def _members(context: Context) -> Iterator[Member]:
    if context.round.bundle is None:
        raise Fail("There is no DAG to upload: the chain needs DagmanCreator before Uploader.")
    bundle = context.artifacts.get(context.round.bundle)
    yield "TaskManagerRun.tar.gz", bundle
    yield "CMSRunAnalysis.tar.gz", pack(_wrapper(bundle))
    yield "CMSRunAnalysis.sh", _START
    yield "submit_env.sh", _ENVIRONMENT

    references = dict.fromkeys(round_.plan for round_ in context.record.rounds)
    plans = [context.artifacts.load(reference, Plan) for reference in references]
    jobs = [job for plan in plans for job in plan.jobs]
    yield "splitting-summary.json", encode(plans[-1].summary)
    yield "input_args.json", encode([{"CRAB_Id": job.id, "job": job} for job in jobs])
    yield "run_and_lumis.tar.gz", pack((f"job_lumis_{job.id}.json", encode(job.lumis)) for job in jobs)
    yield "input_files.tar.gz", pack((f"job_input_file_list_{job.id}.txt", _inputs(job)) for job in jobs)
    if DATASET in context.record.artifacts:
        dataset = context.artifacts.load(context.record.artifacts[DATASET], Dataset)
        yield "input_dataset_lumis.json", encode(union(file.lumis for file in dataset.files))


def _wrapper(bundle: bytes) -> Iterator[Member]:
    yield "local_run.py", files(__package__).joinpath("local_run.py").read_bytes()
    yield from files_to_run_a_job(bundle)


def _inputs(job: JobSpec) -> bytes:
    if not job.parents:
        return encode(job.files)
    return encode([{"lfn": lfn, "parents": [{"lfn": parent} for parent in job.parents]} for lfn in job.files])
