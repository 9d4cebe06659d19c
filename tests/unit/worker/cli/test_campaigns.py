"""A file of many samples is submitted once, and its name works where a task's does."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest.mock import patch

import pytest

import plugins.formats.crab
from tests.support.campaigns import end, play, start, write_campaign
from worker.api import Client, EventKind, JobState, Refuse, Status, TaskEvent, load
from worker.client import submission
from worker.engine import steps
from worker.engine.commands import Commands
from worker.model.waiting import INPUT_FAILED
from worker.store import keys
from worker.store.space import REDIS, FreeSpace

TOML = """\ufeff[General]
requestName = "skim"
[JobType]
scriptExe = "job.sh"
maxmemory = 200
[Data]
splitting = "FileBased"
unitsPerJob = 1
[samples.dy]
Data.userInputFiles = ["root://host//a.root", "root://host//b.root"]
[samples.tt]
data.userinputfiles = ["root://host//c.root"]
JobType.maxMemoryMB = 300
JobType.scriptArgs = ["xsec=830"]
""".replace("\n", "\r\n")


@pytest.fixture
def write(desk):
    return lambda *args, **kwargs: write_campaign(desk.folder / "analysis", *args, **kwargs)


def tasks_of(desk, name="alice/skim"):
    return {sample: entry.task for sample, entry in desk.store.campaigns.entries(name).items()}


def submitted(desk, file):
    return tasks_of(desk, desk.client.submit(file))


def ends(desk):
    events = [load(fields[b"event"], TaskEvent) for _, fields in desk.services.redis.xrange(keys.EVENTS)]
    return [(e.campaign, e.status, e.counts) for e in events if e.kind is EventKind.CAMPAIGN_ENDED]


def finish(desk, task, status):
    desk.store.update(task, lambda record: steps.end(record, status))


def test_each_sample_is_a_task_with_its_own_keys_and_the_sandbox_is_packed_once(desk, write):
    file = write([]).with_name("skim.toml")
    file.write_bytes(TOML.encode())
    assert "alice/skim: 2 sample(s), 3 job(s)" in desk("plan", file).out
    assert [len(one["jobs"]) for one in desk("plan", file, "--json").json["samples"].values()] == [2, 1]
    with patch.object(plugins.formats.crab, "pack_sandbox", wraps=plugins.formats.crab.pack_sandbox) as pack:
        assert desk("submit", file, "JobType.priority=3").out == "alice/skim\n"
    assert pack.call_count == 1
    dy, tt = map(desk.store.request, tasks_of(desk).values())
    assert dy.name.endswith("_crab_skim_dy") and (dy.label.campaign, dy.label.sample) == ("skim", "dy")
    assert [(r.resources.memory_mb, r.resources.priority, r.payload.script_args) for r in (dy, tt)] == [
        (200, 3, ()),
        (300, 3, ("xsec=830",)),
    ]
    assert desk.services.artifacts.of(tt.name).get(dy.sandbox)
    assert "is a campaign" in desk("match", file, status=2).err


def test_all_mistakes_of_all_samples_are_told_once_each_and_nothing_is_submitted(desk, write):
    samples = {f"s{n}": {"Data": {f"typo{n}": 1}} for n in range(45)} | {"good": {}}
    samples |= {name: {"JobType": {"maxMemoryMB": 99999}} for name in ("a", "b")}
    samples |= {"c": {"General": {"requestName": "x"}}, "d": {"unitsPerJob": 2}}
    said = desk("submit", write(samples), status=2).err
    assert all(f"s{n}: Unknown key Data.typo{n}." in said for n in range(45))
    assert said.count("above the limit") == 1 and "a, b: The memory" in said and "good" not in said
    assert "c: A sample cannot set General.requestName" in said and "d: unitsPerJob lacks its section" in said
    assert desk.store.names() == [] and not desk.store.campaigns.exists("alice/skim")


@pytest.mark.parametrize(
    ("samples", "message"),
    [
        ({}, "Samples needs a table for each sample"),
        (["dy"], "Samples needs a table for each sample"),
        ({"dy": 1}, "dy: It must be a table"),
        ({"../x": {}}, "The sample name '../x' must be"),
        ({"dy": {}, "DY": {}}, "differ only in letter case"),
        ({"x" * 99: {}}, "must be 1 to 100 letters"),
        ({f"s{n}": {} for n in range(1001)}, "1001 samples, over the limit of 1000"),
    ],
)
def test_a_bad_table_of_samples_is_named(desk, write, samples, message):
    assert message in desk("submit", write([], Samples=samples), status=2).err


def test_a_second_submit_adds_only_new_samples_also_after_an_interruption(desk, write):
    file, real = write(["a", "b", "c"], Site={"storageSite": str(desk.folder / "out")}), Commands.submit

    def until_b(self, request, **more):
        if request.label.sample == "b":  # it has claimed its folder by now
            raise KeyboardInterrupt
        return real(self, request, **more)

    with patch.dict(os.environ, TASKWORKER_STAGEOUT__FOLDERS=f'["{desk.folder}"]'):
        desk.services.redis.delete(keys.LIMITS)
        with patch.object(Commands, "submit", until_b):
            desk("submit", file, status=1)
        [first] = desk.store.names()
        finish(desk, first, Status.SUBMITFAILED)
        status = desk("status", "skim", "--wait", "--json", status=1).json
        assert [one["status"] for one in status["samples"].values()] == ["SUBMITFAILED", *["UNSUBMITTED"] * 2]
        assert ends(desk) == [] and not desk("outputs", "skim", "--json", status=1).json["complete"]
        said = desk("submit", file, "--json")
        assert (said.json["submitted"], said.json["passed_over"]) == (["b", "c"], ["a"])
        assert "Passed over 1 that it had before: a." in said.err
        assert sorted(path.name for path in (desk.folder / "out").iterdir()) == ["skim_a", "skim_b", "skim_c"]
        (desk.folder / "out/skim_e").mkdir()
        (desk.folder / "out/skim_e/mine.txt").touch()
        file = write("abcde", Site={"storageSite": str(desk.folder / "out")})
        assert "e: The folder" in desk("submit", file, status=2).err
    assert sorted(desk.store.names()) == sorted(tasks_of(desk).values()) and len(desk.store.names()) == 3


def test_a_service_that_fills_up_says_how_far_the_submission_got(desk, write):
    def check(room):
        if desk.store.names():
            raise room.refusal(REDIS)

    with patch.object(FreeSpace, "check", check):
        said = desk("submit", write("abc"), chained(write), status=2).err
    assert "b: The service's Redis is full" in said and "1 of 3 new sample(s) were submitted" in said
    assert "b, c: Its Data.inputTask was not submitted" in said and len(desk.store.names()) == 1
    assert "which lacks b, c" in desk("submit", chained(write), status=2).err


@pytest.mark.parametrize("has_lock", [True, False])
def test_commands_that_submit_at_once_never_double_a_sample(desk, write, has_lock):
    file = write("abcd")

    def submit(_):
        try:
            return Client(warn=str).submit(file)
        except Refuse as refusal:
            assert not has_lock and "Another command" in str(refusal)

    unlocked = patch.object(submission, "_alone", lambda *_: nullcontext(str))
    with nullcontext() if has_lock else unlocked, ThreadPoolExecutor(3) as threads:
        list(threads.map(submit, range(3)))
    desk.client.submit(file)
    assert sorted(desk.store.names()) == sorted(tasks_of(desk).values()) and len(desk.store.names()) == 4


def test_a_changed_sample_is_refused_by_name_unless_only_its_resources_have_changed(desk, write):
    tasks = submitted(desk, file := write(["dy", "tt"]))
    end(desk, tasks["dy"], 0, 1)
    script = file.with_name("job.sh")
    os.utime(script, (1, 1))
    said = desk("submit", write({"dy": {}, "tt": {"JobType": {"maxMemoryMB": 900}}})).err
    assert "Submitted 0" in said and "tt: Its resources or sites have changed" in said
    for change, what in [
        ({"Data": {"unitsPerJob": 2}}, "input or splitting"),
        ({"Data": {"userInputFiles": ["root://host//other.root"]}}, "input or splitting"),
        ({"JobType": {"scriptArgs": ["cut=5"]}}, "program settings"),
        ({"General": {"transferLogs": True}}, "output settings"),
    ]:
        said = desk("submit", write({"dy": change, "tt": {}, "new": {}}), status=2).err
        assert f"Nothing was submitted. dy: It was submitted with other {what}." in said
    script.write_text("#!/bin/bash\necho mended\n")
    assert "dy, tt: It was submitted with other script" in desk("submit", write(["dy", "tt"]), status=2).err
    assert tasks_of(desk) == tasks
    desk("recover", "skim", "--send-files")
    assert "also has tt" in desk("submit", write(["dy"])).err
    assert tasks_of(desk) == tasks


def test_only_a_sample_that_never_ran_or_is_named_gets_a_new_task(desk, write):
    old = submitted(desk, file := write(["done", "live", "purged", "refused"]))
    end(desk, old["done"], 0, 0), end(desk, old["purged"], 0, 0)
    finish(desk, old["refused"], Status.SUBMITREFUSED)
    desk("purge", old["purged"], "--yes")
    assert "an operator purged it" in desk.client.status("skim").samples["purged"].cause
    assert list(desk.client.outputs("skim").errors) == ["purged"]
    said = desk("submit", file, "--json")
    assert said.json["submitted"] == ["refused"] and "unless you add --again purged" in said.err
    assert "live: --again needs a sample that has ended" in desk("submit", file, "--again=live", status=2).err
    assert "no such sample" in desk("submit", file, "--again=typo", status=2).err
    assert desk("submit", file, "--again", "done,purged", "--json").json["submitted"] == ["done", "purged"]
    assert [sample for sample, task in tasks_of(desk).items() if task == old[sample]] == ["live"]


def test_a_campaign_is_forgotten_with_its_last_task(desk, write):
    for task in submitted(desk, file := write(["a", "b"])).values():
        end(desk, task, 0, 0)
    assert len(desk("purge", "skim", "--yes", "--json").json["tasks"]) == 2
    assert not desk.store.campaigns.exists("alice/skim")
    assert desk("submit", file, "--json").json["submitted"] == ["a", "b"]


def test_a_name_is_never_guessed(desk, write):
    with patch.dict(os.environ, LOGNAME="bob"):
        desk.client.submit(write(["a", "b"]))
    assert desk("status", "skim", "--json").json["name"] == "bob/skim"
    assert "None of your tasks" in desk("kill", "skim", status=2).err
    own = submitted(desk, write(["a"]))
    assert desk.client.find("skim") == "alice/skim" and desk.client.find("skim", "bob") == "bob/skim"
    assert "not of alice" in desk("status", "bob/skim", "--user", "alice", status=2).err
    plain = desk.submit("skim")
    assert f"alice/skim\n  {plain}" in desk("kill", "skim", status=2).err
    desk("kill", "alice/skim")
    assert [record.name for record in desk.client.tasks() if record.kill] == [own["a"]]
    for command in ("kill", "status", "getoutput", "resubmit"):
        assert "--jobids needs a task" in desk(command, "alice/skim", "--jobids", "1", status=2).err


def test_status_is_one_table(desk, write):
    tasks = submitted(desk, write(["done", "failed", "running", "waiting"], files=4))
    end(desk, tasks["done"], 0, 0, 0, 0)
    end(desk, tasks["failed"], 0, 7, 9, 9)
    start(desk, tasks["running"], [JobState.FINISHED, 8021, JobState.RUNNING, JobState.IDLE], for_s=3600)
    said = desk("status", "skim")
    rows = [" ".join(line.split()) for line in said.out.split("\n\n")[1].splitlines()]
    assert rows == [
        "Sample Status Jobs Finished Running Failed Done Left Cause",
        "done COMPLETED 4 4 0 0 100%",
        "failed FAILED 4 1 0 3 25% exit code 9:",
        "running SUBMITTED 4 1 1 1 ~25% ~60 min exit code 8021: it broke",
        "waiting NEW 0 0 0 0 0%",
    ]
    assert ["resubmit", "alice/skim"] in said.advice and ["status", tasks["failed"]] in said.advice
    assert desk("status", "skim", "--long").out.count("Timeline:") == 4
    with pytest.raises(TimeoutError):
        desk.client.wait("skim", 0.01)


def test_the_commands_act_on_every_sample_and_count_its_recovery(desk, write):
    tasks = submitted(desk, write(["a", "b"]))
    end(desk, tasks["a"], 0, 0), end(desk, tasks["b"], 0, 1)
    assert desk("status", "skim", "--wait", "--json", status=1).json["status"] == "FAILED"
    assert "The campaign's data is not whole: see b." in desk("outputs", "skim", status=1).out
    assert desk("report", "skim", "--out", "r", "--json").json["complete"] is False
    assert [(desk.folder / "r" / s / "missingFiles.txt").read_text() for s in "ab"] == [
        "",
        "root://host//b/1.root\n",
    ]
    [(sample, recovery)] = desk.client.recover("skim").items()
    assert sample == "b" and desk.client.status("skim").samples["b"].current_task == recovery
    assert "nothing to resubmit" in desk("resubmit", "skim", status=2).err
    end(desk, recovery, 0)
    view = desk.client.wait("skim")
    assert (view.status, view.samples["b"].counts, view.samples["b"].done) == (
        "COMPLETED",
        {"finished": 2},
        1,
    )
    assert desk.client.outputs("skim").complete and desk("outputs", "skim", "--json").json["complete"]
    desk("getoutput", "skim", "--out", "o"), desk("getlog", "skim", "--out", "logs")
    assert [len(list((desk.folder / "o" / s).iterdir())) for s in "ab"] == [2, 2]
    assert (desk.folder / "logs/b/task.log").exists()
    assert ends(desk) == [
        ("skim", "FAILED", {"COMPLETED": 1, "FAILED": 1}),
        ("skim", "COMPLETED", {"COMPLETED": 2}),
    ]
    [lost] = desk.store.nodes(tasks["b"], [0])[0]["1"].attempts
    (desk.folder / "home/artifacts" / tasks["b"] / lost.report).unlink()
    view = desk.client.status("skim")
    assert (view.status, view.failed, view.samples["b"].done) == ("FAILED", ["b"], 0.5)


def test_listeners_hear_of_each_end_once_even_if_the_last_tasks_end_together(desk, write):
    tasks = submitted(desk, write(["a", "b"]))
    for task in tasks.values():
        end(desk, task, 0, 1)
    assert desk("resubmit", "skim").out == "a: 1 job(s) will run again: 2\nb: 1 job(s) will run again: 2\n"
    assert len(ends(desk)) == 1
    real, others = desk.store.campaigns.on_writing, [tasks["b"]]

    def overtaken(old, new):
        planned = real(old, new)
        if others:
            finish(desk, others.pop(), Status.FAILED)
        return planned

    with patch.object(desk.store.campaigns, "on_writing", overtaken):
        finish(desk, tasks["a"], Status.FAILED)
    assert ends(desk) == [("skim", "FAILED", {"FAILED": 2})] * 2
    desk.client.kill(tasks["a"])
    finish(desk, tasks["a"], Status.KILLED)
    assert len(ends(desk)) == 2


def test_a_damaged_campaign_stops_no_task(desk, write):
    tasks = submitted(desk, file := write(["a"]))
    desk.services.redis.hset(keys.campaign("alice/skim"), "b", "junk")
    end(desk, tasks["a"], 0, 0)
    assert "alice/skim cannot be read" in desk("submit", file, status=1).err
    assert desk.store.names() == [tasks["a"]]


def block(desk, task):
    """As the task's step does when it finds that its input has failed."""
    desk.store.update(task, lambda record: steps.park(record, "Its input is FAILED.", 300, INPUT_FAILED))


def chained(write, samples=None, **data):
    return write([], "hist", Data={"inputTask": "skim", **data}, **{"Samples": samples} if samples else {})


def test_a_file_that_reads_a_campaign_has_a_sample_for_each_of_its_samples(desk, write):
    skim = write(["a", "b"])
    assert "hist.json: c: Data.inputTask is the campaign skim, which has no sample" in (
        desk("submit", skim, chained(write, {"c": {}}), status=2).err
    )
    assert (
        "a: Data.inputTaskOutputs"
        in desk("submit", skim, chained(write, inputTaskOutputs=["x"]), status=2).err
    )
    assert desk.store.names() == []
    hist = chained(write, {"b": {"JobType.scriptArgs": ["xsec=2"]}})
    assert "alice/hist: 2 sample(s)" in desk("plan", skim, hist).out
    assert desk("submit", skim, hist).out == "alice/skim\nalice/hist\n"
    desk("submit", write(["a", "b", "c"]))
    finish(desk, tasks_of(desk)["c"], Status.SUBMITREFUSED)
    assert desk("submit", hist, "--json").json["submitted"] == ["c"]
    requests = {sample: desk.store.request(task) for sample, task in tasks_of(desk, "alice/hist").items()}
    assert {sample: request.data.input_task for sample, request in requests.items()} == tasks_of(desk)
    assert [request.payload.script_args for request in requests.values()] == [(), ("xsec=2",), ()]


def three_steps(desk, write):
    files = write(["a", "b"]), chained(write), write([], "plot", Data={"inputTask": "hist"})
    desk("submit", *files)
    for name in ("skim", "hist", "plot"):
        for task in tasks_of(desk, f"alice/{name}").values():
            (end if name == "skim" else play)(desk, task, 0, 0)
    assert desk.client.status("plot").status == "COMPLETED"
    return files


def test_a_new_sample_is_missing_in_every_later_step(desk, write):
    _, hist, plot = three_steps(desk, write)
    desk("submit", write(["a", "b", "c"]))
    for name in ("hist", "plot"):
        status = desk("status", name, "--wait", "--json", status=1).json
        assert [one["status"] for one in status["samples"].values()] == [*["COMPLETED"] * 2, "UNSUBMITTED"]
        assert "not whole: see c." in desk("outputs", name, status=1).out
        assert f"Submit the file of alice/{name} again." in desk("status", name).out
        assert not desk.client.fetch(name, name).complete
    assert "which lacks c" in desk("submit", plot, status=2).err
    desk("submit", write(["a", "b"]), hist, plot)
    assert all(tasks_of(desk, "alice/plot").values()) and len(tasks_of(desk, "alice/plot")) == 3


@pytest.mark.parametrize("is_interrupted", [False, True])
def test_a_replaced_sample_fails_every_later_step(desk, write, is_interrupted):
    skim, *_ = three_steps(desk, write)
    if is_interrupted:
        with patch.object(submission, "tell_readers", side_effect=KeyboardInterrupt):
            desk("submit", skim, "--again", "a", status=1)
    desk("submit", skim, *[] if is_interrupted else ["--again", "a"])
    for name in ("hist", "plot"):
        assert desk.client.wait(name).failed == ["a"]
        said = desk("status", f"{name}_a", "--wait", status=1).out
        assert "Submit the file of hist again, with --again a." in said and f"file of {name} again" in said
        said = desk("status", name)
        assert f"file of alice/{name} again, with --again a." in said.out
        assert ["resubmit", f"alice/{name}"] not in said.advice
        assert desk.client.status(name).samples["a"].done == 0
        assert not desk.client.outputs(name).complete


def test_a_command_that_waits_says_that_the_input_has_failed(desk, write):
    desk("submit", write(["a"]), chained(write))
    block(desk, task := tasks_of(desk, "alice/hist")["a"])
    warnings = []
    with pytest.raises(TimeoutError):
        Client(warn=warnings.append).wait(task, 0.3)
    assert warnings.count("Its input is FAILED.") == 1


def test_nothing_of_a_replaced_sample_passes_for_todays_data(desk, write):
    skim, hist = write(["a", "b"]), chained(write)
    desk("submit", skim, hist)
    for task in tasks_of(desk).values():
        end(desk, task, 0, 0)
    for task in tasks_of(desk, "alice/hist").values():
        play(desk, task, 0, 0)
    assert desk.client.outputs("hist").complete and desk.client.fetch("skim", "out").complete
    desk("outputs", "skim", "--lists", "lists", "--only", "out.txt")

    assert "alice/hist reads alice/skim" in desk("submit", skim, "--again", "a").err
    assert desk.client.find("skim_a") == tasks_of(desk)["a"]
    found = desk.client.outputs("hist")
    assert [found[sample].complete for sample in "ab"] == [False, True] and "--again a" in found["a"].verdict
    assert desk.client.status("hist").failed == ["a"]
    assert not desk.client.fetch("hist", "histograms").complete
    desk("outputs", "skim", "--lists", "lists", "--only", "out.txt", "--partial")
    assert os.listdir("lists") == ["b.txt"]
    end(desk, tasks_of(desk)["a"], 0, 0)
    assert "the same events twice" in str(desk.client.fetch("skim", "out").errors["a"])

    desk("submit", hist, "--again", "a")
    play(desk, tasks_of(desk, "alice/hist")["a"], 0, 0)
    assert desk.client.outputs("hist").complete


def test_a_campaign_ends_when_its_merges_have_ended_or_wait_for_a_failed_input(desk, write):
    merge = {"command": ["sort", "-o", "{output}", "{inputs}"]}
    file = write(["a"], Merge=merge)
    with patch("worker.client.submit.ensure_merge", side_effect=KeyboardInterrupt):
        desk("submit", file, status=1)
    assert desk.client.status("skim").samples["a"].status == "UNSUBMITTED"
    desk("submit", file, chained(write))
    [skim], [hist] = tasks_of(desk).values(), tasks_of(desk, "alice/hist").values()
    said = desk("submit", write(["a"], Merge={**merge, "maxSizeMB": 1}), status=2).err
    assert "a: It was submitted with other [Merge] settings" in said
    end(desk, skim, 0, 1)
    assert not desk.client.status("skim").ended and ends(desk) == []
    block(desk, f"{skim}_merge"), block(desk, hist)
    assert ends(desk) == [("skim", "FAILED", {"FAILED": 1}), ("hist", "FAILED", {"NEW": 1})]
    assert "Its input is FAILED." in desk("status", "hist", "--wait", status=1).out

    recovery = desk.client.recover("skim")["a"]
    assert not desk.client.status("hist").ended
    end(desk, recovery, 0)
    assert not desk.client.status("hist").ended and len(ends(desk)) == 2
    assert desk.client.status("skim").samples["a"].current_task == f"{skim}_merge"
    desk("kill", "skim")
    finish(desk, f"{skim}_merge", Status.KILLED)
    assert ends(desk)[2:] == [("skim", "KILLED", {"KILLED": 1})]
    desk("resubmit", "skim")
    assert desk.client.status("skim").samples["a"].merge_status == "NEW"


def test_one_list_of_bad_files_serves_recover_and_then_the_file(desk, write):
    tasks = submitted(desk, write(["a", "b", "c"]))
    end(desk, tasks["a"], 0, 1), end(desk, tasks["b"], 1, 0), end(desk, tasks["c"], 0, 0)
    assert "fits none" in desk("recover", "skim", "--excludefiles", "typo.root", status=2).err
    assert len(desk.store.names()) == 3
    desk("recover", "skim", "--excludefiles", "a/1.root")
    assert [one.status for one in desk.client.status("skim").samples.values()] == [
        "COMPLETED",
        "NEW",
        "COMPLETED",
    ]
    assert "Submitted 0" in desk("submit", write("abc", Data={"excludeFiles": ["a/1.root"]})).err
    said = desk("submit", write("abc", Data={"excludeFiles": ["a/1.root", "c/0.root"]}), status=2).err
    assert (
        said.endswith("replaces its task.\n")
        and "submitted. c: It was submitted with other Data.excl" in said
    )
