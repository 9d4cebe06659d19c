"""How often the slots are surveyed, and what follows from an old survey. Each match is a new process's."""

from dataclasses import replace as with_fields
from types import SimpleNamespace

import pytest
import redis

from actions.matcher import SiteMatcher
from tests.support.placing import planned, settings_with, slot
from tests.support.service import write_task
from worker import clock
from worker.api import Refuse, Retry, Wait, get_logger, replace
from worker.services import Services
from worker.sites.slots import shapes_of

LARGE = {"JobType": {"maxMemoryMB": 2900}}


class Pool:
    def __init__(self, folder, redis_url):
        self.folder, self.redis_url = folder, redis_url
        self.memory, self.surveys, self.meanwhile, self.sites = 2000, [], lambda: None, {}

    def with_collector(self, _function, attributes, collector):
        self.surveys.append(attributes)
        self.meanwhile()
        return shapes_of([slot(memory=self.memory, HasTape="true")] if self.memory else [])

    def match(self, **sections):
        """Return SiteMatcher's warnings."""
        settings = settings_with(**self.sites)
        services = Services(replace(settings, redis_url=self.redis_url))
        services.condor = SimpleNamespace(with_collector=self.with_collector)
        with planned(write_task(self.folder, **sections), settings, before="SiteMatcher") as context:
            return list(SiteMatcher().run(with_fields(context, services=services, log=get_logger())).warnings)

    def let_pass(self, seconds, monkeypatch):
        later, server = clock.now() + seconds, redis.Redis.from_url(self.redis_url)
        monkeypatch.setattr(clock, "now", lambda: later)
        for key in server.keys("tw:survey:*"):
            server.pexpire(key, server.pttl(key) - seconds * 1000)


@pytest.fixture
def pool(tmp_path, redis_url):
    return Pool(tmp_path, redis_url)


def requiring(condition):
    return {"Debug": {"extraJDL": [f"requirements = {condition}"]}}


def test_one_survey_serves_every_process_and_every_usual_task_for_an_hour(pool, monkeypatch):
    assert pool.match() == pool.match(JobType={"scramArch": "el9_amd64_gcc12"}) == []
    pool.let_pass(3500, monkeypatch)
    [warning] = pool.match(**LARGE)
    assert "the largest slot at T2_XX_A has 2000" in warning and "were surveyed on 20" in warning
    assert "asks for 1 GPU" in pool.match(Site={"requireAccelerator": True})[0]
    assert len(pool.surveys) == 1
    pool.memory = 3000
    pool.let_pass(101, monkeypatch)
    assert (pool.match(**LARGE), len(pool.surveys)) == ([], 2)


def test_an_old_survey_refuses_no_task(pool):
    pool.sites = {"descriptions_complete": True}
    pool.match()
    pool.memory = 3000
    assert (pool.match(**LARGE), len(pool.surveys)) == ([], 2)
    assert (pool.match(**LARGE), len(pool.surveys)) == ([], 2)


def test_misfits_and_own_requirements_cost_a_limited_number_of_surveys(pool, monkeypatch):
    pool.sites = {"descriptions_complete": True, "max_surveys": 3}
    for _ in range(2):
        assert pool.match(**requiring("HasTape")) == []
        with pytest.raises(Refuse, match="No site fits"):
            pool.match(**LARGE)
    assert ["HasTape" in attributes for attributes in pool.surveys] == [True, False, False]
    assert pool.match(**LARGE)[0].startswith("Jobs may stay idle")
    assert pool.match(**requiring("HasDisk"))[0].startswith("It is not known whether")
    assert (pool.match(), len(pool.surveys)) == ([], 3)
    pool.let_pass(3601, monkeypatch)
    with pytest.raises(Refuse, match="No site fits"):
        pool.match(**LARGE)


def test_no_process_repeats_a_survey_that_timed_out(pool, monkeypatch):
    def time_out():
        raise Retry("The collector did not answer.")

    pool.sites = {"descriptions_complete": True}
    pool.match()
    pool.meanwhile = time_out
    for task in (LARGE, LARGE, requiring("HasTape")):
        assert "did not answer" in pool.match(**task)[0]
    assert (pool.match(), len(pool.surveys)) == ([], 2)
    pool.meanwhile, pool.memory = lambda: None, 3000
    pool.let_pass(901, monkeypatch)
    assert (pool.match(**LARGE), len(pool.surveys)) == ([], 3)


def test_during_a_survey_only_a_task_that_needs_its_result_waits(pool, monkeypatch):
    def others(*fitting):
        pool.meanwhile = lambda: None
        assert not any(pool.match(**task) for task in fitting)
        with pytest.raises(Wait, match="being surveyed"):
            pool.match(**LARGE)

    pool.meanwhile = others
    pool.match()
    pool.let_pass(3601, monkeypatch)
    pool.meanwhile = lambda: others({})
    pool.match()
    assert len(pool.surveys) == 2


def test_a_survey_that_is_empty_or_damaged_is_replaced_early(pool, monkeypatch):
    pool.memory = None
    assert "lists no slot" in pool.match()[0]
    pool.memory = 2000
    pool.let_pass(901, monkeypatch)
    assert pool.match() == []
    server = redis.Redis.from_url(pool.redis_url)
    [key] = server.keys("tw:survey:*:slots:*")
    server.set(key, "{")
    assert (pool.match(), len(pool.surveys)) == ([], 3)


def test_with_surveys_switched_off_the_collector_is_not_asked(pool):
    pool.sites = {"survey_slots": False, "descriptions_complete": True}
    assert pool.match(**LARGE) == []
    pool.sites["elements"] = {"ce.a": {"site": "T2_XX_A", "queues": {"q": {"cpu_time": 10**6}}}}
    assert pool.match(**LARGE)[0].startswith("Jobs may stay idle")
    assert pool.surveys == []
