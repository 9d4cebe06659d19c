"""Tasks from the strict stand-in through real workers to the real pool."""

import json
import pickle
import subprocess
import threading
import zlib

import pytest

from tests.support import cmssw
from tests.support.celery_events import celery_events
from tests.support.cms_services import Block, File, cms_services
from tests.support.crabserver import RECORDS, sample
from tests.support.crabserver.client import (
    curl,
    push,
    status_cache,
    unpack_runtime_files,
    web_server,
    web_settings,
)
from tests.support.crabserver.desk import record_named
from tests.support.crabserver.rules import RestError
from tests.support.pool import ONE
from tests.support.service import clean_environment, run_cli
from tests.support.waiting import eventually
from tests.support.webdav import stored_files, webdav_server
from tests.support.wrapper import tar_of
from worker.contracts.registry import FRONTENDS
from worker.model.states import Status
from worker.settings.loading import merge

pytest_plugins = ["tests.support.crabserver.fixtures"]

NEEDS_300_MB = """#!/bin/bash
echo "<b>job $1</b>"
[ "$1" != 2 ] || grep -q '^RequestMemory = 300$' "$_CONDOR_JOB_AD" || exit 9
echo "$1" > out.txt
"""
SLEEPS = "#!/bin/bash\nsleep 600\n"


def script_task(name, jobs, **changes):
    plain = {"tm_job_sw": None, "tm_job_arch": None, "tm_job_min_microarch": "any", "tm_maxmemory": 200}
    plain["tm_user_dn"] = "/DC=test/CN=testuser1"
    files = {"tm_scriptexe": "job.sh", "tm_user_sandbox": f"{name}.tar.gz", "tm_edm_outfiles": []}
    return record_named(
        name, **plain | files | {"tm_totalunits": 500.0 * jobs, "tm_outfiles": ["out.txt"]} | changes
    )


def row_with(crabserver, service, name, **columns):
    def found():
        row = crabserver.row(name)
        return columns.items() <= row.items() and row

    return eventually(found, lambda: f"{columns} in {crabserver.row(name)}\n{service.worker_log()[-3000:]}")


def revive(crabserver):
    eventually(lambda: not crabserver.alive, "the stand-in to die")
    with crabserver.between_calls():
        crabserver.start()


@pytest.mark.parametrize("way", ["poll", pytest.param("push", marks=pytest.mark.long)])
def test_submit_fail_resubmit_and_kill_while_the_server_keeps_dying(crabserver, deploy, pool, way):
    authority = crabserver.authority
    interval = {"poll_interval_s": 3600} if way == "push" else {}
    service = deploy(crabserver.settings(**web_settings(authority), **interval))
    eventually(lambda: service.services.redis.exists("tw:crabserver:recovered"), "the first poll")
    proxy = authority.proxy(authority.client("testuser1"))

    def notify(name):
        if way == "push":
            push(service, *[(crabserver.table.record(name), None)] * 2)

    crabserver.on({"objecttype": "sandbox"}, before=crabserver.die)
    crabserver.on({"subresource": "success"}, after=crabserver.die)
    name = crabserver.submit(
        script_task(f"{way}_fails", 3, tm_publication="T"), tar_of({"job.sh": NEEDS_300_MB})
    )
    notify(name)
    revive(crabserver)
    revive(crabserver)
    sleeper = crabserver.submit(script_task(f"{way}_sleeps", 1), tar_of({"job.sh": SLEEPS}))
    no_sandbox = crabserver.submit(script_task(f"{way}_bare", 1), None)
    notify(sleeper)

    row = row_with(crabserver, service, name, tm_task_status="SUBMITTED", tm_dagman_status="FAILED")
    [dag] = pool.dags(name)
    assert (row["tm_schedd"], row["clusterid"], row["tm_num_jobs"]) == (dag["schedd"], dag["ClusterId"], 3)
    assert (row["tm_publication"], row["tm_uploaded"]) == ("T", "T")
    assert not any("publi" in warning for warning in row["tm_task_warnings"])
    refused = row_with(crabserver, service, no_sandbox, tm_task_status="SUBMITREFUSED")
    assert "is not in crabserver's cache" in refused["tm_task_warnings"][-1]

    with web_server(service):
        nodes = status_cache(row, authority, proxy)["nodes"]
        assert {job: node["State"] for job, node in nodes.items()} == {
            "1": "finished",
            "2": "failed",
            "3": "finished",
        }
        assert nodes["2"]["Error"][0] == 9

        crabserver.on({"subresource": "state", "status": "SUBMITTED"}, before=crabserver.die)
        crabserver.command(name, "resubmit2", jobids=["2"], maxmemory=300)
        notify(name)
        revive(crabserver)
        row_with(crabserver, service, sleeper, tm_task_status="SUBMITTED")
        eventually(lambda: service.job_states(sleeper) == {"1": "running"}, "the sleeper to run")
        assert status_cache(crabserver.row(sleeper), authority, proxy)["nodes"]["1"]["SiteHistory"] != [
            "Unknown"
        ]
        crabserver.command(sleeper, "kill")
        notify(sleeper)
        row_with(crabserver, service, sleeper, tm_task_status="KILLED", tm_task_command=None)
        assert pool.live(sleeper) == []

        row = row_with(crabserver, service, name, tm_task_status="SUBMITTED", tm_dagman_status="COMPLETED")
        cache = status_cache(row, authority, proxy)
        assert (cache["overallDagStatus"], cache["nodes"]["2"]["Retries"]) == ("COMPLETED", 1)
        assert {node["State"] for node in cache["nodes"].values()} == {"finished"}
        folder = row["tm_user_webdir"]
        assert b"Exit code 9" in curl(f"{folder}/job_out.2.0.txt", authority, proxy)[1]
        assert b"Exit code 0" in curl(f"{folder}/job_out.2.1.txt", authority, proxy)[1]
        assert pool.nodes(name)[-1]["CRAB_JobLogURL"] == f"{folder}/job_out.2.1.txt"
        assert b"job_out.2.1.txt" in curl(folder, authority, proxy)[1]
        for missing in ("job_out.2.2.txt", "job_out.4.0.txt", "../../twlog.txt", "task.json"):
            assert curl(f"{folder}/{missing}", authority, proxy)[0] == 404
        assert curl(f"{folder}/twlog.txt", authority) == (0, b"")

    ran = sorted((ad["CRAB_Id"], ad["RequestMemory"]) for ad in pool.nodes(name))
    assert (ran, len(pool.dags(name))) == ([("1", 200), ("2", 200), ("2", 300), ("3", 200)], 2)
    eventually(lambda: b"All 3 job(s) are done" in crabserver.object_of(name, "twlog"), "the log")
    assert "Signature=" not in service.worker_log() + service.store.log(name)


def test_a_job_is_finished_only_when_crabserver_has_its_files(crabserver, deploy, tmp_path):
    def unavailable():
        if not mended.is_set():
            raise RestError(503, 401)

    def shown():
        front_end = service.services.plugin(FRONTENDS, "crabserver")
        [content] = front_end.web_file(f"/testuser1/{name}/status_cache.pkl").chunks
        return pickle.loads(content)["nodes"]

    mended = threading.Event()
    crabserver.on({"api": "filemetadata"}, before=unavailable, times=10**6)
    record = script_task(
        "files", 1, tm_outfiles=[], tm_edm_outfiles=["out.txt"], tm_publication="T", tm_save_logs="T"
    )
    with webdav_server(tmp_path / "storage") as url:
        service = deploy(crabserver.settings() | {"stageout": {"endpoints": {record["tm_asyncdest"]: url}}})
        name = crabserver.submit(record, tar_of({"job.sh": NEEDS_300_MB}))
        eventually(lambda: any(api == "filemetadata" for _, api, _ in crabserver.calls), "the first row")
    assert (shown()["1"]["State"], crabserver.table.transfers) == ("transferring", {})
    mended.set()
    row = row_with(crabserver, service, name, tm_dagman_status="COMPLETED")
    assert (shown()["1"]["State"], shown()["DagStatus"]) == ("finished", {"DagStatus": 5})
    rows = crabserver.table.files_of(name, "EDM", "LOG")
    assert {lfn: (row["outsize"], int(row["checksumadler32"], 16)) for lfn, row in rows.items()} == {
        lfn: (len(content), zlib.adler32(content))
        for lfn, content in stored_files(tmp_path / "storage").items()
    }
    [offer] = crabserver.table.transfers.values()
    assert (len(rows), [rows[offer["destination_lfn"]]["outdatasetname"]]) == (2, row["tm_output_dataset"])


def test_a_dry_run_can_be_tried_at_home_and_then_proceeds(crabserver, deploy, pool, tmp_path):
    record = record_named(
        "dry", tm_dry_run="T", tm_totalunits=700.0, tm_edm_outfiles=["out.root"], tm_maxmemory=200
    )
    setup = cmssw.install_release(tmp_path / "cms", record["tm_job_sw"], record["tm_job_arch"])
    service = deploy(crabserver.settings() | {"stageout": {"cms_setup": [str(setup)]}})
    timing = b'<FrameworkJobReport><Metric Name="AvgEventTime" Value="2.5"/></FrameworkJobReport>'
    sandbox = tar_of(cmssw.configuration(timing))
    name = crabserver.submit(record, sandbox)
    assert row_with(crabserver, service, name, tm_task_status="UPLOADED")["tm_uploaded"] == "T"
    assert pool.dags(name) == []

    home = tmp_path / "local"
    unpack_runtime_files(crabserver.object_of(name, "runtimefiles"), home)
    (home / "sandbox.tar.gz").write_bytes(sandbox)
    summary = json.loads((home / "splitting-summary.json").read_text())
    assert [summary[key] for key in ("algo", "total_jobs", "max_events", "min_events")] == [
        "EventBased",
        2,
        500,
        200,
    ]
    jobs = json.loads((home / "input_args.json").read_text())
    trial = jobs[0] | {"CRAB_Id": "0", "firstEvent": "1", "lastEvent": "11"}
    (home / "input_args.json").write_text(json.dumps([trial, *jobs]))
    for job, events in (("0", 10), ("2", 200)):
        line = f". ./submit_env.sh && save_env && setup_local_env && sh CMSRunAnalysis.sh --jobId {job}"
        subprocess.run(["bash", "-c", line], cwd=home, check=True, timeout=120)
        assert (
            json.loads((home / f"outputs/out_{job}.root").read_text())["process.maxEvents.input"][1] == events
        )
    performance = json.loads((home / "jobReport.json").read_text())["steps"]["cmsRun"]["performance"]
    assert (performance["cpu"]["AvgEventTime"], performance["memory"]["PeakValueRss"] > 0) == (2.5, True)

    crabserver.command(name, "proceed")
    row = row_with(crabserver, service, name, tm_task_status="SUBMITTED")
    assert [dag["ClusterId"] for dag in pool.dags(name)] == [row["clusterid"]]


def test_a_kill_reaches_the_dag_of_the_taskworker_before_us(crabserver, deploy, pool):
    service = deploy(crabserver.settings())
    name = record_named("inherited")["tm_taskname"]
    job = {"universe": "scheduler", "executable": "/bin/sleep", "arguments": "600", "initialdir": "/"}
    job["MY.CRAB_ReqName"] = f'"{name}"'
    cluster, task_process = pool.submit(ONE, job | {"MY.CRAB_DAGType": '"BASE"'}), pool.submit(ONE, job)
    crabserver.submit(record_named("inherited"), tm_task_status="SUBMITTED", tm_schedd=ONE, clusterid=cluster)
    assert pool.live(name)
    crabserver.command(name, "kill")
    row_with(crabserver, service, name, tm_task_status="KILLED")
    assert [ad["ClusterId"] for ad in pool.live(name)] == [task_process]
    pool.act(ONE, "Remove", f"ClusterId == {task_process}")


@pytest.fixture
def grid(crabserver):
    """DBS, Rucio and CRIC, with the datasets and sites of the sample records."""
    authority = crabserver.authority
    with cms_services(authority.server_context(authority.server())) as grid:
        sites = (
            "T2_US_Wisconsin",
            "T2_US_Purdue",
            "T2_CH_CERN",
            "T1_DE_KIT",
            "T2_DE_DESY",
            "T2_BR_SPRACE",
            "T2_FR_IPHC",
            "T3_XX_Far",
        )
        grid.readers = [(site, site) for site in sites]
        for dataset in {sample(path.stem)["tm_input_dataset"] for path in RECORDS.glob("*.json")} - {None}:
            files = [
                File(f"/store{dataset}/{n}.root", {379416: [*range(n * 40 + 1, n * 40 + 41)]}, 20_000)
                for n in range(2)
            ]
            grid.blocks.append(Block(f"{dataset}#1", files, {"T2_US_Purdue": "AVAILABLE"}))
        yield grid


@pytest.mark.long
def test_the_sample_records_are_pushed_without_rest_and_stay_private(
    crabserver, grid, deploy, pool, tmp_path
):
    records = {path.stem: sample(path.stem) for path in RECORDS.glob("*.json") if path.stem != "resubmit"}
    kill = records["kill"]
    records["kill"] = kill | {"tm_task_command": "SUBMIT", "tm_schedd": None}
    gpu = records["gpu_extra_jdl"]
    gpu["tm_extrajdl"] = gpu["tm_extrajdl"].replace("ReleaseTimeout=30", "ReleaseTimeout=1")
    for record in records.values():
        record["tm_dbs_url"] = grid.settings()["data"]["dbs_instances"]["global"]
        sandbox = tmp_path / "cache" / record["tm_username"] / "sandboxes" / record["tm_user_sandbox"]
        sandbox.parent.mkdir(parents=True, exist_ok=True)
        sandbox.write_bytes(tar_of({"PSet.py": ""}))
    ours = {"tls": crabserver.settings()["tls"], "crabserver": {"cache_url": str(tmp_path / "cache")}}
    endpoints = {record["tm_asyncdest"]: "davs://storage.invalid" for record in records.values()}
    ours |= {"sites": {"local_pool": False}, "stageout": {"endpoints": endpoints, "check": False}}
    service = deploy(merge(grid.settings(), ours), {"CELERY_WORKER_LOGLEVEL": "debug"}, worker=False)
    service.start_worker("tests.support.crabserver.stumbling_app")
    events = celery_events(service)

    push(
        service,
        ("no record", None),
        ({"tm_user_dn": "Test User"}, None),
        *((r, key) for key, r in records.items()),
    )
    push(service, *((json.dumps(record), key) for key, record in records.items()))
    first_jobs = {}
    for key, record in records.items():
        name = record["tm_taskname"]
        assert service.until(name, lambda record: record.schedd or record.ended).failure is None
        first_jobs[key] = eventually(lambda name=name: pool.nodes(name), f"DAGMan to start a job of {key}")[0]
        assert (len(pool.dags(name)), first_jobs[key]["CRAB_UserHN"]) == (1, record["tm_username"])
    assert (first_jobs["gpu_extra_jdl"]["ProjectName"], first_jobs["gpu_extra_jdl"]["RequestGPUs"]) == (
        "tracking",
        1,
    )
    assert (first_jobs["event_aware_lumibased"]["RequestCpus"], first_jobs["automatic"]["CRAB_Id"][:2]) == (
        4,
        "0-",
    )
    assert first_jobs["lumibased_mask_site_lists"]["DESIRED_SITES"] == "T2_US_Purdue"

    push(service, (kill | {"tm_schedd": service.store.require(kill["tm_taskname"]).schedd}, "stumbles"))
    assert service.until(kill["tm_taskname"], lambda record: record.ended).status is Status.KILLED
    assert pool.live(kill["tm_taskname"]) == []

    eventually(lambda: any(event["type"] == "task-retried" for event in events), "the event of the retry")
    seen = json.dumps(events) + service.worker_log()
    assert all(
        words in seen
        for words in ("<task record>", "is not a JSON object", "task-retried", "A passing error")
    )
    assert [word for word in ("tm_start_time", "tm_user_dn", "192.0.2.") if word in seen] == []


def test_plan_takes_a_record_file_as_people_save_it(tmp_path):
    def plan(name, text, check=0):
        (tmp_path / name).write_bytes(text.encode())
        return run_cli(
            "plan", tmp_path / name, "--json", env=clean_environment(TASKWORKER_HOME=tmp_path), check=check
        )

    text = (RECORDS / "user_files_filebased_scriptexe.json").read_text()
    planned = json.loads(plan("record.txt", "\ufeff\r\n" + text.replace("\n", "\r\n")).stdout)
    assert [len(job["files"]) for job in planned["jobs"]] == [2, 2, 1]
    assert any("have no sandbox" in warning for warning in planned["warnings"])
    (tmp_path / json.loads(text)["tm_user_sandbox"]).write_bytes(tar_of({"run_skim.sh": "true"}))
    assert "have no sandbox" not in plan("record.json", text).stdout
    assert "not valid JSON" in plan("cut.json", text[:200], check=2).stderr
    meant = plan("again.json", (RECORDS / "resubmit.json").read_text(), check=2).stderr
    assert (
        f"taskworker resubmit {sample('resubmit')['tm_taskname']} --jobids 3,7,12 --maxmemory 4000 " in meant
    )
