#!/usr/bin/env python3
"""Writes toy collisions in the shape of NanoAOD to data/, and lists the files' lumis in catalog.json."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

HERE = Path(__file__).parent
EVENTS_PER_LUMI = 300
# As in real data, a file may hold several runs, and a lumi may go on in the next file.
FILES = [
    {380001: range(1, 21)},
    {380001: range(20, 41)},
    {380002: range(1, 9), 380003: range(1, 11)},
    {380003: range(11, 31)},
]


def muons(random, count):
    """Pairs from Z decays over a falling background. Some muons are lost."""
    peak = np.clip(91.19 + 1.25 * random.standard_cauchy(count), 20, 300) * random.normal(1, 0.015, count)
    mass = np.where(random.random(count) < 0.7, peak, 40 + random.exponential(35, count))
    half_gap = np.arctanh(random.uniform(-0.95, 0.95, count))
    pt, boost, phi = (
        mass / (2 * np.cosh(half_gap)),
        random.normal(0, 1, count),
        random.uniform(0, np.pi, count),
    )
    charge = random.choice([-1, 1], count)
    other_charge = np.where(random.random(count) < 0.95, -charge, charge)
    pairs = {
        "pt": np.float32([pt, pt]),
        "eta": np.float32([boost + half_gap, boost - half_gap]),
        "phi": np.float32([phi, phi - np.pi]),
        "mass": np.full((2, count), 0.10566, np.float32),
        "charge": np.int32([charge, other_charge]),
        "tightId": random.random((2, count)) < 0.95,
    }
    seen = random.random((count, 2)) < 0.95
    return ak.zip({name: ak.unflatten(both.T[seen], seen.sum(axis=1)) for name, both in pairs.items()})


def write_tree(file, name, branches):
    types = {key: values.type.content if key == "Muon" else values.dtype for key, values in branches.items()}
    file.mktree(name, types).extend(branches)


def write_file(number, lumis_by_run):
    random = np.random.default_rng(number)
    runs, lumis = np.uint32([(run, lumi) for run, some in lumis_by_run.items() for lumi in some]).T.copy()
    count = len(lumis) * EVENTS_PER_LUMI
    events = {
        "run": runs.repeat(EVENTS_PER_LUMI),
        "luminosityBlock": lumis.repeat(EVENTS_PER_LUMI),
        "event": np.arange(count, dtype=np.uint64) + number * 1_000_000,
        "HLT_IsoMu24": random.random(count) < 0.9,
        "Muon": muons(random, count),
    }
    name = f"data/nano_{number}.root"
    with uproot.recreate(HERE / name) as file:
        write_tree(file, "Events", events)
        write_tree(file, "LuminosityBlocks", {"run": runs, "luminosityBlock": lumis})
    return {"lfn": name, "events": count, "lumis": {run: list(some) for run, some in lumis_by_run.items()}}


(HERE / "data").mkdir(exist_ok=True)
catalog = [write_file(number, lumis) for number, lumis in enumerate(FILES, 1)]
(HERE / "catalog.json").write_text(json.dumps(catalog))
