#!/usr/bin/env python3
"""Stands in for an analysis: writes down which files it was given, and how many events they hold."""

import json
from pathlib import Path

job = json.loads(Path("job.json").read_text())
Path("count.json").write_text(json.dumps({"files": job["files"], "events": job["events"]}))
