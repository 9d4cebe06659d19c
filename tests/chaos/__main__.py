"""The half of `make chaos` that has a real pool. Exits with 1 if the audit finds anything."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import Chaos
from tests.support.pool import RealPool

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--tasks", type=int, default=150)
parser.add_argument("--largest", type=int, default=200, help="jobs of the largest tasks")
parser.add_argument("--faults", type=int, default=60)
parser.add_argument("--seed", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument(
    "--without-commit", action="store_true", help="take the commit step out; the audit must fail"
)
arguments = parser.parse_args()

for seed in arguments.seed:
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    pool = RealPool(folder / "pool")
    try:
        app = {"app": "tests.chaos.without_commit"} if arguments.without_commit else {}
        chaos = Chaos(folder / "service", pool, seed=seed, largest=arguments.largest, **app)
        report = chaos.run(
            arguments.tasks, arguments.faults, lambda text: print(text, file=sys.stderr, flush=True)
        )
    finally:
        pool.stop()

    print(f"Seed {seed}: {arguments.tasks} tasks in {report.seconds} s, ending {dict(report.statuses)}")
    print(
        f"{report.resubmits} resubmits, {report.turned_away} submissions turned away, "
        f"{report.jobs_run} jobs run, {report.restarted_by_htcondor} restarted in place by HTCondor"
    )
    print(f"{report.faults.total()} faults: {dict(report.faults)}")
    for kind, found in vars(report.findings).items():
        print(f"{len(found):5} {kind.replace('_', ' ')}", *found[:5], flush=True)
    if any(report.findings.counts.values()):
        sys.exit(f"The audit failed. Logs, records and spool folders are in {folder}.")
    shutil.rmtree(folder)
