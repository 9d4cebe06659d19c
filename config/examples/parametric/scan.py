#!/usr/bin/env python3
"""Smears a mass peak with the resolution in the channel's card."""

import argparse
import json
import random
import statistics
from pathlib import Path

parser = argparse.ArgumentParser()
parser.add_argument("--channel", required=True)
parser.add_argument("--mass", type=float, required=True)
parser.add_argument("--seed", type=int, required=True)
arguments = parser.parse_args()

resolution = float(Path(f"{arguments.channel}.txt").read_text())
generator = random.Random(arguments.seed)
masses = [generator.gauss(arguments.mass, resolution * arguments.mass) for _ in range(10_000)]
peak = {"channel": arguments.channel, "mean": statistics.mean(masses), "width": statistics.stdev(masses)}
Path(f"peak_{arguments.channel}.json").write_text(json.dumps(peak))
print(f"{arguments.channel}: {peak['mean']:.1f} GeV, {peak['width']:.1f} GeV wide")
