#!/bin/sh
# From twelve toy NanoAOD samples to one plot, results/mass.svg. It needs uproot.
set -e
cd "$(dirname "$0")"
[ -d data ] || python write_data.py
taskworker run skim.toml histograms.toml
python plot.py
