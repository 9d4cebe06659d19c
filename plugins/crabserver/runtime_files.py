"""Packs a task's `runtimefiles` in the layout that the `crab` client unpacks."""

import tempfile
from collections.abc import Collection, Iterable, Iterator
from importlib.resources import files
from io import BytesIO

from msgspec.json import encode

from plugins.crabserver.clients import clients_of
from worker.api import (
    DATASET,
    Artifacts,
    Dataset,
    Fail,
    JobSpec,
    Plan,
    Record,
    Services,
    files_to_run_a_job,
    lumis,
    pack_into,
)

Member = tuple[str, bytes]
"""The name and the content of a file in an archive."""

UNREAD = "crabserver.unread_files"
"""The key in `record.artifacts` of the files that finished jobs were given and did not read, by job."""

_START = b'#!/bin/sh\nexec python3 local_run.py "$@"\n'
_ENVIRONMENT = b"""# The client calls both; the wrapper sets up all that it needs.
save_env() { :; }
setup_local_env() { :; }
"""


def upload_runtime_files(services: Services, record: Record, artifacts: Artifacts) -> None:
    """Upload the files that `crab report`, `recover` and `preparelocal` read, for all jobs planned so far."""
    with tempfile.TemporaryFile() as archive:
        pack_into(archive, _members(record, artifacts))
        archive.seek(0)
        clients_of(services).cache.upload(record.name, "runtimefiles", archive)


def unread_files(record: Record, artifacts: Artifacts) -> dict[str, list[str]]:
    stored = record.artifacts.get(UNREAD)
    return artifacts.load(stored, dict[str, list[str]]) if stored else {}


def _members(record: Record, artifacts: Artifacts) -> Iterator[Member]:
    newest = next((round_.bundle for round_ in reversed(record.rounds) if round_.bundle), None)
    if newest is None:
        raise Fail("There is no DAG to upload: the chain needs DagmanCreator before Uploader.")
    bundle = artifacts.get(newest)
    yield "TaskManagerRun.tar.gz", bundle
    yield "CMSRunAnalysis.tar.gz", _packed(_wrapper(bundle))
    yield "CMSRunAnalysis.sh", _START
    yield "submit_env.sh", _ENVIRONMENT

    references = dict.fromkeys(round_.plan for round_ in record.rounds)
    plans = [artifacts.load(reference, Plan) for reference in references]
    jobs = [job for plan in plans for job in plan.jobs]
    yield "splitting-summary.json", encode(plans[-1].summary)
    yield "input_args.json", encode([{"CRAB_Id": job.id, "job": job} for job in jobs])
    yield "run_and_lumis.tar.gz", _packed((f"job_lumis_{job.id}.json", encode(job.lumis)) for job in jobs)
    unread = unread_files(record, artifacts)
    lists = ((f"job_input_file_list_{job.id}.txt", _inputs(job, unread.get(job.id, ()))) for job in jobs)
    yield "input_files.tar.gz", _packed(lists)
    if DATASET in record.artifacts:
        dataset = artifacts.load(record.artifacts[DATASET], Dataset)
        yield "input_dataset_lumis.json", encode(lumis.union(file.lumis for file in dataset.files))


def _packed(members: Iterable[Member]) -> bytes:
    archive = BytesIO()
    pack_into(archive, members)
    return archive.getvalue()


def _wrapper(bundle: bytes) -> Iterator[Member]:
    yield "local_run.py", files(__package__).joinpath("local_run.py").read_bytes()
    yield from files_to_run_a_job(bundle)


def _inputs(job: JobSpec, unread: Collection[str]) -> bytes:
    names = [name for name in job.files if name not in unread]
    if not job.parents:
        return encode(names)
    return encode([{"lfn": lfn, "parents": [{"lfn": parent} for parent in job.parents]} for lfn in names])
