"""getoutput and getlog, with other files in the way and with results that are lost."""

import errno
from io import BytesIO
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from actions.runtime.job.log import Log
from tests.support.desk import packed
from worker.api import Attempt, JobState, replace
from worker.contracts.storage import Write
from worker.errors import Retry
from worker.results.logs import unseen
from worker.store.artifacts import FolderStore


def contents(folder):
    return {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*") if path.is_file()}


def test_the_files_of_another_task_are_never_replaced(desk):
    first, second = desk.play(desk.submit("a"), 0), desk.play(desk.submit("b", jobs=2), 0, 0)
    out, own = desk.folder / "out", second.replace(":", "_")
    for _ in range(2):
        assert desk("getoutput", first, "--out", out, "--json").json["files"] == [str(out / "out_1.txt")]
        assert f"this task's are in {out / own}" in desk("getoutput", second, "--outputpath", out).err
        assert contents(out) == {"out_1.txt": first, f"{own}/out_1.txt": second, f"{own}/out_2.txt": second}

    desk("getoutput", "--user", "alice", "--out", "both", "--quantity", 1)
    assert contents(desk.folder / "both") == {f"{n.replace(':', '_')}/out_1.txt": n for n in (first, second)}
    (desk.folder / "crab_b").mkdir()
    desk("out", "-d", "crab_b", "--jobids", 2)
    assert contents(desk.folder / "crab_b") == {"results/out_2.txt": second}

    for name in (first, second, first):
        desk("getlog", name, "--out", "logs")
    assert first in (desk.folder / "logs/round.0/DAGJob.jdl").read_text()
    assert [path.parent.name for path in sorted(desk.folder.glob("logs/**/task.log"))] == [own, "logs"]


def test_what_a_failed_attempt_left_goes_with_its_log_and_is_no_output(desk):
    name = desk.play(desk.submit("a"), {"exit_code": 3, "files": {"outputs/1/std.out": "broken"}})
    assert "no job has finished" in desk("getoutput", name, "--out", "out", status=1).err
    desk("getlog", name, "--out", "logs")
    assert (desk.folder / "logs/job_out.1.0/outputs/1/std.out").read_text() == "broken"
    node = desk.store.nodes(name, [0])[0]["1"]
    again = Attempt(
        retry=1,
        exit_code=0,
        wall_s=1,
        result=desk.services.artifacts.of(name).put(packed({"outputs/1/std.out": "well"})),
    )
    node = replace(node, state=JobState.FINISHED, attempts=(*node.attempts, again))
    desk.store.update(name, lambda record: Write(record, {0: {"1": node}}))
    desk("getoutput", name, "--out", "out")
    assert contents(desk.folder / "out") == {"1/std.out": "well"}


@pytest.mark.parametrize(
    "harm",
    [
        lambda path: path.unlink(),
        lambda path: path.write_bytes(path.read_bytes()[:-30]),
        lambda path: path.write_bytes(path.read_bytes()[40:]),
        lambda path: path.write_bytes(b"outpuXs".join(path.read_bytes().rsplit(b"outputs", 1))),
    ],
    ids=["lost", "cut at the end", "cut at the start", "renamed in the index"],
)
def test_a_lost_or_damaged_result_costs_only_itself_and_is_named(desk, harm):
    name = desk.play(desk.submit("a", jobs=3), 0, 0, 0)
    view, stored = desk.client.status(name), desk.folder / "home/artifacts" / name
    harm(stored / view.jobs["2"].last_attempt.result)
    (stored / view.record.rounds[0].bundle).unlink()

    said = desk("getoutput", name, "--out", "out", "--json", status=1)
    assert list(said.json["damaged"]) == ["2"] and "Job 2: what 2.0 sent back is damaged or lost" in said.err
    assert contents(desk.folder / "out") == {"out_1.txt": name, "out_3.txt": name}
    desk("getoutput", name, "--out", "out", "--jobids", "1,3")
    printed = desk("getlog", name, status=1)
    assert "log 1" in printed.out and "log 3" in printed.out and "Job 2: what 2.0" in printed.err
    assert "Lost or damaged: round 0, 2." in desk("getlog", name, "--out", "logs", status=1).err
    assert (desk.folder / "logs/job_out.3.0.txt").read_text() == "log 3"


@pytest.mark.parametrize("fails", ["open", "read"])
@pytest.mark.parametrize("file", ["result", "report"])
def test_a_file_that_cannot_be_read_for_a_while_fails_no_job(desk, monkeypatch, file, fails):
    name = desk.play(desk.submit("a", jobs=2), 0, 0)
    ref = getattr(desk.client.status(name).jobs["2"].last_attempt, file)
    away = Mock(side_effect=OSError(errno.EIO, "Input/output error"))

    class Unreadable(BytesIO):
        read = away

    def open_(store, task, wanted, unpatched=FolderStore.open):
        if wanted != ref:
            return unpatched(store, task, wanted)
        return away() if fails == "open" else Unreadable(b"x" * 100)

    with monkeypatch.context() as patch:
        patch.setattr(FolderStore, "open", open_)
        with pytest.raises(Retry, match=r"The artifact store failed: .*Input/output error"):
            desk.client.outputs(name, verify=True)
    assert desk.client.status(name).record.counts == {"finished": 2}
    assert desk.client.outputs(name, verify=True).complete


def test_files_that_a_job_of_format_1_stored_are_named_from_its_message(desk):
    stored = {"files": {}, "message": "Stored at T2_XX_A in /store/user/alice/t/0000/: a_1.root, b_1.root"}
    assert not desk.client.outputs(desk.play(desk.submit("b"), stored)).outputs, "only a report counts"
    name = desk.play(
        desk.submit("a", Site={"storageSite": "T2_XX_Small"}), {**stored, "report": None, "wall_s": 1}
    )
    [advice] = [words for words in desk("getoutput", name).advice if words[0] == "getoutput"]
    assert desk(*advice).out.split() == [f"/store/user/alice/t/0000/{file}_1.root" for file in "ab"]
    assert desk("getoutput", name, "--xrootd").out.startswith("root://cms-xrd-global.cern.ch//store/user/")


@given(st.lists(st.integers(0, 90), max_size=12))
def test_a_followed_log_has_each_byte_once_or_says_how_many_it_lacks(tmp_path_factory, sizes):
    log, seen, written = Log(tmp_path_factory.getbasetemp() / "followed", 80), 0, b""
    for size in sizes:
        piece = bytes(65 + (len(written) + n) % 26 for n in range(size))
        log.write(piece)
        shown, seen = unseen(log.so_far(), seen)
        head, _, rest = shown.partition(b"\n== ")
        missed, _, tail = rest.partition(b" bytes of output are left out here\n")
        assert piece.startswith(head) and piece.endswith(tail) and len(head + tail) + int(missed or 0) == size
        written += piece
    assert seen == len(written)
