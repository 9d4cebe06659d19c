#!/usr/bin/env -S python3 -IS
"""Starts postjob.py as a module, so that Python compiles it once for a DAG and not once for every job."""

import posix
import sys

sys.path.append(".")

if sys.argv[1].endswith("pack"):
    from actions.runtime.packs import main
else:
    from actions.runtime.postjob import main

# _exit skips Python's shutdown, which would take longer than the work. main has closed its files.
posix._exit(main(sys.argv[1:]))
