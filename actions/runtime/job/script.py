"""Runs the task's script, even if it has CRLF line ends, a byte-order mark or no #! line."""

import codecs
import os
import stat

from .failure import BAD_REPORT, CANNOT_EXECUTE, NO_EXECUTABLE, Failure
from .job import Job, is_new, note_earlier
from .light import List, Mapping, Sequence
from .paths import Path
from .process import failed, measured, run
from .report import PROGRESS_NAME, REPORT_NAME, list_inputs, read_framework_report, read_progress
from .sandbox import unpack_sandbox, write_crab_files


def run_plain(job: Job) -> None:
    """Run the script of a task that has no CMSSW release."""
    if not job.task["script"]:
        raise Failure(NO_EXECUTABLE, "The task has neither a script nor a CMSSW release.")
    unpack_sandbox(job)
    status = run_script(job, job.program_environment())
    if status:
        raise failed(job, job.task["script"], status)
    read_own_reports(job)


def read_own_reports(job: Job) -> None:
    """Read FrameworkJobReport.xml and progress.json. Without a CMSSW release, both are optional."""
    if is_new(job, job.folder / REPORT_NAME):
        try:
            read_framework_report(job)
        except ValueError as error:
            raise Failure(BAD_REPORT, str(error)) from None
    read_progress(job)
    list_inputs(job)


def run_program(job: Job, command: Sequence[str], environment: Mapping[str, str]) -> int:
    """Run the user's script, or cmsRun."""
    outputs = [job.folder / name for name in (REPORT_NAME, PROGRESS_NAME, *job.task["outputs"])]
    note_earlier(job, outputs)
    with measured(job):
        return run(job, command, environment, outputs=lambda: outputs)


def run_script(job: Job, environment: Mapping[str, str], prefix: Sequence[str] = ()) -> int:
    script = job.folder / job.task["script"]
    if not script.is_file():
        raise Failure(NO_EXECUTABLE, f"The script {job.task['script']} is not in the sandbox.")
    write_crab_files(job)
    return run_program(job, [*prefix, *launcher(script), job.id, *job.task["script_args"]], environment)


def launcher(program: Path) -> List[str]:
    """Make one of the user's files runnable, and return the words that run it."""
    os.chmod(program, program.stat().st_mode | stat.S_IRWXU)
    with program.open("rb") as file:
        start = file.read(4096)
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise Failure(CANNOT_EXECUTE, f"{program.name} is saved as UTF-16; save it as UTF-8.")
    if b"\0" in start:
        return [str(program)]
    text = _cleaned(program)
    if not text.startswith(b"#!"):
        return ["python3" if program.suffix.lower() == ".py" else "bash", str(program)]
    interpreter = [os.fsdecode(word) for word in text.split(b"\n", 1)[0][2:].split()[:1]]
    if interpreter and not (program.parent / interpreter[0]).exists():
        raise Failure(
            NO_EXECUTABLE, f"The first line of {program.name} names {interpreter[0]}, which this node lacks."
        )
    return [str(program)]


def _cleaned(program: Path) -> bytes:
    """Remove a byte-order mark, carriage returns, and blank space before #!. Return the new content."""
    saved = program.read_bytes()
    if b"\0" in saved:
        return saved  # a script with an archive at its end
    text = saved[len(codecs.BOM_UTF8) :] if saved.startswith(codecs.BOM_UTF8) else saved
    text = text.replace(b"\r\n", b"\n")
    if b"\n" not in text:
        text = text.replace(b"\r", b"\n")
    if text.lstrip().startswith(b"#!"):
        text = text.lstrip()
    if text != saved:
        program.write_bytes(text)
    return text
