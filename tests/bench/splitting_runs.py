"""One measurement for tests.bench.splitting, in a process of its own. Prints one line of JSON.

Usage: python -m tests.bench.splitting_runs {wmcore,splitter,path} FOLDER ALGORITHM UNITS_PER_JOB MAX_JOBS
"""

import hashlib
import json
import logging
import re
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.bench.splitting_dataset import SITES

GENERATED_EVENTS = 100_000_000
WMCORE_UNITS = {
    "FileBased": "files_per_job",
    "LumiBased": "lumis_per_job",
    "EventAwareLumiBased": "events_per_job",
    "EventBased": "events_per_job",
}


@contextmanager
def measured(figures):
    before, start, wall_start = _memory_mb("VmRSS"), time.process_time(), time.perf_counter()
    yield
    figures["cpu_s"], figures["wall_s"] = time.process_time() - start, time.perf_counter() - wall_start
    figures["peak_mb"] = _memory_mb("VmHWM")
    figures["added_mb"] = figures["peak_mb"] - before


def _memory_mb(name):
    # getrusage would count the parent's peak too.
    return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def _outcome(jobs):
    """`jobs` gives (files, lumis, first event) for each. The digest ignores their order."""
    lines = sorted(
        json.dumps([sorted(set(files)), sorted(lumis.items()), first]) for files, lumis, first in jobs
    )
    return {"jobs": len(lines), "digest": hashlib.sha256("\n".join(lines).encode()).hexdigest()}


def wmcore(folder, algorithm, units, _):
    """From parsed JSON to WMCore's jobs, with the parameters that CRAB gives it."""
    from WMCore.DataStructs.File import File
    from WMCore.DataStructs.Fileset import Fileset
    from WMCore.DataStructs.Run import Run
    from WMCore.DataStructs.Subscription import Subscription
    from WMCore.DataStructs.Workflow import Workflow
    from WMCore.JobSplitting.SplitterFactory import SplitterFactory

    from worker.model.lumis import tidy

    logging.disable(logging.WARNING)
    generates = algorithm == "EventBased"
    entries = [
        {"lfn": "MCFakeFile", "size": 0, "events": GENERATED_EVENTS, "sites": SITES, "lumis": {1: [1]}}
    ]
    mask, figures = {}, {}
    if not generates:
        entries, mask = (json.loads((folder / name).read_text()) for name in ("catalog.json", "mask.json"))
    __import__(f"WMCore.JobSplitting.{algorithm}")
    with measured(figures):
        files = set()
        for entry in entries:
            file = File(
                lfn=entry["lfn"], size=entry["size"], events=entry["events"], locations=entry["sites"]
            )
            file["first_event"] = int(generates)
            for run, lumis in entry["lumis"].items():
                file.addRun(Run(int(run), *lumis))
            files.add(file)
        subscription = Subscription(
            fileset=Fileset(name="input", files=files),
            workflow=Workflow(name="bench"),
            split_algo=algorithm,
            type="Production" if generates else "Processing",
        )
        groups = SplitterFactory()(subscription=subscription)(
            **{WMCORE_UNITS[algorithm]: units},
            runs=list(mask),
            lumis=[",".join(f"{first},{last}" for first, last in ranges) for ranges in mask.values()],
            events_per_lumi=100,
            halt_job_on_file_boundaries=False,
            splitOnRun=False,
            applyLumiCorrection=True,
        )
    return figures | _outcome(
        (
            [file["lfn"] for file in job["input_files"]],
            {int(run): tidy(map(tuple, ranges)) for run, ranges in job["mask"]["runAndLumis"].items()},
            job["mask"]["FirstEvent"],
        )
        for group in groups
        for job in group.getJobs()
    )


def _settings(max_jobs):
    from worker.reading import convert
    from worker.settings import Settings

    tables = {"collector": "collector.invalid", "sites": {"names": SITES}, "limits": {"max_jobs": max_jobs}}
    return convert(tables, Settings)


def _request(algorithm, units, **data):
    from worker.model.request import DataRequest, Payload, Submitter, TaskRequest

    return TaskRequest(
        name="260101_000000:tester_crab_bench",
        user=Submitter(name="tester"),
        payload=Payload(script="analyse.py", output_files=("out.root",)),
        data=DataRequest(splitting=algorithm, units_per_job=units, **data),
    )


def splitter(folder, algorithm, units, max_jobs):
    """From parsed JSON, in which lumis are single numbers, to our jobs."""
    import msgspec

    from plugins.data.local import Entry, as_files
    from worker.contracts.registry import SPLITTERS
    from worker.model.dataset import Dataset
    from worker.model.lumis import parse_mask
    from worker.services import Services

    plugin = Services(_settings(max_jobs), offline=True).plugin(SPLITTERS, algorithm)
    entries, mask, figures = [], "", {}
    if algorithm != "EventBased":
        entries = msgspec.json.decode((folder / "catalog.json").read_bytes(), type=list[Entry])
        mask = (folder / "mask.json").read_text()
    with measured(figures):
        data = {"lumi_mask": parse_mask(mask, "mask")} if mask else {"total_units": GENERATED_EVENTS}
        plan = plugin.split(_request(algorithm, units, **data), Dataset(files=as_files(entries))).plan
    return figures | _outcome((job.files, job.lumis, job.first_event) for job in plan.jobs)


def path(folder, algorithm, units, max_jobs):
    """From the two files on disk to the DAG bundle in the artifact store, through the real links."""
    from worker.errors import Refuse
    from worker.model.lumis import parse_mask
    from worker.planning import dry_run
    from worker.store.artifacts import FolderStore

    settings, figures = _settings(max_jobs), {}
    with tempfile.TemporaryDirectory() as store:
        artifacts = FolderStore(Path(store)).of("bench")
        # A worker has done its imports before a task comes.
        tiny = artifacts.put(b'[{"lfn": "a", "lumis": {"1": [1]}}]')
        dry_run(_request(algorithm, units, catalog=tiny), settings, artifacts)
        with measured(figures):
            mask = parse_mask((folder / "mask.json").read_text(), "mask")
            catalog = artifacts.put_file(folder / "catalog.json")
            try:
                context = dry_run(
                    _request(algorithm, units, catalog=catalog, lumi_mask=mask), settings, artifacts
                )
                figures |= {"jobs": context.round.size, "bundle": context.round.bundle}
            except Refuse as refusal:
                figures["refused"] = str(refusal)
    return figures


if __name__ == "__main__":
    what, folder, algorithm, units, max_jobs = sys.argv[1:]
    run = {"wmcore": wmcore, "splitter": splitter, "path": path}[what]
    print(json.dumps(run(Path(folder), algorithm, int(units), int(max_jobs))))
