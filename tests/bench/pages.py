"""Flower's pages of a task of 10,000 jobs and of a campaign of 200 samples, beside those of small ones."""

import argparse
import re
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.bench.table import at_most, row
from tests.support.campaigns import end, write_campaign
from tests.support.desk import Desk
from tests.support.flower import COMMAND, Operator, chromium, start_flower
from tests.support.service import clean_environment
from tests.support.waiting import eventually
from worker.stack.children import RedisServer, free_port

JOBS, SAMPLES = 100, 5
"""A small task, which is also each sample; and a small campaign."""
ERRORS = ("KeyError: 'Muon_pt'", "OSError: cannot open /store/data/{}.root", "MemoryError")


def endings(jobs):
    """A quarter of the jobs fail, for three causes."""
    for n in range(jobs):
        used = {"memory_mb": 100 + n % 90, "wall_s": 600 + n % 300, "ended": time.time(), "site": "T2_XX_Big"}
        message = f"job.sh ended with code 3.\nIts last lines:\nEvent {n}\n{ERRORS[n % 3].format(n)}"
        yield used | ({} if n % 4 else {"exit_code": 3, "message": message})


def task(desk, jobs):
    name = desk.client.submit(write_campaign(desk.folder / "analysis", [], f"task{jobs}", Data=files(jobs)))
    end(desk, name, *endings(jobs))
    return f"/crab/task/{name}"


def files(count):
    return {"userInputFiles": [f"root://host//store/{n}.root" for n in range(count)]}


def campaign(desk, size):
    file = write_campaign(desk.folder / "analysis", [f"s{n}" for n in range(size)], f"campaign{size}", JOBS)
    name = desk.client.submit(file)
    for sample in desk.client.status(name).samples.values():
        end(desk, sample.task, *endings(JOBS))
    return f"/crab/campaign/{name}"


def answer_ms(operator, path):
    started = time.perf_counter()
    assert "KeyError" in operator.http.get(path).raise_for_status().text
    return 1000 * (time.perf_counter() - started)


def open_ms(operator, path):
    """From the request until the browser has loaded the page and drawn it."""
    drawn = "requestAnimationFrame(() => setTimeout(() => arguments[0](performance.now())))"
    return operator.open(path).browser.execute_async_script(drawn)


def medians(measure, operator, paths, repeats):
    """In turns, since a shared machine's speed drifts."""
    times = [[measure(operator, path) for path in paths] for _ in range(repeats)]
    return map(statistics.median, zip(*times, strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=10_000)
    parser.add_argument("--samples", type=int, default=200)
    parser.add_argument("--repeats", type=int, default=15)
    arguments = parser.parse_args()
    with ExitStack() as stack:
        folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="bench-"))), free_port()
        stack.callback((redis := RedisServer(folder / "redis")).stop)
        redis.wait_until(redis.answers)
        env = clean_environment(TASKWORKER_HOME=folder / "home", TASKWORKER_REDIS_URL=redis.url)
        desk = Desk(folder, redis.url, patch := stack.enter_context(pytest.MonkeyPatch.context()))
        patch.setattr("os.fsync", bool)  # for the 60,000 artifacts that this process writes
        pages = {
            f"{arguments.jobs:,} jobs / {JOBS}": [task(desk, n) for n in (arguments.jobs, JOBS)],
            f"{arguments.samples} samples / {SAMPLES}": [
                campaign(desk, n) for n in (arguments.samples, SAMPLES)
            ],
        }
        url, command = f"http://127.0.0.1:{port}", [*COMMAND, f"--port={port}", "--basic-auth=op:pw"]
        stack.callback(start_flower(folder / "flower.log", env, url, command).stop)
        operator = Operator(stack.enter_context(chromium()), url, "op:pw")
        for what, paths in pages.items():
            for path in paths:  # The first opening of a task has Flower work out its ledger.
                first = open_ms(operator, path)
                eventually(lambda: not operator.texts("[data-await]"))
                whole = operator.run("return performance.now()")
                name = re.split("[_/]", path)[-1]
                print(f"{name} first opened in {first:.0f} ms, and was whole after {whole:.0f} ms.")
            row(f"Opened: {what}", *medians(open_ms, operator, paths, arguments.repeats), "ms", at_most(2))
            large, small = medians(answer_ms, operator, paths, arguments.repeats)
            print(f"  Flower's answer takes {large:.0f} and {small:.0f} ms of that.")


if __name__ == "__main__":
    main()
