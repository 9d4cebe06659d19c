"""What the wrapper knows of its job, such as which files were there before the user's program ran."""

import os
import time

from .failure import INTERNAL, Failure
from .light import (
    Any,
    Callable,
    Dict,
    FrozenSet,
    Iterable,
    List,
    Mapping,
    NamedTuple,
    Tuple,
    contextlib,
)
from .log import Log, from_json, to_json
from .paths import Path

FORMAT = 1
DESCRIPTION = "job.json"

SetUp = Callable[["Job"], Dict[str, str]]
"""Fills the job's folder with what is the same for every job. Returns the release's environment, if any."""


class Job(NamedTuple):
    task: Dict[str, Any]
    """The body of task.json."""
    spec: Dict[str, Any]
    """The JobSpec, with every field."""
    retry: int
    round: int
    sandbox: Path
    folder: Path
    """Where the user's program runs."""
    scratch: Path
    """The wrapper's own folder."""
    found: FrozenSet[str]
    """What HTCondor had put in the job's folder."""
    variables: Dict[str, str]
    """Added to the node's environment."""
    program_variables: Dict[str, str]
    """Added for the user's program alone. They could break the commands that copy its outputs."""
    log: Log
    report: Dict[str, Any]
    """Filled in as the job goes, so that a failure keeps what was measured before it."""
    returned: Dict[str, Path]
    """The files that go back through the schedd beside the log, by their name in the result."""
    written: Dict[str, Dict[str, Any]]
    """What cmsRun's report says of each declared output, by its name: fields of an OutputFile."""
    continuations: Dict[str, str]
    """The files that an output module went on to at its maxSize, each with its declared output's name."""
    earlier: Dict[Path, Tuple[int, ...]]
    """The inode, mtime and size of possible outputs and reports that existed before the program ran."""
    peaks_kb: List[int]
    """The memory of each program that has ended."""
    once: Callable[["Job", SetUp], Dict[str, str]]
    """Calls the function, or does what it did for an earlier job of the slot."""

    @property
    def id(self) -> str:
        return str(self.spec["id"])

    def kind_of(self, output: str) -> str:
        return str(self.task["kinds"][self.continuations.get(output, output)])

    def environment(self) -> Dict[str, str]:
        # Buffered output would be lost in a crash, and would reach the log after the traceback.
        usual = {"PATH": os.defpath.lstrip(":"), "PYTHONUNBUFFERED": "1"}
        folder = str(self.folder)
        ours = {"PWD": folder, "JOBSTARTDIR": folder, "HOME": os.environ.get("HOME") or folder}
        return {**usual, **os.environ, **ours, **self.variables}

    def program_environment(self) -> Dict[str, str]:
        return {**self.environment(), **self.program_variables}

    def add_file(self, name: str, content: bytes) -> None:
        """Put a file in the job's folder, unless the user has one of that name."""
        if not os.path.lexists(self.folder / name):
            (self.folder / name).write_bytes(content)

    def write_description(self) -> None:
        content = to_json({**self.spec, "task": self.task["name"], "round": self.round, "retry": self.retry})
        (self.scratch / DESCRIPTION).write_bytes(content)
        self.add_file(DESCRIPTION, content)


def read_body(path: Path) -> Any:
    envelope = from_json(path.read_bytes())
    if envelope["format"] > FORMAT:
        raise Failure(INTERNAL, f"{path.name} is in format {envelope['format']}, too new for this wrapper.")
    return envelope["body"]


def read_spec(jobs_file: Path, job_id: str, task: Dict[str, Any]) -> Dict[str, Any]:
    """Return one job of the file, with the defaults that the file leaves out."""
    stored = next((job for job in read_body(jobs_file) if job["id"] == job_id), None)
    if stored is None:
        raise Failure(INTERNAL, f"{jobs_file.name} does not describe job {job_id}.")
    return with_defaults(stored, task)


def with_defaults(stored: Mapping[str, Any], task: Mapping[str, Any]) -> Dict[str, Any]:
    spec = {"id": stored["id"], **task["job_defaults"], **stored}
    for name, defaults in task["part_defaults"].items():
        if spec[name] is not None:
            spec[name] = {**defaults, **spec[name]}
    return spec


TICK_NS = 2 * 10**9
"""The coarsest resolution of file times in any file system."""


def note_earlier(job: Job, paths: Iterable[Path]) -> None:
    """Note the state of these files, just before the program starts. A folder stands for all its files."""
    for top in paths:
        if top.is_dir():
            job.earlier[_real_path(top)] = ()
        for path in files_in(top):
            found, past = path.stat(), int(time.time() * 1e9) - TICK_NS
            # Backdate a recent file. Otherwise its mtime might not change if the program rewrote it at once.
            if found.st_mtime_ns > past and job.folder.resolve() in path.resolve().parents:
                with contextlib.suppress(OSError):
                    os.utime(str(path), ns=(found.st_atime_ns, past))
            job.earlier[_real_path(path)] = _stamp(path)


def files_in(top: Path) -> List[Path]:
    within = [Path(folder, name) for folder, _, names in os.walk(top) for name in names]
    return [path for path in within or [top] if path.is_file()]


def was_there(job: Job, path: Path) -> bool:
    return _real_path(path) in job.earlier


def is_new(job: Job, path: Path) -> bool:
    """Whether this is a file that the program has made or changed."""
    return path.is_file() and job.earlier.get(_real_path(path)) != _stamp(path)


def _real_path(path: Path) -> Path:
    return path.parent.resolve() / path.name


def _stamp(path: Path) -> Tuple[int, ...]:
    found = path.stat()
    return found.st_ino, found.st_mtime_ns, found.st_size
