"""Lives, deletions and heartbeats go by Redis's clock, whatever the host's says."""

import calendar
import subprocess
import sys
import time

import pytest

from actions.recurring.cleanup import Expire
from tests.support import made_up
from tests.support.service import write_task
from tests.support.stored_tasks import add, service
from worker import clock
from worker.model.base import DAY
from worker.stack.children import free_port
from worker.store import heartbeats

true_time, true_monotonic = time.time, time.monotonic


def right(seconds=0):
    return pytest.approx(true_time() + seconds, abs=120)


@pytest.fixture
def set_clock(monkeypatch):
    def shift(wall_s, monotonic_s=0):
        monkeypatch.setattr(time, "time", lambda: true_time() + wall_s)
        monkeypatch.setattr(time, "monotonic", lambda: true_monotonic() + monotonic_s)

    return shift


def times_asked(redis):
    return redis.info("commandstats").get("cmdstat_time", {}).get("calls", 0)


@pytest.mark.parametrize("shift_s", [-31 * DAY, 600])
def test_a_client_with_a_wrong_clock_names_and_dates_its_task_rightly(tmp_path, redis_url, shift_s):
    services, env = service(tmp_path, redis_url)
    made_up.workers_at_work(services)
    command = [sys.executable, "-m", "tests.support.shifted_clock", str(shift_s)]
    said = subprocess.run(
        [*command, "submit", write_task(tmp_path / "task")],
        env=env,
        capture_output=True,
        text=True,
        check=True,
    )
    [name] = services.store.names()
    record = services.store.require(name)
    assert calendar.timegm(time.strptime(name.partition(":")[0], "%y%m%d_%H%M%S")) == right()
    assert (record.created, record.expires, record.step.overdue) == (right(), right(30 * DAY), right())
    assert "no worker is" not in (said.stdout + said.stderr).lower()


def test_a_worker_whose_clock_is_ahead_deletes_nothing_early_and_sees_the_others(
    tmp_path, redis_url, set_clock
):
    services, _ = service(tmp_path, redis_url)
    add(services, "1:fresh")
    add(services, "1:expired", 41)
    heartbeats.beat_housekeeper(services.redis, "host:1")
    set_clock(41 * DAY)
    ahead, _ = service(tmp_path, redis_url)
    assert heartbeats.alive(ahead.redis) == ["host:1"]
    Expire().run(ahead, "")
    assert services.store.names() == services.artifacts.tasks() == ["1:fresh"]


def test_a_deletion_asks_redis_itself(tmp_path, redis_url):
    services, _ = service(tmp_path, redis_url)
    add(services, "1:fresh")
    clock.follow(lambda: true_time() + 41 * DAY)
    Expire().run(services, "")
    assert services.store.names() == ["1:fresh"]


def test_nor_does_redis_alone_decide_a_deletion(tmp_path, redis_url, monkeypatch):
    services, _ = service(tmp_path, redis_url)
    add(services, "1:fresh")
    add(services, "1:expired", 41)
    services.artifacts.of("1:arriving").put(b"")
    monkeypatch.setattr(services.redis, "time", lambda: (true_time() + 41 * DAY, 0))
    Expire().run(services, "")
    assert sorted(services.artifacts.tasks()) == ["1:arriving", "1:fresh"]


def test_redis_is_asked_again_only_after_a_minute_a_jump_or_a_sleep(tmp_path, redis_url, set_clock):
    redis = service(tmp_path, redis_url)[0].redis
    for wall_s, monotonic_s in ((0, 0), (61, 61), (DAY, 61), (DAY, -DAY)):  # the last is a sleep
        set_clock(wall_s, monotonic_s)
        before = times_asked(redis)
        assert [clock.now() for _ in range(100)] == [right()] * 100
        assert 1 <= times_asked(redis) - before <= 3  # a slow answer is checked


def test_the_last_answer_counts_while_redis_is_away(set_clock):
    answers = [true_time() + DAY]
    clock.follow(lambda: answers.pop() if answers else None)
    assert clock.now() == right(DAY)
    set_clock(-5 * DAY)
    assert clock.now() == right(DAY)


def test_a_process_that_has_yet_to_reach_redis_goes_by_its_host(tmp_path, set_clock):
    assert service(tmp_path, f"redis://127.0.0.1:{free_port()}/0")[0].redis
    set_clock(DAY)
    assert clock.now() == right(DAY)
