"""An output is what this attempt's program wrote, all of it, and whole."""

import io
import os
import random
import tarfile

import numpy as np
import pytest
import uproot

from actions.runtime.job.outputs import damage
from tests.support.service import ROOT
from tests.support.wrapper import Slot, request_for, tar_of
from worker.model.job_report import FileKind, JobReport, OutputFile
from worker.model.jobs import JobSpec, ShellCommand
from worker.model.outputs import report_fault, task_folder
from worker.model.request import OutputRequest

pytestmark = pytest.mark.slow

SAMPLES = ROOT / "tests/data/root_files"
WHOLE = (SAMPLES / "closed.root").read_bytes()


@pytest.fixture
def script(tmp_path):
    def run(text, files=None):
        request = request_for(script="go.sh", output_files=("out.root",))
        return Slot(tmp_path / "slot", request, {"go.sh": text, **(files or {})}).run()

    return run


@pytest.fixture
def jdl(tmp_path):
    def run(line, files, *outputs):
        inputs = {name.partition("/")[0]: name.partition("/")[0] for name in files}
        command = ShellCommand(executable="true", arguments=f"; {line}", inputs=inputs, outputs=outputs)
        return Slot(tmp_path / "slot", request_for(), files, JobSpec(id="3", command=command)).run()

    return run


def report(**labels):
    files = (
        f"<File><PFN>file:{name}.root</PFN><ModuleLabel>{label}</ModuleLabel><TotalEvents>{n}</TotalEvents></File>"
        for n, (name, label) in enumerate(labels.items(), 1)
    )
    return {"report": f"<FrameworkJobReport>{''.join(files)}</FrameworkJobReport>"}


def test_the_files_in_which_an_output_module_went_on_come_back_too(script):
    listed = report(out="skim", out001="skim", out002="skim", out003="other")
    outcome = script("cp report FrameworkJobReport.xml; touch out{,001,002,003,004}.root", listed)
    expected = [("out_7.root", 1), ("out001_7.root", 2), ("out002_7.root", 3)]
    assert [(file.name, file.events) for file in outcome.files.returned] == expected
    assert set(outcome.outputs) == set(dict(expected))


def test_a_continuation_that_is_gone_fails_the_job(script):
    outcome = script("cp report FrameworkJobReport.xml; touch out.root", report(out="o", out001="o"))
    assert outcome.report.exit_code == 60302 and "from out.root to out001.root" in outcome.report.message


@pytest.mark.parametrize(
    ("then", "code"), [("true", 60302), ("cat out_1.root >> out.root; rm out_1.root", 0)]
)
def test_the_rest_of_a_tree_is_not_left_behind(script, then, code):
    ended = script(
        f"touch out.root out_1.root; echo 'Fill: Switching to new file: ./out_1.root'; {then}"
    ).report
    assert ended.exit_code == code and ("from out.root to out_1.root" in ended.message) == bool(code)


@pytest.mark.parametrize(
    ("names", "sound"),
    [
        (["v2_7.root", "v2001_7.root", "v21000_7.root"], True),
        (["v2_7.root", "v2001_7.root", "v2001_7.root"], False),
        (["v2001_8.root"], False),
        (["v201_7.root"], False),
        (["v2000_7.root"], False),
    ],
)
def test_the_worker_takes_only_a_jobs_own_continuations(names, sound):
    request = request_for(edm_output_files=("v2.root",), output=OutputRequest(destination="T2_XX_A"))
    facts = {"kind": FileKind.EDM, "size": 1, "adler32": "0" * 8, "site": "T2_XX_A"}
    files = tuple(OutputFile(lfn=f"{task_folder(request, ())}/0000/{name}", **facts) for name in names)
    assert (report_fault(request, "7", JobReport(outputs=files)) is None) == sound


@pytest.mark.parametrize("files", [{"out.root": "old"}, {"code.tgz": tar_of({"out.root": "old"})}])
def test_a_file_from_the_sandbox_is_no_output(script, files):
    outcome = script("chmod +x *; cat out.root", files)
    assert outcome.report.exit_code == 60302 and "was there before" in outcome.report.message
    assert not outcome.outputs


def test_it_is_one_once_the_program_has_written_it_even_with_the_same_content(script):
    assert script("printf old > out.root", {"out.root": "old"}).outputs == {"out_7.root": b"old"}


def test_a_jdl_job_returns_only_what_it_wrote(jdl):
    files = dict.fromkeys(["a.txt", "b.txt", "plots/old", "cards/old"], "old")
    outcome = jdl("printf new > b.txt; touch plots/new; mkdir none", files, "*.txt", "plots", "none", "c*")
    assert outcome.status == 0 and set(outcome.outputs) == {"3/b.txt", "3/plots.tar", "3/none.tar"}
    assert {file.name for file in outcome.files.returned} == set(outcome.outputs)
    with tarfile.open(fileobj=io.BytesIO(outcome.outputs["3/plots.tar"])) as tar:
        assert tar.getnames() == ["plots", "plots/new"]


@pytest.mark.parametrize(
    ("line", "outputs", "words"),
    [
        ("true", ["sent.root"], "sent.root, which was there before"),
        (
            "mkdir d; head -c 999 sent.root > d/cut.root",
            ["d"],
            "d/cut.root is a ROOT file that was cut short",
        ),
        ("mkdir d; touch d.tar", ["d*"], "would both be 3/d.tar"),
    ],
)
def test_a_jdl_job_fails_for_the_same_faults(jdl, line, outputs, words):
    ended = jdl(line, {"sent.root": WHOLE}, *outputs).report
    assert ended.exit_code == 60302 and words in ended.message


def test_a_background_process_may_finish_an_output(script):
    outcome = script("{ sleep 0.3; echo late; } > out.root & until [ -e out.root ]; do :; done")
    assert outcome.outputs == {"out_7.root": b"late\n"}


@pytest.mark.parametrize("apart", ["timeout 100", "setsid"])
def test_so_may_one_that_has_left_the_group(script, apart):
    writer = f"{apart} sh -c 'echo first; sleep 0.5; echo last' > out.root 2> /dev/null &"
    assert script(f"{writer} until [ -s out.root ]; do :; done").outputs == {"out_7.root": b"first\nlast\n"}


def test_one_that_would_be_killed_while_it_writes_fails_the_job(script):
    outcome = script("exec 3> out.root; echo half >&3; sleep 600 &")
    assert outcome.report.exit_code == 60302 and "still writing the output out.root" in outcome.report.message


def test_one_that_only_holds_the_streams_or_reads_does_not(jdl):
    assert jdl("touch a; sleep 600 < a &", {}, "std.out", "a").status == 0


def test_an_archive_among_the_inputs_that_breaks_off_fails_the_job(script):
    cut = tar_of({"card": random.Random(0).randbytes(200_000)})[:150_000]
    ended = script("cp card out.root", {"cards.tgz": cut}).report
    assert ended.exit_code == 10042 and "cards.tgz cannot be unpacked" in ended.message


def test_a_root_file_that_is_not_whole_fails_its_job(script):
    outcome = script("head -c 999 whole > out.root", {"whole": WHOLE})
    assert (outcome.report.exit_code, outcome.outputs) == (60302, {})
    assert (
        f"out.root is a ROOT file that was cut short: it has 999 of its {len(WHOLE)}"
        in outcome.report.message
    )


@pytest.mark.parametrize("name", ["closed", "closed_empty", "closed_shrunk", "written"])
def test_what_root_has_finished_is_whole(name):
    assert damage(SAMPLES / f"{name}.root") is None


@pytest.mark.parametrize("name", ["open_filled", "open_autosaved", "open_after_write"])
def test_what_root_has_left_open_is_not(name):
    assert damage(SAMPLES / f"{name}.root").startswith("was never closed")


def test_a_file_of_uproots_is_whole_and_no_part_of_it_is(tmp_path):
    path = tmp_path / "out.root"
    with uproot.recreate(path) as file:
        file["h"] = np.histogram([1, 2, 2])
    assert damage(path) is None
    for size in range(path.stat().st_size - 1, 4, -1):
        os.truncate(path, size)
        assert damage(path).startswith("was cut short")


def test_a_file_above_two_gigabytes_has_a_header_of_another_form(tmp_path):
    path = tmp_path / "out.root"
    path.write_bytes((SAMPLES / "large_header.bin").read_bytes())
    os.truncate(path, 2_162_632_065)
    assert damage(path) is None
    os.truncate(path, 2_162_632_064)
    assert damage(path) == "was cut short: it has 2162632064 of its 2162632065 bytes"


@pytest.mark.parametrize("content", [b"", b"root\n", b"root://door//store/a.root\n" * 9])
def test_other_files_pass(tmp_path, content):
    (tmp_path / "out.root").write_bytes(content)
    assert damage(tmp_path / "out.root") is None
