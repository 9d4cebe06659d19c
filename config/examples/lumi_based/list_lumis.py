#!/usr/bin/env python3
"""Stands in for an analysis: writes down the files and lumis that it was given."""

import json
from pathlib import Path

job = json.loads(Path("job.json").read_text())
lumis = [
    [int(run), lumi]
    for run, ranges in job["lumis"].items()
    for first, last in ranges
    for lumi in range(first, last + 1)
]
Path("lumis.json").write_text(json.dumps({"files": job["files"], "lumis": lumis}))
print(f"Read {len(lumis)} lumis from {len(job['files'])} file(s).")
