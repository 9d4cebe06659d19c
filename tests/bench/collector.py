"""Counts a worker's queries in a real collector's log, with the default settings for the pool."""

import re
import tempfile
import time
from collections import Counter
from pathlib import Path

from tests.support.pool import RealPool
from tests.support.service import Service
from worker.api import Settings

SECONDS, TASKS = 180, 12
USUAL = Settings()
SURVEY = ("local_pool", "slots_refresh_s", "max_surveys", "collector_rest_s")
SETTINGS = {
    "schedds": {"collector_refresh_s": USUAL.schedds.collector_refresh_s, "look_interval_s": 10},
    # Idle jobs are explained far sooner and more often than usual, so that the run sees it.
    "sites": {"explain_idle_after_s": 5, **{key: getattr(USUAL.sites, key) for key in SURVEY}},
}


def queries(folder):
    """By type of ad. The pool's own daemons are left out."""
    log = next(folder.rglob("CollectorLog")).read_text()
    return Counter(re.findall(r"Query info: .*?; type=(\w+);.*; from=(?:TOOL|SUBMIT|DAGMAN);", log))


def submit(service):
    for number in range(TASKS):
        misfit = {"maxJobRuntimeMin": 1441} if number % 4 == 3 else {}
        service.submit(service.task(JobType=misfit, Site={"whitelist": ["T2_XX_Small"]}))
        time.sleep(SECONDS / TASKS / 2)


def main():
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        pool = RealPool(folder / "pool", "MAX_COLLECTOR_LOG = 100000000\n")
        service = Service(folder / "service", pool, SETTINGS)
        try:
            service.start_worker()
            time.sleep(10)
            for label, work in (("idle", lambda _: None), (f"{TASKS} tasks", submit)):
                before, end = queries(folder), time.monotonic() + SECONDS
                work(service)
                time.sleep(max(end - time.monotonic(), 0))
                print(f"{label}, {SECONDS} s: {dict(queries(folder) - before)}", flush=True)
            records = service.store.get_many(service.store.names())
            print(dict(Counter(f"{r.status}{', explained' * bool(r.idle_reason)}" for r in records)))
        finally:
            service.stop()
            pool.stop()


if __name__ == "__main__":
    main()
