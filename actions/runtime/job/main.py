"""Runs one job with what HTCondor provides on the node, and writes its report and result whatever happens."""

import os
import sys
import time

from .failure import INTERNAL, TERMINATED, Failure, stoppable
from .folders import RESERVED, JobFolders
from .job import DESCRIPTION, FORMAT, Job, read_body, read_spec
from .light import (
    Any,
    Callable,
    Dict,
    Iterator,
    List,
    Mapping,
    NamedTuple,
    Optional,
    contextlib,
    fnmatch,
    shutil,
    socket,
    threading,
)
from .log import QUOTE_HEADING, Log
from .outputs import declared_outputs, return_outputs
from .paths import Path
from .result import LogSaver, check_size, printable, replacing, report_text, write_result

MAX_MESSAGE = 2000
LOG_CHECK_S = 0.5


class Call(NamedTuple):
    """The wrapper's arguments."""

    job_id: str
    retry: int
    round: int
    crab_retry: int
    """The job's earlier attempts in all rounds. `retry` counts only those of this round."""
    jobs_file: str


class Steps(NamedTuple):
    checks: List[Callable[[Job], None]]
    """They come before the user's program."""
    run: Callable[[Job], None]
    deliver: Callable[[Job, Mapping[str, Path]], None]


def main(call: Call, folders: JobFolders) -> int:
    report = new_report(call, site_name())
    starter = chirp_contact(folders.start) if folders.in_pool else []
    with recording_failure(report):
        task = read_body(folders.take("task.json"))
        spec = read_spec(folders.take(call.jobs_file), call.job_id, task)
        steps = steps_for(task, spec)
        folders.take(sys.argv[0])
        job = new_job(call, folders, task, spec, folders.take("sandbox.tar.gz"), report)
        with repeating(LOG_CHECK_S, LogSaver(job.log, folders.result).save_if_due):
            attempt(job, steps)
        note_end(job)
        save_result(job, folders)
    _write_report(folders, {**report, "ended": time.time()})
    code: int = report["exit_code"]
    chirp_exit_code(starter, code)
    return (code & 0xFF) or int(code != 0)


def new_report(call: Call, site: Optional[str]) -> Dict[str, Any]:
    report = {"format": FORMAT, "retry": call.retry, "exit_code": 0, "started": time.time()}
    return {**report, "returned": [], "site": site}


def new_job(
    call: Call,
    folders: JobFolders,
    task: Dict[str, Any],
    spec: Dict[str, Any],
    sandbox: Path,
    report: Dict[str, Any],
) -> Job:
    return Job(
        task=task,
        spec=spec,
        retry=call.retry,
        round=call.round,
        sandbox=sandbox,
        folder=folders.folder,
        scratch=folders.scratch,
        found=folders.names(),
        variables=_variables(call, folders, task, report["site"]),
        program_variables={},
        log=Log(folders.scratch / "job_out.txt", task["max_log_kb"] * 1024),
        report=report,
        returned={},
        written={},
        continuations={},
        earlier={},
        peaks_kb=[],
        once=lambda job, set_up: set_up(job),
    )


def save_result(job: Job, folders: JobFolders) -> None:
    try:
        write_result(folders.result, job.log.so_far(), job.returned)
    except OSError as error:
        job.report["returned"] = []
        _free_disk_space(folders)
        write_result(folders.result, job.log.so_far(), {})
        raise Failure(INTERNAL, f"The job's files cannot be packed: {error}.") from None


def steps_for(task: Mapping[str, Any], spec: Mapping[str, Any]) -> Steps:
    """Import only the modules that this job needs. Do it now, because the wrapper's archive is moved next."""

    def load(module: str) -> Any:
        return __import__(module, globals(), level=1)

    checks = [load("shared_disk").enter] if task["shared_disk"] else []
    if spec["command"]:
        return Steps(checks, load("shell").run_command, return_outputs)
    if task["stageout"] and task["stageout"]["folder"] and spec["keep_outputs"]:
        checks.append(load("mounted").begin)
    if task["input_transfer"]:
        checks.append(load("chained").fetch_inputs)
    if task["merge"]:
        run = load("merge").run_merge
    else:
        run = load("cmssw").run_cmssw if task["cmssw"] else load("script").run_plain
    return Steps(checks, run, load("stageout").stage_out if task["stageout"] else return_outputs)


def _variables(
    call: Call, folders: JobFolders, task: Mapping[str, Any], site: Optional[str]
) -> Dict[str, str]:
    variables = {
        "CRAB_Id": call.job_id,
        "CRAB_Retry": call.crab_retry,
        "CRAB_Reqname": task["name"],
        "CRAB_JOB_JSON": folders.scratch / DESCRIPTION,
        "FRONTIER_ID": f"CRAB-{task['name']}",
        "SCRAM_ARCH": task["scram_arch"],
        "BEARER_TOKEN_FILE": token_file(task["token"], site, folders.start),
    }
    return {name: str(value) for name, value in variables.items() if value is not None}


def attempt(job: Job, steps: Steps) -> None:
    where = f"round {job.round}, retry {job.retry}, at {job.report['site']}"
    job.log.note(f"Job {job.id} of {job.task['name']}, {where}, with Python {sys.version.split()[0]}")
    with recording_failure(job.report), stoppable():
        for check in steps.checks:
            check(job)
        steps.run(job)
        if not job.spec["command"]:
            declared = declared_outputs(job)
            check_size(job.report)
            if job.spec["keep_outputs"]:
                steps.deliver(job, declared if job.task["transfer_outputs"] else {})


@contextlib.contextmanager
def repeating(interval_s: float, *calls: Callable[[], None]) -> Iterator[None]:
    """Make the calls again and again in a thread, until the block ends."""
    ended = threading.Event()

    def repeat() -> None:
        while not ended.wait(interval_s):
            for call in calls:
                call()

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        ended.set()
        thread.join()


def note_end(job: Job) -> None:
    verdict = job.report.get("message", "").partition("\n" + QUOTE_HEADING)[0]
    if job.report["exit_code"] == TERMINATED:
        job.log.note(
            f"{verdict} The task's status gives the reason, such as memory or time, and the exit code."
        )
    else:
        job.log.note(f"Exit code {job.report['exit_code']}. {verdict}".strip())


def _write_report(folders: JobFolders, report: Mapping[str, Any]) -> None:
    def write() -> None:
        with replacing(folders.report) as file:
            file.write(report_text(report))

    if not folders.in_pool:
        shutil.rmtree(folders.scratch, ignore_errors=True)
    try:
        write()
    except OSError:
        _free_disk_space(folders)
        write()


def _free_disk_space(folders: JobFolders) -> None:
    """Delete the user's files, so that the report and the result can be written on a full disk."""
    for path in folders.folder.entries():
        if path.name.startswith((RESERVED, "_condor_")):
            continue
        shutil.rmtree(path, ignore_errors=True)
        with contextlib.suppress(OSError):
            path.unlink()


@contextlib.contextmanager
def recording_failure(report: Dict[str, Any]) -> Iterator[None]:
    """Put an exception's exit code and message into the report, unless an earlier failure is there."""
    try:
        yield
    except Exception as error:
        if not isinstance(error, Failure):
            with contextlib.suppress(OSError):
                sys.excepthook(type(error), error, error.__traceback__)
            error = Failure(INTERNAL, f"The job wrapper failed: {type(error).__name__}: {error}")
        if not report["exit_code"]:
            report.update(exit_code=error.code, message=printable(str(error))[:MAX_MESSAGE])


CHIRP_TIMEOUT_S = 20


def _file_named_by(variable: str) -> str:
    try:
        return Path(os.environ[variable]).read_bytes().decode(errors="replace")
    except (KeyError, OSError):
        return ""


def site_name() -> Optional[str]:
    for line in _file_named_by("_CONDOR_MACHINE_AD").split("\n"):
        name, _, value = line.partition("=")
        if name.rstrip().lower() == "glidein_cmssite" and value.strip()[:1] == value.strip()[-1:] == '"':
            return value.strip()[1:-1]
    return None


def token_file(token: Optional[Mapping[str, Any]], site: Optional[str], start: Path) -> Optional[Path]:
    """Return the schedd's token, if it has come and this site is to use it."""
    if not token or not any(fnmatch.fnmatchcase(site or "", pattern) for pattern in token["sites"]):
        return None
    # In a container the variable may still name the folder as it is outside.
    folders = filter(None, (os.environ.get("_CONDOR_CREDS"), str(start / ".condor_creds")))
    paths = (Path(folder, f"{token['service']}.use") for folder in folders)
    return next((path for path in paths if os.path.isfile(path) and path.stat().st_size), None)


def chirp_contact(start: Path) -> List[str]:
    """Return the starter's host, port and cookie. They are read early, since a script may remove the file."""
    with contextlib.suppress(OSError, ValueError):
        text = _file_named_by("_CONDOR_CHIRP_CONFIG") or (start / ".chirp.config").read_bytes().decode()
        return text.split()
    return []


def chirp_exit_code(contact: List[str], code: int) -> None:
    """Put the full exit code into the job's ad, as condor_chirp would. Few containers have that program.

    Only monitoring reads it, so a failure is ignored.
    """
    with contextlib.suppress(OSError, ValueError):
        host, port, cookie = contact
        # For a host that is given as text, Python would load its codec for domain names.
        [(family, kind, _, _, address), *_] = socket.getaddrinfo(
            host.encode(), int(port), 0, socket.SOCK_STREAM
        )
        starter = socket.socket(family, kind)
        try:
            starter.settimeout(CHIRP_TIMEOUT_S)
            starter.connect(address)
            for request in (f"cookie {cookie}", f"set_job_attr_delayed Chirp_CRAB3_Job_ExitCode {code}"):
                starter.sendall(f"{request}\n".encode())
                starter.recv(64)
        finally:
            starter.close()
