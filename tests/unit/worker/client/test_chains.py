"""Chained tasks and merges, with the real actions and the real job wrapper, but no pool."""

import json
import shutil
import zlib
from pathlib import Path

import pytest

from actions.chained import pack_inputs
from actions.dag.task_json import task_description
from tests.support.campaigns import play, prepared
from tests.support.webdav import webdav_server
from tests.support.wrapper import Slot
from worker.api import JobState, Node, Refuse, RoundState, Status, Wait, dump, outputs, replace
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.cleanup import Cleanup
from worker.engine.readers import tell_readers
from worker.model.waiting import INPUT_FAILED
from worker.stack.supervisor import live_tasks
from worker.store.ledger import ledger_of

SORT = ["sort", "-o", "{output}", "{inputs}"]
FILES = [f"/store/{name}.root" for name in "abc"]
BY_FILE = {"splitting": "FileBased", "unitsPerJob": 1, "totalUnits": -1}


def first(desk, name="skim", kinds=("out.txt",), **sections):
    job_type = {"pluginName": "Analysis", "outputFiles": list(kinds)}
    return desk.submit(name, JobType=job_type, Data={**BY_FILE, "userInputFiles": FILES}, **sections)


def second(desk, source="skim", user="alice", **data):
    job_type = {"pluginName": "Analysis", "outputFiles": ["out.txt"]}
    return desk.submit("hist", user=user, JobType=job_type, Data={**BY_FILE, "inputTask": source, **data})


def jobs(desk, name):
    return [job.files for job in prepared(desk, name).round_jobs()[0].jobs]


def run_again(desk, name, job_id):
    """The job gives the same files in a further round."""

    def again(record):
        round_ = replace(record.rounds[0], number=len(record.rounds), size=1, state=RoundState.ENDED)
        node = desk.store.jobs(name, 0, [job_id])[job_id]
        return Write(replace(record, rounds=(*record.rounds, round_)), {round_.number: {job_id: node}})

    return desk.store.update(name, again)


def waits(desk, name):
    with pytest.raises(Wait) as raised:
        prepared(desk, name)
    return raised.value


def test_a_task_waits_until_its_input_and_the_recovery_of_that_are_whole(desk):
    skim = first(desk)
    hist, partial = second(desk), second(desk, partialDataset=True)
    assert {waits(desk, name).code for name in (hist, partial)} == {"input"}

    desk.play(skim, 0, 3, 0)
    wait = waits(desk, hist)
    assert wait.code == INPUT_FAILED and "which is FAILED" in str(wait) and FILES[1] in str(wait)
    assert jobs(desk, partial) == [("task_inputs/out_1.txt",), ("task_inputs/out_3.txt",)]
    found = desk.client.outputs(play(desk, partial, 0, 0))
    assert not found.complete and [part.file for part in found.missing] == [FILES[1]]

    recovery = desk.client.recover(skim)
    assert recovery in str(waits(desk, hist))
    desk.play(recovery, 0)
    assert ("task_inputs/out_1_recover1.txt",) in jobs(desk, hist)
    assert desk.client.outputs(play(desk, hist, 0, 0, 0)).complete
    assert desk.store.request(second(desk, recovery)).data.input_task == skim

    [advice] = desk("outputs", partial, status=1).advice
    rest = desk(*advice).out.strip()
    assert jobs(desk, rest) == [("task_inputs/out_1_recover1.txt",)]
    play(desk, rest, 0)
    assert desk.client.outputs(partial).complete


def test_a_merge_joins_each_kind_by_size_and_its_files_stand_for_their_parts(desk):
    skim = first(desk, kinds=("a.txt", "b.root"), Merge={"maxSizeMB": 25 / 2**20, "command": {"a.txt": SORT}})
    merge, hist = f"{skim}_merge", second(desk, inputTaskOutputs=["a.*"])
    made = [{f"outputs/a_{n}.txt": "0123456789", f"outputs/b_{n}.root": "x"} for n in (1, 2, 3)]
    desk.play(skim, *({"files": files, "events": 10**n} for n, files in enumerate(made)))
    assert [[Path(name).name for name in files] for files in jobs(desk, merge)] == [
        ["a_1.txt", "a_2.txt"],
        ["a_3.txt"],
        ["b_1.root", "b_2.root", "b_3.root"],
    ]
    assert merge in str(waits(desk, hist))
    assert not desk.client.status(skim).complete
    assert "--unmerged" in desk("getoutput", skim, status=1).err

    play(desk, merge, *({"files": {f"outputs/{name}": "m"}} for name in ("a_1.txt", "a_2.txt", "b_3.root")))
    assert "the outputs hold 3 file(s), each once" in desk.client.outputs(skim).verdict
    found = desk("outputs", skim, "--json").json["outputs"]
    assert [(file["name"], file["inputs"], file["events"], file["merged"]) for file in found] == [
        ("a_1.txt", FILES[:2], 11, ["a_1.txt", "a_2.txt"]),
        ("a_2.txt", FILES[2:], 100, ["a_3.txt"]),
        ("b_3.root", FILES, 111, ["b_1.root", "b_2.root", "b_3.root"]),
    ]
    assert len(desk("getoutput", skim, "--out", "merged", "--json").json["files"]) == 3
    assert [one["name"] for one in desk("outputs", "--user", "alice", "--json").json] == [skim]
    assert len(desk("getoutput", skim, "--out", "parts", "--unmerged", "--json").json["files"]) == 6
    for mixing in (("merged", "--unmerged"), ("merged", "--jobids=3"), ("parts",)):
        assert "the same events twice" in desk("getoutput", skim, "--out", *mixing, status=1).err
    assert [len([*Path(folder).iterdir()]) for folder in ("merged", "parts")] == [3, 6]
    assert jobs(desk, hist) == [("task_inputs/a_1.txt",), ("task_inputs/a_2.txt",)]
    play(desk, hist, 0, 0)

    rerun = run_again(desk, skim, "3")
    for name, left in ((skim, ["a_1.txt"]), (hist, ["out_1.txt"])):
        found = desk.client.outputs(name)
        assert not found.complete and [file.name for file in found.outputs] == left
    assert f"job 3 of {skim} has since run again" in desk("status", skim).out
    assert len(desk("getoutput", skim, "--out", "merged", "--json", status=1).json["files"]) == 1
    assert [path.name for path in Path("merged").iterdir()] == ["a_1.txt"]
    tell_readers(desk.services, rerun)
    assert [desk.store.require(name).status for name in (merge, hist)] == [Status.FAILED] * 2
    assert desk.client.resubmit(skim) == desk.store.require(merge).resubmits[0].job_ids == ("2", "3")


def test_a_failed_merge_is_recovered_with_another_program(desk):
    skim = desk.play(first(desk, Merge={"command": SORT, "maxSizeMB": 1e-6}), 0, 0, 0)
    play(desk, f"{skim}_merge", 0, 3, 0)
    assert "needs a program" in desk("recover", skim, "--mergecommand", "cat", status=2).err
    again = desk("recover", skim, "--mergecommand", "cp {inputs} {output}").out.strip()
    assert desk.store.request(again).payload.merge.commands == {"out.txt": ("cp", "{inputs}", "{output}")}
    assert jobs(desk, again) == [("task_inputs/out_2.txt",)]
    play(desk, again, 0)
    found = desk.client.outputs(skim)
    assert found.complete and sorted(name for file in found.outputs for name in file.inputs) == FILES


def test_a_file_that_a_rerun_no_longer_makes_is_not_asked_for(desk):
    files = {"outputs/out_1.root": "a", "outputs/out001_1.root": "b"}
    skim = desk.play(first(desk, kinds=["out.root"]), {"files": files}, {"files": {}}, {"files": {}})
    hist = play(desk, second(desk, unitsPerJob=2), 0)
    [attempt] = desk.store.jobs(skim, 0, ["1"])["1"].attempts
    report = {"returned": [{"name": "out_1.root", "size": 1, "adler32": "00620062"}]}
    attempt = replace(attempt, report=desk.services.artifacts.of(skim).put(json.dumps(report).encode()))
    node = Node(asked=desk.store.request(skim).resources, state=JobState.FINISHED, attempts=(attempt,))
    desk.store.update(skim, lambda record: Write(record, jobs={0: {"1": node}}))
    ledger = ledger_of(desk.services, hist)
    assert not ledger.accepted
    assert [source.file for source in ledger.shares(ledger.tasks[0])["1"]] == ["task_inputs/out_1.root"]
    assert ledger.missing == ledger.shares(ledger.tasks[0])["1"]


def test_kill_and_resubmit_reach_the_merge_and_an_interrupted_submit_is_made_up_for(desk):
    skim = first(desk, Merge={"command": SORT})
    merge = f"{skim}_merge"
    desk.client.kill(skim)
    for name in (skim, merge):
        assert desk.store.require(name).kill
        desk.store.update(name, lambda record: steps.end(record, Status.KILLED))
    wait = waits(desk, merge)
    assert "which is KILLED" in str(wait)
    hist = second(desk, partialDataset=True)
    assert live_tasks(desk.services.redis) == [hist]
    desk.store.update(hist, lambda record: steps.park(record, str(wait), 300, wait.code))
    assert not live_tasks(desk.services.redis)
    desk.client.resubmit(skim)
    assert not desk.store.require(merge).ended

    desk.store.delete(desk.store.require(merge))
    desk.play(skim, 0, 0, 0)
    [advice] = desk("outputs", skim, status=1).advice
    desk(*advice)
    assert len(jobs(desk, merge)) == 1


def test_kill_reaches_a_recovery_and_recover_starts_a_merge_that_was_killed(desk):
    skim = desk.play(first(desk, Merge={"command": SORT}), 0, 3, 0)
    recovery, merge = desk.client.recover(skim), f"{skim}_merge"
    desk.client.kill(skim)
    assert desk.store.require(recovery).kill and desk.store.require(merge).kill

    whole = desk.play(first(desk, "whole", Merge={"command": SORT}), 0, 0, 0)
    desk.client.kill(whole)
    desk.store.update(f"{whole}_merge", lambda record: steps.end(record, Status.KILLED))
    assert not desk.store.require(desk.client.recover(whole)).ended
    assert len(jobs(desk, f"{whole}_merge")) == 1


def test_the_unmerged_files_that_status_suggests_leave_the_folder_to_the_merged_ones(desk):
    skim = desk.play(first(desk, Merge={"command": SORT}), 0, 3, 0)
    assert "--out results/skim_unmerged --unmerged" in desk("status", skim).out


def test_a_part_of_a_name_is_no_input_task(desk):
    skim = first(desk, "skim_old")
    with pytest.raises(Refuse, match=f"Is {skim} meant"):
        second(desk, "skim")
    assert desk.store.request(second(desk, "skim_old")).data.input_task == skim


def test_an_input_is_kept_as_long_as_its_reader_and_a_merge_goes_with_its_task(desk):
    skim = desk.play(first(desk, Merge={"command": SORT}), 0, 0, 0)
    merge, hist = play(desk, f"{skim}_merge", 0), second(desk)
    assert not list(Cleanup(desk.services).ended(0)) and desk.client.status(skim).outputs_expire is None
    play(desk, hist, 0)
    assert f"is the input of {hist}" in desk("purge", skim, merge, "--yes", status=2).err
    assert desk("purge", "--older-than", 0, "--yes", "--json").json["tasks"] == [hist]
    assert f"only together with {skim}" in desk("purge", merge, status=2).err
    assert desk("purge", "--older-than", 0, "--yes", "--json").json["tasks"] == [skim, merge]


def test_a_reader_of_a_task_that_is_lost_is_not_whole(desk):
    skim = desk.play(first(desk), 0, 0, 0)
    done, waiting = play(desk, second(desk), 0, 0, 0), second(desk)
    desk.store.delete(desk.store.require(skim))
    found = desk.client.outputs(done)
    assert (found.complete, len(found.outputs)) == (False, 3) and "has been deleted" in found.verdict
    with pytest.raises(Refuse, match="has no task"):
        prepared(desk, waiting)


def test_mistakes_are_refused_before_anything_is_stored(desk):
    skim = first(desk, kinds=("a.root", "b.root"))
    for why, submit in {
        "There is no task named 'other'": lambda: second(desk, "other"),
        "Only tasks of bob": lambda: second(desk, user="bob"),
        "is a task of alice, not of bob": lambda: second(desk, skim, user="bob"),
        "Name those to read in Data.inputTaskOutputs": lambda: second(desk),
        "names 'c.root', but": lambda: second(desk, inputTaskOutputs=["c.root"]),
        "userInputFiles does not go with": lambda: second(desk, userInputFiles=FILES),
        "another Data.splitting than Automatic": lambda: second(desk, splitting="Automatic"),
        "'out.txt' is no ROOT file": lambda: first(desk, Merge={}),
        "nothing to merge": lambda: first(desk, kinds=(), Merge={}),
        "as an item of its own": lambda: first(
            desk, Merge={"command": ["sh", "-c", "cat {inputs} >{output}"]}
        ),
        "not one of the task's outputs": lambda: first(desk, Merge={"command": {"x.txt": SORT}}),
        "maxSizeMB": lambda: first(desk, Merge={"maxSizeMB": 0}),
    }.items():
        with pytest.raises(Refuse, match=why):
            submit()
    request = desk.store.request(skim)
    theirs = replace(request, name="x:bob", user=replace(request.user, name="bob"))
    with pytest.raises(Refuse, match="is not a task of bob"):
        desk.services.commands.submit(replace(theirs, data=replace(request.data, input_task=skim)))
    assert [record.name for record in desk.client.tasks()] == [skim]


def test_a_taken_folder_for_the_merged_files_refuses_the_task(desk):
    (desk.folder / "out/skim_merge").mkdir(parents=True)
    (desk.folder / "out/skim_merge/old.root").touch()
    with pytest.raises(Refuse, match="skim_merge already holds"):
        first(desk, Merge={"command": SORT}, Site={"storageSite": str(desk.folder / "out")})
    assert not desk.client.tasks() and not (desk.folder / "out/skim").exists()


def test_a_report_cannot_name_a_file_that_is_not_its_jobs(desk):
    skim = first(desk, Site={"storageSite": str(desk.folder / "out")})
    lie = {
        "kind": "other",
        "lfn": f"{desk.folder}/out/skim/../out_1.txt",
        "size": 1,
        "adler32": "0" * 8,
        "site": "",
    }
    desk.play(skim, *[{"outputs": [lie], "files": {}}] * 3)
    with pytest.raises(Refuse, match="which is not its output"):
        prepared(desk, second(desk))


@pytest.mark.parametrize("place", ["schedd", "folder", "site"])
def test_a_job_gets_the_accepted_files_from_wherever_they_are_or_fails(desk, place, monkeypatch):
    with webdav_server(desk.folder / "site") as url:
        stageout = replace(desk.services.settings.stageout, endpoints={"T2_XX_Disk": url}, retries=0)
        monkeypatch.setattr(desk.services, "settings", replace(desk.services.settings, stageout=stageout))
        monkeypatch.setattr("worker.client.submit.expected_warnings", lambda *_: ())
        site = {"schedd": None, "folder": str(desk.folder / "out"), "site": "T2_XX_Disk"}[place]
        skim = first(desk, Merge={"command": SORT}, Site={"storageSite": site})
        request, endings = desk.store.request(skim), []
        for number, text in enumerate([b"c\n", b"a\n", b"b\n"], 1):
            endings.append({"files": {} if site else {f"outputs/out_{number}.txt": text}})
            if site:
                above = f"{site}/skim" if place == "folder" else f"{outputs.task_folder(request, ())}/0000"
                lfn = f"{above}/out_{number}.txt"
                path = Path(lfn if place == "folder" else f"{desk.folder}/site{lfn}")
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(text)
                facts = {"size": 2, "adler32": f"{zlib.adler32(text):08x}", "site": site}
                endings[-1]["outputs"] = [{"kind": "other", "lfn": lfn, **facts}]
        desk.play(skim, *endings)
        context = prepared(desk, f"{skim}_merge")

        def run(folder):
            slot = Slot(desk.folder / folder, context.request, job=context.round_jobs()[0].jobs[0])
            (slot.folder / "task.json").write_bytes(dump(task_description(context)))
            pack_inputs(context, slot.folder / "spool")
            shutil.move(slot.folder / "spool/inputs.1.zip", slot.folder)
            return slot.run()

        done = run("first")
        assert done.status == 0, done.log
        [lfn] = [file.lfn for file in done.files.outputs] or [None]
        stored = lfn and Path(lfn if place == "folder" else f"{desk.folder}/site{lfn}").read_bytes()
        assert (stored or done.outputs["out_1.txt"]) == b"a\nb\nc\n"
        assert not lfn or "skim_merge/" in lfn

        if site:
            path.write_bytes(b"x\n")
        else:
            result = desk.client.status(skim).jobs["3"].last_attempt.result
            (desk.services.artifacts.root / skim / result).unlink()
        report = run("second").report
        assert report.exit_code == 50118 and f"out_3.txt of job 3 of {skim} is" in report.message
