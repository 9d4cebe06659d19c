"""The service beside the floor, on one real Redis and pool each, with the DAGs left idle."""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from celery import chain

from actions.recurring.look import LookAtSchedds
from actions.recurring.reconcile import Reconcile
from tests.support.pool import ONE, RealPool
from tests.support.service import Service
from tests.support.waiting import eventually
from worker.cli.submit import Checked, enqueue
from worker.cli.views import task_json, view_of
from worker.condor.processes import Helper
from worker.model.base import replace
from worker.model.record import RoundState
from worker.model.states import Status
from worker.planning import read_task, scratch_artifacts
from worker.settings import Settings
from worker.store.tasks import Write

SAMPLES = 60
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
def deployment():
    with tempfile.TemporaryDirectory(prefix="bench-") as folder:
        pool = RealPool(Path(folder, "pool"), POOL)
        service = Service(Path(folder, "service"), pool, SETTINGS)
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
        self._numbers = itertools.count()
        self._spooled = service.services.redis.pubsub(ignore_subscribe_messages=True)
        self._spooled.subscribe("floor")
        service.start_worker("tests.bench.floor", wait=False)

    def seconds_for(self, count):
        started = time.time()
        for number in itertools.islice(self._numbers, count):
            links = (
                self._app.signature(name, (number,), immutable=True) for name in ("empty", "empty", "bare")
            )
            chain(*links, app=self._app).apply_async()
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


def latency_ms(side):
    return statistics.median(side.seconds_for(1) for _ in range(SAMPLES)) * 1000


def store_costs(service):
    services, store = service.services, service.store
    name = store.names(status="SUBMITTED", limit=1)[0]
    return {
        "status": median_ms(lambda: task_json(view_of(services, name))),
        "list": median_ms(lambda: store.get_many(store.names(limit=50))),
        "reconciler": median_ms(lambda: Reconcile().run(services, "")),
    }


def calls_in_a_look(service):
    calls, unpatched = [], Helper.call
    Helper.call = lambda helper, name, *rest: calls.append(name) or unpatched(helper, name, *rest)
    try:
        return median_ms(lambda: LookAtSchedds().run(service.services, ONE), 3), len(calls) // 3
    finally:
        Helper.call = unpatched


def store_ended_copies(service, total):
    """Copies of a real record, marked as ended, with their requests and jobs."""
    store = service.store
    record, nodes = store.snapshot(store.names(limit=1)[0])
    request = store.request(record.name)
    ended = replace(record.with_round(0, state=RoundState.ENDED), status=Status.COMPLETED, step=None)
    for number in range(total - len(store.names())):
        copy = replace(ended, name=f"{record.name}_old{number}", created=record.created - 86400 + number)
        store.create(Write(copy, nodes, request))


def row(what, ours, baseline, unit, target, meets):
    verdict = "met" if meets(ours / baseline) else "MISSED"
    print(
        f"{what:<44}{ours:>9.2f} /{baseline:>8.2f} {unit:<8}= {ours / baseline:5.2f}x  {target}: {verdict}",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--burst", type=int, default=1000)
    parser.add_argument("--stored", type=int, default=30_000)
    arguments = parser.parse_args()
    burst = arguments.burst

    with deployment() as service:
        floor = Floor(service)
        floor.seconds_for(40)
        floor_ms, floor_rate = latency_ms(floor), burst / floor.seconds_for(burst)

    with deployment() as service, scratch_artifacts() as (artifacts, folder):
        product = Product(service, artifacts, folder)
        product.seconds_for(40)
        empty = {"submission": latency_ms(product), **store_costs(service)}
        row(
            "Enqueue to spooled, median / floor",
            empty["submission"],
            floor_ms,
            "ms",
            "at most 4",
            lambda x: x <= 4,
        )
        few_ms, few_calls = calls_in_a_look(service)
        rate = burst / product.seconds_for(burst)
        row(f"Burst of {burst} / floor", rate, floor_rate, "tasks/s", "at least 0.25", lambda x: x >= 0.25)
        product.seconds_for(burst)
        store_ended_copies(service, arguments.stored)
        eventually(lambda: not service.services.redis.info("persistence")["aof_rewrite_in_progress"])
        live = len(service.store.names(status="SUBMITTED"))
        full = {"submission": latency_ms(product), **store_costs(service)}
        for what in full:
            row(
                f"{what}, {live} live of {arguments.stored} / 100",
                full[what],
                empty[what],
                "ms",
                "at most 2",
                lambda x: x <= 2,
            )
        many_ms, many_calls = calls_in_a_look(service)
        print(
            f"A look at a schedd: {few_calls} calls in {few_ms:.0f} ms with 100 tasks, "
            f"{many_calls} in {many_ms:.0f} ms with {live}"
        )

        def run(*command):
            return median_ms(
                lambda: subprocess.run(
                    [sys.executable, *command], env=service.env, check=True, capture_output=True
                ),
                15,
            )

        status_ms = run("-m", "worker", "status", service.store.names(limit=1)[0])
        import_ms = run("-c", "import redis")
        print(
            f"`taskworker status`: {status_ms:.0f} ms, {status_ms / import_ms:.2f}x "
            f"`python -c 'import redis'` ({import_ms:.0f} ms); target about 300 ms"
        )


if __name__ == "__main__":
    main()
