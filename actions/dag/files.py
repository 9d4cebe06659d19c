"""The DAG file, and the programs in a round's bundle: the schedd's scripts and the packed job wrapper."""

import marshal
import math
import zipfile
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from importlib.util import MAGIC_NUMBER
from io import BytesIO

from actions.dag import names
from actions.dag.packs import Packs
from actions.runtime import postjob
from worker.api import Fail, JobSpec
from worker.model.job_ids import is_job_id
from worker.settings.core import JobSettings

SHARD = 100
"""Jobs per jobs.<n>.json. A job is sent only the file that lists it, and the schedd needs no file per job."""
STATUS_INTERVAL_S = 60
"""How often DAGMan rewrites node_state. In a new round only people read that file."""
LONGEST_DEFERRAL_S = 2**31 - 1


@cache
def runtime_file(name: str) -> bytes:
    return files("actions.runtime").joinpath(name).read_bytes()


def schedd_scripts() -> list[tuple[str, bytes]]:
    """Return the programs that run on the schedd, by their names in the bundle."""
    imported = ("judge.py", "postjob.py", "packs.py")
    modules = [(f"actions/runtime/{name}", runtime_file(name)) for name in imported]
    return [*((name, runtime_file(name)) for name in (names.BOOTSTRAP, "post.sh", "post.py")), *modules]


@dataclass(frozen=True)
class NodeVars:
    """The values in the DAG file that differ from job to job. Only ids and numbers, never a user's text."""

    profile: Mapping[str, int]
    earlier_attempts: Mapping[str, int]
    delay_s: Mapping[str, int]
    block_numbers: Mapping[str, int]
    """By the block's name; the others are by job id."""
    packs: Packs
    retried: Container[str]
    """The jobs that have failed in a pack, and so have had their first try."""
    is_chained: bool


def dag_file(jobs: Sequence[JobSpec], node_vars: NodeVars, settings: JobSettings) -> str:
    return "".join(f"{line}\n" for line in _dag_lines(jobs, node_vars, settings))


def _dag_lines(jobs: Sequence[JobSpec], node_vars: NodeVars, settings: JobSettings) -> Iterator[str]:
    yield f"NODE_STATUS_FILE {names.NODE_STATE} {STATUS_INTERVAL_S}"
    packs = node_vars.packs
    followers = {job.id for pack in packs.values() for job in pack[1:]}
    for index, job in enumerate(jobs):
        if not is_job_id(job.id):
            raise Fail(f"{job.id!r} is not a job id.")
        if job.id in followers:
            continue
        yield f"JOB Job{job.id} {'Pack' if job.id in packs else 'Job'}.submit"
        yield f'VARS Job{job.id} PREPEND id="{job.id}" shard="{index // SHARD}"{_macros(job, node_vars)}'
        if seconds := max(node_vars.delay_s.get(each.id, 0) for each in packs.get(job.id, [job])):
            yield f"SCRIPT {_deferral(seconds)} PRE Job{job.id} post.py pre {seconds}"
    yield 'VARS ALL_NODES PREPEND retry="$(RETRY)"'
    arguments = "$JOB $RETRY $MAX_RETRIES $RETURN $JOBID"
    yield f"SCRIPT {_deferral(settings.retry_delay_s)} POST ALL_NODES post.sh post {arguments}"
    yield f"ABORT-DAG-ON ALL_NODES {postjob.STOP_THE_DAG} RETURN 2"
    yield f"RETRY ALL_NODES {settings.retries} UNLESS-EXIT {postjob.FAILED}"
    for job in jobs:
        retries = settings.retries if job.retries is None else job.retries
        if job.id in packs:
            yield f"SCRIPT POST Job{job.id} post.py pack {job.id} {retries} $RETURN $JOBID"
            yield f"RETRY Job{job.id} 0 UNLESS-EXIT {postjob.FAILED}"
        elif job.id not in followers and (job.retries is not None or job.id in node_vars.retried):
            left = max(retries - (job.id in node_vars.retried), 0)
            yield f"RETRY Job{job.id} {left} UNLESS-EXIT {postjob.FAILED}"
    yield f"INCLUDE {names.KILLED_DAG}"


def _macros(job: JobSpec, node_vars: NodeVars) -> str:
    """Return a node's VARS. Job.submit has a default for each one that is left out."""
    text = f' profile="{node_vars.profile[job.id]}"'
    if earlier := node_vars.earlier_attempts.get(job.id):
        text += f' earlier="{earlier}"'
    if thousand := int(job.id.rpartition("-")[2]) // 1000:
        text += f' thousand="{thousand:04d}"'
    if job.blocks and job.blocks[0] in node_vars.block_numbers:
        text += f' block="{node_vars.block_numbers[job.blocks[0]]}"'
    if ids := [each.id for each in node_vars.packs.get(job.id, ())]:
        inputs = ",".join(f"../{names.INPUTS}/{names.inputs(job_id)}" for job_id in ids)
        text += f' members="{",".join(ids)}"' + f' archives="{inputs}"' * node_vars.is_chained
    return text


def _deferral(seconds: float) -> str:
    """DAGMan counts whole seconds. One second is added, so that it never reruns the script too early."""
    return f"DEFER {postjob.NOT_YET} {min(math.ceil(seconds) + 1, LONGEST_DEFERRAL_S)}"


_UNCHECKED_PYC = (1).to_bytes(4, "little") + bytes(8)
"""The rest of a .pyc file's header. It tells Python not to compare the bytecode with its source."""


@cache
def wrapper_archive(*, with_bytecode: bool = False) -> bytes:
    """Return the wrapper: launcher.sh followed by a zipapp. The same sources always give the same bytes.

    A node with the worker's version of Python uses the bytecode. Any other version ignores it.
    """
    modules = {
        f"job/{source.name}": source.read_bytes()
        for source in files("actions.runtime.job").iterdir()
        if source.name.endswith(".py")
    }
    modules["wrapper.py"] = runtime_file("wrapper.py")
    if with_bytecode:
        modules |= {f"{name}c": _compiled(name, source) for name, source in modules.items()}
    packed = BytesIO()
    packed.write(files("actions.runtime").joinpath("launcher.sh").read_bytes())
    with zipfile.ZipFile(packed, "w") as archive:
        for name, content in sorted({**modules, "__main__.py": b"import wrapper\n"}.items()):
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED)
    return packed.getvalue()


def _compiled(name: str, source: bytes) -> bytes:
    return MAGIC_NUMBER + _UNCHECKED_PYC + marshal.dumps(compile(source, name, "exec", dont_inherit=True))
