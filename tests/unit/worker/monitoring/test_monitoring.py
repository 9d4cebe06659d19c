"""Metrics on a real Redis, the alert rules and the dashboard that use them, and Flower's wording."""

import json
import re
import subprocess
import time
from types import SimpleNamespace

import pytest
from celery.utils.saferepr import saferepr

from plugins.crabserver.settings import CrabserverSettings
from tests.support import made_up
from tests.support.metrics import scrape
from tests.support.production import CONFIG, PROMTOOL
from tests.support.service import ROOT, clean_environment, run_cli
from worker.errors import Refuse
from worker.health import Kind
from worker.model.base import dump, replace
from worker.model.record import UNDELIVERED, Record, Round, RoundState, Step
from worker.model.states import Command, Status
from worker.model.waiting import Waiting
from worker.monitoring.flower import in_words
from worker.monitoring.redis_checks import check_health
from worker.schedds.directory import Listing
from worker.services import Services
from worker.settings import Settings
from worker.store import keys, workers
from worker.store.events import EventQueue
from worker.store.restarts import UnknownDag, note_unknown_dags
from worker.store.tasks import Write

MONITORING = CONFIG / "monitoring"
METRIC = re.compile(r"taskworker_[a-z_]+")


@pytest.fixture
def services(redis_url):
    services = Services(Settings(redis_url=redis_url, collector="collector.test"))
    listing = Listing(ads={"one": {}, "two": {}}, answered=time.time() - 700, asked=0)
    services.redis.set("tw:collector:collector.test", dump(listing))
    EventQueue(services.redis).enrol(["webhook"])
    return services


def store(services, name, age_s, **fields):
    record = Record(name=name, user="alice", created=time.time() - age_s, expires=2**31, **fields)
    services.store.create(Write(record))


def promtool(*arguments):
    result = subprocess.run([PROMTOOL, *arguments], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_tasks_waits_and_backlogs_are_read_from_the_store(services):
    empty = scrape(services.settings)
    assert empty["oldest_waiting_task_seconds", "submission"] == empty["overdue_step_seconds",] == 0

    now = time.time()
    store(services, "new", 1000, step=Step(command=Command.SUBMIT, turn=1, overdue=now - 900))
    store(services, "queued", 3000, status=Status.QUEUED, origin="crabserver")
    store(services, "again", 90_000, status=Status.NEW, requeued=now)
    store(services, "later", 50_000, status=Status.SUBMITTED, waiting_for=("two",), waiting_since=now - 2000)
    services.dispatcher.publish(services.store.require("new"))
    values = scrape(services.settings)
    assert [values["tasks", status] for status in ("NEW", "QUEUED", "SUBMITTED", "KILLED")] == [2, 1, 1, 0]
    assert values["oldest_waiting_task_seconds", "submission"] == pytest.approx(3000, abs=200)
    assert values["oldest_waiting_task_seconds", "schedd"] == pytest.approx(2000, abs=200)
    assert values["overdue_step_seconds",] == pytest.approx(900, abs=200)
    assert values["collector_age_seconds",] == pytest.approx(700, abs=200)
    assert [values["schedd_waiting_tasks", schedd] for schedd in ("one", "two")] == [0, 1]
    assert (values["queued_messages",], values["workers",], values["outbox_tasks",]) == (1, 0, 0)
    behind_crabserver = CrabserverSettings(url="https://rest.test/crabserver/prod")
    assert scrape(replace(services.settings, crabserver=behind_crabserver))["outbox_tasks",] == 1


def test_what_holds_tasks_up_is_counted_and_doctor_names_them(services):
    def findings():
        return {finding.check: finding for finding in check_health(services)}

    listing = Listing(ads={name: {"Name": name} for name in ("one", "two")}, answered=time.time(), asked=0)
    services.redis.set(keys.collector("collector.test"), dump(listing))
    made_up.workers_at_work(services)
    assert {finding.verdict for finding in findings().values()} == {"ok"}
    step = Step(command=Command.SUBMIT, turn=1, parked=True)
    live = Round(
        number=0, plan="0" * 64, size=1, state=RoundState.STARTED, schedd="one", cluster=1, token="t"
    )
    over = replace(live, state=RoundState.ENDED, ids={UNDELIVERED: "1"}, ended_at=time.time() - 100_000)
    waits = {
        "room": {"step": step, "note": "Queued.", "waiting_for": ("one",)},
        "retry": {"step": replace(step, parked=False, due=1), "note": "Again at noon."},
        "action": {"step": step, "note": "On tape."},
        "kill": {"step": replace(step, command=Command.KILL), "note": "Pending."},
        "fault": {"step": replace(step, stalled=True), "note": "A bug."},
        "release": {"rounds": (replace(live, paused="by an operator"),)},
        "cool_down": {"rounds": (replace(live, cools_down_until=1),)},
        "schedd": {"rounds": (replace(live, schedd="two"),)},
        "results": {"holdups": {"results": "The store is full."}},
        "delivery": {"holdups": {"delivery": "Not yet."}, "rounds": (over,)},
    }
    assert waits.keys() == set(Waiting)
    for kind, fields in waits.items():
        store(services, f"1:{kind}", 0, **fields)
    services.stats.set_unreachable("two", "It does not answer.", silent=True)
    store(services, "1:damaged", 0)
    services.redis.hset(keys.task("1:damaged"), "record", b"{")
    services.store.get_many(["1:damaged"])
    dags = [UnknownDag("one", 7, "1:lost", True), UnknownDag("two", 8, "1:over", False)]
    note_unknown_dags(services.redis, dags)

    values, found = scrape(services.settings), findings()
    for kind in waits:
        assert values["waiting_tasks", kind] == 1
        assert f"1 task(s) wait: 1:{kind}." in found[f"waiting for {kind}"].detail
    assert values["oldest_undelivered_seconds",] == pytest.approx(100_000, abs=200)
    assert [values["unreadable_tasks",], values["unknown_dags", "one"], values["unknown_dags", "two"]] == [
        1,
        1,
        0,
    ]
    assert "1:damaged" in found["records"].detail and "1:delivery" in found["deliveries"].detail
    assert "1:lost (cluster 7 at one)" in found["unknown DAGs"].detail
    assert {check for check, one in found.items() if one.verdict == "failed"} == {
        "records",
        "waiting for fault",
    }
    waits_to_act_on = {key[2] for key, value in values.items() if key[:2] == ("problem", "held_up") and value}
    assert waits_to_act_on == {"kill", "release", "schedd", "results"}


def test_events_are_counted_until_their_listener_has_dealt_with_them(services):
    def undelivered():
        return scrape(services.settings)["undelivered_events", "webhook"]

    assert undelivered() == 0
    for name in ("one", "two"):
        store(services, name, 0, step=Step(command=Command.SUBMIT, turn=1))
    assert undelivered() == 2
    queue = EventQueue(services.redis)
    (first, _), _ = queue.due("webhook", again_after_s=1000)
    assert undelivered() == 2
    queue.settle("webhook", first)
    assert undelivered() == 1
    switched_off = replace(services.settings, hooks=replace(services.settings.hooks, disabled=("webhook",)))
    assert ("undelivered_events", "webhook") not in scrape(switched_off)


def test_steps_and_schedd_statistics_are_summed(services):
    for step in (("Splitter", "done", 0.01), ("Splitter", "retry", 0.3), ("Splitter", "done", 4000)):
        for command in workers.counted(*step):
            services.redis.execute_command(*command)
    services.stats.success("one", 7, 0.25)
    services.stats.set_drained("one", True)
    for task in ("1:a", "1:b", "1:c"):
        services.stats.failure("two", "no", task)
    services.stats.set_unreachable("two", "no", silent=False)

    values = scrape(services.settings)
    assert [values["steps_total", "Splitter", end] for end in ("done", "retry", "failed")] == [2, 1, 0]
    buckets = [values["action_seconds_bucket", "Splitter", le] for le in ("0.01", "0.25", "0.5", "+Inf")]
    assert buckets == [1, 1, 2, 3]
    assert values["action_seconds_sum", "Splitter"] == pytest.approx(4000.31)
    assert values["action_seconds_count", "DagmanKiller"] == 0
    gauges = ("reachable", "drained", "resting", "failures_in_a_row", "submission_seconds_total")
    assert [values[f"schedd_{name}", "one"] for name in gauges] == [1, 1, 0, 0, 0.25]
    assert [values[f"schedd_{name}", "two"] for name in gauges] == [0, 0, 1, 3, 0]
    assert values["schedd_submissions_total", "two", "failure"] == 3


def test_the_command_prints_once_and_names_a_port_that_is_taken(redis_url, tmp_path):
    env = clean_environment(TASKWORKER_HOME=tmp_path, TASKWORKER_REDIS_URL=redis_url)
    assert 'taskworker_tasks{status="NEW"} 0.0\n' in run_cli("metrics", "--once", env=env).stdout
    port = re.search(r":(\d+)/", redis_url)[1]
    assert f"127.0.0.1, port {port}" in run_cli("metrics", "--port", port, env=env, check=1).stderr


def test_the_alerts_fire_when_they_should():
    promtool("check", "config", MONITORING / "prometheus.yml")
    cases = ROOT / "tests/data/alert_cases.yml"
    promtool("test", "rules", cases)
    assert set(re.findall(r'problem{kind="(\w+)"', (MONITORING / "alerts.yml").read_text())) == set(Kind)
    for alert in re.findall(r"alert: (\w+)", (MONITORING / "alerts.yml").read_text()):
        assert alert in cases.read_text()
        assert alert in (ROOT / "docs/operations.md").read_text()


def test_alerts_dashboard_and_manual_name_the_metrics_that_exist(services, tmp_path):
    services.redis.config_set("maxmemory", "1gb")
    exported = {f"taskworker_{name}" for name, *_ in scrape(services.settings)}
    dashboard = (MONITORING / "dashboard.json").read_text()
    assert set(METRIC.findall(dashboard + (MONITORING / "alerts.yml").read_text())) <= exported
    manual = (ROOT / "docs/operations.md").read_text()
    for name in exported:
        assert re.sub("^taskworker_|_(bucket|sum|count)$", "", name) in manual

    queries = [target["expr"] for panel in json.loads(dashboard)["panels"] for target in panel["targets"]]
    rules = [
        {"record": f"query{n}", "expr": query.replace("$__rate_interval", "5m")}
        for n, query in enumerate(queries)
    ]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    promtool("check", "rules", tmp_path / "rules.yml")


@pytest.mark.parametrize("text", ["Planned 8 job(s).", 'It\'s "odd": C:\\x\n<b>é', "'" + "x" * 900])
def test_flower_shows_words_in_place_of_reprs(text):
    def shown(result=None, exception=None):
        row = in_words(SimpleNamespace(args=saferepr(("1:a_b", 3)), result=result, exception=exception))
        assert row.args == "1:a_b"
        return row.result, row.exception

    assert shown() == ("", "")
    assert shown(saferepr(text), repr(Refuse(text))) == (text, text)
    assert shown(exception="TimeLimitExceeded(3600)") == ("", "TimeLimitExceeded(3600)")
