"""Asks a real XRootD, a real WsgiDAV and a folder for the files that a job has stored."""

import shutil

import pytest

from tests.support.stageout import FOLDER, SITE, commands, storing_slot
from tests.support.webdav import scripted_door, webdav_server
from tests.support.wrapper import context_for, request_for
from tests.support.xrootd import xrootd_site
from worker.api import FileKind, OutputFile, OutputRequest, replace
from worker.results.stored_outputs import Presence, StoredOutputs
from worker.stack.children import free_port

pytestmark = pytest.mark.slow

FILE = OutputFile(kind=FileKind.OTHER, lfn=f"{FOLDER}/0000/b_7", size=7, adler32="0b510287", site=SITE)


@pytest.fixture(autouse=True)
def no_proxy(monkeypatch, tmp_path):
    monkeypatch.setenv("X509_USER_PROXY", str(tmp_path / "none"))


def outputs(url, **stageout):
    request = request_for(output=OutputRequest(destination=SITE))
    settings = {"stageout": {"endpoints": {SITE: url} if url else {}, **stageout}}
    return StoredOutputs(context_for(request, settings).services, request)


def check(url, file=FILE, **stageout):
    with outputs(url, **stageout) as stored:
        return stored.check(file)


def assert_each_change_is_seen(disk, url, **stageout):
    path = disk / FILE.lfn[1:]
    assert check(url, **stageout).presence is Presence.PRESENT
    for content, words in [("Second\n", "its Adler-32 is"), ("sec", "it has 3 bytes")]:
        path.write_text(content)
        checked = check(url, **stageout)
        assert checked.presence is Presence.CHANGED and words in checked.reason
    path.unlink()
    assert check(url, **stageout).presence is Presence.GONE
    shutil.rmtree(disk / "store/user/alice")
    assert check(url, **stageout).presence is Presence.GONE
    shutil.rmtree(disk / "store")
    assert check(url, **stageout).presence is Presence.UNKNOWN, "as when the disk is not mounted"


def test_xrootd_is_asked_with_the_users_proxy(tmp_path, monkeypatch):
    with xrootd_site() as site:
        login = {**site.trust, "X509_USER_PROXY": site.proxy()}
        assert replace(storing_slot(tmp_path, site.url).run(**login).files.outputs[1], cksum=0) == FILE
        assert "does not trust its certificate" in check(site.url).reason
        monkeypatch.setenv("X509_CERT_DIR", login["X509_CERT_DIR"])
        anonymous = check(site.url)
        assert anonymous.presence is Presence.UNKNOWN and "voms-proxy-init" in anonymous.reason
        monkeypatch.setenv("X509_USER_PROXY", login["X509_USER_PROXY"])
        assert_each_change_is_seen(site.disk, site.url)


def test_at_a_site_without_checksums_the_file_is_read(tmp_path):
    with webdav_server(tmp_path / "disk") as url:
        storing_slot(tmp_path, url).run()
        assert_each_change_is_seen(tmp_path / "disk", url)


def test_a_site_may_be_a_folder(tmp_path):
    storing_slot(tmp_path, str(tmp_path / "disk"), **commands()).run()
    assert_each_change_is_seen(tmp_path / "disk", str(tmp_path / "disk"), **commands())


@pytest.mark.parametrize("status", [401, 403, 404, 500, 503])
def test_a_site_that_does_not_say_has_lost_nothing(status):
    with scripted_door(lambda request: request.reply(status)) as url:
        assert check(url).presence is Presence.UNKNOWN


def test_nor_has_one_that_cannot_be_asked():
    assert "did not answer" in check(f"dav://127.0.0.1:{free_port()}").reason
    assert "not reached by WebDAV" in check("root://se.test/", **commands()).reason
    assert "neither stageout.endpoints" in check(None).reason


@pytest.mark.parametrize("lfn", ["/store/user/bob/a", f"{FOLDER}/../../a", f"{FOLDER}/a?b=c"])
def test_a_job_cannot_choose_the_address(lfn):
    asked, file = [], replace(FILE, lfn=lfn)
    with scripted_door(asked.append) as url:
        assert (check(url, file).presence, outputs(url).location(file), asked) == (Presence.UNKNOWN, lfn, [])


def test_the_location_is_at_the_destination_wherever_the_job_wrote():
    file = replace(FILE, site="T2_XX_Near")
    assert outputs("davs://se.test/cms").location(file) == f"davs://se.test/cms{FILE.lfn}"
    assert outputs(None).location(file) == FILE.lfn
