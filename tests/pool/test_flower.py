"""Flower, as an operator sees it in a browser."""

import os
import re
import shutil
import sys

import httpx
import psutil
import pytest
from selenium import webdriver
from selenium.webdriver.common.by import By

from tests.support.pool import ONE
from tests.support.service import clean_environment
from tests.support.waiting import eventually
from worker.settings.loading import running_stack
from worker.stack.children import Child, free_port

_ROWS = """
const heads = [...document.querySelectorAll('.dataTables_scrollHead th')].map(th => th.dataset.column);
return [...document.querySelectorAll('#tasks-table tbody tr[id]')].map(row => (
    {...Object.fromEntries([...row.cells].map((cell, n) => [heads[n], cell.textContent])), uuid: row.id}
));
"""


@pytest.fixture
def browser(tmp_path):
    options = webdriver.ChromeOptions()
    options.binary_location = shutil.which("chromium")
    # Chromium's own sandbox does not start under root. It sees only our pages, and resolves no name.
    for flag in ("headless", "no-sandbox", "disable-gpu", "disable-dev-shm-usage", "window-size=2000,860"):
        options.add_argument(f"--{flag}")
    for flag in ("disable-background-networking", "disable-component-update", "no-proxy-server"):
        options.add_argument(f"--{flag}")
    options.add_argument("--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1")
    driver = shutil.which("chromedriver")
    assert driver, "chromedriver is not installed"
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as browser:
        yield browser


def search(browser, url, text, until):
    """Type into the search box, and return the rows, oldest first, once they pass `until`."""
    rows = []

    def look():
        browser.get(f"{url}/tasks")
        box = browser.find_element(By.CSS_SELECTOR, "input[type=search]")
        box.clear()
        box.send_keys(text)
        eventually(lambda: browser.execute_script(_SETTLED, text), "the table")
        rows[:] = reversed(browser.execute_script(_ROWS))
        return until(rows)

    eventually(look, lambda: rows)
    return rows


_SETTLED = """
const table = $('#tasks-table').DataTable(), asked = table.ajax.params();
return asked.search.value === arguments[0] && table.ajax.json()?.draw === asked.draw;
"""


def step(rows, action, state):
    return next((row for row in rows if (row["name"], row["state"]) == (action, state)), None)


@pytest.mark.timeout(600)
def test_an_operator_finds_a_task_and_revoking_a_step_only_delays_it(deploy, pool, browser):
    settings = {"max_retry": 1, "retry_interval": [10], "schedds": {"rest_after": 100}}
    settings |= {
        "engine": {"processes": 3, "grace_s": 3, "lease_s": 8},
        "monitoring": {"flower_port": free_port()},
    }
    service = deploy(settings, worker=False)
    command = [sys.executable, "-m", "celery", "-A", "worker", "flower"]
    flower = Child(
        "Flower", command, service.folder / "flower.log", service.env | {"FLOWER_BASIC_AUTH": "op:pw"}
    )
    service.workers.append(flower)
    flower.wait_until(service.services.redis.pubsub_numpat)  # it listens for events
    listening = [
        c.laddr for c in psutil.Process(flower.process.pid).net_connections() if c.status == "LISTEN"
    ]
    assert listening == [("127.0.0.1", service.settings.monitoring.flower_port)]
    url = "http://{}:{}".format(*listening[0])
    browser.execute_cdp_cmd("Network.enable", {})
    browser.execute_cdp_cmd("Network.setExtraHTTPHeaders", {"headers": {"Authorization": "Basic b3A6cHc="}})
    api = httpx.Client(base_url=f"{url}/api", auth=("op", "pw"), trust_env=False, timeout=60)
    service.start_worker(app="tests.support.faulty_worker")

    def submit(name):
        return service.submit(service.task(Debug={"scheddName": ONE}), name=f"260101_120000:alice_{name}")

    revoked = submit("revoked_lost-before-submit")
    (retrying,) = eventually(lambda: [id for id, row in api.get("/tasks").json().items() if row["retried"]])
    api.post(f"/task/revoke/{retrying}").raise_for_status()
    retried, failing = submit("zmumu_lost-before-submit"), submit("failing_alwayslost-before-submit")
    stuck = submit("stuck_hang-before-submit")

    eventually((service.settings.home_path / "faults" / stuck).exists)
    rows = search(browser, url, stuck, lambda rows: step(rows, "DagmanSubmitter", "STARTED"))
    browser.get(f"{url}/task/{step(rows, 'DagmanSubmitter', 'STARTED')['uuid']}")
    browser.find_element(By.ID, "task-terminate").click()

    for name in (revoked, stuck, retried):
        assert service.wait(name)["status"] == "COMPLETED"
        assert len(pool.dags(name)) == len(pool.nodes(name)) == 1
    for name, why in ((revoked, "it had not started"), (stuck, "its process fell silent")):
        assert f"Published DagmanSubmitter again: {why}" in service.store.log(name)
        search(browser, url, name, lambda rows: step(rows, "DagmanSubmitter", "REVOKED"))

    error = f"submit at schedd {ONE} failed: the reply was lost"
    assert service.wait(failing)["status"] == "SUBMITFAILED"
    rows = search(browser, url, failing, lambda rows: step(rows, "DagmanSubmitter", "FAILURE"))
    assert re.match(
        f"The DAG could not be submitted.*{error}",
        step(rows, "DagmanSubmitter", "FAILURE")["exception"],
        re.S,
    )

    rows = search(browser, url, retried, lambda rows: any("are done" in row["result"] for row in rows))
    if screenshot := os.environ.get("TEST_FLOWER_SCREENSHOT"):
        browser.save_screenshot(screenshot)
    assert {row["args"] for row in rows} == {retried}
    links = [
        "taskworker.start",
        "SandboxFetcher",
        "Splitter",
        "SiteMatcher",
        "DagmanCreator",
        "DagmanSubmitter",
        "DagmanResubmitter",
    ]
    assert list(dict.fromkeys(row["name"] for row in rows)) == links
    submitter = next(row for row in rows if "Submitted" in row["result"])
    assert (submitter["retries"], submitter["exception"]) == ("1", error)
    assert re.fullmatch(rf"Submitted round 0 to {ONE} as cluster \d+\.", submitter["result"])
    # The pool has been looked at every second all along, and none of that has made a row.
    assert {row["name"] for row in api.get("/tasks").json().values()} == set(links)


def test_up_starts_a_flower_of_its_own_that_changes_nothing_and_shows_no_secret(pool, tmp_path):
    (tmp_path / "flowerconfig.py").write_text("raise SystemExit('a stray file was run')\n")
    place = {"TASKWORKER_COLLECTOR": pool.collector, "TASKWORKER_CONDOR_CONFIG": pool.client_config}
    command = ["env", "-C", str(tmp_path), sys.executable, "-m", "worker", "up"]
    stacks = {
        home: Child("up", command, home.with_suffix(".log"), clean_environment(TASKWORKER_HOME=home, **place))
        for home in (tmp_path / "one", tmp_path / "two")
    }
    try:
        for home, stack in stacks.items():
            stack.wait_until((home / "env").exists)
            url = re.search(r"Flower: (http://127\.0\.0\.1:\d+)\n", stack.log.read_text())[1]
            assert httpx.get(f"{url}/tasks", trust_env=False).status_code == 200

        flower = httpx.Client(base_url=url, trust_env=False, timeout=60)
        (worker,) = eventually(lambda: flower.get("/workers?json=1").json()["data"])
        assert worker["hostname"].startswith(f"local-{stack.process.pid}@")
        eventually(lambda: "broker_url" in flower.get(f"/worker/{worker['hostname']}").text)
        password = httpx.URL(running_stack(home)["redis_url"]).password
        for path in (f"/worker/{worker['hostname']}", "/broker", "/metrics", "/api/workers"):
            assert password not in flower.get(path).text
        for path in ("/api/task/send-task/taskworker.enqueue", f"/api/worker/shutdown/{worker['hostname']}"):
            assert flower.post(path).status_code in (401, 403)
    finally:
        for stack in stacks.values():
            stack.stop()
