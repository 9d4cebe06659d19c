"""`taskworker submit` and `status` of a campaign of 200 samples, beside those of a campaign of one."""

import argparse
import statistics
import subprocess
import sys
import time
from types import SimpleNamespace

from tests.bench.service import deployment
from tests.bench.table import at_most, row
from tests.support.campaigns import start, write_campaign
from tests.support.desk import Desk
from tests.support.waiting import eventually
from worker.api import Client, JobState

JOBS = 100
STATES = [JobState.FINISHED] * 40 + [8021] * 25 + [JobState.RUNNING] * 20 + [JobState.IDLE] * 15
"""`status` reads the most of a sample that is running and has failed jobs."""


def seconds(service, *arguments):
    command, started = [sys.executable, "-m", "worker", *map(str, arguments)], time.perf_counter()
    subprocess.run(command, env=service.env, check=True, capture_output=True)
    return time.perf_counter() - started


def campaign(service, name, samples):
    folder = service.folder / "analysis"
    return write_campaign(folder, [f"s{n}" for n in range(samples)], name, JOBS, Ads={"TestStayIdle": True})


def submitting(service, name, samples):
    """The worker turns the samples into DAGs meanwhile. It is idle again before the next measure."""
    took, store = seconds(service, "submit", campaign(service, name, samples)), service.store
    eventually(lambda: store.sizes(["tw:status:NEW", "tw:status:QUEUED"]) == [0, 0], timeout=900)
    assert [sample.status for sample in Client(service.settings).status(name).samples.values()] == [
        "SUBMITTED"
    ] * samples
    return took


def running(service, name, samples):
    """With no worker alive, give each sample jobs in all states."""
    client = Client(service.settings, warn=str)
    desk = SimpleNamespace(store=service.store, services=service.services)
    desk.planned = lambda task: Desk.planned(desk, task)
    for sample in client.status(client.submit(campaign(service, name, samples))).samples.values():
        start(desk, sample.task, STATES, for_s=3600)
    return name


def medians(measure, repeats):
    """In turns, since a shared machine's speed drifts."""
    return map(statistics.median, zip(*map(measure, range(repeats)), strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    sizes, repeats = (arguments.samples, 1), arguments.repeats
    with deployment() as service:
        worker = service.start_worker()
        submitting(service, "first", 1)
        took = medians(lambda n: [submitting(service, f"new{n}of{size}", size) for size in sizes], repeats)
        row(f"`submit` of {sizes[0]} samples / 1", *took, "s", at_most(20))
        service.kill_worker(worker)
        names = [running(service, f"running{size}", size) for size in sizes]
        took = medians(lambda _: [seconds(service, "status", name) for name in names], 5 * repeats)
        row(f"`status` of {sizes[0]} samples / 1", *took, "s", at_most(3))


if __name__ == "__main__":
    main()
