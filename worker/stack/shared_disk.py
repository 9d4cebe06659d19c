"""Notes what a task's jobs need of the disk that an existing pool's nodes share with this machine.

The command that submits the task does this. The worker may have been started from another environment.
"""

import os
from collections.abc import Callable
from pathlib import Path

from worker.model.base import replace
from worker.model.request import JobPython, SharedDisk, TaskRequest
from worker.stack.paths import SYSTEM, is_jobs_own, is_within, outermost
from worker.stack.task_paths import TaskPaths
from worker.stack.user_python import user_python

_SEARCH_PATHS = ("PYTHONPATH", "PYTHONHOME", "LD_LIBRARY_PATH")
"""Environment modules and LCG views set a Python up with these."""
_STAND_INS = "/worker/cli/multicrab/path"
"""`taskworker multicrab` puts it on PYTHONPATH. In a job it would hide a real WMCore."""
_EVERY_NODES_OWN = SYSTEM - {Path("/cvmfs")}


def with_shared_disk(request: TaskRequest, paths: TaskPaths, python: Callable[[], JobPython]) -> TaskRequest:
    """A CMSSW release and a container bring their own Python."""
    payload = request.payload
    shared = SharedDisk(
        python=None if payload.release or payload.container_image else python(),
        input_roots=tuple(sorted({f"/{path.parts[1]}/" for path in paths.inputs if len(path.parts) > 2})),
        named=tuple(map(str, filter(_must_be_shared, paths.named))),
    )
    return replace(request, shared_disk=shared)


def job_python() -> JobPython:
    python = user_python()
    searched = {name: _existing_folders(os.environ.get(name, "")) for name in _SEARCH_PATHS}
    imports = {path for path in (*python.imports, *map(Path, searched["PYTHONPATH"])) if os.path.exists(path)}
    return JobPython(
        program=str(python.program),
        version=python.version,
        is_environment=python.is_environment,
        variables=python.variables | {name: ":".join(parts) for name, parts in searched.items() if parts},
        imports=tuple(sorted(map(str, outermost(set(filter(_must_be_shared, imports)))))),
    )


def _existing_folders(search_path: str) -> list[str]:
    folders = (os.path.abspath(name) for name in search_path.split(":") if os.path.exists(name))
    return [folder for folder in folders if not folder.endswith(_STAND_INS)]


def _must_be_shared(path: Path) -> bool:
    return not (is_jobs_own(path) or is_within(path, _EVERY_NODES_OWN))
