"""Many histories, on all cores. Exits with 1 if one breaks a guarantee, or if an old fault goes unnoticed."""

import argparse
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path

from tests.histories.machine import explore
from tests.histories.old_faults import OLD_FAULTS
from tests.histories.storage import QuickRedis
from tests.histories.story import Broken

PER_SEED = 100
MOST_SEEDS = 20
"""For an old fault."""


@contextmanager
def own_redis():
    with tempfile.TemporaryDirectory(prefix="histories-", dir="/dev/shm") as folder:
        server = QuickRedis(Path(folder))
        try:
            yield server
        finally:
            server.stop()


def tally_of(seed):
    with own_redis() as server:
        try:
            return explore(server, PER_SEED, seed)
        except Exception:
            print(f"Seed {seed}:\n{traceback.format_exc()}", flush=True)
            return Counter({"SEEDS THAT FAILED": 1})


def search_for(old_fault):
    with own_redis() as server, old_fault():
        for seed in range(1, MOST_SEEDS + 1):
            tally = Counter()
            try:
                explore(server, PER_SEED, seed, tally)
            except Broken as error:
                return f"found in history {(seed - 1) * PER_SEED + tally['histories'] + 1}: {error}"
    return None


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.histories", description=__doc__)
    parser.add_argument("--histories", type=int, default=10_000)
    parser.add_argument("--seed", type=int, default=1, help=f"of the first {PER_SEED} histories")
    parser.add_argument("--old-faults", action="store_true", help="put each back, and search for it")
    parser.add_argument("--processes", type=int)
    arguments, started = parser.parse_args(), time.monotonic()
    with ProcessPoolExecutor(arguments.processes) as pool:
        if arguments.old_faults:
            found = list(pool.map(search_for, OLD_FAULTS))
            for old_fault, how in zip(OLD_FAULTS, found, strict=True):
                print(f"{old_fault.__name__}: {how or 'NOT FOUND'}")
            return all(found)
        seeds = range(arguments.seed, arguments.seed + -(-arguments.histories // PER_SEED))
        tally = sum(pool.map(tally_of, seeds), Counter())
    for what, count in sorted(tally.items()):
        print(f"{count:10,.0f} {what}")
    print(f"in {time.monotonic() - started:.0f} s")
    return not tally["SEEDS THAT FAILED"]


if __name__ == "__main__":
    sys.exit(not main())
