"""Runs cmsRun, or the task's script, in a CMSSW release, and finds the PSet hash of files to publish."""

import os
import re
import shutil
import tempfile
from typing import Any, Dict, Iterable, List, Mapping, Optional

from .failure import BAD_REPORT, CONFIGURATION, NO_PSET_HASH, NO_RELEASE, Failure
from .job import Job
from .log import in_unicode, to_json
from .process import failed, run
from .report import REPORT_NAME, list_inputs, read_framework_report, read_progress
from .sandbox import unpack_inputs
from .script import run_program, run_script

PICKLE = "PSet.pkl"
TWEAKS = "PSetTweak.json"

# Values are passed as arguments, never pasted into the shell code. `set --` hides them from the site's
# script.
_PRELUDE = 'tw_setup=$1 tw_arch=$2 tw_release=$3 tw_dump=$4; set --; . "$tw_setup"; '
_ARCH = '[ -z "$tw_arch" ] || export SCRAM_ARCH=$tw_arch; '
_PROJECT = 'scramv1 project CMSSW "$tw_release"'
_RUNTIME = 'tw_runtime=$(cd "$tw_release" && scramv1 runtime -sh) && eval "$tw_runtime" && env -0 >"$tw_dump"'


def enter_release(job: Job) -> Dict[str, str]:
    """Make the project, unpack the sandbox, and return the release's environment."""
    environment = job.once(job, _set_release_up)
    job.write_description()
    return {**environment, **{name: job.variables[name] for name in ("CRAB_Id", "CRAB_Retry")}}


def _set_release_up(job: Job) -> Dict[str, str]:
    _scram(job, _PROJECT, "scram project")
    # The sandbox adds the user's libraries to the project, so it comes before the runtime is computed.
    unpack_inputs(job)
    _scram(job, _RUNTIME, "scram runtime")
    variables = os.fsdecode((job.scratch / "environment").read_bytes()).split("\0")
    return dict(variable.split("=", 1) for variable in variables if variable)


def run_cmssw(job: Job) -> None:
    environment = enter_release(job)
    configured = (job.folder / PICKLE).is_file()
    if configured:
        _adapt_configuration(job, environment)
    if job.task["script"]:
        status = run_script(job, environment, _line_buffered(environment))
    elif configured:
        prefix = _line_buffered(environment) if shutil.which("cmsRun", path=environment["PATH"]) else []
        status = run_program(job, [*prefix, "cmsRun", "-j", REPORT_NAME, "PSet.py"], environment)
    else:
        raise Failure(CONFIGURATION, f"The task has no script, and its sandbox has no {PICKLE} for cmsRun.")

    program = job.task["script"] or "cmsRun"
    if configured or (job.folder / REPORT_NAME).exists():
        try:
            read_framework_report(job)
        except ValueError as error:
            raise Failure(BAD_REPORT, f"{error} {failed(job, program, status)}") from None
    if status:
        raise failed(job, program, status)
    if job.task["script"]:
        read_progress(job)
    list_inputs(job)
    if job.task["cmssw"]["publish"] and job.task["stageout"] and job.spec["keep_outputs"]:
        add_hashes(job, environment)


def _line_buffered(environment: Mapping[str, str]) -> List[str]:
    """Return a command prefix for line buffering, so that a crash does not lose a program's last lines."""
    return ["stdbuf", "-oL", "-eL"] if shutil.which("stdbuf", path=environment["PATH"]) else []


def _scram(job: Job, step: str, title: str) -> None:
    cmssw, environment = job.task["cmssw"], job.environment()
    places = [os.path.expandvars(place) for place in cmssw["setup"]]
    setup = next(filter(os.path.isfile, places), None)
    if setup is None:
        raise Failure(NO_RELEASE, f"This node has no CMS software: none of {', '.join(places)} exists.")
    # The packages of the node's Python must not leak into the release's.
    environment.pop("PYTHONPATH", None)
    if "OSG_APP" in environment:
        environment.setdefault("VO_CMS_SW_DIR", os.path.dirname(setup))
    values = [setup, cmssw["scram_arch"] or "", cmssw["release"], str(job.scratch / "environment")]
    status = run(job, ["bash", "-c", _PRELUDE + _ARCH + step, "scram", *values], environment)
    if status:
        raise failed(job, f"{title} for {cmssw['release']} on {cmssw['scram_arch']}", status, NO_RELEASE)


def _adapt_configuration(job: Job, environment: Mapping[str, str]) -> None:
    """Use the release's own tools, since only its Python can load the configuration."""
    cmssw = job.task["cmssw"]
    changes = to_json(tweaks(in_unicode(job.spec), cmssw))
    (job.scratch / TWEAKS).write_bytes(changes)
    job.add_file(TWEAKS, changes)
    job.add_file("PSet-Original.pkl", (job.folder / PICKLE).read_bytes())
    tools = [["edm_pset_tweak.py", "--json", str(job.scratch / TWEAKS), "--create_untracked_psets"]]
    if cmssw["lhe"]:
        tools.append(["cmssw_enable_lazy_download.py"])
    tools.append(["cmssw_handle_random_seeds.py", "--seeding", "dummy"])
    if job.spec["first_event"] is not None:
        tools.append(["cmssw_handle_nEvents.py"])
    changed = job.scratch / PICKLE
    for tool in tools:
        if not shutil.which(tool[0], path=environment["PATH"]):
            raise Failure(CONFIGURATION, f"{tool[0]} is not on the PATH of {cmssw['release']}.")
        status = run(job, [*tool, "--input_pkl", PICKLE, "--output_pkl", str(changed)], environment)
        if status or not changed.is_file():
            raise failed(job, f"{tool[0]}, which adapts {PICKLE} to the job,", status, CONFIGURATION)
        changed.rename(job.folder / PICKLE)


def tweaks(spec: Mapping[str, Any], cmssw: Mapping[str, Any]) -> Dict[str, str]:
    """Return the parameters for edm_pset_tweak.py, which evaluates each value as Python."""
    first = spec["first_event"]
    generating = first is not None
    files = [name for name in spec["files"] if not name.startswith("MCFakeFile")]
    lumis = [f"{run}:{low}-{run}:{high}" for run, ranges in spec["lumis"].items() for low, high in ranges]
    skipped = (first - 1 if cmssw["lhe"] else None) if generating else 0
    events = spec["last_event"] - first + 1 if generating else -1
    parameters = {
        "source.fileNames": ("vstring", files or None),
        "source.secondaryFileNames": ("vstring", (files and spec["parents"]) or None),
        "source.lumisToProcess": ("VLuminosityBlockRange", lumis or None),
        "source.firstEvent": ("uint64" if generating and first >= 2**32 else "uint32", first),
        "source.firstLuminosityBlock": ("uint32", spec["first_lumi"]),
        "source.firstRun": ("uint32", spec["first_run"]),
        "source.numberEventsInLuminosityBlock": ("uint32", cmssw["events_per_lumi"] if generating else None),
        "source.skipEvents": ("uint32", skipped),
        "maxEvents.input": ("int32", 1 if cmssw["one_event_mode"] else events),
        "maxSecondsUntilRampdown.input": ("int32", spec["ramp_down_s"]),
    }
    services = {
        "CPU": "",
        "Timing": ", summaryOnly=cms.untracked.bool(True)",
        "SimpleMemoryCheck": ", jobReportOutputOnly=cms.untracked.bool(True)",
    }
    return {
        **{
            f"process.{name}": f"customTypeCms.untracked.{kind}({value!r})"
            for name, (kind, value) in parameters.items()
            if value is not None
        },
        **{f"process.{name}": f"customTypeCms.Service({name!r}{more})" for name, more in services.items()},
    }


_HISTORY_LINE = re.compile(r"(\s+).*\(([0-9a-f]{32})\)\s*")


def add_hashes(job: Job, environment: Mapping[str, str]) -> None:
    """A file without its hash would be published in another dataset than those of the other jobs."""
    for name, facts in job.written.items():
        lacks_it = "pset_hash" in facts and not facts["pset_hash"]
        if lacks_it and job.kind_of(name) == "edm" and (job.folder / name).is_file():
            facts["pset_hash"] = _dumped_hash(job, name, environment)


def _dumped_hash(job: Job, name: str, environment: Mapping[str, str]) -> str:
    problem = "the release has no edmProvDump"
    if shutil.which("edmProvDump", path=environment["PATH"]):
        with tempfile.TemporaryFile(dir=str(job.scratch)) as dump:
            status = run(job, ["edmProvDump", f"file:{name}"], environment, streams=(dump, dump))
            dump.seek(0)
            found = _latest_process(line.decode(errors="replace") for line in dump)
        if found and not status:
            return found
        problem = f"edmProvDump ended with code {status}" if status else "edmProvDump shows no history"
    raise Failure(
        NO_PSET_HASH,
        f"{name} cannot be published without the hash of its configuration, and {problem}. "
        "If it is no EDM file, set Data.publication = False.",
    )


def _latest_process(lines: Iterable[str]) -> Optional[str]:
    """The history is a tree, in which each process is indented under the one that made its input."""
    rest = iter(lines)
    for line in rest:
        if line.strip() == "Processing History:":
            break
    by_depth = {}
    for process in map(_HISTORY_LINE.fullmatch, rest):
        if not process:
            break
        by_depth[len(process[1])] = process[2]
    return by_depth[max(by_depth)] if by_depth else None
