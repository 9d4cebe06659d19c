"""Which tasks and jobs a command takes, and how it may be typed."""

import pickle
import subprocess
import sys

import pytest
from redis import RedisError

from tests.support.service import clean_environment
from tests.support.task_files import write_config
from worker.api import Refuse, ResubmitRequest
from worker.store import heartbeats
from worker.store.tasks import TaskStore


def test_a_task_goes_by_any_unambiguous_part_of_its_name_or_by_its_project_folder(desk):
    naive, longer = desk.submit("naive"), desk.submit("naive_v2")
    bobs = desk.submit("naive_v2", user="bob")
    project = desk.folder / "projects/crab_renamed"
    project.mkdir(parents=True)
    (project / ".requestcache").write_bytes(pickle.dumps({"Server": "x", "RequestName": bobs}, protocol=0))
    for words, meant in (
        (["naive"], naive),
        ([naive], naive),
        (["bob_cr"], bobs),
        (["v2", "--user", "alice"], longer),
        (["-d", "projects/crab_naive/"], naive),
        (["crab_naive_v2"], longer),
        (["--dir", project], bobs),
        ([f"--task={longer}"], longer),
    ):
        assert desk("status", *words, "--json").json["name"] == meant
    refusal = desk("status", "v2", status=2).err
    assert "fits 2 tasks" in refusal and longer in refusal and bobs in refusal
    for words in ([""], ["nothing"], [naive, "nothing", "--yes"], [bobs, "--user", "alice"], []):
        desk("kill", *words, status=2)
    assert not any(record.kill for record in desk.client.tasks())


def test_acting_on_many_shows_them_and_asks_first(desk):
    first, second, bobs = desk.submit("a"), desk.submit("b"), desk.submit("c", user="bob")
    failed = desk.play(desk.submit("d"), 3)
    for answer in ("", "n\n", "\n"):
        shown = desk("kill", "--user", "alice", answer=answer, status=2).err
        assert first in shown and second in shown and bobs not in shown and failed not in shown
        assert not any(record.kill for record in desk.client.tasks())
    desk("kill", "--user", "alice", answer="y\n")
    assert {record.name for record in desk.client.tasks() if record.kill} == {first, second}
    assert desk("list").out.count("NEW (kill pending)") == 2

    mixed = desk("resubmit", bobs, failed, "--yes", "--json", status=2).json
    assert "is NEW" in mixed[0]["error"] and mixed[1]["status"] == "SUBMITTED"
    assert [task["name"] for task in desk("status", "--user", "bob", "--json").json] == [bobs]
    assert desk("resubmit", "--user", "nobody", "--json").json == []


def test_list_takes_several_statuses_parts_of_names_and_days(desk):
    done, failed, new = desk.play(desk.submit("a"), 0), desk.play(desk.submit("b"), 3), desk.submit("c")

    def listed(*words):
        return [task["name"] for task in desk(*words, "--json").json]

    assert listed("list", "--status", "COMPLETED", "--status", "failed") == [failed, done]
    assert listed("list", "--status", "COMPLETED", "--state", "NEW", "--limit", 1) == [new]
    assert listed("list", "crab_a", "crab_c") == [new, done]
    assert listed("tasks", "--days", 1) == [new, failed, done]
    assert listed("tasks", "--fromdate", "2999-01-01") == []


def test_several_files_are_submitted_with_overrides_all_or_none(desk):
    first, second = desk.file("one"), write_config(desk.folder / "two", "config.JobType.maxmemory = 700")
    refusal = desk("submit", first, "missing.toml", desk.file("bad", jobs=100_001), status=2).err
    assert "missing.toml" in refusal and "100,001 jobs" in refusal and desk.client.tasks() == []

    overrides = (
        *("JobType.maxMemoryMB=300", "site.BLACKLIST=T2_US_*,T1_*", "JobType.scriptArgs=['a b', 'c=1']"),
        *("General.transferLogs=True", "General.activity=007", "Ads.Era=D", "Ads.Weight=0.5"),
    )
    names = desk("submit", first, "-c", second, *overrides).out.split()
    assert sorted(name.rpartition("_")[2] for name in names) == ["crabConfig", "one"]
    for request in map(desk.store.request, names):
        assert (request.resources.memory_mb, request.sites.blacklist) == (300, ("T2_US_*", "T1_*"))
        assert (request.payload.script_args, request.output.save_logs) == (("a b", "c=1"), True)
        assert (request.activity, request.ads) == ("007", {"Era": "D", "Weight": 0.5})

    assert len(desk("sub", first, "--dryrun", "--json", "Data.totalUnits=4").json["jobs"]) == 4
    assert len(desk("plan", first, "Data.totalUnits=3", "--json").json["jobs"]) == 3
    (desk.folder / "job.jdl").write_text('Executable = "true";')
    for words, said in (
        ((first, "Data.unitsPerJob=many"), "Data.unitsPerJob: Expected a whole number"),
        ((first, "Data.unitPerJob=1"), "Did you mean Data.unitsPerJob?"),
        ((first, "unitsPerJob=1"), "Write Data.unitsPerJob=VALUE"),
        (("job.jdl", "Data.unitsPerJob=1"), "Data.unitsPerJob cannot be set"),
        ((), "crabConfig.py does not exist"),
    ):
        assert said in desk("submit", *words, status=2).err
    assert len(desk.client.tasks()) == 2


def test_flags_are_taken_as_crab_takes_them(desk):
    slow = {"exit_code": 3, "wall_s": 500, "site": "T2_XX_A", "message": "\n".join(map(str, range(100, 110)))}
    name = desk.play(desk.submit("a", jobs=5), slow, 3, 4, 3, 0)
    shown = desk("st", "-d", "crab_a", "--sort=runtime", "--jobid", "1-2", "--SUMMARY", "--verbose").out
    attempts = shown.partition("Attempts:")[2].partition("Sites:")[0].splitlines()[2:]
    assert [line.split()[0] for line in attempts if line] == ["2", "1"]
    assert "T2_XX_A  0         1       8 min" in shown and "  101\n" in shown
    assert "  101\n" not in desk("status", name).out
    assert "--proxy has no effect" in desk("--quiet", "status", name, "--proxy", "/x", "--instance=prod").err

    for ids, said in (
        ("4-2", "ends before"),
        ("1-999999999", "no job 999999999"),
        ("x", "such as"),
        ("", "such as"),
    ):
        assert said in desk("resubmit", name, "--jobids", ids, status=2).err
    assert "needs --jobids" in desk("resubmit", name, "--force", status=2).err
    desk("resubmit", name, "--jobids=1-2,4", "--maxmem", 900, "--siteBlacklist=")
    assert desk.store.get(name).resubmits == (
        ResubmitRequest(job_ids=("1", "2", "4"), memory_mb=900, blacklist=()),
    )
    desk("kill", name, "--killwarning", "--wrong era")
    assert "Warning:  --wrong era" in desk("status", name).out


def test_every_command_says_once_that_no_worker_is_alive(desk):
    def commands(request):
        failed = desk.play(desk.submit(request, jobs=2), 0, 3)
        yield ("submit", desk.file(request))
        yield from (
            (verb, failed) for verb in ("status", "getlog", "getoutput", "report", "resubmit", "kill")
        )
        yield ("recover", desk.play(desk.submit(request), 3))
        yield ("list",)

    for words in commands("a"):
        said = desk(*words)
        assert said.err.count("No worker is alive") == 1 and "No worker" not in said.out, words
    for words in commands("b"):
        heartbeats.beat_housekeeper(desk.services.redis, "a worker")
        assert "No worker" not in desk(*words).err, words


def test_plugins_and_status_load_none_of_what_only_other_commands_need():
    def loaded(module):
        code = f"import sys, {module}; print(*sys.modules)"
        return set(
            subprocess.check_output([sys.executable, "-c", code], env=clean_environment(), text=True).split()
        )

    assert not {"worker.client", "worker.cli", "worker.services"} & loaded("worker.api")
    assert not {"worker.planning", "worker.stack", "worker.client.fetch"} & loaded("worker.cli.status")


def test_a_part_of_a_name_changes_only_ones_own_task(desk):
    bobs = desk.play(desk.submit("test", user="bob"), 3)
    before = desk.store.get(bobs)
    for verb in ("kill", "resubmit", "recover"):
        for typed in ("test", "crab_test", "BOB_"):
            assert "needs its whole name, or --user" in desk(verb, typed, status=2).err
            with pytest.raises(Refuse, match="None of your tasks"):
                getattr(desk.client, verb)(typed)
    own = desk.submit("test2")
    desk("kill", "test")
    assert desk.store.get(bobs) == before and desk.store.get(own).kill
    desk("resubmit", "test", "--user", "bob")
    desk("kill", bobs)
    assert desk.store.get(bobs).kill


def test_a_task_that_cannot_be_read_is_named_and_stops_no_other(desk):
    bad, good = desk.submit("bad"), desk.submit("good")
    desk.services.redis.set(f"tw:task:{bad}", "text")
    for words in ([bad, good], ["--user", "alice"]):
        first, second = desk("kill", *words, "--yes", "--json", status=1).json
        assert "cannot be read" in first["error"] and second["kill_pending"]


def test_submit_names_the_task_that_does_the_same(desk):
    desk.play(desk.submit("twice"), 0), desk.submit("twice", user="bob")
    first = desk("submit", desk.file("twice"))
    second = desk("submit", desk.file("twice"))
    assert "same requestName" not in first.err and f"{first.out.strip()} has the same" in second.err
    assert ["kill", second.out.strip()] in second.advice


@pytest.mark.parametrize("error", [Refuse("No room."), RedisError("Reset.")])
def test_submit_says_of_each_file_whether_it_was_stored(desk, monkeypatch, error):
    accept = TaskStore.accept

    def failing(store, record, *rest):
        if record.name.endswith("_b"):
            raise error
        return accept(store, record, *rest)

    monkeypatch.setattr(TaskStore, "accept", failing)
    a, b, c = map(desk.file, "abc")
    said = desk("submit", a, b, c, a, "--json", status=1 + isinstance(error, Refuse))
    failed, stored = said.json[1], [task["name"] for task in said.json if "error" not in task]
    assert failed["name"] == str(b) and str(error) in failed["error"]
    assert len(stored) == 3 and {*stored} == {*desk.store.names()}
    assert f"{c} was submitted as {stored[1]}" in said.err
