#!/usr/bin/env python3
"""Runs one analysis over twenty datasets, gives a failed task a second try, and fetches the outputs."""

import json
from pathlib import Path

from worker.api import Status, local_client

TASK = Path(__file__).with_name("task.toml")

with local_client() as client:
    samples = {}
    for sample in (f"Zprime_M{mass}" for mass in range(200, 4001, 200)):
        blocks = [f"/{sample}/Example-v1/NANOAODSIM#1"]
        samples[client.submit(TASK, {"General.requestName": sample, "Data.inputBlocks": blocks})] = sample

    tried_again = set()
    for task in client.follow(*samples):
        if task.status is Status.FAILED and task.name not in tried_again:
            tried_again.add(task.name)
            client.resubmit(task.name)

    for name, sample in samples.items():
        files = client.fetch(name, Path("results", sample)).files
        events = sum(json.loads(file.read_text())["events"] for file in files)
        print(f"{sample:<13} {client.status(name).status:<10} {events} events")
