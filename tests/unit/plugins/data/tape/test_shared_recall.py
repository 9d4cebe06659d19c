"""A recall rule that a task of CRAB's own TaskWorker needs too. The tests write that worker's rows."""

import time

import pytest

from plugins.crabserver.answers import WAITING
from tests.support.crabserver.desk import Desk, record_named
from tests.support.crabserver.server import StandIn
from tests.support.rucio.desk import days_left
from tests.support.rucio.grid import TAPE
from worker.api import Status, replace
from worker.stack.children import free_port

pytest_plugins = ["tests.support.crabserver.fixtures"]

RULE, NEXT_RULE = "a" * 32, "b" * 32


@pytest.mark.parametrize(("theirs", "days"), [("TAPERECALL", 22), ("KILLRECALL", 0)])
def test_our_kill_leaves_the_rule_for_which_the_other_workers_task_waits(desk, beside, theirs, days):
    desk.add(TAPE)
    task = desk.submit()
    [rule] = desk.recalls()
    beside.submit(
        record_named("ours"), tm_task_status="TAPERECALL", tw_name="taskworker", tm_DDM_reqid=rule["id"]
    )
    beside.submit(record_named("theirs"), tm_task_status=theirs, tw_name="old", tm_DDM_reqid=rule["id"])
    desk.kill(task)
    for url, expected in (
        (f"https://127.0.0.1:{free_port()}/crabserver/prod", 22),
        (beside.settings()["crabserver"]["url"], days),
    ):
        desk.configure(tables={"crabserver": {"url": url}})
        time.sleep(0.01)  # until the event is due again
        desk.tell_listeners()
        assert [days_left(rule) for rule in desk.recalls()] == [expected]
    assert desk.claims.all() == []


@pytest.fixture
def beside(rucio):
    """A crabserver that the service's certificate for Rucio can use."""
    stand_in = StandIn(rucio.authority, rucio.authority.server(), rucio.root.server.service)
    stand_in.start()
    yield stand_in
    stand_in.kill()
    assert stand_in.broken_rules == []


@pytest.fixture
def front(crabserver, redis_url, tmp_path):
    return Desk({"redis_url": redis_url, "home": str(tmp_path), **crabserver.settings()})


@pytest.fixture
def name(crabserver, front):
    name = crabserver.submit(record_named("waits"))
    front.poll()
    change(front, name, status=Status.QUEUED)
    change(front, name, status=Status.TAPERECALL, note="Half is on disk.", recall_rules=(RULE,))
    return name


def change(front, name, **fields):
    front.store.update(name, lambda record: replace(record, **fields))
    front.report()


def test_the_other_worker_finds_our_task_by_its_rule_until_it_no_longer_waits(crabserver, front, name):
    def sharers(rule):
        return crabserver.table.get_task(None, subresource="taskbyddmreqid", ddmreqid=rule)

    assert sharers(RULE) == [[name]]
    change(front, name, recall_rules=(RULE, NEXT_RULE))
    assert (sharers(RULE), sharers(NEXT_RULE)) == ([], [[name]])
    crabserver.table.rows[name]["tm_task_warnings"] = ["Data recall from tape in progress: ok/all = 1/2"]
    front.end(name, Status.SUBMITFAILED, "The recall took too long.")
    front.report()
    assert (sharers(NEXT_RULE), crabserver.row(name)["tm_task_warnings"]) == ([], [])


@pytest.mark.parametrize("we_have_submitted", [False, True])
def test_a_row_that_the_other_worker_starts_when_the_rule_is_done_runs_once(
    crabserver, front, name, we_have_submitted
):
    if we_have_submitted:
        front.spool(name)
        front.report()
    rounds = front.store.get(name).rounds
    crabserver.table.rows[name].update(tm_task_status="NEW", tm_task_command="SUBMIT", tm_task_warnings=[])
    front.poll_and_report()
    row = crabserver.row(name)
    assert (row["tw_name"], front.store.get(name).rounds) == ("taskworker", rounds)
    assert (row["tm_task_status"], row["tm_task_warnings"]) == (
        ("SUBMITTED", []) if we_have_submitted else ("TAPERECALL", [f"{WAITING}Half is on disk."])
    )


def test_a_kill_that_the_other_worker_answers_for_us_still_stops_the_task(crabserver, front, name):
    crabserver.command(name, "kill")
    crabserver.table.rows[name].update(tm_task_status="KILLED")
    change(front, name, status=Status.QUEUED)
    assert front.store.get(name).kill is Status.KILLED


def test_crab_status_says_when_the_outputs_go(crabserver, front, name):
    front.spool(name)
    front.warn(name, *(f"Warning {number}." for number in range(12)))
    change(front, name, output_rules={RULE: 86400 * 365})
    assert any("until 1971-01-01" in warning for warning in crabserver.row(name)["tm_task_warnings"])
