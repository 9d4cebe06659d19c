"""Real workers and schedds are stopped in several ways, and an operator looks at Flower and `doctor`."""

import time
from contextlib import ExitStack

import pytest
from selenium.webdriver import ActionChains

from tests.support.campaigns import write_campaign
from tests.support.flower import PHONE, WIDTH, Operator, chromium, start_flower
from tests.support.metrics import scrape
from tests.support.pool import ONE, TWO
from tests.support.service import Service, as_variables
from tests.support.stopped import consumer_cancelled, frozen, name_of
from tests.support.waiting import eventually
from worker.api import Client
from worker.health import Kind, health
from worker.monitoring.redis_checks import check_health
from worker.stack.children import free_port
from worker.store import heartbeats

SILENCE_S = 3


@pytest.fixture(scope="module")
def stack(pool, tmp_path_factory):
    port = free_port()
    settings = {"monitoring": {"flower_port": port, "silence_s": SILENCE_S}, "engine": {"grace_s": 2}}
    settings["schedds"] = {"call_deadline_s": 5}
    service = Service(tmp_path_factory.mktemp("service"), pool, settings)
    with ExitStack() as running:
        running.callback(service.stop)
        worker = service.start_worker("tests.support.faulty_worker", wait=False)
        url, login = f"http://127.0.0.1:{port}", {"FLOWER_BASIC_AUTH": "op:pw"}
        service.workers.append(start_flower(service.folder / "flower.log", service.env | login, url))
        yield service, worker, Operator(running.enter_context(chromium()), url, "op:pw")


def until(service, *expected):
    """Wait until the service has just these problems. A busy machine may show others for a moment."""

    def problems():
        return health(service.services).problems

    eventually(lambda: {(one.kind, one.subject) for one in problems()} == {*expected}, problems)


def shows(op, path, selector, *words):
    def text():
        return "".join(op.open(path).texts(selector))

    eventually(lambda: (found := text()) and all(word in found for word in words), text)


@pytest.fixture
def well(stack):
    service, _, _ = stack
    until(service)
    eventually(service.services.directory.listed)
    return stack


def test_a_frozen_worker_is_named_everywhere_and_each_page_says_that_it_is_old(well):
    service, worker, op = well
    shows(op, "/crab", "#verdict.good", "The service is well", "1 worker alive")
    with frozen(worker, "main", "steps"):
        with Client(service.settings, warn=lambda _: None) as client:
            campaign = client.submit(write_campaign(service.folder / "campaign", ["one"]))
        [name] = service.store.names(status="NEW")
        until(service, (Kind.WORKER, name_of(worker)))
        said = f"Worker {name_of(worker)} takes no messages"
        shows(op, "/crab", "#verdict.bad", "Tasks do not move", said, "restart it")
        for width in (PHONE, WIDTH):
            assert op.look(width).cut_off() == op.hard_to_read() == op.texts("#old") == []
        op.picture("overview-frozen")
        for path in ("/crab/tasks", f"/crab/campaign/{campaign}", f"/crab/task/{name}"):
            shows(op, path, "#old", "may be out of date", said)
        op.picture("task-old")
        assert service.store.get(name).status == "NEW"
        eventually(lambda: said in service.cli("status", name).stderr)
        eventually(
            lambda: any(said in f.detail and f.verdict == "failed" for f in check_health(service.services))
        )
        eventually(lambda: scrape(service.settings).get(("problem", "worker", name_of(worker))))
        service.services.commands.kill(name)
    assert service.wait(name)["status"] == "KILLED"
    eventually(lambda: not op.open(f"/crab/task/{name}").texts("#old"))


def test_frozen_step_processes_a_cancelled_consumer_and_a_stopped_housekeeper_are_named(well):
    service, worker, op = well
    for fault, kind, words in (
        (frozen(worker, "steps"), Kind.WORKER, "has 2 of its 2 step processes frozen"),
        (consumer_cancelled(service, worker), Kind.WORKER, "takes no messages: it runs, but"),
        (frozen(worker, "housekeeper"), Kind.HOUSEKEEPER, "runs no recurring actions"),
    ):
        with fault:
            until(service, (kind, name_of(worker)))
            shows(op, "/crab", "#verdict.bad", f"Worker {name_of(worker)} {words}")
        until(service)


def test_a_worker_whose_processes_all_run_long_steps_is_well(well):
    service, _, op = well
    marks = service.settings.home_path / "faults"
    busy = [
        service.submit(service.task(), name=f"260101_120000:a_{n}_hang-before-Splitter") for n in range(2)
    ]
    eventually(lambda: all((marks / name).exists() for name in busy))
    behind = service.submit(service.task())
    time.sleep(SILENCE_S + service.settings.engine.grace_s + 1)
    shows(op, "/crab", "#verdict.good", "The service is well", "last step")
    assert service.store.get(behind).status == "NEW"
    for name in (*busy, behind):
        service.services.commands.kill(name)
    app = service.services.dispatcher.app
    for steps in eventually(app.control.inspect(limit=1, timeout=5).active).values():
        app.control.revoke([step["id"] for step in steps], terminate=True)
    assert {service.wait(name)["status"] for name in (*busy, behind)} == {"KILLED"}


def test_a_double_click_drains_and_all_that_is_wrong_with_a_schedd_is_shown(well, pool):
    service, _, op = well
    one = f"[data-schedd='{ONE}']"
    drain = op.open("/crab").browser.find_element("css selector", f"{one} [action$=drain] button")
    op.browser.execute_script("arguments[0].scrollIntoView({block: 'center', behavior: 'instant'})", drain)
    place = drain.rect
    ActionChains(op.browser).click(drain).pause(0.3).click().perform()
    eventually(lambda: service.services.stats.get(ONE).drained)
    shows(op, "/crab", f"{one} .pill", "drained")
    assert op.browser.find_element("css selector", f"{one} button:disabled").rect["x"] == place["x"]
    for verb in ("resume", "drain"):
        service.cli("schedds", verb, ONE)
    newest_first = [line.partition(": ")[2] for line in op.open("/crab").texts(f"{one} .timeline p")]
    assert [line.split()[-2] for line in newest_first] == ["drained", "resumed", "drained"]
    assert "in a shell on" in newest_first[0] and newest_first[2] == "The operator op, in Flower, drained it."

    service.services.stats.set_drained(TWO, True)
    with pool.frozen(ONE):
        until(service, (Kind.NO_SCHEDD, ""), (Kind.SCHEDD_UNREACHABLE, ONE))
        shows(
            op,
            "/crab",
            "#verdict.bad",
            "Tasks cannot start",
            f"{ONE} is drained and silent",
            "schedds resume",
        )
        assert op.text(f"{one} .pill.bad") == "drained and silent"
        op.picture("overview-no-schedd")
    for schedd in (ONE, TWO):
        op.open("/crab").follow(f"[data-schedd='{schedd}'] button", "Resume")
    until(service)


def test_the_workers_tab_recovers_after_redis_was_away(well):
    service, _, op = well

    def online():
        return [worker["status"] for worker in op.http.get("/workers?json=1").json()["data"]] == [True]

    eventually(online)
    service.redis.process.kill()
    service.redis.process.wait()
    eventually(lambda: not online())
    service.redis.revive()
    service.redis.wait_until(service.redis.answers)
    eventually(online, "the worker to be online", 60)
    op.open("/workers")
    eventually(lambda: "Online" in op.text("#workers-table"))
    said = (service.folder / "flower.log").read_text()
    assert "No events come. Redis is away" in said and "trying again in" not in said  # ever later
    until(service)


def test_a_worker_that_is_stopped_leaves_and_schedds_of_weight_0_take_no_task(well):
    service, worker, op = well
    worker.stop()
    assert [problem.kind for problem in health(service.services).problems] == [Kind.NO_WORKER]
    assert heartbeats.read(service.services.redis) == []
    shows(op, "/crab/tasks", "#old", "No worker is alive.")
    service.start_worker(**as_variables({"schedds": {"weights": {ONE: 0, TWO: 0}}}))
    said = ("Tasks cannot start", f"{ONE} is weighted 0", "a weight above 0", "0 of 2 schedds ready")
    shows(op, "/crab", "#verdict.bad", *said)
