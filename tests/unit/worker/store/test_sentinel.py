"""Sentinel's URL, and what waits for a replica, on real servers."""

import re
from urllib.parse import quote

import pytest
from kombu.utils.json import dumps

from tests.support.metrics import scrape
from tests.support.sentinel import PASSWORD, SENTINEL_PASSWORD, Sentinels
from tests.support.service import run_cli, write_task
from tests.support.stored_tasks import STEP, request, service
from tests.support.waiting import eventually
from worker.engine.app import make_app
from worker.errors import SettingsError
from worker.model.base import replace
from worker.model.record import Record, Round, RoundState
from worker.model.request import ResubmitRequest
from worker.model.states import Status
from worker.monitoring.redis_checks import check_redis
from worker.settings import Settings
from worker.store.connection import connect
from worker.store.replicas import NoReplica, Unconfirmed, carries_guarantee
from worker.store.sentinel import sentinel_replies, sentinel_url


def test_the_url_names_sentinels_master_logins_and_trust():
    url = "rediss+sentinel://tw:a%2F+b@one,two:7,[::1]:8/main/3?sentinel_password=c+%26&ssl_ca_certs=/ca.pem"
    parsed, tls = sentinel_url(url), {"ssl_cert_reqs": "required", "ssl_ca_certs": "/ca.pem"}
    assert (parsed.sentinels, parsed.master_name) == ((("one", 26379), ("two", 7), ("::1", 8)), "main")
    assert parsed.server_options == {"db": 3, "username": "tw", "password": "a/+b", "ssl": True, **tls}
    assert parsed.sentinel_options.items() >= {"password": "c+&", "ssl": True, **tls}.items()
    broker = make_app(Settings(redis_url=url)).connection_for_read()
    assert (broker.virtual_host, broker.ssl, len(broker.alt)) == ("3", tls, 3)
    for shown in (repr(broker.info()), dumps(broker.info())):
        assert not re.search(r"a/\+b|a%2F|c\+&", shown)


@pytest.mark.parametrize(
    "url",
    [
        "sentinel://:secret@one/main",
        "redis+sentinel://:secret@one",
        "redis+sentinel://:secret@one,/main",
        "redis+sentinel://:secret@one:99999/main",
        "redis+sentinel://:secret@one/main/x",
        "redis+sentinel://:1/secret@one/main",
        "redis+sentinel://one/main?sentinel_password=a&secret",
        "redis+sentinel://one/main?sentinel_password=a#secret",
        "redis+sentinel://:secret@one/main?ssl_ca_certs=/ca.pem",
    ],
)
def test_a_bad_url_is_explained_and_not_quoted(url):
    for use in (connect, make_app):
        with pytest.raises(SettingsError, match="redis_url") as caught:
            use(Settings(redis_url=url))
        assert "secret" not in str(caught.value)


def test_which_writes_wait():
    planned = Round(number=0, plan="0" * 64, size=1)
    record = Record(name="1:a", user="alice", created=0, expires=0, step=STEP)
    assert carries_guarantee(None, record)
    for waits, change in (
        (False, lambda r: replace(r, rounds=(planned,), status=Status.QUEUED, lease=1)),
        (False, lambda r: r.with_round(0, schedd="one")),
        (True, lambda r: r.with_round(0, token="t")),
        (True, lambda r: r.with_round(0, cluster=1, state=RoundState.COMMITTED)),
        (False, lambda r: r.with_round(0, state=RoundState.SPOOLED)),
        (False, lambda r: replace(r.with_round(0, state=RoundState.STARTED, seen="s"), counts={"idle": 1})),
        (True, lambda r: replace(r, resubmits=(ResubmitRequest(),))),
        (True, lambda r: replace(r, kill=Status.KILLED)),
        (True, lambda r: r.with_round(0, state=RoundState.ENDED)),
        (True, lambda r: replace(r, step=None)),
    ):
        assert carries_guarantee(record, record := change(record)) == waits, record


def verdicts(services):
    return {finding.check: finding.verdict for finding in check_redis(services)}


@pytest.mark.slow
def test_a_write_is_confirmed_in_doubt_or_refused_and_outlives_the_master(tmp_path):
    with Sentinels(tmp_path / "redis", db=2) as redis:
        services, _ = service(tmp_path, redis.url)
        hasty, hasty_env = service(tmp_path, redis.url, storage={"replica_wait_s": 0.1})
        strict, strict_env = service(tmp_path, redis.url, storage={"without_replica": "stop"})
        task = write_task(tmp_path / "task")
        assert {verdicts(strict)[check] for check in ("redis", "sentinels", "replicas")} == {"ok"}
        for secret, words in ((PASSWORD, "refuses the password"), (SENTINEL_PASSWORD, "sentinel_password")):
            wrong = redis.url.replace(quote(secret, safe=""), "mistyped")
            findings = list(check_redis(service(tmp_path, wrong)[0]))
            assert words in findings[0].detail and not re.search("mistyped|w0rd|nel;pw", str(findings))

        services.commands.submit(request("1:a"))
        [replica] = redis.replicas
        with replica.frozen():
            doubt = run_cli("submit", task, env=hasty_env, check=1).stderr
            for _ in range(2):  # the second finds the kill recorded, and must not take that for safe
                with pytest.raises(Unconfirmed):
                    hasty.commands.kill("1:a")
            assert verdicts(hasty)["replicas"] == "failed"
        name = re.search(r"may or may not have been stored.*`taskworker status (\S+)`", doubt)[1]
        redis.wait_until_sound()
        services.commands.submit(request("1:b"))

        redis.kill_master()
        assert redis.master is replica
        eventually(lambda: verdicts(services).get("replicas") == "warning", "the Sentinels to agree")
        assert set(services.store.names()) == {"1:a", name, "1:b"}
        services.commands.submit(request("1:alone"))
        values = scrape(services.settings)
        assert (values["redis_replicas",], values["redis_replicas_wanted",]) == (0, 1)
        assert "The task was not stored" in run_cli("submit", task, env=strict_env, check=1).stderr
        assert len(services.store.names()) == 4

        redis.sentinels[0].kill()
        assert verdicts(services)["sentinels"] == "warning"
        services.commands.submit(request("1:still"))
        # To a master that is cut off from the rest, things look just like this.
        redis.sentinels[1].kill()
        with pytest.raises(NoReplica, match="most Sentinels"):
            services.commands.submit(request("1:cut-off"))
        assert services.store.get("1:cut-off") is None and verdicts(services)["sentinels"] == "failed"


def test_threads_that_seek_the_master_at_once_lose_no_sentinel(tmp_path):
    with Sentinels(tmp_path) as servers:
        redis = connect(Settings(redis_url=servers.url))
        seek = redis.connection_pool.get_master_address
        second = redis.connection_pool.sentinel_manager.sentinels[1]
        ask = second.sentinel_masters
        servers.sentinels[0].kill()

        def overtaken():
            second.sentinel_masters = ask
            seek()
            return ask()

        second.sentinel_masters = overtaken
        seek()
        asked = [opinion.sentinel[1] for opinion in sentinel_replies(redis)]
        assert asked == [servers.sentinels[number].port for number in (1, 0, 2)]
