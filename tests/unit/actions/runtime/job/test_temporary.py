"""Where jobs leave their files for Rucio."""

import json
import re

import pytest

from actions.dag.task_json import task_description
from tests.support.stageout import SCRIPT
from tests.support.webdav import stored_files, webdav_server
from tests.support.wrapper import Slot, context_for, request_for
from worker.api import Fail, OutputRequest, Refuse

RUCIO = {"data": {"rucio_url": "https://rucio.test"}}


def request(destination="T2_XX_Far"):
    output = OutputRequest(destination=destination, lfn_base="/store/user/rucio/alice")
    return request_for(script="go.sh", output_files=("a.root", "b"), output=output)


def test_two_runs_of_one_attempt_share_no_file_and_a_site_without_storage_says_so(tmp_path):
    def run(folder, site):
        settings = {**RUCIO, "stageout": {"endpoints": {site: url}}}
        return Slot(tmp_path / folder, request(), {"go.sh": SCRIPT}, settings=settings).run().report

    with webdav_server(tmp_path / "disk") as url:
        reports = [run("first", "T3_XX_Test_Disk"), run("second", "T3_XX_Test"), run("third", "T2_XX_Other")]
    assert [report.exit_code for report in reports] == [0, 0, 60307]
    assert reports[0].message.startswith("Left at T3_XX_Test_Disk for Rucio")
    assert "No temporary storage is known for jobs at T3_XX_Test" in reports[2].message
    folder = r"/store/temp/user/alice\.[0-9a-f]{40}/alice/CRAB_UserFiles/crab_skim/261214_091502/0000"
    names = [
        re.fullmatch(rf"{folder}/(.*)\.[0-9a-f]{{16}}", lfn)[1] for lfn in stored_files(tmp_path / "disk")
    ]
    assert sorted(names) == ["a_7.root", "a_7.root", "b_7", "b_7"]


def test_each_site_gets_a_disk_that_jobs_can_write_to(tmp_path):
    def volume(name, access="global-rw"):
        return {
            "rse": name,
            "protocols": [{"protocol": "WebDAV", "access": access, "prefix": f"davs://{name}"}],
        }

    def keepers(**more):
        settings = {"siteconf": str(tmp_path), "rucio_only_sites": ["T2_XX_Far"], **more}
        told = task_description(context_for(request(), {**RUCIO, "stageout": settings}))["stageout"]
        places = told["temporary"]["places"]
        assert all(url == f"davs://{name}{told['temporary']['lfn']}" for name, url in places.values())
        return {site: name for site, (name, _) in places.items()}

    sites = {
        "T1_XX_One": [volume("T1_XX_One_Tape"), volume("T1_XX_One_Disk")],
        "T2_XX_Far": [volume("T2_XX_Far")],
        "T3_XX_Cache": [volume("T3_XX_Cache", "site-ro")],
        "T3_XX_Broken": {},
    }
    for site, volumes in sites.items():
        (tmp_path / site).mkdir()
        (tmp_path / site / "storage.json").write_text(json.dumps(volumes))
    assert keepers() == {"*": "T2_XX_Far", "T1_XX_One": "T1_XX_One_Disk", "T2_XX_Far": "T2_XX_Far"}
    chosen = {"*": "T1_XX_One_Disk", "T1_XX_One": "T2_XX_Far"}
    assert keepers(temporary_sites=chosen) == {**chosen, "T2_XX_Far": "T2_XX_Far"}
    assert "*" not in keepers(temporary_sites={"*": "T3_XX_Broken"})
    with pytest.raises(Fail, match=r"stageout\.temporary_sites names T2_XX_Fra"):
        keepers(temporary_sites={"*": "T2_XX_Fra"})


@pytest.mark.parametrize(
    ("destination", "settings", "words"),
    [
        ("T2_XX_Far|T2_XX_Near", {}, "not the name of a storage site"),
        ("T2_XX_Far_Temp", {}, "not the name of a storage site"),
        ("T2_XX_Far", {"hooks": {"disabled": ["rucio"]}}, "for which this TaskWorker is not set up"),
    ],
)
def test_no_job_is_built_whose_files_would_stay_in_temporary_storage(destination, settings, words):
    settings = {**RUCIO, "stageout": {"endpoints": {"T2_XX_Far": "davs://far.test"}}, **settings}
    with pytest.raises(Refuse, match=words):
        task_description(context_for(request(destination), settings))
