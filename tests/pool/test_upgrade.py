"""Today's workers carry on the tasks that an earlier release left, with its scripts in their DAGs."""

import json
import zlib
from collections import Counter

import pytest

from tests.support.crabserver.desk import record_named
from tests.support.gate import Gate
from tests.support.pool import ONE, TWO
from tests.support.released import FORMATS, Released
from tests.support.waiting import eventually
from tests.support.wrapper import tar_of
from worker.api import Expr
from worker.model.waiting import Waiting, waiting_for
from worker.store import keys

pytest_plugins = ["tests.support.crabserver.fixtures"]

WORK = """
echo "log of $1"
echo "output of $1" >out.txt
echo '{"events": 5, "lumis": {"1": [['$((2 * $1 - 1)), $((2 * $1))']]}}' >progress.json
"""
FAILS_IN_ROUND_0 = '[ "$1" = 1 ] || grep -q "^CRAB_Attempt = 1" "$_CONDOR_JOB_AD" || exit {}'
NOT_RETRIED, RETRIED = 9, 1
ONLY_TAILS_FINISH = """python3 - <<'END'
import json
job = json.load(open("job.json"))
given = [lumi for first, last in job["lumis"]["1"] for lumi in range(first, last + 1)]
read = given if job["id"].startswith("1-") else given[:2]
json.dump({"events": len(read), "lumis": {"1": [[lumi, lumi] for lumi in read]}}, open("progress.json", "w"))
json.dump(read, open("out.txt", "w"))
END
"""


def task(service, script="", jobs=2, schedd=ONE):
    file = service.task(
        f"{script}\n{WORK}",
        JobType={"pluginName": "Analysis", "outputFiles": ["out.txt"]},
        Data={"catalog": "files.json", "splitting": "LumiBased", "unitsPerJob": 2, "totalUnits": -1},
        Debug={"scheddName": schedd},
    )
    lumis = list(range(1, 2 * jobs + 1))
    (file.parent / "files.json").write_text(json.dumps([{"lfn": "/store/a.root", "lumis": {"1": lumis}}]))
    return file


def until_states(service, name, *states):
    eventually(lambda: tuple(service.job_states(name).values()) == states, lambda: service.status(name), 150)


def dag_of(name):
    return f'CRAB_ReqName =?= "{name}" && CRAB_DAGType =?= "BASE"'


def is_paused(record):
    return Waiting.RELEASE in dict(waiting_for(record))


def assert_kept(before, after):
    """All that the release said is still said. More may have been added."""
    if isinstance(before, dict):
        for key in before:
            assert_kept(before[key], after[key])
    elif isinstance(before, list):
        for one, other in zip(before, after, strict=True):
            assert_kept(one, other)
    else:
        assert before == after


def assert_whole(service, name, jobs):
    assert service.wait(name)["status"] == "COMPLETED", service.status(name)
    out, ids = service.folder / "out" / name, range(1, jobs + 1)
    service.cli("getoutput", name, "--out", out)
    assert {path.name: path.read_text() for path in out.iterdir()} == {
        f"out_{n}.txt": f"output of {n}\n" for n in ids
    }
    service.cli("getlog", name, "--out", out / "logs")
    logs = "".join(path.read_text() for path in (out / "logs").rglob("job_out*"))
    assert all(f"log of {n}\n" in logs for n in ids)
    report = json.loads(service.cli("report", name, "--out", out, "--json").stdout)
    assert (report["processed"], report["missing"], report["events"]) == (
        {"1": [[1, 2 * jobs]]},
        {},
        5 * jobs,
    )
    outputs = json.loads(service.cli("outputs", name, "--verify", "--json").stdout)["outputs"]
    assert [(file["name"], file["adler32"], file["lumis"]) for file in outputs] == [
        (
            f"out_{n}.txt",
            f"{zlib.adler32((out / f'out_{n}.txt').read_bytes()):08x}",
            {"1": [[2 * n - 1, 2 * n]]},
        )
        for n in ids
    ]


def leave_tasks(old, service, gates):
    """Return the tasks by what has become of them, once the release has stopped."""
    worker = old.start_worker()
    scripts = {"finished": "", "failed": FAILS_IN_ROUND_0.format(NOT_RETRIED)}
    scripts |= {kind: gates[kind].before(2) for kind in ("killed", "to kill", "held")}
    names = {kind: old.submit(task(service, script)) for kind, script in scripts.items()}
    both = gates["unseen"].before(2) + gates["running"].before(3)
    names["running"] = old.submit(task(service, both, jobs=3))
    old.cli("schedds", "drain", TWO)
    names["waiting"] = old.submit(task(service, FAILS_IN_ROUND_0.format(RETRIED), schedd=TWO))
    for kind in ("killed", "to kill", "held"):
        until_states(service, names[kind], "finished", "running")
    until_states(service, names["running"], "finished", "running", "running")
    eventually(lambda: all(gate.waiting() for gate in gates.values()), "the jobs to reach their gates")
    old.cli("kill", names["killed"])
    ended = [service.wait(names[kind])["status"] for kind in ("finished", "failed", "killed")]
    assert ended == ["COMPLETED", "FAILED", "KILLED"]
    service.until(names["waiting"], lambda record: record.waiting_for and record.rounds[0].bundle)
    worker.stop()
    names["new"] = old.submit(task(service))
    for name in names.values():
        assert json.loads(service.services.redis.hget(keys.task(name), "record"))["format"] == old.format
    return names


def pause_and_release(service, pool, name, gate, *, signal):
    service.services.condor.edit(ONE, Expr(dag_of(name)), "HoldKillSig", signal)
    assert pool.act(ONE, "Hold", dag_of(name)) == 1
    service.until(name, is_paused)
    eventually(lambda: not pool.queue(f"{dag_of(name)} && CurrentHosts > 0"), "DAGMan to stop")
    if signal != "SIGKILL":
        eventually(lambda: not gate.waiting(), "DAGMan to remove the job")
    assert pool.act(ONE, "Release", dag_of(name)) == 1
    service.until(name, lambda record: not is_paused(record))
    gate.open()


@pytest.mark.parametrize("release", FORMATS)
def test_tasks_in_every_state_are_carried_on_whole(deploy, pool, release):
    service = deploy(worker=False)
    old = Released(service, release)
    gates = {kind: Gate(pool) for kind in ("killed", "to kill", "held", "unseen", "running")}
    names = leave_tasks(old, service, gates)
    said = {kind: old.status(names[kind]) for kind in ("finished", "failed", "killed")}
    stats = json.loads(old.cli("schedds", "--json").stdout)
    gates["unseen"].open()  # this job ends while there is no worker

    service.start_worker()
    for kind, before in said.items():
        assert_kept(before, service.status(names[kind]))
    assert_whole(service, names["new"], 2)
    now = json.loads(service.cli("schedds", "--json").stdout)
    assert [(each["successes"], each["state"]) for each in stats] == [(6, "ready"), (0, "drained")]
    assert [(each["successes"], each["state"]) for each in now] == [(7, "ready"), (0, "drained")]

    service.cli("schedds", "resume", TWO)
    service.cli("resubmit", names["failed"])
    service.cli("kill", names["to kill"])
    until_states(service, names["running"], "finished", "finished", "running")
    # As CRAB's operators do before an outage, and as anybody does with condor_hold.
    pause_and_release(service, pool, names["running"], gates["running"], signal="SIGKILL")
    pause_and_release(service, pool, names["held"], gates["held"], signal="SIGUSR1")
    # The old scripts of this DAG, which today's workers submitted, have retried its second job.
    failed = service.wait(names["waiting"])["jobs"][1]
    assert (failed["state"], [each["exit_code"] for each in failed["attempts"]]) == ("failed", [RETRIED] * 3)
    service.cli("resubmit", names["waiting"])

    for kind, jobs in {"finished": 2, "failed": 2, "waiting": 2, "running": 3, "held": 2}.items():
        assert_whole(service, names[kind], jobs)
    for kind in ("killed", "to kill"):
        assert (service.wait(names[kind])["status"], pool.live(names[kind])) == ("KILLED", [])
        assert service.job_states(names[kind]) == {"1": "finished", "2": "killed"}
        service.cli("getoutput", names[kind], "--out", service.folder / kind)
        assert [path.name for path in (service.folder / kind).iterdir()] == ["out_1.txt"]

    # Only the jobs that failed, and the one that the ordinary hold removed, were started again.
    for kind, name in names.items():
        starts = Counter()
        for ad in pool.nodes(name):
            starts[ad["CRAB_Id"]] += ad["NumJobStarts"]
        second = {"failed": 2, "held": 2, "waiting": 4}.get(kind, 1)
        assert starts == dict.fromkeys(service.job_states(name), 1) | {"2": second}, kind
    assert "Traceback" not in service.worker_log()
    assert "newer release" in old.cli("status", names["running"], check=1).stderr


def automatic_task(service, script):
    file = service.task(
        script + ONLY_TAILS_FINISH,
        JobType={"pluginName": "Analysis", "outputFiles": ["out.txt"]},
        Data={"catalog": "files.json", "splitting": "Automatic", "unitsPerJob": 180, "totalUnits": -1},
    )
    catalog = [{"lfn": "/store/a.root", "events": 5, "lumis": {"1": [1, 2, 3, 4, 5]}}]
    (file.parent / "files.json").write_text(json.dumps(catalog))
    return file


def submit_to_crabserver(crabserver, label, script):
    columns = {"tm_job_sw": None, "tm_job_arch": None, "tm_job_min_microarch": "any", "tm_maxmemory": 200}
    columns |= {"tm_scriptexe": "job.sh", "tm_edm_outfiles": [], "tm_transfer_outputs": "F"}
    record = record_named(label, tm_totalunits=1500.0, **columns)
    return crabserver.submit(record, tar_of({"job.sh": f"#!/bin/bash\n{script}"}))


def until_row(crabserver, name, **columns):
    eventually(lambda: columns.items() <= crabserver.row(name).items(), lambda: crabserver.row(name))


@pytest.mark.parametrize("release", [pytest.param("dd6e964", marks=pytest.mark.long), "9e53611"])
def test_a_task_from_crabserver_and_automatic_splitting_are_carried_on(deploy, pool, crabserver, release):
    settings = crabserver.settings() | {"data": {"automatic": {"probes": 1}}}
    service = deploy(settings, worker=False)
    old = Released(service, release, settings)
    worker, gate = old.start_worker(), Gate(pool)
    in_probe, in_processing = (old.submit(automatic_task(service, gate.before(job))) for job in ("0-1", "1"))
    script = f'{gate.before(2)}[ "$1" != 3 ] || {FAILS_IN_ROUND_0.format(NOT_RETRIED)}\n'
    name = submit_to_crabserver(crabserver, f"from_{release}", script)
    until_row(crabserver, name, tm_task_status="SUBMITTED")
    until_states(service, name, "finished", "running", "failed")
    gate.reached(3)
    worker.stop()

    service.start_worker()
    gate.open(3)
    until_row(crabserver, name, tm_dagman_status="FAILED")
    crabserver.command(name, "resubmit2", jobids=["3"])
    until_row(crabserver, name, tm_task_status="SUBMITTED", tm_dagman_status="COMPLETED")
    assert sorted(ad["CRAB_Id"] for ad in pool.nodes(name)) == ["1", "2", "3", "3"]

    for automatic, gated in ((in_probe, "0-1"), (in_processing, "1")):
        assert service.wait(automatic)["status"] == "COMPLETED", service.status(automatic)
        out = service.folder / gated
        service.cli("getoutput", automatic, "--out", out)
        read = {path.name: json.loads(path.read_text()) for path in out.glob("out_*")}
        assert read == {"out_1.txt": [1, 2], "out_1-1.txt": [3, 4, 5]}
        assert sorted(ad["CRAB_Id"] for ad in pool.nodes(automatic)) == ["0-1", "1", "1-1"]
    assert "Traceback" not in service.worker_log()


@pytest.mark.long
def test_a_task_that_was_completed_with_gaps_is_shown_as_it_is_and_can_be_made_whole(deploy, tmp_path):
    service = deploy(worker=False)
    old = Released(service, "9e53611")
    worker = old.start_worker()
    # Job 1 reads only the first of its two lumis.
    stops_early = (
        """[ "$1" = 1 ] && echo 1 >out.txt && echo '{"lumis": {"1": [[1, 1]]}}' >progress.json && exit"""
    )
    short = old.submit(task(service, stops_early))
    first = old.submit(task(service, '[ "$1" = 2 ] && exit 9; cp job.json out.txt; exit'))
    assert [service.wait(name)["status"] for name in (short, first)] == ["COMPLETED", "FAILED"]
    recovery = old.cli("recover", first).stdout.strip()
    assert service.wait(recovery)["status"] == "COMPLETED"
    for name in (first, recovery):
        old.cli("getoutput", name, "--out", tmp_path / "out")
    worker.stop()
    service.start_worker()

    service.cli("getoutput", recovery, "--out", tmp_path / "out")
    names = sorted(path.name for path in (tmp_path / "out").rglob("*"))
    assert names == ["out_1.txt", "out_1_recover1.txt"]

    assert "Missing: 1 lumi(s)" in service.cli("status", short).stdout
    service.cli("resubmit", short, "--wait")
    outputs = json.loads(service.cli("outputs", short, "--json").stdout)["outputs"]
    assert [file["lumis"]["1"] for file in outputs] == [[[1, 1]], [[3, 4]], [[2, 2]]]
