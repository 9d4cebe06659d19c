#!/usr/bin/env python3
"""One job of histograms.toml: the dimuon mass in merged skims."""

import json
from pathlib import Path

import numpy as np
import uproot

MASS_EDGES = np.linspace(60, 160, 51)

spectrum, sum_of_weights = np.zeros(len(MASS_EDGES) - 1), np.zeros(1)
for name in json.loads(Path("job.json").read_text())["files"]:
    with uproot.open(name) as skim:
        events = skim["Events"].arrays()
        sum_of_weights += skim["sum_of_weights"].values()
    pt, eta, phi = (
        events[f"Muon_{x}"].to_numpy().astype(float).reshape(-1, 2).T for x in ("pt", "eta", "phi")
    )
    mass = np.sqrt(2 * pt[0] * pt[1] * (np.cosh(eta[0] - eta[1]) - np.cos(phi[0] - phi[1])))
    spectrum += np.histogram(mass, MASS_EDGES, weights=events.weight.to_numpy())[0]

with uproot.recreate("histograms.root") as output:
    output["mass"] = spectrum, MASS_EDGES
    output["sum_of_weights"] = sum_of_weights, np.arange(2.0)
