#!/usr/bin/env python3
"""Stands in for an analysis that stops when its time is up, and says how far it got."""

import json
import time
from pathlib import Path

EVENTS_PER_LUMI = 100
# No probe gets this far, so the job that meets these lumis runs out of time.
SLOW_LUMIS = {("380002", lumi) for lumi in range(31, 36)}

job = json.loads(Path("job.json").read_text())
stop = time.monotonic() + (job["ramp_down_s"] or float("inf"))
given = [
    (run, lumi)
    for run, ranges in job["lumis"].items()
    for first, last in ranges
    for lumi in range(first, last + 1)
]

done = []
for run, lumi in given:
    time.sleep(1.6 if (run, lumi) in SLOW_LUMIS else 0.05)
    done.append([int(run), lumi])
    if time.monotonic() > stop:
        break

finished = {}
for run, lumi in done:
    finished.setdefault(run, []).append([lumi, lumi])
Path("progress.json").write_text(json.dumps({"events": EVENTS_PER_LUMI * len(done), "lumis": finished}))
Path("lumis.json").write_text(json.dumps({"lumis": done}))
print(f"Finished {len(done)} of {len(given)} lumis.")
