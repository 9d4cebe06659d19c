"""What a job's report says of the files that it was given, and of those that it sends back."""

import json
import zlib
from types import SimpleNamespace

import pytest

from actions.runtime.job.report import GivenFiles
from tests.support.cmssw import configuration, install_release
from tests.support.wrapper import Slot, request_for
from worker.model.job_report import InputFile, ReturnedFile
from worker.model.jobs import JobSpec

pytestmark = pytest.mark.slow

RELEASE, ARCH = "CMSSW_14_0_7", "el9_amd64_gcc12"
A, B = "/store/d/a.root", "file:/data/\u00e9.root"
READ_A = f"<InputFile><PFN>root://door//cms{A}</PFN><EventsRead>9</EventsRead></InputFile>"
SKIP_B = '<SkippedFile Pfn="/data/\u00e9.root" Lfn=""/>'
COPY_REPORT = "cp written FrameworkJobReport.xml"


def report(*parts):
    return f"<FrameworkJobReport>{''.join(parts)}</FrameworkJobReport>".encode()


@pytest.fixture
def run(tmp_path):
    settings = {"stageout": {"cms_setup": [str(install_release(tmp_path / "cvmfs", RELEASE, ARCH))]}}

    def run(files, release=RELEASE):
        script = "go.sh" if "go.sh" in files else None
        if script:
            files = {**files, script: f"echo data > out.root; {files[script]}"}
        request = request_for(release=release, scram_arch=ARCH, script=script, output_files=("out.root",))
        return Slot(tmp_path / "slot", request, files, JobSpec(id="7", files=(A, B)), settings).run()

    return run


def test_a_job_that_skipped_a_file_names_it_and_keeps_its_output(run):
    runs = '<Runs><Run ID="5"><LumiSection ID="2"/></Run></Runs>'
    written = f"<File><PFN>out.root</PFN><TotalEvents>3</TotalEvents>{runs}</File>"
    outcome = run(configuration(report(READ_A, SKIP_B, written)))
    assert (outcome.files.inputs, outcome.files.skipped) == ((InputFile(lfn=A, events=9),), (B,))
    content = outcome.outputs["out_7.root"]
    adler32 = f"{zlib.adler32(content):08x}"
    assert outcome.files.returned == (
        ReturnedFile(name="out_7.root", size=len(content), adler32=adler32, events=3, lumis={5: [(2, 2)]}),
    )


@pytest.mark.parametrize("release", [RELEASE, None])
@pytest.mark.parametrize(
    "files",
    [
        {"go.sh": COPY_REPORT, "written": report(SKIP_B)},
        {"go.sh": "cp written progress.json", "written": json.dumps({"skipped": [B, B]})},
    ],
)
def test_a_script_names_what_it_skipped_and_has_read_the_rest(run, files, release):
    outcome = run(files, release)
    assert (outcome.files.inputs, outcome.files.skipped) == ((InputFile(lfn=A),), (B,))
    assert outcome.files.returned == (ReturnedFile(name="out_7.root", size=5, adler32="05a501a5"),)


@pytest.mark.parametrize("release", [RELEASE, None])
def test_reports_that_came_in_the_sandbox_say_nothing_of_this_job(run, release):
    stale = {"FrameworkJobReport.xml": report(READ_A, SKIP_B), "progress.json": '{"lumis": {}}'}
    files = run({**configuration(), **stale, "go.sh": "true"}, release).files
    assert (files.inputs, files.skipped, files.lumis) == ((InputFile(lfn=A), InputFile(lfn=B)), (), None)


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (configuration(report('<SkippedFile Lfn="/store/e/a.root"/>')), "/store/e/a.root was skipped, which"),
        (configuration(report("<SkippedFile/>")), "a file without a name"),
        (configuration(report(READ_A, f'<SkippedFile Lfn="{A}"/>')), "events were read from it"),
        ({"go.sh": """echo '{"skipped": ["c.root"]}' > progress.json"""}, "progress.json says that c.root"),
    ],
)
def test_a_skip_that_is_not_understood_fails_the_job(run, files, words):
    outcome = run(files)
    assert outcome.report.exit_code == 50115 and words in outcome.report.message
    assert (outcome.files.returned, outcome.outputs) == ((), {})


@pytest.mark.parametrize(
    ("spelling", "meant"),
    [
        ("root://door:1094//eos/cms/store/d/a.root?tried=x", A),
        ("srm://door/srm/managerv2?SFN=/store/d/a.root", A),
        ("/store/test/xrootd/T2_XX_Y/store/d/a.root", A),
        ("file:/mnt//store/e/a.root", "/store/e/a.root"),
        ("root://other//store/f/c.root", "root://door//cms/store/f/c.root"),
        ("file:./copies/c.root", "root://door//cms/store/f/c.root"),
        ("file:///data/l.root", "/data/l.root"),
        ("a.root", None),
        ("/store/g/c.root", None),
        ("root://door//store/p/parent.root", None),
        ("parent.root", None),
    ],
)
def test_a_file_is_known_by_any_of_its_names_but_never_guessed(spelling, meant):
    files = [A, "/store/e/a.root", "root://door//cms/store/f/c.root", "/data/l.root"]
    job = SimpleNamespace(spec={"files": files, "parents": ["/store/p/parent.root"]})
    assert GivenFiles(job).find("", spelling) == meant
