"""A HammerCloud task and a user's habitual lines, judged by the ads that CMS's monitoring reads."""

import json
import tomllib

import pytest

from tests.support.service import ROOT
from tests.support.waiting import eventually
from worker.model.request import Submitter

SITE = "T1_XX_Tape"
LINES = [
    *("+CRAB_NoWNStageout=1", "+CRAB_JobReleaseTimeout=1", "+CRAB_NoWNStageout=1", "+CRAB_HC=True"),
    *("accounting_group=highprio", "accounting_group_user=cmsdataops"),
]


def hammercloud_task(service):
    """As HammerCloud writes it, with a script in place of CMSSW. Two jobs fill the site, and one waits."""
    file = service.task(
        '[ "$1" = 1 ] || sleep 600',
        General={
            "requestName": f"HC-211-{SITE}-110047-20241129144101",
            "activity": "hctest",
            "transferOutputs": False,
        },
        JobType={"pluginName": "Analysis", "priority": 600000, "maxJobRuntimeMin": 300},
        Data={"catalog": "files.json", "splitting": "LumiBased", "unitsPerJob": 15, "totalUnits": 60}
        | {"ignoreLocality": True, "publication": False, "outputDatasetTag": "0ea12bcd" * 4},
        Site={"whitelist": [SITE], "blacklist": ["T3*"], "ignoreGlobalBlacklist": True}
        | {"storageSite": "T2_CH_CERN"},
        Debug={"extraJDL": LINES},
    )
    data = {"lfn": "/store/a.root", "events": 900, "sites": ["T2_XX_Small"], "lumis": {"1": [*range(1, 91)]}}
    (file.parent / "files.json").write_text(json.dumps([data]))
    return file


def test_hammerclouds_jobs_run_at_their_site_and_a_kill_does_not_count_against_it(deploy, pool):
    granted = tomllib.loads((ROOT / "config/production/taskworker.toml").read_text())["extra_jdl"]
    [login] = granted["grants"]["hammercloud"]["users"]
    service = deploy({"extra_jdl": granted, "sites": {"banned": [SITE]}})
    file = hammercloud_task(service)
    assert "[extra_jdl.grants]" in service.cli("submit", file, check=2).stderr

    task = json.loads(file.read_text())
    file.write_text(json.dumps(task | {"Debug": {}}))
    name = service.submit(file, user=Submitter(name=login), extra_jdl=tuple(LINES))
    states = ["finished", "idle", "running", "running"]
    eventually(lambda: sorted(service.job_states(name).values()) == states, lambda: service.status(name), 150)
    service.cli("kill", name)
    assert service.wait(name)["status"] == "KILLED"

    expected = {
        **{"CMS_Type": "Test", "CMS_WMTool": "HammerCloud", "CMS_TaskType": "hctest", "CRAB_HC": True},
        **{"CRAB_Workflow": name, "CRAB_UserHN": login, "AccountingGroup": "highprio.cmsdataops"},
        **{"CRAB_JobCount": 4, "JobPrio": 600000, "DESIRED_SITES": SITE, "CRAB_TransferOutputs": 0},
        **{"CRAB_SiteWhitelist": [SITE], "CRAB_SiteBlacklist": ["T3*"]},
    }
    first, *killed = nodes = sorted(pool.nodes(name), key=lambda ad: ad["JobStatus"] != 4)
    assert [{key: ad.get(key) for key in expected} for ad in nodes] == [expected] * 4
    assert (first["JobStatus"], first["ExitCode"], first["MATCH_EXP_JOB_GLIDEIN_CMSSite"]) == (4, 0, SITE)
    reasons = [ad.get("RemoveReason", "") for ad in killed]
    assert all("condor_rm" in reason for reason in reasons), reasons
    assert pool.dags(name)[0]["RemoveReason"].startswith("The task was killed")


@pytest.mark.long
def test_a_users_lines_steer_the_job_and_it_reads_the_tasks_ads_in_every_round(deploy, pool, tmp_path):
    service = deploy({"extra_jdl": {"grants": {"all": {"users": ["*"], "attributes": ["AccountingGroup"]}}}})
    lines = [
        *('+REQUIRED_OS="rhel7"', '+DESIRED_Sites="T2_XX_Small,T2_US_Demo"', "request_memory=300"),
        *("My.CMS_ALLOW_OVERFLOW=False", '+AccountingGroup="highprio.guest"', "+MaxWallTimeMins=9999"),
    ]
    task = service.task(
        'cp "$_CONDOR_JOB_AD" ad.txt; [ "$1" = 1 ] || grep -q "^RequestMemory = 400" ad.txt || exit 9',
        jobs=2,
        JobType={"scramArch": "el9_amd64_gcc12", "outputFiles": ["ad.txt"]},
        Data={"outLFNDirBase": "/store/user/me", "outputPrimaryDataset": "Toy", "outputDatasetTag": "v1"},
        Site={"whitelist": ["T3_*"], "storageSite": "T2_CH_CERN"},
        Debug={"extraJDL": lines, "oneEventMode": True},
    )
    name = service.submit(task)
    assert service.wait(name)["status"] == "FAILED"
    service.cli("resubmit", name, "--maxmemory", "400", "--siteblacklist", "T2_US_*")
    service.until(name, lambda record: record.ended and len(record.rounds) == 2)
    service.cli("getoutput", name, "--out", tmp_path / "out")

    both = {
        **{"REQUIRED_OS": '"rhel7"', "CMS_ALLOW_OVERFLOW": "false", "AccountingGroup": '"highprio.guest"'},
        **{"JOBGLIDEIN_CMSSite": '"T2_XX_Small"', "JOB_CMSSite": '"T2_XX_Small"', "CRAB_JobCount": "2"},
        **{"CRAB_OutLFNDir": f'"/store/user/me/Toy/v1/{name.partition(":")[0]}"', "CRAB_oneEventMode": "1"},
        **{"CRAB_StageoutPolicy": '"remote"', "CRAB_SaveLogsFlag": "0", "CRAB_TransferOutputs": "1"},
        **{"CRAB_AdditionalOutputFiles": '{ "ad.txt" }', "CRAB_EDMOutputFiles": "{  }"},
        **{"MaxWallTimeMins": "1250", "CMS_Type": '"Analysis"', "CRAB_RequestedMemory": "300"},
    }
    own = [
        {"RequestMemory": "300", "DESIRED_SITES": '"T2_US_Demo,T2_XX_Small"', "CRAB_SiteBlacklist": "{  }"},
        {"RequestMemory": "400", "DESIRED_SITES": '"T2_XX_Small"', "CRAB_SiteBlacklist": '{ "T2_US_*" }'},
    ]
    for job_id, expected in enumerate(own, 1):
        text = (tmp_path / f"out/ad_{job_id}.txt").read_text()
        seen = dict(line.partition(" = ")[::2] for line in text.splitlines())
        assert {key: seen.get(key) for key in both | expected} == both | expected
