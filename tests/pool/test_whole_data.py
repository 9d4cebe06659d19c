"""COMPLETED means that the outputs hold each input once. Judged by the fetched files and the schedds."""

import json
from collections import Counter

from tests.support.gate import Gate
from tests.support.waiting import eventually

FILES = [f"/store/d/{name}.root" for name in "abcd"]
READER = """python3 - <<'END'
import json
job = json.load(open("job.json"))
skipped = [name for name in job["files"] if {skips}]
open("out.txt", "w").write("".join(name + " {version}\\n" for name in job["files"] if name not in skipped))
json.dump({{"skipped": skipped}}, open("progress.json", "w"))
END"""


def reading(service, skips="False", per_job=2, first=""):
    data = {"splitting": "FileBased", "unitsPerJob": per_job, "totalUnits": -1, "userInputFiles": FILES}
    job_type = {"pluginName": "Analysis", "outputFiles": ["out.txt"]}
    return service.task(first + READER.format(skips=skips, version="old"), JobType=job_type, Data=data)


def fetched(service, name, out):
    service.cli("getoutput", name, "--out", out)
    return sorted(line for path in out.rglob("*.txt") for line in path.read_text().splitlines())


def successes(pool, name):
    return Counter(str(job["CRAB_Id"]) for job in pool.nodes(name) if job.get("ExitCode") == 0)


def test_skipped_input_is_tried_once_more_then_named_and_a_mended_script_reads_it(deploy, pool, tmp_path):
    service = deploy()
    # File b can be read at the second try, and file d not at all.
    task = reading(service, "name.endswith('d.root') or name.endswith('b.root') and job['id'] == '1'")
    name = service.cli("submit", task).stdout.strip()
    status = service.wait(name)
    assert status["status"] == "FAILED" and f"Missing: 1 file(s) ({FILES[3]})" in status["failure"]
    assert f"taskworker resubmit {name}" in status["failure"]
    assert fetched(service, name, tmp_path / "out") == [f"{file} old" for file in FILES[:3]]

    (task.parent / "job.sh").write_text("#!/bin/bash\n" + READER.format(skips="False", version="new"))
    service.cli("resubmit", name, "--send-files", "--force", "--jobids", 1)
    assert service.wait(name)["status"] == "FAILED"
    service.cli("resubmit", name, "--wait")
    versions = dict(zip(FILES, ("new", "old", "old", "new"), strict=True))
    assert fetched(service, name, tmp_path / "out") == [f"{file} {word}" for file, word in versions.items()]
    outputs = json.loads(service.cli("outputs", name, "--verify", "--json").stdout)["outputs"]
    assert {file: ("old", "new")[one["version"] - 1] for one in outputs for file in one["inputs"]} == versions
    assert successes(pool, name) == {"1": 2, "2": 1, "3": 1, "4": 1, "5": 1}


def test_a_job_whose_report_or_result_is_damaged_at_the_schedd_fails_and_runs_again(deploy, pool, tmp_path):
    service, gate = deploy(), Gate(pool)
    name = service.submit(reading(service, per_job=1, first=f'[ "$CRAB_Retry" != 0 ] || {gate.wait}'))
    service.until(name, lambda record: record.status == "SUBMITTED")
    service.kill_worker(service.workers[0])
    gate.open(len(FILES))
    [dag] = eventually(lambda: [dag for dag in pool.dags(name) if dag["JobStatus"] == 4], timeout=150)
    jobs = pool.folder / dag["Iwd"].removeprefix("/pool/") / "jobs"
    (jobs / "report.1.0.json").unlink()
    for cut in (jobs / "report.2.0.json", jobs / "result.3.0.zip"):
        cut.write_bytes(cut.read_bytes()[:-20])
    service.start_worker()

    status = service.wait(name)
    assert (status["status"], [job["exit_code"] for job in status["jobs"]]) == ("FAILED", [50117] * 3 + [0])
    found = json.loads(service.cli("outputs", name, "--json", check=1).stdout)
    assert [part["file"] for part in found["missing"]] == FILES[:3]
    service.cli("resubmit", name, "--wait")
    assert fetched(service, name, tmp_path / "out") == [f"{file} old" for file in FILES]
    assert successes(pool, name) == {"1": 2, "2": 2, "3": 2, "4": 1}
