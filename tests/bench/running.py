"""Tasks of real, empty jobs, beside a bare DAG of the same script on the same pool."""

import argparse
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import psutil

from tests.bench.service import row
from tests.support.pool import ONE, RealPool
from tests.support.service import Service
from tests.support.waiting import eventually
from worker.settings import Settings

USUAL = Settings()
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
def deployment():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = RealPool(Path(folder, "pool"))
        engine = {name: getattr(USUAL.engine, name) for name in ("processes", "cleanup_interval_s")}
        service = Service(Path(folder, "service"), pool, {"engine": engine, "schedds": {"weights": {ONE: 1}}})
        try:
            service.start_worker()
            yield service
        finally:
            service.stop()
            pool.stop()


def bare_seconds(pool, jobs):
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
    name = service.submit(service.task(jobs=jobs))
    record = service.until(name, lambda record: record.ended, timeout=3600)
    assert record.counts == {"finished": jobs}, record
    return record.updated - record.created


def busy_s():
    times = psutil.cpu_times()
    return times.user + times.system


def measured(function, *arguments):
    before = busy_s()
    return function(*arguments), busy_s() - before


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="*", default=[200, 1000])
    sizes = parser.parse_args().jobs
    for jobs in sizes:
        # Each on a new pool, since a slot that one has claimed would spare the other its matching.
        with deployment() as service:
            bare, bare_cpu = measured(bare_seconds, service.pool, jobs)
        with deployment() as service:
            ours, our_cpu = measured(our_seconds, service, jobs)
        row(f"{jobs} jobs / a bare DAG", ours, bare, "s", "at most 1.5", lambda x: x <= 1.5)
        print(f"    CPU for each job: {our_cpu / jobs * 1000:.0f} / {bare_cpu / jobs * 1000:.0f} ms")


if __name__ == "__main__":
    main()
