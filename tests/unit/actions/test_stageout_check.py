"""The test write before any job runs, at a real XRootD and a real WsgiDAV."""

import threading

import pytest

from actions.checks import StageoutCheck
from tests.support.stageout import SITE
from tests.support.stageout import commands as folder_commands
from tests.support.webdav import scripted_door, stored_files, webdav_server
from tests.support.wrapper import context_for, request_for
from tests.support.xrootd import xrootd_site
from worker.api import OutputRequest, Refuse, Submitter
from worker.stack.children import free_port

pytestmark = pytest.mark.slow

ALICE = Submitter(name="alice", dn="/DC=test/CN=alice")


@pytest.fixture(scope="module")
def running_site():
    with xrootd_site() as site:
        yield site


@pytest.fixture
def site(running_site):
    running_site.empty()
    return running_site


def as_alice(site):
    return {
        "credentials": {"plugin": "file", "proxy_file": site.proxy()},
        "access": {"groups": {"alice": ["/cms"]}},
        "tls": {"ca": str(site.authority.ca_folder)},
    }


def step(url, settings=None, stageout=None, activity=None, **output):
    output = OutputRequest(**{"destination": SITE, **output})
    request = request_for(ALICE, output_files=("a.root",), output=output, activity=activity)
    return context_for(
        request, {"stageout": {"endpoints": {SITE: url}, **(stageout or {})}, **(settings or {})}
    )


def check(*arguments, **keywords):
    return StageoutCheck().run(step(*arguments, **keywords))


def everything(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_a_user_who_can_write_passes_and_nothing_is_left(site):
    done = check(site.url, as_alice(site), lfn_base="/store/user/alice/new/deeper/")
    assert (done.summary, done.warnings) == (
        f"alice can write to /store/user/alice/new/deeper at {SITE}.",
        [],
    )
    assert everything(site.disk) == ["store", "store/user"]

    (site.disk / "store/user/alice/empty").mkdir(parents=True)
    by_file = {**as_alice(site), "tls": {"ca": str(site.authority.ca_file)}}
    assert not check(site.url, by_file, lfn_base="/store/user/alice/empty").warnings
    assert everything(site.disk / "store/user") == ["alice", "alice/empty"]


def test_a_refusal_names_the_remedy_and_the_workers_own_logins_are_not_tried(site, monkeypatch):
    monkeypatch.setenv("BEARER_TOKEN", site.token("bob"))
    words = f"alice may not write to /store/user/bob at {SITE}. Choose a storageSite .* ask that site.* 403"
    with pytest.raises(Refuse, match=words) as refusal:
        check(site.url, as_alice(site), lfn_base="/store/user/bob")
    assert refusal.value.code == "cannot_write"

    monkeypatch.setenv("X509_USER_PROXY", site.proxy())
    assert check(site.url).summary.endswith("was not tested: this TaskWorker has no proxy of the user's.")
    assert everything(site.disk) == ["store", "store/user"]


def test_a_full_disk_is_refused():
    with (
        scripted_door(lambda request: request.reply(507 if request.command == "PUT" else 404)) as url,
        pytest.raises(Refuse, match=r"no room in /store/user/alice at .* Delete files there, ask"),
    ):
        check(url)


def test_a_site_that_takes_files_but_does_not_rename_them_is_refused(tmp_path):
    with (
        webdav_server(tmp_path, meddle=lambda got: got["REQUEST_METHOD"] == "MOVE" and ("403 No", [])) as url,
        pytest.raises(Refuse, match=r"may not write.* MOVE"),
    ):
        check(url)
    assert not stored_files(tmp_path)


def test_a_fault_of_the_site_is_only_a_warning(site):
    def warning(*arguments, **keywords):
        [text] = check(*arguments, **keywords).warnings
        assert text.startswith("It could not be tested whether alice can write")
        return text

    assert "refused" in warning(f"dav://127.0.0.1:{free_port()}")
    assert "certificate verify failed" in warning(site.url, {**as_alice(site), "tls": {}})
    with scripted_door(lambda request: request.reply(503)) as url:
        assert "503" in warning(url)
    ended = threading.Event()
    with scripted_door(lambda _: ended.wait()) as url:
        try:
            assert "stood still" in warning(url, stageout={"check_stall_s": 0.1})
        finally:
            ended.set()


def test_a_file_that_cannot_be_removed_is_named_and_goes_at_the_next_try(tmp_path):
    down = True

    def meddle(environ):
        return down and environ["REQUEST_METHOD"] == "DELETE" and ("503 Busy", [])

    with webdav_server(tmp_path, meddle=meddle) as url:
        [warning] = check(url).warnings
        [left] = stored_files(tmp_path)
        assert f"{left.rpartition('/')[2]} may be left in /store/user/alice" in warning
        down = False
        assert not check(url).warnings
    assert not stored_files(tmp_path)


def test_a_new_folder_stays_if_a_job_has_stored_a_file_in_it_meanwhile(tmp_path):
    def another_job(environ):
        if environ["REQUEST_METHOD"] == "PUT":
            (tmp_path / "store/user/alice/new/result.root").write_text("precious")

    with webdav_server(tmp_path, meddle=another_job) as url:
        check(url, lfn_base="/store/user/alice/new/deeper")
    assert everything(tmp_path / "store/user") == ["alice", "alice/new", "alice/new/result.root"]


@pytest.mark.parametrize(
    "output",
    [
        {"destination": "{url}"},
        {"lfn_base": "{url}/store/user/alice"},
        {"lfn_base": "/store/user/alice/../../../admin"},
        {"lfn_base": "/store/user/alice/%2e%2e"},
        {"lfn_base": "/store/user/alice?authz=x"},
        {"lfn_base": "/store/user/alice\r\nHost: other"},
        {"lfn_base": "@127.0.0.1/store/user/alice"},
        {"lfn_base": "/store/data/Run2026"},
    ],
)
def test_a_task_cannot_choose_the_address(output):
    asked = []
    with scripted_door(lambda request: asked.append(request.path)) as url, pytest.raises(Refuse):
        check(url, **{key: value.format(url=url) for key, value in output.items()})
    assert asked == []


def test_other_protocols_go_through_the_sites_commands_with_only_the_proxy(site, tmp_path, monkeypatch):
    monkeypatch.setenv("WORKERS_SECRET", "1")
    copy = f'env > {tmp_path}/seen; install -D "$0" "$1"'
    commands = folder_commands(copy)
    lacking = commands | {"rename_command": ["no-such-rename", "{source}", "{destination}"]}
    assert "lacks the programs" in check(f"{tmp_path}/disk", as_alice(site), lacking).summary

    assert "can write" in check(f"{tmp_path}/disk", as_alice(site), commands).summary
    seen = (tmp_path / "seen").read_text()
    assert "X509_USER_PROXY=/" in seen and "WORKERS_SECRET" not in seen
    assert not stored_files(tmp_path / "disk")

    commands["command"][2] = "echo Permission denied; false"
    with pytest.raises(Refuse, match=r"may not write.* Permission denied"):
        check(f"{tmp_path}/disk", as_alice(site), commands)


@pytest.mark.parametrize(
    ("changes", "tested"),
    [
        ({}, True),
        ({"transfer_outputs": False, "save_logs": True}, True),
        ({"transfer_outputs": False}, False),
        ({"destination": None}, False),
        ({"lfn_base": "/store/user//rucio/alice"}, False),
        ({"lfn_base": "/store/user/rucioso"}, True),
        ({"stageout": {"check": False}}, False),
        ({"stageout": {"endpoints": {}}}, False),
        ({"activity": "hctest", "settings": {"sites": {"run_everywhere_activities": ["hctest"]}}}, False),
    ],
)
def test_which_tasks_are_tested(changes, tested):
    context = step("davs://se.test", **changes)
    assert StageoutCheck().applies(context.request, context.settings) == tested
