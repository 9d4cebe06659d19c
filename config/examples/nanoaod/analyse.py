#!/usr/bin/env python3
"""One job: the dimuon mass in its own lumis. Run as  analyse.py <job id> min_pt=<GeV>"""

import json
import sys
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

MASS_EDGES = np.linspace(60, 120, 61)
MUON_FIELDS = ("pt", "eta", "phi", "charge", "tightId")
BRANCHES = ["run", "luminosityBlock", "HLT_IsoMu24", *(f"Muon_{field}" for field in MUON_FIELDS)]


def in_lumis(events, lumis):
    """A file also holds uncertified lumis, and those of other jobs."""
    runs, blocks = events.run.to_numpy(), events.luminosityBlock.to_numpy()
    keep = np.zeros(len(events), bool)
    for run, ranges in lumis.items():
        for first, last in ranges:
            keep |= (runs == int(run)) & (first <= blocks) & (blocks <= last)
    return events[keep]


def dimuon_masses(events, min_pt):
    muons = ak.zip({field: events[f"Muon_{field}"] for field in MUON_FIELDS})
    good = muons[muons.tightId & (muons.pt > min_pt) & (abs(muons.eta) < 2.4)]
    pairs = good[(ak.num(good) == 2) & (ak.sum(good.charge, axis=1) == 0)]
    pt, eta, phi = (pairs[field].to_numpy().astype(float).reshape(-1, 2).T for field in ("pt", "eta", "phi"))
    return np.sqrt(2 * pt[0] * pt[1] * (np.cosh(eta[0] - eta[1]) - np.cos(phi[0] - phi[1])))


job = json.loads(Path("job.json").read_text())
options = dict(argument.split("=") for argument in sys.argv[2:])
spectrum, cutflow = np.zeros(len(MASS_EDGES) - 1), np.zeros(3)
for chunk in uproot.iterate(dict.fromkeys(job["files"], "Events"), BRANCHES):
    certified = in_lumis(chunk, job["lumis"])
    triggered = certified[certified.HLT_IsoMu24]
    masses = dimuon_masses(triggered, float(options["min_pt"]))
    spectrum += np.histogram(masses, MASS_EDGES)[0]
    cutflow += len(certified), len(triggered), len(masses)

with uproot.recreate("histograms.root") as output:
    output["mass"] = spectrum, MASS_EDGES
    output["cutflow"] = cutflow, np.arange(4.0)
print(f"{cutflow[2]:.0f} muon pairs in {cutflow[0]:.0f} events from {len(job['files'])} file(s).")
