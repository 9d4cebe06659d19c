"""One task of 10,000 real jobs to its end, with a small task beside it every half minute."""

import argparse
import statistics
import subprocess
import time
from collections import Counter
from contextlib import suppress

import psutil

from tests.bench.parts import cpu_by_part, shares, worker_processes
from tests.bench.running import deployment
from worker.api import Client, Status
from worker.model.request import Submitter

SCRIPT, OUTPUT = "echo $1 >out.txt", {"outputFiles": ["out.txt"]}
SMALL_EVERY_S = 30


def submit_small(service):
    return service.submit(service.task(SCRIPT, jobs=2, JobType=OUTPUT), user=Submitter(name="other"))


def times_of(service, names):
    """Return the median and the longest time to a spooled DAG, and to the end."""
    records = [service.until(name, lambda record: record.ended, timeout=3600) for name in names]
    assert {record.status for record in records} == {Status.COMPLETED}
    spooled = [record.rounds[0].spooled_at - record.created for record in records]
    ended = [record.events[-1].time - record.created for record in records]
    return "; ".join(
        f"{what} after {statistics.median(times):.2f} s, at worst {max(times):.2f}"
        for what, times in (("spooled", spooled), ("ended", ended))
    )


def memory_mb(service):
    """Pages that processes share are divided among them. Of DAGMan and the shadows, the largest counts."""
    sizes = Counter()

    def size(process):
        with suppress(psutil.Error):  # it has just ended
            return process.memory_full_info().pss / 2**20
        return 0

    sizes["Redis"] = size(psutil.Process(service.redis.process.pid))
    with suppress(psutil.Error):
        sizes["the worker"] = sum(size(process) for _, process in worker_processes(service.workers[0]))
    for daemon in ("dagman", "shadow"):
        sizes[f"a {daemon}"] = max(map(size, service.pool.processes(f"condor_{daemon}")), default=0)
    return sizes


def kb_on_disk(folder):
    return int(subprocess.run(["du", "-sk", folder], capture_output=True, text=True).stdout.split()[0])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    jobs = parser.parse_args().jobs
    with deployment() as service:
        alone = [service.wait(submit_small(service))["name"] for _ in range(3)]
        print(f"A small task alone: {times_of(service, alone)}", flush=True)
        redis, at_rest, cpu = service.services.redis, memory_mb(service), cpu_by_part(service)
        peak, small, before, spool_kb = Counter(at_rest), [], redis.info(), 0
        name = service.submit(service.task(SCRIPT, jobs=jobs, JobType=OUTPUT))
        while not (record := service.store.get(name)).ended:
            peak |= memory_mb(service)
            if record.counts.get("finished", 0) > 0.99 * jobs:
                spool_kb = spool_kb or kb_on_disk(service.pool.folder / f"spool/{record.rounds[0].cluster}")
            if time.time() > record.created + SMALL_EVERY_S * (len(small) + 1):
                small.append(submit_small(service))
                print(dict(record.counts), flush=True)
            time.sleep(2)
        after = redis.info()
        print(f"{jobs} jobs: {record.status} after {record.events[-1].time - record.created:.0f} s")
        print(f"{len(small)} small tasks beside it: {times_of(service, small)}")
        print(f"CPU ms for each job: {shares(cpu_by_part(service), cpu, jobs)}")
        for what in ("total_net_input_bytes", "total_net_output_bytes", "used_memory"):
            print(f"Redis's {what}, for each job: {(after[what] - before[what]) / jobs:.0f}")
        stored_kb = kb_on_disk(service.services.artifacts.root / name)
        print(f"kB on disk for each job: {stored_kb / jobs:.1f} of artifacts, {spool_kb / jobs:.1f} of spool")
        for part, size in peak.items():
            print(f"Memory of {part}: {at_rest[part]:.0f} MB before, {size:.0f} MB at its peak")
        with Client(service.settings) as client:
            files = client.fetch(name, service.folder / "outputs").files
        assert sorted(int(file.read_text()) for file in files) == list(range(1, jobs + 1))
        runs = Counter(
            ad["CRAB_Id"]
            for ad in service.pool.ever(f'CRAB_ReqName =?= "{name}" && CRAB_DAGType =?= "Job"', ["CRAB_Id"])
        )
        print(f"All {len(files)} outputs fetched. The schedd ran {runs.total()} jobs, {len(runs)} different.")


if __name__ == "__main__":
    main()
