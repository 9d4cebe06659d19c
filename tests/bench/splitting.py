"""Our splitters and the whole path to a DAG bundle, beside WMCore: python -m tests.bench.splitting.

Needs `pip install --no-deps wmcore==2.4.5.2 future`. docs/performance/splitting.md gives the method.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.bench.splitting_dataset import write_dataset

FILES = 10_000
UNITS = {"FileBased": 1, "LumiBased": 93, "EventAwareLumiBased": 94_000, "EventBased": 10_000}
"""Each gives about 10,000 jobs."""


def best(repeat, *runs):
    """Alternate between `runs`, and return the quickest of each. Other load only ever adds time."""
    rounds = [[_measure(*run) for run in runs] for _ in range(repeat)]
    return [min(tries, key=lambda figures: figures["cpu_s"]) for tries in zip(*rounds, strict=True)]


def _measure(what, folder, algorithm="LumiBased", units=None, max_jobs=FILES):
    arguments = map(str, (what, folder, algorithm, units or UNITS[algorithm], max_jobs))
    return json.loads(
        subprocess.check_output([sys.executable, "-m", "tests.bench.splitting_runs", *arguments])
    )


def verdict(met, target):
    return f"({target}: {'met' if met else 'MISSED'})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeat", type=int, default=3, help="report the quickest of this many runs")
    repeat = parser.parse_args().repeat
    with tempfile.TemporaryDirectory() as scratch:
        small, large = Path(scratch, "small"), Path(scratch, "large")
        write_dataset(small, FILES)
        print(f"{'Splitter':20} {'jobs':>6} {'WMCore':>8} {'ours':>8}  CPU seconds")
        baselines = {}
        for algorithm in UNITS:
            theirs, ours = best(repeat, ("wmcore", small, algorithm), ("splitter", small, algorithm))
            if theirs["digest"] != ours["digest"]:
                sys.exit(f"{algorithm}: our {ours['jobs']} jobs differ from WMCore's {theirs['jobs']}.")
            baselines[algorithm], ratio = theirs, theirs["cpu_s"] / ours["cpu_s"]
            print(
                f"{algorithm:20} {ours['jobs']:6} {theirs['cpu_s']:8.3f} {ours['cpu_s']:8.3f}  "
                f"{ratio:.1f} times faster, same jobs {verdict(ratio >= 10, 'at least 10')}",
                flush=True,
            )

        write_dataset(large, 10 * FILES)
        path, tenfold, refused = best(
            repeat,
            ("path", small),
            ("path", large, "LumiBased", None, 11 * FILES),
            ("path", small, "LumiBased", 1),
        )
    assert path["bundle"] and tenfold["bundle"] and refused["refused"]
    baseline = baselines["LumiBased"]
    share = path["cpu_s"] / baseline["cpu_s"]
    print(f"\nFile list to bundle, LumiBased, {path['jobs']} jobs")
    print(
        f"  {path['cpu_s']:.2f} CPU s, {share:.0%} of WMCore's split {verdict(share <= 0.4, 'at most 40%')}"
    )
    print(
        f"  peak {path['peak_mb']:.0f} MB {verdict(path['peak_mb'] < 150, 'under 150')}; "
        f"WMCore's splitter {baseline['peak_mb']:.0f} MB"
    )
    print(f"Ten times the files and lumis, {tenfold['jobs']} jobs")
    for name, unit in (("cpu_s", "CPU s"), ("peak_mb", "MB peak"), ("added_mb", "MB above the idle process")):
        growth = tenfold[name] / path[name]
        print(f"  {tenfold[name]:.1f} {unit}, {growth:.1f} times {verdict(growth <= 12, 'at most 12')}")
    print(f"One lumi per job: {refused['refused']}")
    print(f"  refused after {refused['cpu_s']:.2f} CPU s, peak {refused['peak_mb']:.0f} MB")


if __name__ == "__main__":
    main()
