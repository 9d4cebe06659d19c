"""The worker's limits hold whatever the client's settings say, and whatever a job does."""

import json

import pytest

from tests.support.service import as_variables, run_cli
from worker.model.base import DAY

WORKERS = {
    "limits": {"lifetime_days": 3, "max_runtime_min": 5000, "max_sandbox_files": 3},
    "schedds": {"max_dags": 7},
    "sites": {"accounting_groups": {"highprio": ["alice"]}},
    "stageout": {"max_returned_mb": 1},
    "extra_jdl": {"dag_attributes": []},
}
CLIENT = {
    "limits": {"lifetime_days": 300, "max_runtime_min": 5, "max_resubmit_memory_mb": 1}
    | {"max_memory_mb": 1, "memory_per_core_mb": 1},
    "schedds": {"max_dags": 999, "weights": {"nowhere": 1}},
    "access": {"banned_users": ["*"], "disabled_commands": ["RESUBMIT"]},
    "sites": {"names": ["T2_XX_Nowhere"]},
}
# The wrapper does not count what goes to HTCondor's own error file.
TALKS_TOO_MUCH = """
grep -q "^RequestMemory = 300" "$_CONDOR_JOB_AD" ||
    head -c 40M /dev/zero >>"$_CONDOR_SCRATCH_DIR/_condor_stderr"
"""


@pytest.mark.long
def test_the_workers_limits_reach_the_schedd_and_a_clients_do_not(deploy, pool):
    service = deploy(WORKERS, worker=False)

    def client(*arguments, check=0):
        return run_cli(*arguments, env=service.env | as_variables(CLIENT), check=check)

    crowded = service.task(JobType={"inputFiles": ["many"]})
    (crowded.parent / "many/a/b").mkdir(parents=True)
    unchecked = client("submit", crowded).stdout.strip()
    service.start_worker()
    assert "limit of 3 files" in client("submit", crowded, check=2).stderr
    status = service.wait(unchecked)
    assert status["status"] == "SUBMITREFUSED" and "limit of 3 files" in status["failure"]
    assert [schedd["max_dags"] for schedd in json.loads(client("schedds", "--json").stdout)] == [7, 7]

    task = service.task(
        TALKS_TOO_MUCH,
        JobType={"maxJobRuntimeMin": 4000},
        User={"voGroup": "alice"},
        Ads={"ProjectName": "top", "FutureKnob": True},
    )
    name = client("submit", task).stdout.strip()
    status = service.wait(name)
    [job] = status["jobs"]
    assert (status["status"], job["exit_code"], len(job["attempts"])) == ("FAILED", 60323, 1)
    assert "sent back more than 22 MB through the schedd" in status["failure"]

    assert "limit of 5000 MB" in client("resubmit", name, "--maxmemory", 5001, check=2).stderr
    changes = ("--maxmemory", 300, "--maxjobruntime", 4500, "--sitewhitelist", "T2_US_Demo")
    assert "lowered" not in client("resubmit", name, *changes).stderr
    assert service.wait(name)["status"] == "COMPLETED"

    nodes = pool.nodes(name)
    assert [(ad["MaxWallTimeMinsRun"], ad["AcctGroup"], ad["FutureKnob"]) for ad in nodes] == [
        (4000, "analysis", True),
        (4500, "analysis", True),
    ]
    dags = pool.dags(name)
    assert [dag["CRAB_TaskEndTime"] - dag["CRAB_TaskSubmitTime"] for dag in dags] == [3 * DAY] * 2
    labels = [(dag["ProjectName"], dag["CRAB_Label_FutureKnob"], "FutureKnob" in dag) for dag in dags]
    assert labels == [("top", True, False)] * 2
