"""The files that CRAB's wrapper has in a job's folder, and from which scripts read their work."""

import io
import os
import re
import shlex
import tarfile
import time
from typing import Any, Dict

from .job import Job
from .text import to_json


def write_crab_files(job: Job) -> None:
    """Write CRAB's files. CRAB's describe all jobs of a task, and these describe only this job."""
    spec = job.spec
    parents = [{"lfn": parent} for parent in spec["parents"]]
    files = [{"lfn": name, "parents": parents} for name in spec["files"]] if parents else spec["files"]
    arguments = _input_args(job)
    job.add_file("input_args.json", to_json([arguments]))
    job.add_file("input_files.tar.gz", _tar_of(arguments["inputFileList"], to_json(files)))
    job.add_file("run_and_lumis.tar.gz", _tar_of(arguments["runAndLumis"], to_json(spec["lumis"])))
    job.add_file("startup_environment.sh", _exports(job))
    if job.sandbox.exists() and not os.path.lexists(job.folder / "sandbox.tar.gz"):
        (job.folder / "sandbox.tar.gz").symlink_to(job.sandbox)


def _input_args(job: Job) -> Dict[str, Any]:
    spec, cmssw = job.spec, job.task["cmssw"] or {}
    return {
        "CRAB_Id": job.id,
        "jobNumber": job.id,
        "inputFileList": f"job_input_file_list_{job.id}.txt",
        "runAndLumis": f"job_lumis_{job.id}.json",
        # CRAB writes these four as text, so a missing value is "None".
        "firstEvent": str(spec["first_event"]),
        "lastEvent": str(spec["last_event"]),
        "firstLumi": str(spec["first_lumi"]),
        "firstRun": str(spec["first_run"]),
        "eventsPerLumi": cmssw.get("events_per_lumi"),
        "lheInputFiles": cmssw.get("lhe", False),
        "seeding": "AutomaticSeeding",
        "maxRuntime": spec["ramp_down_s"] or -60,
        "userSandbox": "sandbox.tar.gz",
        "cmsswVersion": cmssw.get("release"),
        "scramArch": job.task["scram_arch"],
        "scriptExe": job.task["script"],
        "scriptArgs": job.task["script_args"],
    }


def _tar_of(name: str, content: bytes) -> bytes:
    packed = io.BytesIO()
    member = tarfile.TarInfo(name)
    member.size, member.mtime = len(content), int(time.time())
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        tar.addfile(member, io.BytesIO(content))
    return packed.getvalue()


def _exports(job: Job) -> bytes:
    """Scripts source this to leave the release's environment, in which the grid tools do not work."""
    lines = (
        f"export {name}={shlex.quote(value)}\n"
        for name, value in job.environment().items()
        if re.fullmatch(r"(?!(BASHOPTS|SHELLOPTS|E?UID|PPID|PWD|BEARER_TOKEN)$)[A-Za-z_]\w*", name, re.ASCII)
    )
    return os.fsencode("".join(lines))
