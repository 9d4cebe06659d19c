"""Which TaskWorker gets a row, while CRAB's own runs beside us."""

import time
import tomllib
from contextlib import suppress
from itertools import product
from types import SimpleNamespace

import pytest

from plugins.crabserver.clients import Outage
from plugins.crabserver.poll import claim_work
from plugins.crabserver.settings import CrabserverSettings
from plugins.crabserver.store import Store
from tests.support.crabserver.desk import SCHEDD, Desk, record_named
from tests.support.crabserver.server import HangUp
from tests.support.service import ROOT
from worker import clock
from worker.api import Refuse, SettingsError, Status, convert
from worker.settings.loading import merge

pytest_plugins = ["tests.support.crabserver.fixtures"]

OLD, OURS, WEB = "crab-old", "taskworker", "https://web.localhost:8443"
SUBMITTED = {"tm_task_status": "SUBMITTED", "clusterid": 7, "tm_schedd": SCHEDD, "tw_name": OLD}


@pytest.fixture
def at_share(crabserver, redis_url, tmp_path):
    usual = {"redis_url": redis_url, "home": str(tmp_path), **crabserver.settings(web_url=WEB)}
    return lambda percent, **more: Desk(
        merge(usual, {"crabserver": {"old_worker": OLD, "share_percent": percent, **more}})
    )


def place(crabserver, name):
    row = crabserver.row(name)
    return row["tw_name"], row["tm_task_status"], row["tm_task_command"]


def hang_up():
    raise HangUp


def findings(desk):
    return {finding.check: finding for finding in desk.front_end.findings()}


def test_no_shipped_settings_claim():
    production = tomllib.loads((ROOT / "config/production/taskworker.toml").read_text())["crabserver"]
    assert not CrabserverSettings().claim and not convert(production, CrabserverSettings).claim


@pytest.mark.parametrize(
    "table", [{"share_percent": 0}, {"old_worker": OLD}, {"old_worker_stopped": True}, {"share_percent": 101}]
)
def test_a_share_needs_the_old_workers_name_and_the_name_a_share(table):
    with pytest.raises(Refuse, match="share_percent"):
        convert(table, CrabserverSettings)


@pytest.mark.parametrize("name", [OURS, "task_orker", "%", "two words"])
def test_the_old_worker_may_not_have_a_name_that_finds_our_rows(at_share, name):
    with pytest.raises(SettingsError, match="old_worker"):
        at_share(0, old_worker=name).front_end.check()


@pytest.mark.parametrize(("percent", "least", "most"), [(0, 0, 0), (50, 3, 9), (100, 12, 12)])
def test_new_tasks_are_shared(crabserver, at_share, percent, least, most):
    desk, names = at_share(percent), [crabserver.submit(record_named(f"n{n}")) for n in range(12)]
    desk.poll()
    ours = desk.store.names()
    assert least <= len(ours) <= most
    for name in names:
        expected = (OURS, "QUEUED", "SUBMIT") if name in ours else (OLD, "HOLDING", "SUBMIT")
        assert place(crabserver, name) == expected


def test_whatever_the_old_worker_has_begun_goes_back_to_it(crabserver, at_share):
    def old_task(name, command, **columns):
        name = crabserver.submit(record_named(name), **{"tw_name": OLD} | columns)
        if command:
            crabserver.command(name, command)
        return name

    expected = {
        old_task("killed", "kill", **SUBMITTED): "KILL",
        old_task("resubmitted", "resubmit2", **SUBMITTED): "RESUBMIT",
        old_task("failed", "resubmit2", tm_task_status="SUBMITFAILED", tm_task_failure="No."): "SUBMIT",
        old_task("dry", "proceed", tm_task_status="UPLOADED", tm_uploaded="T"): "SUBMIT",
        old_task("recalled", None, tm_task_status="NEW", tm_DDM_reqid="a" * 32): "SUBMIT",
    }
    desk = at_share(100)
    desk.poll_and_report()
    assert {name: place(crabserver, name) for name in expected} == {
        name: (OLD, "HOLDING", command) for name, command in expected.items()
    }
    assert desk.store.names() == []


@pytest.mark.parametrize("record", ["kept", "lost"])
def test_whatever_we_have_begun_stays_with_us(crabserver, at_share, record):
    desk = at_share(100)
    names = [crabserver.submit(record_named(name)) for name in ("killed", "again", "failed", "dry", "tape")]
    killed, again, failed, dry, recalled = names
    desk.poll()
    desk.spool(killed)
    desk.spool(again)
    desk.end(failed, Status.SUBMITFAILED, "No.")
    desk.report()
    crabserver.table.rows[dry] |= {"tm_task_status": "UPLOADED", "tm_uploaded": "T"}
    crabserver.table.rows[recalled] |= {"tm_task_status": "NEW", "tm_DDM_reqid": "a" * 32}
    for name, command in ((killed, "kill"), (again, "resubmit2"), (failed, "resubmit2"), (dry, "proceed")):
        crabserver.command(name, command)
    if record == "lost":
        desk.services.redis.flushall()
    at_share(0).poll_and_report()
    assert [place(crabserver, name)[:2] for name in names] == [
        (OURS, "QUEUED"),
        (OURS, "SUBMITTED" if record == "kept" else "RESUBMITFAILED"),
        *[(OURS, "QUEUED")] * 3,
    ]
    assert desk.store.get(killed).kill is Status.KILLED


def test_a_task_of_a_release_that_marked_no_row_is_known_by_its_web_folder(crabserver, at_share):
    name = crabserver.submit(record_named("early"), **SUBMITTED, tm_user_webdir=f"{WEB}/testuser1/early")
    crabserver.command(name, "resubmit2")
    at_share(0).poll()
    assert place(crabserver, name)[:2] == (OURS, "RESUBMITFAILED")


@pytest.mark.parametrize(("first", "then"), [(0, 100), (100, 0)])
def test_one_worker_gets_a_task_whichever_call_fails_before_the_share_changes(
    crabserver, at_share, first, then
):
    before, after = at_share(first), at_share(then)
    for call, moment in product(range(1, 8), ("before", "after")):
        name = crabserver.submit(record_named(f"{moment}{call}"))
        crabserver.on({}, times=call)
        crabserver.on({}, **{moment: hang_up})
        with suppress(Outage):
            claim_work(before.services)
        with suppress(Outage):  # if the first run has made fewer calls
            claim_work(after.services)
        claim_work(after.services)
        expected = (OURS, "QUEUED", "SUBMIT") if after.store.get(name) else (OLD, "HOLDING", "SUBMIT")
        assert place(crabserver, name) == expected


def test_a_handover_that_crabserver_applies_late_finds_the_task_not_taken(crabserver, at_share):
    name = crabserver.submit(record_named("late"))
    crabserver.on({"subresource": "edit"}, before=hang_up)
    at_share(0).poll()
    desk = at_share(100)
    desk.poll()
    assert (desk.store.names(), place(crabserver, name)) == ([], (OLD, "HOLDING", "SUBMIT"))


def test_a_kill_that_overtakes_the_handover_stands(crabserver, at_share):
    name = crabserver.submit(record_named("regretted"))
    killed = {"tm_task_status": "KILLED", "tm_task_command": "KILL"}
    crabserver.on({"subresource": "edit"}, before=lambda: crabserver.table.rows[name].update(killed))
    at_share(0).poll()
    assert place(crabserver, name) == (OLD, "KILLED", "KILL")


def test_rows_that_would_stop_the_old_worker_are_refused_here(crabserver, at_share):
    unparsable = crabserver.submit(record_named("unparsable", tm_outfiles="['a"))
    no_command = crabserver.submit(record_named("no_command"), tm_task_command=None)
    desk = at_share(0)
    desk.poll_and_report()
    desk.poll_and_report()
    assert place(crabserver, unparsable)[:2] == (OURS, "SUBMITREFUSED")
    assert place(crabserver, no_command)[:2] == (OURS, "RESUBMITFAILED")


def test_new_tasks_wait_while_the_old_worker_is_behind_but_kills_do_not(crabserver, at_share, monkeypatch):
    running = crabserver.submit(record_named("running"), **SUBMITTED)
    names = [crabserver.submit(record_named(f"n{n}")) for n in range(5)]
    desk = at_share(0, batch=2)
    desk.poll()
    crabserver.command(running, "kill")
    desk.poll()
    assert [place(crabserver, name)[1] for name in names] == ["HOLDING"] * 2 + ["WAITING"] * 3
    assert place(crabserver, running) == (OLD, "HOLDING", "KILL")
    crabserver.submit(record_named("known"), **SUBMITTED)
    assert findings(desk)["old worker"].verdict == "ok"
    with monkeypatch.context() as patch:
        patch.setattr(clock, "now", lambda: time.time() + 3600)
        assert "3 command(s), 1 of them kills" in findings(desk)["old worker"].detail
    at_share(100, batch=2).poll()
    assert sorted(desk.store.names()) == names[2:]


def test_doctor_fails_what_would_strand_every_row(crabserver, at_share):
    crabserver.submit(record_named("running"), **SUBMITTED)
    assert findings(at_share(0, old_worker="crab-odl"))["old worker"].verdict == "failed"
    crabserver.operators = set()
    assert "operator" in findings(at_share(0))["old worker"].remedy


def test_what_a_stopped_old_worker_has_left_is_taken_over(crabserver, at_share):
    left = [
        crabserver.submit(record_named(status), tm_task_status=status, tw_name=OLD)
        for status in ("HOLDING", "QUEUED", "UPLOADED", "TAPERECALL")
    ]
    recall = crabserver.submit(record_named("recall"), tm_task_status="TAPERECALL", tw_name=OLD)
    running = crabserver.submit(record_named("running"), **SUBMITTED)
    for name in (recall, running):
        crabserver.command(name, "kill")
    at_share(100).poll()
    desk = at_share(100, old_worker_stopped=True)
    desk.poll()
    desk.poll_and_report()
    assert [place(crabserver, name) for name in left] == [(OURS, "QUEUED", "SUBMIT")] * 4
    assert [desk.store.get(name).kill for name in (recall, running)] == [Status.KILLED] * 2


def test_a_broken_row_of_the_old_worker_does_not_keep_us_from_its_rows_of_another_status(
    crabserver, at_share
):
    broken = crabserver.submit(record_named("broken"), tm_task_status="HOLDING", tw_name=OLD)
    crabserver.table.rows[broken]["tm_split_args"] = "{"
    left = crabserver.submit(record_named("left"), tm_task_status="QUEUED", tw_name=OLD)
    at_share(100, old_worker_stopped=True).poll()
    assert [place(crabserver, name)[0] for name in (broken, left)] == [OLD, OURS]


def test_our_kill_of_an_old_task_leaves_it_its_log_and_its_worker(crabserver, at_share):
    name = crabserver.submit(record_named("old"), **SUBMITTED)
    crabserver.command(name, "kill")
    desk = at_share(100, old_worker_stopped=True)
    desk.poll()
    desk.end(name, Status.KILLFAILED, "The schedd is not ours.")
    desk.report()
    assert (place(crabserver, name)[1], crabserver.object_of(name, "twlog")) == ("KILLFAILED", None)
    crabserver.command(name, "resubmit2")
    at_share(100).poll()
    assert place(crabserver, name) == (OLD, "HOLDING", "RESUBMIT")


def test_a_second_claimer_is_noticed(crabserver, at_share, capfd):
    def submit(name, seconds, **columns):
        stamp = time.strftime("%y%m%d_%H%M%S", time.gmtime(time.time() + seconds))
        return crabserver.submit(record_named(name, tm_taskname=f"{stamp}:testuser1_crab_{name}"), **columns)

    submit("before_we_claimed", -60, **SUBMITTED)
    submit("handed_over", 60)
    desk = at_share(0)
    desk.poll()
    submit("unclaimed", 60)
    assert findings(desk)["claiming"].verdict == "ok"
    stolen = submit("stolen", 60, **SUBMITTED)
    found = findings(desk)["claiming"]
    assert (found.verdict, OLD in found.detail, stolen in found.detail) == ("failed", True, True)
    desk.poll()
    assert "Another TaskWorker claims rows too" in "".join(capfd.readouterr())
    at_share(0, claim=False).poll()
    assert Store(desk.services).claiming_since() is None


def test_doctor_says_how_long_old_tasks_need_the_old_worker(crabserver, at_share, monkeypatch):
    def finding(desk, hours_of_proxy):
        dag = {"CRAB_ReqName": "gone", "JobStatus": 2, "QDate": 1, "CRAB_TaskEndTime": 4102444800}
        dag["x509UserProxyExpiration"] = time.time() + 3600 * hours_of_proxy
        ads = {SCHEDD: [dag, dag | {"CRAB_SubmitToken": "t"}, dag | {"JobStatus": 4}]}
        monkeypatch.setattr(desk.services, "condor", SimpleNamespace(query_each=lambda *_: ads))
        return findings(desk)["old tasks"]

    healthy = finding(at_share(100), 20)
    assert (healthy.verdict, healthy.detail[:9], "2100-01-01" in healthy.detail) == ("ok", "1 task(s)", True)
    assert "RenewRemoteProxies" in finding(at_share(100), 1).remedy
    assert finding(at_share(100, old_worker_stopped=True), 20).verdict == "warning"
