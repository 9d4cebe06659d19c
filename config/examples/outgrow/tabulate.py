#!/usr/bin/env python3
"""Holds a table in memory for a while. Job 2's is larger than the task allows for."""

import json
import os
import re
import sys
import time
from pathlib import Path

size_mb = 250 if sys.argv[1] == "2" else 10
job_ad = Path(os.environ["_CONDOR_JOB_AD"]).read_text()
allowed_mb = int(re.findall(r"^RequestMemory = (\d+)$", job_ad, re.MULTILINE)[0])
table = b"x" * (size_mb << 20)
# The pool measures memory only every few seconds, and a real job would run for hours.
time.sleep(1 if size_mb < allowed_mb else 600)
Path("table.json").write_text(json.dumps({"table_mb": len(table) >> 20, "RequestMemory": allowed_mb}))
