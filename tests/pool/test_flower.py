"""Flower beside real workers and a real pool, as an operator sees it in a browser."""

import re
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest.mock import patch

import httpx
import psutil
import pytest

from tests.support.crabserver import sample
from tests.support.crabserver.client import push
from tests.support.flower import Operator, chromium, start_flower
from tests.support.gate import Gate
from tests.support.pool import ONE
from tests.support.service import Service, clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from worker.model.request import Submitter
from worker.model.states import Status
from worker.settings.loading import running_stack
from worker.stack.children import Child, free_port
from worker.store.schedds import ScheddHistory

HOSTILE = "<img src=x onerror=alert(1)>"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


def watched(service, browser):
    url = f"http://127.0.0.1:{service.settings.monitoring.flower_port}"
    flower = start_flower(service.folder / "flower.log", service.env | {"FLOWER_BASIC_AUTH": "op:pw"}, url)
    service.workers.append(flower)
    flower.wait_until(service.services.redis.pubsub_numpat)  # it listens for events
    return flower, Operator(browser, url, "op:pw")


def step(rows, action, state):
    return next((row for row in rows if (row["name"], row["state"]) == (action, state)), None)


@pytest.fixture(scope="class")
def both(pool, browser, tmp_path_factory):
    settings = {"monitoring": {"flower_port": free_port()}}
    service = Service(tmp_path_factory.mktemp("service"), pool, settings)
    try:
        _, op = watched(service, browser)
        service.start_worker(TASKWORKER_ACCESS__BANNED_USERS='["mallory"]')
        yield service, op
    finally:
        service.stop()


class TestHowTasksEnd:
    def test_a_script_that_exits_with_3_fails_its_task_and_an_operator_resubmits_it(self, both, pool):
        service, op = both
        name = service.submit(service.task(f"echo Opening the input; echo '{HOSTILE}'; exit 3"))
        assert service.wait(name)["status"] == "FAILED"
        rows = op.rows(name, lambda rows: rows[-1]["state"] == "FAILURE")
        assert re.match(r"The task is FAILED\. .*code 3", rows[-1]["result"])
        assert rows[-1]["result"].endswith(f"code 3. {HOSTILE}")
        assert step(rows, "DagmanResubmitter", "WAITING") and not step(rows, "DagmanResubmitter", "SUCCESS")
        assert op.cut_off() == [] and op.texts("main img") == []
        op.picture("steps")

        assert op.follow("#tasks-table a", name).text("#status") == "FAILED"
        assert op.text(".cause pre").endswith(f"Opening the input\n{HOSTILE}")
        op.picture("task-failed")
        assert HOSTILE in op.follow(".cause a", "The log of job 1").text("#attempts")
        op.open(f"/crab/task/{name}").click("#resubmit summary")
        op.type("[name=memory]", "321")
        assert "The operator op asked for a resubmission" in op.follow("#resubmit button").text("#timeline")
        eventually(lambda: any(ad["RequestMemory"] == 321 for ad in pool.nodes(name)))
        assert ScheddHistory(service.services.redis).last_day(ONE)

    def test_a_log_grows_on_its_page_and_a_frozen_schedd_holds_up_no_page(self, both, pool):
        (service, op), more, end = both, Gate(pool), Gate(pool)
        script = f"echo '{HOSTILE}'\n{more.wait}seq 700000\n{end.wait}echo 12345 > out.txt"
        name = service.submit(service.task(script, JobType={"outputFiles": ["out.txt"]}))
        record = service.until(name, lambda record: record.counts == {"running": 1})
        page = f"/crab/task/{name}"

        op.open(page)
        eventually(lambda: op.texts("#done") == ["0% of the input is done: nothing, out of 1 lumi(s)."])
        assert "1 job(s) have yet to end." in op.text("#missing")
        op.follow("#jobs a", "so\xa0far")
        eventually(lambda: f"\n{HOSTILE}" in op.text("#log"), lambda: op.text("#log"))
        assert op.texts("main img") == [] and op.text("#status") == "running"
        op.picture("job-running")

        with ThreadPoolExecutor(5) as threads, pool.frozen(record.schedd):
            logs = [threads.submit(op.http.get, f"{page}/job/1/log") for _ in range(5)]
            for path in ("/crab", "/crab/tasks", page, f"{page}/job/1", f"{page}/ledger", "/workers"):
                assert op.http.get(path).is_success
            assert not any(log.result().is_success for log in logs if log.done())

        more.open()
        eventually(lambda: op.texts("#log pre")[-1].endswith("\n700000"), lambda: op.text("#log")[-500:])
        assert op.text("#cut").startswith("Earlier lines are left out")
        end.open()
        assert service.wait(name)["status"] == "COMPLETED"
        whole = op.http.get(f"{page}/log/1/0").text
        assert whole.strip() in service.cli("getlog", name, "--jobids=1").stdout
        head, left_out, tail = re.split(r"\n== (\d+) bytes of output are left out here\n", whole)
        written = "".join(f"{n}\n" for n in range(1, 700001))
        shown = len(head) - head.index("\n1\n2\n") - 1 + tail.index("\n700000\n") + 8
        assert shown + int(left_out) == len(written)

        op.open(page)
        eventually(lambda: op.texts("#whole") == [service.status(name)["verdict"]], op.text)
        assert op.text("#outputs h2") == "1 output, 6 B" and op.text("#usage").count("1 finished job:") == 2

    def test_a_task_that_an_operator_kills_is_killed(self, both, pool):
        service, op = both
        name = service.submit(service.task("sleep 600"))
        eventually(lambda: pool.nodes(name))
        op.open(f"/crab/task/{name}").ask("kill")
        assert service.wait(name)["status"] == "KILLED" and pool.live(name) == []
        assert op.open(f"/crab/task/{name}").text("#status") == "KILLED"
        assert "The operator op asked for a kill" in op.text("#timeline")
        said = service.cli("status", name, "--long").stdout
        assert "The operator op killed the task" in said and "The user" not in said
        rows = op.rows(name, lambda rows: step(rows, "DagmanKiller", "KILLED"))
        assert not step(rows, "DagmanKiller", "SUCCESS")

        assert "killed the task" in op.open(f"/crab/task/{name}").text()
        assert "killed the task" not in op.ask("resubmit").text() + service.cli("status", name).stdout
        service.services.commands.kill(name)

    def test_a_refusal_at_intake_has_its_whole_reason_and_no_traceback(self, both):
        service, op = both
        pushed = sample("private_mc_eventbased", tm_extrajdl=f"{HOSTILE}l'été{'x' * 50}")
        push(service, (pushed, None), ("no record", None))
        file = service.task()
        with patch(
            "worker.engine.commands.admitted", lambda request, _: request
        ):  # a client that asks nobody
            banned = service.submit(file, user=Submitter(name="mallory"))
        later = service.submit(service.task(Site={"whitelist": ["T2_XX_Nowhere"]}))
        refusers = {
            pushed["tm_taskname"]: "taskworker.enqueue",
            banned: "taskworker.start",
            later: "SiteMatcher",
        }
        for name, action in refusers.items():
            record = service.until(name, lambda record: record.ended)
            assert record.status is Status.SUBMITREFUSED
            last = op.rows(name, lambda rows: rows[-1]["state"] == "FAILURE")[-1]
            assert (last["name"], last["args"]) == (action, name) and last["result"].endswith(record.failure)
            assert op.cut_off() == [] and op.texts("main img") == []
            assert op.open(f"/task/{last['uuid']}") and "Traceback" not in op.text()
            assert op.open(f"/crab/task/{name}").text("#reason") == record.failure
            assert op.texts("#counts, #jobs, #causes, #data") == []
        assert service.store.get(later).counts and op.open(f"/crab/tasks?q={later}").texts(".bar") == []
        assert HOSTILE in op.open(f"/crab/task/{pushed['tm_taskname']}").text("#reason")
        op.picture("task-refused")
        pushes = op.http.get("/api/tasks?taskname=taskworker.enqueue").json().values()
        assert [(row["state"], row["traceback"]) for row in pushes] == [("FAILURE", None)] * 2


@pytest.mark.timeout(600)
@pytest.mark.long
def test_an_operator_finds_a_task_and_revoking_a_step_only_delays_it(deploy, pool, browser):
    settings = {"max_retry": 1, "retry_interval": [20], "schedds": {"rest_after": 100}}
    settings |= {"engine": {"processes": 3, "grace_s": 3, "lease_s": 8}}
    service = deploy(settings | {"monitoring": {"flower_port": free_port()}}, worker=False)
    flower, op = watched(service, browser)
    listening = [
        c.laddr for c in psutil.Process(flower.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", service.settings.monitoring.flower_port)]
    service.start_worker(app="tests.support.faulty_worker")

    def submit(name):
        return service.submit(service.task(Debug={"scheddName": ONE}), name=f"260101_120000:alice_{name}")

    revoked = submit("revoked_lost-before-submit")
    (retrying,) = eventually(
        lambda: [id for id, row in op.http.get("/api/tasks").json().items() if row["retried"]]
    )
    op.http.post(f"/api/task/revoke/{retrying}").raise_for_status()
    retried, failing = submit("zmumu_lost-before-submit"), submit("failing_alwayslost-before-submit")
    stuck = submit("stuck_hang-before-submit")

    eventually((service.settings.home_path / "faults" / stuck).exists)
    rows = op.rows(stuck, lambda rows: step(rows, "DagmanSubmitter", "STARTED"))
    op.open(f"/task/{step(rows, 'DagmanSubmitter', 'STARTED')['uuid']}")
    op.click("#task-terminate")

    for name in (revoked, stuck, retried):
        assert service.wait(name)["status"] == "COMPLETED"
        assert len(pool.dags(name)) == len(pool.nodes(name)) == 1
    for name, why in ((revoked, "it had not started"), (stuck, "its process fell silent")):
        assert f"Published DagmanSubmitter again: {why}" in service.store.log(name)
        op.rows(name, lambda rows: step(rows, "DagmanSubmitter", "REVOKED"))

    error = f"submit at schedd {ONE} failed: the reply was lost"
    assert service.wait(failing)["status"] == "SUBMITFAILED"
    rows = op.rows(failing, lambda rows: step(rows, "DagmanSubmitter", "FAILURE"))
    assert re.match(
        f"The DAG could not be submitted.*{error}",
        step(rows, "DagmanSubmitter", "FAILURE")["result"],
        re.S,
    )

    rows = op.rows(retried, lambda rows: any("are done" in row["result"] for row in rows))
    assert {row["args"] for row in rows} == {retried}
    links = [
        "taskworker.start",
        "Splitter",
        "SiteMatcher",
        "DagmanCreator",
        "DagmanSubmitter",
        "DagmanResubmitter",
    ]
    assert list(dict.fromkeys(row["name"] for row in rows)) == links
    submitter = next(row for row in rows if "Submitted" in row["result"])
    assert submitter["retries"] == "1"
    done = rf"Submitted round 0 to {ONE} as cluster \d+\."
    assert re.fullmatch(f"{done}\nAn earlier try: {error}", submitter["result"])
    # The pool has been looked at every second all along, and none of that has made a row.
    assert {row["name"] for row in op.http.get("/api/tasks").json().values()} == set(links)


@pytest.mark.long
def test_up_keeps_its_flowers_address_and_history_asks_for_a_login_and_shows_no_secret(pool, tmp_path):
    (tmp_path / "flowerconfig.py").write_text("raise SystemExit('a stray file was run')\n")
    place = {"TASKWORKER_COLLECTOR": pool.collector, "TASKWORKER_CONDOR_CONFIG": pool.client_config}
    home = tmp_path / "home"
    env = clean_environment(TASKWORKER_HOME=home, **place)

    @contextmanager
    def up(number, **more):
        command = ["env", "-C", str(tmp_path), sys.executable, "-m", "worker", "up"]
        stack = Child("up", command, tmp_path / f"up.{number}.log", env | more)
        try:
            stack.wait_until((home / "env").exists)
            url = re.search(r"Or open (http://127\.0\.0\.1:\d+\S*)", stack.log.read_text())[1]
            login = ("taskworker", (home / "flower/password").read_text().strip())
            assert login[1] not in stack.log.read_text() + (home / "flower.log").read_text()
            assert str(home / "flower/password") in stack.log.read_text()
            yield stack, httpx.Client(base_url=url, auth=login, trust_env=False, timeout=60)
        finally:
            stack.ask_to_stop()
            stack.process.wait(120)
            stack.stop()

    def rows(flower):
        query = {"draw": 1, "start": 0, "length": 50, "order[0][column]": 0, "columns[0][data]": "received"}
        return [
            (row["uuid"], row["state"]) for row in flower.get("/tasks/datatable", params=query).json()["data"]
        ]

    with up(1) as (stack, flower):
        (worker,) = eventually(lambda: flower.get("/workers?json=1").json()["data"])
        assert worker["hostname"].startswith(f"local-{stack.process.pid}@")
        eventually(lambda: "broker_url" in flower.get(f"/worker/{worker['hostname']}").text)
        password = httpx.URL(running_stack(home)["redis_url"]).password
        for path in (f"/worker/{worker['hostname']}", "/broker", "/metrics", "/api/workers", "/crab"):
            assert password not in flower.get(path).text
        for path in ("/api/task/send-task/taskworker.enqueue", f"/api/worker/shutdown/{worker['hostname']}"):
            assert flower.post(path, auth=None).status_code == 401

        run_cli("schedds", "drain", ONE, env=env)
        name = run_cli(
            "submit", write_task(tmp_path / "task", Debug={"scheddName": ONE}), env=env
        ).stdout.strip()
        history = eventually(lambda: "WAITING" in dict(found := rows(flower)).values() and found)
        for path in ("/crab", f"/crab/task/{name}"):
            assert "drained" in flower.get(path).text and flower.get(path, auth=None).status_code == 401
        token = {"_xsrf": flower.cookies["_xsrf"]}
        assert flower.post(f"/crab/schedd/{ONE}/drain", data=token).status_code == 303

    with up(2) as (_, again):
        assert again.base_url == flower.base_url
        assert flower.get("/crab").status_code == 200  # with the password of last time
        assert {uuid for uuid, _ in history} <= dict(rows(again)).keys()
        assert ">QUEUED<" in again.get(f"/crab/task/{name}").text

    with (
        socket.create_server(("127.0.0.1", flower.base_url.port)),
        up(3, FLOWER_URL_PREFIX="x") as (stack, moved),
    ):
        assert "It moves to another." in stack.log.read_text() and name in moved.get("/crab/tasks").text
