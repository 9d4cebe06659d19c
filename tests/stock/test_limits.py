"""These may wait for minutes: a stock pool measures memory every five, and checks the limits every one."""

import json

from tests.stock.evidence import ends
from tests.support.service import EXAMPLES


def test_a_job_that_outgrows_its_memory_gets_more_memory_in_a_later_round(deploy, pool, tmp_path):
    service = deploy({"schedds": {"look_interval_s": 10}})
    name = service.submit(EXAMPLES / "outgrow/task.toml")
    assert service.wait(name, timeout=600)["status"] == "COMPLETED"

    assert ends(pool, name) == [("1", 0, 0), ("2", 0, "removed"), ("2", 1, 0), ("3", 0, 0)]
    first, second = (ad for ad in pool.nodes(name) if ad["CRAB_Id"] == "2")
    assert (first["RequestMemory"], first["JobExitCode"]) == (100, 50660)
    assert "Removed for memory" in first["RemoveReason"] and second["RequestMemory"] > 250
    service.cli("getoutput", name, "--out", tmp_path / "out")
    tables = [json.loads((tmp_path / f"out/table_{job}.json").read_text()) for job in "123"]
    assert [table["table_mb"] for table in tables] == [10, 250, 10]


def test_a_job_that_hangs_is_removed_for_its_wall_time(deploy, pool):
    service = deploy({"jobs": {"seconds_per_minute": 1}, "schedds": {"look_interval_s": 10}})
    name = service.submit(service.task("echo begun; sleep 600", JobType={"maxJobRuntimeMin": 20}))
    assert service.wait(name)["status"] == "FAILED"

    [job] = pool.nodes(name)
    assert job["JobExitCode"] == 50664 and "Removed for wall time" in job["RemoveReason"]
    assert "\nbegun\n" in service.cli("getlog", name, "--jobids", "1").stdout
