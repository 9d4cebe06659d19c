"""Tasks of real, empty jobs, beside a bare DAG of the same script on the same pool."""

import argparse
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.bench.parts import cpu_by_part, shares
from tests.bench.table import at_most, row
from tests.support.pool import ONE, RealPool
from tests.support.service import Service
from tests.support.waiting import eventually
from worker.settings import Settings
from worker.stack.local import LOCAL_POOL_SETTINGS
from worker.stack.node import ShownPaths, node_for

USUAL = Settings()
PER_SLOT = 25
NODE = """executable = job.sh
request_memory = 200
should_transfer_files = YES
transfer_output_files = ""
queue
"""
DAGMAN = """#!/bin/sh
export _CONDOR_DAGMAN_LOG=dagman.out _CONDOR_DAGMAN_USE_STRICT=0
exec condor_dagman -f -l . -Dag bare.dag -Lockfile bare.lock -AutoRescue 0 -Suppress_notification \\
    -Dagman /usr/bin/condor_dagman -CsdVersion "$(condor_version | head -n 1)"
"""


@contextmanager
def deployment(**settings):
    """The pool is that of `taskworker run`."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = RealPool(Path(folder, "pool"), node=node_for(ShownPaths(), USUAL))
        engine = {name: getattr(USUAL.engine, name) for name in ("processes", "cleanup_interval_s")}
        schedds = LOCAL_POOL_SETTINGS["schedds"] | {"weights": {ONE: 1}}
        service = Service(Path(folder, "service"), pool, {"engine": engine, "schedds": schedds, **settings})
        try:
            service.start_worker()
            yield service
        finally:
            service.stop()
            pool.stop()


def bare_seconds(service, jobs):
    pool = service.pool
    folder = Path(tempfile.mkdtemp(dir=pool.folder))
    files = {"job.sh": "#!/bin/bash\ntrue\n", "run.sh": DAGMAN, "node.submit": NODE}
    files["bare.dag"] = "".join(f"JOB J{number} node.submit\n" for number in range(jobs))
    for name, text in files.items():
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    inside = f"/pool/{folder.name}"
    description = f"""universe = scheduler
        executable = /bin/sh
        arguments = {inside}/run.sh
        transfer_executable = false
        remote_initialdir = {inside}
        MY.Iwd = "{inside}"
        environment = "PATH=/usr/bin:/usr/sbin CONDOR_ID=$(Cluster).0"
        MY.Requirements = true
        """
    started = time.time()
    cluster = pool.submit(ONE, description)
    log = folder / "dagman.out"
    eventually(lambda: log.exists() and b"EXITING WITH STATUS" in log.read_bytes()[-500:], timeout=3600)
    seconds = log.stat().st_mtime - started
    assert len(pool.ever(f"DAGManJobId =?= {cluster} && ExitCode =?= 0", ["ClusterId"], [ONE])) == jobs
    return seconds


def our_seconds(service, jobs):
    """Also print the CPU time of all that DAGMan, and bootstrap.sh before it, have started."""
    name, scripts_s = service.submit(service.task(jobs=jobs)), 0
    dagman = eventually(lambda: service.pool.processes("condor_dagman"))[0]
    with suppress(psutil.NoSuchProcess):
        while True:
            times = dagman.cpu_times()
            scripts_s = times.children_user + times.children_system
            time.sleep(0.1)
    record = service.until(name, lambda record: record.ended, timeout=3600)
    assert record.counts == {"finished": jobs}, record
    row("Our scripts on the schedd, a job / the target", scripts_s / jobs * 1000, 15, "CPU ms", at_most(1))
    return record.updated - record.created


def packed_seconds(service, jobs):
    """Each job has an output."""
    job_type = {"jobsPerSlot": PER_SLOT, "outputFiles": ["out.txt"]}
    name = service.submit(service.task('echo "$1" >out.txt', jobs, JobType=job_type))
    record = service.until(name, lambda record: record.ended, timeout=3600)
    assert (record.status, record.counts, len(record.rounds)) == ("COMPLETED", {"finished": jobs}, 1), record
    return record.updated - record.created


def measured(run, jobs):
    """Return the seconds. Each run has a new pool, since a claimed slot would spare the next its matching."""
    with deployment() as service:
        before = cpu_by_part(service)
        seconds = run(service, jobs)
        cpu = shares(cpu_by_part(service), before, jobs)
    print(f"    {run.__name__}: {seconds:.1f} for {jobs} jobs. CPU ms for each: {cpu}", flush=True)
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="*")
    parser.add_argument("--only", choices=["ours", "bare"], help="run one side, and give no ratio")
    parser.add_argument("--packed", type=int, nargs="*", help=f"sizes to run with {PER_SLOT} jobs to a slot")
    arguments = parser.parse_args()
    if not arguments.jobs and arguments.packed is None:
        arguments.jobs, arguments.packed = [200, 1000], [2000]
    for jobs in arguments.packed or ():
        bare = arguments.only != "ours" and measured(bare_seconds, jobs)
        ours = arguments.only != "bare" and measured(packed_seconds, jobs)
        if not arguments.only:
            row(f"{jobs} jobs, {PER_SLOT} to a slot / a bare DAG", ours, bare, "s", at_most(0.2))
    for jobs in arguments.jobs:
        bare = arguments.only != "ours" and measured(bare_seconds, jobs)
        ours = arguments.only != "bare" and measured(our_seconds, jobs)
        if not arguments.only:
            row(f"{jobs} jobs / a bare DAG", ours, bare, "s", at_most(1.5))


if __name__ == "__main__":
    main()
