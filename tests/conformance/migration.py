"""The runbook in docs/migrating.md, step by step. Alice uses `crab` all along, and the schedd judges."""

import json
import re
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import count

from tests.conformance import front
from tests.conformance.stories import BY_FILE, job
from tests.conformance.user import User
from tests.conformance.world import AT_CERN, CRABSERVER, OLD, OURS, TASKWORKER, WORK
from tests.support.waiting import eventually
from worker.api import DAY, equals
from worker.services import Services
from worker.settings.loading import load_settings

ROUTE = f"crab status {AT_CERN}"
_ADS = "ClusterId JobStatus CRAB_DAGType CRAB_Id CRAB_SubmitToken x509UserProxyExpiration"


def migration(alice: User):
    story = Migration(alice)
    for stage in STAGES:
        stage(story)


class Migration:
    """In every task, job 1 fails each time, and job 2 runs until it is removed."""

    def __init__(self, alice: User):
        self.alice, self.world, self.judges = alice, alice.world, alice.judges
        self.services = Services(load_settings())
        self.running = {OLD: [], OURS: []}

    def before(self):
        self.world.restart_workers(claim=False, old_worker=OLD, share_percent=0)
        self.world.start_old_worker(is_canary=False)
        self.at_once(lambda name: self.submits(name, OLD), "oldest", "older")
        self.doctor("doctor says that we do not claim yet", {"claiming": "warning", "old worker": "ok"})
        front.SCHEDDMON["port"] = front.SCHEDD_ALONE
        self.doctor("doctor fails a schedd that does not pass our tasks on", {ROUTE: "failed"}, "Our tasks")
        front.SCHEDDMON["port"] = front.US_ALONE
        self.doctor("and a route that hides the old tasks", {ROUTE: "failed"}, "old TaskWorker's tasks")
        front.SCHEDDMON["port"] = front.SCHEDD_AND_US

    def share_0(self):
        self.world.start_old_worker(is_canary=True)
        self.world.restart_workers(claim=True)
        self.at_once(
            lambda work: work(), lambda: self.submits("zero", OLD), lambda: self.dry_run("dry0", OLD)
        )
        self.resubmits_and_kills("share 0", OLD)

    def share_half(self):
        self.world.restart_workers(share_percent=50)
        workers = set()
        for number in count():
            workers.add(self.submits(f"half{number}"))
            if workers == {OLD, OURS} or number == 12:
                break
        self.judges("share 50: each worker gets new tasks", workers == {OLD, OURS}, workers)
        self.resubmits_and_kills("share 50", OLD, OURS)

    def share_all(self):
        self.world.restart_workers(share_percent=100)
        self.at_once(
            lambda work: work(),
            lambda: self.at_once(lambda name: self.submits(name, OURS), "all1", "all2"),
            lambda: self.dry_run("dry100", OURS),
            lambda: self.proceeds("share 100", "dry0", OLD),
        )
        self.resubmits_and_kills("share 100", OLD, OURS)
        name = self.name("all1")
        line = f"curl -fsS --cert $X509_USER_PROXY https://cmsweb.cern.ch/scheddmon/0199/alice/{name}/debug/"
        page = f"{line}crabConfig.py && {line}originalPSet.py"
        self.alice.checks("the task page finds our task's configuration", page, "'all1'", "cms.Process")

    def proxies(self):
        """A task from a file has no row, and so no subject from crabserver."""
        (WORK / "local.toml").write_text(_LOCAL_TASK)
        (WORK / "local.sh").write_text("#!/bin/sh\nsleep 7200\n")
        self.world.taskworker("submit", "local.toml")
        [local] = [name for name in self.services.store.names() if name.endswith("_local")]
        eventually(lambda: self.live(local, "Job"), "the task from a file")
        short = WORK / "short-proxy"
        self.alice.types(f"voms-proxy-init -q -voms cms -rfc -valid 3:00 -out {short}")
        old = self.name("oldest")
        for name in (local, old):
            self.services.condor.refresh_proxy(AT_CERN, self.live(name, "BASE")[0]["ClusterId"], short)
        self.doctor("doctor warns of an old task whose proxy ends soon", {"old tasks": "warning"}, old)
        self.world.start_old_worker(is_canary=True)  # It renews when it starts, and then every 12 hours.
        eventually(
            lambda: self.live(old, "BASE")[0]["x509UserProxyExpiration"] > time.time() + 5 * DAY,
            "the old worker to renew its task's proxy",
        )
        sound = dict.fromkeys(("claiming", "old worker", "old tasks", ROUTE), "ok")
        self.doctor("share 100: the old worker renews it, although a DAG of ours is due too", sound)
        self.world.taskworker("kill", local)

    def back_to_0(self):
        self.world.restart_workers(share_percent=0)
        self.at_once(
            lambda work: work(),
            lambda: self.submits("back", OLD),
            lambda: self.proceeds("back at 0", "dry100", OURS),
        )
        self.resubmits_and_kills("back at 0", OLD, OURS)

    def the_end(self):
        """The old worker goes down with a kill and a new task handed to it, and is never started again."""
        self.world.stop_old_worker()
        name = self.name("oldest")
        log = self.twlog(name)
        self.alice.types("crab kill -d crab_oldest")
        self.configures("last")
        self.alice.types("crab submit last.py")
        for request in ("oldest", "last"):
            self.waits_for_row(request, tm_task_status="HOLDING", tw_name=OLD)
        self.world.restart_workers(share_percent=100, old_worker_stopped=True)
        self.is_killed("after the old worker's end", "oldest", OURS)
        self.judges(
            "and keeps the log of its submission", "DagmanSubmitter" in log and self.twlog(name) == log
        )
        self.judges("we submit the task that it has left", self.runs("last") == OURS)

    def second_claimer(self):
        """Somebody starts the old worker as it first was. We poll so seldom that it gets every row."""
        self.alice.submits("victim", {"fails": {"1": 50660}, "sleeps": {"2": 7200}}, **_OPTIONS)
        self.waits_for_row("victim", tm_task_status="SUBMITTED")
        name = self.name("victim")
        eventually(lambda: self.is_at_rest(name, 1), "its jobs")
        self.alice.waits_for("crab status -d crab_victim --long", job(1, "toRetry"))
        self.world.restart_workers(poll_interval_s=3600)
        self.world.start_old_worker(is_canary=False)
        self.alice.types("crab kill -d crab_victim")
        self.submits("stolen", OLD)
        self.doctor("doctor names a second claimer", {"claiming": "failed"}, f"{OLD} has")
        eventually(lambda: self.services.store.get(name).ended, "our task to end")
        dags = [ad for ad in self.ever(name) if ad.get("CRAB_DAGType") == "BASE"]
        self.judges("its kill of our task is followed by no further DAG", len(dags) == 1, dags)
        self.is_killed("and is true", "victim", OLD, job_state="failed")

    def configures(self, request):
        self.alice.configures(request, {"fails": {"1": 8006}, "sleeps": {"2": 7200}}, **_OPTIONS)

    def submits(self, request, expected=None):
        self.configures(request)
        self.alice.types(f"crab submit {request}.py")
        worker = self.runs(request)
        if expected:
            self.judges(f"{request} goes to {expected}", worker == expected, worker)
        return worker

    def runs(self, request):
        """Wait for a task's jobs, and return the worker whose DAG they have."""
        self.waits_for_row(request, tm_task_status="SUBMITTED")
        name = self.name(request)
        eventually(lambda: self.is_at_rest(name, 1), f"the jobs of {name}", 300)
        [dag] = self.live(name, "BASE")
        worker = OURS if "CRAB_SubmitToken" in dag else OLD
        self.shows(request, worker, "SUBMITTED", job(1, "failed", 0), job(2, "running"))
        self.running[worker].append(request)
        return worker

    def dry_run(self, request, worker):
        self.configures(request)
        self.alice.types(f"crab submit --dryrun --skip-estimates {request}.py")
        self.waits_for_row(request, tm_task_status="UPLOADED", tm_uploaded="T", tw_name=worker)

    def proceeds(self, stage, request, worker):
        self.alice.types(f"crab proceed -d crab_{request}")
        self.judges(f"{stage}: a dry run of {worker} proceeds there", self.runs(request) == worker)

    def resubmits_and_kills(self, stage, *workers):
        """Take each worker's earliest task. The oldest of all is kept for the end."""

        def one(worker):
            request = next(request for request in self.running[worker] if request != "oldest")
            self.running[worker].remove(request)
            self.alice.types(f"crab resubmit -d crab_{request}")
            again = eventually(lambda: self.is_at_rest(self.name(request), 2), f"{request} to run again", 300)
            self.shows(request, worker, "SUBMITTED", job(1, "failed", 1), job(2, "running"))
            self.judges(
                f"{stage}: a resubmission reaches {worker}, and only the failed job runs again", again
            )
            self.alice.types(f"crab kill -d crab_{request}")
            self.is_killed(stage, request, worker)

        self.at_once(one, *workers)

    def is_killed(self, stage, request, worker, job_state="killed"):
        self.waits_for_row(request, tm_task_status="KILLED")
        live = self.live(self.name(request), "BASE", "Job")
        self.judges(f"{stage}: {worker} kills {request}, and nothing of it is live", not live, live)
        self.shows(request, worker, "KILLED", job(2, job_state))

    def shows(self, request, worker, status, *jobs):
        heading = rf"Task Worker:\s{re.escape(AT_CERN)} - {worker}$", rf"server:\s{status}$"
        self.alice.waits_for(f"crab status -d crab_{request} --long", *heading, *jobs)

    def doctor(self, title, verdicts, *words):
        report = subprocess.run([*TASKWORKER, "doctor", "--json"], capture_output=True, env=self.world.env)
        found = [finding for finding in json.loads(report.stdout)["checks"] if finding["check"] in verdicts]
        good = {finding["check"]: finding["verdict"] for finding in found} == verdicts
        self.judges(title, good and all(word in found[0]["detail"] for word in words), found)

    def is_at_rest(self, name, times):
        """Whether job 1 has ended this often, and the only job 2 that there ever was is running."""
        if [(ad["CRAB_Id"], ad["JobStatus"]) for ad in self.live(name, "Job")] != [("2", 2)]:
            return False
        return sorted(ad["CRAB_Id"] for ad in self.ever(name) if "CRAB_Id" in ad) == ["1"] * times + ["2"]

    def live(self, name, *kinds):
        time.sleep(0.5)
        ads = self.services.condor.query(AT_CERN, equals("CRAB_ReqName", name), _ADS.split())
        return [ad for ad in ads if ad.get("CRAB_DAGType") in kinds and ad["JobStatus"] not in (3, 4)]

    def ever(self, name):
        condor, named = self.services.condor, equals("CRAB_ReqName", name)
        ads = [*condor.query(AT_CERN, named, _ADS.split()), *condor.history(AT_CERN, named, _ADS.split(), 0)]
        return [*{ad["ClusterId"]: ad for ad in ads}.values()]

    def name(self, request):
        return self.world.row(request)["tm_taskname"]

    def waits_for_row(self, request, **columns):
        def row():
            return {key: self.world.row(request).get(key) for key in (*columns, "tm_task_failure")}

        eventually(lambda: columns.items() <= row().items(), lambda: f"{request}: {row()}", 300)

    def twlog(self, name):
        url = f"{CRABSERVER}/cache?subresource=retrieve&objecttype=twlog&taskname={name}"
        return self.alice.types(f"curl -fsS --cert $X509_USER_PROXY '{url}'")

    def at_once(self, work, *items):
        with ThreadPoolExecutor() as threads:
            list(threads.map(work, items))


_OPTIONS = {**BY_FILE, "Data_publication": False, "JobType_maxMemoryMB": 500}
_LOCAL_TASK = f"""
General.requestName = "local"
JobType = {{pluginName = "PrivateMC", scriptExe = "local.sh", maxMemoryMB = 500}}
Data = {{splitting = "EventBased", unitsPerJob = 1, totalUnits = 1}}
Debug.scheddName = "{AT_CERN}"
"""
STAGES = (
    Migration.before,
    Migration.share_0,
    Migration.share_half,
    Migration.share_all,
    Migration.proxies,
    Migration.back_to_0,
    Migration.the_end,
    Migration.second_claimer,
)
