"""Recurring actions that hang, or have very many subjects, on a real Redis."""

import gc
import os
import sys
import threading
import tracemalloc
from collections import Counter

import pytest
from redis import RedisError
from structlog.testing import capture_logs

from tests.support.metrics import scrape
from tests.support.plugins import lay_out
from tests.support.service import as_variables, clean_environment
from tests.support.waiting import eventually
from worker.api import RecurringAction, Retry
from worker.engine import housekeeper
from worker.engine.housekeeper import MAX_HUNG, MAX_RUNS, Housekeeper
from worker.monitoring.redis_checks import check_health
from worker.reading import convert
from worker.services import Services
from worker.settings import Settings
from worker.stack.children import Child
from worker.store import keys, workers
from worker.store.connection import connect

pytestmark = pytest.mark.slow


class Scripted(RecurringAction):
    def __init__(self, run=lambda subject: None, subjects=lambda: [""], period=0.05):
        self._run, self._subjects, self._period = run, subjects, period
        self.runs = Counter()

    def period(self, settings):
        return self._period

    def subjects(self, services):
        return self._subjects()

    def run(self, services, subject):
        self.runs[subject] += 1
        return self._run(subject)


@pytest.fixture
def mount():
    """Waiting for it hangs, until it is set."""
    back = threading.Event()
    yield back
    back.set()


@pytest.fixture
def keep(redis_url, monkeypatch):
    keepers = []

    def start(limit_s=900, **actions):
        settings = {"redis_url": redis_url, "engine": {"recurring_time_limit_s": limit_s, "lease_s": 600}}
        services = Services(convert(settings, Settings))
        monkeypatch.setattr(housekeeper, "recurring_actions", lambda _: actions)
        keepers.append(Housekeeper(services, f"test:{len(keepers)}"))
        return keepers[-1], services

    yield start
    for keeper in keepers:
        keeper.release()


def tick_until(keeper, condition):
    return eventually(lambda: keeper.tick() or condition(), "the housekeeper", timeout=60)


def test_a_run_that_asks_for_a_rest_delays_only_its_own_subject(keep):
    action = Scripted(
        run={"long queue": 600.0, "short queue": 0.0}.get, subjects=lambda: ["long queue", "short queue"]
    )
    keeper, _ = keep(Poll=action)
    tick_until(keeper, lambda: action.runs["short queue"] >= 4)
    assert action.runs["long queue"] == 1


@pytest.mark.parametrize("where", ["run", "subjects"])
def test_an_action_that_hangs_is_named_and_run_again_and_holds_up_no_other(keep, mount, where):
    calls = []

    def hang(*_):
        calls.append(threading.current_thread())
        mount.wait()
        return ["disk7"]

    stuck, other = Scripted(**{"subjects": lambda: ["disk7"], where: hang}), Scripted()
    keeper, services = keep(0.5, Stuck=stuck, Other=other)
    tick_until(keeper, lambda: len(calls) >= 3 and other.runs[""] >= 3)
    assert all(thread.is_alive() for thread in calls)
    assert scrape(services.settings)["hung_runs", "Stuck"] == 1
    finding = recurring(services)
    assert finding.verdict == "failed"
    assert ("Stuck (disk7)" if where == "run" else "Stuck") in finding.detail

    mount.set()
    tick_until(keeper, lambda: stuck.runs["disk7"] and not workers.failed_runs(services.redis, keys.HUNG))
    assert recurring(services).verdict == "ok"


def recurring(services):
    return next(finding for finding in check_health(services) if finding.check == "recurring")


def test_a_run_that_crashes_is_reported_until_one_goes_well(keep):
    errors = [KeyError("a bug")]

    def run(_):
        raise errors[0]

    keeper, services = keep(Buggy=Scripted(run, lambda: ["disk7"]))
    tick_until(keeper, lambda: recurring(services).verdict == "failed")
    assert recurring(services).detail == "The latest run of Buggy (disk7) ended in an unexpected error."
    errors[0] = Retry("The schedd is away, which is no bug.")
    tick_until(keeper, lambda: recurring(services).verdict == "ok")


def test_the_lock_of_a_run_that_hangs_passes_to_another_worker(keep, mount):
    stuck, sound = Scripted(lambda _: mount.wait()), Scripted()
    first, services = keep(0.3, Work=stuck)
    tick_until(first, lambda: stuck.runs)
    assert services.redis.ttl(keys.recurring("Work", "")) > 300
    first._scheduled[0].next_check = float("inf")  # it does not compete for the next run
    second, _ = keep(Work=sound)
    tick_until(second, lambda: first.tick() or sound.runs)


def test_threads_are_bounded_and_every_subject_gets_its_run(keep, mount):
    names = [f"task{number}" for number in range(10 * MAX_RUNS)]
    slow, other = Scripted(lambda _: mount.wait(), lambda: names), Scripted()
    keeper, _ = keep(Slow=slow, Other=other)
    tick_until(keeper, lambda: len(slow.runs) >= MAX_RUNS and other.runs[""] >= 5)
    assert len(slow.runs) == MAX_RUNS and not keeper.too_many_hung
    mount.set()
    tick_until(keeper, lambda: len(slow.runs) == len(names))


def test_a_run_that_exits_or_fails_gives_back_its_lock_and_its_place(keep):
    def fail(subject):
        raise SystemExit if subject == "exit" else KeyError

    action = Scripted(fail, lambda: ["exit", "bug"])
    keeper, _ = keep(Failing=action)
    tick_until(keeper, lambda: min(action.runs["exit"], action.runs["bug"]) >= 3)


def test_the_log_says_what_is_wrong_with_redis_and_does_not_repeat_itself(keep, redis_url):
    keeper, _ = keep(Work=Scripted())
    stranger = connect(Settings(redis_url=redis_url.replace("//:", "//:wrong")))
    with pytest.raises(RedisError) as caught:
        stranger.ping()
    with capture_logs() as lines:
        for _ in range(3):
            keeper.log_redis_error(caught.value)
    assert [line["event"] for line in lines] == ["Redis refuses the password in redis_url, or wants one."]


def test_short_lived_subjects_leave_nothing_behind(keep):
    class TransientError(Scripted):
        listed = done = 0
        wanted = 0

        def subjects(self, services):
            first, self.listed = self.listed, min(self.listed + 500, self.wanted)
            return [f"task{number}" for number in range(first, self.listed)]

        def run(self, services, subject):
            with counting:
                self.done += 1

    def memory_after(count):
        action.wanted = count
        tick_until(keeper, lambda: action.done == count and not services.redis.keys("*:task*"))
        services.redis.connection_pool.disconnect(inuse_connections=False)
        gc.collect()
        ours = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, name) for name in (__file__, "*/worker/*", "*/threading.py")]
        )
        return sum(trace.size for trace in ours.traces)

    action, counting = TransientError(), threading.Lock()
    keeper, services = keep(TransientError=action)
    tracemalloc.start()
    try:
        before = memory_after(100)
        assert memory_after(1100) - before < 20_000  # the names alone would take 57,000
    finally:
        tracemalloc.stop()


HANGS = """
import ctypes
import threading
from worker.api import RecurringAction

class Hangs(RecurringAction):
    def period(self, settings):
        return 0.05

    def subjects(self, services):
        return list("abcdef")

    def run(self, services, subject):
        threading.Event().wait()

class Freezes(Hangs):
    def run(self, services, subject):
        ctypes.PyDLL(None).sleep(600)  # keeps the interpreter's lock
"""


def log_of_process(tmp_path, redis_url, action, frozen_s=120):
    """Run the real process until it ends by itself."""
    settings = {"home": str(tmp_path), "redis_url": redis_url, "engine": {"recurring_time_limit_s": 0.5}}
    settings["chains"] = {"recurring": [action]}
    plugin = lay_out(tmp_path / "site", HANGS, recurring={action: action})
    code = f"from worker import housekeeping as h; h.FROZEN_S = {frozen_s}; h.main({os.getpid()})"
    environment = clean_environment(**as_variables(settings), **plugin)
    child = Child("The housekeeper", [sys.executable, "-c", code], tmp_path / "log", environment)
    try:
        eventually(lambda: child.process.poll() is not None, child.log.read_text)
    finally:
        child.stop()
    return child.log.read_text()


def test_a_process_in_which_too_many_threads_hang_makes_way(redis_url, tmp_path):
    log = log_of_process(tmp_path, redis_url, "Hangs")
    assert log.count("Hangs has not returned") >= MAX_HUNG and "mine.py" in log
    assert "Their process is replaced" in log
    assert len(workers.failed_runs(connect(Settings(redis_url=redis_url)), keys.HUNG)["Hangs"]) == 6


def test_a_process_that_an_action_has_frozen_ends_and_says_where(redis_url, tmp_path):
    assert 'mine.py", line' in log_of_process(tmp_path, redis_url, "Freezes", frozen_s=3)
