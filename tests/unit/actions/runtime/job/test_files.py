"""The input and output files in the wrapper's report."""

import random
import subprocess
import zlib

import msgspec
import pytest

from tests.support.cmssw import configuration, install_release
from tests.support.stageout import FOLDER, SITE
from tests.support.webdav import webdav_server
from tests.support.wrapper import Slot, request_for
from worker.model.job_report import FileKind, InputFile, JobReport
from worker.model.jobs import JobSpec
from worker.model.outputs import report_fault
from worker.model.request import OutputRequest

pytestmark = pytest.mark.slow

RELEASE, ARCH, HASH = "CMSSW_14_0_7", "el9_amd64_gcc12", "5a" * 16
JOB = JobSpec(id="1007", files=("/store/a.root", "/store/b.root"), lumis={5: [(1, 9)]})
REPORT = """<FrameworkJobReport>{process}
<InputFile><LFN>/store/a.root</LFN><InputType>primaryFiles</InputType><EventsRead>30</EventsRead>
  <Runs><Run ID="5"><LumiSection ID="2"/><LumiSection ID="1"/></Run></Runs></InputFile>
<InputFile><LFN></LFN><PFN>root://host//b.root</PFN><InputType>primaryFiles</InputType><EventsRead>4</EventsRead>
  <Runs><Run ID="5"><LumiSection ID="9"/></Run></Runs></InputFile>
<InputFile><LFN>/store/parent.root</LFN><InputType>secondaryFiles</InputType></InputFile>
<File><PFN>file:out.root</PFN><ModuleLabel>skim</ModuleLabel><OutputModuleClass>{module}</OutputModuleClass>
  <TotalEvents>7</TotalEvents><Runs><Run ID="5"><LumiSection ID="9" NEvents="0"/>
  <LumiSection ID="1" NEvents="3"/><LumiSection ID="2" NEvents="4"/></Run></Runs></File>
</FrameworkJobReport>"""
HISTORY = f"""Some words first
Processing History:
  HLT '' '"CMSSW_13_0_1"' [1]  ({"1" * 32})
    SKIM '' '"CMSSW_14_0_7"' [1]  ({HASH})
  HLT '' '"CMSSW_13_0_2"' [2]  ({"2" * 32})
---------Producers with data in file---------
      Deeper ({"3" * 32})
"""


@pytest.fixture
def run(tmp_path):
    setup = install_release(tmp_path / "cvmfs", RELEASE, ARCH)
    with webdav_server(tmp_path / "storage") as url:

        def run(files, publish=True, **parts):
            output = OutputRequest(destination=SITE, save_logs=True, publish=publish)
            request = request_for(output=output, origin="crabserver", **parts)
            settings = {"stageout": {"cms_setup": [str(setup)], "endpoints": {SITE: url}}}
            outcome = Slot(tmp_path / "slot", request, files, JOB, settings).run()
            assert report_fault(request, JOB.id, outcome.files) is None
            return outcome

        yield run


def cmssw_job(run, files=None, process="", module="PoolOutputModule", **parts):
    files = configuration(REPORT.format(process=process, module=module).encode()) | (files or {})
    return run(files, release=RELEASE, scram_arch=ARCH, edm_output_files=("out.root",), **parts)


def test_a_cmssw_job_reports_each_file_as_it_lies_at_the_site(run, tmp_path):
    files = {
        "go.sh": "cmsRun -j FrameworkJobReport.xml PSet.py; touch h.root sub/a.tar.gz",
        "sub/a.tar.gz": random.Random(0).randbytes(2_500_000),
    }
    outcome = cmssw_job(
        run,
        files,
        f"<Process><ParameterSetID>{HASH}</ParameterSetID></Process>",
        script="go.sh",
        tfile_output_files=("h.root",),
        output_files=("./sub/a.tar.gz",),
    )
    assert outcome.files.inputs == (
        InputFile(lfn="/store/a.root", events=30, lumis={5: [(1, 2)]}),
        InputFile(lfn="/store/b.root", events=4, lumis={5: [(9, 9)]}),
    )
    assert [(file.kind, file.lfn.removeprefix(f"{FOLDER}/0001/")) for file in outcome.files.outputs] == [
        (FileKind.EDM, "out_1007.root"),
        (FileKind.TFILE, "h_1007.root"),
        (FileKind.OTHER, "sub/a.tar_1007.gz"),
        (FileKind.LOG, "log/cmsRun_1007.log.tar.gz"),
    ]
    for file in outcome.files.outputs:
        content = (tmp_path / "storage" / file.lfn[1:]).read_bytes()
        assert subprocess.check_output(["cksum"], input=content).decode() == f"{file.cksum} {file.size}\n"
        assert (file.adler32, file.site, file.temporary_lfn) == (f"{zlib.adler32(content):08x}", SITE, None)
    edm = outcome.files.outputs[0]
    assert (edm.events, edm.lumis, edm.lumi_events) == (7, {5: [(1, 2), (9, 9)]}, (3, 4, 0))
    assert (edm.pset_hash, edm.module_label, "edmProvDump" in outcome.log) == (HASH, "skim", False)


@pytest.mark.parametrize(
    ("parts", "expected"),
    [({}, HASH), ({"publish": False}, None), ({"module": "NanoAODOutputModule"}, None)],
)
def test_an_older_release_is_asked_for_the_hash_of_a_file_to_publish(run, parts, expected):
    assert cmssw_job(run, {"history.txt": HISTORY}, **parts).files.outputs[0].pset_hash == expected


def test_a_file_to_publish_whose_hash_is_unknown_fails_its_job(run):
    outcome = cmssw_job(run, {"history.txt": "nothing"})
    assert (outcome.report.exit_code, outcome.files.inputs, outcome.files.outputs) == (80453, (), ())
    assert "out.root cannot be published" in outcome.report.message


@pytest.mark.parametrize("in_release", [False, True])
def test_a_script_that_counts_for_itself_lists_its_inputs_by_name(run, in_release):
    script = """echo '{"events": 5, "lumis": {"5": [[1, 1]]}}' > progress.json; touch out.root"""
    files = {"go.sh": f"{script}; {'cmsRun -j FrameworkJobReport.xml PSet.py' * in_release}"}
    if in_release:
        outcome = cmssw_job(run, files, script="go.sh", publish=False)
    else:
        outcome = run(files, script="go.sh", output_files=("out.root",))
    assert outcome.files.inputs == tuple(InputFile(lfn=name) for name in JOB.files)
    assert (outcome.report.events, outcome.files.lumis, len(outcome.files.outputs)) == (5, {5: [(1, 1)]}, 2)


def many_lumis(count):
    """A script whose report has so many separate lumis, in its input and in its output."""
    return f"""#!/usr/bin/env python3
sections = "".join('<LumiSection ID="%d"/>' % (10**9 + 2 * n) for n in range({count}))
runs = '<Runs><Run ID="5">%s</Run></Runs>' % sections
parts = "<InputFile><LFN>/store/a.root</LFN>%s</InputFile><File><PFN>out.root</PFN>%s</File>" % (runs, runs)
open("FrameworkJobReport.xml", "w").write("<FrameworkJobReport>%s</FrameworkJobReport>" % parts)
open("out.root", "w").close()
"""


def test_a_large_report_is_sent_whole(run):
    files = cmssw_job(run, {"go.py": many_lumis(60_000)}, script="go.py").files
    assert len(msgspec.json.encode(files)) > 4 << 20
    assert len(files.lumis[5]) == len(files.inputs[0].lumis[5]) == len(files.outputs[0].lumis[5]) == 60_000


def test_a_report_above_the_limit_fails_its_job_before_anything_is_stored(run, tmp_path):
    outcome = cmssw_job(run, {"go.py": many_lumis(220_000)}, script="go.py")
    assert outcome.report.exit_code == 50115 and "may take 16 MB" in outcome.report.message
    assert outcome.files == JobReport(returned=()) and not list((tmp_path / "storage").iterdir())
