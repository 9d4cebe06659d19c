#!/usr/bin/env python3
"""Adds up the jobs' histograms and draws the spectrum:  show.py results/dimuon"""

import json
import sys
from pathlib import Path

parts = [json.loads(path.read_text()) for path in Path(sys.argv[1]).glob("mass_*.json")]
counts = [sum(column) for column in zip(*(part["counts"] for part in parts), strict=True)]
print(f"Dimuon mass: {sum(part['events'] for part in parts)} events from {len(parts)} jobs")
for edge, count in zip(parts[0]["edges_gev"], counts, strict=False):
    print(f"{edge:7.1f} GeV {count:6} {'#' * round(55 * (count / max(counts)) ** 0.5)}")
