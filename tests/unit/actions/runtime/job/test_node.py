"""What the wrapper needs of a node, and what a job finds there."""

import itertools
import json
import os
import platform
import shutil
import subprocess
import sys
import zipfile

import pytest

from tests.support.old_python import old_python_folder
from tests.support.waiting import eventually
from tests.support.wrapper import SEVEN, TASK, Slot, request_for, tar_of
from worker.model.jobs import JobSpec

pytestmark = pytest.mark.slow


@pytest.fixture
def slot(tmp_path):
    numbers = itertools.count()

    def make(text, files=None, job=SEVEN, settings=None, **parts):
        request = request_for(**{"script": "run.sh", "output_files": ("out",), **parts})
        return Slot(
            tmp_path / f"slot {next(numbers)}",
            request,
            {request.payload.script: text, **(files or {})},
            job,
            settings,
        )

    return make


def variables(outcome):
    return dict(line.split("=", 1) for line in outcome.outputs["out_7"].decode().splitlines())


def program(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


@pytest.fixture
def bare_path(tmp_path):
    """The programs of a node whose own python3 is of no use."""
    program(tmp_path / "bin/python3", "exit 1")
    for name in ("bash", "env", "mkdir", "uname"):
        (tmp_path / "bin" / name).symlink_to(shutil.which(name))
    return tmp_path / "bin"


def test_the_tests_run_the_wrapper_on_a_real_python_3_6(slot, monkeypatch):
    monkeypatch.delenv("WRAPPER_PYTHON", raising=False)
    assert "with Python 3.6." in slot("touch out").run().log


def test_a_python_with_a_version_in_its_name_will_do(slot, bare_path):
    (bare_path / "python3.12").symlink_to(sys.executable)
    assert slot(": >out").run(PATH=str(bare_path)).status == 0


@pytest.mark.parametrize(
    ("variable", "below", "system", "libraries"),
    [
        ("VO_CMS_SW_DIR", "", "rhel6", {}),
        ("OSG_APP", "cmssoft/cms", "any", {"LD_LIBRARY_PATH": "/the job's"}),
        ("CVMFS", "", "rhel6", {"LD_LIBRARY_PATH": ""}),
    ],
)
def test_cmss_own_python_is_used_and_leaves_no_trace(
    slot, tmp_path, bare_path, variable, below, system, libraries
):
    software = tmp_path / "cms software"
    for name, works in (("rhel5", False), ("rhel6", True)):
        root = software / below / f"COMP/{name}_{platform.machine()}/external/python3/3.8.2-comp"
        program(root / "etc/profile.d/init.sh", "echo hello; export LD_LIBRARY_PATH=/comp PYTHONPATH=/comp")
        needs_its_libraries = f'[ "$LD_LIBRARY_PATH" = /comp ] && exec {old_python_folder()}/python3 "$@"'
        program(root / "bin/python3", needs_its_libraries if works else "exit 127")
    given = {"PATH": str(bare_path), "REQUIRED_OS": system, variable: str(software), **libraries}
    seen = variables(slot("env >out").run(**given))
    assert seen.items() >= given.items() and "/comp" not in "".join(seen.values())
    assert {name for name in seen if "LIBRARY" in name} == set(libraries)


def test_a_node_without_any_python_says_so(slot, bare_path):
    outcome = slot("true").run(PATH=str(bare_path))
    assert (outcome.report.exit_code, outcome.status, outcome.result) == (10043, 10043 % 256, {})
    assert "no Python 3.6" in outcome.report.message


def test_a_job_has_crabs_variables_and_runs_where_it_was_started(slot):
    job = slot("env >out; echo HERE=$(pwd -P) >>out", scram_arch="slc7_amd64_gcc700")
    seen = variables(job.run(HOME="", PYTHONHOME="/not/for/the/wrapper"))
    assert {seen[name] for name in ("HERE", "PWD", "HOME", "JOBSTARTDIR")} == {str(job.folder)}
    expected = {"CRAB_Id": "7", "CRAB_Retry": "4", "CRAB_Reqname": TASK, "FRONTIER_ID": f"CRAB-{TASK}"}
    assert seen.items() >= {**expected, "SCRAM_ARCH": "slc7_amd64_gcc700"}.items()
    assert seen["PYTHONHOME"] == "/not/for/the/wrapper" and "BEARER_TOKEN_FILE" not in seen


def test_a_script_reads_its_work_from_crabs_files(slot):
    script = """
tar xzf input_files.tar.gz; tar xzf run_and_lumis.tar.gz
cat job_input_file_list_$CRAB_Id.txt <(echo) job_lumis_$CRAB_Id.json <(echo) input_args.json <(echo) >out
tar tf sandbox.tar.gz >>out
env -i bash -c '. ./startup_environment.sh; echo "$ODD"' >>out
echo said
"""
    job = JobSpec(id="7", files=("/store/a.root", "/store/b.root"), lumis={5: [(1, 3)]})
    outputs = slot(script, job=job, output_files=("out", "cmsRun-stdout.log")).run(ODD="it's $(a)").outputs
    files, lumis, arguments, *rest = outputs["out_7"].decode().splitlines()
    assert (files, lumis) == ('["/store/a.root", "/store/b.root"]', '{"5": [[1, 3]]}')
    (arguments,) = json.loads(arguments)
    assert arguments.items() >= {"CRAB_Id": "7", "firstEvent": "None", "scriptExe": "run.sh"}.items()
    assert rest == ["run.sh", "it's $(a)"] and b"\nsaid\n" in outputs["cmsRun-stdout_7.log"]


def test_the_users_files_may_have_any_of_the_wrappers_names(slot):
    names = [
        *("task.json", "jobs.json", "job.json", "wrapper.pyz", "sandbox.tar.gz", "report.7.1.json"),
        *("result.7.1.zip", "job_out.txt", "input_args.json", "progress.json", "json.py", "user_proxy"),
    ]
    files = {**{name: f"my {name}" for name in names}, ".crab_proxy": "mine"}
    names.remove("progress.json")
    script = f'cp "$CRAB_JOB_JSON" out; touch {" ".join(names)}'
    job = slot(script, files, output_files=("out", *names))
    (job.folder / ".crab_proxy").write_text("the proxy")
    outcome = job.run(PYTHONPATH=".")
    outputs = outcome.outputs
    assert json.loads(outputs.pop("out_7"))["task"] == TASK
    assert sorted(outputs.values()) == sorted(f"my {name}".encode() for name in names)
    assert (job.folder / ".crab_proxy").read_text() == "the proxy" and ".crab_proxy is not" in outcome.log


@pytest.mark.parametrize("name", ["old.tgz", "old.tar.Z"])
def test_an_archive_replaces_neither_the_script_nor_another_input(slot, tmp_path, name):
    packed = tar_of({"./run.sh": "echo old >out", "d/card": "old ", "d/more": "more"})
    # Python cannot read this format. For it, tar calls a program, which here only takes the mark off.
    program(tmp_path / "bin/compress", "tail -c +3 | gzip -d")
    files = {name: b"\x1f\x9d" + packed if name.endswith("Z") else packed, "d/card": "new "}
    path = f"{tmp_path}/bin:{old_python_folder()}:/usr/bin:/bin"
    assert slot("cat d/card d/more >out", files).run(PATH=path).outputs == {"out_7": b"new more"}


def test_names_need_not_be_ascii_on_a_node_without_a_locale(slot):
    text = "cat données >résultat; grep -c 'u00e9' job.json; echo 'fini ✓'; exit $2"
    job = JobSpec(id="7", files=("/store/é.root",))
    parts = {"script": "démo.sh", "output_files": ("résultat",), "job": job}
    outcome = slot(text, {"données": "x"}, script_args=("0",), **parts).run()
    assert outcome.outputs == {"résultat_7": b"x"} and "démo.sh' 7 0\n1\n" in outcome.log
    message = slot(text, script_args=("3",), **parts).run().report.message
    assert message.startswith("démo.sh ended") and message.endswith("fini ✓")


@pytest.mark.parametrize(
    ("settings", "token", "exported"),
    [
        ({"token_service": "cms_crab"}, "secret", True),
        ({"token_service": "cms_crab", "token_sites": ["T2_*", "T3_XX_*"]}, "secret", True),
        ({"token_service": "cms_crab", "token_sites": ["T2_*"]}, "secret", False),
        ({"token_service": "cms_crab"}, "", False),
        ({}, "secret", False),
    ],
)
def test_the_schedds_token_is_named_where_the_settings_say(slot, settings, token, exported):
    job = slot("env >out", settings={"jobs": settings})
    (job.folder / ".condor_creds").mkdir()
    (job.folder / ".condor_creds/cms_crab.use").write_text(token)
    seen = variables(job.run(_CONDOR_CREDS="/outside/the/container"))
    assert seen.get("BEARER_TOKEN_FILE") == (f"{job.folder}/.condor_creds/cms_crab.use" if exported else None)


def test_a_wrapper_that_is_killed_outright_has_saved_its_log(slot):
    job = slot("echo so far; while kill -0 $PPID; do sleep 0.1; done")
    result = job.folder / ".crab_wrapper/result.7.1.zip"

    def saved():
        with zipfile.ZipFile(result) as archive:
            return any(b"\nso far\n" in archive.read(name) for name in archive.namelist())

    with job.start() as process:
        try:
            eventually(lambda: zipfile.is_zipfile(result) and saved())
        finally:
            process.kill()
    assert saved()


def test_a_run_by_hand_leaves_only_its_report_and_its_result(slot):
    job = slot("echo $CRAB_Retry >out; touch litter")
    before = set(os.listdir(job.folder))
    for python in (sys.executable, old_python_folder() / "python3"):
        subprocess.run([python, "wrapper.pyz", "7", "1", "0", "jobs.json"], cwd=job.folder, check=True)
        assert set(os.listdir(job.folder)) == before | {"report.7.1.json", "result.7.1.zip"}
        assert zipfile.ZipFile(job.folder / "result.7.1.zip").read("outputs/out_7") == b"1\n"
