"""Outputs on their way to a storage site, against a real WebDAV server."""

import io
import json
import tarfile

import pytest

from tests.support.certificates import Authority
from tests.support.stageout import BOTH, FOLDER, SITE, commands
from tests.support.stageout import disk as disk
from tests.support.stageout import slot as slot
from tests.support.webdav import stored_files, webdav_server
from tests.support.wrapper import Slot, context_for, request_for, task_file
from worker.errors import Refuse, Retry
from worker.model.request import DataRequest, OutputRequest

pytestmark = pytest.mark.slow


def test_outputs_and_logs_arrive_under_crabs_names_with_the_users_proxy(slot, disk, tmp_path):
    authority = Authority(tmp_path / "ca")
    trust = {"X509_CERT_DIR": str(authority.ca_folder)}
    proxy = {"X509_USER_PROXY": str(authority.proxy(authority.client("alice")))}
    with webdav_server(disk, authority=authority) as url:
        unknown_server, no_proxy = slot(url).run(**proxy).report, slot(url).run(**trust).report
        assert (unknown_server.exit_code, no_proxy.exit_code) == (60307, 60307)
        assert "certificate verify failed" in unknown_server.message and not stored_files(disk)

        slot(url, "1000", "head -c 3000000 /dev/zero > a.root; touch b").run(**proxy, **trust)
        assert [len(data) for _, data in sorted(stored_files(disk).items())] == [3_000_000, 0]
        again = slot(url, "1000", output={"save_logs": True}).run(**proxy, **trust)
    stored = stored_files(disk)
    with tarfile.open(fileobj=io.BytesIO(stored.pop(f"{FOLDER}/0001/log/cmsRun_1000.log.tar.gz"))) as logs:
        assert b"\nsaid\n" in logs.extractfile("cmsRun-stdout-1000.log").read()
    assert stored == {f"{FOLDER}/0001/a_1000.root": b"first\n", f"{FOLDER}/0001/b_1000": b"second\n"}
    assert not again.outputs and f"Stored at {SITE} in {FOLDER}/0001/" in again.report.message


def test_only_successful_jobs_that_are_meant_to_store_anything_do(slot, disk):
    with webdav_server(disk) as url:
        assert slot(url, script="touch a.root b; false").run().status == 1
        assert slot(url, "0-1").run().status == 0
        assert slot(url, "2-5", output={"transfer_outputs": False, "save_logs": True}).run().status == 0
    assert list(stored_files(disk)) == [f"{FOLDER}/0000/log/cmsRun_2-5.log.tar.gz"]


def test_the_sites_command_does_the_copying(slot, disk):
    outcome = slot(str(disk), **commands()).run()
    assert outcome.status == 0 and stored_files(disk) == BOTH


def target(settings=None, name="out.root", data=None, **output):
    output = OutputRequest(**{"destination": SITE, **output})
    request = request_for(output_files=(name,), output=output, data=data or DataRequest())
    settings = {"stageout": settings or {"endpoints": {SITE: "davs://se.test/cms"}}}
    return json.loads(task_file(context_for(request, settings)))["body"]["stageout"]


@pytest.mark.parametrize(
    ("parts", "folder"),
    [
        (
            {"data": DataRequest(dataset="/Muon/Run3-v1/AOD"), "publish_name": f"my-tag-{'0' * 32}"},
            "/store/user/alice/Muon/my-tag",
        ),
        (
            {"lfn_base": "/store/group/top/v2/", "primary_dataset": "TT", "publish_name": "my-tag"},
            "/store/group/top/v2/TT/my-tag",
        ),
    ],
)
def test_the_folder_follows_crabs_layout(parts, folder):
    assert target(**parts)["url"] == f"davs://se.test/cms{folder}/261214_091502"


@pytest.mark.parametrize(
    ("parts", "words"),
    [
        ({"lfn_base": "/store/data/x"}, "must be a folder in"),
        ({"lfn_base": "/store/user/"}, "must be a folder in"),
        ({"lfn_base": "/store/user/alice/../bob"}, "outLFNDirBase puts '..'"),
        ({"lfn_base": "/store/user/rucio/alice"}, "transfers by Rucio, for which .* is not set up"),
        ({"lfn_base": "/store/user/rucio/alice2"}, "must lie in /store/user/rucio/alice/"),
        ({"lfn_base": "/store/group/rucio/"}, "must lie in .* /store/group/rucio/<group>/"),
        ({"publish_name": "a/b"}, "outputDatasetTag puts 'a/b'"),
        ({"primary_dataset": "a?b"}, "primary dataset puts"),
        ({"name": "my plot.png"}, "output file puts 'my plot.png'"),
        ({"name": "x" * 432}, "501 characters"),
        ({"destination": "t2_xx_store"}, "Did you mean T2_XX_Store"),
        ({"destination": "davs://elsewhere.test"}, "not a site"),
    ],
)
def test_a_place_that_breaks_the_rules_is_refused(parts, words):
    with pytest.raises(Refuse, match=words):
        target(**parts)


def test_without_storage_sites_a_real_pool_refuses_a_storage_site():
    request = request_for(script="go.sh", output_files=("b",), output=OutputRequest(destination=SITE))
    with pytest.raises(Refuse, match=f"storageSite '{SITE}' cannot be served.* stageout.endpoints"):
        task_file(context_for(request, {"collector": "pool.test"}))


def test_on_the_local_pool_the_user_is_told_where_the_outputs_are(tmp_path):
    request = request_for(script="go.sh", output_files=("b",), output=OutputRequest(destination=SITE))
    context = context_for(request)
    task_file(context)
    assert f"Nothing is sent to {SITE}" in context.record.warnings[0]
    assert Slot(tmp_path, request, {"go.sh": "touch b"}).run().outputs == {"b_7": b""}


def test_urls_come_from_the_sites_storage_json(tmp_path):
    def webdav(access="global-rw", **how):
        return {"protocol": "WebDAV", "access": access, **how}

    paths = [{"lfn": "/+store/temp/(.*)", "pfn": "/scratch/$1"}, {"lfn": "/+(.*)", "pfn": "/disk/$1"}]
    door = webdav(rules=[{"lfn": "/+(.*)", "pfn": "davs://one.test/$1", "chain": "paths"}])
    volumes = [
        {"rse": "T1_XX_One_Disk", "protocols": [{"protocol": "paths", "rules": paths}, door]},
        {"rse": "T1_XX_One_Cache", "protocols": [webdav("site-ro", prefix="davs://tape.test")]},
        {"rse": "T3_XX_Guest", "protocols": [webdav(prefix="davs://guest.test/cms")]},
        {"rse": None},
    ]
    for site, text in {"T1_XX_One": "\ufeff" + json.dumps(volumes), "T2_XX_Broken": "[{"}.items():
        (tmp_path / site).mkdir()
        (tmp_path / site / "storage.json").write_text(text)
    settings = {"siteconf": str(tmp_path)}
    assert target(settings, destination="T1_XX_One_Disk")["url"] == f"davs://one.test/disk{FOLDER}"
    assert target(settings, destination="T3_XX_Guest")["url"] == f"davs://guest.test/cms{FOLDER}"
    with pytest.raises(Refuse, match="does not let jobs write"):
        target(settings, destination="T1_XX_One_Cache")
    with pytest.raises(Retry, match="T2_XX_Broken cannot be read"):
        target(settings, destination="T2_XX_Broken")
    with pytest.raises(Retry, match="has no site"):
        target({"siteconf": str(tmp_path / "unmounted")})


@pytest.mark.parametrize(
    ("site", "words"),
    [
        ("T1_XX_One_Tape", "is a tape volume.* such as T1_XX_One_Disk"),
        ("T1_XX_One_Archive", "is a tape volume.* such as T1_XX_One_Disk"),
        ("T1_XX_One_MSS", "is a tape volume.* such as T1_XX_One_Disk"),
        ("T0_XX_Zero_Tape", r"is a tape volume.* where you have space\.$"),
        ("T1_XX_One_Tap", "Did you mean T1_XX_One_Disk"),
        ("T2_XX_Rules", "only through Rucio.* /store/user/rucio/<login>/.* another storageSite"),
    ],
)
def test_tape_and_sites_that_insist_on_rucio_are_refused(tmp_path, site, words):
    protocols = [{"protocol": "WebDAV", "access": "global-rw", "prefix": "davs://one.test"}]
    kinds = {"T1_XX_One_Disk": "DISK", "T1_XX_One_Tape": None, "T1_XX_One_Archive": "TAPE"}
    volumes = [{"rse": name, "type": kind, "protocols": protocols} for name, kind in kinds.items()]
    (tmp_path / "T1_XX_One").mkdir()
    (tmp_path / "T1_XX_One/storage.json").write_text(json.dumps(volumes))
    endpoints = dict.fromkeys(["T0_XX_Zero_Tape", "T2_XX_Rules"], "davs://se.test")
    settings = {"siteconf": str(tmp_path), "endpoints": endpoints, "rucio_only_sites": ["T2_XX_Rules"]}
    with pytest.raises(Refuse, match=words):
        target(settings, destination=site)
    assert target(settings, destination=site, transfer_outputs=False) is None


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": ["cp", "{source}"]}, "must hold"),
        (commands() | {"rename_command": []}, "command needs rename_command .*gfal-rename"),
        ({"endpoints": {SITE: "root://se.test/"}}, "needs a command"),
        ({"token_domains": ["*.se.test"]}, "token_domains holds"),
    ],
)
def test_settings_that_cannot_work_are_rejected(settings, words):
    with pytest.raises(Refuse, match=words):
        target(settings)
