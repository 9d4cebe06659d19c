"""Runs the stories, inside the sandbox. Exits with 1 if a check fails."""

import os
import signal
import sys
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.conformance import front, stories
from tests.conformance.migration import migration
from tests.conformance.user import User
from tests.conformance.world import WORK, World

ALONE = (*stories.ALONE, migration)


def main(checkouts: str, *chosen: str) -> bool:
    known = [story.__name__ for story in (*stories.SIDE_BY_SIDE, *ALONE)]
    if not set(chosen) <= set(known):
        print(f"The stories are {', '.join(known)}.")
        return False
    started = time.monotonic()
    alice = User(World(Path(checkouts)))

    def tell(story):
        try:
            if story.__name__ in (chosen or known):
                story(alice)
        except Exception as error:
            alice.judges(f"the rest of {story.__name__}", False, repr(error))

    alice.checks("createmyproxy", "voms-proxy-init -q -voms cms -rfc -valid 192:00 && crab createmyproxy")
    with ThreadPoolExecutor(3) as threads:
        threads.map(tell, stories.SIDE_BY_SIDE)
    for story in ALONE:
        tell(story)
    ours = [call for call in front.CALLS if call.login == "taskworker"]
    refused = [call for call in ours if call.status != 200]
    alice.judges(f"crabserver accepted all {len(ours)} calls of the services", not refused, refused[:3])
    passed, excused = alice.verdicts.count("PASS"), alice.verdicts.count("KNOWN")
    print(
        f"{passed} of {len(alice.verdicts)} passed in {time.monotonic() - started:.0f} s, and {excused} "
        f"failed through a known fault of the client. See transcript.log and calls.log in {WORK}."
    )
    return "FAIL" not in alice.verdicts


if __name__ == "__main__":
    # The servers' threads never end, so every way out is abrupt.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    sys.excepthook = lambda *error: (traceback.print_exception(*error), os._exit(2))
    os._exit(not main(*sys.argv[1:]))
