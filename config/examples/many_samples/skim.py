#!/usr/bin/env python3
"""One job of skim.toml: keeps the events with exactly two good muons of opposite charge."""

import json
from pathlib import Path

import awkward as ak
import numpy as np
import uproot

job = json.loads(Path("job.json").read_text())
events = uproot.concatenate(dict.fromkeys(job["files"], "Events"))
weights = events.genWeight if "genWeight" in events.fields else np.ones(len(events), np.float32)
muons = ak.zip({field: events[f"Muon_{field}"] for field in ("pt", "eta", "phi", "charge", "tightId")})
good = muons[muons.tightId & (muons.pt > 20) & (abs(muons.eta) < 2.4)]
keep = (ak.num(good) == 2) & (ak.sum(good.charge, axis=1) == 0)
kept = {"event": events.event[keep], "weight": weights[keep], "Muon": ak.to_packed(good[keep])}

with uproot.recreate("skim.root") as output:
    output.mktree("Events", {name: ak.type(values).content for name, values in kept.items()}).extend(kept)
    # Of all events that were read. So the normalisation stays right if a bad file is excluded.
    output["sum_of_weights"] = np.array([float(ak.sum(weights))]), np.arange(2.0)
Path("progress.json").write_text(json.dumps({"events": len(events)}))
print(f"Kept {ak.sum(keep)} of {len(events)} events.")
