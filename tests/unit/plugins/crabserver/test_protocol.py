"""Claiming and answering rows, event by event, with real Redis and the strict stand-in."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from plugins.crabserver.answers import MORE_WARNINGS
from plugins.crabserver.intake import Claimed, take
from plugins.crabserver.store import Store
from tests.support.certificates import Authority
from tests.support.crabserver import sample
from tests.support.crabserver.desk import SCHEDD, Desk, record_named
from tests.support.crabserver.rules import RestError, execution_error
from tests.support.crabserver.server import HangUp
from worker.errors import Refuse, Retry
from worker.model.jobs import JobState
from worker.model.states import Status
from worker.settings.loading import merge
from worker.store import keys

pytest_plugins = ["tests.support.crabserver.fixtures"]

WEB = "https://web.localhost:8443"


@pytest.fixture
def desk_with(crabserver, redis_url, tmp_path):
    usual = {"redis_url": redis_url, "home": str(tmp_path), **crabserver.settings(web_url=WEB)}
    return lambda **settings: Desk(merge(usual, settings))


@pytest.fixture
def desk(desk_with):
    return desk_with()


@pytest.fixture
def running(crabserver, desk):
    """A task whose row says SUBMITTED, with jobs 2 and 3 failed."""
    name = crabserver.submit(record_named("running"))
    desk.poll()
    desk.spool(name)
    desk.report()
    return name


def raising(error):
    def fault():
        raise error

    return fault


def state(crabserver, name):
    row = crabserver.row(name)
    return row["tm_task_status"], row["tm_task_command"]


def test_a_submission_is_reported_with_its_status_last(crabserver, desk, running):
    row = crabserver.row(running)
    assert crabserver.table.statuses[running] == ["WAITING", "NEW", "HOLDING", "QUEUED", "SUBMITTED"]
    assert (row["tm_schedd"], row["clusterid"], row["tm_num_jobs"]) == (SCHEDD, 41, 3)
    assert (row["tm_dagman_status"], row["tw_name"]) == ("RUNNING", "taskworker")
    assert row["tm_user_webdir"] == f"{WEB}/testuser1/{running}"
    assert [values["subresource"] for verb, _, values in crabserver.calls if verb == "POST"][-1] == "success"
    assert desk.store.outbox(10) == []

    calls = len(crabserver.calls)
    desk.store.update(running, lambda record: record.with_event("Nothing that crabserver shows."))
    desk.report()
    assert len(crabserver.calls) == calls

    desk.store.append_log(running, ["the last line"])
    desk.end(running, Status.COMPLETED)
    desk.report()
    assert (state(crabserver, running)[0], crabserver.row(running)["tm_dagman_status"]) == (
        "SUBMITTED",
        "COMPLETED",
    )
    assert crabserver.object_of(running, "twlog").endswith(b"the last line\n")


def test_a_task_killed_on_the_server_is_never_started_by_a_push(crabserver, desk):
    name = crabserver.submit(record_named("regretted"), tm_task_status="NEW")
    pushed = crabserver.table.record(name)
    crabserver.command(name, "kill")
    assert desk.front_end.receive(pushed, None).endswith("nothing to claim")
    assert (desk.store.get(name), state(crabserver, name)) == (None, ("KILLED", "KILL"))


def test_the_row_outranks_the_pushed_record(crabserver, desk):
    name = crabserver.submit(record_named("edited"), tm_maxmemory=1500)
    assert desk.front_end.receive(record_named("edited", tm_maxmemory=900), "a").endswith("submitted")
    assert desk.store.request(name).resources.memory_mb == 1500


def test_polls_pushes_and_reports_at_once_take_each_command_once(crabserver, desk, running):
    names = [crabserver.submit(record_named(f"n{number}")) for number in range(6)]
    crabserver.command(running, "resubmit2", jobids=["2"])
    work = [desk.poll_and_report, lambda: desk.front_end.receive(record_named("n0"), None), desk.report] * 4
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda job: job(), work))
    desk.poll_and_report()
    assert [(desk.cursor(name).serial, state(crabserver, name)[0]) for name in names] == [(1, "QUEUED")] * 6
    assert (desk.cursor(running).serial, state(crabserver, running)) == (2, ("SUBMITTED", None))
    assert [wish.job_ids for wish in desk.store.get(running).resubmits] == [("2",)]


def test_a_list_of_rows_that_arrives_late_is_not_acted_on_again(crabserver, desk, running):
    crabserver.command(running, "resubmit2", jobids=["2"])
    slow = crabserver.table.record(running), Claimed("HOLDING", Store(desk.services).draw_ticket())
    desk.poll()
    assert take(desk.services, *slow) is None
    desk.report()
    assert take(desk.services, *slow) is None


@pytest.mark.parametrize("moment", ["before", "after"])
@pytest.mark.parametrize("call", range(9))
def test_the_server_may_die_at_any_call_of_a_resubmission(crabserver, desk, running, call, moment):
    crabserver.command(running, "resubmit2", jobids=["2"], maxmemory=4000)
    crabserver.on({}, times=call)
    crabserver.on({}, **{moment: crabserver.die})
    desk.poll_and_report()
    assert not crabserver.alive
    desk.poll_and_report()
    crabserver.start()
    desk.poll_and_report()
    assert state(crabserver, running) == ("SUBMITTED", None)
    assert [(wish.job_ids, wish.memory_mb) for wish in desk.store.get(running).resubmits] == [(("2",), 4000)]
    assert desk.store.outbox(10) == []


@pytest.mark.parametrize("claimed", [False, True])
def test_a_late_report_leaves_a_newer_command_alone(crabserver, desk, claimed):
    name = crabserver.submit(record_named("late"))
    desk.poll()
    desk.spool(name)
    crabserver.on({"subresource": "success"}, after=raising(HangUp()))
    desk.report()
    crabserver.command(name, "kill")
    if claimed:
        crabserver.table.rows[name]["tm_task_status"] = "HOLDING"
    desk.report()
    assert state(crabserver, name) == ("HOLDING" if claimed else "NEW", "KILL")
    desk.poll_and_report()
    assert (desk.store.get(name).kill, state(crabserver, name)) == (Status.KILLED, ("QUEUED", "KILL"))
    desk.end(name, Status.KILLED)
    desk.report()
    assert state(crabserver, name) == ("KILLED", None)


def test_two_equal_resubmissions_are_two_commands(crabserver, desk, running):
    for _ in range(2):
        crabserver.command(running, "resubmit2", jobids=["2"])
        desk.poll_and_report()
    assert state(crabserver, running)[0] == "RESUBMITFAILED"
    assert "job 2 is already about to run again" in crabserver.row(running)["tm_task_failure"]
    crabserver.command(running, "resubmit2", jobids=["3"])
    desk.poll_and_report()
    assert state(crabserver, running)[0] == "SUBMITTED"


@pytest.mark.parametrize("status", ["HOLDING", "QUEUED", "UPLOADED"])
def test_rows_left_half_claimed_are_picked_up(crabserver, desk_with, status):
    desk = desk_with(name="tw_1", crabserver={"claim": False})
    ours = crabserver.submit(record_named("ours"), tm_task_status=status, tw_name="tw_1")
    others = [
        crabserver.submit(record_named("theirs"), tm_task_status=status, tw_name="tw-1"),
        crabserver.submit(record_named("dry"), tm_task_status="UPLOADED", tw_name="tw_1", tm_dry_run="T"),
        crabserver.submit(record_named("unclaimed"), tm_task_status="NEW"),
    ]
    desk.poll_and_report()
    assert (desk.store.names(), state(crabserver, ours)) == ([ours], ("QUEUED", "SUBMIT"))
    assert all(len(crabserver.table.statuses[name]) == 1 for name in others)


def test_one_poll_takes_a_flood_and_the_task_behind_it(crabserver, desk_with):
    desk = desk_with(crabserver={"batch": 2})
    names = [crabserver.submit(record_named(f"n{number}")) for number in range(11)]
    desk.poll()
    assert sorted(desk.store.names()) == sorted(names)


def test_unreadable_records_are_refused_and_the_rest_go_on(crabserver, desk):
    for_us = crabserver.submit(record_named("for_us", tm_extrajdl="['+A=1'"))
    for_the_server = crabserver.submit(record_named("for_the_server", tm_outfiles="['a"))
    no_command = crabserver.submit(record_named("no_command"), tm_task_command=None)
    sound = crabserver.submit(record_named("sound"))
    desk.poll_and_report()
    desk.poll_and_report()
    for name, words in ((for_us, "tm_extrajdl"), (for_the_server, "tm_outfiles")):
        assert state(crabserver, name) == ("SUBMITREFUSED", "SUBMIT")
        assert words in crabserver.row(name)["tm_task_warnings"][-1]
        assert words.encode() in crabserver.object_of(name, "twlog")
    assert "tm_task_command" in crabserver.row(no_command)["tm_task_failure"]
    assert state(crabserver, sound) == ("QUEUED", "SUBMIT")


def test_a_failed_submission_starts_again_without_being_tied_to_a_schedd(crabserver, desk):
    name = crabserver.submit(record_named("again"))
    desk.poll()
    desk.end(name, Status.SUBMITFAILED, "HTTP/1.1 503 from é" + "x" * 2000)
    desk.report()
    failure = crabserver.row(name)["tm_task_failure"]
    assert (state(crabserver, name)[0], failure[:19], len(failure)) == (
        "SUBMITFAILED",
        "HTTP 1.1 503 from é",
        1100,
    )
    crabserver.table.rows[name]["tm_schedd"] = SCHEDD
    crabserver.command(name, "resubmit2")
    desk.poll_and_report()
    assert (desk.store.get(name).status, desk.store.request(name).schedd) == (Status.NEW, None)
    assert state(crabserver, name) == ("QUEUED", "SUBMIT")


@pytest.mark.parametrize("already", [0, 11])
def test_the_reason_for_a_refusal_gets_past_a_full_list_of_warnings(crabserver, desk, already):
    name = crabserver.submit(record_named("noisy"), tm_task_warnings=[f"old {n}" for n in range(already)])
    desk.poll()
    desk.warn(name, *(f"warning {number}" for number in range(30)))
    desk.report()
    desk.end(name, Status.SUBMITREFUSED, "The dataset does not exist.")
    desk.report()
    shown = crabserver.row(name)["tm_task_warnings"]
    assert shown[-2:] == ["old 9" if already else MORE_WARNINGS, "The dataset does not exist."]
    assert b"warning 29" in crabserver.object_of(name, "twlog")


def test_a_kill_of_our_failed_submission_is_answered_only_when_the_rows_schedd_has_been_searched(
    crabserver, desk
):
    name = crabserver.submit(record_named("failed"))
    desk.poll()
    desk.end(name, Status.SUBMITFAILED)
    desk.report()
    crabserver.table.rows[name].update(tm_task_status="SUBMITTED", tm_schedd=SCHEDD, clusterid=7)
    crabserver.command(name, "kill")
    desk.poll_and_report()
    assert (desk.store.get(name).foreign_schedd, state(crabserver, name)) == (SCHEDD, ("QUEUED", "KILL"))
    desk.end(name, Status.KILLED)
    desk.report()
    assert state(crabserver, name) == ("KILLED", None)


def test_refused_commands_leave_a_running_task_killable(crabserver, desk_with, running):
    desk = desk_with(access={"disabled_commands": ["KILL"], "banned_users": ["testuser1"]})
    for command, status, words in (
        ("resubmit2", "RESUBMITFAILED", "banned"),
        ("kill", "KILLFAILED", "switched off"),
    ):
        crabserver.command(running, command)
        desk.poll_and_report()
        assert state(crabserver, running)[0] == status
        assert words in crabserver.row(running)["tm_task_failure"]
    crabserver.command(running, "kill")
    desk_with().poll_and_report()
    assert desk.store.get(running).kill is Status.KILLED


def test_nothing_runs_under_a_row_that_is_killed(crabserver, desk):
    name = crabserver.submit(record_named("goes_on"))
    desk.poll_and_report()
    desk.spool(name)
    desk.report()
    crabserver.table.rows[name]["tm_task_status"] = "KILLED"
    desk.store.update(name, lambda record: record.with_warnings(["Something has changed."]))
    desk.report()
    assert desk.store.get(name).kill is Status.KILLED


def test_a_task_of_another_taskworker_can_be_killed_but_not_resubmitted(crabserver, desk):
    name = crabserver.submit(record_named("old"), tm_task_status="SUBMITTED", tm_schedd=SCHEDD, clusterid=7)
    crabserver.command(name, "resubmit2", jobids=["1"])
    desk.poll_and_report()
    assert state(crabserver, name)[0] == "RESUBMITFAILED"
    assert "another TaskWorker" in crabserver.row(name)["tm_task_failure"]
    crabserver.command(name, "kill")
    desk.poll_and_report()
    assert (desk.store.get(name).kill, desk.store.request(name).schedd) == (Status.KILLED, SCHEDD)
    assert state(crabserver, name) == ("QUEUED", "KILL")


@pytest.mark.parametrize("error", [RestError(503, 401), RestError(504, 402), execution_error(), HangUp()])
def test_a_passing_error_delays_a_report_and_keeps_its_order(crabserver, desk, error):
    name = crabserver.submit(record_named("delayed"))
    desk.poll()
    desk.spool(name)
    crabserver.on({"subresource": "updateschedd"}, before=raising(error), times=2)
    for _ in range(2):
        desk.report()
        assert state(crabserver, name)[0] == "QUEUED"
    desk.report()
    assert (state(crabserver, name)[0], crabserver.row(name)["tm_schedd"]) == ("SUBMITTED", SCHEDD)


def test_a_lasting_500_holds_up_no_status_and_heals(crabserver, desk):
    name = crabserver.submit(record_named("no_rights"))
    desk.poll()
    desk.spool(name)
    operators, crabserver.operators = crabserver.operators, set()
    for _ in range(4):
        desk.report()
    assert (state(crabserver, name)[0], crabserver.row(name)["tm_schedd"]) == ("SUBMITTED", None)
    crabserver.operators = operators
    desk.report()
    assert (crabserver.row(name)["tm_schedd"], desk.store.outbox(10)) == (SCHEDD, [])


def test_permanent_errors_are_not_repeated(crabserver, desk, running):
    local = crabserver.submit(record_named("local"))
    desk.poll()
    desk.spool(local, schedd="schedd@localhost")
    del crabserver.table.rows[running]
    desk.warn(running, "Nobody will read this.")
    desk.report()
    desk.report()
    assert (state(crabserver, local)[0], desk.store.outbox(10)) == ("SUBMITTED", [])
    assert "scheddname" in crabserver.broken_rules.pop()


def test_a_broken_cache_delays_only_the_log(crabserver, desk):
    crabserver.cache_status = 503
    name = crabserver.submit(record_named("refused", tm_numcores=0))
    desk.poll_and_report()
    assert (state(crabserver, name)[0], crabserver.object_of(name, "twlog")) == ("SUBMITREFUSED", None)
    crabserver.cache_status = None
    desk.report()
    assert b"numCores" in crabserver.object_of(name, "twlog")


def test_both_ends_are_verified(crabserver, desk_with, tmp_path):
    assert "stand-in" in desk_with().front_end.check()
    stranger = Authority(tmp_path / "stranger", "Another CA")
    with pytest.raises(Retry, match="CERTIFICATE_VERIFY_FAILED"):
        desk_with(tls={"ca": str(stranger.ca_file)}).front_end.check()
    identity = stranger.client("service")
    with pytest.raises(Retry, match="does not answer"):
        desk_with(tls={"certificate": str(identity.certificate), "key": str(identity.key)}).front_end.check()


def test_without_rest_a_request_id_makes_a_replay_harmless(desk_with):
    desk = desk_with(crabserver={"url": None})
    name = record_named("pushed")["tm_taskname"]

    def push(request_id, **changes):
        return desk.front_end.receive(record_named("pushed", **changes), request_id).removeprefix(f"{name}: ")

    with pytest.raises(Refuse, match="no task"):
        push("0", tm_task_command="RESUBMIT")
    assert [push("1"), push("1"), push(None)] == ["submitted", "a repeat", "known already"]
    desk.end(name, Status.SUBMITFAILED)
    assert [push("1"), push("2")] == ["a repeat", "restarted"]
    desk.spool(name)
    again = {"tm_task_command": "RESUBMIT", "resubmit_jobids": ["2"]}
    assert [push("3", **again), push("3", **again)] == ["resubmitted", "a repeat"]
    assert push("4", **again | {"resubmit_jobids": ["1"]}).startswith("refused")
    assert "job 1 is running" in desk.store.get(name).warnings[-1]


def test_without_rest_a_kill_may_overtake_its_submission(desk_with):
    desk = desk_with(crabserver={"url": None})
    desk.front_end.receive(record_named("overtaken", tm_task_command="KILL"), None)
    assert desk.front_end.receive(record_named("overtaken"), None).endswith("known already")
    assert desk.store.get(record_named("overtaken")["tm_taskname"]).kill is Status.KILLED


def test_the_sample_resubmission_reruns_its_jobs(desk_with):
    desk = desk_with(crabserver={"url": None})
    name = sample("resubmit")["tm_taskname"]
    desk.front_end.receive(sample("resubmit", tm_task_command="SUBMIT", tm_schedd=None), None)
    desk.spool(name, [JobState.FAILED] * 12)
    desk.front_end.receive(sample("resubmit"), None)
    [wish] = desk.store.get(name).resubmits
    assert (wish.job_ids, wish.memory_mb, wish.runtime_min) == (("3", "7", "12"), 4000, None)


def test_a_schedd_can_be_reported_under_another_name(crabserver, desk_with):
    desk = desk_with(crabserver={"schedd_names": {SCHEDD: "crab3.schedd01.example.org"}})
    name = crabserver.submit(record_named("alias", tm_schedd="crab3.schedd01.example.org"))
    desk.poll()
    assert desk.store.request(name).schedd == SCHEDD
    desk.spool(name)
    desk.report()
    assert crabserver.row(name)["tm_schedd"] == "crab3.schedd01.example.org"


def damage_record(redis, name):
    redis.hset(keys.task(name), "record", "{")


def change_type(redis, name):
    redis.set(keys.task(name), "text")


@pytest.mark.parametrize("damage", [damage_record, change_type])
@pytest.mark.parametrize("waits_in", ["outbox", "logs"])
def test_a_damaged_task_stops_no_report_or_log_of_another(crabserver, desk, running, damage, waits_in):
    if waits_in == "outbox":
        desk.warn(running, "Something to report.")
    else:
        Store(desk.services).queue_log(running, 0)
    damage(desk.services.redis, running)
    name = crabserver.submit(record_named("later"))
    desk.poll()
    desk.spool(name)
    desk.store.append_log(name, ["its line"])
    desk.report()
    assert state(crabserver, name)[0] == "SUBMITTED"
    assert b"its line" in crabserver.object_of(name, "twlog")
    assert (desk.store.outbox(10), Store(desk.services).next_log()) == ([], None)


@pytest.mark.parametrize("write", [("SET", "{"), ("LPUSH", "a list")])
def test_a_damaged_note_of_what_was_sent_is_made_anew(crabserver, desk, running, write):
    key = f"tw:crabserver:sent:{running}"
    assert desk.services.redis.delete(key)
    desk.services.redis.execute_command(write[0], key, write[1])
    desk.end(running, Status.COMPLETED)
    desk.report()
    assert crabserver.row(running)["tm_dagman_status"] == "COMPLETED"
