"""wrapper.pyz <job id> <retry> <round> <jobs file> [<CRAB_Retry>]

Runs one job, given a folder that holds task.json, the jobs file and perhaps sandbox.tar.gz. Whatever happens,
it leaves report.<id>.<retry>.json and result.<id>.<retry>.zip.

A DAG gives the last argument. The job then runs in that folder itself, and the two files are in
.crab_wrapper. Without it, the job runs in a temporary folder, and the two files are in this one.

If a DAG names a pack.<job id>.json as the jobs file, all its jobs are run, and share the two files.
"""

import gc
import os
import sys

from .folders import prepare

JOBS_LIBRARY_PATH = "CRAB_JOBS_LIBRARY_PATH"
"""launcher.sh sets this if it has changed LD_LIBRARY_PATH for the wrapper's Python.

The value is "=" and the job's own LD_LIBRARY_PATH, or empty if the job had none.
"""


def start() -> int:
    gc.set_threshold(100_000)  # start-up makes almost no garbage
    numbers = sys.argv[2:4] + sys.argv[5:]
    if len(sys.argv) not in (5, 6) or not all(number.isdecimal() for number in numbers):
        print(__doc__, file=sys.stderr, flush=True)
        return 2
    job_id, jobs_file = sys.argv[1], sys.argv[4]
    retry, round_, *given = map(int, numbers)
    folders = prepare(job_id, retry, in_pool=bool(given))
    _restore_library_path()

    from .main import Call, main

    call = Call(job_id, retry, round_, given[0] if given else retry, jobs_file)
    if given and jobs_file.startswith("pack."):
        from .pack import run_pack

        return run_pack(call, folders)
    return main(call, folders)


def _restore_library_path() -> None:
    """Give the job its own LD_LIBRARY_PATH back. This Python's loader has already read the variable."""
    saved = os.environ.pop(JOBS_LIBRARY_PATH, None)
    if saved:
        os.environ["LD_LIBRARY_PATH"] = saved[1:]
    elif saved is not None:
        del os.environ["LD_LIBRARY_PATH"]
