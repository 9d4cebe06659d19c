"""A client's settings change nothing about its task. The real command line writes to a real Redis."""

import getpass
import json

import pytest
from click.testing import CliRunner

from tests.support.placing import placed, request_with, settings_with
from tests.support.service import as_variables, write_task
from worker.api import Refuse, Settings, Submitter, convert
from worker.cli.main import taskworker
from worker.model.base import DAY, dump
from worker.services import Services
from worker.settings.published import is_undecided
from worker.store import keys
from worker.store.workers import publish, workers_settings

ME = getpass.getuser()
GENEROUS = {
    "collector": "workers.invalid",
    "limits": {"lifetime_days": 90, "max_runtime_min": 9000, "max_memory_mb": 8000},
    "access": {"groups": {ME: ["prod"]}},
    "extra_jdl": {"attributes": ["CRAB_HC"]},
    "schedds": {"weights": {"far": 1}, "other_collectors": ["other.invalid:9618"]},
    "sites": {"names": ["T2_XX_Far"], "hepspec_per_core": 0.5},
}
STRICT = {
    "collector": "client.invalid",
    "limits": {"lifetime_days": 1, "max_runtime_min": 10, "max_memory_mb": 1, "memory_per_core_mb": 300}
    | {"max_jobs": 1, "max_cores": 1, "max_sandbox_files": 1},
    "access": {"users": ["other"], "banned_users": ["*"], "disabled_commands": ["SUBMIT", "KILL"]},
    "schedds": {"weights": {"near": 1}},
    "sites": {"names": ["T2_XX_Near"], "hepspec_per_core": 100},
}


class Site:
    def __init__(self, redis_url, folder, workers, client):
        self._place = {"redis_url": redis_url, "home": str(folder)}
        self._client = as_variables(client | self._place)
        self.worker = Services(convert(workers | self._place, Settings), in_worker=True)

    def publish(self):
        publish(self.worker.redis, self.worker.settings)

    def cli(self, *arguments):
        return CliRunner().invoke(taskworker, map(str, arguments), env=self._client, catch_exceptions=False)

    def taken(self, name):
        """Do what a worker does on `taskworker.start`, and return the record and the request."""
        store = self.worker.store
        self.worker.dispatcher.publish(store.require(name))
        return store.require(name), store.request(name)


def demanding_task(folder):
    return write_task(
        folder,
        jobs=3,
        JobType={"maxMemoryMB": 6000, "numCores": 2, "maxJobRuntimeMin": 8000, "inputFiles": ["task.json"]},
        Site={"whitelist": ["T2_XX_Far"]},
        Debug={"extraJDL": ["+CRAB_HC = true"], "scheddName": "far", "collector": "other.invalid"},
    )


@pytest.mark.parametrize("is_published", [True, False])
def test_a_strict_client_neither_refuses_nor_cuts_what_the_workers_allow(redis_url, tmp_path, is_published):
    site = Site(redis_url, tmp_path, GENEROUS, STRICT)
    if is_published:
        site.publish()
    result = site.cli("submit", demanding_task(tmp_path))
    assert ("No worker has published" in result.stderr) is not is_published
    assert "lowered" not in result.stderr
    record, request = site.taken(result.stdout.strip())
    assert (record.status, record.groups, record.warnings) == ("NEW", ("prod",), ())
    assert record.expires == record.created + 90 * DAY
    assert (request.resources.runtime_min, request.collector) == (8000, "other.invalid:9618")
    assert "The kill is recorded" in site.cli("kill", record.name).stdout

    jdl = "Executable = x; CPUTime = 6000; Parameters = 2; OwnerGroup = prod; Site = T2_XX_Far;"
    (tmp_path / "job.jdl").write_text(jdl)
    _, request = site.taken(site.cli("submit", tmp_path / "job.jdl").stdout.strip())
    assert [job.resources.runtime_min for job in request.jobs] == [200, 200]


def test_a_generous_client_gains_nothing_and_is_refused_early_once_it_can_know(redis_url, tmp_path):
    site = Site(redis_url, tmp_path, {"limits": {"lifetime_days": 2, "max_runtime_min": 60}}, GENEROUS)
    record, request = site.taken(site.cli("submit", write_task(tmp_path / "a")).stdout.strip())
    assert (record.expires, record.groups) == (record.created + 2 * DAY, ())
    assert request.resources.runtime_min == 60 and "lowered from 1250" in record.warnings[0]
    record, _ = site.taken(site.cli("submit", demanding_task(tmp_path)).stdout.strip())
    assert record.status == "SUBMITREFUSED" and "limit of 5000 MB" in record.failure

    name = site.cli("submit", demanding_task(tmp_path)).stdout.strip()
    site.cli("kill", name)
    assert site.taken(name)[1].collector is None

    site.publish()
    with pytest.raises(Refuse, match=r"(?s)CRAB_HC.*other.invalid.*limit of 5000 MB"):
        site.cli("submit", demanding_task(tmp_path))
    assert "lowered from 1250 to the limit of 60" in site.cli("submit", write_task(tmp_path / "b")).stderr


def test_limits_that_were_raised_since_they_were_published_hold(redis_url, tmp_path):
    site = Site(redis_url, tmp_path, {}, {})
    publish(site.worker.redis, convert({"limits": {"max_runtime_min": 5, "lifetime_days": 1}}, Settings))
    told = json.loads(site.cli("submit", "--json", write_task(tmp_path)).stdout)
    assert "the limit of 5" in told["warnings"][0]
    record, request = site.taken(told["name"])
    assert (request.resources.runtime_min, record.warnings) == (1250, ())
    assert record.expires == record.created + 30 * DAY


def test_no_secret_is_published_and_what_cannot_be_read_counts_as_unknown(redis_url):
    secrets = {"artifacts_url": "s3://a:s3cret@b/c", "schedds": {"environment": {"KEY": "s3cret"}}}
    secrets |= {"plugins": {"mine": {"key": "s3cret"}}, "webhook": {"url": "https://a.invalid/s3cret"}}
    redis, own = Services(Settings(redis_url=redis_url)).redis, Settings()
    publish(redis, convert(GENEROUS | secrets | {"redis_url": "redis://:s3cret@a"}, Settings))
    assert b"s3cret" not in redis.get(keys.LIMITS)
    assert workers_settings(redis, own).limits.lifetime_days == 90

    redis.set(keys.LIMITS, dump({"limits": {"max_jobs": 7, "of_a_later_release": 1}, "more": {}}))
    assert workers_settings(redis, own).limits.max_jobs == 7
    for content in (b"{", dump({"limits": {"max_jobs": "many"}}), b'{"format": 99, "body": {}}'):
        redis.set(keys.LIMITS, content)
        assert is_undecided(workers_settings(redis, own))


@pytest.mark.parametrize(
    ("claimed", "found", "expected"),
    [
        ("alice", (), "analysis"),
        ("top", ("/cms", "/cms/higgs"), "analysis"),
        ("/cms/de", ("/cms",), "analysis"),
        ("top", ("/cms", "/cms/top"), "highprio"),
        (None, ("top",), "highprio"),
        (None, ("/cms/de",), "highprio"),
    ],
)
def test_a_vo_group_counts_only_if_the_worker_found_the_user_in_it(claimed, found, expected):
    settings = settings_with(accounting_groups={"highprio": ["alice", "top", "/cms/de"]})
    request = request_with(user=Submitter(name="bob", group=claimed))
    [profile] = placed(request, settings, groups=found).profiles
    assert profile.commands["accounting_group"] == expected
    assert (claimed in profile.demand.groups) is (claimed == "top" and expected == "highprio")
