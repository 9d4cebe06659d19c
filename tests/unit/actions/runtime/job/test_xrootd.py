"""Stage-out to a real XRootD, and who gets to see the job's token."""

import hashlib
import select
import threading

import pytest

from actions.runtime.job.webdav import may_see_token
from tests.support.stageout import BOTH, FOLDER, all_words, retries
from tests.support.stageout import slot as slot
from tests.support.webdav import scripted_door, stored_files, webdav_server
from tests.support.xrootd import xrootd_site

pytestmark = pytest.mark.slow

LARGE_AND_EMPTY = "head -c 30000000 /dev/urandom > a.root; sha256sum a.root; touch b"


@pytest.fixture(scope="module")
def running_site():
    with xrootd_site() as site:
        yield site


@pytest.fixture
def site(running_site):
    running_site.empty()
    return running_site


def assert_arrived_whole(site, outcome):
    assert outcome.status == 0 and not retries(outcome), outcome.log
    stored = site.files()
    assert hashlib.sha256(stored.pop(f"{FOLDER}/0000/a_7.root")).hexdigest() in outcome.log
    assert stored == {f"{FOLDER}/0000/b_7": b""}


@pytest.mark.parametrize("variable", ["X509_USER_PROXY", "BEARER_TOKEN", "BEARER_TOKEN_FILE"])
def test_large_and_empty_files_pass_the_door_and_are_replaced(site, slot, tmp_path, variable):
    token = site.token()
    (tmp_path / "token").write_text(f"{token}\n")
    values = {"X509_USER_PROXY": site.proxy(), "BEARER_TOKEN": token, "BEARER_TOKEN_FILE": tmp_path / "token"}
    environment = {**site.trust, variable: str(values[variable])}
    outcome = slot(site.url, script=LARGE_AND_EMPTY).run(**environment)
    assert_arrived_whole(site, outcome)
    assert "no checksum" not in outcome.log and token not in all_words(outcome)
    assert slot(site.url).run(**environment).status == 0 and site.files() == BOTH


def test_a_site_without_checksums_keeps_the_copy(slot):
    with xrootd_site(checksums=False) as site:
        outcome = slot(site.url).run(**site.trust, X509_USER_PROXY=site.proxy())
        assert outcome.status == 0 and site.files() == BOTH and "no checksum" in outcome.log


@pytest.mark.parametrize(
    ("token", "proxy", "code", "words"),
    [
        ({}, {"hours": -1}, 0, "with the token"),
        ({"hours": -1}, {}, 0, "With the token: PUT"),
        ({"user": "bob"}, {"user": "bob"}, 60322, "permission denied. With the proxy: PUT"),
        (None, None, 60322, "With no credentials: PUT"),
    ],
)
def test_either_login_is_enough_and_a_refusal_is_final(site, slot, token, proxy, code, words):
    logins = (
        {} if token is None else {"BEARER_TOKEN": site.token(**token), "X509_USER_PROXY": site.proxy(**proxy)}
    )
    outcome = slot(site.url).run(**site.trust, **logins)
    assert (outcome.report.exit_code, retries(outcome)) == (code, 0) and words in all_words(outcome)
    assert site.files() == ({} if code else BOTH)
    assert not any(secret in all_words(outcome) for secret in logins.values())


@pytest.mark.parametrize("content", [None, b"", b"secret\nHeader: \xff"])
def test_a_token_file_without_a_token_leaves_the_proxy(site, slot, tmp_path, content):
    if content is not None:
        (tmp_path / "token").write_bytes(content)
    logins = {"BEARER_TOKEN_FILE": str(tmp_path / "token"), "X509_USER_PROXY": site.proxy()}
    outcome = slot(site.url).run(**site.trust, **logins)
    assert outcome.status == 0 and site.files() == BOTH and "secret" not in outcome.log


def test_a_site_that_insists_on_a_certificate_gets_the_proxy(site, slot, tmp_path):
    with webdav_server(tmp_path / "disk", authority=site.authority) as url:
        outcome = slot(url).run(**site.trust, BEARER_TOKEN=site.token(), X509_USER_PROXY=site.proxy())
    assert (outcome.status, retries(outcome)) == (0, 0) and stored_files(tmp_path / "disk") == BOTH


@pytest.mark.parametrize("then", ["hangs up", "stops reading"])
def test_a_slow_door_may_redirect_in_the_middle_of_the_file(site, slot, then):
    over = threading.Event()

    def answer(request):
        slow = request.command == "PUT" and ".root" in request.path
        if slow:
            select.select([request.connection], [], [], 100)
        request.redirect(site.disk_url)
        if slow and then == "stops reading":
            over.wait(200)

    with scripted_door(answer, site.authority) as url:
        outcome = slot(url, script=LARGE_AND_EMPTY).run(**site.trust, X509_USER_PROXY=site.proxy())
        over.set()
    assert_arrived_whole(site, outcome)


@pytest.mark.parametrize("tls", [False, True])
def test_the_token_follows_no_redirect_to_plain_http_or_to_another_site(site, slot, tls):
    token, seen = site.token(), []

    def outsider(request):
        seen.append(request.path + str(request.headers))
        request.reply(403)

    def door(request):
        # To the job, localhost is another host than 127.0.0.1.
        request.redirect(
            far.replace("127.0.0.1", "localhost") if tls else far, f"?authz=Bearer%20{token}&sig=s3al"
        )

    with (
        scripted_door(outsider, site.authority if tls else None) as far,
        scripted_door(door, site.authority) as url,
    ):
        outcome = slot(url).run(**site.trust, BEARER_TOKEN=token)
        if not tls:
            assert "With no credentials" in slot(far).run(BEARER_TOKEN=token).report.message
    assert "?sig=s3al" in seen[0] and token not in "".join(seen)
    assert outcome.report.exit_code == 60322 and "stageout.token_domains" in outcome.report.message
    assert token not in all_words(outcome) and "s3al" not in all_words(outcome)


def test_the_operator_may_let_the_token_into_another_domain(site, slot):
    with scripted_door(lambda request: request.redirect(site.disk_url), site.authority) as url:
        login = {**site.trust, "BEARER_TOKEN": site.token()}
        assert slot(url).run(**login).report.exit_code == 60322
        assert slot(url, token_domains=["localhost"]).run(**login).status == 0
    assert site.files() == BOTH


@pytest.mark.parametrize(
    ("door", "place", "allowed"),
    [
        ("door.site.test", "https://DOOR.site.test:1094", True),
        ("door.site.test", "https://disk1.site.test", False),
        ("se.ac.test", "https://other.ac.test", False),
        ("door.site.test", "https://disk1.hall.named.test", True),
        ("door.site.test", "https://unnamed.test", False),
        ("door.site.test", "http://door.site.test", False),
        ("door.site.test", "https://othersite.test", False),
        ("door.site.test", "https://door.site.test@other.test", False),
        ("site.test", "https://other.test", False),
        ("192.0.2.1", "https://193.0.2.1", False),
    ],
)
def test_the_token_is_for_the_door_and_for_named_domains(door, place, allowed):
    assert may_see_token(f"{place}/store", f"https://{door}/store", ["named.test"]) is allowed


@pytest.mark.parametrize(
    ("status", "location", "text", "words"),
    [
        (
            400,
            "",
            "No good: /store?sig=s3al with {token}",
            "400 Bad Request: No good: /store?<hidden> with <token>",
        ),
        (307, "/a b?sig=s3al&authz={token}", "", "With the token: MKCOL"),
        (307, "https://127.0.0.1:{token}/?sig=s3al", "", "malformed address"),
        (307, "{plain}/{token}?sig=s3al", "", "not safe"),
        (307, "root://127.0.0.1/?sig=s3al", "", "not safe"),
        (307, "/again?sig=s3al&authz={token}", "", "redirected more than 10 times"),
    ],
)
def test_what_a_server_says_is_quoted_without_secrets(site, slot, status, location, text, words):
    token, seen = "0paque-t0ken", []

    def answer(request):
        request.reply(
            status, {"Location": location.format(token=token, plain=plain)}, text.format(token=token)
        )

    with scripted_door(seen.append) as plain, scripted_door(answer, site.authority) as url:
        outcome = slot(url, retries=0).run(**site.trust, BEARER_TOKEN=token)
    assert outcome.report.exit_code == 60307 and not seen
    assert words in outcome.report.message
    assert token not in all_words(outcome) and "s3al" not in all_words(outcome)
