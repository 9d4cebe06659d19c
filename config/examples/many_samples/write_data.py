#!/usr/bin/env python3
"""Writes toy samples in the shape of NanoAOD to data/:  write_data.py [SAMPLE]..."""

import json
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

HERE = Path(__file__).parent
PROCESSES = json.loads((HERE / "processes.json").read_text())
CROSS_SECTIONS = PROCESSES["cross_sections_pb"]
ERAS = [f"muon_2024{era}" for era in "cdef"]
FILES, SIMULATED_EVENTS = 3, 2000
PEAKS = {"dy": (91.2, 0.9), "wz": (91.2, 0.6), "zz": (91.2, 0.8), "zprime": (130, 1)}
"""A resonance's mass, and the share of the process's muon pairs that come from it."""


def masses(random, process, count):
    centre, share = PEAKS.get(process, (0, 0))
    peak = np.clip(centre + 1.25 * random.standard_cauchy(count), 20, 300) * random.normal(1, 0.015, count)
    return np.where(random.random(count) < share, peak, 40 + random.exponential(50, count))


def muons(random, mass):
    """Two muons for each mass. Some are lost."""
    count = len(mass)
    half_gap, boost = np.arctanh(random.uniform(-0.9, 0.9, count)), random.normal(0, 1, count)
    phi, charge = random.uniform(0, np.pi, count), random.choice([-1, 1], count)
    pairs = {
        "pt": np.float32([mass / (2 * np.cosh(half_gap))] * 2),
        "eta": np.float32([boost + half_gap, boost - half_gap]),
        "phi": np.float32([phi, phi - np.pi]),
        "charge": np.int32([charge, -charge]),
        "tightId": random.random((2, count)) < 0.95,
    }
    seen = random.random((count, 2)) < 0.95
    return ak.zip({name: ak.unflatten(both.T[seen], seen.sum(axis=1)) for name, both in pairs.items()})


def events_of(sample, random):
    """Data is a mixture of all processes. Simulated events have weights, of which some are negative."""
    if sample in ERAS:
        luminosity = PROCESSES["luminosity_per_pb"] / len(ERAS) / FILES
        parts = [masses(random, name, random.poisson(pb * luminosity)) for name, pb in CROSS_SECTIONS.items()]
        return {"Muon": muons(random, random.permutation(np.concatenate(parts)))}
    weights = random.choice(np.float32([-1, 1]), SIMULATED_EVENTS, p=[0.1, 0.9])
    return {"Muon": muons(random, masses(random, sample, SIMULATED_EVENTS)), "genWeight": weights}


for sample in sys.argv[1:] or [*ERAS, *CROSS_SECTIONS]:
    (HERE / "data" / sample).mkdir(parents=True, exist_ok=True)
    for number in range(1, FILES + 1):
        events = events_of(sample, np.random.default_rng([number, *sample.encode()]))
        events["event"] = np.arange(len(events["Muon"]), dtype=np.uint64) + number * 1_000_000
        types = {name: ak.type(values).content for name, values in events.items()}
        with uproot.recreate(HERE / "data" / sample / f"nano_{number}.root") as file:
            file.mktree("Events", types).extend(events)
