"""Records what a stock schedd shows of two DAGs, into tests/data/stock. `make stock-recordings` runs it.

No worker follows these DAGs, so their ads and files are as HTCondor leaves them.
"""

import json
import re
import shutil
import tempfile
from pathlib import Path

from actions.dag import names
from actions.runtime.judge import read_report
from tests.stock.evidence import HELD, until_ends
from tests.stock.pool import SCHEDD, SETTINGS, StockPool
from tests.support.gate import Gate
from tests.support.recorded import RECORDINGS, TASK, TOKEN
from tests.support.service import ROOT, Service
from tests.support.waiting import eventually
from worker.model.request import Submitter

LOGS = (names.NODES_LOG, names.DAGMAN_LOG, names.journal(0))
REFUSAL = """
SUBMIT_REQUIREMENT_NAMES = Project
SUBMIT_REQUIREMENT_Project = JobUniverse != 5
SUBMIT_REQUIREMENT_Project_REASON = "Set +ProjectName"
"""
_FOLLOWING = (
    *ROOT.glob("actions/following/*.py"),
    ROOT / "worker/condor/dags.py",
    ROOT / "worker/condor/gateway.py",
)
_WORDS = {word for path in _FOLLOWING for word in re.findall(r"\w+", path.read_text())}
"""An attribute is kept if the code that follows jobs names it."""


class Recording:
    def __init__(self, pool, service, story, script, jobs, read_of_dagman):
        """dagman.out is long, so only what matches the pattern `read_of_dagman` is kept of it."""
        self._pool, self._moments, self._read_of_dagman = pool, {}, read_of_dagman
        self._folder = RECORDINGS / "{}.{}".format(*pool.version) / story
        shutil.rmtree(self._folder, ignore_errors=True)
        self._folder.mkdir(parents=True)
        worker = service.start_worker()
        self.name = service.submit(service.task(script, jobs), user=Submitter(name="alice"))
        service.until(self.name, lambda record: record.status == "SUBMITTED")
        service.kill_worker(worker)
        [self.dag] = pool.dags(self.name)

    def note(self, moment):
        """The logs only grow, so each is stored once, and a moment has their lengths."""
        spool, lengths = self._pool.root / self.dag["Iwd"].lstrip("/"), {}
        for log in (spool / name for name in LOGS if (spool / name).exists()):
            text = self._anonymous(log.read_text())
            if log.name == names.DAGMAN_LOG:
                text = "".join(re.findall(self._read_of_dagman, text))
            lengths[log.name] = (self._folder / log.name).write_bytes(text.encode())
        reports = {path.name: read_report(str(path)) for path in sorted(spool.glob("jobs/report.*"))}
        ours = f'CRAB_ReqName =?= "{self.name}"'
        self._moments[moment] = {
            "lengths": lengths,
            "exit_codes": {name: report["exit_code"] for name, report in reports.items() if report},
            "queue": [*map(_what_is_read, self._pool.queue(ours))],
            "history": [*map(_what_is_read, self._pool.history(ours))],
        }
        version = ".".join(map(str, self._pool.version))
        text = json.dumps({"format": 1, "htcondor": version, "moments": self._moments})
        lines = re.sub(r'(\{"ClusterId|"\w+": \{"lengths|"queue|"history)', r"\n\1", text).replace(
            " \n", "\n"
        )
        (self._folder / "ads.json").write_text(f"{self._anonymous(lines)}\n")

    def _anonymous(self, text):
        text = text.replace(self.name, TASK).replace(self.dag["CRAB_SubmitToken"], TOKEN)
        assert str(ROOT) not in text and str(self._pool.folder) not in text
        return text

    def until_dag(self, condition):
        this = f"ClusterId == {self.dag['ClusterId']} && ({condition})"
        eventually(lambda: self._pool.queue(this, ["ClusterId"]), condition, 400)


def _what_is_read(ad):
    kept = {name: value for name, value in sorted(ad.items()) if name in _WORDS and value is not None}
    return {"ClusterId": ad["ClusterId"]} | {name: kept[name] for name in kept if name != "schedd"}


def record_removal(pool, service):
    """Job 1 succeeds, 2 at its retry, and 5 while its DAG is held. 3 fails, and 4 runs out of time.

    6 is running and 7 is held when the DAG is removed.
    """
    early, late = Gate(pool), Gate(pool)
    script = (
        f"case $1.$CRAB_Retry in 2.0) exit 1;; 3.*) exit 7;; 5.*) {early.wait};; [467].*) {late.wait};; esac"
    )
    recording = Recording(pool, service, "removed", script, 7, r"(?m)^.*(?:Submitting|assigned).*\n")
    name, cluster = recording.name, recording.dag["ClusterId"]
    early.reached()
    late.reached(3)
    fourth, seventh = (f'CRAB_ReqName == "{name}" && CRAB_Id == "{job}"' for job in "47")
    pool.act(SCHEDD, "Hold", f"{fourth} || {seventh}")
    eventually(
        lambda: not late.waiting()[1:] and not pool.queue(f"{fourth} && CurrentHosts > 0"), "the holds"
    )
    pool.edit(SCHEDD, fourth, "MaxWallTimeMinsRun", "0")  # a running job's shadow would not see it
    pool.act(SCHEDD, "Release", fourth)
    ended = [("1", 0, 0), ("2", 0, 1), ("2", 0, 0), ("3", 0, 7), ("4", 0, "removed")]
    until_ends(pool, name, [*ended, *((job, 0, "in the queue") for job in "567")])
    spool = pool.root / recording.dag["Iwd"].lstrip("/")
    eventually(lambda: (spool / names.NODES_LOG).read_text().count("\n016 (") == len(ended), "POST scripts")
    recording.note("running")

    pool.run("root", "condor_hold", cluster)
    recording.until_dag("CurrentHosts == 0")
    early.open()
    eventually(lambda: pool.history(f'CRAB_ReqName == "{name}" && CRAB_Id == "5"'), "job 5 to end")
    recording.note("paused")

    pool.run("root", "condor_rm", cluster)
    eventually(lambda: len(pool.history(f'CRAB_ReqName == "{name}" && CRAB_Id >= "6"')) == 2, "the removal")
    recording.note("removed")

    pool.run("root", "condor_rm", "-forcex", cluster)
    eventually(lambda: pool.history(f"ClusterId == {cluster}") and not spool.exists(), "the DAG to leave")
    recording.note("forced out")


def record_refusal(pool, service):
    """The schedd accepts the DAG, and refuses its one job."""
    with pool.configured(REFUSAL):
        recording = Recording(
            pool, service, "refused", "true", 1, r"(?ms)^[^\n]*Submitting.*(?i:POST script)[^\n]*\n"
        )
        recording.until_dag(f"JobStatus == {HELD} && NumJobStarts > 0 && CurrentHosts == 0")
        recording.note("ended")


def main():
    with tempfile.TemporaryDirectory(prefix="stock-") as folder:
        pool = StockPool(Path(folder, "pool"))
        try:
            for story in (record_removal, record_refusal):
                service = Service(Path(folder, story.__name__), pool, SETTINGS)
                try:
                    story(pool, service)
                finally:
                    service.stop()
        finally:
            pool.stop()


if __name__ == "__main__":
    main()
