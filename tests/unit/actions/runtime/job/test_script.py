"""The wrapper with a plain script."""

import ast
import codecs
import io
import json
import sys
import time
import zipfile
from pathlib import Path

import psutil
import pytest

from actions.dag.files import wrapper_archive
from actions.runtime.job.outputs import numbered
from tests.support.waiting import eventually
from tests.support.wrapper import SEVEN, TASK, Slot, context_for, request_for, tar_of, task_file
from worker.errors import Refuse
from worker.model.jobs import JobSpec, Resources

pytestmark = pytest.mark.slow


@pytest.fixture
def slot(tmp_path):
    def make(text, script="run.sh", files=None, job=SEVEN, settings=None, **parts):
        request = request_for(script=script, **parts)
        return Slot(tmp_path / "a slot", request, {script: text, **(files or {})}, job, settings)

    return make


def gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_the_wrapper_is_python_3_6_with_only_the_standard_library():
    archive = zipfile.ZipFile(io.BytesIO(wrapper_archive()))
    imported = set()
    for name in archive.namelist():
        module = ast.parse(archive.read(name), feature_version=(3, 6))
        # That one is a program of its own, for the user's Python.
        for node in () if name == "job/merge_root.py" else ast.walk(module):
            if isinstance(node, ast.Import):
                imported |= {alias.name.split(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.split(".")[0])
    assert "job/main.py" in archive.namelist()
    assert imported - (sys.stdlib_module_names - {"tomllib"}) == {"job", "wrapper"}
    assert wrapper_archive.__wrapped__() == wrapper_archive()
    assert {member.date_time for member in archive.infolist()} == {(1980, 1, 1, 0, 0, 0)}


def test_a_plain_script_loads_no_large_module(slot, tmp_path):
    job = slot("echo hello | tee out", output_files=("out",))
    (tmp_path / "python3").write_text(
        f'#!/bin/sh\nexec {sys.executable} -X importtime "$@" 2>{tmp_path}/loaded'
    )
    (tmp_path / "python3").chmod(0o755)
    assert job.run(PATH=f"{tmp_path}:/usr/bin:/bin").outputs == {"out_7": b"hello\n"}
    loaded = set((tmp_path / "loaded").read_text().split())
    # Each of the others that the wrapper can use, such as json, pathlib and tarfile, loads one of these.
    assert "job.sandbox" in loaded and not loaded & {"re", "enum", "collections", "threading"}


@pytest.mark.parametrize("python", ["", str(Path(sys.executable).parent)], ids=["oldest", "ours"])
def test_a_script_gets_its_arguments_and_its_job_and_is_measured(slot, monkeypatch, python):
    monkeypatch.setenv("WRAPPER_PYTHON", python)
    script = """
import json, os, sys, time
ballast = bytearray(b"x") * (80 << 20)
while time.process_time() < 0.2: pass
json.dump({"argv": [os.fsencode(word).decode() for word in sys.argv[1:]],
           "job": json.load(open("job.json")), "model": open("model").read()},
          open("mass.json", "w"))
json.dump({"events": 12, "lumis": {"355100": [[1, 4]]}}, open("progress.json", "w"))
print("done")
"""
    arguments = ("a b", "$(touch x); `id`", "é\n'\"", "")
    job = JobSpec(id="7", files=("/store/a.root",), lumis={355100: [(1, 9)]}, resources=Resources(cores=2))
    before = time.time()
    outcome = slot(
        script, "run.py", {"model": "m"}, job, script_args=arguments, output_files=("mass.json",)
    ).run()
    seen = json.loads(outcome.outputs["mass_7.json"])
    assert seen["argv"] == ["7", *arguments] and seen["model"] == "m"
    assert set(seen["job"]) == {*JobSpec.__struct_fields__, "task", "round", "retry"}
    expected = {"task": TASK, "round": 2, "retry": 1, "parents": [], "events": None, "keep_outputs": True}
    assert seen["job"].items() >= {**expected, "lumis": {"355100": [[1, 9]]}}.items()
    assert seen["job"]["resources"].items() >= {"cores": 2, "memory_mb": 2000}.items()
    report = outcome.report
    assert (report.exit_code, report.site, report.retry) == (0, "T3_XX_Test", 1)
    assert (report.events, report.lumis) == (12, {355100: [(1, 4)]})
    assert report.output_bytes == len(outcome.outputs["mass_7.json"])
    assert report.memory_mb > 80 and report.cpu_user_s + report.cpu_system_s >= 0.19
    assert before <= report.started < report.ended and report.wall_s >= 0.19
    assert "\ndone\n" in outcome.log


SH = 'if true; then\n  echo "job $1" > out\nfi\n'
PY = 'import sys\nopen("out", "w").write(f"job {sys.argv[1]}\\n")\n'


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.sh", codecs.BOM_UTF8 + f"#!/bin/bash\n{SH}".replace("\n", "\r\n").encode()),
        ("a.sh", SH.replace("\n", "\r\n")),
        ("a.sh", "#!/bin/sh\n" + SH.replace("\n", "\r\n")),
        ("a.sh", f"#!/bin/sh\n{SH}".replace("\n", "\r")),
        ("-a b", SH),
        ("a", f"\n\n#! /usr/bin/env python3 \n{PY}"),
        ("A.PY", codecs.BOM_UTF8 + PY.replace("\n", "\r\n").encode()),
        ("a.py", f"#!/usr/bin/env python3\n{PY}".replace("\n", "\r\n")),
    ],
    ids=["bom-crlf", "crlf", "mixed", "cr", "odd-name", "blank-lines", "bare-python", "crlf-python"],
)
def test_a_script_runs_however_it_was_saved(slot, name, text):
    assert slot(text, name, output_files=("out",)).run().outputs == {"out_7": b"job 7\n"}


def test_a_compiled_program_is_left_as_it_is(slot):
    assert "\n7 x\n" in slot(Path("/bin/echo").read_bytes(), "echo", script_args=("x",)).run().log


@pytest.mark.parametrize(
    ("text", "code", "words"),
    [
        ("touch out; echo one; printf '\\033[31mtwo\\033[0m \\377' >&2; exit 3", 3, "one\ntwo \ufffd"),
        ("kill -SEGV $$", 139, "(SIGSEGV). It wrote nothing."),
        ("touch Out; echo oops", 60302, "its output out (there is a Out).\nIts last lines:\noops"),
        ("mkdir out", 60302, "out is a folder"),
        ("mkfifo out", 60302, "did not write its output out"),
        ("#!/opt/none/python\n", 50110, "names /opt/none/python, which this node lacks"),
        ("echo hi".encode("utf-16"), 50111, "UTF-16"),
        ("head -c 1100000 /dev/zero > out", 60323, "at most 1 MB"),
    ],
)
def test_a_failure_is_explained_and_returns_no_outputs(slot, text, code, words):
    outcome = slot(text, output_files=("out",), settings={"stageout": {"max_returned_mb": 1}}).run()
    assert (outcome.report.exit_code, outcome.status) == (code, code & 0xFF)
    assert words in outcome.report.message
    assert list(outcome.result) == ["logs/job_out.txt"]


@pytest.mark.parametrize(
    ("broken", "content", "code", "words"),
    [
        ("sandbox.tar.gz", b"junk", 10042, "cannot be unpacked"),
        ("sandbox.tar.gz", tar_of({"run.sh": "true" * 999})[:60], 10042, "cannot be unpacked"),
        ("sandbox.tar.gz", tar_of({"../../stray": ""}), 10042, "outside the job's folder"),
        ("sandbox.tar.gz", tar_of({}), 50110, "run.sh is not in the sandbox"),
        ("task.json", b"", 80000, "JSONDecodeError"),
        ("jobs.json", b'{"format": 2, "body": []}', 80000, "format 2"),
        ("jobs.json", b'{"format": 1, "body": []}', 80000, "does not describe job 7"),
    ],
    ids=["junk", "cut", "outside", "no-script", "no-task", "newer", "no-job"],
)
def test_broken_inputs_still_give_a_report(slot, broken, content, code, words):
    job = slot("true")
    (job.folder / broken).write_bytes(content)
    report = job.run().report
    assert report.exit_code == code and words in report.message


def test_both_files_are_regular_whatever_the_script_does_to_them(slot):
    text = (
        "cd .crab_wrapper; rm report.* result.*; ln -s task.json report.7.1.json; mkdir -p result.7.1.zip/x"
    )
    job = slot(text)
    assert job.run().status == 0
    assert TASK in (job.folder / ".crab_wrapper/task.json").read_text()


def test_a_script_that_empties_the_wrappers_folder_keeps_its_own_exit_code(slot):
    outcome = slot("echo said; rm -rf * .crab_wrapper; exit 4").run()
    assert outcome.report.exit_code == 4 and "\nsaid\n" in outcome.log


def test_an_output_that_cannot_be_read_fails_the_job_and_keeps_the_log(slot):
    outcome = slot("echo said; ln -s /proc/self/mem out", output_files=("out",)).run()
    assert outcome.report.exit_code == 80000 and "out cannot be read" in outcome.report.message
    assert "\nsaid\n" in outcome.log and not outcome.outputs


def test_a_long_log_keeps_its_start_and_its_end(slot):
    log = slot("seq 1 500000", settings={"stageout": {"max_log_kb": 8}}).run().log
    assert len(log) < 8300 and "\n1\n2\n" in log and "\n500000\n" in log and "left out" in log


def test_a_child_left_in_the_background_neither_blocks_the_job_nor_outlives_it(slot):
    outcome = slot("sleep 600 & echo $! > pid", output_files=("pid",)).run()
    eventually(lambda: gone(int(outcome.outputs["pid_7"])), "the child to end", timeout=60)


def test_a_signal_reaches_the_script_and_is_reported(slot, tmp_path):
    ready = tmp_path / "ready"
    job = slot(f"trap 'echo leaving; exit' TERM; sleep 600 & touch {ready}; wait")
    process = job.start()
    eventually(ready.exists)
    assert (job.folder / ".crab_wrapper/report.7.1.json").read_bytes() == b""
    assert zipfile.is_zipfile(job.folder / ".crab_wrapper/result.7.1.zip")
    process.terminate()
    outcome = job.finish(process)
    assert outcome.report.exit_code == 50669 and "\nleaving\n" in outcome.log


def test_archives_among_the_inputs_are_unpacked(slot):
    files = {"data.tgz": tar_of({"d/x": "inner"}), "fake.tar": "text"}
    outcome = slot("cat d/x fake.tar > out", files=files, output_files=("out",)).run()
    assert outcome.outputs == {"out_7": b"innertext"}


def test_a_probe_is_measured_but_returns_nothing(slot):
    outcome = slot("echo 1234 > out", job=JobSpec(id="0-1", keep_outputs=False), output_files=("out",)).run()
    assert (outcome.status, outcome.outputs, outcome.report.output_bytes) == (0, {}, 5)


@pytest.mark.parametrize(
    ("progress", "words"),
    [
        ("{", "Expecting"),
        ('{"events": -1}', "events is not a whole number"),
        ('{"events": NaN}', "events is not a whole number"),
        ('{"lumi": {}}', "unknown key 'lumi'"),
        ('{"lumis": {"x": []}}', "the run 'x'"),
        ('{"lumis": {"1": [1, 2]}}', "[first, last] pairs"),
        ('{"lumis": {"1": [[2, 1]]}}', "ends before it begins"),
        ('{"lumis": {"1": [], "01": []}}', "the key '1' twice"),
        ('{"skipped": "/store/a.root"}', "skipped is not a list"),
        ("", "Expecting"),
    ],
)
def test_unusable_progress_fails_the_job(slot, progress, words):
    report = slot(f"echo '{progress}' > progress.json").run().report
    assert report.exit_code == 50115 and words in report.message


def test_progress_above_its_limit_fails_the_job(slot):
    report = slot("printf '{}%3000000s' > progress.json").run().report
    assert report.exit_code == 50115 and "larger than 2 MB" in report.message


def test_progress_may_be_written_loosely(slot):
    files = {"p": codecs.BOM_UTF8 + b'{"Events": 1e3,\r\n"lumis": {}}\r\n'}
    report = slot("cp p progress.json", files=files).run().report
    assert (report.events, report.lumis) == (1000, {})


def test_outputs_get_crabs_names():
    names = ["out.root", "a.tar.gz", "notes", "v1.0/notes"]
    assert [numbered(name, "7") for name in names] == ["out_7.root", "a.tar_7.gz", "notes_7", "v1.0/notes_7"]


@pytest.mark.parametrize("name", ["/etc/passwd", "../x", "", ".", "a\nb"])
def test_an_output_outside_the_jobs_folder_is_refused(name):
    with pytest.raises(Refuse, match="within the job's folder"):
        task_file(context_for(request_for(script="a.sh", output_files=(name,))))
