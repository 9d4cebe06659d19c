"""`python -m tests.support.shifted_clock SECONDS ARGUMENTS` is `taskworker` with a wrong clock."""

import runpy
import sys
import time

if __name__ == "__main__":
    shift, true_time = float(sys.argv.pop(1)), time.time
    time.time = lambda: true_time() + shift
    runpy.run_module("worker", run_name="__main__")
