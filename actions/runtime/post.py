#!/usr/bin/env -S python3 -IS
"""Starts postjob.py as a module, so that Python compiles it once for a DAG and not once for every job."""

import posix
import sys

sys.path.append(".")

from actions.runtime.postjob import main

# Its files are closed, and Python's tidying up would take longer than the work.
posix._exit(main(sys.argv[1:]))
