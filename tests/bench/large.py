"""Tasks of 10,000 and of 100,000 real, packed jobs to their end, with small tasks beside them."""

import argparse
import statistics
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.bench.parts import cpu_by_part, shares, worker_processes
from tests.bench.running import deployment
from tests.bench.sizes import command_seconds, compare_commands, fresh_task
from tests.bench.table import at_most, row
from worker.api import Client, Status
from worker.condor.dags import PACKED_JOBS, jobs_in

SCRIPT, OUTPUT = "echo $1 >out.txt", {"outputFiles": ["out.txt"]}
SMALL_EVERY_S = 60
SAMPLE_S = 0.5


def memory_mb(processes):
    """Pages that processes share are divided among them."""
    size = 0
    with suppress(psutil.Error):  # one has just ended
        for process in processes:
            size += process.memory_full_info().pss / 2**20
    return size


def worker_mb(service):
    return memory_mb(process for _, process in worker_processes(service.workers[0]))


def kb_on_disk(folder):
    return int(subprocess.run(["du", "-sk", folder], capture_output=True, text=True).stdout.split()[0])


def run(service, jobs, per_slot):
    """Return the task's last record, the worker's peak memory, and the user's small tasks beside it."""
    name = service.submit(service.task(SCRIPT, jobs=jobs, JobType=OUTPUT | {"jobsPerSlot": per_slot}))
    peak_mb, small = 0, []
    while not (record := service.store.get(name)).ended:
        peak_mb = max(peak_mb, worker_mb(service))
        if time.time() > record.created + SMALL_EVERY_S * (len(small) + 0.25):
            small.append(service.submit(service.task(SCRIPT, jobs=2, JobType=OUTPUT)))
            print(f"    {record.counts}", flush=True)
        time.sleep(SAMPLE_S)
    assert record.status is Status.COMPLETED, record.failure
    return record, max(peak_mb, worker_mb(service)), small


def check(service, name, jobs):
    with Client(service.settings) as client:
        files = client.fetch(name, service.folder / "outputs").files
    assert sorted(int(file.read_text()) for file in files) == list(range(1, jobs + 1))
    of_task = f'CRAB_ReqName =?= "{name}" && CRAB_DAGType =?= "Job"'
    runs = Counter()
    for ad in service.pool.ever(of_task, ["CRAB_Id", PACKED_JOBS, "NumJobStarts"]):
        runs.update(jobs_in(ad) * ad["NumJobStarts"])
    assert runs == Counter(map(str, range(1, jobs + 1))), runs.most_common(5)
    print(f"    All {len(files):,} outputs were fetched, and the schedd ran each job once.")


def measure(jobs, per_slot, round_jobs):
    with deployment(limits={"max_round_jobs": round_jobs}) as service:
        service.wait(service.submit(service.task(SCRIPT, JobType=OUTPUT)))
        redis, cpu = service.services.redis, cpu_by_part(service)
        print(f"{jobs:,} jobs, {per_slot} to a slot. The worker has {worker_mb(service):.0f} MB.", flush=True)
        before = redis.info()["used_memory"]
        record, peak_mb, small = run(service, jobs, per_slot)
        seconds, in_redis = record.events[-1].time - record.created, redis.info()["used_memory"] - before
        print(f"    {record.status} after {seconds:.0f} s, in {len(record.rounds)} round(s)")
        print(f"    CPU ms for each job: {shares(cpu_by_part(service), cpu, jobs)}")
        print(f"    kB of artifacts for each job: {kb_on_disk(service.services.artifacts.root) / jobs:.1f}")
        if beside := [service.until(name, lambda record: record.ended) for name in small]:
            assert {one.status for one in beside} == {Status.COMPLETED}
            times = [one.events[-1].time - one.created for one in beside]
            print(
                f"    {len(times)} of the user's small tasks ended after {statistics.median(times):.0f} s, "
                f"at worst {max(times):.0f}"
            )
        check(service, record.name, jobs)
        service.kill_worker(service.workers.pop())
        commands = command_seconds(service, record.name, fresh_task(service, jobs))
        return seconds / jobs * 1000, in_redis / jobs, peak_mb, commands


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "jobs", type=int, nargs="*", default=[1000, 10_000, 100_000], help="three; a DAG has the second"
    )
    parser.add_argument("--jobs-per-slot", type=int, default=100)
    arguments = parser.parse_args()
    least, middle, most = arguments.jobs
    found = {jobs: measure(jobs, arguments.jobs_per_slot, middle) for jobs in arguments.jobs}
    rows = (
        ("Time for each job", "ms", 1.2),
        ("Redis for each job", "bytes", 1.2),
        ("Worker's peak", "MB", 1.5),
    )
    for at, (what, unit, limit) in enumerate(rows):
        row(f"{what}, {most:,} / {middle:,}", found[most][at], found[middle][at], unit, at_most(limit))
    compare_commands(found[least][3], least, found[most][3], most)


if __name__ == "__main__":
    main()
