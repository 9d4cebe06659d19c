#!/usr/bin/env python3
"""Merges the jobs' histograms into merged.root, and draws mass.svg:  plot.py results/nanoaod"""

import sys
from pathlib import Path

import numpy as np
import uproot


def merged(paths, name):
    parts = []
    for path in paths:
        with uproot.open(path) as file:
            parts.append(file[name].to_numpy())
    return sum(counts for counts, _ in parts), parts[0][1]


def drawing(counts, edges):
    top = 1.1 * max(counts.max(), 1)
    xs = np.interp(edges, edges[[0, -1]], [70, 620])
    ys = np.interp(counts, [0, top], [350, 20])
    outline = " ".join(f"V{y:.1f} H{x:.1f}" for x, y in zip(xs[1:], ys, strict=True))
    labels = [(x, 370, f"{edge:.0f}") for x, edge in zip(xs[::10], edges[::10], strict=True)]
    labels += [(45, 355 - 330 * level / top, f"{level:.0f}") for level in np.linspace(0, counts.max(), 5)]
    labels += [(345, 392, "Dimuon mass (GeV)"), (140, 42, "Events per GeV")]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" style="background: white" '
        'font-family="sans-serif" text-anchor="middle">'
        f'<path d="M70,350 {outline} V350" fill="gold" stroke="black"/>'
        '<rect x="70" y="20" width="550" height="330" fill="none" stroke="black"/>'
        + "".join(f'<text x="{x:.1f}" y="{y:.1f}">{text}</text>' for x, y, text in labels)
        + "</svg>\n"
    )


folder = Path(sys.argv[1] if sys.argv[1:] else "results/nanoaod")
paths = sorted(folder.glob("histograms_*.root")) or sys.exit(
    f"{folder} has no histograms. Run the task first."
)
mass, cutflow = merged(paths, "mass"), merged(paths, "cutflow")
with uproot.recreate(folder / "merged.root") as output:
    output["mass"], output["cutflow"] = mass, cutflow
(folder / "mass.svg").write_text(drawing(*mass))
for step, count in zip(("certified", "triggered", "with a muon pair"), cutflow[0], strict=True):
    print(f"{count:8.0f} events {step}")
print(f"The plot of {len(paths)} jobs is {folder / 'mass.svg'}.")
