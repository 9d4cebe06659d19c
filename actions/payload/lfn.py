"""CRAB's layout of logical file names."""

import re
from collections.abc import Sequence

from actions.runtime.job.outputs import numbered
from worker.api import Refuse, TaskRequest, quoted

MAX_LENGTH = 500
_AREA = re.compile(r"/store/(user|group|local)/[^/]")
_PART = re.compile(r"(?!\.+$)[A-Za-z0-9._-]+")


def task_folder(request: TaskRequest, outputs: Sequence[str]) -> str:
    """Return <base>/<primary dataset>/<tag>/<time stamp>, if every job's files have a valid name under it."""
    output = request.output
    stamp, _, rest = request.name.partition(":")
    base = re.sub("/+", "/", output.lfn_base or f"/store/user/{request.user.name}").rstrip("/")
    if not _AREA.match(base):
        raise Refuse(
            f"outLFNDirBase {quoted(base)} must be a folder in /store/user, /store/group or /store/local."
        )
    if base.split("/")[3] == "rucio":
        raise Refuse(
            f"outLFNDirBase {quoted(base)} asks for transfers by Rucio, which this TaskWorker does not make. "
            "Choose a folder outside the rucio area."
        )
    # crabserver adds a hash to the tag. A task file's tag has none, and may have hyphens of its own.
    tag = re.sub("-[0-9a-f]{32}$", "", output.publish_name or "") or rest.partition("_")[2]
    primary = _primary_dataset(request)
    parts = [
        *(("outLFNDirBase", part) for part in base.split("/")[1:]),
        ("The primary dataset", primary),
        ("outputDatasetTag" if output.publish_name else "requestName", tag),
        ("The task's time stamp", stamp),
        *(("The output file", part) for name in outputs for part in name.split("/")),
    ]
    for what, part in parts:
        if not _PART.fullmatch(part):
            raise Refuse(
                f"{what} puts {quoted(part)} into an LFN, whose parts are letters, digits, '-', '_', '.'."
            )
    folder = f"{base}/{primary}/{tag}/{stamp}"
    names = [numbered(name, "10000") for name in outputs] + output.save_logs * ["log/cmsRun_10000.log.tar.gz"]
    longest = f"{folder}/0010/{max(names, key=len)}"
    if len(longest) > MAX_LENGTH:
        raise Refuse(f"An output's LFN would have {len(longest)} characters, above {MAX_LENGTH}: {longest}")
    return folder


def _primary_dataset(request: TaskRequest) -> str:
    if request.output.primary_dataset:
        return request.output.primary_dataset
    if request.data.dataset and "/" in request.data.dataset:
        return request.data.dataset.split("/")[1]
    return "CRAB_PrivateMC" if request.payload.job_type == "PrivateMC" else "CRAB_UserFiles"
