"""The schedds' spool folders: small enough to be filled, and watched for files to damage."""

import threading
from contextlib import suppress
from pathlib import Path

from tests.support.pool import RealPool

SPOOLS = ("spool", "spool2")
SPOOL_MB = 400
# The audit reads the queues and the histories, so no fault may cost them a line. The negotiator would never
# start again from an accounting file that a full disk has cut short.
_ELSEWHERE = """
NEGOTIATOR.SPOOL = /pool/log
HISTORY = /pool/log/history
JOB_QUEUE_LOG = /pool/log/job_queue.log
SCHEDD2.HISTORY = /pool/log/second_history
SCHEDD2.JOB_QUEUE_LOG = /pool/log/second_job_queue.log
"""


class SmallSpoolPool(RealPool):
    def __init__(self, folder):
        super().__init__(folder, _ELSEWHERE)

    def _command_line(self, system):
        command = super()._command_line(system)
        at = command.index("--chdir")
        for name in SPOOLS:
            command[at:at] = ["--size", str(SPOOL_MB << 20), "--tmpfs", f"/pool/{name}"]
        return command


def root_of(pool):
    """Return the top folder as the pool's daemons see it."""
    return Path(f"/proc/{pool.processes('condor_master')[0].pid}/root")


def cut_short(path):
    with path.open("r+b") as file:
        file.truncate(path.stat().st_size // 2)


class Ambush:
    """Damages the next report or result to reach a schedd. A thread can beat the collection."""

    def __init__(self, pool):
        self._root, self._spools = root_of(pool), pool.spools
        self._waiting, self._seen, self._over = [], set(), threading.Event()
        self.struck = set()
        """The folder and the id of each job."""
        self._thread = threading.Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._over.set()
        self._thread.join()

    def lay(self, kind, damage):
        if not self._waiting:
            self._seen = self._reports()
        self._waiting.append((kind, damage))
        return True

    def _reports(self):
        return set(self._root.glob(f"{self._spools}/*/*/*/jobs/report.*.json"))

    def _watch(self):
        while not self._over.wait(0.15):
            with suppress(OSError):  # its folder has just been tidied
                for report in self._reports() - self._seen if self._waiting else ():
                    self._strike(report)

    def _strike(self, report):
        """The report comes after the result, so both have arrived once it has its last brace."""
        if not (self._waiting and report.read_text().rstrip().endswith("}")):
            return
        self._seen.add(report)
        (kind, damage), (_, job, retry, _) = self._waiting[0], report.name.split(".")
        self.struck.add((f"/{report.parent.relative_to(self._root)}", job))
        damage(report if kind == "report" else report.with_name(f"result.{job}.{retry}.zip"))
        self._waiting.pop(0)
