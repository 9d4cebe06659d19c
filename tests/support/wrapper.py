"""Runs the real wrapper archive in a folder laid out as HTCondor would lay it out."""

import io
import os
import subprocess
import tarfile
import zipfile
from dataclasses import dataclass
from types import SimpleNamespace

import msgspec

from actions.dag.files import wrapper_archive
from actions.dag.task_json import task_description
from tests.support.old_python import old_python_folder
from worker.contracts.actions import Context
from worker.model.base import dump
from worker.model.job_report import JobReport
from worker.model.jobs import Attempt, JobSpec
from worker.model.record import Record, Round
from worker.model.request import Payload, Submitter, TaskRequest
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.testing import _InMemory

TASK = "261214_091502:alice_crab_skim"
ALICE = Submitter(name="alice")
SEVEN = JobSpec(id="7")


def request_for(user=ALICE, **parts):
    """Keywords are fields of the request or of its payload."""
    payload = {name: parts.pop(name) for name in Payload.__struct_fields__ if name in parts}
    return TaskRequest(name=TASK, user=user, payload=Payload(**payload), **parts)


def context_for(request, settings=None):
    """The context of an offline step, whose record lives in memory."""
    rounds = (Round(number=0, plan="0" * 64, size=1),)
    record = Record(name=request.name, user=request.user.name, created=0, expires=0, rounds=rounds)
    task = SimpleNamespace(record=record)
    task.update = lambda change: setattr(task, "record", change(task.record))
    services = Services(convert(settings or {}, Settings), offline=True)
    artifacts = _InMemory().of(TASK)
    return Context(request=request, task=task, artifacts=artifacts, services=services, log=None)


def task_file(context):
    return dump(task_description(context))


def tar_of(files):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        for name, content in files.items():
            data = content.encode() if isinstance(content, str) else content
            member = tarfile.TarInfo(name)
            member.size = len(data)
            tar.addfile(member, io.BytesIO(data))
    return packed.getvalue()


@dataclass
class Outcome:
    status: int
    report: Attempt
    result: dict[str, bytes]
    files: JobReport

    @property
    def log(self):
        return self.result["logs/job_out.txt"].decode(errors="replace")

    @property
    def outputs(self):
        prefix = "outputs/"
        return {
            name.removeprefix(prefix): data for name, data in self.result.items() if name.startswith(prefix)
        }


class Slot:
    """An execute folder with the inputs of one job."""

    def __init__(self, folder, request, files=None, job=SEVEN, settings=None):
        self.folder = folder
        self.job_id = job.id
        folder.mkdir(exist_ok=True)
        (folder / "wrapper.pyz").write_bytes(wrapper_archive(with_bytecode=True))
        (folder / "wrapper.pyz").chmod(0o755)
        (folder / "task.json").write_bytes(task_file(context_for(request, settings)))
        (folder / "jobs.json").write_bytes(dump([JobSpec(id="6"), job]))
        (folder / ".machine.ad").write_text('Arch = "X86_64"\nGLIDEIN_CMSSite = "T3_XX_Test"\n')
        if files is not None:
            (folder / "sandbox.tar.gz").write_bytes(tar_of(files))

    def start(self, **environment):
        """WRAPPER_PYTHON names the folder of another python3 to try than the oldest that must work."""
        python = os.environ.get("WRAPPER_PYTHON") or old_python_folder()
        return subprocess.Popen(
            ["./wrapper.pyz", self.job_id, "1", "2", "jobs.json", "4"],
            cwd=self.folder,
            env={
                "PATH": f"{python}:/usr/bin:/bin",
                "_CONDOR_MACHINE_AD": str(self.folder / ".machine.ad"),
                **environment,
            },
        )

    def finish(self, process):
        """Also checks what must hold for every job."""
        status = process.wait(120)
        report_file = self.folder / f".crab_wrapper/report.{self.job_id}.1.json"
        result_file = self.folder / f".crab_wrapper/result.{self.job_id}.1.zip"
        assert not report_file.is_symlink() and not result_file.is_symlink()
        report = msgspec.json.decode(report_file.read_bytes(), type=Attempt)
        assert (status == 0) == (report.exit_code == 0)
        with zipfile.ZipFile(result_file) as result:
            returned = {name: result.read(name) for name in result.namelist()}
        return Outcome(
            status, report, returned, msgspec.json.decode(report_file.read_bytes(), type=JobReport)
        )

    def run(self, **environment):
        return self.finish(self.start(**environment))
