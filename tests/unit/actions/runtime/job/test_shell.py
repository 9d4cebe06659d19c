"""The wrapper with a job that brings its own command."""

import io
import tarfile

import pytest

from tests.support.wrapper import Slot, request_for, tar_of
from worker.model.jobs import JobSpec, ShellCommand

pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(executable, arguments="", files=None, **more):
        job = JobSpec(id="3", command=ShellCommand(executable=executable, arguments=arguments, **more))
        return Slot(tmp_path / "slot [1]", request_for(), files, job).run()

    return run


def test_arguments_pass_through_a_shell_and_the_streams_go_to_their_files(run):
    outcome = run(
        "$WHERE/echo",
        "$GREETING 'a  b' | tr a-z A-Z; echo warning >&2",
        environment={"WHERE": "/bin", "GREETING": "hello"},
        outputs=("std.out", "std.err"),
    )
    assert outcome.outputs == {"3/std.out": b"HELLO A  B\n", "3/std.err": b"warning\n"}
    assert "HELLO A  B\nwarning\n" in outcome.log


def test_both_streams_can_share_a_file(run):
    outcome = run("echo", "a; echo b >&2; echo c", stdout="all", stderr="./all", outputs=("all",))
    assert outcome.outputs == {"3/all": b"a\nb\nc\n"}


def test_a_job_gets_only_its_own_inputs_under_their_names(run):
    files = {
        "0/go.sh": "#!/bin/sh\r\nls > seen\r\ncat in.txt conf/a packed >> seen\r\n",
        "1/in.txt": "one ",
        "2/in.txt": "two ",
        "3/conf/a": "folder ",
        "4/more.tar.gz": tar_of({"packed": "archive", "go.sh": "exit 1", "conf/a": "older "}),
    }
    inputs = {"go.sh": "0/go.sh", "in.txt": "2/in.txt", "conf": "3/conf", "more.tar.gz": "4/more.tar.gz"}
    seen = run("go.sh", files=files, inputs=inputs, outputs=("seen",)).outputs["3/seen"].decode()
    assert seen.split("\n") == [
        *("conf", "go.sh", "in.txt", "job.json", "more.tar.gz", "packed", "seen", "std.err", "std.out"),
        "two folder archive",
    ]


@pytest.mark.parametrize(("executable", "said"), [("echo", b"x\n"), ("./echo", b"mine\n")])
def test_the_path_comes_before_the_jobs_folder(run, executable, said):
    outcome = run(executable, "x", {"echo": "echo mine"}, inputs={"echo": "echo"}, outputs=("std.out",))
    assert outcome.outputs == {"3/std.out": said}


def test_no_pattern_brings_back_what_htcondor_or_the_wrapper_put_there(tmp_path):
    command = ShellCommand(executable="touch", arguments="mine", outputs=("*", ".*", "."), stderr="std.out")
    slot = Slot(tmp_path / "slot", request_for(), job=JobSpec(id="3", command=command))
    for name in (".crab_proxy", "_condor_stderr"):
        (slot.folder / name).write_text("not the job's")
    outputs = slot.run().outputs
    assert set(outputs) == {"3/mine", "3/std.out", "3/slot.tar"}
    with tarfile.open(fileobj=io.BytesIO(outputs["3/slot.tar"])) as tar:
        assert "slot/mine" in tar.getnames() and not any(".crab_" in name for name in tar.getnames())


def test_a_job_that_is_stopped_has_its_streams_in_the_log(run):
    outcome = run("echo", "so far; kill $PPID; sleep 600")
    assert outcome.report.exit_code == 50669 and "\nso far\n" in outcome.log


def test_patterns_and_folders_come_back(run):
    outcome = run(
        "touch",
        "a.json b.json 'c[1]' $'\\xff.json'; mkdir plots; touch plots/p",
        outputs=("*.json", "*.none", "plots/", "c[1]"),
    )
    assert outcome.status == 0
    assert set(outcome.outputs) == {"3/a.json", "3/b.json", "3/\\udcff.json", "3/c[1]", "3/plots.tar"}
    with tarfile.open(fileobj=io.BytesIO(outcome.outputs["3/plots.tar"])) as tar:
        assert tar.getnames() == ["plots", "plots/p"]


@pytest.mark.parametrize(
    ("executable", "arguments", "code", "words", "back"),
    [
        ("echo", "why >&2; exit 9", 9, "Its last lines:\nwhy", {"3/std.err"}),
        ("true", "", 60302, "did not write its output result", {"3/std.err"}),
        ("nowhere", "", 50110, "nowhere is not on the PATH or among the job's inputs", set()),
    ],
)
def test_the_output_sandbox_comes_back_after_a_failure(run, executable, arguments, code, words, back):
    outcome = run(executable, arguments, outputs=("std.err", "result"))
    assert outcome.report.exit_code == code and words in outcome.report.message
    assert set(outcome.outputs) == back


@pytest.mark.parametrize(("arguments", "code", "skipped"), [("", 0, ("/vo/b",)), ("/vo/a /vo/b", 50115, ())])
def test_a_skipped_file_is_reported_if_another_job_can_read_it_alone(tmp_path, arguments, code, skipped):
    command = ShellCommand(executable="go.sh", arguments=arguments, inputs={"go.sh": "go.sh"})
    script = """#!/bin/sh\necho '{"skipped": ["/vo/b"]}' >progress.json"""
    job = JobSpec(id="3", files=("/vo/a", "/vo/b"), command=command)
    outcome = Slot(tmp_path / "slot", request_for(), {"go.sh": script}, job).run()
    assert (outcome.report.exit_code, outcome.files.skipped) == (code, skipped)
