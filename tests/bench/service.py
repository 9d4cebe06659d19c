"""The service beside the floor, on one real Redis and pool each, with the DAGs left idle."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from unittest.mock import patch

from celery import chain

from actions.following.poll import LookAtSchedds
from actions.recurring.reconcile import Reconcile
from tests.bench.parts import cpu_by_part, shares
from tests.bench.table import at_most, row
from tests.support.pool import ONE, RealPool
from tests.support.service import Service
from tests.support.waiting import eventually
from worker.client.submit import Checked, enqueue
from worker.client.view import task_json, view_of
from worker.condor.processes import Helper
from worker.model.base import replace
from worker.model.record import RoundState
from worker.model.states import Status
from worker.planning import read_task, scratch_artifacts
from worker.settings import Settings
from worker.settings.loading import merge
from worker.store.tasks import Write

SAMPLES = 60
LIVE_AT_ONE_SCHEDD = 2000
# HTCondor's own intervals, and room for every DAG.
POOL = """
SCHEDD_INTERVAL = 300
SCHEDD_MIN_INTERVAL = 5
PERIODIC_EXPR_INTERVAL = 60
UPDATE_INTERVAL = 300
NEGOTIATOR_INTERVAL = 60
MAX_RUNNING_SCHEDULER_JOBS_PER_OWNER = 100000
"""
USUAL = Settings()
SETTINGS = {
    "engine": {
        name: getattr(USUAL.engine, name)
        for name in ("processes", "reconcile_interval_s", "cleanup_interval_s")
    },
    "schedds": {
        "max_dags": 100_000,
        "look_interval_s": USUAL.schedds.look_interval_s,
        "collector_refresh_s": USUAL.schedds.collector_refresh_s,
    },
}


@contextmanager
def deployment(settings=None):
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = RealPool(Path(folder, "pool"), POOL)
        service = Service(Path(folder, "service"), pool, merge(SETTINGS, settings or {}))
        try:
            yield service
        finally:
            pool.stop()
            service.pool = None
            service.stop()


def median_ms(function, samples=SAMPLES):
    times = []
    for _ in range(samples):
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times) * 1000


class Floor:
    def __init__(self, service):
        home = service.settings.home_path
        home.mkdir()
        (home / "bootstrap.sh").write_text("#!/bin/sh\n")
        (home / "bundle.tar.gz").write_bytes(bytes(30_000))
        self._app = service.services.dispatcher.app
        self.submitted = 0
        self._spooled = service.services.redis.pubsub(ignore_subscribe_messages=True)
        self._spooled.subscribe("floor")
        service.start_worker("tests.bench.floor", wait=False)

    def seconds_for(self, count):
        started = time.time()
        for number in range(self.submitted, self.submitted + count):
            links = (
                self._app.signature(name, (number,), immutable=True) for name in ("empty", "empty", "bare")
            )
            chain(*links, app=self._app).apply_async()
        self.submitted += count
        return (
            max(float(message["data"]) for message in itertools.islice(self._spooled.listen(), count))
            - started
        )


class Product:
    def __init__(self, service, artifacts, folder):
        self._service = service
        self._request = read_task(
            service.task(jobs=100, Ads={"TestStayIdle": True}), service.settings, artifacts
        )
        self._files = list(folder.glob("*"))
        self._numbers = itertools.count()
        self.worker = service.start_worker()

    def seconds_for(self, count):
        """From the client's first write (the sandbox) to the last task's note that its DAG is spooled."""
        store = self._service.store
        started, names = time.time(), []
        for number in itertools.islice(self._numbers, count):
            request = replace(self._request, name=f"{self._request.name}_{number}")
            names.append(enqueue(self._service.services, Checked(request, self._files)).name)
        eventually(lambda: store.sizes(["tw:status:NEW", "tw:status:QUEUED"]) == [0, 0], timeout=900)
        records = store.get_many(names)
        assert {record.status for record in records} == {Status.SUBMITTED}
        return max(record.rounds[0].spooled_at for record in records) - started


def latencies_ms(*sides):
    """In turns, since a shared machine's speed drifts."""
    samples = [[side.seconds_for(1) for side in sides] for _ in range(SAMPLES)]
    return [statistics.median(seconds) * 1000 for seconds in zip(*samples, strict=True)]


def store_costs(service):
    services, store = service.services, service.store
    name = store.names(status="SUBMITTED", limit=1)[0]
    return {
        "status": median_ms(lambda: task_json(view_of(services, name))),
        "list": median_ms(lambda: store.get_many(store.names(limit=50))),
        "reconciler": median_ms(lambda: Reconcile().run(services, "")),
    }


def a_look(service):
    """Return its time in ms, its calls to the schedd and the records that it reads."""
    # The newest DAGs have yet to change: the schedd takes a few seconds to release them after their spool.
    eventually(lambda: not service.pool.queue("JobStatus != 1", ["ClusterId"], [ONE]))
    look = partial(LookAtSchedds().run, service.services, ONE)
    look()
    with (
        patch.object(Helper, "call", autospec=True, side_effect=Helper.call) as calls,
        patch.object(service.store, "_loaded", wraps=service.store._loaded) as reads,
    ):
        return median_ms(look, 3), calls.call_count // 3, reads.call_count // 3


def store_ended_copies(service, total):
    """Copies of a real record, marked as ended, with their requests and jobs."""
    store = service.store
    record, nodes = store.snapshot(store.names(limit=1)[0])
    request = store.request(record.name)
    ended = replace(record.with_round(0, state=RoundState.ENDED), status=Status.COMPLETED, step=None)
    for number in range(total - len(store.names())):
        copy = replace(ended, name=f"{record.name}_old{number}", created=record.created - 86400 + number)
        store.create(Write(copy, nodes, request))


def commands_ms(service, *commands):
    """Medians for these arguments of Python, in turns."""
    run = partial(subprocess.run, env=service.env, check=True, capture_output=True)
    samples = [[median_ms(partial(run, [sys.executable, *one]), 1) for one in commands] for _ in range(25)]
    return map(statistics.median, zip(*samples, strict=True))


def with_a_full_store(service, product, floor, empty, stored):
    while len(service.store.watched(ONE)) < LIVE_AT_ONE_SCHEDD:
        product.seconds_for(500)
    store_ended_copies(service, stored)
    eventually(lambda: not service.services.redis.info("persistence")["aof_rewrite_in_progress"])
    live = len(service.store.names(status="SUBMITTED"))
    for what, full in {"submission": latencies_ms(product)[0], **store_costs(service)}.items():
        row(f"{what}, {live} live of {stored} / 100", full, empty[what], "ms", at_most(2))
    floor.seconds_for(max(live - floor.submitted, 1))
    row("submission / the floor, with queues as full", *latencies_ms(product, floor), "ms")
    look_ms, calls, reads = a_look(service)
    print(
        f"A poll of a schedd with {len(service.store.watched(ONE))} unchanged tasks: {look_ms:.0f} ms, "
        f"{calls} calls, {reads} records read"
    )
    status = ("-m", "worker", "status", service.store.names(limit=1)[0])
    times = commands_ms(service, status, ("-c", "import redis"))
    row("`taskworker status` / `import redis`", *times, "ms", at_most(1.5))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--burst", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=30_000, help="0 leaves out the full store")
    arguments = parser.parse_args()
    burst = arguments.burst

    with deployment() as below, deployment() as service, scratch_artifacts() as (artifacts, folder):
        floor, product = Floor(below), Product(service, artifacts, folder)
        floor.seconds_for(40), product.seconds_for(40)
        floor_ms, our_ms = latencies_ms(floor, product)
        empty = {"submission": our_ms, **store_costs(service)}
        row("Enqueue to spooled, median / floor", our_ms, floor_ms, "ms")
        before = cpu_by_part(below)
        floor_rate = burst / floor.seconds_for(burst)
        floor_cpu, before = shares(cpu_by_part(below), before, burst), cpu_by_part(service)
        rate = burst / product.seconds_for(burst)
        row(f"Burst of {burst} / floor", rate, floor_rate, "tasks/s")
        print(f"    CPU ms for each task: {shares(cpu_by_part(service), before, burst)}")
        print(f"    and the floor's: {floor_cpu}")
        if arguments.stored:
            with_a_full_store(service, product, floor, empty, arguments.stored)


if __name__ == "__main__":
    main()
