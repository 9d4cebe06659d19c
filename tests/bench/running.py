"""Tasks of real, empty jobs, beside a bare DAG of the same script on the same pool."""

import argparse
import re
import subprocess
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
from worker.stack.daemons import system_with_daemons
from worker.stack.local import LOCAL_POOL_SETTINGS
from worker.stack.node import ShownPaths, node_for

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
    """The pool is that of `taskworker run`."""
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = RealPool(Path(folder, "pool"), node=node_for(ShownPaths(), USUAL))
        engine = {name: getattr(USUAL.engine, name) for name in ("processes", "cleanup_interval_s")}
        schedds = LOCAL_POOL_SETTINGS["schedds"] | {"weights": {ONE: 1}}
        service = Service(Path(folder, "service"), pool, {"engine": engine, "schedds": schedds})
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
    """Also return the CPU time of all that DAGMan, and bootstrap.sh before it, have started."""
    name, scripts_s = service.submit(service.task(jobs=jobs)), 0
    dagman = eventually(lambda: service.pool.processes("condor_dagman"))[0]
    with suppress(psutil.NoSuchProcess):
        while True:
            times = dagman.cpu_times()
            scripts_s = times.children_user + times.children_system
            time.sleep(0.1)
    record = service.until(name, lambda record: record.ended, timeout=3600)
    assert record.counts == {"finished": jobs}, record
    return record.updated - record.created, scripts_s


def empty_python_ms():
    """The CPU time in which the pool's Python starts and ends."""
    loop = "for n in $(seq 100); do /usr/bin/env python3 -IS -c ''; done; times"
    sandbox = ["bwrap", "--unshare-user", "--ro-bind", str(system_with_daemons()), "/"]
    told = subprocess.run([*sandbox, "/bin/bash", "-c", loop], capture_output=True, text=True, check=True)
    return sum(map(float, re.findall(r"m([\d.]+)s", told.stdout)[2:])) * 10


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="*", default=[200, 1000])
    for jobs in parser.parse_args().jobs:
        # Each on a new pool, since a slot that one has claimed would spare the other its matching.
        with deployment() as service:
            before = cpu_by_part(service)
            bare = bare_seconds(service.pool, jobs)
            bare_cpu = shares(cpu_by_part(service), before, jobs)
        with deployment() as service:
            before = cpu_by_part(service)
            ours, scripts_s = our_seconds(service, jobs)
            our_cpu = shares(cpu_by_part(service), before, jobs)
        row(f"{jobs} jobs / a bare DAG", ours, bare, "s", at_most(1.5))
        print(f"    CPU ms for each job, ours: {our_cpu}\n    and the bare DAG's: {bare_cpu}")
    scripts_ms, empty_ms = scripts_s / jobs * 1000, empty_python_ms()
    row("Our scripts on the schedd, a job / the target", scripts_ms, 15, "CPU ms", at_most(1))
    print(f"    That is {scripts_ms / empty_ms:.2f} times the start of an empty Python, {empty_ms:.1f} ms")


if __name__ == "__main__":
    main()
