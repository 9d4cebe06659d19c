#!/usr/bin/env python3
"""A toy of the tools that edit PSet.pkl. Without --json it only copies."""

import json
import pickle
import sys
from itertools import pairwise
from pathlib import Path

import FWCore.ParameterSet.Config as cms

option = dict(pairwise(sys.argv))
process = pickle.loads(Path(option["--input_pkl"]).read_bytes())
for name, text in json.loads(Path(option["--json"]).read_text()).items() if "--json" in option else ():
    *parents, last = name.split(".")[1:]
    place = process
    for parent in parents:
        place = vars(place).setdefault(parent, cms.PSet())
    setattr(place, last, eval(text, {"cms": cms, "customTypeCms": cms}))
Path(option["--output_pkl"]).write_bytes(pickle.dumps(process))
