#!/usr/bin/env python3
"""Decays toy resonances into two muons, smears their momenta, and histograms the pair's mass."""

import json
import math
import random
import sys
from pathlib import Path

MUON_GEV = 0.10566
LOWEST_GEV, HIGHEST_GEV, BINS = 1.0, 200.0, 32


def true_mass(model: dict, rng: random.Random) -> float:
    sources = [model["continuum"], *model["resonances"]]
    source = rng.choices(sources, [source["share"] for source in sources])[0]
    if "slope" in source:
        return source["lowest_gev"] * rng.paretovariate(source["slope"] - 1)
    return source["mass_gev"] + source["width_gev"] / 2 * math.tan(math.pi * (rng.random() - 0.5))


def measured_mass(mass: float, resolution: float, rng: random.Random) -> float:
    """The muons fly back to back, and each momentum is measured with a relative error."""
    momentum = math.sqrt(max(0, mass**2 / 4 - MUON_GEV**2))
    first, second = (momentum * rng.gauss(1, resolution) for _ in range(2))
    energy = math.hypot(first, MUON_GEV) + math.hypot(second, MUON_GEV)
    return math.sqrt(energy**2 - (first - second) ** 2)


def main() -> None:
    job = json.loads(Path("job.json").read_text())
    model = json.loads(Path("model.json").read_text())
    options = dict(argument.split("=") for argument in sys.argv[2:])
    rng = random.Random(job["first_event"])
    events = job["last_event"] - job["first_event"] + 1
    step = math.log(HIGHEST_GEV / LOWEST_GEV) / BINS
    counts = [0] * BINS
    for _ in range(events):
        mass = measured_mass(true_mass(model, rng), float(options["resolution"]), rng)
        if LOWEST_GEV <= mass < HIGHEST_GEV:
            counts[int(math.log(mass / LOWEST_GEV) / step)] += 1
    edges = [LOWEST_GEV * math.exp(step * n) for n in range(BINS + 1)]
    Path("mass.json").write_text(json.dumps({"events": events, "edges_gev": edges, "counts": counts}))
    print(f"Job {sys.argv[1]} generated events {job['first_event']} to {job['last_event']}.")


if __name__ == "__main__":
    main()
