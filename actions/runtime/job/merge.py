"""Runs a merge job: joins its input files into one output, by merge_root.py or by the user's command."""

import pkgutil
import re
import shutil
import sys
from typing import List, Mapping

from .cmssw import enter_release
from .failure import CANNOT_MERGE, Failure
from .job import Job
from .paths import Path
from .process import failed
from .report import list_inputs
from .sandbox import unpack_sandbox
from .script import launcher, run_program

_MERGE_ROOT = pkgutil.get_data(__package__ or "", "merge_root.py") or b""
"""It is read now, because the wrapper's archive is moved before the job runs."""


def run_merge(job: Job) -> None:
    if job.task["cmssw"]:
        environment = enter_release(job)
    else:
        unpack_sandbox(job)
        environment = job.program_environment()
    inputs = [re.sub("^file:", "", name) for name in job.spec["files"]]
    if not inputs:
        raise Failure(CANNOT_MERGE, "The input task no longer has any of this job's files.")
    [output] = job.task["outputs"]
    (job.folder / output).parent.mkdir(parents=True, exist_ok=True)
    command = job.task["merge"]["commands"].get(output)
    if command:
        _run_command(job, command, output, inputs, environment)
    else:
        _run_merge_root(job, output, inputs, environment)
    list_inputs(job)


def _run_command(
    job: Job, template: List[str], output: str, inputs: List[str], environment: Mapping[str, str]
) -> None:
    words = []
    for word in template:
        words += inputs if word == "{inputs}" else [word.replace("{output}", output)]
    program = Path(words[0])
    if not program.is_absolute() and ".." not in program.parts and (job.folder / program).is_file():
        words[:1] = launcher(job.folder / program)
    status = run_program(job, words, environment)
    if status:
        raise failed(job, template[0], status)


def _run_merge_root(job: Job, output: str, inputs: List[str], environment: Mapping[str, str]) -> None:
    """It runs on the user's Python, since the wrapper's has no packages."""
    program, refusal = job.scratch / "merge_root.py", job.scratch / "refusal.txt"
    program.write_bytes(_MERGE_ROOT)
    python = shutil.which("python3", path=environment["PATH"]) or sys.executable
    status = run_program(job, [python, str(program), str(refusal), f"./{output}", *inputs], environment)
    if refusal.exists():
        raise Failure(
            CANNOT_MERGE,
            f"{output} cannot be merged: {refusal.read_bytes().decode(errors='replace')}.\n"
            "The unmerged files are unharmed. `taskworker recover --mergecommand` takes another program.",
        )
    if status:
        raise failed(job, "The merge", status)
