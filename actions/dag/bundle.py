"""The archive that a DAG unpacks on its schedd."""

import gzip
import re
import tarfile
from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from importlib.resources import files
from io import BytesIO

from actions.dag import names
from actions.runtime import postjob
from worker.errors import Fail
from worker.model.jobs import JobSpec

SHARD = 100
"""Jobs per data file. A job is sent only its own file, and the schedd is spared a file for each job."""


@cache
def runtime_file(name: str) -> bytes:
    return files("actions.runtime").joinpath(name).read_bytes()


def dag_file(jobs: Sequence[JobSpec], profile_of: dict[str, int], retries: int, *, staggered: bool) -> str:
    return "".join(f"{line}\n" for line in _dag_lines(jobs, profile_of, retries, staggered))


def _dag_lines(
    jobs: Sequence[JobSpec], profile_of: dict[str, int], retries: int, staggered: bool
) -> Iterator[str]:
    """Nothing that a user wrote gets here: only job ids and numbers."""
    valid_id = re.compile(r"[0-9]+(-[0-9]+)?").fullmatch
    yield f"NODE_STATUS_FILE {names.NODE_STATE} {1 + len(jobs) // 500} ALWAYS-UPDATE"
    for index, job in enumerate(jobs):
        if not valid_id(job.id):
            raise Fail(f"{job.id!r} is not a job id.")
        yield f"JOB Job{job.id} Job.submit"
        shard, profile = index // SHARD, profile_of[job.id]
        yield f'VARS Job{job.id} PREPEND id="{job.id}" shard="{shard}" profile="{profile}"'
    yield 'VARS ALL_NODES PREPEND retry="$(RETRY)"'
    yield "SCRIPT POST ALL_NODES postjob.py post $JOB $RETRY $MAX_RETRIES $RETURN $JOBID"
    if staggered:
        yield f"SCRIPT DEFER {postjob.NOT_YET} 5 PRE ALL_NODES postjob.py pre $JOB"
    yield f"ABORT-DAG-ON ALL_NODES {postjob.STOP_THE_DAG} RETURN 2"
    yield f"RETRY ALL_NODES {retries} UNLESS-EXIT {postjob.FAILED}"
    for job in jobs:
        if job.retries is not None:
            yield f"RETRY Job{job.id} {job.retries} UNLESS-EXIT {postjob.FAILED}"


def pack(members: Iterable[tuple[str, bytes]]) -> bytes:
    packed = BytesIO()
    with (
        gzip.GzipFile("", "wb", 1, packed, mtime=0) as zipped,
        tarfile.open(fileobj=zipped, mode="w", format=tarfile.USTAR_FORMAT) as tar,
    ):
        for name, content in members:
            member = tarfile.TarInfo(name)
            member.size = len(content)
            member.mode = 0o755 if content.startswith(b"#!") else 0o644
            tar.addfile(member, BytesIO(content))
    return packed.getvalue()
