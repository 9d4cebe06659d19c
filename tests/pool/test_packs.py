"""Several jobs in one slot, on a real pool."""

import json

import pytest

from tests.support.pool import ONE
from tests.support.service import clean_environment, run_cli, write_task
from tests.support.waiting import eventually
from tests.support.webdav import webdav_server
from worker.condor.dags import PACKED_JOBS

SETTINGS = {"schedds": {"weights": {ONE: 1}}}
FIRST_ROUND = """grep -q '"round": 0' job.json"""


def runs(pool, name):
    """The jobs of each HTCondor job, by round."""
    found = {}
    for ad in pool.nodes(name):
        found.setdefault(ad["CRAB_Attempt"], []).append(ad.get(PACKED_JOBS) or ad["CRAB_Id"])
    return {number: sorted(nodes) for number, nodes in found.items()}


def codes(status):
    return {job["id"]: [attempt["exit_code"] for attempt in job["attempts"]] for job in status["jobs"]}


def packed(service, script, jobs, per_slot, **sections):
    job_type = {"jobsPerSlot": per_slot, "outputFiles": ["out.txt"], **sections.pop("JobType", {})}
    return service.submit(service.task(f'{script}\necho "$1" >out.txt', jobs, JobType=job_type, **sections))


def outputs(service, name):
    service.cli("getoutput", name, "--out", service.folder / name)
    return {path.name: path.read_text() for path in (service.folder / name).rglob("*.txt")}


def test_only_the_job_that_failed_or_was_killed_is_held_to_account(deploy, pool):
    service = deploy(SETTINGS)
    script = f"""echo "I am $1"
        if {FIRST_ROUND}; then case $1 in 2) exit 1;; 3) exec sleep 600;; esac; fi"""
    name = packed(service, script, 7, 5)
    eventually(lambda: service.job_states(name).get("3") == "running")
    eventually(lambda: "I am 3" in service.cli("getlog", name, "--jobids", 3, check=None).stdout)
    service.cli("kill", name, "--jobids", 3)
    status = service.wait(name)
    assert codes(status) == {**{job: [0] for job in "14567"}, "2": [1, 0], "3": [50669]}
    assert status["counts"] == {"finished": 6, "killed": 1}
    assert runs(pool, name) == {0: ["1,2,3,4,5", "6,7"], 1: ["2", "4,5"]}
    assert "I am 3" in service.cli("getlog", name, "--jobids", 3).stdout
    assert outputs(service, name) == {f"out_{job}.txt": f"{job}\n" for job in "124567"}


@pytest.mark.long
def test_finished_jobs_outlast_an_eviction_a_hold_and_a_kill(deploy, pool):
    service = deploy(SETTINGS)
    script = f'echo "I am $1"; if {FIRST_ROUND} && [ $1 = 2 ]; then exec sleep 600; fi'
    evicted, held, killed = names = [packed(service, script, 4, 4) for _ in range(3)]
    for name in names:
        eventually(
            lambda name=name: "I am 2" in service.cli("getlog", name, "--jobids", 2, check=None).stdout
        )
    node = 'CRAB_DAGType =?= "Job" && CRAB_ReqName =?= "{}"'.format
    pool.act(ONE, "Vacate", node(evicted))
    pool.act(ONE, "Hold", node(held))
    service.cli("kill", killed)
    eventually(lambda: service.job_states(held)["4"] == "held")
    eventually(lambda: pool.queue(f"{node(held)} && JobStatus == 5 && CurrentHosts == 0", ["ClusterId"]))
    pool.act(ONE, "Release", node(held))
    for name in (evicted, held):
        status = service.wait(name)
        assert (status["status"], codes(status)) == ("COMPLETED", {job: [0] for job in "1234"})
        assert runs(pool, name) == {0: ["1,2,3,4"], 1: ["2", "3,4"]}
    service.wait(killed)
    assert list(service.job_states(killed).values()) == ["finished", *["killed"] * 3]
    service.cli("resubmit", killed)
    assert service.wait(killed)["status"] == "COMPLETED"
    service.cli("resubmit", killed, "--force", "--jobids", "1,3")
    assert service.wait(killed)["status"] == "COMPLETED"
    assert runs(pool, killed) == {0: ["1,2,3,4"], 1: ["2,3,4"], 2: ["1,3"]}
    assert outputs(service, killed) == {f"out_{job}.txt": f"{job}\n" for job in "1234"}


@pytest.mark.long
def test_limits_and_a_job_that_kills_its_slot_cost_the_others_nothing(deploy, pool):
    service = deploy(SETTINGS | {"jobs": {"seconds_per_minute": 5, "retries": 1, "gather_s": 2}})
    script = """case $1 in
        1) python3 -c "import time; held = b'x' * (230 << 20); time.sleep(1)";;
        2) exec sleep 600;;
        4) exit 1;;
        5) kill -9 $PPID;;
        esac"""
    name = packed(service, script, 6, 6, JobType={"maxJobRuntimeMin": 2})
    status = service.wait(name)
    assert codes(status) == {"1": [50660, 0], "2": [50664], "3": [0], "4": [1, 1], "5": [50115] * 2, "6": [0]}
    assert runs(pool, name) == {0: ["1,2,3,4,5,6"], 1: ["1", "4", "5", "5", "6"]}
    assert any("seem to hang" in warning for warning in status["warnings"])


@pytest.mark.long
def test_a_job_is_killed_before_its_pack_is_in_the_queue(deploy, pool):
    service = deploy(SETTINGS)
    name = packed(service, "true", 3, 3, Debug={"extraJDL": ["+CRAB_JobReleaseTimeout = 8"]})
    service.until(name, lambda record: record.rounds and record.rounds[0].state == "started")
    service.cli("kill", name, "--jobids", 2)
    assert codes(service.wait(name)) == {"1": [0], "2": [], "3": [0]}
    assert service.job_states(name)["2"] == "killed" and runs(pool, name) == {1: ["1,3"]}


@pytest.mark.long
def test_packs_read_another_tasks_outputs_and_store_theirs(deploy, pool, tmp_path):
    with webdav_server(tmp_path / "storage") as site:
        service = deploy(SETTINGS | {"stageout": {"endpoints": {"T2_XX_Store": site}}})
        first = packed(service, "true", 4, 2)
        reader = service.task(
            "cat $(find task_inputs -type f) >out.txt",
            JobType={"pluginName": "Analysis", "jobsPerSlot": 3, "outputFiles": ["out.txt"]},
            Data={"splitting": "FileBased", "totalUnits": -1, "inputTask": first},
            Site={"storageSite": "T2_XX_Store"},
            Merge={"command": ["sort", "-o", "{output}", "{inputs}"]},
        )
        name = service.cli("submit", reader).stdout.split()[0]
        assert service.wait(name)["status"] == service.wait(f"{name}_merge")["status"] == "COMPLETED"
    assert runs(pool, name) == {0: ["1,2,3", "4"]}
    stored = sorted(path.read_text() for path in (tmp_path / "storage").rglob("out*.txt"))
    assert stored == ["1\n", "1\n2\n3\n4\n", "2\n", "3\n", "4\n"]


# Processing job 1 fails, and every other leaves its last lumi to the tail.
READS_LUMIS = """exec python3 -c '
import json, time
job = json.load(open("job.json"))
lumis = [lumi for first, last in job["lumis"]["1"] for lumi in range(first, last + 1)]
lumis = lumis[:2] if job["id"].startswith("0-") else lumis if "-" in job["id"] else lumis[:-1]
time.sleep(len(lumis) / 4)
open("out.txt", "w").writelines(f"{lumi}\\n" for lumi in lumis)
json.dump({"events": 10 * len(lumis), "lumis": {1: [[n, n] for n in lumis]}}, open("progress.json", "w"))
raise SystemExit(job["id"] == "1")'
"""


@pytest.mark.long
def test_automatic_splitting_packs_its_later_stages_and_stores_each_lumi_once_in_a_folder(tmp_path):
    task = write_task(
        tmp_path / "task",
        READS_LUMIS,
        JobType={"pluginName": "Analysis", "jobsPerSlot": 3, "outputFiles": ["out.txt"]},
        Data={"splitting": "Automatic", "unitsPerJob": 180, "totalUnits": -1, "catalog": "catalog.json"},
        Site={"storageSite": str(tmp_path / "stored")},
    )
    catalog = [{"lfn": "/store/a.root", "events": 400, "lumis": {1: [*range(1, 41)]}}]
    task.with_name("catalog.json").write_text(json.dumps(catalog))
    (tmp_path / "stored").mkdir()
    env = clean_environment(
        TASKWORKER_HOME=tmp_path / "home",
        TASKWORKER_JOBS__SECONDS_PER_MINUTE=0.0167,
        TASKWORKER_DATA__AUTOMATIC__OVERHEAD_MIN=3000,
        TASKWORKER_LIMITS__MAX_RUNTIME_MIN=10_000,
    )
    status = json.loads(run_cli("run", task, "--json", env=env, cwd=tmp_path).stdout)
    in_packs = {job["round"] for job in status["jobs"] if job["attempts"][-1]["pack"]}
    assert [round_["stage"] for round_ in status["rounds"]] == ["probe", "processing", "tail"]
    assert in_packs == {1, 2} and status["complete"]
    read = [
        int(line) for path in (tmp_path / "stored").rglob("out*.txt") for line in path.read_text().split()
    ]
    assert sorted(read) == [*range(1, 41)]
