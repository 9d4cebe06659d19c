"""Our pages in Flower, run as in production and under a URL prefix, on tasks written into the store."""

import json
import math
import re
import signal
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from urllib.parse import quote

import httpx
import psutil
import pytest
from tornado.web import create_signed_value

from actions.recurring.schedds import SampleSchedds
from tests.support import made_up
from tests.support.campaigns import play, write_campaign
from tests.support.desk import Desk
from tests.support.flower import COMMAND, Operator, chromium, start_flower
from tests.support.made_up import ONE, TWO, job, name_of, task
from tests.support.production import unit_command
from tests.support.service import clean_environment, run_cli
from tests.support.waiting import eventually
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.cleanup import Cleanup
from worker.model.base import DAY, dump, replace
from worker.model.record import Event
from worker.model.states import Status
from worker.model.waiting import Waiting, with_wait_reason
from worker.services import Services
from worker.settings.loading import load_settings
from worker.stack.children import Child, RedisServer, free_port
from worker.store import keys
from worker.store.restarts import UnknownDag, note_unknown_dags
from worker.store.schedds import SAMPLE_S, Sample, ScheddHistory

HOSTILE = (
    """</pre></p>"'><img src=x onerror="window.ran=1"><script>window.ran=1</script> {{7*7}} &amp; l'été"""
)
EXIT_3 = "analyse.py ended with code 3.\nIts last lines:\nOpening the input\nKeyError: 'Muon_pt'"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("flower"), free_port()
    redis = RedisServer(folder / "redis")
    redis.wait_until(redis.answers)
    (folder / "logins").write_text("ann:first\nzoe:passé\nbob:last\n", encoding="utf-8")
    env = clean_environment(
        TASKWORKER_HOME=folder,
        TASKWORKER_REDIS_URL=redis.url,
        TASKWORKER_MONITORING__FLOWER_PORT=port,
        CREDENTIALS_DIRECTORY=folder,
        STATE_DIRECTORY=folder,
        FLOWER_URL_PREFIX="ops/flower",
    )
    url = f"http://127.0.0.1:{port}/ops/flower"
    flower = start_flower(folder / "flower.log", env, url, unit_command("taskworker-flower"))
    with chromium() as browser:
        yield SimpleNamespace(redis=redis, env=env, url=url, flower=flower, browser=browser)
    flower.stop()
    redis.stop()


@pytest.fixture
def services(site):
    services = Services(load_settings(site.env))
    services.redis.flushall()
    made_up.workers_at_work(services)
    made_up.list_schedds(services, TotalRunningJobs=2140, TotalIdleJobs=860, TotalHeldJobs=3)
    return services


@pytest.fixture
def zoe(site):
    site.flower.log.write_text("")
    yield Operator(site.browser, site.url, "zoe:passé")
    assert "Traceback" not in site.flower.log.read_text()


@pytest.fixture
def desk(site, services, tmp_path, monkeypatch):
    """Its tasks have real plans and reports, in Flower's artifact store."""
    (tmp_path / "home").symlink_to(site.env["TASKWORKER_HOME"])
    return Desk(tmp_path, site.redis.url, monkeypatch)


def a_working_day(services):
    for n in range(4):
        task(services, name_of(f"ttbar_{n}"), Status.COMPLETED, [job("finished", 0)] * 40)
    for n in range(5):
        reason = f"The dataset /Muon{n}/Run2024C-v9/NANOAOD is not in DBS. Check Data.inputDataset."
        services.commands.refuse(name_of(f"muon_{n}", "bob"), "bob", "crabserver", reason)
    for n in range(2):
        jobs = [job("finished", 0)] * 37 + [job("failed", 3, EXIT_3)] * 3
        failure = "3 of 40 job(s) failed; 3 with: exit code 3: analyse.py ended with code 3."
        task(services, name_of(f"zmumu_{n}"), Status.FAILED, jobs, failure=failure)
    for n in range(5):
        made_up.queued(services, name_of(f"higgs_{n}", "carol"), f"{ONE} is drained; {TWO} is drained")


def a_day_of_samples(services):
    history, now = ScheddHistory(services.redis), time.time()
    for shift, schedd in enumerate((ONE, TWO)):
        for n in range(-12, DAY // SAMPLE_S):
            wave, away = 1 + 0.5 * math.sin((n - 288) / (25 + 9 * shift)), shift and 150 <= n < 170
            numbers = {"running": int(2140 * wave), "idle": int(860 * wave**2), "dags": int(12 * wave)}
            state = {"state": "unreachable" if away else "ready", "ready": not away, "reachable": not away}
            if not 60 <= n < 72:
                failures = shift * (n >= 150)
                history.add(
                    schedd, Sample(time=now - DAY + n * SAMPLE_S, failures=failures, **numbers, **state)
                )


def tiles(operator):
    counts = {status: int(count) for count, status in map(str.split, operator.texts(".tile"))}
    assert list(counts) == list(Status)
    return {status: count for status, count in counts.items() if count}


def timeline(services, name):
    return [event.text for event in services.store.require(name).events]


def test_flower_opens_on_the_true_numbers_and_is_not_well_with_all_schedds_drained(site, services, zoe):
    a_working_day(services)
    a_day_of_samples(services)
    services.stats.success(ONE, 4711, 0.062)
    services.stats.failure(TWO, "The schedd did not answer in 30 s.", "t")
    site.browser.get_log("browser")

    assert tiles(zoe.open("/")) == {"QUEUED": 5, "FAILED": 2, "SUBMITREFUSED": 5, "COMPLETED": 4}
    listed = json.loads(run_cli("list", "--json", env=site.env).stdout)
    assert tiles(zoe) == Counter(entry["status"] for entry in listed)
    assert zoe.text("#verdict h1") == "The service is well"
    assert (
        zoe.text("#workers") == "2 workers alive · last step 0 s ago · 0 steps queued · 2 of 2 schedds ready"
    )
    assert zoe.text("#waiting .spread").split("\n") == ["Room at a schedd", "5 tasks"]
    assert services.stats.get(ONE).summary in zoe.text(f"[data-schedd='{ONE}']")
    assert "did not answer in 30 s" in zoe.text(f"[data-schedd='{TWO}']")
    assert zoe.texts(".app-nav:not(.app-nav-secondary) a") == [
        "Overview",
        "CRAB tasks",
        "Workers",
        "Steps",
        "Broker",
    ]

    for schedd in (ONE, TWO):
        zoe.follow(f"[data-schedd='{schedd}'] button", "Drain")
        assert services.stats.get(schedd).drained
    assert f"No schedd takes new DAGs: {ONE} is drained; {TWO} is drained." in zoe.text("#verdict.bad")
    zoe.picture("overview-drained")
    zoe.follow(f"[data-schedd='{ONE}'] button", "Resume")
    assert not services.stats.get(ONE).drained and zoe.texts("#verdict.good")
    for deed in ("drained", "resumed"):
        assert f"The operator zoe, in Flower, {deed} it." in zoe.text(f"[data-schedd='{ONE}']")
    assert zoe.cut_off() == [] and site.browser.get_log("browser") == []
    loaded = site.browser.execute_script("return performance.getEntriesByType('resource').map(r => r.name)")
    assert loaded and all(address.startswith(f"{site.url}/") for address in loaded)

    services.stats.set_unreachable(ONE, "connection refused", silent=False)
    services.stats.set_drained(TWO, False)
    assert f"{ONE} is unreachable." in zoe.open("/crab").text("#verdict.warn")
    services.redis.delete(keys.HEARTBEATS)
    eventually(lambda: "No worker is alive" in zoe.text("#verdict"), "the page to refresh itself")

    assert zoe.open("/workers").texts(".metric-label")[1:] == ["Steps running", "Steps done", "Steps failed"]
    assert zoe.http.get("/?json=1").json() == {"data": []}


def test_what_needs_an_operator_is_named(services, zoe):
    paused, stalled, stranded = (
        task(services, name_of(word), Status.SUBMITTED, [job("idle")]) for word in ("a", "b", "c")
    )
    services.store.update(paused, lambda record: record.with_round(0, paused="by root"))
    services.store.update(stalled, lambda record: steps.stall(record, "A plugin crashes."))
    services.store.update(
        stalled, lambda record: with_wait_reason(record, Waiting.RESULTS, "The store is away.")
    )
    services.store.update(stranded, lambda record: record.with_round(0, schedd="gone.test"))
    services.stats.set_unreachable("gone.test", "no route", silent=False)
    task(services, name_of("late"), Status.NEW, step=replace(made_up.PARKED, parked=False, overdue=1))
    task(services, name_of("undying"), Status.KILLFAILED)
    for n in range(services.settings.schedds.rest_after):
        services.stats.failure(TWO, "no", f"task{n}")
    note_unknown_dags(services.redis, [UnknownDag(ONE, 9, "forgotten", True)])
    services.redis.set(keys.collector(None), dump(replace(services.directory.copy(None), answered=0)))

    verdict = zoe.open("/crab").text("#verdict.bad")
    zoe.picture("overview-troubled")
    said = ("overdue", "collector last listed", "forgotten (cluster 9", "gone.test is not listed")
    said += (
        f"{TWO} is resting",
        "1 task(s) could not be killed",
        "is paused",
        "A plugin crashes.",
        "store is away",
    )
    assert [words for words in said if words not in verdict] == []
    kinds = ("fault", "release", "schedd", "worker")
    oldest = [zoe.text(f"[data-kind={kind}] .muted a") for kind in kinds]
    assert oldest == [stalled, paused, stranded, name_of("late")]
    assert "no route" in zoe.open(f"/crab/task/{stranded}").text(".wait")


def test_a_schedds_plot_has_its_last_day_with_a_gap_where_nothing_is_known(services, zoe):
    a_day_of_samples(services)
    services.redis.rpush(keys.history(TWO), b"{", b'{"format":99,"body":{}}')
    services.stats.failure(TWO, "no", "t")
    made_up.list_schedds(services, TotalRunningJobs=4000)
    SampleSchedds().run(services, "")
    samples = ScheddHistory(services.redis).last_day(TWO)
    assert (samples[-1].running, samples[-1].failures, samples[-1].state) == (4000, 1, "ready")
    assert samples[0].time > time.time() - DAY - 60 and 0 < services.redis.ttl(keys.history(TWO)) <= DAY

    def attributes(selector, name):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.getAttribute(arguments[1]))"
        return zoe.browser.execute_script(script, f"[data-schedd='{TWO}'] {selector}", name)

    zoe.open("/crab")
    (path,) = attributes("path[data-state=running]", "d")
    assert path.count("M") == 2 and path.endswith(" 100,0.0") and 0 <= float(path[1:].split(",")[0]) < 1
    assert attributes("figure:last-child .strip span", "class") == ["good", "good", "bad", "good"]
    assert [text[:19] for text in attributes(".strip i", "title")] == ["1 submission failed"]


def test_tasks_are_searched_filtered_and_paged(services, zoe):
    for n in range(50):
        task(services, name_of(f"old_{n}", "dave"), Status.KILLED, [job("killed")])
    a_working_day(services)
    running = task(services, name_of("wjets"), Status.SUBMITTED, [job("running")] * 3 + [job("idle")] * 2)

    def names():
        return zoe.texts("#tasks td:first-child > a")

    for n in range(6):
        task(services, name_of(f"late_{n}", "erin"), Status.SUBMITFAILED, created=1 + n)
    oldest = task(services, name_of("oldest", "erin"), Status.SUBMITFAILED, created=0.5)
    assert zoe.open("/crab").texts("#failures .name")[0] == oldest

    zoe.open("/crab/tasks").picture("tasks")
    first = names()
    assert zoe.cut_off() == [] and zoe.follow(".pager a", "Next")
    assert (len(first), first + names()) == (50, services.store.names())
    zoe.follow(".chips a", "SUBMITREFUSED").follow(".chips a", "FAILED")
    assert Counter(zoe.texts("#tasks .pill")) == {"SUBMITREFUSED": 5, "FAILED": 2}
    zoe.type("[name=q]", "_1 ZMUMU")
    zoe.type("[name=user]", "alice")
    services.redis.delete(keys.HEARTBEATS)  # so that a notice appears above the form
    assert (
        zoe.refresh().texts("#old")
        and "q=_1+ZMUMU&user=alice" in zoe.follow(".search button").browser.current_url
    )
    assert names() == [name_of("zmumu_1"), name_of("zmumu_0")]
    assert zoe.open("/crab/tasks?q=mu_1") and names() == [name_of("zmumu_1")]
    assert zoe.texts(".chips a") == ["All 1", "FAILED 1"]
    assert zoe.open("/crab/tasks?user=bob&page=99") and names() == services.store.names(user="bob")
    assert zoe.open("/crab").follow("#waiting .spread a") and names() == services.store.names(user="carol")
    assert zoe.open("/crab").follow(f"[data-schedd='{ONE}'] dd a") and names() == [running]
    for query, field in (("status=LOST", "status"), ("page=two", "page"), ("page=%C2%B2", "page")):
        reply = zoe.http.get(f"/crab/tasks?{query}")
        assert reply.status_code == 400 and f"{field} must be" in reply.text


@pytest.mark.long
def test_a_task_of_10000_jobs(services, zoe):
    name = name_of("Run2024_all_muons")
    log = "".join(f"Read event {n}\n" for n in range(200_000))
    result = made_up.result_with_log(services, name, log)
    jobs = [job("finished", 0, result=result)] * 6000 + [job("running")] * 2000 + [job("idle")] * 1400
    jobs += [
        job("failed", 3, EXIT_3, site, result) for site in ("T2_XX_Big", "T2_XX_Small", "T2_XX_Big")
    ] * 150
    jobs += [job("failed", 50660, "The job used more than its 2000 MB.", result=result)] * 149 + [job("held")]
    task(services, name, Status.SUBMITTED, jobs, warnings=("T2_XX_Old is not a known site.",))
    services.store.append_log(name, ["A line of the task's log."])

    services.redis.config_resetstat()
    assert len(zoe.http.get(f"/crab/task/{name}").content) < 100_000
    assert services.redis.info()["total_net_output_bytes"] < 500_000, "it has read more than a sample"
    assert "A random sample" in zoe.open(f"/crab/task/{name}").text("#usage h2")
    assert zoe.texts("#counts .key") == [
        "6,000 finished",
        "2,000 running",
        "1,400 idle",
        "1 held",
        "599 failed",
    ]
    eventually(lambda: "Read event 199999" in zoe.text("#causes"))
    script, memory = zoe.texts(".cause")
    assert script.startswith("about 4") and "From a random 200 of 599 failed jobs" in zoe.text("#causes h2")
    zoe.follow("#causes a", "Count them all")
    eventually(lambda: "Read event 199999" in zoe.text("#causes"))
    script, memory = zoe.texts(".cause")
    assert all(part in script for part in ("450 jobs", "150 at T2_XX_Small", "KeyError: 'Muon_pt'"))
    assert "149 jobs" in memory and memory.count("Read event") == 10
    assert f"Cluster 7 at {ONE}" in zoe.text("#rounds")
    assert zoe.cut_off() == []
    zoe.picture("task-large")

    assert zoe.follow("#jobs .pager a", "Last").texts("#jobs td:first-child")[-1] == "10000"
    zoe.follow(".cause a", "149 jobs").follow(".pager a", "Last")
    assert zoe.texts("#jobs td:first-child") == [str(n) for n in range(9951, 10000)]
    assert zoe.follow("#counts .key", "held").texts("#jobs td:first-child") == ["10000"]
    assert zoe.open(f"/crab/task/{name}?job=42").texts("#jobs td:first-child") == ["42"]
    assert zoe.open(f"/crab/task/{name}?job=9,2,7-9").texts("#jobs td:first-child") == ["2", "7", "8", "9"]
    assert "The task has no job 10001." in zoe.open(f"/crab/task/{name}?job=9-10001").text("#jobs")
    assert zoe.http.get(f"/crab/task/{name}/log/42/0").text == log
    assert zoe.follow(".button", "Its log").text("body") == "A line of the task's log."

    zoe.open(f"/crab/task/{name}").click("#resubmit summary")
    zoe.type("[name=jobs]", "1, 9401-9403")
    zoe.picture("task-resubmit")
    assert "job 1 is finished" in zoe.follow("#resubmit button").text("#trouble")
    zoe.follow("main a", "Back to the task").click("#resubmit summary")
    zoe.type("[name=memory]", "2400")
    assert "The operator zoe asked for a resubmission" in zoe.follow("#resubmit button").text("#timeline")
    (wish,) = services.store.require(name).resubmits
    assert (len(wish.job_ids), wish.memory_mb) == (599, 2400) and not zoe.texts("#resubmit")


def with_ledger(operator, name):
    operator.open(f"/crab/task/{name}")
    eventually(lambda: "Reading the ledger" not in operator.text("#data"))
    return operator


def test_a_tasks_page_has_the_ledger_of_outputs_with_recovery_merge_reader_and_campaign(desk, zoe):
    desk.client.submit(
        write_campaign(
            desk.folder / "skim", ["dy"], files=16, Merge={"command": ["cat", "{inputs}", "{output}"]}
        )
    )
    name = desk.client.status("skim").samples["dy"].task
    errors = ["KeyError: 'pt' in /store/a.root", "OSError: it is full", "KeyError: 'pt' in /store/b.root"]
    used = [{"wall_s": 600 + n * n * 30, "memory_mb": 90 + 5 * n, "events": 1000 + n} for n in range(12)]
    failed = [
        {"exit_code": 1, "message": f"It ended.\nIts last lines:\n{error}", "wall_s": 40, "memory_mb": 60}
        for error in errors
    ]
    desk.play(name, *used, *failed, {"skipped": ["root://host//dy/9.root"], "files": {}})
    reader = desk.submit(
        "hist",
        JobType={"pluginName": "Analysis"},
        Data={"inputTask": name, "splitting": "FileBased", "totalUnits": -1},
    )

    said = desk.client.outputs(name, unmerged=True)
    assert (
        with_ledger(zoe, name).text("#whole") == said.verdict.replace("`", "") and "resubmit" in said.verdict
    )
    assert zoe.text("#done") == "75% of the input is done: 12 file(s), out of 16 file(s)."
    assert zoe.texts("#missing td:first-child") == [
        f"1 file(s) ({part.file})" for part in sorted(said.missing, key=lambda part: int(part.job))
    ]
    *reasons, skipped = zoe.texts("#missing td:last-child")
    assert (
        reasons == [f"exit code 1: It ended. {error}" for error in errors]
        and "not show this as read" in skipped
    )
    assert zoe.texts(".cause b") == ["2 jobs", reasons[0], "1 job", reasons[1]]
    assert zoe.text("#outputs h2") == f"12 outputs, {sum(file.size for file in said.outputs)} B"
    assert zoe.texts("#related dt") == ["Merge", "Reads its outputs"]
    assert zoe.texts("#related a") == [f"{name}_merge", reader]
    usage = desk.client.status(name).usage
    time_used, memory_used = zoe.texts("#usage .used")
    assert (
        time_used
        == "12 finished jobs: 25 min as a rule, 70 min at most. 3 failed jobs: 40 s as a rule, 40 s at most."
    )
    assert memory_used.startswith(
        f"12 finished jobs: {usage.median_memory_mb:.0f} MB as a rule, 145 MB at most."
    )
    assert zoe.texts("#usage .key.asked") == ["asked for 21 h (beyond the plot)", "asked for 200 MB"]
    assert zoe.cut_off() == [] and "sample" not in zoe.text("#usage")
    zoe.picture("task-ledger")
    rows = zoe.texts("#outputs tbody tr") + zoe.follow("#outputs .pager a", "Next").texts("#outputs tbody tr")
    assert [row.split() for row in rows] == [
        [file.name, file.job, str(file.size), "B", f"{file.events:,}", "artifact", "store"]
        for file in said.outputs
    ]
    assert "skim" in zoe.follow("#campaign").text("main h1")

    recovery = desk.client.recover(name)
    desk.play(recovery, 0, 0, 0, 0)
    assert "16 file(s)" not in zoe.http.get(f"/crab/task/{name}").text, "an outdated ledger is shown"
    assert with_ledger(zoe, name).text("#whole") == desk.client.report(name).verdict
    assert zoe.text("#done").startswith("100% ") and zoe.texts("#missing") == []
    assert zoe.texts("#related dd")[0] == f"{recovery} COMPLETED"
    assert with_ledger(zoe, recovery).texts("#related dt")[0] == "Recovers"
    assert zoe.texts("#outputs td:first-child")[0] == "out_1_recover1.txt"
    play(desk, f"{name}_merge", {"files": {"outputs/out_1.txt": "merged"}})
    assert with_ledger(zoe, f"{name}_merge").text("#whole") == desk.client.outputs(name).verdict
    assert (zoe.texts("#related dt"), zoe.text("#outputs h2")) == (["Input"], "1 output, 6 B")


def test_a_job_shows_why_it_failed_before_it_succeeded_and_a_huge_log_is_cut_truly(desk, zoe):
    log = "x" * (10 * 2**20 + 5)
    name = desk.play(
        desk.submit("a"), {"files": {f"outputs/{HOSTILE.replace('/', '')}": "", "logs/job_out.txt": log}}
    )
    node = desk.store.jobs(name, 0, ["1"])["1"]
    node = replace(node, attempts=(*job("failed", 3, f"{EXIT_3} {HOSTILE}").attempts, *node.attempts))
    desk.store.update(name, lambda record: Write(record, {0: {"1": node}}))

    earlier = f"exit code 3: analyse.py ended with code 3. KeyError: 'Muon_pt' {HOSTILE}"
    assert with_ledger(zoe, name).text("#jobs td.text") == f"Try 1 had {earlier}"
    assert HOSTILE.replace("/", "") in zoe.text("#outputs") and zoe.texts("main img") == []
    assert zoe.follow("#jobs td a", "1").text("#attempts pre").endswith(f"KeyError: 'Muon_pt' {HOSTILE}")
    eventually(lambda: "first 10 MB" in zoe.text("#log"))
    assert zoe.texts("main img") == [] and zoe.cut_off() == []
    zoe.picture("job")
    shown = zoe.http.get(f"/crab/task/{name}/log/1/1").text
    assert shown == desk.client.log(name, 1) and shown.partition("\n")[0] == log[:-5]


def test_a_killed_job_has_one_row_whether_it_had_started_or_not(services, zoe):
    jobs = [replace(one, note="Killed by the user.") for one in (job("killed", 50669), job("killed"))]
    name = task(services, name_of("killed"), Status.KILLED, jobs)
    [started], [waiting] = (
        zoe.open(f"/crab/task/{name}/job/{n}").texts("#attempts td:last-child") for n in "12"
    )
    assert started.startswith("exit code 50669") and waiting == "killed: Killed by the user."


def test_a_long_reason_is_read_whole_and_users_text_stays_text(services, zoe):
    reason = f"{HOSTILE}\n{'/store/x' * 100} {'and so on ' * 150}the end"
    refused = services.commands.refuse(name_of("refused"), HOSTILE, "crabserver", reason).name
    name = name_of("hostile")
    result = made_up.result_with_log(services, name, HOSTILE)
    jobs = [job("failed", 3, f"{HOSTILE}\n{HOSTILE}", HOSTILE, result), job("failed", 4, "", result=result)]
    texts = {"failure": HOSTILE, "idle_reason": HOSTILE, "warnings": (HOSTILE,), "origin": HOSTILE}
    task(services, name, Status.FAILED, jobs, events=(Event(0, HOSTILE),), user=HOSTILE, **texts)
    made_up.queued(services, name_of("waits"), HOSTILE)
    services.stats.failure(ONE, HOSTILE, name)
    services.store.append_log(name, [HOSTILE])
    asked = "&".join(
        f"{field}={quote(HOSTILE)}" for field in ("q", "user", "schedd", "job", "state", "cause")
    )

    assert zoe.open(f"/crab/task/{refused}").text("#reason") == reason
    assert zoe.text("#status") == "SUBMITREFUSED" and not zoe.texts("details")
    assert reason in zoe.follow("#user").text("#tasks")
    pages = {
        "/crab": 4,
        "/crab/tasks": 6,
        f"/crab/tasks?{asked}": 1,
        f"/crab/tasks?waiting={quote(HOSTILE)}": 1,
        f"/crab/task/{refused}": 3,
        f"/crab/task/{name}": 14,
        f"/crab/task/{name}?{asked}": 13,
        f"/crab/task/{name}/job/1": 4,
        f"/crab/task/{name}/log": 1,
        f"/crab/task/{name}/log/1/0": 1,
        f"/crab/task/{quote(HOSTILE, safe='')}": 0,
    }
    for path, times in pages.items():
        zoe.open(path)
        eventually(lambda: "Reading the log" not in zoe.text("body"))
        assert zoe.text("body").count(HOSTILE) == times, path
        assert zoe.texts("img[src=x], body script:not([src])") == [] and zoe.cut_off() == [], path
        assert zoe.browser.execute_script("return window.ran") is None


def test_the_buttons_are_those_that_commands_accept(services, zoe):
    def offered(name):
        return zoe.open(f"/crab/task/{name}").texts("details summary")

    assert offered(task(services, name_of("done"), Status.COMPLETED, [job("finished", 0)])) == []
    failed = task(services, name_of("failed"), Status.FAILED, [job("failed", 3)])
    before = services.store.require(failed)
    assert offered(failed) == ["Resubmit…", "Kill…"]
    assert services.store.require(failed) == before and services.dispatcher.backlog() == 0
    assert zoe.ask("kill").text("#status") == "FAILED (kill pending)" and not zoe.texts("#kill")

    unsent = task(services, name_of("unsent"), Status.SUBMITFAILED, failure="No schedd answered.")
    assert offered(unsent) == ["Resubmit…"]
    assert zoe.ask("resubmit").text("#status") == "NEW" and "A worker" in zoe.text(".wait")
    assert "The operator zoe asked for a resubmission" in timeline(services, unsent)[1]
    assert services.dispatcher.backlog() == 2


def test_a_repeated_request_gets_the_first_answer_and_changes_nothing(services, zoe):
    name = task(services, name_of("failed"), Status.FAILED, [job("failed", 3)])
    page = zoe.http.get(f"/crab/task/{name}").text
    fields = dict(re.findall(r'name="(_xsrf|press)" value="([^"]+)"', page))

    def press(button, **more):
        return zoe.http.post(f"/crab/task/{name}/{button}", data=fields | more).status_code

    with ThreadPoolExecutor() as threads:
        assert list(threads.map(press, ["resubmit"] * 3)) == [303] * 3
    assert press("resubmit", press="another") == 409 and len(services.store.require(name).resubmits) == 1
    assert press("kill") == 303
    record = services.store.require(name)
    assert press("resubmit") == press("kill") == 303 and services.store.require(name) == record
    assert record.kill


def test_a_login_with_an_accent_works_and_spoils_no_other(site, services, tmp_path):
    def status(path, *login):
        return httpx.get(f"{site.url}{path}", auth=login or None, trust_env=False, timeout=60).status_code

    for path in ("/crab", "/tasks", "/api/tasks"):
        for login in (("ann", "first"), ("zoe", "passé"), ("zoe", "passe\u0301"), ("bob", "last")):
            assert status(path, *login) == 200
        assert status(path, "zoe", "passe") == status(path, "ann", "é") == 401
    name = task(services, name_of("secret"), Status.FAILED, [job("failed", 3)])
    for path in ("", "/tasks", f"/task/{name}", f"/task/{name}/log", f"/task/{name}/log/1/0"):
        assert status(f"/crab{path}") == 401
    for path in ("ledger", "job/1", "job/1/read", "job/1/log"):
        assert status(f"/crab/task/{name}/{path}") == 401

    (tmp_path / "logins").write_text("zoe:passé\n", encoding="latin-1")
    env = site.env | {"CREDENTIALS_DIRECTORY": str(tmp_path)}
    refused = Child("Flower", unit_command("taskworker-flower"), tmp_path / "log", env)
    assert (
        refused.process.wait(120) == 1
        and refused.log.read_text() == "flower-logins must be saved as UTF-8.\n"
    )


def test_a_request_from_another_site_or_without_the_login_changes_nothing(site, services, zoe):
    name = task(services, name_of("failed"), Status.FAILED, [job("failed", 3)])
    before = services.store.require(name)
    services.stats.set_drained(TWO, True)
    page = zoe.http.get(f"/crab/task/{name}")
    assert "frame-ancestors 'none'" in page.headers["Content-Security-Policy"]
    token = {"_xsrf": page.cookies["_xsrf"]}

    for path in (f"task/{name}/kill", f"task/{name}/resubmit", f"schedd/{ONE}/drain", f"schedd/{TWO}/resume"):
        assert zoe.http.get(f"/crab/{path}").status_code == 405
        assert zoe.http.post(f"/crab/{path}").status_code == 403
        assert zoe.http.post(f"/crab/{path}", data=token, auth=("zoe", "wrong")).status_code == 401
        for headers in ({"Sec-Fetch-Site": "same-site"}, {"Origin": "http://elsewhere.test"}):
            assert zoe.http.post(f"/crab/{path}", data=token, headers=headers).status_code == 403
    form = f'<form method="post" action="{site.url}/crab/task/{name}/kill"><button>Win</button></form>'
    site.browser.get(f"data:text/html,{quote(form)}")
    assert "did not come from this Flower's own page" in zoe.follow("button").text("#trouble")
    assert services.store.require(name) == before
    assert [services.stats.get(schedd).drained for schedd in (ONE, TWO)] == [False, True]

    assert zoe.http.post("/crab/schedd/none/drain", data=token).status_code == 409
    assert (
        "Memory must be" in zoe.http.post(f"/crab/task/{name}/resubmit", data=token | {"memory": "2G"}).text
    )
    assert zoe.http.post(f"/crab/task/{name}/kill", data=token).status_code == 303


@pytest.mark.parametrize("read_only", [False, True])
def test_a_login_by_cookie_names_the_operator_and_read_only_changes_nothing(
    site, services, tmp_path, read_only
):
    port = free_port()
    options = [f"--port={port}", "--auth=ann@example.org", "--cookie-secret=s", f"--read-only={read_only}"]
    url = f"http://127.0.0.1:{port}/ops/flower"
    name = task(services, name_of("failed"), Status.FAILED, [job("failed", 3)])
    flower = start_flower(tmp_path / "log", site.env, url, [*COMMAND, *options])
    try:
        http = httpx.Client(base_url=f"{url}/crab/task", trust_env=False, timeout=60)
        assert http.get(f"/{name}").headers["Location"].startswith("/ops/flower/login")
        assert http.post(f"/{name}/kill").status_code == 403
        http.cookies["user"] = create_signed_value("s", "user", "ann@example.org").decode()
        assert ("Kill the task" in http.get(f"/{name}").text) is not read_only
        reply = http.post(f"/{name}/kill", data={"_xsrf": http.cookies["_xsrf"]})
        assert reply.status_code == (403 if read_only else 303)
        assert ("The operator ann@example.org asked" in str(timeline(services, name))) is not read_only
    finally:
        flower.stop()


def test_what_cannot_be_read_gets_a_plain_page_and_hides_nothing_else(services, zoe):
    sound, broken, newer, jobless = (
        task(services, name_of(word), Status.FAILED, [job("failed", 3, result="0" * 64)])
        for word in ("sound", "broken", "newer", "jobless")
    )
    services.redis.hset(keys.task(broken), "record", b"\xff{")
    services.redis.hset(keys.task(newer), "record", b'{"format":99,"body":{}}')
    services.redis.hset(keys.jobs(jobless, 0), "1", dump("no job"))

    assert zoe.open("/crab/tasks").text("#tasks").count("Its record cannot be read.") == 2
    assert sound in zoe.text("#tasks")
    assert "cannot be read" in zoe.open(f"/crab/task/{broken}").text("#trouble")
    assert "newer release" in zoe.open(f"/crab/task/{newer}").text("#trouble")
    assert "cannot be read" in zoe.open(f"/crab/task/{jobless}").text() and zoe.text("#status") == "FAILED"
    assert "3 task(s) cannot be read" in zoe.open("/crab").text("#verdict.warn")
    services.redis.hset(keys.stats(ONE), "failures", "many")
    statuses = {
        "/crab": 200,
        f"/crab/task/{sound}": 200,
        f"/crab/task/{broken}": 422,
        "/crab/task/none": 404,
        "/crab/task/none/log": 404,
        f"/crab/task/{sound}/log/1/0": 422,
        f"/crab/task/{sound}/log/1/1": 409,
    }
    assert {path: zoe.http.get(path).status_code for path in statuses} == statuses
    Cleanup(services).delete([services.store.require(sound)], "an operator purged it")
    assert "an operator purged it" in zoe.open(f"/crab/task/{sound}").text("#trouble")


def test_a_redis_that_hangs_or_is_away_does_not_take_flower_with_it(site, services):
    zoe, redis = Operator(site.browser, site.url, "zoe:passé"), site.redis.process
    name = task(services, name_of("done"), Status.COMPLETED)
    with ThreadPoolExecutor() as threads:
        redis.send_signal(signal.SIGSTOP)
        try:
            page = threads.submit(zoe.http.get, "/crab")
            eventually(lambda: psutil.Process(redis.pid).status() == psutil.STATUS_STOPPED)
            assert all(zoe.http.get("/workers?json=1").is_success for _ in range(10)) and not page.done()
        finally:
            redis.kill()
        assert page.result().status_code == 503
    redis.wait()
    for path in ("/crab", "/crab/tasks", f"/crab/task/{name}"):
        assert zoe.open(path).text("#trouble h1") == "Redis cannot be used"
    assert httpx.URL(site.redis.url).password not in zoe.browser.page_source
    zoe.picture("redis-away")
    site.redis.revive()
    site.redis.wait_until(site.redis.answers)
    assert zoe.open(f"/crab/task/{name}").text("#status") == "COMPLETED"
