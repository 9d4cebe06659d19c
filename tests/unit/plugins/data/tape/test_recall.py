"""A task's wait for tape, and what becomes of its rule, against a real Rucio."""

import re
import time

import pytest

from plugins.data.rules import InputRules
from tests.support.cms_services import Reply
from tests.support.rucio.desk import AOD, days_left
from tests.support.rucio.grid import DISK, SPARE_TAPE, TAPE
from tests.support.rucio.tenant import JUDGES
from worker.api import DATASET, Dataset, replace
from worker.stack.children import free_port
from worker.store import keys


class Crash(BaseException):
    """Like a dead worker, it leaves the step where it is."""


def goes_on(task):
    return task.status == "QUEUED" and task.step.actions[0] == "Splitter"


def crash(desk, name):
    with pytest.raises(Crash):
        desk.step(name)
    desk.services.store.update(name, lambda r: replace(r, step=replace(r.step, lease_until=0, crashes=0)))


def test_a_task_shows_its_progress_and_goes_on_when_the_last_file_is_there(desk):
    desk.add(TAPE, TAPE)
    task = desk.submit()
    [rule] = desk.recalls()
    assert (task.status, task.step.parked, task.rounds) == ("TAPERECALL", True, ())
    assert f"Rucio has not started on rule {rule['id']}" in task.note
    desk.rucio.turn(files=["/1a", "/1b", "/2a"])
    desk.cms.calls.clear()
    assert f"rule {rule['id']} has 3 of 4 file(s) on disk (75%). The task starts" in desk.step(task).note
    assert desk.cms.calls == []

    desk.rucio.turn()
    desk.cms.faults["blocks"] = [Reply(status=500)]
    task = desk.step(task)
    assert (task.status, task.step.attempt, "DBS" in task.note) == ("TAPERECALL", 0, True)
    task = desk.step(task)
    assert goes_on(task) and (task.note, task.warnings) == ("", ())
    files = desk.services.artifacts.of(task.name).load(task.artifacts[DATASET], Dataset).files
    locks = desk.rucio.call("GET", f"rules/{rule['id']}/locks")
    assert {file.lfn: file.sites for file in files} == {lock["name"]: (lock["rse"],) for lock in locks}
    assert [days_left(rule) for rule in desk.recalls() + desk.pins()] == [4, 30]

    desk.kill(task)
    desk.tell_listeners()
    assert [(rule["state"], days_left(rule)) for rule in desk.recalls()] == [("OK", 4)]
    assert desk.claims.all() == []


def test_a_rule_that_is_ok_too_early_starts_nothing(desk):
    desk.add(TAPE)
    task = desk.submit()
    desk.rucio.turn()
    desk.add(TAPE)
    for _ in range(2):
        task = desk.step(task)
        assert task.status == "TAPERECALL" and "Some blocks still have no complete copy" in task.note
    assert [rule["state"] for rule in desk.recalls()] == ["OK"]
    desk.rucio.turn()
    assert goes_on(desk.step(task))


@pytest.mark.parametrize("begun", [False, True])
def test_the_last_kill_withdraws_a_shared_rule_and_a_new_task_takes_it_up_again(desk, begun):
    desk.add(TAPE)
    first, second = desk.submit(), desk.submit()
    if begun:
        desk.rucio.turn(JUDGES)
    [rule] = desk.recalls()
    desk.kill(first)
    desk.tell_listeners()
    assert desk.recalls() == [rule]

    desk.configure(rucio_url=f"https://127.0.0.1:{free_port()}")
    assert "cannot be checked now: The connection to Rucio" in desk.step(second).note
    desk.kill(second)
    desk.tell_listeners()
    assert desk.recalls() == [rule]
    desk.configure()
    time.sleep(0.01)  # until the event is due again
    desk.tell_listeners()
    assert [(rule["state"], days_left(rule)) for rule in desk.recalls()] == [("SUSPENDED", 0)]
    assert desk.claims.all() == []

    third = desk.submit()
    assert ("0 of 2 file(s)" if begun else "Rucio has not started") in third.note
    desk.rucio.turn()
    desk.rucio.turn(["repairer"])
    assert [(again["id"], again["state"], days_left(again)) for again in desk.recalls()] == [
        (rule["id"], "OK", 22)
    ]
    assert goes_on(desk.step(third))


def test_a_stuck_or_suspended_rule_is_explained_and_the_wait_has_an_end(desk):
    desk.add(SPARE_TAPE)  # No link leads from there.
    task = desk.submit()
    desk.rucio.turn()
    assert "It is stuck on 2 file(s) (RequestErrMsg.NO_SOURCES" in desk.step(task).note
    desk.change(desk.recalls()[0], state="SUSPENDED")
    assert "ask Rucio's operators to resume it" in desk.step(task).note
    joined = desk.submit()
    assert "ask Rucio's operators to resume it" in joined.note
    desk.kill(joined)

    desk.services.store.update(task.name, lambda record: replace(record, expires=time.time()))
    task = desk.step(task)
    assert task.status == "SUBMITFAILED"
    assert "has not come from tape by 20" in task.failure and "0 of 2 file(s)" in task.failure
    desk.tell_listeners()
    assert [days_left(rule) for rule in desk.recalls()] == [0]


def test_after_a_week_nearly_all_is_offered_and_after_15_days_the_rule_is_withdrawn(desk):
    simulated = f"{AOD}SIM"
    desk.add(*[TAPE] * 5, dataset=simulated)
    desk.configure({"tiers": ["AODSIM"]})
    task = desk.submit(simulated)
    desk.rucio.turn(files=[file.lfn for block in desk.cms.blocks for file in block.files][1:])
    assert "partialDataset" not in desk.step(task).note
    desk.age(task, 7)
    assert "(90%). If that is enough, submit a task with Data.partialDataset" in desk.step(task).note
    desk.age(task, 8)
    assert desk.step(task).status == "SUBMITFAILED"
    desk.tell_listeners()
    assert [(rule["state"], days_left(rule)) for rule in desk.recalls()] == [("SUSPENDED", 0)]
    desk.services.commands.restart(task.name)
    assert desk.step(task).status == "TAPERECALL"
    assert [days_left(rule) for rule in desk.recalls()] == [22]


def test_a_rule_that_vanishes_is_made_again_but_not_for_ever(desk):
    def vanish(task):
        desk.change({"id": desk.claims.get(task.name).rule}, lifetime=-1)
        desk.rucio.turn(["cleaner"])

    desk.add(TAPE)
    desk.rucio.root.add_account(desk.rucio.user, needs_approval="true")
    task, sharer = desk.submit(), desk.submit()
    assert "waits for approval" in task.note
    deadline, [first] = task.note.partition("or fails on")[2], desk.recalls()
    desk.rucio.call("DELETE", f"rules/{first['id']}", {})
    assert re.search(rf"cut short, and ends on .* or fails on{deadline}", desk.step(task).note)
    vanish(task)
    task, sharer = desk.step(task), desk.step(sharer)
    [second] = desk.recalls()
    assert days_left(second) == 22 and second["id"] in task.note and second["id"] in sharer.note
    assert task.recall_rules == sharer.recall_rules == (first["id"], second["id"])

    desk.change(second, approve=False)
    assert desk.step(task).status == "TAPERECALL"
    assert desk.step(sharer).recall_rules[-1] == desk.recalls()[0]["id"]
    vanish(task)
    task = desk.step(task)
    assert task.status == "SUBMITFAILED" and "somebody deleted it, or denied" in task.failure
    desk.rucio.add_copies(DISK, ["/1a", "/1b"], 10**12 // 2)
    assert goes_on(desk.step(sharer))
    desk.tell_listeners()
    assert desk.recalls() == []


def test_the_longest_name_of_a_dataset_still_gets_its_rules(desk):
    dataset = f"/{'M' * 99}/{'R' * 199}/AOD"
    desk.add(TAPE, dataset=dataset)
    task = desk.submit(dataset)
    assert task.status == "TAPERECALL", task.note
    desk.rucio.add_copies(DISK, ["/1a", "/1b"], 10**12 // 2)
    desk.change(desk.recalls()[0], state="SUSPENDED")
    assert desk.step(task).warnings == ()
    assert [len(rule["comments"]) for rule in desk.recalls() + desk.pins()] == [250, 250]


def test_a_users_own_rule_is_followed_but_never_changed(desk):
    desk.add(TAPE)
    desk.rucio.root.set_quota(desk.rucio.user, DISK, 10**15)
    wish = {"dids": [{"scope": desk.rucio.scope, "name": AOD}], "account": desk.rucio.user, "copies": 1}
    desk.rucio.call("POST", "rules/", {**wish, "rse_expression": DISK, "lifetime": 10**5})
    [own] = desk.rucio.rules()
    task = desk.submit(sites={"whitelist": (DISK,)})
    assert own["id"] in task.note
    desk.kill(task)
    desk.tell_listeners()
    assert desk.rucio.rules() == [own]


@pytest.mark.parametrize("killed", [False, True])
def test_a_crash_after_each_call_that_changes_rucio_leaves_one_rule(desk, monkeypatch, killed):
    desk.add(TAPE, TAPE)
    name, seen, post = desk.enqueue(blocks=("1", "2")), set(), InputRules.post

    def post_and_crash(rules, path, body):
        post(rules, path, body)
        if path not in seen:
            seen.add(path)
            raise Crash

    monkeypatch.setattr(InputRules, "post", post_and_crash)
    for _ in ("the container", "its blocks", "the rule"):
        crash(desk, name)
        desk.cms.banned = [DISK]  # With this, a new claim would name other nodes.
    if killed:
        desk.kill(desk.services.store.get(name))
        desk.tell_listeners()
    else:
        assert desk.step(name).status == "TAPERECALL"
    [rule] = desk.recalls()
    assert (desk.content(rule), days_left(rule)) == (["1", "2"], 0 if killed else 22)


def test_a_kill_that_overtakes_the_making_of_a_rule_still_withdraws_it(desk, monkeypatch):
    desk.add(TAPE)
    name, other, add = desk.enqueue(), desk.enqueue(blocks=("1",)), InputRules.add

    def kill_and_add(rules, *arguments, **more):
        assert "will be requested shortly" in desk.step(other).note
        desk.kill(desk.services.store.get(name))
        desk.tell_listeners()
        return add(rules, *arguments, **more)

    with monkeypatch.context() as patch:
        patch.setattr(InputRules, "add", kill_and_add)
        assert desk.step(name).status == "KILLED"
    desk.tell_listeners()
    assert [(rule["state"], days_left(rule)) for rule in desk.recalls()] == [("SUSPENDED", 0)]
    assert desk.step(other).status == "TAPERECALL"


def test_a_damaged_task_keeps_its_claim_and_the_users_other_recalls_are_still_withdrawn(desk):
    other = f"{AOD}SIM"
    desk.add(TAPE)
    desk.add(TAPE, dataset=other)
    desk.configure({"tiers": ["AOD", "AODSIM"]})
    damaged, killed = desk.submit(), desk.submit(other)
    desk.services.redis.hset(keys.task(damaged.name), "record", "{")
    desk.kill(killed)
    desk.tell_listeners()
    assert [claim.task for claim in desk.claims.all()] == [damaged.name]
    assert sorted(days_left(rule) > 0 for rule in desk.recalls()) == [False, True]
