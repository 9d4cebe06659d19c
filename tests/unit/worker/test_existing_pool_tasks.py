"""What a task means on an existing pool: the pool's rules count, and jobs get the user's Python and files."""

import subprocess
import sys
import tarfile
from contextlib import contextmanager

import classad2
import pytest

from actions.runtime.judge import Policy, judge, read_events
from tests.support.placing import slot, verdicts
from tests.support.service import as_variables, write_task
from tests.support.task_files import read_with_paths
from tests.support.wrapper import Slot
from worker.cli.multicrab import STAND_INS
from worker.engine.admission import admitted
from worker.errors import Refuse
from worker.model.base import DAY, replace
from worker.model.jobs import JobSpec
from worker.planning import dry_run, scratch_artifacts
from worker.settings import Settings
from worker.settings.loading import load_settings

EXISTING = {"pool": "existing"}
NO_PYTHON = {"sharedDisk": False}


@pytest.fixture
def settings(tmp_path):
    return lambda **more: load_settings(as_variables({"home": str(tmp_path / "home"), **EXISTING, **more}))


@contextmanager
def planned(file, settings):
    with scratch_artifacts() as (artifacts, _):
        yield dry_run(read_with_paths(file, settings, artifacts)[0], settings, artifacts)


def described(file, settings):
    """Return the request, the jobs' submit commands with names in lower case, and the warnings."""
    with planned(file, settings) as context, context.artifacts.open(context.round.bundle) as packed:
        with tarfile.open(fileobj=packed) as bundle:
            text = bundle.extractfile("Job.submit").read().decode().partition("\nif $(retry)")[0]
        lines = (line.partition(" = ") for line in text.splitlines())
        return context.request, {name.lower(): value for name, _, value in lines}, context.record.warnings


def removes(commands, **ad):
    job = classad2.ClassAd({"EnteredCurrentStatus": 1, "RequestMemory": 200, "DiskUsage": 1, **ad})
    job["Remove"] = classad2.ExprTree(commands["periodic_remove"])
    return job.eval("Remove")


def test_nothing_of_the_grid_limits_a_job(tmp_path, settings):
    job = {"maxMemoryMB": 64000, "numCores": 2}
    site = {"whitelist": ["T2_CH_CERN", "T2_DE_*"], "storageSite": "T2_CH_CERN", **NO_PYTHON}
    file = write_task(tmp_path, JobType=job | {"outputFiles": ["out"]}, Site=site)
    _, commands, warnings = described(file, settings())
    assert (commands["request_memory"], commands["requirements"]) == ("64000", "true")
    assert not [name for name in commands if "accounting" in name or "walltime" in name or "desired_" in name]
    assert len(warnings) == 2 and all("T2_CH_CERN" in warning for warning in warnings)
    assert not removes(commands, JobStatus=2, MemoryUsage=900, DiskUsage=10**9)
    assert not removes(commands, JobStatus=5, HoldReasonCode=1)
    assert not removes(commands, JobStatus=5, HoldReasonCode=26, MemoryUsage=100)
    assert removes(commands, JobStatus=5, HoldReasonCode=26, MemoryUsage=900), "to run with more memory"
    assert removes(commands, JobStatus=5, HoldReasonCode=12), "a failed transfer is retried"


def test_a_run_time_counts_only_if_the_task_gives_one(tmp_path, settings):
    file = write_task(tmp_path, JobType={"maxJobRuntimeMin": 5000}, Site=NO_PYTHON)
    _, commands, warnings = described(file, settings())
    assert (commands["my.maxwalltimeminsrun"], warnings) == ("5000", ())
    assert described(write_task(tmp_path), Settings())[1]["my.maxwalltimeminsrun"] == "1250"


def test_a_jdl_job_needs_no_slot_of_the_grid(tmp_path, settings):
    (tmp_path / "job.jdl").write_text('Executable = "true"; Site = "T2_CH_CERN"; Tags = {"SSD"};')
    _, commands, _ = described(tmp_path / "job.jdl", settings(task_defaults={"shared_disk": False}))
    assert commands["requirements"] == "true" and "my.maxwalltimeminsrun" not in commands


def test_a_task_overrides_the_defaults_name_by_name(tmp_path, settings):
    defaults = {
        "ads": {"JobFlavour": "espresso", "WantOS": "el9", "Note": 'a "b" $(HOME)'},
        "extra_jdl": ["accounting_group = group_cms", "+RequestRuntime = 60"],
        "container_image": "/cvmfs/images/el9.sif",
    }
    file = write_task(tmp_path, Ads={"requestruntime": 7}, Debug={"extraJDL": ['+jobflavour = "workday"']})
    request, commands, warnings = described(file, settings(task_defaults=defaults))
    expected = {
        **{"my.jobflavour": '"workday"', "my.wantos": '"el9"', "my.requestruntime": "7"},
        **{"my.note": r'"a \"b\" $(DOLLAR)(HOME)"', "accounting_group": "group_cms"},
        **{"container_image": "/cvmfs/images/el9.sif", "transfer_container": "false"},
    }
    assert {name: commands[name] for name in expected} == expected and not warnings
    assert request.shared_disk.python is None, "the container has its own"
    offers = [slot("A", start="true"), slot("B", start="true", HasContainer="true", HasSIF="true")]
    assert {site: one.fits for site, one in verdicts(offers, request, settings()).items()} == {
        "A": False,
        "B": True,
    }
    bare = write_task(tmp_path, JobType={"containerImage": "none"}, Site=NO_PYTHON)
    assert "container_image" not in described(bare, settings(task_defaults=defaults))[1]


@pytest.mark.parametrize(
    ("sections", "words"),
    [
        ({"JobType": {"containerImage": "/a.sif\ngetenv = true"}}, "containerImage"),
        ({"JobType": {"containerImage": "/$ENV(HOME)/a.sif"}}, "containerImage"),
        ({"JobType": {"containerImage": "a.sif"}}, "must begin with /"),
        ({"Debug": {"extraJDL": ["getenv = true"]}}, "getenv is not among"),
        ({"Debug": {"extraJDL": ['+WantOS = "$ENV(HOME)"']}}, "macro"),
        ({"Debug": {"extraJDL": ["accounting_group = $ENV(HOME)"]}}, "macro"),
    ],
)
def test_a_task_cannot_read_the_workers_environment(tmp_path, settings, sections, words):
    with pytest.raises(Refuse, match=words):
        described(write_task(tmp_path, **sections), settings())


def test_a_shared_service_offers_none_of_it(tmp_path, settings):
    shared, file = Settings(collector="collector.invalid"), write_task(tmp_path)
    assert described(file, shared)[0].shared_disk is None
    request = described(file, settings())[0]
    with pytest.raises(Refuse, match="this is a shared service"):
        admitted(request, shared)
    with pytest.raises(Refuse, match="this is a shared service"):
        admitted(replace(request, origin="crabserver"), settings())
    for sections in ({"JobType": {"containerImage": "/a.sif"}}, {"Ads": {"WantOS": "el9"}}):
        with pytest.raises(Refuse):
            described(write_task(tmp_path, **sections), shared)


@pytest.mark.slow
def test_a_job_gets_the_python_and_files_of_the_submitter_or_names_them(tmp_path, settings, monkeypatch):
    venv, task = tmp_path / "my env", tmp_path / "task"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    next(venv.glob("lib/*/site-packages")).joinpath("mine.py").write_text("print('imported')")
    monkeypatch.setenv("VIRTUAL_ENV", str(venv))
    monkeypatch.setenv("SECRET", "of the shell")
    job = {"pluginName": "Analysis", "scriptArgs": [f"weights={task}/weights"]}
    data = {"splitting": "FileBased", "userInputFiles": ["a.root"]}
    file = write_task(task, JobType=job, Data=data)
    for name in ("a.root", "weights"):
        (task / name).touch()
    request = described(file, settings())[0]
    monkeypatch.delenv("VIRTUAL_ENV")
    assert request.data.user_files == (f"{task}/a.root",) and "of the shell" not in repr(request)

    def run(name, request=request, **node):
        spec = JobSpec(id="7", files=(f"file:{task}/a.root",))
        return Slot(tmp_path / name, request, {"job.sh": "python -c 'import mine'"}, spec, EXISTING).run(
            **node
        )

    assert "imported" in run("sees all").log
    other = replace(request.shared_disk, python=replace(request.shared_disk.python, version="3.1"))
    assert "the task came from 3.1" in run("version", replace(request, shared_disk=other)).report.message
    same = {"PATH": f"{venv}/bin:/usr/bin:/bin"}  # the wrapper runs on the task's Python
    assert "imported" in run("same", **same).log
    assert "came from 3.1" in run("same, version", replace(request, shared_disk=other), **same).report.message
    assert "cannot run" in run("same, home", PYTHONHOME="/nowhere", **same).report.message
    for gone in (task / "weights", task / "a.root", venv):
        gone.rename(gone.with_suffix(".moved"))
        outcome = run(f"lacks {gone.name}")
        assert outcome.report.exit_code == 10044 and "Running" not in outcome.log
        assert f"does not see {gone}" in outcome.report.message
    assert 10044 in settings().jobs.retry_exit_codes


def test_a_collected_dag_does_not_stay_for_the_tasks_whole_year(tmp_path, settings):
    with planned(write_task(tmp_path, Site=NO_PYTHON), settings()) as context:
        lines = context.artifacts.get(context.round.description).decode().splitlines()
    commands = {name: value for name, _, value in (line.partition(" = ") for line in lines)}
    end = int(context.record.expires)
    old = {"JobStatus": 5, "QDate": int(context.record.created) - 31 * DAY, "CRAB_TaskEndTime": end}
    assert removes(commands, **old, CRAB_RoundCollected=True) and not removes(commands, **old)


def test_a_job_that_the_pool_removes_fails_with_the_pools_reason():
    log = "009 (7.000.000) 2026-12-14 09:15:02 Job was aborted.\n\tOver the time of its flavour\n...\n"
    verdict, attempt = judge(read_events(log.splitlines(keepends=True))[0][0], None, Policy())
    assert (verdict, attempt["message"]) == ("failed", "Removed from the queue: Over the time of its flavour")


def test_a_job_does_not_get_the_stand_ins_for_crabs_modules(tmp_path, settings, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{STAND_INS}:{tmp_path}")
    python = described(write_task(tmp_path), settings())[0].shared_disk.python
    assert python.variables["PYTHONPATH"] == str(tmp_path)
