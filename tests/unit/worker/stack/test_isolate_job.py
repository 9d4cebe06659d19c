"""The script that puts a job of the local pool into its sandbox."""

import os
import signal
import subprocess

import psutil

from tests.support.service import ROOT
from tests.support.waiting import eventually


def test_a_request_to_stop_is_not_lost_while_the_sandbox_is_being_made(tmp_path):
    # The real bubblewrap is in this state for only a millisecond.
    (tmp_path / "bwrap").write_text("#!/bin/sh\nexec sleep 600\n")
    (tmp_path / "bwrap").chmod(0o755)
    environment = {"PATH": f"{tmp_path}:{os.defpath}"}
    script = subprocess.Popen(["sh", ROOT / "worker/stack/isolate_job.sh", "true"], env=environment)
    shell = psutil.Process(script.pid)
    [sandbox] = eventually(lambda: [child for child in shell.children() if child.name() == "sleep"])
    eventually(lambda: shell.status() == psutil.STATUS_SLEEPING)
    try:
        script.terminate()
        assert script.wait(60) == 128 + signal.SIGTERM and not sandbox.is_running()
    finally:
        if sandbox.is_running():
            sandbox.kill()
