"""One `taskworker up` and one browser: the login, a campaign, a phone, the keyboard and refreshes."""

import json
import re
import stat
import sys
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import urlsplit

import psutil
import pytest
from selenium.webdriver import Keys

from tests.support import made_up
from tests.support.campaigns import write_campaign
from tests.support.flower import PHONE, WIDTH, Operator, chromium
from tests.support.forks import ForkedChild
from tests.support.made_up import job, name_of
from tests.support.pool import ONE
from tests.support.service import Service
from tests.support.waiting import eventually
from worker.api import Client, Status

PASSWORD = 'a "long" 100%25 <pass:wörd>'
SCRIPT = """#!/bin/bash
case "$*" in
  *broken*) echo "KeyError: no Muon_pt in main() at entry $RANDOM"; exit 3;;
  *slow*) sleep 600;;
esac
echo done > out.txt
"""
SAMPLES = {"dy": "good", "tt": "broken", "tt_semi": "broken", "wjets": "slow"}


@pytest.fixture(scope="module")
def stack(pool, tmp_path_factory):
    folder = tmp_path_factory.mktemp("up")
    service = Service(folder, pool, {"jobs": {"retries": 0}})
    (folder / "home/flower").mkdir(parents=True)
    (folder / "home/flower/password").write_text(PASSWORD, encoding="utf-8")
    up = ForkedChild("up", [sys.executable, "-m", "worker", "up"], folder / "up.log", service.env)
    try:
        up.wait_until(lambda: "Ready." in up.log.read_text())
        samples = {name: {"JobType": {"scriptArgs": [word]}} for name, word in SAMPLES.items()}
        file = write_campaign(folder / "analysis", samples, files=1)
        file.with_name("job.sh").write_text(SCRIPT)
        client = Client(service.settings)
        campaign = client.submit(file)
        printed, url = re.search(r"Flower: (\S+)\n.* Or open (\S+)", up.log.read_text()).groups()
        with chromium() as browser:
            me = Operator(browser, url)
            browser.get(printed)
            eventually(lambda: browser.current_url == f"{url}/crab", lambda: browser.current_url)
            tasks = {name: sample.task for name, sample in client.status(campaign).samples.items()}
            yield SimpleNamespace(**locals())
    finally:
        up.ask_to_stop()
        service.stop()
        up.stop()


@pytest.fixture
def me(stack):
    """The browser has no login but what the printed address gave it."""
    yield stack.me.look()
    assert "Traceback" not in (stack.folder / "home/flower.log").read_text()


@pytest.fixture(scope="module")
def large(stack):
    jobs = [job("finished", 0)] * 100 + [job("failed", 3, "It broke.\nKeyError: 'Muon_pt'")] * 60
    return made_up.task(stack.service.services, name_of("large"), Status.FAILED, jobs, failure="Jobs failed.")


def settled(stack):
    def states():
        samples = stack.client.status(stack.campaign).samples.values()
        return [s.status if s.ended else s.counts for s in samples]

    eventually(lambda: states() == ["COMPLETED", "FAILED", "FAILED", {"running": 1}], states)
    return f"/crab/campaign/{stack.campaign}"


def column(me, label):
    return me.texts(f"#samples td[data-label={label}]")


def test_the_printed_address_logs_in_and_shows_the_password_to_nobody(stack, me):
    assert me.text("#verdict h1") and not me.refresh().text("#notice")
    assert stat.S_IMODE(Path(urlsplit(stack.printed).path).stat().st_mode) == 0o600
    assert me.http.get("/crab").status_code == 401
    assert [cookie["name"] for cookie in me.browser.get_cookies()] == ["_xsrf"]
    seen = [
        me.browser.execute_cdp_cmd("Page.getNavigationHistory", {}),
        me.run("return [document.referrer, document.URL]"),
        [process.cmdline() for process in psutil.Process(stack.up.process.pid).children()],
        [log.read_text() for log in (stack.up.log, *stack.folder.glob("home/*.log"))],
    ]
    assert "/crab" in str(seen[0]) and "rd>" not in str(seen) and "rd%3E" not in str(seen)
    assert me.http.post("/crab/login", data={"password": "guess"}).text.count("rd&gt;") == 0


def test_the_steps_of_one_task_and_those_with_a_failures_words_are_found(stack, me):
    settled(stack)
    short, longer = stack.tasks["tt"], stack.tasks["tt_semi"]
    assert longer.startswith(short)
    me.rows(longer, lambda rows: rows[-1]["state"] == "FAILURE")
    rows = me.rows(short, lambda rows: rows[-1]["state"] == "FAILURE")
    assert {row["args"] for row in rows} == {short}
    for words in ("no Muon_pt in main()", "exit code 3", rows[-1]["result"], "state:FAILURE code 3"):
        found = {(row["args"], row["state"]) for row in me.search(words)}
        assert (short, "FAILURE") in found and found <= {(short, "FAILURE"), (longer, "FAILURE")}, words


def test_a_campaign_is_found_and_its_page_agrees_with_status(stack, me):
    settled(stack)
    me.open(f"/crab/tasks?q={stack.campaign}").follow("#campaigns a", "skim")
    said = json.loads(stack.service.cli("status", "skim", "--json").stdout)
    assert me.text("#status") == said["status"] == "SUBMITTED" and column(me, "Sample") == [*SAMPLES]
    for label, field in (("Status", "status"), ("Cause", "cause")):
        assert column(me, label) == [sample[field] for sample in said["samples"].values()]
    assert column(me, "Jobs") == ["1 finished", "1 failed", "1 failed", "1 running"]
    assert column(me, "Done") == ["100%", "0%", "0%", "0%"] and len(me.texts("#samples .bar")) == 4
    assert me.texts("#counts .key") == ["1 finished", "1 running", "2 failed"]
    path = me.run("return document.querySelector('#progress path:last-child').getAttribute('d')")
    assert 0 < float(re.fullmatch(r"M0,100H([\d.]+)V75.0H100V75.0", path)[1]) < 100
    assert me.text("#causes a") == "2 jobs in 2 samples" and "KeyError: no Muon_pt" in me.text("#causes")
    assert column(me.follow("#causes a"), "Sample") == ["tt", "tt_semi"]
    assert stack.tasks["tt"] in me.follow("#samples a.name", "tt").text("h1")
    assert stack.campaign in me.follow("#campaign").text("h1")
    assert me.open("/crab/campaign/nobody/skim").text("#trouble h1") == "No such campaign"


def our_pages(stack, me):
    task = f"/crab/task/{stack.tasks['tt']}"
    pages = {"overview": "/crab", "list": "/crab/tasks", "campaign": settled(stack)}
    return pages | {"task": task, "job": f"{task}/job/1"}


def other_pages(stack, me):
    task = settled(stack) and stack.tasks["tt"]
    step = me.rows(task)[-1]["uuid"]
    worker = me.open("/workers") and eventually(lambda: me.texts(".worker-name-link"))[0].replace("\n", "")
    pages = {"steps": f"/tasks?task={task}", "step": f"/task/{step}", "broker": "/broker"}
    return pages | {"workers": "/workers", "worker": f"/worker/{worker}", "none": "/crab/task/none"}


@pytest.mark.parametrize("pages", [our_pages, pytest.param(other_pages, marks=pytest.mark.long)])
def test_every_page_fits_a_phone_and_can_be_read_in_light_and_dark(stack, me, pages):
    faults = []
    for name, path in pages(stack, me).items():
        me.look(PHONE).open(path)
        eventually(lambda: not me.run("return $.active") and not me.texts("[data-await]"))
        me.picture(name)
        me.run("document.querySelector('#resubmit')?.setAttribute('open', '')")
        for width, theme in ((PHONE, "dark"), (WIDTH, "light")):
            me.look(width, theme)
            eventually(lambda: not me.cut_off(), me.cut_off, 30)  # Flower's tables adapt after a while
            faults += [f"{name} in {theme}: {fault}" for fault in me.hard_to_read()]
    assert not faults, "\n".join(faults)


def test_a_phone_shows_how_many_messages_are_queued(me):
    assert me.look(PHONE).open("/broker").text("#queue-table").split()[:3] == ["QUEUE", "MESSAGES", "celery"]


def test_a_refresh_keeps_the_readers_place_and_says_when_it_cannot_be_done(stack, me, large):
    def warn(text):
        stack.service.store.update(large, lambda record: record.with_warnings([text]))

    place = """const box = document.activeElement;
        return [box.name, box.value, box.selectionStart, Math.round(box.getBoundingClientRect().top),
            $('#resubmit')[0].open, $('#timeline .scrolls')[0].scrollTop]"""
    for n in range(30):
        stack.service.store.update(large, lambda record, n=n: record.with_event(f"Event {n}"))
    me.open(f"/crab/task/{large}").click("#resubmit summary")
    me.run("document.querySelector('#timeline .scrolls').scrollTop = 70")
    me.type("[name=jobs]", "101")
    me.type("#jobs input:not([type=hidden])", f"12{Keys.LEFT}")
    before = me.run(place)
    assert before[1:3] == ["12", 1] and before[4:] == [True, 70] and me.run("return scrollY")
    warn("A first warning")
    assert "A first warning" in me.refresh().text() and me.run(place) == before
    assert me.run("return document.querySelector('[name=jobs]').value") == "101"

    me.run("document.activeElement.blur(); getSelection().selectAllChildren($('#reason')[0])")
    warn("A second warning")
    assert "paused while text is selected" in me.refresh().text("#notice") and "second" not in me.text()
    assert me.run("return getSelection().toString()").strip() == "Jobs failed."
    me.run("getSelection().removeAllRanges()")
    eventually(lambda: "A second warning" in me.text() and not me.text("#notice"))

    network = {"latency": 0, "downloadThroughput": -1, "uploadThroughput": -1}
    me.browser.execute_cdp_cmd("Network.emulateNetworkConditions", network | {"offline": True})
    try:
        assert "has failed. Flower does not answer." in me.refresh().text("#notice") and me.texts("#jobs")
    finally:
        me.browser.execute_cdp_cmd("Network.emulateNetworkConditions", network | {"offline": False})
    assert not me.refresh().text("#notice")


def test_flowers_table_of_workers_keeps_the_focus_and_a_selection(me):
    def redraw():
        script = "$('#workers-table').one('xhr.dt', () => setTimeout(arguments[0])).DataTable().ajax.reload()"
        me.browser.execute_async_script(script)

    me.open("/workers?autorefresh=600")
    (name,) = eventually(lambda: me.texts(".worker-name-link"))
    me.run("$('.worker-name-link')[0].focus()")
    redraw()
    assert me.run("return document.activeElement.innerText") == name
    me.run("getSelection().selectAllChildren($('#workers-table .badge')[0])")
    redraw()
    assert me.run("return getSelection().toString()") == "Online" and "paused" in me.text("#notice")


@pytest.mark.parametrize("width", [WIDTH, pytest.param(PHONE, marks=pytest.mark.long)])
def test_filtering_and_paging_jobs_keep_the_table_in_view(me, large, width):
    def is_in_view():
        me.browser.execute_async_script("$(() => requestAnimationFrame(arguments[0]))")
        top, height = me.run(
            "return [document.querySelector('#jobs').getBoundingClientRect().top, innerHeight]"
        )
        return 64 <= top < height - 100

    me.look(width).open(f"/crab/task/{large}")
    assert me.follow("#jobs .pager a", "Next") and is_in_view()
    assert me.follow("#counts .key", "failed") and is_in_view()
    me.type("#jobs input:not([type=hidden])", "7")
    me.run("window.left = true")
    me.press(Keys.ENTER)
    eventually(lambda: me.run("return !window.left && document.readyState == 'complete'"))
    assert is_in_view()


def test_the_second_click_of_a_double_click_does_nothing(stack, me):
    def click(times):
        where = me.run(
            """const box = [...document.querySelectorAll(`[data-schedd='${arguments[0]}'] button`)]
                .find(button => button.innerText == 'Drain');
            box.scrollIntoView({block: 'center'});
            document.addEventListener('submit', event => { window.sent = true; event.preventDefault(); });
            const {x, y} = box.getBoundingClientRect();
            return {x: x + 5, y: y + 5}""",
            ONE,
        )
        for kind in ("mousePressed", "mouseReleased"):
            event = {"type": kind, "button": "left", "clickCount": times}
            me.browser.execute_cdp_cmd("Input.dispatchMouseEvent", event | where)
        return me.run("return window.sent")

    assert me.open("/crab") and not click(2) and click(1)


def test_a_campaign_is_resubmitted_and_killed_by_keyboard_and_a_repeated_request_acts_once(stack, me, pool):
    def focus():
        return me.run("return document.activeElement.name || document.activeElement.innerText")

    def tab_to(name):
        for _ in range(20):
            me.press(Keys.TAB)
            assert me.run("return getComputedStyle(document.activeElement).outline").endswith("solid 2px")
            if focus() == name:
                return
        raise AssertionError(f"The keyboard does not reach {name}")

    def send(dialog):
        """Press Enter, and return what sends the same request again."""
        script = (
            "const form = document.querySelector(arguments[0]); return [form.action, [...new FormData(form)]]"
        )
        me.run("document.querySelector(arguments[0]).ariaBusy = 'true'", f"{dialog} form")  # as a press does
        action, fields = me.run(script, f"{dialog} form")
        me.press(Keys.ENTER)
        eventually(lambda: me.texts("#said"))
        repeat = """fetch(arguments[0], {method: 'POST', body: new URLSearchParams(arguments[1])})
            .then(reply => arguments[2](reply.url))"""
        return lambda: me.browser.execute_async_script(repeat, action, fields)

    def asked(what):
        timelines = (stack.service.store.require(task).events for task in stack.tasks.values())
        return [sum(f"taskworker asked for a {what}" in e.text for e in events) for events in timelines]

    page = settled(stack)
    me.open(page)
    tab_to("Resubmit…")
    me.press(Keys.ENTER, Keys.TAB)
    assert focus() == "memory"
    me.press(Keys.ESCAPE)
    assert focus() == "Resubmit…" and not me.texts("details[open]")
    me.press(Keys.ENTER, Keys.TAB, "321")
    again = send("#resubmit")
    assert me.text("#said") == "Resubmitted 2 samples."
    settled(stack)
    assert again() == me.browser.current_url and not me.browser.refresh()
    assert asked("resubmission") == [0, 1, 1, 0]
    assert [ad["RequestMemory"] for ad in pool.nodes(stack.tasks["tt"])] == [200, 321]

    me.open(page)
    tab_to("Kill…")
    me.press(Keys.SPACE, Keys.TAB)
    again = send("#kill")
    assert stack.client.wait(stack.campaign).samples["wjets"].status == "KILLED"
    assert pool.live(stack.tasks["wjets"]) == [] and not me.refresh().texts("#kill")
    assert "The operator taskworker killed the task" in me.text("#warnings")
    stack.client.resubmit(stack.tasks["wjets"])
    assert again() == me.browser.current_url
    assert asked("kill") == [0, 0, 0, 1] and not stack.service.store.require(stack.tasks["wjets"]).kill
