"""wrapper.pyz <job id> <retry> <round> <jobs file>

Runs one job in a folder that holds task.json, the jobs file and perhaps sandbox.tar.gz. Whatever happens,
it leaves report.<id>.<retry>.json and result.<id>.<retry>.zip there, since HTCondor holds a job that lacks
a file that it is to send back.
"""

# This module and `failure` must also run on the Python 3.6 that older nodes call python3.

import json
import os
import shutil
import sys
import zipfile
from pathlib import Path

from .failure import OLD_PYTHON

NEEDED = (3, 9)


def start() -> int:
    if len(sys.argv) != 5 or not (sys.argv[2].isdecimal() and sys.argv[3].isdecimal()):
        print(__doc__, file=sys.stderr)
        return 2
    job_id, retry, round_, jobs_file = sys.argv[1:]
    report = Path(f"report.{job_id}.{retry}.json").absolute()
    result = Path(f"result.{job_id}.{retry}.zip").absolute()
    report.write_bytes(b"")
    zipfile.ZipFile(result, "w").close()
    if sys.version_info < NEEDED:
        return _hand_to_newer_python(report, int(retry))

    from .main import main

    return main(job_id, int(retry), int(round_), Path(jobs_file), report, result)


def _hand_to_newer_python(report: Path, retry: int) -> int:
    for minor in range(NEEDED[1], 20):
        python = shutil.which(f"python3.{minor}")
        if python:
            os.execv(python, [python, *sys.argv])
    message = f"Jobs need Python 3.9 or newer, and this node has only {sys.version.split()[0]}."
    report.write_text(json.dumps({"retry": retry, "exit_code": OLD_PYTHON, "message": message}))
    return OLD_PYTHON & 0xFF
