"""The loop in which recurring actions go through tasks."""

import pytest
from redis import ConnectionError
from structlog.testing import capture_logs

from tests.support.stored_tasks import add, service
from worker import clock
from worker.engine.each_task import for_each_task
from worker.errors import Retry

QUEUE = "tw:test:queue"


@pytest.fixture
def services(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    for name in ("1:bad", "1:good"):
        add(services, name)
    services.redis.zadd(QUEUE, {"1:bad": 1, "1:good": 2})
    return services


@pytest.mark.parametrize("fault", ["retry", "bug", "exit", "wrong type"])
def test_a_task_that_fails_is_logged_once_and_put_off_and_the_next_is_served(services, fault):
    served = []

    def work(name):
        if name == "1:good":
            return served.append(name)
        if fault == "wrong type":
            services.redis.get(QUEUE)
        raise {"retry": Retry("Away."), "bug": KeyError("x"), "exit": SystemExit(1)}[fault]

    with capture_logs() as logs:
        for _ in range(2):
            for_each_task(services, ["1:bad", "1:good"], work, "It was not served", queue=QUEUE)
    assert served == ["1:good"] * 2
    assert services.store.up_to(QUEUE, clock.now(), -1) == ["1:good"]
    assert services.store.up_to(QUEUE, clock.now() + 60, -1) == ["1:good", "1:bad"]
    assert [(line["task"], line["event"][:18]) for line in logs] == [("1:bad", "It was not served:")]


def test_a_name_without_a_task_leaves_the_queue(services):
    services.redis.zadd(QUEUE, {"1:gone": 0})
    for_each_task(services, ["1:gone"], services.store.require, "It was not read", queue=QUEUE)
    assert services.redis.zrange(QUEUE, 0, -1) == [b"1:bad", b"1:good"]


def test_an_outage_of_redis_ends_the_loop(services):
    def work(name):
        raise ConnectionError(name)

    with pytest.raises(ConnectionError, match="1:bad"):
        for_each_task(services, ["1:bad", "1:good"], work, "It was not served")
