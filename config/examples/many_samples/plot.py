#!/usr/bin/env python3
"""Draws the data over the stacked simulation:  plot.py [results/histograms]"""

import json
import sys
from pathlib import Path

import numpy as np
import uproot

PROCESSES = json.loads(Path(__file__).with_name("processes.json").read_text())
COLOURS = ["#3f90da", "#ffa90e", "#bd1f01", "#94a4a2", "#832db6", "#a96b59", "#e76300", "#92dadd"]


def summed(sample, name):
    parts = []
    for path in sample.glob("histograms_*.root"):
        with uproot.open(path) as file:
            parts.append(file[name].to_numpy())
    if not parts:
        sys.exit(f"{sample} has no histograms.")
    return sum(counts for counts, _ in parts), parts[0][1]


def drawing(data, simulated, edges):
    """The vertical axis is logarithmic, from 1 to 10,000 events."""
    xs = np.interp(edges, edges[[0, -1]], [70, 620])

    def height(counts):
        return np.interp(np.log10(np.maximum(counts, 1)), [0, 4], [350, 20])

    shapes, labels = [], [(345, 392, "Dimuon mass (GeV)"), (135, 42, "Events per 2 GeV"), (565, 42, "data")]
    stack = sum(simulated.values())
    for row, (name, counts) in enumerate(sorted(simulated.items(), key=lambda item: -item[1].sum())):
        outline = " ".join(f"V{y:.1f} H{x:.1f}" for x, y in zip(xs[1:], height(stack), strict=True))
        key = f"M515,{48 + 17 * row} h12 v12 h-12 z"
        shapes.append(f'<path d="M70,350 {outline} V350 z {key}" fill="{COLOURS[row % len(COLOURS)]}"/>')
        labels.append((565, 59 + 17 * row, name))
        stack = stack - counts
    points = [*zip((xs[1:] + xs[:-1])[data > 0] / 2, height(data[data > 0]), strict=True), (521, 37)]
    shapes += [f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5"/>' for x, y in points]
    labels += [(x, 370, f"{edge:.0f}") for x, edge in zip(xs[::10], edges[::10], strict=True)]
    labels += [(42, height(10**power) + 5, f"{10**power:,}") for power in range(5)]
    return (
        '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 640 400" style="background: white" '
        'font-family="sans-serif" font-size="14" text-anchor="middle">'
        + "".join(shapes)
        + '<rect x="70" y="20" width="550" height="330" fill="none" stroke="black"/>'
        + "".join(f'<text x="{x:.1f}" y="{y:.1f}">{text}</text>' for x, y, text in labels)
        + "</svg>\n"
    )


folder = Path(sys.argv[1] if sys.argv[1:] else "results/histograms")
samples = sorted(folder.glob("*/")) or sys.exit(f"{folder} has no samples. Run the campaigns first.")
observed, simulated = [], {}
for sample in samples:
    counts, edges = summed(sample, "mass")
    if cross_section := PROCESSES["cross_sections_pb"].get(sample.name):
        expected = cross_section * PROCESSES["luminosity_per_pb"]
        simulated[sample.name] = counts * expected / summed(sample, "sum_of_weights")[0]
    else:
        observed.append(counts)
data = sum(observed, np.zeros(len(edges) - 1))
(folder.parent / "mass.svg").write_text(drawing(data, simulated, edges))
print(f"{data.sum():.0f} events are observed, and {sum(map(np.sum, simulated.values())):.0f} expected.")
print(f"The plot of {len(samples)} samples is {folder.parent / 'mass.svg'}.")
