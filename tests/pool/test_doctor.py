"""`taskworker doctor`, on a sound installation and on ones with faults."""

import json
import ssl
import time

import pytest
from redis import Redis

from tests.support.certificates import Authority
from tests.support.cms_services import Reply, cms_services
from tests.support.pool import ONE, TWO, RealPool
from tests.support.service import as_variables, clean_environment, run_cli
from tests.support.waiting import eventually
from worker.stack.children import free_port

pytest_plugins = ["tests.support.crabserver.fixtures"]


def examine(env, check=1):
    report = json.loads(run_cli("doctor", "--json", env=env, check=check).stdout)
    assert report["ok"] == (check == 0)
    for finding in report["checks"]:
        assert bool(finding["remedy"]) == (finding["verdict"] in ("failed", "warning"))
    return {finding["check"]: finding for finding in report["checks"]}


def with_verdict(findings, verdict):
    return {name for name, finding in findings.items() if finding["verdict"] == verdict}


@pytest.fixture
def environment(tmp_path):
    return lambda **settings: clean_environment(**as_variables({"home": str(tmp_path / "home"), **settings}))


def test_a_sound_installation_passes_and_nothing_is_left_behind(deploy, pool, crabserver):
    service = deploy(crabserver.settings())
    began = int(time.time())
    findings = examine(service.env, check=0)
    findings.pop("unknown DAGs", None)  # those that other tests have left in this pool
    assert (
        with_verdict(findings, "ok")
        == set(findings)
        == {
            *("settings", "plugins", "redis", "persistence", "workers", "artifacts", "collector"),
            *(
                f"{check} {name}"
                for check in ("schedd", "scripts", "nodes", "history")
                for name in (ONE, TWO)
            ),
            *("certificate", "crabserver", "claiming", "room", "recurring", "tasks"),
        }
    )
    assert findings[f"schedd {ONE}"]["detail"].startswith("We may submit, as pool@local. It runs HTCondor ")
    trials = f'regexp("^doctor-", CRAB_ReqName) && QDate >= {began}'
    eventually(lambda: not pool.queue(trials), "the trial jobs to leave", 60)
    ads = pool.ever(trials, schedds=[ONE])
    assert {(ad["CRAB_DAGType"], ad.get("CRAB_SubmitToken")) for ad in ads} == {("Trial", None)}
    assert [ad["NumJobStarts"] for ad in ads if ad["JobUniverse"] == 5] == [0]
    assert service.services.artifacts.tasks() == []


def test_schedds_that_refuse_us_or_our_nodes_fail_even_without_redis(environment, tmp_path):
    config = "SCHEDD2.DENY_WRITE = pool@local\nSUBMIT_REQUIREMENT_Welcome = JobUniverse != 5\n"
    pool = RealPool(tmp_path / "pool", config)
    try:
        assert pool.queue(schedds=[TWO]) == []
        place = {"collector": pool.collector, "condor_config": str(pool.client_config)}
        schedds = {"weights": {ONE: 1, TWO: 1, "crab3@typo.test": 1}}
        findings = examine(environment(**place, schedds=schedds))
        assert with_verdict(findings, "failed") == {
            "redis",
            f"nodes {ONE}",
            f"schedd {TWO}",
            "schedd crab3@typo.test",
        }
        assert "this schedd takes no more today" in findings[f"nodes {ONE}"]["detail"]
        assert "ALLOW_WRITE" in findings[f"schedd {TWO}"]["remedy"]
        schedds["call_deadline_s"] = 5
        with pool.frozen(ONE):
            assert (
                examine(environment(**place, schedds=schedds))[f"schedd {ONE}"]["detail"]
                == "It does not answer."
            )
    finally:
        pool.stop()


def test_every_fault_is_found_in_one_run(environment, redis_url, crabserver, tmp_path):
    Redis.from_url(redis_url).config_set("appendfsync", "everysec", "maxmemory-policy", "allkeys-lru")
    (tmp_path / "file").touch()
    expired = Authority(tmp_path / "stranger", "Another CA").client("service", hours=-48)
    settings = crabserver.settings()
    settings["tls"] |= {"certificate": str(expired.certificate), "key": str(expired.key)}
    config = tmp_path / "settings.toml"
    config.write_text(f'redis_url = "{redis_url}"\n[schedds]\npicker = "capacty"\ncall_deadline_s = 3\n')
    config.chmod(0o644)
    places = {"collector": f"127.0.0.1:{free_port()}", "artifacts_url": str(tmp_path / "file/artifacts")}
    findings = examine(environment(**settings, **places, config=str(config)))
    faults = {
        "plugins": "Did you mean 'capacity'?",
        "persistence": "appendfsync is everysec, maxmemory-policy is allkeys-lru",
        "workers": "No worker is alive",
        "artifacts": "Not a directory",
        "collector": "did not answer",
        "certificate": "expired on",
        "crabserver": "does not answer",
    }
    assert with_verdict(findings, "failed") == set(faults)
    for check, words in faults.items():
        assert words in findings[check]["detail"]
    assert with_verdict(findings, "warning") == {"settings"}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[engine]\nprocess = 2", "Did you mean engine.processes?"),
        ("name = ", "not valid TOML"),
        (None, "not exist"),
    ],
)
def test_broken_settings_are_explained(environment, tmp_path, text, words):
    config = tmp_path / "settings.toml"
    if text:
        config.write_text(text)
    output = run_cli("doctor", env=environment(config=str(config)), check=1).stdout
    assert output.startswith("FAILED   settings: ") and words in output
    assert f"Remedy: Correct {config}" in output and "skipped  redis" in output


def test_each_catalogue_is_asked_with_the_trust_that_workers_use(environment, tmp_path):
    grid, public = Authority(tmp_path / "grid"), Authority(tmp_path / "public", "Public CA")
    tls = public.server_context(public.server())
    tls.verify_mode = ssl.CERT_NONE
    with cms_services(grid.server_context(grid.server())) as cms, cms_services(tls) as elsewhere:
        settings = cms.settings() | {"tls": grid.tls_settings(grid.client("service"))}
        settings["cric"]["blacklist_url"] = elsewhere.settings()["cric"]["blacklist_url"]
        catalogues = {"dbs global", "dbs phys03", "rucio", "rucio login", "cric", "blacklist"}
        findings = examine(environment(**settings) | {"SSL_CERT_FILE": str(public.ca_file)})
        assert catalogues <= with_verdict(findings, "ok")

        settings["data"]["rucio_account"] = "nobody"
        cms.faults["query"] = [Reply(status=503)]
        findings = examine(environment(**settings))
    assert catalogues & with_verdict(findings, "failed") == {"rucio login", "cric", "blacklist"}
    assert "does not trust its certificate" in findings["blacklist"]["detail"]


def test_with_nothing_running_it_says_what_to_start(environment):
    findings = examine(environment())
    assert with_verdict(findings, "failed") == {"redis", "collector"}
    assert "taskworker up" in findings["redis"]["remedy"]
