"""Outputs on their way to a storage site, against a real WebDAV server."""

import io
import json
import socket
import tarfile
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from actions.payload import task_file
from tests.support.certificates import Authority
from tests.support.webdav import stored_files, webdav_server
from tests.support.wrapper import Slot, context_for, request_for
from worker.errors import Refuse, Retry
from worker.model.jobs import JobSpec
from worker.model.request import DataRequest, OutputRequest

SITE = "T2_XX_Store"
FOLDER = "/store/user/alice/CRAB_UserFiles/crab_skim/261214_091502"
BOTH = {f"{FOLDER}/0000/a_7.root": b"first\n", f"{FOLDER}/0000/b_7": b"second\n"}


@pytest.fixture
def disk(tmp_path):
    return tmp_path / "disk"


@pytest.fixture
def slot(tmp_path):
    def make(
        url, job_id="7", script="echo first > a.root; echo second > b; echo said", output=None, **settings
    ):
        output = OutputRequest(destination=SITE, **output or {})
        request = request_for(script="go.sh", output_files=("a.root", "b"), output=output)
        settings = {"stageout": {"endpoints": {SITE: url}, **settings}}
        job = JobSpec(id=job_id, keep_outputs=not job_id.startswith("0-"))
        return Slot(
            tmp_path / f"slot {len(list(tmp_path.iterdir()))}", request, {"go.sh": script}, job, settings
        )

    return make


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


@pytest.mark.parametrize(
    ("method", "status", "headers", "code", "words"),
    [
        ("PUT", "503 Service Unavailable", [], 60307, "503 Service Unavailable"),
        ("PUT", "403 Forbidden", [], 60322, "403 Forbidden"),
        ("PUT", "507 Insufficient Storage", [], 60323, "507"),
        ("PUT", "201 Created", [], 60307, "404"),
        ("HEAD", "200 OK", [("Content-Length", "0")], 60307, "0 bytes in place of 7"),
        ("HEAD", "200 OK", [("Digest", "adler32=0a1b2c3d")], 60307, "checksum"),
        ("HEAD", "200 OK", [("Digest", "adler32=0b510287")], 0, "Stored"),
    ],
)
def test_a_failed_transfer_fails_the_job_and_leaves_no_file(slot, disk, method, status, headers, code, words):
    def meddle(environ):
        second_file = environ["REQUEST_METHOD"] == method and environ["PATH_INFO"].endswith("b_7")
        return (status, headers) if second_file else None

    with webdav_server(disk, meddle=meddle) as url:
        report = slot(url).run().report
    assert report.exit_code == code and words in report.message
    assert stored_files(disk) == ({} if code else BOTH)


def test_a_door_may_redirect_before_it_has_read_the_file(slot, disk):
    class Door(BaseHTTPRequestHandler):
        def redirect(self):
            self.send_response(307)
            self.send_header("Location", url.replace("dav", "http") + self.path)
            self.end_headers()

        do_PUT = do_HEAD = do_MKCOL = do_DELETE = redirect

    with webdav_server(disk) as url, HTTPServer(("127.0.0.1", 0), Door) as door:
        threading.Thread(target=door.serve_forever, args=(0.05,), daemon=True).start()
        job = slot(
            f"http://127.0.0.1:{door.server_port}/", script="head -c 20000000 /dev/zero | tee b > a.root"
        )
        status = job.run().status
        door.shutdown()
    assert status == 0 and [len(data) for data in stored_files(disk).values()] == [20_000_000] * 2


def test_a_silent_site_is_given_up(slot):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        report = slot(f"dav://127.0.0.1:{silent.getsockname()[1]}", timeout_s=0.3).run().report
    assert report.exit_code == 60403 and "after 0.3 s" in report.message


def test_the_sites_command_does_the_copying(slot, disk):
    outcome = slot(str(disk), command=["install", "-D", "{source}", "{destination}"]).run()
    assert outcome.status == 0 and stored_files(disk) == BOTH


@pytest.mark.parametrize(
    ("command", "timeout_s", "code", "words"),
    [
        (
            ["sh", "-c", 'install -D "$0" "$1"; [ -z "${1##*.root}" ] || ! echo full'],
            60,
            60307,
            "lines:\nfull",
        ),
        (["sh", "-c", "sleep 600"], 0.3, 60403, "given up"),
        (["no-such-copy"], 60, 60307, "no-such-copy cannot be run"),
    ],
)
def test_a_command_that_fails_fails_the_job(slot, disk, command, timeout_s, code, words):
    commands = {"command": [*command, "{source}", "{destination}"], "remove_command": ["rm", "{destination}"]}
    report = slot(str(disk), timeout_s=timeout_s, **commands).run().report
    assert report.exit_code == code and words in report.message
    assert not stored_files(disk)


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
        ({"lfn_base": "/store/user/rucio/alice"}, "transfers by Rucio"),
        ({"publish_name": "a/b"}, "outputDatasetTag puts 'a/b'"),
        ({"primary_dataset": "a?b"}, "primary dataset puts"),
        ({"name": "my plot.png"}, "output file puts 'my plot.png'"),
        ({"name": "x" * 433}, "501 characters"),
        ({"destination": "t2_xx_store"}, "Did you mean T2_XX_Store"),
        ({"destination": "davs://elsewhere.test"}, "not a site"),
    ],
)
def test_a_place_that_breaks_the_rules_is_refused(parts, words):
    with pytest.raises(Refuse, match=words):
        target(**parts)


def test_without_storage_sites_the_user_is_told_where_the_outputs_are(tmp_path):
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
        {"rse": "T1_XX_One_Tape", "protocols": [webdav("site-ro", prefix="davs://tape.test")]},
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
        target(settings, destination="T1_XX_One_Tape")
    with pytest.raises(Retry, match="T2_XX_Broken cannot be read"):
        target(settings, destination="T2_XX_Broken")
    with pytest.raises(Retry, match="has no site"):
        target({"siteconf": str(tmp_path / "unmounted")})


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"command": ["cp", "{source}"]}, "must hold"),
        ({"endpoints": {SITE: "root://se.test/"}}, "needs a command"),
    ],
)
def test_settings_that_cannot_work_are_rejected(settings, words):
    with pytest.raises(Refuse, match=words):
        target(settings)
