"""The half of `make chaos` that has a real pool. Exits with 1 if the audit finds anything."""

import argparse
import random
import shutil
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

from tests.chaos.lasting import LastingFaults
from tests.chaos.old_faults import OLD_FAULTS, run_with
from tests.chaos.orders import draw
from tests.chaos.run import Chaos, draw_faults
from tests.chaos.spool import SPOOLS, SmallSpoolPool, root_of

parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
parser.add_argument("--tasks", type=int, default=150)
parser.add_argument("--largest", type=int, default=200, help="jobs of the largest tasks")
parser.add_argument("--faults", type=int, default=90)
parser.add_argument("--seed", type=int, nargs="+", default=[1, 2, 3])
parser.add_argument(
    "--old-faults", action="store_true", help="put old faults back, one at a time; fail unless each is found"
)
arguments = parser.parse_args()


@contextmanager
def new_pool():
    folder = Path(tempfile.mkdtemp(prefix="chaos-"))
    pool = SmallSpoolPool(folder / "pool")
    try:
        yield folder, pool
    except BaseException:
        for name in SPOOLS:
            shutil.copytree(root_of(pool) / "pool" / name, pool.folder / name, dirs_exist_ok=True)
        print(f"Logs, records and spool folders are in {folder}.", file=sys.stderr)
        raise
    finally:
        pool.stop()
    shutil.rmtree(folder)


def progress(text):
    print(time.strftime("%X"), text, file=sys.stderr, flush=True)


def run_seed(seed):
    rng = random.Random(seed)
    groups = draw(rng, arguments.tasks, arguments.largest, aimed_share=0.1)
    with new_pool() as (folder, pool):
        chaos = Chaos(folder / "service", pool, seed=seed)
        lasting = LastingFaults.KINDS if seed == arguments.seed[0] else ()
        report = chaos.run(groups, draw_faults(rng, arguments.faults), progress, lasting)
        print(f"Seed {seed}: {arguments.tasks} tasks in {report.seconds} s, ending {dict(report.outcomes)}")
        print(", ".join(f"{count} {what}" for what, count in sorted(report.counts.items())))
        print(f"{report.faults.total()} faults: {dict(report.faults)}")
        for kind, found in vars(report.findings).items():
            print(f"{len(found):5} {kind.replace('_', ' ')}", *found[:5], flush=True)
        if any(report.findings.counts.values()):
            sys.exit("The audit failed.")


def run_old_faults():
    with new_pool() as (folder, pool):
        for name, fault in OLD_FAULTS.items():
            counts = run_with(name, folder / name, pool).findings.counts
            found = ", ".join(kind.replace("_", " ") for kind, count in counts.items() if count)
            print(f"{name}: the audit finds {found or 'nothing'}", flush=True)
            if not counts[fault.found_as]:
                sys.exit(f"The audit has missed the fault {name}.")


if arguments.old_faults:
    run_old_faults()
else:
    for seed in arguments.seed:
        run_seed(seed)
