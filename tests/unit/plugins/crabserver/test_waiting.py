"""What `crab status` shows of a task that waits, and whether `crab kill` reaches it."""

import io
import pickle
import tarfile

import pytest

from plugins.crabserver.answers import WAITING
from tests.support.crabserver.desk import SCHEDD, Desk, record_named
from tests.support.crabserver.server import HangUp
from worker.api import Attempt, JobState, Node, Resources, Round, RoundState, Status, replace
from worker.contracts.storage import Write

pytest_plugins = ["tests.support.crabserver.fixtures"]


@pytest.fixture
def desk(crabserver, redis_url, tmp_path):
    return Desk({"redis_url": redis_url, "home": str(tmp_path), **crabserver.settings()})


@pytest.fixture
def name(crabserver, desk):
    name = crabserver.submit(record_named("waits"), tm_task_warnings=["The server's own."])
    desk.poll()
    change(desk, name, status=Status.QUEUED)
    return name


def change(desk, name, **fields):
    desk.store.update(name, lambda record: replace(record, **fields))
    desk.report()


def shown(crabserver, name):
    row = crabserver.row(name)
    return row["tm_task_status"], row["tm_task_command"], row["tm_task_warnings"][1:]


def served(desk, name, file):
    found = desk.front_end.web_file(f"/scheddmon/0199/testuser1/{name}/{file}")
    return found and b"".join(found.chunks)


def with_jobs(desk, name, nodes, stage="jobs"):
    round_ = Round(number=0, plan="0" * 64, size=len(nodes), stage=stage, state=RoundState.STARTED)
    round_ = replace(round_, schedd=SCHEDD, cluster=41, token="t")
    desk.store.update(
        name, lambda record: Write(replace(record, status=Status.SUBMITTED, rounds=(round_,)), {0: nodes})
    )


def ended(state, code, message="", **node):
    attempt = Attempt(retry=0, exit_code=code, message=message, condor_id="5.0", events=20, wall_s=4)
    return Node(asked=Resources(), state=state, attempts=(attempt,), condor_id="5.0", **node)


def test_a_wait_for_room_is_shown_while_it_lasts(crabserver, desk, name):
    change(desk, name, waiting_for=(SCHEDD,), waiting_since=1)
    status, _, [warning] = shown(crabserver, name)
    assert (status, "when a schedd has room" in warning) == ("QUEUED", True)
    desk.spool(name)
    desk.report()
    assert (crabserver.row(name)["tm_task_warnings"], shown(crabserver, name)[0]) == (
        ["The server's own."],
        "SUBMITTED",
    )


def test_a_warning_that_a_resubmit_has_removed_leaves_the_row(crabserver, desk, name):
    change(desk, name, warnings=("Stays.", "Killed."), until_resubmit=("Killed.",))
    assert shown(crabserver, name)[2] == ["Stays.", "Killed."]
    change(desk, name, warnings=("Stays.",))
    assert crabserver.row(name)["tm_task_warnings"] == ["The server's own.", "Stays."]


def test_a_recall_shows_its_latest_progress_and_then_the_task_starts(crabserver, desk, name):
    for percent in range(15):
        change(desk, name, status=Status.TAPERECALL, note=f"{percent}% is on disk.")
        desk.poll()
        assert shown(crabserver, name) == ("TAPERECALL", "SUBMIT", [f"{WAITING}{percent}% is on disk."])
    desk.spool(name)
    desk.report()
    assert shown(crabserver, name) == ("SUBMITTED", "SUBMIT", [])
    assert crabserver.table.statuses[name][3:] == ["QUEUED", "TAPERECALL", "QUEUED", "SUBMITTED"]
    assert crabserver.row(name)["tm_task_warnings"] == ["The server's own."]


@pytest.mark.parametrize(
    "when", ["during", "at its end", "between our read and write", "and we lose the reply"]
)
def test_a_kill_in_a_recall_is_never_lost(crabserver, desk, name, when):
    def kill():
        crabserver.command(name, "kill", killwarning="No need.")

    def hang_up():
        raise HangUp

    change(desk, name, status=Status.TAPERECALL, note="Half is on disk.")
    if when in ("during", "at its end"):
        kill()
    else:
        crabserver.on({"subresource": "start"}, before=kill, after=hang_up if "reply" in when else None)
    if when != "during":
        desk.spool(name)
    desk.report()
    desk.report()
    assert shown(crabserver, name)[:2] == ("KILLRECALL", "KILL")
    desk.poll_and_report()
    desk.poll_and_report()
    assert (desk.store.get(name).kill, desk.cursor(name).serial) == (Status.KILLED, 2)
    desk.end(name, Status.KILLED)
    desk.report()
    assert shown(crabserver, name) == ("KILLED", None, ["No need."])


def test_a_recall_that_fails_or_that_we_have_forgotten_is_not_left_in_taperecall(crabserver, desk, name):
    change(desk, name, status=Status.TAPERECALL)
    desk.end(name, Status.SUBMITFAILED, "The recall took too long.")
    forgotten = crabserver.submit(
        record_named("forgotten"), tm_task_status="TAPERECALL", tw_name="taskworker"
    )
    desk.poll_and_report()
    assert shown(crabserver, name) == ("SUBMITFAILED", "SUBMIT", [])
    assert (shown(crabserver, forgotten)[:2], desk.store.get(forgotten).ended) == (
        ("QUEUED", "SUBMIT"),
        False,
    )


def test_jobs_are_shown_as_what_will_become_of_them(desk, name):
    nodes = {
        "1": ended(JobState.FAILED, 50660),
        "2": ended(JobState.FAILED, 9),
        "3": ended(JobState.FAILED, 0, note="Its files were lost."),
        "4": ended(JobState.KILLED, 50669, site="T2_XX_Ran"),
    }
    with_jobs(desk, name, nodes)
    shown = pickle.loads(served(desk, name, "status_cache.pkl"))["nodes"]
    assert [shown[job]["State"] for job in nodes] == ["cooloff", "failed", "failed", "killed"]
    assert (shown["1"]["Error"][0], shown["3"]["Error"]) == (50660, [90000, "Its files were lost.", {}])
    assert (shown["4"]["SiteHistory"], shown["4"]["WallDurations"]) == (["T2_XX_Ran"], [4])
    assert shown["DagStatus"] == {"DagStatus": 3}
    desk.end(name, Status.FAILED)
    shown = pickle.loads(served(desk, name, "status_cache.pkl"))["nodes"]
    assert (shown["1"]["State"], shown["DagStatus"]) == ("failed", {"DagStatus": 6})
    desk.store.update(name, lambda record: replace(record, dag_was_removed=True))
    shown = pickle.loads(served(desk, name, "status_cache.pkl"))["nodes"]
    assert (shown["4"]["State"], shown["4"]["Error"][0]) == ("failed", 50669)


def test_failed_probes_are_explained_where_the_client_looks(crabserver, desk, name):
    with_jobs(desk, name, {"0-1": ended(JobState.FAILED, 8006, "cmsRun failed\nNo such product")}, "probe")
    assert served(desk, name, "AutomaticSplitting/DagLog0.txt") is None, "the client says: not available yet"
    desk.end(name, Status.FAILED, "1 of 1 job(s) failed; 1 with: exit code 8006", jobs_failed=True)
    desk.report()
    assert "exit code 8006" in shown(crabserver, name)[2][0]
    for link in ("AutomaticSplitting_Log0.txt", "AutomaticSplitting/"):
        assert b"No such product" in served(desk, name, link)
    lines = served(desk, name, "AutomaticSplitting/DagLog0.txt").decode().split("\n")
    assert [lines[n].split("PreDAG")[1] for n in (1, 4, 5)] == [
        " 0 of 1 probe job(s) have finished",
        " They processed 0 event(s) in 0 s",
        " No jobs have been sized from them",
    ]
    assert served(desk, name, "AutomaticSplitting/status_cache.pkl") is None


@pytest.mark.parametrize(
    ("archive", "file", "content"),
    [
        ("debug.tar.gz", "crabConfig.py", b"config = 1"),
        ("debug.tar.gz", "link.py", b"The task has no debug/link.py.\n"),
        ("missing.tar.gz", "crabConfig.py", b"The task has no debug/crabConfig.py.\n"),
        ("../debug.tar.gz", "crabConfig.py", b"The task has no debug/crabConfig.py.\n"),
    ],
)
def test_the_task_page_finds_the_users_configuration(crabserver, desk, name, archive, file, content):
    packed = io.BytesIO()
    config, link = tarfile.TarInfo("debug/crabConfig.py"), tarfile.TarInfo("debug/link.py")
    config.size, link.type, link.linkname = 10, tarfile.SYMTYPE, "crabConfig.py"
    with tarfile.open(fileobj=packed, mode="w:bz2") as tar:
        tar.addfile(link)
        tar.addfile(config, io.BytesIO(b"config = 1"))
    crabserver.objects["testuser1/sandboxes/debug.tar.gz"] = packed.getvalue()
    crabserver.table.rows[name]["tm_debug_files"] = archive
    assert served(desk, name, f"debug/{file}") == content
