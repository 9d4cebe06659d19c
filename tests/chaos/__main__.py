"""`make chaos`. Exits with 1 if the audit finds anything."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

from tests.chaos.run import Chaos
from tests.support.pool import RealPool

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--tasks", type=int, default=1000)
parser.add_argument("--faults", type=int, default=112)
parser.add_argument("--seed", type=int, default=1)
parser.add_argument(
    "--without-commit", action="store_true", help="take the commit step out; the audit must fail"
)
arguments = parser.parse_args()

folder = Path(tempfile.mkdtemp(prefix="chaos-"))
pool = RealPool(folder / "pool")
try:
    app = {"app": "tests.chaos.without_commit"} if arguments.without_commit else {}
    chaos = Chaos(folder / "service", pool, seed=arguments.seed, **app)
    report = chaos.run(
        arguments.tasks, arguments.faults, lambda text: print(text, file=sys.stderr, flush=True)
    )
finally:
    pool.stop()

print(f"Seed {arguments.seed}: {arguments.tasks} tasks in {report.seconds} s, ending {dict(report.statuses)}")
print(
    f"{report.resubmits} resubmits, {report.jobs_run} jobs run, "
    f"{report.restarted_by_htcondor} restarted in place by HTCondor"
)
print(f"{report.faults.total()} faults: {dict(report.faults)}")
for kind, found in vars(report.findings).items():
    print(f"{len(found):5} {kind.replace('_', ' ')}", *found[:5])
if any(report.findings.counts.values()):
    sys.exit(f"The audit failed. Logs, records and spool folders are in {folder}.")
shutil.rmtree(folder)
