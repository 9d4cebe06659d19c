"""What commands, a task's page and a poll cost for a task of 100,000 jobs, beside one of 1,000. No pool.

The task is split by the real action, and its jobs' ends and reports are then written to the stores.
"""

import argparse
import hashlib
import json
import multiprocessing
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace

import psutil

from tests.bench.table import at_most, row
from tests.histories.__main__ import own_redis
from tests.histories.world import World
from tests.support.service import Service
from worker.api import Attempt, JobState, RoundState, Status, replace
from worker.contracts.storage import Write
from worker.engine import steps
from worker.engine.runner import run_step
from worker.logs import configure
from worker.model.history import summed_up
from worker.monitoring.pages.task import JobFilter, task_details
from worker.services import Services

PAGE, POLL, PACKED, END = "The task's page", "A poll", "A poll of packs", "The last step"
STAY_ALIKE = ("status", PAGE, POLL, PACKED)


def step(settings, name):
    """Run the step that is due. Return its CPU time, and the MB by which its process has grown."""
    configure("WARNING")
    services, before = Services(settings, in_worker=True), psutil.Process().memory_info().rss
    services.dispatcher.publish(services.store.require(name))
    due, started = services.store.require(name).step, time.process_time()
    outcome = run_step(services, due.actions[0], name, due.turn)
    assert not outcome.error, outcome
    return time.process_time() - started, resource.getrusage(0).ru_maxrss / 1024 - before / 2**20


def step_apart(service, name):
    with multiprocessing.get_context("forkserver").Pool(1) as process:
        return process.apply(step, (service.settings, name))


def fresh_task(service, jobs):
    """Return a task that has just been split. No worker may be running."""
    name = service.submit(service.task(jobs=jobs, JobType={"outputFiles": ["out.txt"]}))
    while not service.store.require(name).rounds:
        step(service.settings, name)
    return name


def finish(service, name):
    folder = service.services.artifacts.root / name

    def finished(job_id, node):
        report = json.dumps({"returned": [{"name": f"out_{job_id}.txt", "size": 2, "adler32": "0" * 8}]})
        (folder / (ref := hashlib.sha256(report.encode()).hexdigest())).write_text(report)
        used = {"wall_s": 1.5, "cpu_user_s": 1.2, "memory_mb": 20, "started": 1.8e9, "ended": 1.8e9 + 2}
        attempt = Attempt(retry=0, exit_code=0, site="T2_XX_Small", report=ref, result=ref, **used)
        return replace(node, state=JobState.FINISHED, attempts=(attempt,), site=attempt.site)

    for round_ in service.store.require(name).rounds:
        number = round_.number
        nodes = {i: finished(i, node) for i, node in service.store.nodes(name, [number])[number].items()}
        ended = summed_up(replace(round_, state=RoundState.ENDED, token="t"), nodes)

        def change(record, ended=ended, nodes=nodes):
            rounds = tuple(ended if one.number == ended.number else one for one in record.rounds)
            record = steps.follow(replace(record, rounds=rounds, status=Status.SUBMITTED), service.settings)
            return Write(record, {ended.number: nodes}, corrects=True)

        service.store.update(name, change)


def command_seconds(service, completed, running):
    """CPU times. Those of commands include the start of Python."""

    def typed(*words):
        before = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
        command = [sys.executable, "-m", "worker", *words]
        subprocess.run(command, env=service.env, cwd=service.folder, capture_output=True, check=True)
        return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before

    def page():
        started = time.process_time()
        task_details(service.services, completed, JobFilter(), 1, all_causes=False)
        return time.process_time() - started

    return {
        "status": min(typed("status", completed) for _ in range(3)),
        PAGE: min(page() for _ in range(3)),
        **{word: typed(word, completed) for word in ("report", "outputs")},
        "kill": typed("kill", running),
    }


def compare_commands(small, few, large, many):
    for what, seconds in large.items():
        limit = 2 if what in STAY_ALIKE else many / few
        row(f"{what}, {many:,} / {few:,}", seconds * 1000, small[what] * 1000, "CPU ms", at_most(limit))


def poll_seconds(server, jobs, per_slot):
    """The worker's CPU time for a poll after one node's end, with at most 1,000 nodes in the queue.

    The schedd is the model of tests/histories, whose own time is not counted.
    """
    world = World(server, max_live_rounds=3)
    try:
        world.submit(["slow-ok"] * jobs, "north", generates=True, per_slot=per_slot)
        world.serve()
        for dag in world.dags:
            for node in dag.nodes[1000 // len(world.dags) :]:
                node.state = "not yet"
        for _ in range(2):
            world.work(30)
        schedd, times = world.schedds["north"], []
        for node in world.dags[0].nodes[:5]:
            for _ in range(per_slot):
                node.job.end()
            for move in (*node.moves(), *node.job.moves()):
                move()
            times.append(_without_queries(schedd, lambda: world.recur("LookAtSchedds")))
        return statistics.median(times)
    finally:
        world.close()


def _without_queries(schedd, do):
    answer, spent = schedd.on_query, []

    def timed(*arguments):
        started, ads = time.process_time(), answer(*arguments)
        spent.append(time.process_time() - started)
        return ads

    schedd.on_query, started = timed, time.process_time()
    do()
    del schedd.on_query
    return time.process_time() - started - sum(spent)


def measure(jobs):
    with tempfile.TemporaryDirectory(prefix="bench-", dir="/dev/shm") as folder:
        service = Service(
            Path(folder), SimpleNamespace(collector="collector.invalid", client_config="/dev/null")
        )
        try:
            name = fresh_task(service, jobs)
            finish(service, name)
            seconds, grown_mb = step_apart(service, name)
            assert service.store.require(name).status is Status.COMPLETED
            print(f"{END} of {jobs:,} jobs made its process grow by {grown_mb:.0f} MB.", flush=True)
            found = {END: seconds, **command_seconds(service, name, fresh_task(service, jobs))}
        finally:
            service.redis.stop()
    with own_redis() as server:
        return {**found, POLL: poll_seconds(server, jobs, 1), PACKED: poll_seconds(server, jobs, 100)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", type=int, nargs="*", default=[1000, 100_000], help="two sizes")
    few, many = parser.parse_args().jobs
    compare_commands(measure(few), few, measure(many), many)


if __name__ == "__main__":
    main()
