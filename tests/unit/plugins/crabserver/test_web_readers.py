"""Whom `taskworker web` admits."""

import socket
from types import SimpleNamespace

import httpx
import pytest
from cryptography import x509

from tests.support.certificates import Authority
from tests.support.crabserver.client import curl, web_server, web_settings
from tests.support.crabserver.desk import Desk, record_named
from tests.support.service import clean_environment, run_cli
from worker.stack.children import free_port
from worker.store import keys

pytestmark = pytest.mark.slow

SECRET = "a secret of the proxy and us"
ALICE, READER = "/DC=test/CN=alice", "/DC=test/CN=publisher"


@pytest.fixture(scope="module")
def authority(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("authority"))


@pytest.fixture
def desk(tmp_path, redis_url):
    return Desk({"redis_url": redis_url, "home": str(tmp_path)})


def task_of(desk, request, dn):
    record = record_named(request, tm_user_dn=dn)
    desk.front_end.receive(record, None)
    return f"testuser1/{record['tm_taskname']}"


@pytest.fixture
def environment(tmp_path, redis_url, authority):
    (tmp_path / "secret").write_bytes(b"\xef\xbb\xbf" + SECRET.encode() + b"\r\n")

    def with_(**web):
        web = {"web_readers": f'["{READER}"]', **web}
        variables = {f"TASKWORKER_CRABSERVER__{key.upper()}": value for key, value in web.items()}
        place = {"TASKWORKER_HOME": tmp_path, "TASKWORKER_REDIS_URL": redis_url}
        return clean_environment(**place, TASKWORKER_TLS__CA=authority.ca_folder, **variables)

    return with_


@pytest.fixture
def serving(tmp_path, environment):
    return lambda **web: web_server(SimpleNamespace(folder=tmp_path, env=environment(**web)))


def test_a_certificate_admits_the_owner_and_the_readers_only(desk, authority, serving):
    web, alice = web_settings(authority), authority.client("alice")
    first = authority.proxy(alice)
    second = authority.proxy(SimpleNamespace(certificate=first, key=first))
    reader, bob = (authority.proxy(authority.client(name)) for name in ("publisher", "bob"))
    # A proxy's subject is its owner's with one more CN, and can thereby be somebody else's.
    serial = "/CN=" + _last_common_name(first)
    owners = {"hers": ALICE, "longer": ALICE + serial, "nobodys": None, "broken": ALICE}
    hers, longer, nobodys, broken = (f"{web['web_url']}/{task_of(desk, *pair)}" for pair in owners.items())
    desk.services.redis.hset(keys.task(broken.rpartition("/")[2]), "record", "{")
    with serving(**web):
        for file in ("", "/", "/twlog.txt", "/status_cache.pkl"):
            assert [curl(hers + file, authority, who)[0] for who in (first, second, reader)] == [200] * 3
            status, said = curl(hers + file, authority, bob)
            assert status == 403 and b"/DC=test/CN=bob" in said and b"web_readers" in said
        for folder in (longer, nobodys):
            assert [curl(f"{folder}/twlog.txt", authority, who)[0] for who in (first, reader)] == [403, 200]
        assert curl(f"{broken}/twlog.txt", authority, first)[0] == 503
        authority.revoke(alice)
        assert [curl(f"{hers}/twlog.txt", authority, who)[0] for who in (second, reader)] == [403, 200]


def _last_common_name(proxy):
    return [*x509.load_pem_x509_certificate(proxy.read_bytes()).subject][-1].value


def test_a_proxy_with_the_secret_says_who_asks(desk, serving, tmp_path):
    port, accented = free_port(), "/DC=test/CN=Zo\\xC3\\xAB/emailAddress=z@example.org"
    hers, zoes = (
        f"http://127.0.0.1:{port}/{task_of(desk, *pair)}" for pair in (("a", ALICE), ("z", accented))
    )

    def status(folder, secret, subject):
        given = {"X-Proxy-Secret": secret, "X-Client-DN": subject}
        headers = {name: value.encode() for name, value in given.items() if value is not None}
        return httpx.get(f"{folder}/twlog.txt", headers=headers, trust_env=False).status_code

    with serving(web_port=port, web_secret_file=tmp_path / "secret"):
        assert [status(hers, SECRET, who) for who in (ALICE, READER)] == [200, 200]
        assert [status(hers, SECRET, who) for who in ("/DC=test/CN=bob", "", None)] == [403] * 3
        assert [status(hers, secret, ALICE) for secret in (None, "", SECRET[:-1], "é")] == [403] * 4
        assert status(f"{hers}x", None, ALICE) == 403
        assert status(zoes, SECRET, "/DC=test/CN=Zoë/Email=z@example.org") == 200
    assert SECRET not in (tmp_path / "web.log").read_text()


@pytest.mark.parametrize(
    ("web", "said"),
    [
        ({}, "web_certificate or web_secret_file"),
        ({"web_secret_file": "absent"}, "web_secret_file cannot be read"),
        ({"web_secret_file": "short"}, "at least 16"),
        ({"web_secret_file": "secret", "web_readers": '["alice"]'}, "web_readers"),
    ],
)
def test_it_does_not_start_without_a_way_to_know_who_asks(environment, tmp_path, web, said):
    (tmp_path / "short").write_text("pw\n")
    web = {key: tmp_path / value if key.endswith("file") else value for key, value in web.items()}
    # With the port taken, a server that did start would end at once too, but with another message.
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ended = run_cli("web", env=environment(web_port=taken.getsockname()[1], **web), check=None)
    assert ended.returncode and said in ended.stderr and "Traceback" not in ended.stderr
