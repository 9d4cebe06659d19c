"""Runs one job on the user's own machine, for `crab preparelocal` and the trial of `crab submit --dryrun`.

It is shipped in the runtime files, so it uses only the standard library of Python 3.6. It reads and writes
the files that the client expects of CRAB's wrapper (input_args.json, jobReport.json), and runs our wrapper to
do the work.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any, Dict
from xml.etree import ElementTree

TRIAL = "0"


def main() -> int:
    parser = argparse.ArgumentParser(prog="CMSRunAnalysis.sh")
    parser.add_argument("--jobId", required=True)
    job_id = parser.parse_args().jobId
    listed = [job for job in json.loads(Path("input_args.json").read_bytes()) if job["CRAB_Id"] == job_id]
    if not listed:
        parser.error(f"input_args.json has no job {job_id}")
    spec = {**listed[0]["job"], "id": job_id, "keep_outputs": True}
    task = json.loads(Path("task.json").read_bytes())
    # A local run must never overwrite the grid job's outputs.
    task["body"].update(stageout=None, transfer_outputs=True, max_returned_mb=sys.maxsize)
    if job_id == TRIAL:
        if "first_event" not in spec and task["body"]["cmssw"]:
            task["body"]["cmssw"]["events_per_lumi"] = None  # Only a generator's source has it.
        first, beyond = int(listed[0]["firstEvent"]), int(listed[0]["lastEvent"])
        spec.update(first_event=first, last_event=beyond - 1, events=beyond - first)
    report = _run_wrapper(task, spec)
    Path("jobReport.json").write_text(json.dumps(_as_crab_report(report, spec)))
    ending = f"Job {job_id} ended with code {report['exit_code']}. {report.get('message', '')}"
    sys.stdout.buffer.write(f"{ending}\nIts files are in outputs/ and logs/.\n".encode())
    return int(report["exit_code"] != 0)


def _run_wrapper(task: Dict[str, Any], spec: Dict[str, Any]) -> Dict[str, Any]:
    shutil.rmtree("logs", ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=Path.cwd()) as name:
        slot = Path(name)
        (slot / "task.json").write_bytes(_as_json(task))
        (slot / "jobs.json").write_bytes(_as_json({"format": task["format"], "body": [spec]}))
        (slot / "sandbox.tar.gz").symlink_to(Path("sandbox.tar.gz").absolute())
        wrapper = [sys.executable, str(Path("wrapper.pyz").absolute())]
        subprocess.run([*wrapper, spec["id"], "0", "0", "jobs.json"], cwd=slot, check=False)
        with zipfile.ZipFile(slot / f"result.{spec['id']}.0.zip") as result:
            result.extractall()
        report: Dict[str, Any] = json.loads((slot / f"report.{spec['id']}.0.json").read_bytes())
        return report


def _as_json(value: object) -> bytes:
    """Encode as UTF-8, which the wrapper passes on unchanged in any locale."""
    return json.dumps(value, ensure_ascii=False).encode()


def _as_crab_report(report: Dict[str, Any], spec: Dict[str, Any]) -> Dict[str, Any]:
    seconds = max(report["wall_s"], 0.001)
    events = report.get("events") or spec.get("events") or 1
    cpu = {"TotalJobTime": seconds, "AvgEventTime": seconds / events}
    # cmsRun's own figure leaves out its start-up.
    with suppress(OSError, ElementTree.ParseError, ValueError):
        for metric in ElementTree.parse("logs/FrameworkJobReport.xml").iterfind(
            ".//Metric[@Name='AvgEventTime']"
        ):
            cpu["AvgEventTime"] = float(metric.get("Value", "")) or cpu["AvgEventTime"]
    return {
        "exitCode": report["exit_code"],
        "exitMsg": report.get("message") or "OK",
        "steps": {"cmsRun": {"performance": {"cpu": cpu, "memory": {"PeakValueRss": report["memory_mb"]}}}},
    }


if __name__ == "__main__":
    sys.exit(main())
