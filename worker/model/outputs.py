"""CRAB's names for the folders, files and datasets of a task's outputs at a storage site.

DBS and Rucio must get the same names. Before a plugin registers a file, it checks the job's report here.
"""

import hashlib
import posixpath
import re
from collections.abc import Iterable, Sequence

from worker.errors import Refuse, quoted
from worker.model import lumis
from worker.model.base import LumiRanges, replace
from worker.model.job_report import FileKind, JobReport, OutputFile
from worker.model.request import LOCAL, OutputFolder, Payload, TaskRequest, merge_name

__all__ = [
    "MAX_EVENTS",
    "MAX_LENGTH",
    "NO_HASH",
    "base_folder",
    "continuations",
    "dataset_of",
    "first_file",
    "job_files",
    "job_folder",
    "name_in_folder",
    "report_fault",
    "rucio_destination",
    "tag_of",
    "task_folder",
    "temporary_folder",
    "temporary_sites_artifact",
    "through_rucio",
]


MAX_LENGTH = 500
"""The most characters that an LFN may have."""
_AREA = re.compile(r"/store/(user|group|local)/[^/]")
_RUCIO_AREA = re.compile(r"/store/(user|group)/rucio(/|$)")
_PART = re.compile(r"(?!\.+$)[A-Za-z0-9._-]+")


def stores_files(request: TaskRequest) -> bool:
    """Whether the task asks for any file to be sent to a storage site."""
    output = request.output
    return bool(output.destination and (output.save_logs or _stored_outputs(request)))


def through_rucio(request: TaskRequest) -> bool:
    """Whether its jobs write to temporary storage, from where Rucio copies their files."""
    return stores_files(request) and not request.output.folder and bool(_RUCIO_AREA.match(_base(request)))


def rucio_destination(request: TaskRequest) -> str:
    """Return storageSite as the name of an RSE, or raise Refuse.

    Rucio would read other text as an RSE expression, and a _Temp RSE is no final destination.
    """
    site = request.output.destination or ""
    if not re.fullmatch(r"T[0-9]_[\w-]{1,100}", site, re.ASCII) or site.endswith("_Temp"):
        raise Refuse(f"storageSite {quoted(site)} is not the name of a storage site, such as T2_CH_CERN.")
    return site


def base_folder(request: TaskRequest) -> str:
    """Return outLFNDirBase, if it is a place for users' files."""
    base, login = _base(request), request.user.name
    if not _AREA.match(base):
        raise Refuse(
            f"outLFNDirBase {quoted(base)} must be a folder in /store/user, /store/group or /store/local."
        )
    _check_parts(("outLFNDirBase", part) for part in base.split("/")[1:])
    own = f"/store/user/rucio/{login}/"
    if _RUCIO_AREA.match(base) and not (f"{base}/".startswith(own) or base.startswith("/store/group/rucio/")):
        raise Refuse(
            f"For Rucio, outLFNDirBase {quoted(base)} must lie in {own} or /store/group/rucio/<group>/."
        )
    return base


def task_folder(request: TaskRequest, outputs: Sequence[str]) -> str:
    """Return <base>/<primary dataset>/<tag>/<time stamp>, if every job's files have a valid name under it."""
    output, base = request.output, base_folder(request)
    stamp, _, rest = request.name.partition(":")
    # crabserver adds a hash to the tag. A task file's tag has none, and may have hyphens of its own.
    tag = re.sub("-[0-9a-f]{32}$", "", output.publish_name or "") or rest.partition("_")[2]
    primary = _primary_dataset(request)
    _check_parts(
        [
            ("The primary dataset", primary),
            ("outputDatasetTag" if output.publish_name else "requestName", tag),
            ("The task's time stamp", stamp),
            *(("The output file", part) for name in outputs for part in name.split("/")),
        ]
    )
    folder = f"{base}/{primary}/{tag}/{stamp}"
    last = "100000" if request.origin == LOCAL else "10000"
    names = [_numbered(name, last) for name in outputs] + output.save_logs * [_log(last)]
    longest = f"{folder}/{job_folder(last, 99 * through_rucio(request))}/{max(names, key=len, default='')}"
    if len(longest) > MAX_LENGTH:
        raise Refuse(f"An output's LFN would have {len(longest)} characters, above {MAX_LENGTH}: {longest}")
    return folder


def temporary_folder(request: TaskRequest) -> str:
    """Return the task's folder in /store/temp/user."""
    user = request.user
    _check_parts([("The login", user.name)])
    identity = ",".join(filter(None, (user.dn or user.name, user.group, user.role)))
    digest = hashlib.sha1(identity.encode(), usedforsecurity=False).hexdigest()
    rest = re.sub(r"^/store/(user/[^/]+|[^/]+)", "", task_folder(request, ()))
    return f"/store/temp/user/{user.name}.{digest}{rest}"


def job_folder(job_id: str, again_in: int = 0) -> str:
    """Return a job's folder within the task's.

    Rucio never reuses a file name. So a job whose files Rucio may know already writes to a subfolder when
    it runs again, which is named after the round `again_in`.
    """
    thousand = f"{int(job_id.rpartition('-')[2]) // 1000:04d}"
    return f"{thousand}/round{again_in}" if again_in else thousand


def job_files(request: TaskRequest, job_id: str) -> dict[str, str | None]:
    """Return the files in a job's folder, each with the name that the task gave it; None for the logs."""
    files: dict[str, str | None] = {_numbered(name, job_id): name for name in _stored_outputs(request)}
    return {**files, _log(job_id): None} if request.output.save_logs else files


def continuations(request: TaskRequest, job_id: str, number: int) -> dict[str, str]:
    """Return further files that a job may have, such as out001_7.root, each with the name of its first."""
    return {
        _numbered(f"{stem}{number:03d}{name[len(stem) :]}", job_id): _numbered(name, job_id)
        for name in _stored_outputs(request)
        for stem in [name.removesuffix(".root")]
    }


def first_file(request: TaskRequest, job_id: str, name: str) -> str | None:
    """Return the one of `job_files` that this file in a job's folder is, or continues."""
    if name in job_files(request, job_id):
        return name
    numbers = {int(digits[-n:]) for digits in re.findall("[0-9]{3,}", name) for n in (3, 4, 5)} - {0}
    firsts = (continuations(request, job_id, number).get(name) for number in sorted(numbers))
    return next(filter(None, firsts), None)


CLAIMS = ".crab_task"
"""The folder, within a task's own, that shows whose it is."""


def claim_of(folder: OutputFolder) -> str:
    return f"{folder.path}/{CLAIMS}/{folder.claim}"


def merge_folder(folder: OutputFolder) -> OutputFolder:
    """The merged files lie beside the task's folder, so that no pattern finds the same data twice."""
    return replace(folder, path=merge_name(folder.path))


def of_recovery(name: str, index: int) -> str:
    """Mark a file as one of a task's nth recovery. The job wrapper has its own copy of this rule."""
    first, slash, rest = name.partition("/")
    stem, ending = (first, "") if slash else posixpath.splitext(first)
    return f"{stem}_recover{index}{ending}{slash}{rest}"


def _stored_outputs(request: TaskRequest) -> list[str]:
    names = request.payload.all_outputs if request.output.transfer_outputs else ()
    return [posixpath.normpath(name) for name in names]


def _numbered(name: str, job_id: str) -> str:
    """Put the job's id into a file name. The job wrapper has its own copy of this rule."""
    folder, file = posixpath.split(name)
    stem, dot, suffix = file.rpartition(".")
    return posixpath.join(folder, f"{stem}_{job_id}.{suffix}" if dot else f"{file}_{job_id}")


def _log(job_id: str) -> str:
    return f"log/cmsRun_{job_id}.log.tar.gz"


def _base(request: TaskRequest) -> str:
    return re.sub("/+", "/", request.output.lfn_base or f"/store/user/{request.user.name}").rstrip("/")


def _check_parts(parts: Iterable[tuple[str, str]]) -> None:
    for what, part in parts:
        if not _PART.fullmatch(part):
            raise Refuse(
                f"{what} puts {quoted(part)} into an LFN, whose parts are letters, digits, '-', '_', '.'."
            )


def _primary_dataset(request: TaskRequest) -> str:
    if request.output.primary_dataset:
        return request.output.primary_dataset
    if request.data.dataset and "/" in request.data.dataset:
        return request.data.dataset.split("/")[1]
    return "CRAB_PrivateMC" if request.payload.job_type == "PrivateMC" else "CRAB_UserFiles"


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


MAX_EVENTS = 10**11 - 1
"""The most events in one file that CMS's databases can store."""


def temporary_sites_artifact(round_: int) -> str:
    """Return the key in `record.artifacts` of a round's map from execution site to temporary site."""
    return f"temporary_sites.{round_}"


def output_kinds(payload: Payload) -> dict[str, FileKind]:
    """By the name that the program writes. A name that is in two lists counts as CRAB counts it."""
    lists = (
        (FileKind.OTHER, payload.output_files),
        (FileKind.TFILE, payload.tfile_output_files),
        (FileKind.EDM, payload.edm_output_files),
    )
    return {posixpath.normpath(name): kind for kind, names in lists for name in names}


def report_fault(request: TaskRequest, job_id: str, report: JobReport) -> str | None:
    """Say why a report's files must not be registered. Their sites and temporary names are not checked."""
    kinds = output_kinds(request.payload)
    own = {
        name: kinds[declared] if declared else FileKind.LOG
        for name, declared in job_files(request, job_id).items()
    }
    seen = set()
    for file in report.outputs:
        name = name_in_folder(request, job_id, file.lfn)
        if name in seen or own.get(first_file(request, job_id, name) or "") is not file.kind:
            return (
                f"The job's report lists {quoted(file.lfn, 500)}, which is not one of its {file.kind} files."
            )
        seen.add(name)
        if field := _malformed_field(file):
            return f"The job's report has a malformed {field} for {file.lfn}."
    if not all(0 <= file.events <= MAX_EVENTS and _are_lumis(file.lumis) for file in report.inputs):
        return "The job's report has malformed events or lumis for an input file."
    if not _are_lumis(report.lumis or {}):
        return "The job's report has malformed lumis."
    return None


def name_in_folder(request: TaskRequest, job_id: str, lfn: str) -> str:
    """Return a file's name within its job's folder, or "" if the LFN lies elsewhere.

    The subfolder that a rerun may have for its round is left out.
    """
    try:
        folder = f"{task_folder(request, ())}/{job_folder(job_id)}/"
    except Refuse:
        return ""
    inside = request.output.destination and lfn.startswith(folder) and len(lfn) <= MAX_LENGTH
    name = lfn[len(folder) :] if inside else ""
    return name if first_file(request, job_id, name) else re.sub("^round[0-9]{1,6}/", "", name)


def _malformed_field(file: OutputFile) -> str | None:
    sound = {
        "size": 0 <= file.size < 2**63,
        "adler32": re.fullmatch("[0-9a-f]{8}", file.adler32),
        "cksum": 0 <= file.cksum < 2**32,
        "events": 0 <= file.events <= MAX_EVENTS,
        "lumis": _are_lumis(file.lumis),
        "lumi_events": not file.lumi_events
        or (len(file.lumi_events) == lumis.count(lumis.union([file.lumis])) and min(file.lumi_events) >= 0),
        "pset_hash": file.pset_hash is None or re.fullmatch("[0-9a-f]{32}", file.pset_hash),
        "module_label": file.module_label is None or re.fullmatch(r"\w{1,100}", file.module_label, re.ASCII),
    }
    return next((field for field, good in sound.items() if not good), None)


def _are_lumis(runs: LumiRanges) -> bool:
    return all(
        0 <= run <= lumis.MAX_NUMBER and all(0 <= first <= last <= lumis.MAX_NUMBER for first, last in ranges)
        for run, ranges in runs.items()
    )
