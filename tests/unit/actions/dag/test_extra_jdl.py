"""The extraJDL lines that CRAB's users really write, and the ads that monitoring reads."""

import ast
import tarfile

import classad2
import pytest

from tests.support.placing import placed, request_with, settings_with, slot, verdicts
from tests.support.service import write_task
from worker.condor.writer import describe
from worker.engine.admission import admitted
from worker.errors import Refuse
from worker.model.base import replace
from worker.model.jobs import Resources
from worker.model.request import OutputRequest, Payload, SiteRequest, Submitter
from worker.planning import dry_run, read_task, scratch_artifacts
from worker.reading import convert
from worker.settings import Settings
from worker.settings.core import ExtraJdlSettings

EL8 = Payload(scram_arch="el8_amd64_gcc12")
ACCOUNTED = ("+CRAB_HC=True", "accounting_group=highprio", "accounting_group_user=cmsdataops")


def accepted(*lines, settings=None, **fields):
    request = admitted(request_with(extra_jdl=lines, **fields), settings or Settings())
    assert admitted(request, settings or Settings()) == request
    return request


def written(request, settings=None, **job):
    """Return the submit commands as HTCondor reads them, with names in lower case."""
    lines = describe(placed(request, settings, **job).profiles[0].commands).splitlines()
    found = {name.lower(): value for name, _, value in (line.partition(" = ") for line in lines)}
    assert len(found) == len(lines)
    return found


def allowing(**lists):
    return replace(settings_with(banned=["T2_XX_A"]), extra_jdl=convert(lists, ExtraJdlSettings))


@pytest.mark.parametrize(
    "line",
    [
        *("+CMS_ALLOW_OVERFLOW=False", "My.CMS_ALLOW_OVERFLOW=False", '+CRAB_StageoutPolicy="remote"'),
        *('+SingularityImage="/cvmfs/unpacked.cern.ch/el8:x86_64"', '+DESIRED_Archs="X86_64"'),
        *('+JOB_CMSSite="T3_US_D"', '+RequiresTools = "xrootd"', "+RequiresGPU=1", "+CRAB_NoWNStageout=0"),
        *('+REQUIRED_OS="rhel7"', "+REQUIRED_MINIMUM_MICROARCH=3", "My.CRAB_JobReleaseTimeout=60"),
    ],
)
def test_usual_attributes_reach_the_job_without_a_word(line):
    request = accepted(line, payload=EL8)
    name, _, value = line.lstrip("+").removeprefix("My.").partition("=")
    assert written(request)[f"my.{name.strip().lower()}"] == value.strip()
    assert (request.warnings, request.output) == ((), OutputRequest())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("+MaxWallTimeMinsRun = 99999", "no effect, as under CRAB. Use JobType.maxJobRuntimeMin"),
        ("My.MaxWallTimeMins=60", "no effect, as under CRAB. Use JobType.maxJobRuntimeMin"),
        ('CRAB_StageoutPolicy = "remote"', "put + in front"),
        ("CRAB_ReqName = $ENV(HOME)", "put + in front"),
    ],
)
def test_a_line_that_does_nothing_under_crab_is_left_out_with_a_word(line, words):
    request = accepted(line)
    [warning] = request.warnings
    assert repr(line) in warning and words in warning
    assert written(request) == written(accepted())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('+JobFlavour="tomorrow"', "JobType.maxJobRuntimeMin"),
        ("+MaxRuntime=999999", "JobType.maxJobRuntimeMin"),
        ('+CRAB_StageoutPolicy="local,remote"', "straight to Site.storageSite"),
    ],
)
def test_a_label_that_promises_more_draws_a_word(line, words):
    request = accepted(line)
    assert words in request.warnings[0] and request.resources == Resources()


@pytest.mark.parametrize(
    ("lines", "expected"),
    [
        (["request_memory=2400"], Resources(memory_mb=2400)),
        (["RequestMemory = 1.5 GB"], Resources(memory_mb=1536)),
        (["+RequestMemory=9000", "My.RequestCpus=4"], Resources(memory_mb=9000, cores=4)),
        (["request_cpus=9999", "request_CPUs = 2", "+JobPrio=-3"], Resources(cores=2, priority=-3)),
    ],
)
def test_resources_become_keys_which_a_later_round_can_raise(lines, expected):
    request = accepted(*lines)
    assert request.resources == expected
    later = written(request, memory_mb=4321)
    assert (later["request_memory"], "my.requestmemory" in later) == ("4321", False)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("request_memory = 4 GB", "above the limit of 3000 MB"),
        ("+RequestCpus=9999", "it must be from 1 to"),
        ("request_memory = MemoryUsage * 2", "JobType.maxMemoryMB"),
        ("+DESIRED_Sites=GLIDEIN_CMSSite", 'plain value, such as "T2_CH_CERN'),
        ("+REQUIRED_OS=rhel7", 'plain value, such as "rhel9"'),
        ('+CRAB_NoWNStageout="yes"', "plain value, such as 1"),
        *((line, "[extra_jdl.grants]") for line in (*ACCOUNTED, '+AccountingGroup="highprio.alice"')),
    ],
)
def test_a_refusal_shows_the_line_and_a_remedy(line, words):
    with pytest.raises(Refuse) as refusal:
        accepted(line)
    assert repr(line) in str(refusal.value) and words in str(refusal.value)


def test_all_faulty_lines_are_reported_at_once():
    with pytest.raises(Refuse, match=r"(?s)3 things.*Ads.Cmd.*getenv.*CRAB_HC"):
        accepted("getenv=true", "+Fine=1", "+CRAB_HC=True", ads={"Cmd": "x"})


def test_no_stageout_switches_both_transfers_off():
    output = OutputRequest(destination="T2_XX_A", save_logs=True)
    expected = replace(output, transfer_outputs=False, save_logs=False)
    assert accepted("+CRAB_NoWNStageout=1", output=output).output == expected
    assert accepted(ads={"CRAB_NoWNStageout": True}, output=output).output == expected


@pytest.mark.parametrize("payload", [EL8, Payload()])
def test_a_platform_of_the_users_own_decides_which_slots_fit(payload):
    slots = [
        slot("T2_XX_A", OfferedOpSysMajorVers='"8"'),
        slot("T2_XX_B", OfferedOpSysMajorVers='"7"'),
        slot("T2_US_C", OfferedOpSysMajorVers='"8"', Arch='"aarch64"'),
    ]

    def fitting(*lines):
        found = verdicts(slots, accepted(*lines, payload=payload))
        return [site for site, verdict in found.items() if verdict.fits]

    assert fitting('+REQUIRED_OS="rhel7"') == ["T2_XX_B"]
    assert fitting('+REQUIRED_OS="any"', '+DESIRED_Archs="X86_64"') == ["T2_XX_A", "T2_XX_B"]
    assert fitting('+REQUIRED_ARCH="aarch64"', '+requirements=TARGET.ARCH=="aarch64"') == ["T2_US_C"]
    assert fitting('+REQUIRED_ARCH="aarch64"', '+requirements=TARGET.ARCH=="X86_64"') == []
    assert "names el9, which is none of" in placed(accepted('+REQUIRED_OS="el9"')).warnings[0]


def test_desired_sites_replace_the_lists_and_the_datas_place_but_lift_no_ban():
    settings = settings_with(banned=["T2_XX_A"])
    lists = SiteRequest(whitelist=("T3_*",), blacklist=("T2_US_C",))
    request = accepted(
        '+DESIRED_Sites="T2_XX_A, T2_XX_B,T2_US_C,T1_XX_Big"',
        sites=lists,
        payload=Payload(job_type="PrivateMC"),
    )

    def sites(**asked):
        return written(request, settings, data=("T3_US_D", "T2_XX_B"), **asked)["my.desired_sites"]

    assert sites() == sites(whitelist=lists.whitelist, blacklist=lists.blacklist) == '"T2_US_C,T2_XX_B"'
    assert sites(blacklist=("T2_XX_*",)) == sites(avoid=("T2_XX_B",)) == '"T2_US_C"'
    assert sites(whitelist=("T3_US_D",)) == '"T3_US_D"'
    for value, words in (("T2_XX_AA", "DESIRED_SITES .*Did you mean T2_XX_A"), ("", "names no site")):
        with pytest.raises(Refuse, match=words):
            placed(accepted(f'+DESIRED_SITES="{value}"'))


def test_what_a_site_allows_by_name_goes_as_it_stands_and_bans_still_hold():
    settings = allowing(attributes=["DESIRED_SITES"], commands=["request_memory"])
    request = accepted("+DESIRED_SITES = TARGET.GLIDEIN_CMSSite", "request_memory = 9 GB", settings=settings)
    assert written(request, settings)["request_memory"] == "9 GB"
    found = verdicts([slot("T2_XX_A"), slot("T2_XX_B")], request, settings)
    assert (found["T2_XX_A"].fits, found["T2_XX_B"].fits) == (False, True)


def test_a_grant_holds_for_its_users_and_its_names_only():
    grant = {"users": ["hc-*"], "commands": ["accounting_group", "accounting_group_user"]}
    settings = allowing(grants={"hammercloud": grant | {"attributes": ["CRAB_HC"]}})
    request = accepted(*ACCOUNTED, settings=settings, user=Submitter(name="hc-robot"))
    only_operators = slot("T2_XX_B", start='TARGET.AccountingGroup == "highprio.cmsdataops"')
    assert verdicts([only_operators], request, settings)["T2_XX_B"].fits
    with pytest.raises(Refuse, match="3 things"):
        accepted(*ACCOUNTED, settings=settings)
    with pytest.raises(Refuse, match="CRAB_UserHN"):
        accepted('+CRAB_UserHN="bob"', settings=settings, user=request.user)


def test_a_line_that_is_forbidden_after_admission_reaches_no_submit_file(tmp_path):
    before = convert({"extra_jdl": {"attributes": ["CRAB_HC"]}}, Settings)
    with scratch_artifacts() as (artifacts, _):
        request = read_task(write_task(tmp_path, Debug={"extraJDL": ["+CRAB_HC=True"]}), before, artifacts)
        assert b"MY.CRAB_HC = True" in artifacts.get(dry_run(request, before, artifacts).round.description)
        with pytest.raises(Refuse, match="CRAB_HC belongs to HTCondor or CRAB"):
            dry_run(request, Settings(), artifacts)
    with pytest.raises(Refuse, match="CRAB_HC belongs to HTCondor or CRAB"):
        placed(request)


def job_attributes(folder, **sections):
    """Return the lines of Job.submit, by name."""
    with scratch_artifacts() as (artifacts, _):
        request = read_task(write_task(folder, **sections), Settings(), artifacts)
        bundle = dry_run(request, Settings(), artifacts).round.bundle
        with artifacts.open(bundle) as file, tarfile.open(fileobj=file) as tar:
            lines = tar.extractfile("Job.submit").read().decode().splitlines()
    return dict(line.removeprefix("MY.").partition(" = ")[::2] for line in lines)


@pytest.mark.parametrize(
    ("activity", "expected"),
    [
        ("hctestnew", ["Test", "HammerCloud", "hctestnew"]),
        ("test-HC", ["Test", "HammerCloud", "test-HC"]),
        ("analysistest", ["Analysis", "User", "script"]),
    ],
)
def test_the_activity_decides_how_jobs_are_counted(tmp_path, activity, expected):
    found = job_attributes(tmp_path, General={"activity": activity})
    assert [found[name].strip('"') for name in ("CMS_Type", "CMS_WMTool", "CMS_TaskType")] == expected


@pytest.mark.parametrize(
    ("selection", "runs", "lumis"),
    [
        ({"lumiMask": "mask.json", "runRange": "7-8"}, ["7"], ["1,10,20,25"]),
        ({"runRange": "7-8"}, ["7", "8"], ["1,268435455"] * 2),
        ({"runRange": "7-999999"}, None, None),
        ({"lumiMask": "long.json"}, None, None),
        ({}, [], []),
    ],
)
def test_the_splitting_arguments_are_written_as_crab_does(tmp_path, selection, runs, lumis):
    (tmp_path / "mask.json").write_text('{"7": [[1, 10], [20, 25]], "9": [[1, 1]]}')
    (tmp_path / "long.json").write_text(f'{{"7": {[[n, n] for n in range(1, 30000, 2)]}}}')
    (tmp_path / "files.json").write_text('[{"lfn": "/store/a.root", "events": 9, "lumis": {"7": [1]}}]')
    data = {"catalog": "files.json", "splitting": "LumiBased", **selection}
    found = job_attributes(tmp_path, JobType={"pluginName": "Analysis"}, Data=data)
    arguments = ast.literal_eval(found["CRAB_AlgoArgs"].strip('"'))
    assert (arguments["lumis_per_job"], arguments.get("runs"), arguments.get("lumis")) == (1, runs, lumis)


@pytest.mark.parametrize("status", [1, 5])
def test_hammercloud_can_tell_a_removal_for_an_expired_proxy(tmp_path, status):
    reason = classad2.ExprTree(job_attributes(tmp_path)["PeriodicRemoveReason"])
    for expires, excused in ((1000, True), (2**40, False)):
        job = classad2.ClassAd(
            {
                "JobStatus": status,
                "EnteredCurrentStatus": 0,
                "x509UserProxyExpiration": expires,
                "Why": reason,
            }
        )
        assert ("due to proxy expiration" in job.eval("Why")) is excused


def test_the_dag_job_has_only_allowed_names_as_they_stand(tmp_path):
    lists = {"attributes": ["CRAB_HC", "WantDocker"], "dag_attributes": ["campus*"]}
    settings = convert({"extra_jdl": lists}, Settings)
    ads = {"FutureKnob": True, "CampusUnit": "a", "ProjectName": "p", "CRAB_HC": True, "WantDocker": True}
    lines = ["+cms_allow_overflow = false", "+Rank = 1", "+RequestDisk = 5", "rank = 2"]
    with scratch_artifacts() as (artifacts, _):
        request = read_task(write_task(tmp_path, Ads=ads, Debug={"extraJDL": lines}), settings, artifacts)
        plain, labelled = (
            set(artifacts.get(dry_run(each, settings, artifacts).round.description).decode().splitlines())
            for each in (replace(request, ads={}, extra_jdl=()), request)
        )
    assert {line for line in labelled - plain if "CRAB_Task" not in line} == {
        *(
            'MY.CampusUnit = "a"',
            'MY.ProjectName = "p"',
            "MY.CRAB_HC = true",
            "MY.cms_allow_overflow = false",
        ),
        *("MY.CRAB_Label_FutureKnob = true", "MY.CRAB_Label_WantDocker = true", "MY.CRAB_Label_Rank = 1"),
    }
