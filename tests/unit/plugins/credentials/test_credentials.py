"""The credentials plugins, against a real MyProxy server and the real VOMS clients."""

import os
import socket
import time

import pytest

from actions.checks import CredentialCheck
from tests.support.certificates import Identity
from tests.support.myproxy import iam_error, running_grid
from tests.support.wrapper import context_for, request_for
from worker.contracts.registry import CREDENTIALS
from worker.errors import Refuse, Retry, SettingsError
from worker.model.request import Submitter

pytestmark = pytest.mark.slow

HOUR = 3600


@pytest.fixture(scope="module")
def grid(tmp_path_factory):
    with running_grid(tmp_path_factory.mktemp("grid")) as grid:
        yield grid


@pytest.fixture(scope="module")
def alice(grid):
    return grid.member("alice", "/cms/de", "/cms/de/Role=priority")


@pytest.fixture
def context(grid, tmp_path):
    def make(user, more=None, **credentials):
        settings = {"home": str(tmp_path), **grid.settings(**credentials), **(more or {})}
        return context_for(request_for(user), settings)

    return make


@pytest.fixture
def plugin(context):
    def make(more=None, **credentials):
        services = context(Submitter(name="nobody"), more, **credentials).services
        return services.plugin(CREDENTIALS, services.settings.credentials.plugin)

    return make


def submitter(identity, **more):
    return Submitter(name=identity.dn.rpartition("=")[2], dn=identity.dn, **more)


def hours_left(credential):
    return (credential.expires - time.time()) / HOUR


def test_myproxy_gives_a_private_voms_proxy_for_each_role(plugin, alice, tmp_path, monkeypatch):
    monkeypatch.setenv("X509_USER_PROXY", "/the/workers/own")
    stale = tmp_path / "proxies" / ("0" * 64)
    stale.parent.mkdir(mode=0o755)
    stale.touch()
    os.utime(stale, (0, 0))
    myproxy = plugin(subjects={"alice": alice.dn})
    plain = myproxy.obtain(Submitter(name="alice"))
    with_role = myproxy.obtain(submitter(alice, vo="cms", group="de", role="priority"))
    assert (plain.groups, with_role.groups) == (("/cms", "/cms/de"), ("/cms/de", "/cms"))
    assert 166 < hours_left(plain) < 168
    assert set(stale.parent.iterdir()) == {plain.proxy, with_role.proxy} and plain.proxy != with_role.proxy
    assert [path.stat().st_mode & 0o777 for path in (stale.parent, plain.proxy)] == [0o700, 0o600]

    fetched = plain.proxy.read_bytes()
    assert myproxy.obtain(submitter(alice)).proxy.read_bytes() == fetched
    assert plugin(cache_s=0).obtain(submitter(alice)).proxy.read_bytes() != fetched


def test_an_outage_is_bridged_only_by_a_proxy_that_lasts(grid, plugin, alice):
    kept = plugin().obtain(submitter(alice)).proxy
    content = kept.read_bytes()
    grid.myproxy.stop()
    try:
        myproxy = plugin(cache_s=0)
        assert myproxy.obtain(submitter(alice)).proxy.read_bytes() == content
        with pytest.raises(Retry, match="Unable to connect"):
            myproxy.renew(submitter(alice))
        kept.write_bytes(grid.authority.proxy(alice, hours=1.01).read_bytes())
        with pytest.raises(Retry, match=r"has [01] h \d+ min left, and a submission needs 120 h. Try again"):
            myproxy.obtain(submitter(alice))
    finally:
        grid.myproxy.start()


def test_silent_servers_are_cut_off(plugin, alice, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        port = silent.getsockname()[1]
        with pytest.raises(Retry, match=r"myproxy-logon got no answer within 0\.3 s"):
            plugin(myproxy_server=f"localhost:{port}", timeout_s=0.3).obtain(submitter(alice))
    (tmp_path / "vomses").write_text(f'"cms" "localhost" "{port}" "/DC=test/CN=localhost" "cms"\n')
    with pytest.raises(Retry, match="VOMS gave no attributes"):
        plugin(vomses=str(tmp_path / "vomses")).obtain(submitter(alice))
    assert not list((tmp_path / "proxies").iterdir())


def test_a_short_delegation_cannot_submit_but_still_renews(grid, plugin):
    bob = submitter(grid.member("bob", hours=30))
    with pytest.raises(Refuse, match=r"has 2[89] h \d+ min left.*needs 120 h.*crab createmyproxy"):
        plugin().obtain(bob)
    assert 28 < hours_left(plugin().renew(bob)) < 30


def test_what_the_user_must_put_right_is_refused(grid, plugin, alice):
    def refused(user, words):
        with pytest.raises(Refuse, match=words):
            plugin().obtain(user)

    carol = grid.authority.client("carol")
    refused(Submitter(name="carol"), "No DN is known")
    refused(submitter(carol), "No credentials exist.*crab createmyproxy")
    grid.myproxy.delegate(carol, retriever=alice)
    refused(submitter(carol), "gives this TaskWorker no credential")
    grid.myproxy.delegate(carol, grid.service)
    refused(submitter(carol), "VOMS does not grant cms:/cms to carol")
    refused(submitter(alice, role="admin"), "VOMS does not grant cms:/cms/Role=admin")
    refused(submitter(alice, vo="-debug"), "cannot be the name")
    refused(submitter(alice, group="a&lifetime=1"), "cannot be the name")
    dave = grid.authority.client("dave")
    grid.myproxy.delegate(alice, grid.service, name_of=dave)
    refused(submitter(dave), "belongs to CN=alice,DC=test, not to /DC=test/CN=dave")


@pytest.mark.parametrize(
    ("answer", "error", "words"),
    [
        (
            iam_error(1004, "User alice needs to sign AUP for this organization in order to proceed."),
            Refuse,
            r"alice must sign the usage policy\. Sign the acceptable use policy \(AUP\) of cms",
        ),
        (iam_error(1004, "User 'alice' is not active.", old_format=True), Refuse, "VOMS does not grant"),
        (iam_error(1006, "Internal server error.", old_format=True), Retry, "Internal server error"),
        (("503 Service Unavailable", "<html>"), Retry, r"answers 503 Service Unavailable\.$"),
        (("200 OK", "<html>"), Retry, "incorrectly formatted.*usage policy"),
    ],
)
def test_iams_reason_is_found_though_the_client_drops_it(
    grid, plugin, alice, monkeypatch, answer, error, words
):
    monkeypatch.setattr(grid.voms, "as_iam", answer)
    with pytest.raises(error, match=words):
        plugin().obtain(submitter(alice))


def test_myproxy_needs_its_settings_and_tools(plugin, grid, monkeypatch):
    with pytest.raises(Refuse, match="needs myproxy_server"):
        plugin(myproxy_server=None)
    with pytest.raises(SettingsError, match=r"needs tls\.certificate"):
        plugin({"tls": {}})
    monkeypatch.setenv("PATH", "/nowhere")
    with pytest.raises(SettingsError, match="myproxy-logon is missing"):
        plugin()


@pytest.fixture
def files(tmp_path):
    return {"plugin": "file", "proxy_file": str(tmp_path / "{user}.pem")}


def put(path, content, mode=0o600):
    path.write_bytes(content)
    path.chmod(mode)


def test_a_proxy_file_lasts_as_long_as_its_voms_attributes(grid, plugin, alice, files, tmp_path):
    path = tmp_path / "alice.pem"
    grid.voms.sign(alice, ["/cms/Role=x", "/cms", "/cms/de"], 130, "-out", path)
    credential = plugin(**files).obtain(submitter(alice))
    assert (credential.proxy, credential.groups) == (path, ("/cms", "/cms/de"))
    assert 129 < hours_left(credential) <= 130.1
    grid.voms.sign(alice, ["/cms"], 1, "-pastac", "2:00", "-out", path)
    with pytest.raises(Refuse, match="has expired"):
        plugin(**files).renew(submitter(alice))


def test_unusable_proxy_files_are_refused_without_showing_them(grid, plugin, alice, files, tmp_path):
    def refused(content, words, mode=0o600):
        put(tmp_path / "alice.pem", content, mode)
        with pytest.raises(Refuse, match=words) as caught:
            plugin(**files).obtain(submitter(alice))
        assert "MII" not in str(caught.value)

    proxy = grid.authority.proxy
    limited = proxy(alice, limited=True)
    with pytest.raises(Refuse, match=r"alice has no proxy. Make one"):
        plugin(**files).obtain(submitter(alice))
    with pytest.raises(Refuse, match="cannot be part of"):
        plugin(**files).obtain(Submitter(name="../alice"))
    refused(proxy(alice).read_bytes(), "mode 600", 0o644)
    refused(b"", "not a PEM file")
    refused(alice.certificate.read_bytes(), "not a PEM file")
    refused(alice.certificate.read_bytes() + alice.key.read_bytes(), "not an RFC 3820 proxy")
    refused(alice.key.read_bytes() + proxy(alice).read_bytes(), "key of another certificate")
    refused(limited.read_bytes(), "limited proxy")
    refused(proxy(Identity(limited, limited, "")).read_bytes(), "limited proxy")
    refused(proxy(grid.service).read_bytes(), "belongs to CN=taskworker")
    refused(proxy(alice, hours=-1).read_bytes(), "has expired, and a submission needs 120 h")
    refused(proxy(grid.authority.client("alice", hours=2)).read_bytes(), "has 1 h 5. min left")


@pytest.mark.parametrize("dn", ["/DC=test/CN=Zoé", r"/DC=test/CN=Zo\xC3\xA9", "/DC=test/CN=Zoé/CN=1234"])
def test_a_dn_matches_however_it_is_written(grid, plugin, files, tmp_path, dn):
    content = grid.authority.proxy(grid.authority.client("Zoé")).read_bytes()
    put(tmp_path / "zoe.pem", b"\xef\xbb\xbf" + content.replace(b"\n", b"\r\n"))
    assert hours_left(plugin(**files).obtain(Submitter(name="zoe", dn=dn))) > 167


def test_groups_join_voms_and_the_sites_that_list_the_user(context, alice, tmp_path):
    lists = {
        "T2_XX_A": b"bob\nalice\n",
        "T3_XX_B": b"\xef\xbb\xbf Alice  # since May\r\n\r\n\xff",
        "T2_XX_C": b"alice2\n#alice\n",
        "local": b"alice\n",
    }
    for site, users in lists.items():
        (tmp_path / "sites" / site / "GlideinConfig").mkdir(parents=True)
        (tmp_path / "sites" / site / "GlideinConfig" / "local-users.txt").write_bytes(users)
    (tmp_path / "sites" / "README").touch()
    step = context(submitter(alice), siteconf=str(tmp_path / "sites"))
    assert CredentialCheck().run(step).applied_to(step.record).groups == (
        "/cms",
        "/cms/de",
        "T2_XX_A",
        "T3_XX_B",
    )
    with pytest.raises(Retry, match="local users"):
        CredentialCheck().run(context(submitter(alice), siteconf=str(tmp_path / "unmounted")))


def test_a_user_needs_a_group(context, alice):
    with pytest.raises(Refuse, match="alice is in no group"):
        CredentialCheck().run(context(submitter(alice), vo=""))
    step = context(submitter(alice), {"access": {"groups": {"alice": ["top"]}}}, vo="")
    assert CredentialCheck().run(step).applied_to(step.record).groups == ("top",)
