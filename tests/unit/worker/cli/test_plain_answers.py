"""Commands say what is so, also when a task is new, damaged or only partly meant."""

import time

from worker.api import RoundState
from worker.errors import quoted
from worker.monitoring.pages import controls
from worker.monitoring.redis_checks import check_health
from worker.store import keys


def test_a_task_that_is_not_split_yet_says_so(desk):
    name = desk.submit("early")
    assert "is NEW, and has no jobs yet" in desk("kill", name, "--jobids", 1, status=2).err


def test_a_name_is_found_in_any_letter_case(desk):
    name = desk.play(desk.submit("ZMuMu"), 0)
    assert desk("status", "zmumu", "--json").json["name"] == name
    assert name in desk("list", "ZMUMU").out


def test_chosen_jobs_do_not_pass_for_the_whole_task(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 3)
    assert "1 of 1 chosen job(s)" in desk("getoutput", name, "--jobids", 1).out
    assert "1 have already finished. Job(s) 2 are not running" in desk("kill", name, "--jobids", "1,2").out


def test_a_report_never_destroys_that_of_another_task(desk):
    data = {"splitting": "FileBased", "totalUnits": -1}
    first, second = (
        desk.play(desk.submit(name, JobType={"pluginName": "Analysis"}, Data=data | files), 3)
        for name, files in {name: {"userInputFiles": [f"/store/{name}.root"]} for name in "ab"}.items()
    )
    for name in (first, second, first, second):
        desk("report", name)
    assert (desk.folder / "missingFiles.txt").read_text() == "/store/b.root\n"
    assert (desk.folder / first.replace(":", "_") / "missingFiles.txt").read_text() == "/store/a.root\n"


def test_a_round_that_lacks_jobs_is_damage(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 0)
    desk.services.redis.hdel(keys.jobs(name, 0), "2")
    assert "round 0 lacks some" in desk("status", name, status=1).err
    assert "1 task(s) cannot be read" in desk("list").err


def test_doctor_names_steps_that_nobody_publishes_again(desk):
    name = desk.submit("a")
    assert "steps" not in [finding.check for finding in check_health(desk.services)]
    desk.services.redis.zadd(keys.DUE, {name: time.time() - 60})
    assert name in next(finding.detail for finding in check_health(desk.services) if finding.check == "steps")


def test_a_text_that_is_cut_shows_it():
    assert (quoted("abc", 3), quoted("abcd", 3)) == ("'abc'", "'abc'...")


def test_list_marks_a_task_until_its_killed_jobs_are_gone(desk):
    name = desk.play(desk.submit("a", jobs=2), 0, 0, killed_jobs="2")
    for ids, shown in (({"running": "1:2"}, 1), ({"running": "1", "killed": "2"}, 0)):
        desk.store.update(
            name, lambda record, ids=ids: record.with_round(0, state=RoundState.STARTED, ids=ids)
        )
        assert desk("list").out.count("(job kill pending)") == shown


def test_a_kill_in_flower_that_comes_too_late_does_not_say_that_it_killed(desk):
    name = desk.play(desk.submit("a"), 0)
    controls.kill(desk.services, name, "op")
    shown = desk("status", name).out
    assert "COMPLETED" in shown and "killed" not in shown
