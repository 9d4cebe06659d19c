"""On PYTHONPATH, this gives a worker and its housekeeper the old fault that $OLD_FAULT names."""

import os
import sys
from contextlib import ExitStack

if {"celery", "worker.housekeeping"} & {*sys.orig_argv}:
    from tests.chaos.old_faults import put_back

    for_good = ExitStack()
    for_good.enter_context(put_back(os.environ["OLD_FAULT"]))
