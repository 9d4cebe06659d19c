"""Remakes the pictures of Flower in docs/, from a campaign that runs on a real pool."""

import math
import os
import re
import socket
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from tests.support.campaigns import write_campaign
from tests.support.flower import Operator, chromium
from tests.support.pool import SCHEDDS, RealPool
from tests.support.service import ROOT, Service
from tests.support.waiting import eventually
from worker.api import Client
from worker.model.base import DAY
from worker.stack.children import Child
from worker.store.schedds import SAMPLE_S, Sample, ScheddHistory

SCRIPT = """#!/bin/bash
job=$1 fault=$2
sleep $((2 + job * 7 % 4))
ballast=$(head -c $((8 + job * 5 % 13))M /dev/zero | tr '\\0' x)
echo "Reading the input of job $job"
case "$fault:$job" in
  branch:3|branch:8) echo "KeyError: 'Muon_tightId' is not a branch of Events"; exit 3;;
  file:2) echo "OSError: [3011] No servers are available to read the file"; exit 4;;
  slow:[4-9]) sleep 600;;
esac
head -c $((200 + job * 37 % 90))K /dev/urandom > skim.root
"""
SAMPLES = {
    "dy": (6, "none"),
    "muon_2024c": (10, "branch"),
    "muon_2024d": (4, "branch"),
    "ttbar": (4, "file"),
    "wjets": (6, "slow"),
}


def campaign(folder):
    samples = {
        name: {
            "JobType": {"scriptArgs": [fault]},
            "Data": {"userInputFiles": [f"root://eos.example.org//{name}/{n}.root" for n in range(jobs)]},
        }
        for name, (jobs, fault) in SAMPLES.items()
    }
    asked = {"outputFiles": ["skim.root"], "maxMemoryMB": 100, "maxJobRuntimeMin": 15}
    file = write_campaign(folder, samples, JobType=asked)
    file.with_name("job.sh").write_text(SCRIPT)
    return file


def make_up_the_last_day(services):
    history, now = ScheddHistory(services.redis), time.time()
    for shift, schedd in enumerate(SCHEDDS):
        for n in range(DAY // SAMPLE_S):
            wave = 1 + 0.8 * math.sin(n / (25 + 9 * shift) + 3 * shift)
            counts = {"running": round(9 * wave), "idle": round(4 * wave**2), "dags": round(3 * wave)}
            well = {"state": "ready", "ready": True, "reachable": True, "failures": 0}
            history.add(schedd, Sample(time=now - DAY + n * SAMPLE_S, **counts, **well))


def main():
    os.environ["LOGNAME"] = "alice"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="pictures-")))
        stack.callback((pool := RealPool(folder / "pool")).stop)
        stack.callback((service := Service(folder / "service", pool, {"jobs": {"retries": 0}})).stop)
        make_up_the_last_day(service.services)
        up = Child("up", [sys.executable, "-m", "worker", "up"], folder / "up.log", service.env)
        stack.callback(up.stop)
        up.wait_until(lambda: "Ready." in up.log.read_text())
        client = Client(service.settings)
        name = client.submit(campaign(folder / "analysis"))

        def has_settled():
            *others, slow = client.status(name).samples.values()
            return all(sample.ended for sample in others) and slow.counts.get("finished") == 3

        eventually(has_settled, lambda: client.status(name), 600)
        login = f"taskworker:{(folder / 'service/home/flower/password').read_text().strip()}"
        url = re.search(r"Or open (\S+)", up.log.read_text())[1]
        operator = Operator(stack.enter_context(chromium()), url, login)
        operator.browser.execute_cdp_cmd("Emulation.setScrollbarsHidden", {"hidden": True})
        task = client.status(name).samples["muon_2024c"].task
        pages = {"": "/crab", "-task": f"/crab/task/{task}", "-campaign": f"/crab/campaign/{name}"}
        for suffix, path in pages.items():
            operator.open(path).look()
            eventually(lambda: not operator.texts("[data-await]"))
            private = (
                rf"{re.escape(str(folder))}|{re.escape(str(ROOT))}|\b{re.escape(socket.gethostname())}\b"
            )
            assert not re.search(private, operator.text()), operator.text()
            operator.save(ROOT / f"docs/flower{suffix}.png", most_px=1505)
            operator.picture(f"docs{suffix}")


if __name__ == "__main__":
    main()
