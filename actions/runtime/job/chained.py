"""Puts another task's outputs into the job's folder, and checks that each is the file that was accepted.

The job's archive lists them, and holds those that came back through the schedd. The others are copied from
their storage site, or get a symlink to the folder that they are in.
"""

import functools
import os
import re
import shutil
import socket
import zipfile
import zlib
from typing import Any, Mapping

from . import transport
from .failure import CANNOT_OPEN, NOT_ACCEPTED, NOT_SHARED, TERMINATED, Failure
from .job import Job, read_body
from .outputs import BLOCK
from .paths import Path
from .stageout import with_retries

LIST = "inputs.json"


def fetch_inputs(job: Job) -> None:
    packed = job.folder / f"inputs.{job.id}.zip"
    with zipfile.ZipFile(str(packed)) as archive:
        files = read_body(Path(archive.extract(LIST, str(job.scratch))))
        job.spec["files"] = [file["lfn"] for file in files]
        for file in files:
            path = job.folder / re.sub("^file:", "", file["lfn"])
            path.parent.mkdir(parents=True, exist_ok=True)
            if file["path"]:
                _symlink(file, path)
            elif file["url"]:
                _download(job, file, path)
            elif file["lfn"] in archive.namelist():
                with archive.open(file["lfn"]) as content, path.open("wb") as copy:
                    shutil.copyfileobj(content, copy, BLOCK)
            _check(file, path)
    packed.unlink()
    if job.task["merge"] and files:
        job.task["outputs"] = [files[0]["output"]]


def _symlink(file: Mapping[str, Any], path: Path) -> None:
    if not os.path.isdir(file["folder"]):
        raise Failure(
            NOT_SHARED,
            f"The node {socket.gethostname()} does not see {file['folder']}, so the program was not started."
            "\nThe folder of the input task must stay where it is, on a disk that the nodes share.",
        )
    path.symlink_to(file["path"])


def _download(job: Job, file: Mapping[str, Any], path: Path) -> None:
    reader = job._replace(task={**job.task, "stageout": job.task["input_transfer"]})
    try:
        with_retries(reader, file["url"], functools.partial(transport.fetch, reader, file["url"], path))
    except Failure as failure:
        if failure.code == TERMINATED:
            raise
        raise Failure(CANNOT_OPEN, f"The input {file['lfn']} cannot be fetched. {failure}") from None


def _check(file: Mapping[str, Any], path: Path) -> None:
    size, adler32, why = 0, 1, "is gone"
    if path.is_file():
        try:
            with path.open("rb") as content:
                for block in iter(lambda: content.read(BLOCK), b""):
                    size, adler32 = size + len(block), zlib.adler32(block, adler32)
        except OSError as error:
            raise Failure(CANNOT_OPEN, f"The input {file['lfn']} cannot be read: {error.strerror}.") from None
        if (size, f"{adler32:08x}") == (file["size"], file["adler32"]):
            return
        why = f"is not the file that was accepted: it has {size} bytes and the Adler-32 {adler32:08x}"
    raise Failure(
        NOT_ACCEPTED,
        f"The output {file['path'] or file['url'] or path.name} of job {file['job']} of {file['task']} {why}."
        f"\nIf that job has not run again since, type `taskworker outputs {file['task']} --verify "
        "--unmerged`, and resubmit that task. Then resubmit this one.",
    )
