"""The wrapper in a CMSSW release, against stand-in programs."""

import json

import pytest

from tests.support.cmssw import configuration, install_release
from tests.support.wrapper import SEVEN, Slot, context_for, request_for, task_file
from worker.errors import Refuse
from worker.model.jobs import JobSpec
from worker.model.request import DataRequest

pytestmark = pytest.mark.slow

RELEASE, ARCH = "CMSSW_14_0_7", "el9_amd64_gcc12"
SERVICES = {f"process.{name}": ["Service", name] for name in ("CPU", "Timing", "SimpleMemoryCheck")}


def report(*parts):
    return f"<FrameworkJobReport>{''.join(parts)}</FrameworkJobReport>".encode("latin-1")


def input_file(kind, events, run, *lumis):
    sections = "".join(f'<LumiSection ID="{lumi}"/>' for lumi in lumis)
    return (
        f"<InputFile><InputType>{kind}</InputType><EventsRead>{events}</EventsRead>"
        f'<Runs><Run ID="{run}">{sections}</Run></Runs></InputFile>'
    )


@pytest.fixture
def run(tmp_path):
    software = install_release(tmp_path / "cvmfs", RELEASE, ARCH).parent

    def run(files, job=SEVEN, found=True, **parts):
        parts = {"release": RELEASE, "scram_arch": ARCH, "edm_output_files": ("out.root",), **parts}
        settings = {"stageout": {"cms_setup": ["$OSG_APP/none.sh", "$VO_CMS_SW_DIR/cmsset_default.sh"]}}
        slot = Slot(tmp_path / "a slot", request_for(**parts), files, job, settings)
        return slot.run(**({"VO_CMS_SW_DIR": str(software)} if found else {}))

    return run


def seen_by_cmsrun(outcome):
    seen = json.loads(outcome.outputs["out_7.root"])
    return seen, {name: value for name, value in seen.items() if name.startswith("process.")}


def test_an_analysis_job_reads_its_files_and_lumis_and_reports_what_it_did(run):
    files = ("/store/a.root", 'root://host//it\'s \\ "odd".root')
    job = JobSpec(
        id="7",
        files=files,
        parents=("/store/p.root",),
        lumis={5: [(1, 3), (8, 8)]},
        events=99,
        ramp_down_s=900,
    )
    written = report(
        input_file("primaryFiles", 30, 5, 2, 1),
        input_file("primaryFiles", 12, 5, 2, 3, 8),
        input_file("secondaryFiles", 42, 5, 4),
        input_file("mixingFiles", 1000, 1, 1),
    )
    outcome = run({**configuration(written), f"{RELEASE}/lib/libUser.so": "mine"}, job)
    seen, parameters = seen_by_cmsrun(outcome)
    assert parameters == {
        "process.source.fileNames": ["vstring", list(files)],
        "process.source.secondaryFileNames": ["vstring", ["/store/p.root"]],
        "process.source.lumisToProcess": ["VLuminosityBlockRange", ["5:1-5:3", "5:8-5:8"]],
        "process.source.skipEvents": ["uint32", 0],
        "process.maxEvents.input": ["int32", -1],
        "process.maxSecondsUntilRampdown.input": ["int32", 900],
        **SERVICES,
    }
    assert seen["tools"] == ["edm_pset_tweak.py", "cmssw_handle_random_seeds.py"]
    assert seen["environment"].items() >= {"SCRAM_ARCH": ARCH, "USER_LIBRARY": "mine"}.items()
    assert (outcome.report.events, outcome.report.lumis) == (42, {5: [(1, 3), (8, 8)]})
    assert outcome.result["logs/FrameworkJobReport.xml"] == written
    assert "\nthe setup script was given" not in outcome.log


@pytest.mark.parametrize("lhe", [False, True])
def test_a_generating_job_gets_its_event_range(run, lhe):
    job = JobSpec(id="7", files=("MCFakeFile",), first_event=601, last_event=700, first_lumi=13, first_run=1)
    outcome = run(
        configuration(report("<File><TotalEvents>100</TotalEvents></File>")),
        job,
        generator="lhe" if lhe else "pythia",
        data=DataRequest(events_per_lumi=50),
    )
    seen, parameters = seen_by_cmsrun(outcome)
    assert parameters == {
        "process.source.firstEvent": ["uint32", 601],
        "process.source.firstLuminosityBlock": ["uint32", 13],
        "process.source.firstRun": ["uint32", 1],
        "process.source.numberEventsInLuminosityBlock": ["uint32", 50],
        "process.maxEvents.input": ["int32", 100],
        **({"process.source.skipEvents": ["uint32", 600]} if lhe else {}),
        **SERVICES,
    }
    assert seen["tools"][-1] == "cmssw_handle_nEvents.py"
    assert ("cmssw_enable_lazy_download.py" in seen["tools"]) == lhe
    assert (outcome.report.events, outcome.report.lumis) == (100, None)


def test_a_script_runs_in_the_release_with_the_adapted_configuration(run):
    script = "cmsRun -j FrameworkJobReport.xml PSet.py; cmp PSet-Original.pkl sent && [ -s PSetTweak.json ]"
    files = {**configuration(), "sent": configuration()["PSet.pkl"], "go.sh": script}
    outcome = run(files, script="go.sh", one_event_mode=True)
    assert seen_by_cmsrun(outcome)[1]["process.maxEvents.input"] == ["int32", 1]
    assert outcome.report.lumis is None, "an empty report from a script must not read as 'did nothing'"


def test_arguments_of_crabs_form_are_read_as_its_shell_reads_them(run):
    files = {"go.sh": 'printf "[%s]" "$@" >out.root'}
    arguments = ('era="2018"', "n = 5", "two words", "it's", 'odd="')
    outcome = run(files, script="go.sh", script_args=arguments)
    assert outcome.outputs == {"out_7.root": b"[7][era=2018][n][=][5][two words][it's][odd=\"]"}


def test_a_compiled_programs_lines_are_not_lost_when_it_dies(run):
    script = "{ echo buffered; until [ -s seen ]; do sleep 0.05; done; kill -KILL 0; } | sed '' | tee seen"
    outcome = run({"go.sh": script}, script="go.sh")
    assert outcome.report.exit_code == 137 and "\nbuffered\n" in outcome.log


def test_cmsrun_that_skipped_every_file_did_nothing(run):
    job = JobSpec(id="7", files=("/store/a.root",))
    outcome = run(configuration(report('<SkippedFile Lfn="/store/a.root"/>')), job)
    assert (outcome.report.events, outcome.report.lumis) == (0, {})
    assert (outcome.files.inputs, outcome.files.skipped) == ((), job.files)
    assert "skipped /store/a.root" in outcome.log


def test_a_job_that_generates_events_may_skip_a_pile_up_file(run):
    job = JobSpec(
        id="7", files=("MCFakeFile",), events=5, first_event=1, last_event=5, first_lumi=1, first_run=1
    )
    outcome = run(configuration(report('<SkippedFile Lfn="/store/minbias.root"/>')), job)
    assert (outcome.report.exit_code, outcome.files.skipped) == (0, ())


def test_a_script_without_a_configuration_needs_no_report(run):
    outcome = run({"go.sh": 'echo "${CMSSW_BASE##*/}" > out.root'}, script="go.sh")
    assert outcome.outputs == {"out_7.root": b"CMSSW_14_0_7\n"}


def error(code):
    return report(
        f'<FrameworkError ExitStatus="{code}" Type="Fatal"><![CDATA[\nno \x01\xff file]]></FrameworkError>'
    )


@pytest.mark.parametrize(
    ("files", "parts", "code", "words"),
    [
        (configuration(error(8020), 84), {}, 8020, "Fatal\nno ?\ufffd file"),
        (configuration(error(8192), 0), {}, 8192, "Fatal"),
        (configuration(report("<FrameworkError>no code</FrameworkError>")), {}, 8001, "no code"),
        (configuration(error(0)), {}, 99999, "Fatal"),
        (
            configuration(report('<FrameworkError ExitStatus="0"/><FrameworkError ExitStatus="8021"/>')),
            {},
            8021,
            "",
        ),
        (configuration(status=65), {}, 65, "Begin processing"),
        (configuration(b"<FrameworkJobReport><Inp", 139), {}, 50115, "cmsRun ended with code 139"),
        (
            {**configuration(), "go.sh": "true"},
            {"script": "go.sh"},
            50115,
            "did not write FrameworkJobReport",
        ),
        (configuration(), {"release": "CMSSW_1_0_0"}, 10034, "Unable to find release area for CMSSW_1_0_0"),
        (configuration(), {"found": False}, 10034, "no CMS software"),
        ({"PSet.pkl": "junk"}, {}, 10040, "UnpicklingError"),
        ({}, {}, 10040, "no PSet.pkl"),
    ],
)
def test_failures_get_crabs_codes(run, files, parts, code, words):
    outcome = run(files, **parts)
    assert outcome.report.exit_code == code and words in outcome.report.message
    assert not outcome.outputs


def test_a_release_is_a_plain_name():
    with pytest.raises(Refuse, match="not a name such as"):
        task_file(context_for(request_for(release="../CMSSW_1")))


@pytest.mark.parametrize(("progress", "listed"), [('{"events": 9}', 1), ('{"lumis": {"1": [[1, 2]]}}', 2)])
def test_a_script_speaks_for_files_that_cmsruns_report_lacks_only_by_its_lumis(run, progress, listed):
    job = JobSpec(id="7", files=("/store/a.root", "/store/b.root"))
    last = input_file("primaryFiles", 4, 1, 2).replace("<InputType>", "<LFN>/store/b.root</LFN><InputType>")
    script = f"touch out.root; echo '{report(last).decode()}' >FrameworkJobReport.xml\n"
    script += f"echo '{progress}' >progress.json"
    assert len(run({"go.sh": script}, job, script="go.sh").files.inputs) == listed


@pytest.mark.parametrize(
    ("progress", "code"), [('{"events": 4}', 50115), ('{"events": 5}', 0), ('{"events": 4, "lumis": {}}', 0)]
)
def test_a_script_that_generates_too_few_events_must_say_which(run, progress, code):
    job = JobSpec(id="7", events=5, first_event=1, last_event=5, first_lumi=1, first_run=1)
    outcome = run({"go.sh": f"touch out.root; echo '{progress}' >progress.json"}, job, script="go.sh")
    assert outcome.report.exit_code == code
